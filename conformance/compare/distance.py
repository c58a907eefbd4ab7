"""How far a model's outputs lie from the reference's, and how much of that rounding explains."""

import math
from collections.abc import Iterator, Sequence

import ml_dtypes
import numpy as np

from backends.oracle.core.bounded import TF32_PRODUCTS
from backends.oracle.core.context import STORAGE
from backends.oracle.core.evaluation import ALL_IN_FLOAT16, BFLOAT16_STORAGE
from backends.process import Backend
from conformance.check.compare import BEYOND
from generators.dtypes import Array, DType, from_adapter, is_float

# Kernels round once at each step, and not only in the weights, so those move by several units in the last place.
_LEAST_STEP = 4 * 2.0**-23
_LEAST_FLOOR = 16 * _LEAST_STEP
_CHUNK = 1 << 16
MASKED = 1e30  # an attention mask's stand-in for minus infinity would drown all other elements


def _epsilon(dtype: DType | str) -> float:
    return float(ml_dtypes.finfo(dtype).eps) if is_float(np.dtype(dtype)) else 0.0


def precision_of(backend: Backend) -> float:
    """The relative step of the floats that it computes in."""
    traded = backend.trades.get("*", ())
    bands = ("bfloat16", BFLOAT16_STORAGE), ("float16", ALL_IN_FLOAT16), ("float16", TF32_PRODUCTS)  # as many bits
    narrow = [name for name, band in bands if band.text in traded]
    narrow += [backend.spec.precision.removesuffix(STORAGE)] if backend.spec.precision else []
    return max([_LEAST_STEP, *map(_epsilon, narrow)])


def step_of(dtype: DType, precision: float) -> float:
    return max(precision, _epsilon(dtype))


def floor_of(dtype: DType, precision: float) -> float:
    """A distance that a few roundings give, and that is not worth looking into."""
    return max(_LEAST_FLOOR, 2 * step_of(dtype, precision))


def in_chunks(*arrays: Array) -> Iterator[list[Array]]:
    """As float64, a stretch at a time, since an activation can take much of the memory."""
    flat = [array.reshape(-1) for array in arrays]
    for start in range(0, flat[0].size, _CHUNK):
        yield [one[start : start + _CHUNK].astype(np.float64) for one in flat]


def largest_difference(first: Array, second: Array) -> float:
    """Among the ordinary numbers."""
    with np.errstate(all="ignore"):
        differences = (
            np.abs(a - b).max(where=np.abs(a) + np.abs(b) < MASKED, initial=0) for a, b in in_chunks(first, second)
        )
        return float(max(differences, default=0))


def distance(expected: Array, got: Array | None) -> float:
    """Relative, in the L2 norm."""
    got = from_adapter(got, expected.dtype) if isinstance(got, np.ndarray) else None
    if got is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return BEYOND
    if expected.dtype.kind in "Oc":
        return float(np.mean(got != expected)) if got.size else 0.0
    error = size = 0.0
    for wanted, numbers in in_chunks(expected, got):
        with np.errstate(all="ignore"):
            is_masked = (np.abs(wanted) > MASKED) & (wanted * numbers > MASKED**2)
            is_aside = is_masked | (np.isnan(wanted) & np.isnan(numbers))
            wanted[is_aside] = numbers[is_aside] = 0
            error, size = math.hypot(error, np.linalg.norm(numbers - wanted)), math.hypot(size, np.linalg.norm(wanted))
    return min(error / (size or math.sqrt(got.size)), BEYOND) if 0 < error < math.inf else BEYOND * (error != 0)


def distances(expected: Sequence[Array], got: Sequence[Array]) -> list[float]:
    if len(got) != len(expected):
        return [BEYOND] * len(expected)
    return [distance(*pair) for pair in zip(expected, got)]


def is_beyond_rounding(expected: Sequence[Array], got: Sequence[Array], precision: float) -> bool:
    return any(far > floor_of(one.dtype, precision) for one, far in zip(expected, distances(expected, got)))
