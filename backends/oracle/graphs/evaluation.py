"""Evaluates a graph on bounded arrays, so that its allowance is derived as that of a single node."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import numpy_helper

from backends.oracle.core.bounded import UNBOUNDED, Bounded
from backends.oracle.core.context import Arithmetic, current
from backends.oracle.core.expected import Expected, Output, expectation, is_all_open
from backends.oracle.core.functions import stored, taken_in
from backends.oracle.graphs import fused
from backends.oracle.graphs.fused import Held
from backends.oracle.graphs.loops import CONTROL_FLOW
from backends.oracle.graphs.nodes import standard_outputs
from backends.oracle.graphs.sources import densified
from backends.oracle.graphs.standard import STANDARD, value_of
from generators.case import Case, Input
from generators.dtypes import Array, DType, integer_range, is_float, is_integer
from generators.errors import InputError
from generators.graphs.case import GraphCase
from generators.graphs.inference import domain_of
from generators.model import STANDARD_DOMAINS, attributes_of, schema_of
from generators.schema import schemas

# From a node's case and its operands, its outputs with their dtypes.
Contrib = Callable[[Case, Sequence[Any]], Sequence[Output]]


class _Walk:
    def __init__(self, case: GraphCase, arithmetic_for: Callable[[DType], Arithmetic], contrib: Contrib) -> None:
        self._outputs, self._arithmetic_for, self._contrib = case.outputs, arithmetic_for, contrib
        self._opsets = {one.domain: one.version for one in case.proto.opset_import}
        self._opset = next((one.version for one in case.proto.opset_import if one.domain in STANDARD_DOMAINS), 1)

    def graph(self, graph: onnx.GraphProto, outer: Mapping[str, Held]) -> list[Held]:
        scope = {one.name: self.given(numpy_helper.to_array(one)) for one in graph.initializer}
        scope |= {one.values.name: self.given(densified(one)) for one in graph.sparse_initializer}
        scope |= outer
        for node in graph.node:
            inputs = [_looked_up(scope, name) if name else None for name in node.input]
            if node.op_type in CONTROL_FLOW and node.domain in STANDARD_DOMAINS:
                run = partial(self._subgraph, scope)
                results = CONTROL_FLOW[node.op_type](run, inputs, attributes_of(node), self._opset)
            else:
                results = self._node(node, inputs)
            scope |= zip(node.output, results)
        return [_looked_up(scope, output.name) for output in graph.output]

    def _subgraph(self, scope: Mapping[str, Held], graph: onnx.GraphProto, inputs: Sequence[Held]) -> list[Held]:
        own = {one.name for one in graph.initializer}
        visible = {name: one for name, one in scope.items() if name not in own}
        return self.graph(graph, visible | {info.name: one for info, one in zip(graph.input, inputs)})

    def given(self, value: Array, inexact: bool = False) -> Held:
        if not is_float(value.dtype):
            return Held(value, value.dtype)
        self._compute_in([value.dtype])
        return Held(taken_in(value, inexact), value.dtype)

    def _compute_in(self, dtypes: Sequence[DType]) -> None:
        context = current()
        context.storage = next((one for one in dtypes if is_float(one) and one.itemsize > 1), np.dtype(np.float32))
        context.arithmetic = self._arithmetic_for(context.storage)

    def _observed(self, node: onnx.NodeProto, position: int) -> Array | None:
        """The backend's own value of a node's output, if the graph has that among its outputs."""
        if position >= len(node.output) or node.output[position] not in self._outputs:
            return None
        current().observes = True
        return current().backend_outputs.get(self._outputs.index(node.output[position]))

    def _of_the_suite(self, node: onnx.NodeProto, inputs: Sequence[Held | None]) -> Sequence[Output]:
        schema_of(node)
        if any(one and isinstance(one.values, Bounded) and not is_float(one.dtype) for one in inputs):
            raise InputError(f"the integers that {node.op_type} takes lie at a tie of an earlier rounding")
        given = tuple(
            Input(name, np.asarray(value_of(one.values)).astype(one.dtype, copy=False)) if one else None
            for name, one in zip(node.input, inputs)
        )
        return self._contrib(
            Case(node.op_type, attributes_of(node), given, tuple(node.output)), [one and one.values for one in inputs]
        )

    def _node(self, node: onnx.NodeProto, inputs: Sequence[Held | None]) -> list[Held]:
        context, op, attributes = current(), node.op_type, attributes_of(node)
        given = [one for one in inputs if one]
        # An integer that is cast to float64 must not be rounded to float32 on its way.
        to_float64 = op == "Cast" and attributes.get("to") == onnx.TensorProto.DOUBLE
        self._compute_in([one.dtype for one in given] + [np.dtype(np.float64)] * to_float64)
        is_spoilt = any(one.spoils for one in given) and not context.values_only
        context.undefined |= is_spoilt
        if is_spoilt and any(one.spare_from for one in given):
            raise InputError(f"the shape of an input of {op} is open, or depends on an earlier rounding")
        if node.domain in STANDARD_DOMAINS and op in STANDARD:
            observed = partial(self._observed, node)
            # ONNX Runtime had this op before the standard did, so its optimisers write it in any opset.
            opset = max(self._opset, 17) if op == "LayerNormalization" else self._opset
            outputs: Sequence[Output] = standard_outputs(node, attributes, inputs, opset, observed)
            if opset != self._opset and len(given) > 1:  # in that form, the result has the type of the scale
                outputs = [replace(outputs[0], dtype=given[1].dtype), *outputs[1:]]
        elif op == "DequantizeLinear" and isinstance(given[0].values, Bounded) and not is_float(given[0].dtype):
            # The contrib op means what the standard one does, whose formula also takes codes that lie at a tie.
            outputs = standard_outputs(node, attributes, inputs, 21, lambda _: None)
        elif op in STANDARD and node.domain == domain_of(op):  # of ai.onnx.ml
            outputs = standard_outputs(node, attributes, inputs, self._opsets.get(node.domain, 1), lambda _: None)
        elif op in schemas() and (node.domain not in STANDARD_DOMAINS or not onnx.defs.has(op)):
            outputs = self._of_the_suite(node, inputs)
        else:
            raise InputError(f"the oracle has no formula for {op}")
        results = []
        for output in outputs[: len(node.output)]:
            spoils = is_spoilt and op not in ("Shape", "Size")
            result = Held(output.values, np.dtype(output.dtype), spare_from=output.spare_from, spoils=spoils)
            results.append(_kept(fused.after(op, attributes, given, result), output.open, given))
        return results


def _looked_up(scope: Mapping[str, Held], name: str) -> Held:
    if name not in scope:
        raise InputError(f"there is no value for `{name}`")
    return scope[name]


def _range_of(dtype: DType) -> tuple[float, float]:
    if is_float(dtype):
        return -float(ml_dtypes.finfo(dtype).max), float(ml_dtypes.finfo(dtype).max)
    low, high = integer_range(dtype) if is_integer(dtype) else (0, 1)
    return low, np.nextafter(float(high + 1), 0)  # float64 cannot hold the largest int64


def _kept(result: Held, left_open: Array | bool | None, inputs: Sequence[Held]) -> Held:
    """The result in its dtype. Kernels differ in what they make of a NaN or an overflow, so those elements are open."""
    values, dtype = result.values, result.dtype
    if left_open is not None and np.any(left_open):
        result = replace(result, open=np.broadcast_to(left_open, np.shape(value_of(values))), spoils=True)
    if result.spare_from:
        result = replace(result, spoils=True)
    if not isinstance(values, Bounded):
        array = np.asarray(values)
        return replace(result, values=Bounded(array) if is_float(dtype) else array.astype(dtype, copy=False))
    if current().values_only:
        return replace(result, values=Bounded(values.value) if is_float(dtype) else values.value.astype(dtype))
    low, high = _range_of(dtype)
    unusual = ~((low <= values.value) & (values.value <= high) & (values.radius < UNBOUNDED**0.5))
    if unusual.any():
        lost = unusual & ~(np.isinf(values.value) & (values.radius == 0) & is_float(dtype))
        values = Bounded(np.where(lost, 1, values.value), np.where(lost, 0, values.radius))
        if lost.any():
            result = replace(result, open=lost if result.open is None else lost | result.open, spoils=True)
        elif (floats := [one.values for one in inputs if isinstance(one.values, Bounded)]) and all(
            np.isfinite(one.value).all() for one in floats
        ):
            result = replace(result, spoils=True)
    if is_float(dtype):
        return replace(result, values=stored(Bounded(values.value, values.radius), dtype))
    return replace(result, values=values.value.astype(dtype) if values.is_exact else values)


def _as_output(result: Held) -> Output:
    """A boolean that could go either way is open."""
    values, left_open = result.values, current().undefined or result.open
    if isinstance(values, Bounded) and result.dtype == np.bool_:
        values, left_open = values.value != 0, (values.radius > 0) | (False if left_open is None else left_open)
    return Output(values, left_open, spare_from=result.spare_from)


def graph_outputs(case: GraphCase, arithmetic_for: Callable[[DType], Arithmetic], contrib: Contrib) -> list[Expected]:
    context = current()
    storage, walk = context.storage, _Walk(case, arithmetic_for, contrib)
    fed = {one.name: walk.given(one.value, one.inexact) for one in case.inputs if one and not one.constant}
    results = walk.graph(case.proto.graph, fed)
    context.storage = storage
    outputs = [expectation(name, one.dtype, _as_output(one)) for name, one in zip(case.outputs, results)]
    context.undefined |= is_all_open(outputs) and not context.values_only
    return outputs
