"""Cases as Hypothesis strategies. Each named choice of a generator is one of Hypothesis's own, with its weights."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise

from generators.conditions import Conditions, unmet
from generators.draft import CROWDED, Aim, Choose, Draft, evenly
from generators.engine import Choosing
from generators.real import forms_of
from generators.recipes import Drawn
from generators.steering import steering
from generators.traits import traits

_STRETCHES = 8  # more than an op has sizes to stretch


@lru_cache(maxsize=4096)
def _flattened(edges: tuple[float, ...], power: float) -> tuple[float, ...]:
    return tuple(accumulate((high - low) ** power for low, high in pairwise((0, *edges))))


def in_subset(draft: Draft, conditions: Conditions) -> Drawn | None:
    """Real cases cost too much to experiment on, so they are only filtered."""
    if conditions and draft.drawn[0].real:
        return None if unmet(conditions, traits(draft.drawn[1])) else draft.drawn
    return steering(draft.op, conditions).steer(draft) if conditions else draft.drawn


def aimed(op: str, aim: Aim, conditions: Conditions = ()) -> Choosing[Drawn | None]:
    """None where a case could not be brought into the subset."""
    return Choosing(lambda choose: in_subset(Draft(op, choose, aim), conditions))


def cases(op: str, conditions: Conditions = (), profile: str = "small", power: float = 1.0) -> Choosing[Drawn | None]:
    """With the aim among the choices. None of its options moves the later ones, so it shrinks away by itself.

    Each option's weight is raised to the `power`, so one below 1 makes rare options less rare.
    """

    def make(plain: Choose) -> Drawn | None:
        def choose(edges: Sequence[float]) -> int:
            return plain(edges if power == 1 or isinstance(edges, range) else _flattened(tuple(edges), power))

        if profile == "real" or (profile == "mixed" and forms_of(op) and choose((15, 16))):
            return in_subset(Draft(op, choose, Aim(real=True)), conditions)
        draft = Draft(op, choose, CROWDED if choose((3, 4)) else Aim())
        if choose((7, 8)):
            draft.stretch(choose(evenly(_STRETCHES)))
        return in_subset(draft, conditions)

    return Choosing(make)
