"""Moves a model's floats by rounding errors, to measure how far apart two right results can be.

An output's sensitivity to rounding is its distance between two runs of the reference, one of which moves each node's
result by a few units in the last place. It is the largest of several draws, since one flipped code of a quantization
makes it jump. The backend's own rounding never counts towards it, or a backend could excuse itself.
"""

import numpy as np
import onnx

from backends.oracle.graphs.fused import MOVERS
from conformance.compare.distance import step_of
from conformance.model_file import nodes_within, subgraphs
from conformance.models.walk import reads
from generators.dtypes import Array, is_float

# A right backend may be off by this many times the sensitivity, since that is only the largest of a few draws.
TIMES_SENSITIVITY = 4
_WITH_ONE_RESULT = MOVERS | {"Cast"}  # every runtime that computes these gives the same bits
# By op, the input position from which floats are settings, such as a scale or an exponent, and are never moved.
SETTINGS = {"Resize": 1, "Upsample": 1, "Range": 0, "Pow": 1}


def rounded_values(graph: onnx.GraphProto, inputs: set[str]) -> set[str]:
    """The values in which runtimes round differently: those that are computed from the inputs' elements.

    Floats that follow from shapes and constants alone are left out, since they often end as a size.
    """
    varying, exact, settings = set(inputs), set[str](), set[str]()
    for node in nodes_within(graph):
        varying.update(info.name for inner in subgraphs(node) for info in inner.input)
        if node.op_type not in ("Shape", "Size") and not varying.isdisjoint(reads(node)):
            varying.update(node.output)
            exact.update(node.output if node.op_type in _WITH_ONE_RESULT else ())
        settings.update(node.input[SETTINGS.get(node.op_type, len(node.input)) :])
    return varying - exact - settings


class Draw:
    """One random rounding. Each odd draw mirrors the one before, since a tie flips only one way."""

    def __init__(self, number: int, precision: float, names: set[str]) -> None:
        self._rng, self._sign = np.random.default_rng(number // 2), (-1) ** number
        self._precision, self._names = precision, names

    def moved(self, name: str, value: Array) -> Array:
        """The value with a random rounding error. Tensors of whole numbers are masks, counts or positions, and stay."""
        is_float_tensor = isinstance(value, np.ndarray) and is_float(value.dtype) and value.dtype.itemsize > 1
        if name not in self._names or not is_float_tensor:
            return value
        numbers = value.astype(np.result_type(np.float32, f"f{value.dtype.itemsize}"))
        shares = (self._rng.random(value.shape, np.float32) - 0.5) * (2 * self._sign)
        with np.errstate(all="ignore"):
            if np.array_equal(numbers, np.rint(numbers)):
                return value
            moved = np.asarray(numbers + numbers * shares * step_of(value.dtype, self._precision)).astype(value.dtype)
            return np.where(np.isfinite(moved), moved, value)
