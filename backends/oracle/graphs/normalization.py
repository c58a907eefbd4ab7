"""The standard ops that normalize."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import helper

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import current
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import rms_normalized, standardized
from backends.oracle.graphs.arithmetic import power
from backends.oracle.graphs.standard import require, standard
from backends.oracle.graphs.unary import Sqrt
from generators.dtypes import DType


def _from_axis(x: Bounded, axis: int) -> tuple[int, ...]:
    return tuple(range(x.ndim)[axis:])


def _in_the_stash(x: Bounded) -> Bounded:
    """The statistics may be taken in the `stash_type`, even where that is narrower than the input's."""
    return f.stored(bounded(x.value)).widened(x.radius)


def _by_channel(parameter: Bounded, x: Bounded) -> Bounded:
    return parameter.reshape(parameter.size, *[1] * (x.ndim - 2))


@standard
def LayerNormalization(
    x: Bounded, scale: Bounded, bias: Bounded | None = None, *, axis: int = -1, epsilon: float, stash_type: int = 1
) -> tuple[Bounded, Output, Output]:
    stash = helper.tensor_dtype_to_np_dtype(stash_type)
    with f.in_arithmetic(stash):
        values, *statistics = standardized(_in_the_stash(x), epsilon, _from_axis(x, axis))
    y = f.stored(f.stored(values) * scale)
    mean, inverse_deviation = (Output(one, dtype=stash) for one in statistics)
    return y if bias is None else y + bias, mean, inverse_deviation


@standard
def RMSNormalization(
    x: Bounded, scale: Bounded, *, axis: int = -1, epsilon: float, stash_type: int = 1, dtypes: Sequence[DType]
) -> Output:
    with f.in_arithmetic(helper.tensor_dtype_to_np_dtype(stash_type)):
        values = rms_normalized(_in_the_stash(x), epsilon, _from_axis(x, axis))
    return Output(f.stored(f.stored(values), dtypes[1]) * scale, dtype=dtypes[1])


@standard
def InstanceNormalization(x: Bounded, scale: Bounded, bias: Bounded, *, epsilon: float) -> Bounded:
    values = standardized(x, epsilon, _from_axis(x, 2)).values
    return f.stored(f.stored(values) * _by_channel(scale, x)) + _by_channel(bias, x)


@standard
def GroupNormalization(
    x: Bounded, scale: Bounded, bias: Bounded, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Bounded:
    """Before opset 21 the scale and the bias have a value for each group, and since then for each channel."""
    groups = x.reshape(len(x), num_groups, math.prod(x.shape[1:]) // num_groups)
    with f.in_arithmetic(helper.tensor_dtype_to_np_dtype(stash_type)):
        values = standardized(_in_the_stash(groups), epsilon).values.reshape(*x.shape)
    scale, bias = (_by_channel(one.repeat(x.shape[1] // one.size, 0), x) for one in (scale, bias))
    return f.stored(f.stored(values) * scale) + bias


@standard
def BatchNormalization(
    x: Bounded,
    *statistics: Bounded,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    is_test: int = 0,
    opset: int,
    outputs: Sequence[bool],
) -> Bounded:
    """As the product and the sum that kernels make of it, whose terms round apart."""
    is_training = training_mode or any(outputs[1:]) or (opset < 7 and not is_test)
    require(not is_training, "BatchNormalization in training mode")
    scale, bias, mean, variance = (_by_channel(one, x) if spatial else one for one in statistics)
    factor = f.stored(scale / f.stored(Sqrt(f.stored(variance + epsilon))))
    return f.stored(x * factor) + f.stored(bias - f.stored(mean * factor))


@standard
def MeanVarianceNormalization(x: Bounded, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Bounded:
    """Its epsilon is added after the square root. The function that defines it may take the variance in one pass."""
    chosen = tuple(axes or range(x.ndim))
    mean = x.mean(chosen, keepdims=True)
    in_one_pass = f.square(x).mean(chosen, keepdims=True) - f.square(mean)
    variance = f.either(f.square(x - mean).mean(chosen, keepdims=True), in_one_pass)
    return (x - mean) / (f.sqrt(variance) + epsilon)


def norm(x: Bounded, p: float, axes: int | tuple[int, ...]) -> Bounded:
    """The p-norm along the axes, which are kept."""
    if p == 1:
        return abs(x).sum(axes, keepdims=True)
    if p == 2:
        return f.sqrt(f.square(x).sum(axes, keepdims=True))
    total = power(abs(x), bounded(p)).sum(axes, keepdims=True)
    # The sum cannot be negative, though its radius may reach below 0.
    root = f.monotone(lambda v: np.maximum(v, 0) ** (1 / p), total)
    return root.widened(power(Bounded(total.value), bounded(1 / p)).radius)


@standard
def LpNormalization(x: Bounded, *, axis: int = -1, p: int = 2) -> Bounded:
    """A line of zeros stays as it is."""
    length = f.stored(norm(x, p, axis))
    return x / f.where(length.value == 0, Bounded(1, np.any(x.radius) * 1.0), length)


@standard
def LRN(x: Bounded, *, size: int, alpha: float, beta: float, bias: float) -> Bounded:
    """Kernels may slide the window, adding one square and taking another off, which keeps the errors of all before."""
    require(size % 2, "LRN with an even size, for which runtimes place the window differently")
    squares, padding = f.square(x), [(0, 0), (size // 2, size // 2), *[(0, 0)] * (x.ndim - 2)]
    padded = squares.rearranged(lambda array: np.pad(array, padding))
    sums = sum((padded[:, first : first + x.shape[1]] for first in range(1, size)), padded[:, : x.shape[1]])
    base = bias + bounded(alpha) / size * sums
    base = base.widened(2 * current().arithmetic.inner.unit * np.cumsum(np.abs(base.value), 1))
    return x / power(f.stored(base), Bounded(beta))
