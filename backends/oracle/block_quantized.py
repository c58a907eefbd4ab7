"""Ops whose weights are quantized in blocks."""

import numpy as np

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import envelope, reading
from backends.oracle.core.evaluation import formula
from backends.oracle.core.functions import round_trip, stored, where, zeros
from backends.oracle.core.quantization import ANY_QUANTIZATION, FLOAT_ACTIVATIONS, round_to_even, unpack
from generators.dtypes import Array
from generators.errors import InputError

INT8_ACTIVATIONS = "int8 activations, symmetric per block"
FLOAT16_ACTIVATIONS = "float16 activations"
BFLOAT16_ACTIVATIONS = "bfloat16 activations"


def block_weights(
    B: Array, scales: Bounded, zero_points: Bounded | Array | None, block_of: Array, N: int, bits: int
) -> Bounded:
    """The (N, K) weights. `block_of` has the block of each of the K input features."""
    codes = unpack(B.reshape(N, -1), bits)[:, : len(block_of)]
    if zero_points is None:
        zero = bounded(2 ** (bits - 1))
    elif isinstance(zero_points, Bounded):
        zero = zero_points.reshape(N, -1)[:, block_of]
    else:
        zero = Bounded(unpack(zero_points.reshape(N, -1), bits)[:, block_of])
    return stored((Bounded(codes) - zero) * scales.reshape(N, -1)[:, block_of])


def _int8_steps(A: Bounded, block_size: int) -> Bounded:
    """For each activation, the step that maps the largest of its block to 127."""
    starts = np.arange(0, A.shape[-1], block_size)
    largest = abs(A).rearranged(lambda array: np.maximum.reduceat(array, starts, axis=-1))
    return where(largest.value > 0, largest / 127, 1)[..., np.arange(A.shape[-1]) // block_size]


def at_accuracy_level(A: Bounded, accuracy_level: int, block_size: int) -> Bounded:
    """The activations as a runtime may use them."""
    if accuracy_level == 4:
        if envelope(ANY_QUANTIZATION):
            return A.widened(_int8_steps(A, block_size).value / 2)
        if reading(FLOAT_ACTIVATIONS, INT8_ACTIVATIONS) == INT8_ACTIVATIONS:
            steps = _int8_steps(A, block_size)
            return round_to_even(A / steps) * steps
    for level, narrow, dtype in ((2, FLOAT16_ACTIVATIONS, "float16"), (3, BFLOAT16_ACTIVATIONS, "bfloat16")):
        if accuracy_level == level and reading(FLOAT_ACTIVATIONS, narrow) == narrow:
            return round_trip(A, dtype)
    return A


@formula
def MatMulNBits(
    A: Bounded,
    B: Array,
    scales: Bounded,
    zero_points: Bounded | Array | None,
    g_idx: Array | None,
    bias: Bounded | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Bounded:
    if weight_prepacked:
        raise InputError("prepacked weights have a layout of CUDA's own, which is not documented")
    if B.size:
        block_of = np.arange(K) // block_size if g_idx is None else g_idx[:K]
        weights = block_weights(B, scales, zero_points, block_of, N, bits)
        Y = at_accuracy_level(A, accuracy_level, block_size) @ weights.transpose()
    else:  # an omitted projection
        Y = zeros(*A.shape[:-1], N)
    return Y if bias is None else stored(Y) + bias
