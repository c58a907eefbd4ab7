"""Whether error has grown on the same cases. docs/reports.md gives the measurements behind the thresholds."""

from collections.abc import Mapping
from dataclasses import dataclass

# Uses are recorded to three digits. A repeat of a run reproduces them all, so a larger change is real.
_RESOLUTION = 0.01
# A use below this counts as this: an error that was zero by luck has not grown without limit.
_FLOOR = 0.02
# Other correct kernels moved single cases by up to 2.6 times, and down as well as up.
_FACTOR = 3.0
_FEWEST_GROWN, _GROWN_PER_SHRUNK = 3, 4
# One case is enough if it has grown this much, and has got this near to failing.
_LONE_FACTOR, _LONE_USE = 10.0, 0.5


@dataclass(frozen=True)
class Drift:
    marked: bool
    grown: tuple[int, ...]  # cases, from the one that grew most
    shrunk: int


def drift(uses: Mapping[int, tuple[float, float]]) -> Drift | None:
    """From the use of each case before and after. None if nothing moved."""
    moved = {n: (old, new) for n, (old, new) in uses.items() if abs(new - old) > _RESOLUTION * max(old, new, 1e-4)}
    if not moved:
        return None
    growth = {n: max(new, _FLOOR) / max(old, _FLOOR) for n, (old, new) in moved.items()}
    up = sum(factor >= _FACTOR for factor in growth.values())
    down = sum(factor <= 1 / _FACTOR for factor in growth.values())
    one_sided = up >= _GROWN_PER_SHRUNK * down
    widespread = up >= min(_FEWEST_GROWN, len(uses) / 2)
    lone = any(factor >= _LONE_FACTOR and moved[n][1] >= _LONE_USE for n, factor in growth.items())
    grown = [n for n, (old, new) in moved.items() if new > old]
    grown.sort(key=lambda n: (-growth[n], moved[n][0] - moved[n][1]))
    return Drift((one_sided and widespread) or lone, tuple(grown), len(moved) - len(grown))
