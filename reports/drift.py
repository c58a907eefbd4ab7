"""Whether a backend's error has grown markedly on cases that still pass, which is a tolerance regression.

A case's "use" is its largest error divided by its tolerance. The thresholds come from 40 cases of each of eight ops
(Gelu, BiasGelu, MatMulNBits, DynamicQuantizeLSTM and four attention ops; 30 cases of four for OpenVINO), on AVX-512:

    compared                              cases that both passed   whose use moved   by a factor of
    ORT 1.32.0 and a repeat                                  267                 0
    ORT 1.26.0 and 1.32.0                                    253                 0
    OpenVINO 2025.3.0 and 2026.5.1                            84                 7     0.46 to 1.02
    ORT 1.32.0 and its WebAssembly build                     265                93     0.38 to 2.5

None of those is marked. A Gelu that is wrong by three parts in ten million still passes, and is marked.
"""

from collections.abc import Mapping
from dataclasses import dataclass

# Uses are recorded to three digits. A repeat of a run reproduces them all, so a larger change is real.
_RESOLUTION = 0.01
# A use below this counts as this: an error that was zero by luck has not grown without limit.
_FLOOR = 0.02
# Other correct kernels moved single cases by up to 2.6 times, and down as well as up. So the error must have
# tripled on three cases (or on half of fewer than six), and on four times as many as those where it fell to a third.
_FACTOR = 3.0
_FEWEST_GROWN, _GROWN_PER_SHRUNK = 3, 4
# One case is enough if it has grown this much, and has got this near to failing.
_LONE_FACTOR, _LONE_USE = 10.0, 0.5


@dataclass(frozen=True)
class Drift:
    marked: bool
    grown: tuple[int, ...]  # the numbers of the cases whose error grew, from the one that grew most
    shrunk: int  # how many cases have a smaller error


def highest_unmarked_use(before: float) -> float:
    """The use up to which a case's error has not grown markedly from `before`."""
    return float(f"{(1 - _RESOLUTION) * _FACTOR * max(before, _FLOOR):.3g}")


def drift(uses: Mapping[int, tuple[float, float]]) -> Drift | None:
    """How the errors have moved, given the use of each case before and after. None if none has."""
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
