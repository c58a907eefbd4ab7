"""Fuzzes one op on one backend for a given time.

Hypothesis's `target()` steers the cases towards untried pairs of traits, and towards errors near the tolerance. The
cases nearest to their tolerance also run on other values. Minimising the findings comes on top of the time.
"""

import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from heapq import nlargest
from itertools import combinations, count
from pathlib import Path
from random import Random

import hypothesis
from hypothesis import strategies as st
from hypothesis.configuration import set_hypothesis_home_dir
from hypothesis.database import DirectoryBasedExampleDatabase

from conformance.run.cell import CellJudge
from conformance.triage.classify import Classified
from generators.choices import Recipe
from generators.conditions import Conditions, within
from generators.drawing import fingerprint
from generators.engine import seeded_example
from generators.errors import InputError
from generators.recipes import Drawn, build, from_spelling, spelled_out
from generators.shrinking import QUIET
from generators.strategies import cases
from generators.traits import Traits, traits

EXAMPLES = "examples"  # the database's folder, within the run's
_WIDE, _CLIMBING = 600, 100  # cases in a round of plain drawing, and in a round that `target()` steers
_FLATNESS = 0.5  # the power to which options' weights are raised; below it, too many cases are refused or empty
_CLOSEST, _AGAIN = 5, 6  # after every 6 cases, one of the 5 nearest to their tolerance runs on other values
_MOST_INCONCLUSIVE = 20  # inconclusive cases that a cell may try past its time, in search of a conclusive one
_KEPT = 3  # failures of each symptom that are saved for the next run
_COMMON = 0.3  # a trait's value is rare below that share of the cases


class _Done(BaseException):
    """Ends the fuzzing. It is no Exception, which Hypothesis would take for a failure and so run the case again."""


class Novelty:
    def __init__(self) -> None:
        self._cases, self._counts = 0, Counter[tuple[str, str]]()
        self._tried: set[int] = set()

    def of(self, found: Traits) -> int:
        """Counts this case's pairs of rare traits that no case before has had, and remembers them."""
        self._cases += 1
        self._counts.update(found.items())
        rare = [trait for trait in found.items() if self._counts[trait] <= max(_COMMON * self._cases, 1)]
        pairs = set(map(hash, combinations(sorted(rare), 2))) - self._tried
        self._tried |= pairs
        return len(pairs)


def explore(
    op: str,
    subsets: Sequence[Conditions],
    seed: int,
    judged: Callable[[Drawn], float | None],
    is_done: Callable[[], bool],
) -> None:
    """Draws cases until `is_done`. `judged` runs a case, and gives its use of the tolerance, or None unless it passes.

    Rounds of plain drawing take turns with rounds that `target()` steers, in which a case costs twice as much and is
    like the one before.
    """
    strategies = [cases(op, conditions, power=_FLATNESS) for conditions in subsets]
    novelty, scores = Novelty(), dict[str, tuple[int, float]]()
    closest: list[tuple[float, Recipe]] = []

    def scored(drawn: Drawn | None) -> tuple[int, float]:
        if is_done():
            raise _Done
        if drawn is None:
            return 0, 0.0
        if (key := fingerprint(drawn[1])) not in scores:
            use = judged((spelled_out(drawn[0]), drawn[1]))
            scores[key] = (0, 0.0) if use is None else (novelty.of(traits(drawn[1])), use)
            closest[:] = nlargest(_CLOSEST, [*closest, (use or 0.0, drawn[0])], key=lambda pair: pair[0])
        return scores[key]

    def with_other_values(random: Random) -> Drawn | None:
        """One of the cases nearest to their tolerance, with new input values.

        Errors depend on the values, but their seed is a single choice, which `target()` cannot improve step by step.
        """
        drawn = build(replace(random.choice(closest)[1], seed=random.getrandbits(31))) if closest else None
        return drawn if drawn and within(subsets, traits(drawn[1])) else None

    def climb(drawn: Drawn | None) -> None:
        untried, use = scored(drawn)
        hypothesis.target(untried, label="untried pairs of traits")
        hypothesis.target(use, label="use of the allowance")

    phases = hypothesis.Phase.generate, hypothesis.Phase.target
    settings = hypothesis.settings(QUIET, max_examples=_CLIMBING, phases=phases)
    with suppress(_Done), tempfile.TemporaryDirectory() as scratch:
        set_hypothesis_home_dir(scratch)  # or Hypothesis would leave a cache in the working directory
        for turn in count():
            for number in range(_WIDE):
                scored(seeded_example(strategies[number % len(strategies)], f"{seed} {op} fuzz {turn} {number}"))
                if number % _AGAIN == _AGAIN - 1:
                    scored(with_other_values(Random(f"{seed} {turn} {number}")))
            hypothesis.seed(f"{seed} {op} {turn}")(settings(hypothesis.given(st.one_of(strategies))(climb)))()


def fuzz(judge: CellJudge, subsets: Sequence[Conditions], seed: int, deadline: float, out: Path, backend: str) -> None:
    """Fuzzes until the `deadline`.

    The failures that earlier runs saved in `out` go first, and those that no longer fail are forgotten.
    """
    database, key = DirectoryBasedExampleDatabase(out / EXAMPLES), f"{judge.op} on {backend}".encode()
    kept: Counter[tuple[str, str]] = Counter()
    results: list[Classified] = []
    verdicts: Counter[str] = Counter()

    def judged(drawn: Drawn) -> float | None:
        results[:] = filter(None, [judge.judge([drawn])])
        verdicts[results[0].result.verdict] += 1
        keys = [cause.key for cause in results[0].new]
        kept.update(keys)
        if any(kept[one] <= _KEPT for one in keys):
            database.save(key, drawn[0].name.encode())
        return results[0].result.use if results[0].result.verdict == "pass" else None

    for name in sorted(database.fetch(key)):
        with suppress(InputError):  # the file is damaged
            drawn = from_spelling(judge.op, name.decode("ascii", "replace"))
            if not within(subsets, traits(drawn[1])):
                continue
            judged(drawn)
            if results[0].new or results[0].result.verdict == "unsupported":
                continue
        database.delete(key, name)

    def is_done() -> bool:
        """Whether to stop. However short the time, a cell first gets a case that could have failed."""
        has_tried = verdicts.total() > min(verdicts["inconclusive"], _MOST_INCONCLUSIVE)
        return bool(judge.missing_op) or (has_tried and time.time() > deadline)

    explore(judge.op, subsets, seed, judged, is_done)
