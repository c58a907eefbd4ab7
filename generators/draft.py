"""A case while it is drawn, and what the drawing aims at."""

from bisect import bisect
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeAlias

from generators.builder import SCHEMA_REVISION
from generators.real import ARCHITECTURE
from generators.recipes import Drawn, build_with

# From the running sums of the options' weights, to the number of one. Option 0 is the simplest.
Choose: TypeAlias = Callable[[Sequence[float]], int]

SEEDS = 2**30
_MOST_STRETCHED_BYTES = 500_000


def evenly(count: int) -> range:
    return range(1, count + 1)


def by_chance(random: Random) -> Choose:
    """Of Random's methods, only random() is promised to give the same sequence in every Python."""
    return lambda edges: bisect(edges, edges[-1] * random.random())


@dataclass(frozen=True)
class Aim:
    # Some cases are nearly ordinary, or one refusal would hide all behind it. Some combine much, as some faults need.
    feature_rates: tuple[float, ...] = (0.3, 0.3, 1.0, 1.0, 1.0, 2.5)
    crowded: bool = False  # each optional part of the newest schema is at least as likely as not
    stretch: int | None = None  # the turn of the size that passes a tile with a tail
    real: bool = False
    architecture: int | None = None


CROWDED = Aim((2.5,) * 6, crowded=True)


class Draft:
    """Each choice is made once, so the case can be built again with some changed and the rest kept."""

    def __init__(self, op: str, choose: Choose, aim: Aim) -> None:
        self.op, self.choose, self._aim = op, choose, aim
        self._seed = choose(evenly(SEEDS))
        self._rate = 1.0 if aim.real else aim.feature_rates[choose(evenly(len(aim.feature_rates)))]
        self.picks: dict[str, int] = {}  # a negative one counts from the last option
        if aim.architecture is not None:
            self.picks[ARCHITECTURE] = aim.architecture
        self.rebuild()
        if aim.stretch is not None:
            self.stretch(aim.stretch)

    def _pick(self, name: str, edges: Sequence[float]) -> int:
        if name not in self.picks:
            newest_only = self._aim.crowded and name == SCHEMA_REVISION
            self.picks[name] = self.choose((1.0,) * len(edges) if newest_only else edges)
        return min(self.picks[name], len(edges) - 1) % len(edges)

    def rebuild(self) -> None:
        aim = self._aim
        self.drawn: Drawn = build_with(self.op, self._pick, self._seed, self._rate, 0, aim.real, aim.crowded)

    def stretch(self, turn: int) -> None:
        """The other sizes make room, as far as they must."""
        picks, drawn, sizes = self.picks, self.drawn, self.drawn[0].stretches
        if not (names := [name for name, stretches in sizes.items() if stretches]):
            return
        long, tail = names[turn % len(names)], -1 - self.choose(evenly(2))
        for room in (0.5, 0.25, 0.0):
            self.picks = {name: int(pick * room) if name in sizes else pick for name, pick in picks.items()}
            self.picks[long] = tail
            self.rebuild()
            recipe, case = self.drawn
            is_long = recipe.picks.get(long, 0) >= recipe.offered.get(long, 1)
            if is_long and sum(given.value.nbytes for given in case.inputs if given) <= _MOST_STRETCHED_BYTES:
                return
        self.picks, self.drawn = picks, drawn
