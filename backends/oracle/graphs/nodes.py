"""Calls the formula of one standard node, once the node is seen to have a form that the formula is written for."""

import inspect
from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np
import onnx

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Reading, current, reading
from backends.oracle.core.expected import Output
from backends.oracle.graphs import (  # noqa: F401 (they register their formulas)
    arithmetic,
    attention,
    casts,
    detection,
    fourier,
    fused,
    images,
    indexing,
    integers,
    labels,
    logic,
    moves,
    normalization,
    ranking,
    recurrent,
    reductions,
    resizing,
    sources,
    unary,
)
from backends.oracle.graphs.fused import Held
from backends.oracle.graphs.standard import STANDARD, Observed, Values, require
from generators.dtypes import Array, is_float, name_of
from generators.errors import InputError, Invalid, nearest
from generators.graphs.inference import domain_of

FLOAT32_DEFAULTS = Reading("a float attribute's default is a float32 number")
DECIMAL_DEFAULTS = Reading("a float attribute's default is the decimal number in the op's description")


@cache
def _parameters(op: str) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(STANDARD[op]).parameters


@cache
def _type_of_input(op: str, position: int) -> Any:
    inputs = [one for one in _parameters(op).values() if one.kind in (one.POSITIONAL_OR_KEYWORD, one.VAR_POSITIONAL)]
    require(
        position < len(inputs) or any(one.kind == one.VAR_POSITIONAL for one in inputs), f"{op} with so many inputs"
    )
    return inputs[min(position, len(inputs) - 1)].annotation


@cache
def _stated_attributes(op: str, opset: int) -> dict[str, float | None]:
    """Each with its default if that is a float. Those are float32 numbers, which shows in float64."""
    where = opset, domain_of(op)
    require(opset <= onnx.defs.onnx_opset_version() and onnx.defs.has(op, *where), f"{op} in opset {opset}")
    stated = onnx.defs.get_schema(op, *where).attributes.items()
    return {name: one.default_value.f if one.default_value.HasField("f") else None for name, one in stated}


def _with_defaults(op: str, opset: int, attributes: Mapping[str, Any], in_float64: bool) -> dict[str, Any]:
    stated = _stated_attributes(op, opset)
    for name in sorted(attributes.keys() - stated.keys()):
        raise Invalid(f"{op} has no attribute `{name}` in opset {opset}{nearest(name, stated)}")
    defaults = {name: default for name, default in stated.items() if default is not None and name not in attributes}
    if in_float64:
        decimal = {name: float(str(np.float32(default))) for name, default in defaults.items()}
        if decimal != defaults and reading(FLOAT32_DEFAULTS, DECIMAL_DEFAULTS) is DECIMAL_DEFAULTS:
            defaults = decimal
    complete = defaults | dict(attributes)
    if all(one.kind != one.VAR_KEYWORD for one in _parameters(op).values()):
        for name in complete:
            require(name in _parameters(op), f"{op} with the attribute `{name}`")
    return complete


def certain(given: Held, use: str) -> Array:
    """The integers or booleans that decide a shape or a branch, for which no radius can stand."""
    if isinstance(given.values, Bounded) or (given.spoils and not current().values_only):
        raise InputError(f"{use} depends on an earlier rounding, a NaN or an overflow")
    return given.values


def _fitted(op: str, position: int, given: Held, operand: Values) -> Values:
    """The operand as the formula's parameter takes it."""
    taken = _type_of_input(op, position)
    if taken in (Bounded, Bounded | None):
        require(is_float(given.dtype), f"{op} with {name_of(given.dtype)} as input {position}")
    elif taken in (Array, Array | None):
        require(not is_float(given.dtype), f"{op} with {name_of(given.dtype)} as input {position}")
        if indexing.TAKE_INDICES.get(op) != position:
            return certain(given, f"input {position} of {op}")
        if isinstance(operand, Bounded) or (given.spoils and not current().values_only):
            current().undefined = True  # any element could be the one that is meant, so only the shape is of use
            return np.zeros(operand.shape, given.dtype)
    return operand


def standard_outputs(
    node: onnx.NodeProto, attributes: Mapping[str, Any], inputs: Sequence[Held | None], opset: int, observed: Observed
) -> list[Output]:
    op, wanted = node.op_type, [bool(name) for name in node.output]
    dtypes = [one.dtype if one else np.dtype(bool) for one in inputs]
    attributes = _with_defaults(op, opset, attributes, np.dtype(np.float64) in dtypes)
    known = {"opset": opset, "dtypes": dtypes, "outputs": wanted, "observed": observed}
    asked = {name: value for name, value in known.items() if name in _parameters(op)}
    try:
        operands = [
            _fitted(op, position, given, operand) if given and operand is not None else None
            for position, (given, operand) in enumerate(zip(inputs, fused.before(op, inputs)))
        ]
        results = STANDARD[op](*operands, **attributes, **asked)
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise InputError(f"the oracle can make no sense of these inputs and attributes of {op}: {error}") from error
    results = fused.saturated(op, attributes, inputs, results)
    results = results if isinstance(results, tuple) else (results,)
    require(not any(wanted[len(results) :]), f"{op} with {len(wanted)} outputs")
    return [one if isinstance(one, Output) else Output(one, dtype=dtypes[0]) for one in results]
