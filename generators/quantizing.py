"""Draws the scales and zero points of ops that quantize each tensor as a whole."""

import numpy as np
from numpy.typing import DTypeLike

from generators.builder import NodeBuilder
from generators.dtypes import Array, integer_range
from generators.values import Shape

ACTIVATION_SCALE = 1 / 32  # the codes of an 8-bit type then span about -4 to 4
SMALL_CODES = 20


class PerTensor:
    """The style of one node's scales and zero points."""

    def __init__(self, node: NodeBuilder, dtype: DTypeLike, *, vectors: bool = True) -> None:
        """With `vectors`, scalars are sometimes written with the shape [1], as many exporters do.

        That is for ops whose shape inference in ONNX Runtime lets it pass.
        """
        self._node, self._dtype = node, np.dtype(dtype)
        self.shape = [1] if vectors and node.sometimes("scalars have the shape [1]") else []
        self._zero_points = node.usually("zero points", "drawn", "all 0", "some absent", p=0.4)
        # A tie is exact only if all scales are powers of two, and common only if results have few fractional bits.
        self.seeks_ties = node.sometimes("ties are common")

    def scale(self, name: str, typical: float = ACTIVATION_SCALE, shape: Shape | None = None) -> Array:
        shape = self.shape if shape is None else shape
        scales = self._node.scales(name, shape, typical, dtype=np.float32)
        if self.seeks_ties:
            return self._node.input(name, np.exp2(np.round(np.log2(scales))), weight=True, dtype=np.float32)
        return scales

    def factor(
        self, name: str, shape: Shape, zero_point: Array | None, dtype: DTypeLike, *, weight: bool = False
    ) -> None:
        """The codes of one side of a product. For ties, they stay within SMALL_CODES of their zero point."""
        if self.seeks_ties:
            middle = 0 if zero_point is None else int(zero_point.mean())
            low, high = np.clip([middle - SMALL_CODES, middle + SMALL_CODES], *integer_range(np.dtype(dtype)))
            self._node.integers(name, shape, low, high, weight=weight, dtype=dtype)
        else:
            self._node.quantized(name, shape, weight=weight, dtype=dtype)

    def output_scale(self, name: str, fitting: float) -> Array:
        """`fitting` is the scale at which the results just fill the range. A smaller one saturates them."""
        return self.scale(name, fitting * self._node.usually(f"{name} against the results", 1, 0.25, 4, p=0.3))

    def zero_point(self, name: str, dtype: DTypeLike | None = None) -> Array | None:
        node, dtype = self._node, self._dtype if dtype is None else dtype
        optional = node.schema.input_slot(node.schema.input_position(name)).optional
        if self._zero_points == "some absent" and optional and not node.one_of(f"has {name}", True, False):
            return None
        if self._zero_points == "all 0":
            return self.fixed(name, 0, dtype)
        return node.zero_points(name, self.shape, dtype=dtype)

    def fixed(self, name: str, value: Array | float, dtype: DTypeLike) -> Array:
        return self._node.input(name, np.full(self.shape, value), weight=True, dtype=dtype)
