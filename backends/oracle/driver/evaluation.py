"""Evaluates a case's formula, with the readings and defects that apply to any op."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Context, Reading, Switch, arithmetic_of, current, defect, evaluating, ignored
from backends.oracle.core.expected import Expected, OracleError, Output, expectation, is_all_open, rounding_to
from backends.oracle.core.functions import TRUNCATES_TO_BFLOAT16, is_at_the_limit, stored
from backends.oracle.core.narrowing import as_operand, compute_dtype, maybe_in_float32, maybe_narrowed
from backends.oracle.driver.catalog import FORMULAS
from backends.oracle.graphs.evaluation import graph_outputs
from generators.case import Case
from generators.dtypes import Array, DType, is_float, name_of
from generators.errors import InputError, Invalid
from generators.graphs.case import GraphCase


@dataclass(frozen=True)
class Evaluation:
    outputs: list[Expected]  # in the graph's order
    asked: Context

    @property
    def judges_nothing(self) -> bool:
        """Whether any values would pass, as for Gelu of a single -inf. Such a case must not count as a pass."""
        return self.asked.undefined or is_all_open(self.outputs)


_remembered: ContextVar[dict[object, Evaluation] | None] = ContextVar("remembered", default=None)
_only: ContextVar[tuple[Case, ...]] = ContextVar("only", default=())


@contextmanager
def remembering(*cases: Case) -> Iterator[None]:
    """A cache. Meanwhile each form of these cases, or else of any, is evaluated once, however often it is needed."""
    tokens = _remembered.set({}), _only.set(cases)
    try:
        yield
    finally:
        _remembered.reset(tokens[0])
        _only.reset(tokens[1])


def _storage_dtype(case: Case) -> DType:
    dtypes = (given.value.dtype for given in case.inputs if given)
    return next((dtype for dtype in dtypes if is_float(dtype) and dtype.itemsize > 1), np.dtype(np.float32))


def _attributes(case: Case) -> dict[str, Any]:
    attributes = {}
    for name, value in case.attributes.items():
        stated = case.schema.attributes[name]
        is_switch = stated.required and stated.type == "INT" and value == 1
        if value == stated.default or (stated.required and not is_switch) or not defect(ignored(name)):
            attributes[name] = value
        elif is_switch:
            attributes[name] = 0
    return attributes


def _operands(case: Case) -> list[Bounded | Array | None]:
    schema = case.schema
    operands: list[Bounded | Array | None] = [None] * max(len(case.inputs), len(schema.inputs))
    for position, given in enumerate(case.inputs):
        if given is None:
            continue
        name, optional = schema.input_name(position), schema.input_slot(position).optional
        if not (optional or "zero_point" in name) or not defect(ignored(name)):
            operands[position] = as_operand(given.value, given.constant, given.inexact)
        elif not optional:
            operands[position] = as_operand(np.zeros_like(given.value))
    return operands


def _output_dtype(case: Case, position: int, output: Output) -> DType:
    if output.dtype is not None:
        return np.dtype(output.dtype)
    slot = case.schema.outputs[position]
    for input_position, given in enumerate(case.inputs):
        if given and case.schema.input_slot(input_position).type == slot.type:
            return given.value.dtype
    if len(slot.dtypes) > 1:
        raise OracleError(f"{case.op} must say whether `{slot.name}` is {' or '.join(map(name_of, slot.dtypes))}")
    return slot.dtypes[0]


def _results(case: Case, operands: Sequence[Bounded | Array | None]) -> list[Output]:
    """In the graph's order, each with its dtype."""
    attributes = _attributes(case)
    results = FORMULAS[case.op](*operands, **attributes)
    results = results if isinstance(results, tuple) else (results,)
    outputs = []
    for position in case.output_positions:
        name, result = case.schema.outputs[position].name, results[position]
        if result is None:
            raise Invalid(f"`{name}` has no value in this form of {case.op}")
        output = result if isinstance(result, Output) else Output(result)
        values, dtype = output.values, _output_dtype(case, position, output)
        if isinstance(values, np.ndarray):
            values = maybe_narrowed(maybe_in_float32(values))
        if name_of(dtype) == "bfloat16" and isinstance(values, Bounded) and defect(TRUNCATES_TO_BFLOAT16):
            values = stored(values, dtype)
        outputs.append(Output(values, output.open, dtype, output.spare_from))
    return outputs


