"""The cases of a seed, and their names.

Case N is drawn through Hypothesis's engine, from a provider that is seeded with the op, the seed and N. From case 50
on, one case in four stretches a size past a tile, the sizes taking turns. Another takes about half of all optional
parts, and a third is aimed at the pairs of options that the run has not met. From case 200 on, more features are
combined.

A seed gives the same forms and sizes on every platform, so a name such as `Gelu:0:7` means the same case everywhere. A
few values differ in their last bits, because NumPy computes them with the system's own mathematical library.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, islice
from itertools import count as numbers
from math import isqrt
from random import Random

from generators.case import Case
from generators.conditions import Conditions, within
from generators.covering import Covering
from generators.cutting import CUT, cut_down
from generators.draft import CROWDED, SEEDS, Aim, Choose, Draft, evenly
from generators.dtypes import name_of
from generators.engine import Choosing, seeded_example
from generators.errors import InputError
from generators.graphs.mutations import KINDS
from generators.graphs.patterns import PATTERNS, build_graph
from generators.graphs.walk import recipe_of, walk
from generators.ops import GENERATORS
from generators.real import forms_of
from generators.recipes import SPELLED_OUT, Drawn, build, from_spelling
from generators.strategies import aimed
from generators.traits import traits

# The first cases of a seed have shown what single features do, so a long run spends the rest on combinations.
_FIRST_CASES, _LATER = 200, Aim((0.3, 1.0, 1.0, 2.5, 2.5, 2.5))
# Chance seldom brings a given long axis, or two rare options together. So after the cases of a default run, every
# other one is aimed at these.
_FIRST_AIMED = 50
_MOST_IN_VAIN = 200  # draws in a row that give no new case
_REAL_TRIES = {"real": 40, "mixed": 4}  # for one that is within a subset
_FURTHER_FROM = 10**9  # the number of the first further case
REAL, GRAPH, FURTHER = "real", "graph", "further"  # what the names of such cases begin with


def _aim(number: int) -> Aim:
    if number < _FIRST_AIMED or number % 2 == 0:
        return Aim() if number < _FIRST_CASES else _LATER
    return Aim(stretch=number // 4) if number % 4 == 1 else CROWDED


def _small(op: str, seed: int, number: int, conditions: Conditions = ()) -> Drawn | None:
    aim = Aim() if number >= _FURTHER_FROM else _aim(number)
    drawn = seeded_example(aimed(op, aim, conditions), f"{seed} {op} {number}")
    return drawn and (replace(drawn[0], name=drawn[0].name or str(number)), drawn[1])


def draw_cases(op: str, seed: int, count: int, start: int = 0) -> Iterator[Drawn]:
    """Cases `start` to `start + count - 1` of this op and seed."""
    return filter(None, (_small(op, seed, number) for number in range(start, start + count)))


def draw_further(
    op: str, seed: int, count: int, subsets: Sequence[Conditions] = ((),), start: int = 0
) -> Iterator[Drawn]:
    """Small cases that no number of `--examples` reaches."""
    for number in range(start, start + count):
        if drawn := _small(op, seed, _FURTHER_FROM + number, subsets[number % len(subsets)]):
            name = drawn[0].name
            yield replace(drawn[0], name=f"{FURTHER}{number}" if name.isdecimal() else name), drawn[1]


def draw_real(op: str, seed: int, number: int) -> Drawn:
    """The architectures take turns, from one that the seed picks."""
    order = sorted(range(len(forms_of(op))), key=lambda n: Random(f"{seed} {op} architecture {n}").random())
    aim = Aim(real=True, architecture=order[number % len(order)])
    drawn = seeded_example(aimed(op, aim), f"{seed} {op} real {number}")
    assert drawn
    return replace(drawn[0], name=f"{REAL}{number}"), drawn[1]


def _pair(op: str, kinds: Sequence[str], choose: Choose) -> Drawn:
    """Any form and sizes, with mutations of two of these `kinds`, or now and then of three."""
    seed, count, chosen = choose(evenly(SEEDS)), 2 + choose((4, 5)), set[str]()
    while len(chosen) < count:
        chosen.add(kinds[choose(evenly(len(kinds)))])
    return build_graph(op, lambda name, edges: int(name in chosen) if name in KINDS else choose(edges), seed)


def draw_graphs(op: str, seed: int, count: int, start: int = 0) -> Iterator[Drawn]:
    """Of a pattern: first the walk through its single mutations, and then pairs of them."""
    steps = walk(op, seed)
    changes = Counter(step.kind for step in steps if step.kind)
    kinds = [kind for kind, many in sorted(changes.items()) for _ in range(isqrt(many))]
    for number in range(start, start + count):
        name = f"{seed} {op} graph {number}"
        if number < len(steps):
            recipe, case = build(recipe_of(op, steps[number], Random(name)))
        else:
            recipe, case = seeded_example(Choosing(partial(_pair, op, kinds)), name)
        yield replace(recipe, name=f"{GRAPH}{number}"), case


def draw_named(op: str, seed: int, name: str) -> Drawn:
    """`name` is the N of OP:SEED:N, such as `17`, `real2` or `real2~7`."""
    if CUT in name:
        whole, _, cuts = name.rpartition(CUT)
        return cut_down(draw_named(op, seed, whole)[0], int(cuts))
    if name.startswith(GRAPH):
        if op not in PATTERNS:
            raise InputError(f"no pattern fuses to {op}")
        return next(draw_graphs(op, seed, 1, start=int(name.removeprefix(GRAPH))))
    if op not in GENERATORS:
        raise InputError(f"{op} is a fusion pattern, so its cases have names such as {op}:{seed}:{GRAPH}0")
    if name.startswith(SPELLED_OUT):
        return from_spelling(op, name)
    if name.startswith(FURTHER):
        return next(draw_further(op, seed, 1, start=int(name.removeprefix(FURTHER))))
    if not name.startswith(REAL):
        return next(draw_cases(op, seed, 1, start=int(name)))
    if not forms_of(op):
        raise InputError(f"no published architecture in the suite has {op}")
    return draw_real(op, seed, int(name.removeprefix(REAL)))


def _slots(profile: str, op: str, seed: int, subsets: Sequence[Conditions]) -> Iterator[Drawn | None]:
    has_real = bool(forms_of(op)) and profile != "small"
    reals = (draw_real(op, seed, number) for number in numbers())
    covering = Covering()
    for number in numbers():
        period = 16 if number < _FIRST_CASES else 100
        if has_real and (profile == REAL or number % period == period - 1):
            tries = islice(reals, _REAL_TRIES[profile])
            if real := next((one for one in tries if not any(subsets) or within(subsets, traits(one[1]))), None):
                yield real
                continue
            has_real = False
            if profile == REAL:
                return
        if number >= _FIRST_AIMED and number % 4 == 2 and not any(subsets):
            strategy = Choosing(lambda choose: covering.aim(Draft(op, choose, Aim())))
            drawn: Drawn | None = seeded_example(strategy, f"{seed} {op} pairs {number}")
        else:
            drawn = _small(op, seed, number, subsets[number % len(subsets)])
        if drawn:
            covering.note(drawn[0])
        yield drawn


def fingerprint(case: Case) -> str:
    """Equal for equal cases. Known findings store it, so it must not depend on the process."""
    digest = hashlib.sha256(repr((case.attributes, case.outputs, case.consumer)).encode())
    for given in case.inputs:
        if given is None:
            digest.update(b"absent")
            continue
        value = given.value
        digest.update(repr((name_of(value.dtype), value.shape, given.constant, given.symbolic_axes)).encode())
        digest.update(repr(value.tolist()).encode() if value.dtype.kind == "O" else value.tobytes())
    return digest.hexdigest()[:12]


def _without_repeats(slots: Iterable[Drawn | None]) -> Iterator[Drawn]:
    seen, in_vain = set(), 0
    for drawn in slots:
        if drawn and (key := drawn[0].name if drawn[0].real else fingerprint(drawn[1])) not in seen:
            seen.add(key)
            in_vain = 0
            yield drawn
        elif (in_vain := in_vain + 1) == _MOST_IN_VAIN:
            return


def draw_profile(
    profile: str, op: str, seed: int, count: int, subsets: Sequence[Conditions] = ((),)
) -> Iterator[Drawn]:
    """`count` different cases, which take the subsets in turn.

    In `mixed`, real cases take the places of small ones: one in 16 of the first cases, and then one in 100.
    In `full`, each real node of the op comes once, after `count` small cases.
    """
    if profile == "full":
        reals = (draw_real(op, seed, number) for number in range(len(forms_of(op))))
        wanted = (real for real in reals if not any(subsets) or within(subsets, traits(real[1])))
        return chain(draw_profile("small", op, seed, count, subsets), wanted)
    return islice(_without_repeats(_slots(profile, op, seed, subsets)), count)
