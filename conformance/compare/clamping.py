"""Recognises a harmless difference: a number that stands for "endless", clamped to the limit of a narrower type.

Exporters write the largest number of a type for "endless", as the end of a Slice or in a mask. A runtime that computes
in a narrower type puts that type's largest number there, which means the same. So it is only noted, and is no fault.
"""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from conformance.compare.distance import FLOAT32_STEP, Gap, floor_gap, floor_of, is_within
from conformance.compare.pieces import Judged
from conformance.compare.right_outputs import RightOutputs
from generators.dtypes import Array, is_float, is_integer

_FLOAT_LIMITS = [float(ml_dtypes.finfo(name).max) for name in ("float16", "bfloat16", "float32")]
_INTEGER_LIMITS = [float(np.iinfo(name).max) for name in ("int32", "uint32")]
_NEAR_A_LIMIT = 0.01  # relative. A score or an offset may have been added to the clamped number


def _clamped(expected: Array, got: Array | None) -> list[bool]:
    """For each wrong element, whether it stands at the limit of a narrower type and should lie beyond it."""
    if got is None or (got.dtype, got.shape) != (expected.dtype, expected.shape):
        return [False]
    if is_float(got.dtype):
        is_right = np.isclose(got.astype(float), expected.astype(float), floor_of(got.dtype, FLOAT32_STEP), 0, True)
        limits = _FLOAT_LIMITS
    elif is_integer(got.dtype):
        is_right, limits = got == expected, _INTEGER_LIMITS
    else:
        return [] if np.array_equal(got, expected) else [False]
    wanted, wrong = expected[~is_right].astype(float), got[~is_right].astype(float)
    is_at_a_limit = np.isclose(np.abs(wrong)[:, None], limits, _NEAR_A_LIMIT, 0).any(axis=1)
    return list(is_at_a_limit & (wanted * np.sign(wrong) > np.abs(wrong)))


def is_a_harmless_clamp(judged: Judged, right: RightOutputs, effects: Sequence[Gap]) -> bool:
    """Whether a subgraph is wrong only by clamping, at an inner value, and moves no output.

    `effects` says, for each of the model's outputs, how far the subgraph's error moves it.
    """
    are_inner = set(judged.expected).isdisjoint(right.names)
    moves_nothing = all(
        is_within(effect, floor_gap(value, FLOAT32_STEP))
        for effect, value, is_known in zip(effects, right.values, right.is_known)
        if is_known
    )
    if not (are_inner and moves_nothing):
        return False
    clamped = [one for name, value in judged.expected.items() for one in _clamped(value, judged.got.get(name))]
    return any(clamped) and all(clamped)
