"""How soon `fuzz` finds rare defects, beside plain drawing: `python -m benchmarks.fuzz`.

Both judge ONNX Runtime for the same processor time. A defect is found at the first tight pass that it would spoil.
"""

import argparse
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random
from typing import TypeAlias

import psutil

from backends.process import Backend
from backends.specs import resolve
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from conformance.options import add_options, seconds
from conformance.run.fuzz import explore
from generators.drawing import draw_profile
from generators.recipes import Drawn, input_sets
from generators.traits import Traits, traits

OPS = "FusedMatMul", "MatMulNBits", "MultiHeadAttention", "SkipLayerNormalization", "QLinearConv", "RotaryEmbedding"
_DEFECTS, _RARE = 200, 1 / 500  # for each op; the most share of plain cases that one spoils


@dataclass(frozen=True)
class Pass:
    seconds: float
    models: int
    traits: Traits
    use: float


Defect: TypeAlias = Callable[[Pass], bool]


def _processor_seconds() -> float:
    """Of the worker too."""
    me = psutil.Process()
    return sum(sum(one.cpu_times()[:4]) for one in (me, *me.children(recursive=True)))


def passes(op: str, seed: int, budget: float, steered: bool, backend: Backend) -> list[Pass]:
    checker, found = Checker(backend, lambda _: Hints(evaluations=0)), list[Pass]()
    began, spent, models = _processor_seconds(), 0.0, 0

    def judged(drawn: Drawn) -> float | None:
        nonlocal spent, models
        result, models = checker.check(input_sets(*drawn)), models + 1
        spent = spent if models % 20 else _processor_seconds() - began
        if result.verdict == "pass" and not result.loose:
            found.append(Pass(spent, models, traits(drawn[1]), result.use or 0))
        return result.use if result.verdict == "pass" else None

    if steered:
        explore(op, [()], seed, judged, lambda: spent > budget)
    for drawn in () if steered else draw_profile("small", op, seed, 10**9):
        judged(drawn)
        if spent > budget:
            break
    return found


def defects(reference: Sequence[Pass], random: Random) -> dict[str, list[Defect]]:
    """Rare among the plain cases of another seed, and each spoils at least one of them."""
    having: dict[tuple[str, str], set[int]] = {}
    for number, one in enumerate(reference):
        for trait in one.traits.items():
            having.setdefault(trait, set()).add(number)
    groups: dict[frozenset[tuple[str, str]], None] = {}
    for _ in range(1000 * _DEFECTS):
        group = random.sample(list(random.choice(reference).traits.items()), 3)
        if len(set.intersection(*(having[trait] for trait in group))) <= max(_RARE * len(reference), 1):
            groups[frozenset(group)] = None
        if len(groups) == _DEFECTS:
            break
    highest = sorted((one.use for one in reference), reverse=True)[: math.ceil(_RARE * len(reference))]

    def under(group: frozenset[tuple[str, str]]) -> Defect:
        return lambda one: group <= one.traits.items()

    def above(use: float) -> Defect:
        return lambda one: one.use >= use

    return {
        "wrong under three traits": [*map(under, groups)],
        "errors that are a little too large": [*map(above, highest)],
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument, "--op", "--seed")
    parser.add_argument("--seconds", type=seconds, default=10.0, help="for each op and way of drawing")
    options = parser.parse_args()
    firsts: dict[tuple[str, str], list[Pass | None]] = {}
    with Backend(resolve("ort"), 60) as backend:
        for op in options.op or OPS:
            planted = defects(passes(op, options.seed + 1, options.seconds, False, backend), Random(op))
            for way in ("plain", "fuzz"):
                found = passes(op, options.seed, options.seconds, way == "fuzz", backend)
                for kind, some in planted.items():
                    firsts.setdefault((kind, way), []).extend(next(filter(one, found), None) for one in some)
    print(f"| Defect | Planted | Drawing | Found in {options.seconds:g} s | Median seconds | Median models |")
    print("|---|--:|---|--:|--:|--:|")
    for (kind, way), all_firsts in sorted(firsts.items(), reverse=True):
        share = sum(map(bool, all_firsts)) / len(all_firsts)
        spent, models = (
            statistics.median(getattr(one, unit, math.inf) for one in all_firsts) for unit in ("seconds", "models")
        )
        print(f"| {kind} | {len(all_firsts)} | {way} | {share:.0%} | {spent:.1f} | {models:.0f} |")


if __name__ == "__main__":
    main()
