"""How many planted defects the suite catches, beside flat tolerances: `python -m benchmarks.sharp`."""

import argparse
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain, islice

import numpy as np

from backends.oracle.core.expected import Expected
from backends.oracle.driver.evaluation import Evaluation, evaluate
from backends.process import Backend
from backends.specs import resolve
from benchmarks.defects import Defect, Wrong, defects_of, outputs_of
from conformance.check.readings import Readings
from conformance.check.verdict import Checker
from conformance.ops import select_ops
from conformance.options import DEFAULT_BACKENDS, add_options
from conformance.rules import rule_of
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import draw_cases, draw_profile
from generators.dtypes import Array
from generators.recipes import input_sets

PROFILE = "mixed"  # as in a default run
MODELS = 200
FURTHER_MODELS = 400  # in which to look for any effect of a defect that has shown none
FLAT = (1e-5, 1e-3, 0.0055)
DERIVED = "derived"
REAL_MODELS = {"ort": 40, "openvino": 10}  # for each op, to count the false alarms of flat tolerances


@dataclass
class Planting:
    kind: str
    name: str
    has_effect: bool = False
    caught_by: set[str | float] = field(default_factory=set)


def _largest_error(expected: Sequence[Expected], got: Sequence[Array]) -> float:
    """Against the oracle's rounded outputs, open elements aside."""
    largest = 0.0
    for output, theirs in zip(expected, got):
        ours = output.rounded()
        if ours.shape != theirs.shape:
            return np.inf
        with np.errstate(all="ignore"):
            differs = (ours != theirs) & ((ours == ours) | (theirs == theirs))
            differs &= True if output.open is None else ~output.open
            if differs.any() and ours.dtype.kind in "Oc":
                return np.inf
            if differs.any():
                errors = np.abs(ours[differs].astype(np.float64) - theirs[differs].astype(np.float64))
                largest = max(largest, float(np.nan_to_num(errors, nan=np.inf).max()))
    return largest


def _result(wrong: Wrong, case: Case, spec: Evaluation) -> tuple[Sequence[Array] | None, float]:
    """The wrong outputs, and their largest error."""
    try:
        got = wrong(case, spec)
    except Exception:  # a runtime would stop here too, so this is no wrong result to catch
        return None, 0.0
    return got, 0.0 if got is None else _largest_error(spec.outputs, got)


def _try(defect: Defect, planting: Planting, case: Case, spec: Evaluation, counts: bool) -> None:
    got, error = _result(defect.wrong, case, spec)
    planting.has_effect |= error > 0
    if defect.unconditional and not planting.has_effect:
        planting.has_effect = _result(defect.unconditional, case, spec)[1] > 0
    if got is not None and error and counts:
        planting.caught_by |= {tolerance for tolerance in FLAT if error > tolerance}
        readings = Readings(case, got, spec, rule_of(case.op).accepts)
        if DERIVED not in planting.caught_by and all(one.use > 1 for one in chain(readings.tight(), readings.wide())):
            planting.caught_by.add(DERIVED)


def models_of(op: str, seed: int) -> Iterator[tuple[bool, Recipe, Case]]:
    """Each with whether a catch counts. The real ones of a stretch come last, when few defects are left to try."""
    drawn = draw_profile(PROFILE, op, seed, MODELS + FURTHER_MODELS)
    for counts, stretch in ((True, islice(drawn, MODELS)), (False, drawn)):
        real = []
        for recipe, case in stretch:
            if recipe.real:
                real.append((counts, recipe, case))
            else:
                yield counts, recipe, case
        yield from real


def plant(
    defects: Iterable[Defect], models: Iterable[tuple[bool, Recipe, Case]], judges: set[str | float]
) -> dict[Defect, Planting]:
    """Those that have an effect. Each is tried until all these judges have caught it."""
    plantings = {defect: Planting(defect.kind, defect.name) for defect in defects}

    def pending(counts: bool) -> list[Defect]:
        return [d for d, t in plantings.items() if (judges - t.caught_by if counts else not t.has_effect)]

    for counts, recipe, first in models:
        if not pending(counts):
            break
        before: list[Array] = []
        for drawn in input_sets(recipe, first) if counts else [first]:
            case = drawn.after(before)
            spec = evaluate(case)
            for defect in pending(counts):
                _try(defect, plantings[defect], case, spec, counts)
            before = outputs_of(spec) if recipe.steps > 1 else []
    return {defect: planting for defect, planting in plantings.items() if planting.has_effect}


def plantings_of(op: str, seed: int) -> list[Planting]:
    expected = [evaluate(case) for _, case in draw_cases(op, seed, 60)]
    return list(plant(defects_of(op, expected, seed), models_of(op, seed), {DERIVED, *FLAT}).values())


@cache
def _backend(name: str) -> Backend:
    return Backend(resolve(name), 60)


def false_alarms(op: str, seed: int) -> Counter[str | float]:
    """Of the real runtimes' right results, how many each flat tolerance would fail."""
    counts: Counter[str | float] = Counter()
    for name in DEFAULT_BACKENDS if not rule_of(op).random else ():
        checker = Checker(_backend(name))
        for _, case in draw_profile(PROFILE, op, seed, REAL_MODELS[name]):
            result = checker.check([case])
            if result.outcome.lacks_op:
                break
            if result.verdict == "pass" and result.readings:
                expected = result.expected[0].outputs
                error = _largest_error(expected, [one.fitted(got) for one, got in zip(expected, result.readings.got)])
                counts.update(["right", *(tolerance for tolerance in FLAT if error > tolerance)])
    return counts


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument, "--op", "--seed")
    options = parser.parse_args()
    ops = select_ops(options.op)
    with ProcessPoolExecutor() as pool:
        by_op = dict(zip(ops, pool.map(partial(plantings_of, seed=options.seed), ops)))
        plantings = [planting for found in by_op.values() for planting in found]
        alarms = sum(pool.map(partial(false_alarms, seed=options.seed), ops), Counter[str | float]())

    print(f"{len(plantings)} defects in {len(ops)} ops; the share caught within {MODELS} models:\n")
    print("| Defect | Planted | Derived bound |", " | ".join(f"Flat {tolerance:g}" for tolerance in FLAT), "|")
    print("|---" * (3 + len(FLAT)) + "|")
    for kind in [*sorted({planting.kind for planting in plantings}), "all"]:
        group = [planting for planting in plantings if kind in (planting.kind, "all")]
        shares = (f"{sum(judge in one.caught_by for one in group) / len(group):.1%}" for judge in (DERIVED, *FLAT))
        print(f"| {kind} | {len(group)} |", " | ".join(shares), "|")
    shares = (f"{alarms[tolerance] / max(alarms['right'], 1):.1%}" for tolerance in FLAT)
    print(f"| false alarms on {alarms['right']} right results | | |", " | ".join(shares), "|")
    print("\nSurvivors:")
    for op, found in by_op.items():
        for planting in (one for one in found if DERIVED not in one.caught_by):
            print(f"- {op}, {planting.kind}: {planting.name}")


if __name__ == "__main__":
    main()
