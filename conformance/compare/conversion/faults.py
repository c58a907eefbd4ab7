"""Which of the regions that part from the original are faults? Those whose difference reaches the outputs."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.regions import Region
from conformance.compare.distance import FLOAT32_STEP, floor_gap, is_within
from conformance.compare.effects import shifted
from conformance.compare.right_outputs import LIMIT
from generators.dtypes import Array

_MOST_EFFECTS = 12  # each takes two runs of the original


class Fault(NamedTuple):
    region: Region
    effect: float | None  # how far it alone moves the outputs, if that was measured


def _effect(pairing: Pairing, regions: Sequence[Region], part: str) -> float:
    """Of the original with these regions' errors. It is 0 if the outputs move no more than by their own rounding."""
    right = pairing.original.right
    by_name: Mapping[str, Region] = {one.original_name: one for one in regions}

    def change(name: str, value: Any) -> Any:
        if name not in by_name:
            return value
        results = pairing.results(by_name[name])
        changed: Array = getattr(results, part)
        return shifted(results.expected, changed, value)

    moved = (
        found.relative
        for found, value, is_known in zip(right.gaps_with(change), right.values, right.is_known)
        if is_known and not is_within(found, floor_gap(value, FLOAT32_STEP))
    )
    return max(moved, default=0.0)


def _effect_beyond_rounding(pairing: Pairing, regions: Sequence[Region]) -> float:
    """A region can be far off only where nothing looks, as at padding. Then its rounding is all that is left."""
    effect = _effect(pairing, regions, "got")
    is_rounding = 0 < effect < 1 and effect <= _effect(pairing, regions, "rounded") / 2
    return 0.0 if is_rounding else effect


def faults_among(pairing: Pairing, max_error: float | None) -> tuple[list[Fault], list[Region]]:
    """The faults, and the regions that part from the original without being one."""
    suspects = [one for one in pairing.regions if one.is_wrong or one.is_saturated]
    suspects.sort(key=lambda one: (not one.is_wrong, -max(one.found.relative, one.clipped.relative)))
    groups = [[one] for one in suspects[:_MOST_EFFECTS]]
    for is_wrong in (True, False):
        groups += filter(None, [[one for one in suspects[_MOST_EFFECTS:] if one.is_wrong == is_wrong]])
    faults, harmless = [], []
    for group in groups:
        effect = _effect_beyond_rounding(pairing, group)
        for region in group:
            # Every calibration clips a few outliers. That is a loss like any other, until it is a large one by itself.
            is_large = region.clipped.relative > LIMIT or (len(group) == 1 and effect > max(LIMIT, max_error or 0))
            if effect and (region.is_wrong or is_large):
                faults.append(Fault(region, effect if len(group) == 1 else None))
            else:
                harmless.append(region)
    return faults, harmless
