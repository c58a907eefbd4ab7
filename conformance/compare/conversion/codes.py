"""Decodes a quantized model's codes, so that they can be compared with another model's floats."""

from collections.abc import Mapping
from typing import NamedTuple

import ml_dtypes
import numpy as np
import onnx

from backends.oracle.graphs.fused import MOVERS
from conformance.compare.layout import Layout
from conformance.model_file import ModelFile
from conformance.models.input_sizes import declared_dtype, declared_type
from generators.dtypes import Array, DType, integer_range, is_float, is_integer

# The result of each of these ops has the scale and the zero point of its first input.
KEEP_THEIR_SCALE = MOVERS | {"MaxPool", "NhwcMaxPool"}


def is_code_type(dtype: DType) -> bool:
    return (is_integer(dtype) and dtype.itemsize <= 2) or (is_float(dtype) and dtype.itemsize == 1)


def is_qlinear(node: onnx.NodeProto) -> bool:
    """Whether the node's op lists each tensor of codes followed by its scale and its zero point."""
    return node.op_type.startswith(("QLinear", "QGemm")) or node.op_type == "DequantizeLinear"


def quantizes(node: onnx.NodeProto) -> bool:
    """Whether the node rounds its result with a scale that the model states."""
    return node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm"))


class Coding(NamedTuple):
    """A quantization with one scale for the whole tensor."""

    dtype: DType
    scale: float
    zero_point: float

    @property
    def _code_range(self) -> tuple[float, float]:
        if is_float(self.dtype):
            return -float(ml_dtypes.finfo(self.dtype).max), float(ml_dtypes.finfo(self.dtype).max)
        return integer_range(self.dtype)

    @property
    def limits(self) -> tuple[float, float]:
        """The lowest and the highest number that the codes can stand for."""
        low, high = sorted((code - self.zero_point) * self.scale for code in self._code_range)
        return low, high

    def decoded(self, codes: Array) -> Array:
        return np.asarray((codes.astype(np.float32) - self.zero_point) * self.scale)

    def encoded(self, numbers: Array) -> Array:
        steps = numbers.astype(np.float32) / self.scale
        steps = steps if is_float(self.dtype) else np.rint(steps)
        return np.asarray(np.clip(steps + self.zero_point, *self._code_range)).astype(self.dtype)


def recast(value: Array, source: Coding | None, dtype: DType, target: Coding | None) -> Array:
    """A value of one model as the other model holds it. `source` and `target` are their quantizations, if any."""
    both_are_codes = is_code_type(value.dtype) and is_code_type(dtype)
    lacks_a_scale = not (source and target)
    if source == target or (both_are_codes and lacks_a_scale):
        source = target = None
    with np.errstate(all="ignore"):
        numbers = source.decoded(value) if source else value
        return target.encoded(numbers) if target else numbers.astype(dtype, copy=False)


def codings_of(layout: Layout, model: ModelFile, dtypes: Mapping[str, DType]) -> dict[str, Coding]:
    """The quantization of each tensor of codes that has one constant scale: its readers', or else its maker's."""
    found: dict[str, Coding] = {}

    def number(name: str) -> float | None:
        tensor = layout.weights.get(name)
        is_one_number = tensor is not None and all(size == 1 for size in tensor.dims)
        return float(model.array(layout.weights[name]).item()) if is_one_number else None

    def is_scale(name: str) -> bool:
        return name in layout.weights and is_float(model.dtype(layout.weights[name]))

    def add(codes: str, scale: str = "", zero_point: str = "") -> None:
        dtype = model.dtype(layout.weights[zero_point]) if zero_point in layout.weights else None
        dtype = dtypes.get(codes, dtype)
        if dtype is not None and is_code_type(dtype) and is_scale(scale):
            step, zero = number(scale), number(zero_point) if zero_point else 0.0
            if step and zero is not None:
                found.setdefault(codes, Coding(dtype, step, zero))

    for node in filter(is_qlinear, layout.nodes):
        for position in range(len(node.input)):
            add(*node.input[position : position + 3])
    for node in layout.nodes:
        scales = [position for position, name in enumerate(node.input) if is_scale(name)]
        if scales and quantizes(node):
            of_the_result = scales[0] if node.op_type == "QLinearConcat" else scales[-1]
            add(node.output[0], *node.input[of_the_result : of_the_result + 2])
    moves = [
        (node.input[0], node.output[0]) for node in layout.nodes if node.op_type in KEEP_THEIR_SCALE and node.input
    ]
    for known, unknown in [*moves, *((result, operand) for operand, result in reversed(moves))]:
        if known in found:
            found.setdefault(unknown, found[known])
    return found


def codings_at_the_edges(model: ModelFile) -> dict[str, Coding]:
    """The quantizations that are known before the model has run, which include those of its inputs and outputs."""
    graph = model.proto.graph
    typed = (info for info in (*graph.input, *graph.output) if declared_type(info).elem_type)
    return codings_of(Layout(graph, {}, keeps_ifs=True), model, {info.name: declared_dtype(info) for info in typed})
