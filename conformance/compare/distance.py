"""Measures how far apart two versions of a tensor are.

The error of an output is its relative L2 distance from the reference. Elements that the spec leaves open, such as those
at padding, are left out. So are mask values such as -1e9 that both sides have, since they would drown the rest.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import ml_dtypes
import numpy as np

from backends.oracle.core.bounded import TF32_PRODUCTS
from backends.oracle.core.context import STORAGE
from backends.oracle.core.narrowing import ALL_IN_FLOAT16, BFLOAT16_STORAGE
from backends.process import Backend
from conformance.check.compare import BEYOND
from generators.dtypes import Array, DType, from_adapter, is_float

# A kernel rounds several times within one node, so float32 values move by several units in the last place.
FLOAT32_STEP = 4 * 2.0**-23
_LEAST_FLOOR = 16 * FLOAT32_STEP
_CHUNK = 1 << 16
# Attention masks use a very negative number for minus infinity: -10000, -1e9 or the lowest of their type.
_MASKED = -9000.0
_HUGE = 1e30


class Gap(NamedTuple):
    relative: float  # in the L2 norm, as a share of the first tensor's
    largest: float  # the largest difference between floats. For other types, the number of elements that differ

    def joined(self, other: "Gap") -> "Gap":
        return Gap(max(self.relative, other.relative), max(self.largest, other.largest))


NO_GAP, UNLIKE = Gap(0.0, 0.0), Gap(BEYOND, math.inf)


def _epsilon(dtype: DType | str) -> float:
    return float(ml_dtypes.finfo(dtype).eps) if is_float(np.dtype(dtype)) else 0.0


def precision_of(backend: Backend) -> float:
    """The relative step of the floats that the backend says it computes in."""
    traded = backend.trades.get("*", ())
    bands = ("bfloat16", BFLOAT16_STORAGE), ("float16", ALL_IN_FLOAT16), ("float16", TF32_PRODUCTS)  # as many bits
    narrow = [name for name, band in bands if band.text in traded]
    narrow += [backend.spec.precision.removesuffix(STORAGE)] if backend.spec.precision else []
    return max([FLOAT32_STEP, *map(_epsilon, narrow)])


def step_of(dtype: DType, precision: float) -> float:
    return max(precision, _epsilon(dtype))


def floor_of(dtype: DType, precision: float) -> float:
    """The relative distance that a few roundings give, which is not worth looking into. It is 0 for integers."""
    return max(_LEAST_FLOOR, 2 * step_of(dtype, precision)) if is_float(dtype) else 0.0


def _in_chunks(*arrays: Array) -> Iterator[list[Array]]:
    """The arrays side by side as float64, a few elements at a time, since an activation can take much memory."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        yield [one[start : start + _CHUNK].astype(np.float64) for one in flat]


def _mask_threshold(value: Array) -> float:
    """The number below which elements stand for minus infinity. They lie far below all others, and would drown them."""
    others = [
        np.abs(chunk).max(where=(chunk > _MASKED) & (chunk < _HUGE), initial=-1.0) for (chunk,) in _in_chunks(value)
    ]
    largest = max(others, default=-1.0)
    return min(_MASKED, -100 * largest) if is_float(value.dtype) and largest >= 0 else -_HUGE


def magnitude(value: Array) -> float:
    """The largest absolute value in the tensor, leaving out mask values, huge numbers and NaN."""
    threshold = _mask_threshold(value)
    sizes = (np.abs(one).max(where=(one > threshold) & (one < _HUGE), initial=0) for (one,) in _in_chunks(value))
    return float(max(sizes, default=0))


def gap(right: Array, got: Any, is_open: Array | None = None) -> Gap:
    """How far `got` is from `right`. Elements that are open, or that are NaN in `right`, are left out.

    The result is `UNLIKE` for another shape or type, or for a difference that is not finite.
    """
    got = from_adapter(got, right.dtype) if isinstance(got, np.ndarray) else None
    if got is None or (got.shape, got.dtype) != (right.shape, right.dtype):
        return UNLIKE
    if is_open is not None:
        right, got = right[~is_open], got[~is_open]
    with np.errstate(all="ignore"):
        if not (unequal := int(np.count_nonzero(got != right))):
            return NO_GAP
        if right.dtype.kind in "Oc":
            return Gap(unequal / right.size, unequal)
        error = size = largest = 0.0
        threshold = _mask_threshold(right)
        for wanted, numbers in _in_chunks(right, got):
            is_masked = (wanted < threshold) & (numbers < _MASKED)
            is_aside = is_masked | ((wanted > _HUGE) & (numbers == wanted)) | np.isnan(wanted)
            wanted[is_aside] = numbers[is_aside] = 0
            error, size = math.hypot(error, np.linalg.norm(numbers - wanted)), math.hypot(size, np.linalg.norm(wanted))
            largest = max(largest, float(np.abs(numbers - wanted).max()))
    if not math.isfinite(error):
        return UNLIKE
    return Gap(min(error / (size or math.sqrt(got.size)), BEYOND), largest if is_float(right.dtype) else unequal)


def floor_gap(value: Array, precision: float) -> Gap:
    """The gap that a few roundings of this value give."""
    floor = floor_of(value.dtype, precision)
    return Gap(floor, floor * magnitude(value) if floor else 0.0)


def is_within(found: Gap, allowed: Gap, times: float = 1) -> bool:
    return found.relative <= times * allowed.relative and found.largest <= times * allowed.largest


def are_near(right: Mapping[str, Array], got: Mapping[str, Array], precision: float) -> bool:
    """Whether each value in `got` is no further from that in `right` than the roundings of a few nodes explain."""
    return all(is_within(gap(one, got.get(name)), floor_gap(one, precision), 4) for name, one in right.items())
