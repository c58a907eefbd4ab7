"""The flat `atol` and `rtol` for a test of one case, derived from its bound and not fitted to a runtime."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backends.oracle.core.expected import Expected
from backends.oracle.driver.evaluation import Evaluation
from conformance.check.readings import Comparison
from generators.dtypes import Array

_RTOLS = (0.0, *(float(f"{digit}e{power}") for power in range(-16, 0) for digit in (1, 2, 5)))


@dataclass(frozen=True)
class Flat:
    """A tolerance of the form `|got - expected| <= atol + rtol * |expected|`, as NumPy and ONNX's tests have it."""

    atol: float
    rtol: float

    def __str__(self) -> str:
        return f"atol={self.atol:g}, rtol={self.rtol:g}"

    def accepts(self, comparison: Comparison, reference: Evaluation) -> bool:
        for output, expected in zip(comparison.outputs, reference.outputs):
            if output.got is None or output.uses is None or output.wrong_dtype:
                return False
            if expected.allowance is None:
                if output.mismatch:
                    return False
                continue
            got, stored = output.got.astype(float), expected.rounded().astype(float)
            close = np.isclose(got, stored, self.rtol, self.atol, equal_nan=True)
            if not np.all(close if expected.open is None else close | expected.open):
                return False
        return True


def rounded_up(value: float) -> float:
    """The value, rounded up to two digits."""
    if value < 1e-30:  # all that is left is a flushed subnormal
        return 1e-30 if value else 0.0
    power = math.floor(math.log10(value)) - 1
    return float(f"{math.ceil(value / 10.0**power)}e{power}")


def _deciding(need: Array, size: Array) -> tuple[Array, Array]:
    """Drops each element that cannot decide the tolerance, since an element of a smaller size needs more."""
    powers, most = size.view(np.int64) >> 52, np.zeros(2050)
    np.maximum.at(most, powers + 1, need)
    kept = need >= np.maximum.accumulate(most)[powers]
    return need[kept], size[kept]


def flat_tolerance(pairs: Sequence[tuple[Sequence[Expected], Sequence[Expected]]]) -> Flat:
    """The tightest pair that admits every right result.

    For each data set, `pairs` has the outputs that the test stores, and those of the runtime's own reading.
    """
    needs: list[Array] = [np.zeros(1)]
    sizes: list[Array] = [np.zeros(1)]
    total, count = 0.0, 1
    for reference, reading in pairs:
        for stored, own in zip(reference, reading):
            if own.allowance is None or own.value.shape != stored.value.shape:
                continue
            with np.errstate(all="ignore"):
                expected = stored.rounded().astype(float)
                need, size = np.asarray(np.abs(own.value - expected) + own.allowance), np.abs(expected)
            judged = np.isfinite(need) if own.open is None else np.isfinite(need) & ~own.open
            total, count = total + float(np.sum(size, where=judged)), count + int(np.count_nonzero(judged))
            needs.append(need[judged := judged & (need > 0)])
            sizes.append(size[judged])
    need, size = _deciding(np.concatenate(needs), np.concatenate(sizes))
    candidates = [Flat(rounded_up(float(np.max(need - rtol * size))), rtol) for rtol in _RTOLS]
    return min(candidates, key=lambda flat: flat.atol + flat.rtol * total / count)
