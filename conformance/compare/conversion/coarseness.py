"""Measures how much error a region's types and scales explain, by running it with each operand moved by one step.

A step is one code of a quantized tensor, or one unit in the last place of a float. Rounding moves a number by half a
step at most and by 0.29 steps on average, so a region that only rounds stays well within the error of such a run.
"""

import re
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from backends.oracle.graphs.fused import MOVERS
from conformance.compare.conversion.codes import is_code_type, is_qlinear
from conformance.compare.distance import FLOAT32_STEP, step_of
from conformance.compare.sensitivity import SETTINGS
from conformance.model_file import is_contrib
from conformance.models.walk import Value
from generators.dtypes import Array, integer_range, is_float
from generators.model import attributes_of
from generators.schema import schemas

_NO_CODES = re.compile("zero_point|zp|mask")  # in the name of an input in its op's schema
_BIASES = ("B", "C", "x")  # the int32 codes of QLinearConv, QGemm and DequantizeLinear
# Equal activations all round the same way, as the weights of a flat softmax do. These draws move them all one way.
_DIRECTIONS = {1: 1, 2: -1}


def _slot(node: onnx.NodeProto, position: int) -> str:
    if node.op_type in schemas():
        return schemas()[node.op_type].input_name(position)
    return onnx.defs.get_schema(node.op_type).inputs[position].name if onnx.defs.has(node.op_type) else ""


def holds_codes(node: onnx.NodeProto, position: int, value: Array) -> bool:
    """Whether this operand of the node is a quantized tensor, and not a zero point, an index or a mask."""
    if value.dtype == np.int32:
        return is_qlinear(node) and _slot(node, position) in _BIASES
    if not is_code_type(value.dtype) or (position and value.size <= 1):
        return False
    if node.op_type == "Cast":  # some tools write a dequantization as a Cast and a Mul
        return bool(value.astype(np.float32).max(initial=0) > 1)
    takes_codes = is_contrib(node) or is_qlinear(node) or node.op_type.endswith("Integer")
    return takes_codes and not _NO_CODES.search(_slot(node, position))


def _packed_bits(node: onnx.NodeProto) -> int:
    """The width of the codes in the node's uint8 weights."""
    stated = attributes_of(node)
    usual = 4 if node.op_type in ("MatMulNBits", "MatMulBnb4", "GatherBlockQuantized", "QMoE") else 8
    return int(stated.get("bits", stated.get("expert_weight_bits", usual)))


@cache
def _moved_bytes(bits: int) -> Array:
    """A table of packed bytes with each code moved up or down by one, indexed by a random byte and the packed byte."""
    chance, packed, top = np.arange(256)[:, None], np.arange(256), 2**bits - 1
    moved = np.zeros((256, 256), np.int64)
    for shift in range(0, 8, bits):
        moved |= np.clip((packed >> shift & top) + 2 * (chance >> shift & 1) - 1, 0, top) << shift
    return moved.astype(np.uint8).ravel()


class Disturbance:
    """One random draw that moves each operand of a region by a step.

    The `exact` values are the same in both models, and the `given` ones come from outside the region.
    """

    def __init__(self, number: int, exact: Collection[str], given: Collection[str]) -> None:
        self._rng, self._direction = np.random.default_rng(number), _DIRECTIONS.get(number, 0)
        self._exact, self._given = exact, given

    def _random_bytes(self, value: Array) -> Array:
        return np.frombuffer(self._rng.bytes(value.size), np.uint8).reshape(value.shape)

    def _signs(self, value: Array, direction: int) -> Any:
        return direction or (self._random_bytes(value) & 1).astype(np.int8) * 2 - 1

    def _floats(self, value: Array, direction: int = 0) -> Array:
        """The floats moved by one step. Small whole numbers are masks, counts or positions, which no type rounds."""
        numbers = value.astype(np.float64 if value.dtype == np.float64 else np.float32)
        step = step_of(value.dtype, FLOAT32_STEP)
        with np.errstate(all="ignore"):
            if np.array_equal(numbers, np.rint(numbers)) and np.abs(numbers).max(initial=0) * step <= 1:
                return value
            steps = np.abs(numbers) * step + float(ml_dtypes.finfo(value.dtype).smallest_subnormal)
            moved = np.asarray(numbers + self._signs(value, direction) * steps).astype(value.dtype)
            return np.where(np.isfinite(moved), moved, value)

    def _codes(self, value: Array, direction: int = 0, bits: int = 8) -> Array:
        if is_float(value.dtype):
            return self._floats(value, direction)
        if value.dtype == np.uint8 and bits in (2, 4):
            return np.asarray(_moved_bytes(bits)[self._random_bytes(value).astype(np.uint16) << 8 | value])
        wide = value.astype(np.int16 if value.dtype.itemsize == 1 else np.int64)
        return np.asarray(np.clip(wide + self._signs(value, direction), *integer_range(value.dtype))).astype(
            value.dtype
        )

    def _before_dynamic_quantization(self, value: Array) -> Array:
        numbers = value.astype(np.float32)
        step = (numbers.max(initial=0) - numbers.min(initial=0)) / 255
        return np.asarray(numbers + self._signs(value, self._direction) * step).astype(value.dtype)

    def operands(self, node: onnx.NodeProto, given: Mapping[str, Value]) -> dict[str, Any]:
        values = {name: one.content for name, one in given.items()}
        if node.op_type in MOVERS or node.op_type in ("Shape", "Size"):
            return values
        for position, name in enumerate(node.input[: SETTINGS.get(node.op_type)]):
            if not name or not isinstance(value := given[name].content, np.ndarray):
                continue
            direction = 0 if given[name].constant or name in self._given else self._direction
            if position == 0 and node.op_type.startswith("DynamicQuantize"):
                values[name] = self._before_dynamic_quantization(value)
            elif name in self._exact:
                continue
            elif holds_codes(node, position, value):
                values[name] = self._codes(value, direction, _packed_bits(node))
            elif is_float(value.dtype) and value.dtype.itemsize > 1:
                values[name] = self._floats(value, direction)
        return values

    def result(self, value: Array, is_codes: bool) -> Array:
        if is_codes:
            return self._codes(value)
        return self._floats(value) if is_float(value.dtype) else value
