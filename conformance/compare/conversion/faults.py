"""Decides which of the regions that differ from the original are faults: those whose difference reaches the outputs.

Each difference is put into the original, and is only noted if no output moves. That excuses another number for minus
infinity in a mask, and rows of padding that nothing reads.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.regions import Region
from conformance.compare.distance import FLOAT32_STEP, floor_gap, is_within
from conformance.compare.effects import shifted
from generators.dtypes import Array, is_float
from reports.comparisons import LIMIT

_MOST_EFFECTS = 12  # regions whose effect is measured alone, each by a run of the original. The rest go together
_NOTABLE = 0.01  # an effect at which it matters that much of a tensor is clipped


class Fault(NamedTuple):
    region: Region
    effect: float | None  # how far it alone moves the outputs, if that was measured


def _without_rounding(pairing: Pairing, region: Region) -> Array:
    """The region's result with only its fault in it, and the original's elements wherever it just rounds.

    A result may be far off only where nothing looks, as at padding, and its rounding elsewhere must not count as an
    effect.
    """
    results = pairing.results(region)
    expected, got = results.expected, results.got
    if not region.is_wrong:
        return pairing.judge.clipped(region.name, expected)
    if got.shape != expected.shape or not is_float(got.dtype):
        return got
    with np.errstate(all="ignore"):
        is_near = np.abs(got.astype(np.float64) - expected.astype(np.float64)) <= region.allowed.largest
    the_near_only_round = not region.with_results(expected, np.where(is_near, got, expected)).is_wrong
    return np.where(is_near, expected, got) if the_near_only_round else got


def _effect(pairing: Pairing, regions: Sequence[Region]) -> float:
    """How far these regions' errors alone move the original's outputs. It is 0 if that is within their own rounding."""
    right, by_name = pairing.original.right, {one.original_name: one for one in regions}

    def change(name: str, value: Any) -> Any:
        if not (region := by_name.get(name)):
            return value
        return shifted(pairing.results(region).expected, _without_rounding(pairing, region), value)

    moved = (
        found.relative
        for found, value, is_known in zip(right.gaps_with(change), right.values, right.is_known)
        if is_known and not is_within(found, floor_gap(value, FLOAT32_STEP))
    )
    return max(moved, default=0.0)


def _clips_too_much(region: Region, effect: float, is_its_own_effect: bool) -> bool:
    """Whether a region's saturation is a fault. Every calibration clips a few outliers, which is an ordinary loss.

    It is a fault if it alone moves an output by over `LIMIT`, or if it takes over `LIMIT` of its tensor and moves an
    output by over `_NOTABLE`.
    """
    return (region.clipped.relative > LIMIT and effect > _NOTABLE) or (is_its_own_effect and effect > LIMIT)


def faults_among(pairing: Pairing) -> tuple[list[Fault], list[Region]]:
    """The faults, and the regions that part from the original without being one."""
    suspects = [one for one in pairing.regions if one.is_wrong or one.is_saturated]
    suspects.sort(key=lambda one: (not one.is_wrong, -max(one.found.relative, one.clipped.relative)))
    groups, others = [[one] for one in suspects[:_MOST_EFFECTS]], suspects[_MOST_EFFECTS:]
    groups += filter(None, ([one for one in others if one.is_wrong], [one for one in others if not one.is_wrong]))
    faults, harmless = [], []
    for group in groups:
        effect, is_alone = _effect(pairing, group), len(group) == 1
        for region in group:
            if effect and (region.is_wrong or _clips_too_much(region, effect, is_alone)):
                faults.append(Fault(region, effect if is_alone else None))
            elif effect or region.is_wrong:
                harmless.append(region)
    return faults, harmless
