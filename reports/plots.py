"""The geometry of the report's plots. The templates draw them."""

import math
from bisect import bisect_left
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby, pairwise

from reports.history import Night
from reports.records import Cell

_EDGES = (0, 0.001, 0.01, 0.03, 0.1, 0.3, 1)
_DECADES = 3  # that a trend shows below the whole tolerance


@dataclass(frozen=True)
class Bar:
    label: str
    count: int
    share: float  # of the longest


def histogram(cell: Cell) -> list[Bar]:
    counts = Counter(bisect_left(_EDGES, min(use, 1)) for use in cell.uses if use is not None)
    labels = ["exact", *(f"≤ {100 * edge:g}%" for edge in _EDGES[1:])]
    return [Bar(label, counts[n], counts[n] / max(counts.values())) for n, label in enumerate(labels)] if counts else []


@dataclass(frozen=True)
class Stretch:
    """Consecutive runs in which an op had the same state."""

    state: str
    first: Night
    last: Night
    runs: int


@dataclass(frozen=True)
class Trend:
    line: str  # an SVG path in a square of 100
    stretches: list[Stretch]
    releases: list[tuple[float, str, Night]]  # where the backend's version changed


def _height(use: float) -> float:
    return 100 * min(max(-math.log10(use), 0), _DECADES) / _DECADES if use else 100


def trend(nights: Sequence[Night], op: str, backend: str) -> Trend:
    """The plot of an op's worst error and state over the nights, each of which is a step of the same width."""
    points = [night.point(op, backend) for night in nights]
    width = 100 / len(nights)
    line, position, joined = [], 0, False
    for use, equal in groupby(point.worst_use if point else None for point in points):
        start, position = position, position + len(list(equal))
        if use is not None:
            line.append(f"{'V' if joined else f'M{start * width:.2f} '}{_height(use):.1f}H{position * width:.2f}")
        joined = use is not None
    stretches = []
    for state, group in groupby(zip(points, nights), key=lambda pair: pair[0].state if pair[0] else "not run"):
        same = [night for _, night in group]
        stretches.append(Stretch(state, same[0], same[-1], len(same)))
    versions = [(n * width, night.version(backend), night) for n, night in enumerate(nights) if night.version(backend)]
    return Trend("".join(line), stretches, [now for was, now in pairwise(versions) if was[1] != now[1]])