def _within_a_graph(case: Case, operands: Sequence[Bounded | Array | None]) -> list[Output]:
    """By the node's own positions."""
    context = current()
    graph, theirs = context.case, context.backend_outputs
    context.case, context.backend_outputs = case, {}
    try:
        absent = [None] * (len(case.schema.inputs) - len(operands))
        outputs = iter(_results(case, [*(one if one is None else one.copy() for one in operands), *absent]))
    finally:
        context.case, context.backend_outputs = graph, theirs
    return [next(outputs) if name else Output(np.zeros(0), dtype=bool) for name in case.outputs]


def _as_measured(name: str, value: Array, allowance: float) -> Expected:
    if not (allowance or is_float(value.dtype)):
        return Expected(name, value.dtype, value, None, None)
    numbers = value.astype(np.float64)
    # A mask's huge numbers are left out when the allowance is measured, so each element gets its own rounding too.
    own = 2 * rounding_to(value.dtype, numbers, np.full(value.shape, allowance)) if is_float(value.dtype) else 0
    return Expected(name, value.dtype, numbers, np.full(value.shape, allowance) + own, None)


def _open_beyond_float16(outputs: Sequence[Expected], as_read: Sequence[Expected]) -> list[Expected]:
    """An inexact input at float16's limit may be of any size beyond it. What depends on that size is open."""
    opened = []
    for output, other in zip(outputs, as_read):
        if output.value.shape == other.value.shape and output.value.dtype.kind != "O":
            depends = ~np.isclose(output.value.astype(np.float64), other.value.astype(np.float64), rtol=1e-9, atol=0)
            output = replace(output, open=np.asarray(depends if output.open is None else depends | output.open))
        opened.append(output)
    current().undefined |= is_all_open(opened)
    return opened


def evaluate(
    case: Case,
    switches: frozenset[Switch] = frozenset(),
    backend_outputs: Mapping[int, Array] | None = None,
    precision: str | None = None,
    values_only: bool = False,
    check_node: Callable[[Case], None] = lambda node: None,
) -> Evaluation:
    """`switches` names the readings and defects that are on. `precision` is a dtype that a backend computes in.

    With `values_only` the allowances mean nothing, and a NaN or an overflow stays as IEEE arithmetic gives it.
    `check_node` sees each contrib node of a graph, with the values of its inputs, before its formula does.
    """
    if case.op not in FORMULAS and not isinstance(case, GraphCase):
        raise InputError(f"the oracle has no formula for {case.op}")
    remembered = None if values_only else _remembered.get()
    memory = remembered if remembered is not None and case in (_only.get() or [case]) else {}
    if (known := memory.get((case, switches, precision))) and not (known.asked.observes and backend_outputs):
        return known
    context = Context(case, storage=_storage_dtype(case), switches=switches, backend_outputs=backend_outputs or {})
    context.values_only = values_only
    with evaluating(context):
        context.arithmetic = arithmetic_of(compute_dtype(context.storage, precision))
        if isinstance(case, GraphCase) and case.measured:
            outputs = [_as_measured(name, *measured) for name, measured in zip(case.outputs, case.measured)]
        elif isinstance(case, GraphCase):

            def contrib(node: Case, operands: Sequence[Bounded | Array | None]) -> list[Output]:
                check_node(node)
                return _within_a_graph(node, operands)

            outputs = graph_outputs(case, lambda dtype: arithmetic_of(compute_dtype(dtype, precision)), contrib)
        else:
            results = _results(case, _operands(case))
            names = (case.schema.outputs[position].name for position in case.output_positions)
            outputs = [expectation(name, np.dtype(one.dtype), one) for name, one in zip(names, results)]
        if not values_only and any(one and one.inexact and is_at_the_limit(one.value).any() for one in case.inputs):
            as_read = evaluate(case, switches, backend_outputs, precision, values_only=True)
            outputs = _open_beyond_float16(outputs, as_read.outputs)
    evaluation = Evaluation(outputs, context)
    # Not what depends on one backend's outputs, nor the many defects that a diagnosis tries.
    if not (context.observes and backend_outputs) and all(isinstance(switch, Reading) for switch in switches):
        memory[case, switches, precision] = evaluation
    return evaluation
