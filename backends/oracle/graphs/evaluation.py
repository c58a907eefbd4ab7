"""Evaluates a graph on bounded arrays, so that its allowance is derived as that of a single node."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from backends.oracle.core.bounded import UNBOUNDED, Bounded
from backends.oracle.core.context import Arithmetic, current
from backends.oracle.core.expected import Expected, Output, expectation, is_all_open
from backends.oracle.core.functions import stored, taken_in
from backends.oracle.graphs import fused, integers, moves  # noqa: F401 (they register their formulas)
from backends.oracle.graphs.fused import Held
from backends.oracle.graphs.standard import STANDARD
from generators.case import Case, Input
from generators.dtypes import Array, DType, is_float
from generators.errors import InputError
from generators.graphs.case import GraphCase
from generators.model import attributes_of, schema_of
from generators.schema import schemas

# From a node's case and its operands, its outputs with their dtypes.
Contrib = Callable[[Case, Sequence[Any]], Sequence[Output]]


def _held(value: Array) -> Held:
    return Held(Bounded(value.astype(np.float64)) if is_float(value.dtype) else value, value.dtype)


@cache
def _asks(op: str) -> frozenset[str]:
    return frozenset(inspect.signature(STANDARD[op]).parameters) & {"opset", "dtypes"}


@cache
def _float_defaults(op: str, opset: int) -> dict[str, Any]:
    """They are float32 numbers, which shows in float64."""
    stated = onnx.defs.get_schema(op, opset).attributes.items() if onnx.defs.has(op, opset) else ()
    return {name: one.default_value.f for name, one in stated if one.default_value.HasField("f")}


class _Walk:
    def __init__(self, opset: int, arithmetic_for: Callable[[DType], Arithmetic], contrib: Contrib) -> None:
        self._opset, self._arithmetic_for, self._contrib = opset, arithmetic_for, contrib

    def graph(self, graph: onnx.GraphProto, outer: Mapping[str, Held]) -> list[Held]:
        scope = {one.name: self.given(numpy_helper.to_array(one)) for one in graph.initializer} | dict(outer)
        for node in graph.node:
            inputs = [scope[name] if name else None for name in node.input]
            if node.op_type == "If" and inputs[0]:
                results = self.graph(attributes_of(node)["then_branch" if inputs[0].values else "else_branch"], scope)
            else:
                results = self._node(node, inputs)
            scope |= zip(node.output, results)
        return [scope[output.name] for output in graph.output]

    def given(self, value: Array, inexact: bool = False) -> Held:
        if not is_float(value.dtype):
            return _held(value)
        self._compute_in([value.dtype])
        return Held(taken_in(value, inexact), value.dtype)

    def _compute_in(self, dtypes: Sequence[DType]) -> None:
        context = current()
        context.storage = next((one for one in dtypes if is_float(one) and one.itemsize > 1), np.dtype(np.float32))
        context.arithmetic = self._arithmetic_for(context.storage)

    def _standard(self, node: onnx.NodeProto, inputs: Sequence[Held | None], dtypes: Sequence[DType]) -> list[Output]:
        known = {"opset": self._opset, "dtypes": dtypes}
        asked = {name: known[name] for name in _asks(node.op_type)}
        attributes = _float_defaults(node.op_type, self._opset) | attributes_of(node)
        results = STANDARD[node.op_type](*fused.before(node.op_type, inputs), **attributes, **asked)
        results = fused.saturated(node.op_type, attributes, inputs, results)
        results = results if isinstance(results, tuple) else (results,)
        return [one if isinstance(one, Output) else Output(one, dtype=dtypes[0]) for one in results]

    def _of_the_suite(self, node: onnx.NodeProto, inputs: Sequence[Held | None]) -> Sequence[Output]:
        schema_of(node)
        if any(one and isinstance(one.values, Bounded) and not is_float(one.dtype) for one in inputs):
            raise InputError(f"the integers that {node.op_type} takes lie at a tie of an earlier rounding")
        given = tuple(
            Input(name, np.asarray(getattr(one.values, "value", one.values)).astype(one.dtype)) if one else None
            for name, one in zip(node.input, inputs)
        )
        return self._contrib(
            Case(node.op_type, attributes_of(node), given, tuple(node.output)), [one and one.values for one in inputs]
        )

    def _node(self, node: onnx.NodeProto, inputs: Sequence[Held | None]) -> list[Held]:
        given, dtypes = [one for one in inputs if one], [one.dtype if one else np.dtype(bool) for one in inputs]
        self._compute_in(dtypes)
        if node.domain in ("", "ai.onnx") and node.op_type in STANDARD:
            outputs: Sequence[Output] = self._standard(node, inputs, dtypes)
        elif node.op_type in schemas() and (node.domain or not onnx.defs.has(node.op_type)):
            outputs = self._of_the_suite(node, inputs)
        else:
            raise InputError(f"the oracle of graphs has no formula for {node.op_type}")
        context = current()
        context.undefined |= any(one.spoils for one in given) and not context.values_only
        attributes, results = attributes_of(node), []
        for output in outputs:
            result = Held(output.values, np.dtype(output.dtype), spare_from=output.spare_from)
            results.append(_kept(fused.after(node.op_type, attributes, given, result), output.open, given))
        return results


def _kept(result: Held, left_open: Array | bool | None, inputs: Sequence[Held]) -> Held:
    """The result in its dtype. Kernels differ in what they make of a NaN or an overflow, so those elements are open."""
    values, dtype = result.values, result.dtype
    if left_open is not None and np.any(left_open):
        result = replace(result, open=np.broadcast_to(left_open, values.shape), spoils=True)
    if not isinstance(values, Bounded):
        array = np.asarray(values)
        return replace(result, values=_held(array).values if is_float(dtype) else array.astype(dtype, copy=False))
    if current().values_only:
        return replace(result, values=Bounded(values.value) if is_float(dtype) else values.value.astype(dtype))
    largest = float(ml_dtypes.finfo(dtype).max) if is_float(dtype) else 2.0**64
    unusual = ~((np.abs(values.value) <= largest) & (values.radius < UNBOUNDED**0.5))
    if unusual.any():
        infinite = np.isinf(values.value) & is_float(dtype)
        lost = unusual & ~infinite
        values = Bounded(np.where(lost, 1, values.value), np.where(unusual, 0, values.radius))
        if lost.any():
            result = replace(result, open=lost if result.open is None else lost | result.open, spoils=True)
        elif all(np.isfinite(one.values.value).all() for one in inputs if isinstance(one.values, Bounded)):
            result = replace(result, spoils=True)
    if is_float(dtype):
        return replace(result, values=stored(Bounded(values.value, values.radius), dtype))
    return replace(result, values=values.value.astype(dtype) if values.is_exact else values)


def graph_outputs(case: GraphCase, arithmetic_for: Callable[[DType], Arithmetic], contrib: Contrib) -> list[Expected]:
    context, model = current(), case.proto
    opset = next((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), 1)
    storage, walk = context.storage, _Walk(opset, arithmetic_for, contrib)
    fed = {one.name: walk.given(one.value, one.inexact) for one in case.inputs if one and not one.constant}
    results = walk.graph(model.graph, fed)
    context.storage = storage
    outputs = [
        expectation(name, one.dtype, Output(one.values, context.undefined or one.open, spare_from=one.spare_from))
        for name, one in zip(case.outputs, results)
    ]
    context.undefined |= is_all_open(outputs) and not context.values_only
    return outputs
