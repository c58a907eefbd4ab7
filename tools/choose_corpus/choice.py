"""The fewest cases of one op that meet its goals, catch its planted defects and show its known faults."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import chain, islice

from backends.oracle.core.context import Switch
from backends.oracle.core.evaluation import Evaluation, evaluate
from benchmarks import mutants
from benchmarks.defects import AT_A_REAL_SIZE, TWO_CONDITIONS, Defect, defects_of, switched
from conformance.corpus.chosen import Chosen
from conformance.known.entries import KnownFinding
from tools.choose_corpus.candidates import SEED, Candidate, chosen_before, real_ones, small_ones, within_trigger
from tools.choose_corpus.goals import EMPTY, goals_of
from tools.choose_corpus.runtimes import runtime

_BYTES_OF_A_CASE = 8_000  # one more case is as dear as so many more bytes
_MOST_REFUSALS = 30  # of cases for one goal, before it is left to the next tier
_TRIES_FOR_A_DEFECT, _TRIES_FOR_A_MUTANT = 300, 80
_SMALL_ENOUGH, _MOST_BYTES_AT_REAL_SIZE = 5_000, 250_000  # for a case; and for each defect that a real one catches
_SAMPLE, _MUTANTS, _TRIES_FOR_A_FAULT = 150, 40, 150

# A goal is met by a case of the first of these that can meet it, so that a harness which skips rare forms loses little.
_TIERS: tuple[Callable[[Candidate], bool], ...] = (
    lambda one: one.has_ordinary_form and bool(one.fit) and one.is_sharp and one.is_common,
    lambda one: bool(one.fit) and one.is_sharp and one.passes_on("ort") and one.is_harmless,
    lambda one: bool(one.fit) and one.is_tight and one.is_harmless,
)


def _tier(one: Candidate) -> int:
    return next((number for number, holds in enumerate(_TIERS) if holds(one)), len(_TIERS))


def _worth(deed: str | Defect) -> int:
    """In bytes. Pairs, sizes and mutants are so many that each stands for little."""
    if isinstance(deed, Defect):
        return 15_000 if deed.kind == mutants.KIND else 80_000
    return 80_000 if "=" in deed else 8_000


def _cost(one: Candidate) -> float:
    return 1 + one.input_bytes / _BYTES_OF_A_CASE


def cover(
    goals: Mapping[Candidate, frozenset[str]], met: set[str], is_allowed: Callable[[Candidate], bool]
) -> Iterator[Candidate]:
    """Each time the one that meets most further goals for its cost. Only that one is asked whether it is allowed."""
    queue = [(-len(some) / _cost(one), number, one) for number, (one, some) in enumerate(goals.items())]
    heapq.heapify(queue)
    refusals = Counter[str]()
    while queue:
        _, number, one = heapq.heappop(queue)
        new = [goal for goal in goals[one] - met if refusals[goal] < _MOST_REFUSALS]
        if not new:
            continue
        if queue and (rank := -len(new) / _cost(one)) > queue[0][0]:
            heapq.heappush(queue, (rank, number, one))
        elif is_allowed(one):
            met |= goals[one]
            yield one
        else:
            refusals.update(new if len(new) <= 3 else ())  # of many options, nothing tells which was to blame


@cache
def catches(one: Candidate, defect: Defect) -> bool | None:
    """None if the defect does not come into play."""
    case = one.corpus_case
    try:
        got = defect.wrong(case.case, case.spec.evaluation)
    except Exception:  # a runtime would stop here too, so this is no wrong result to catch
        return False
    return None if got is None else case.reading_of(got) is None


def _catchers(defect: Defect, pool: Iterable[Candidate]) -> Iterator[Candidate]:
    in_play = (one for one in pool if one.fit and catches(one, defect) is not None)
    tries = _TRIES_FOR_A_MUTANT if defect.kind == mutants.KIND else _TRIES_FOR_A_DEFECT
    return (one for one in islice(in_play, tries) if catches(one, defect))


def _defects(op: str, sample: Sequence[Evaluation]) -> list[Defect]:
    """The planted ones, those of real runtimes that the oracle can imitate, and changes to its source."""
    planted = [one for one in defects_of(op, sample, seed=None) if one.kind != TWO_CONDITIONS]  # pairs are goals
    diagnoses: dict[Switch, None] = dict.fromkeys(switch for spec in sample for switch in spec.asked.defects)
    imitated = (Defect("", one.text, switched(one)) for one in diagnoses if one.text not in {d.name for d in planted})
    return [
        *planted,
        *imitated,
        *mutants.mutants_of(op, [spec.asked.case for spec in sample if spec.asked.case], SEED, _MUTANTS),
    ]


@dataclass
class Choice:
    op: str
    known: Mapping[str, KnownFinding]
    kept: list[Candidate] = field(default_factory=list)  # of an earlier choice, whose ids are to stay
    taken: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def keep(self, earlier: Iterable[Chosen]) -> None:
        for chosen in (one for one in earlier if not one.witness or one.witness in self.known):
            one = chosen_before(chosen, self.known)
            if one.fit and one.fit.id == chosen.id and one.is_explained:
                self.kept.append(one)

    def _meet_goals(self, small: Sequence[Candidate]) -> None:
        goals = {one: goals_of(one) for one in (*self.kept, *small)}
        met = {goal for one in self.kept if one.is_telling and not one.chosen.witness for goal in goals[one]}
        for is_in_tier in _TIERS:
            self.taken += cover(goals, met, lambda one: _counts(one, goals[one]) and is_in_tier(one))  # noqa: B023

    def _best_tier(self, defect: Defect) -> int:
        """Of the cases at hand that catch it."""
        at_hand = sorted((one for one in (*self.kept, *self.taken) if not one.chosen.witness), key=_tier)
        return next((_tier(one) for one in at_hand if catches(one, defect)), len(_TIERS))

    def _catch(self, defect: Defect, pool: Sequence[Candidate]) -> None:
        best, found = self._best_tier(defect), []
        for one in islice(_catchers(defect, pool), 12 if best else 0):
            found += [one] if _tier(one) < best else []
            if sum(not _tier(other) for other in found) == 3:
                break
        self.taken += sorted(found, key=lambda one: (_tier(one), one.bytes))[:1]

    def _catch_at_real_sizes(self, defects: Sequence[Defect], pool: Sequence[Candidate]) -> None:
        """These cases take most of the corpus's bytes, so each must earn them. Their tier does not count."""
        left = [defect for defect in defects if self._best_tier(defect) == len(_TIERS)]
        usable = ((one for one in _catchers(defect, pool) if _tier(one) < len(_TIERS)) for defect in left)
        found = list(dict.fromkeys(one for some in usable for one in islice(some, 4)))

        def bytes_for_each(one: Candidate) -> float:
            caught = sum(bool(catches(one, defect)) for defect in left)
            return one.bytes / caught if caught else math.inf

        while found and bytes_for_each(best := min(found, key=bytes_for_each)) <= _MOST_BYTES_AT_REAL_SIZE:
            self.taken.append(best)
            left = [defect for defect in left if not catches(best, defect)]

    def _thin_out(self, defects: Sequence[Defect]) -> None:
        """Each case is cut down to what only it does, or goes if that is too little for its size."""

        def deeds(one: Candidate, among: Iterable[Defect]) -> set[str | Defect]:
            if not one.fit:
                return set()
            goals = goals_of(one)
            return {*(goals if _counts(one, goals) else ()), *(defect for defect in among if catches(one, defect))}

        done = {one: deeds(one, defects) for one in (*self.kept, *self.taken) if not one.chosen.witness}
        for one in sorted(self.taken, key=lambda one: len(done[one]) / _cost(one)):
            self.taken.remove(one)
            own, tier = done.pop(one), _tier(one)
            duties = own.difference(*(some for other, some in done.items() if _tier(other) <= tier))
            its_defects = [duty for duty in duties if isinstance(duty, Defect)]
            while duties and one.bytes > _SMALL_ENOUGH:
                able = (other for other in one.smaller_ones() if duties <= deeds(other, its_defects))
                if not (smaller := next((other for other in able if _tier(other) <= tier), None)):
                    break
                one = smaller
            only_here = duties.difference(*done.values())
            if duties and one.bytes <= _SMALL_ENOUGH + sum(map(_worth, only_here)):
                self.taken.append(one)
                done[one] = deeds(one, defects)

    def _show(self, entry: KnownFinding) -> None:
        """By its witness, or where that has symbolic sizes or open elements, by another case within its trigger."""
        at_hand = {one.corpus_case.id: one for one in (*self.taken, *self.kept)}
        likely = [one for one in at_hand.values() if entry.id in one.recorded().known + one.chosen.known]
        witness = chosen_before(Chosen(self.op, witness=entry.id), self.known)
        # Of a fault that needs another processor or an older release, only the witness is known to show it.
        is_here = runtime(entry.backend).applies(entry)
        others = within_trigger(entry, _TRIES_FOR_A_FAULT)
        small = (one for one in others if one.input_bytes < 4 * _BYTES_OF_A_CASE)
        for found in chain(likely, [witness], small) if is_here else [witness]:
            if not found.fit:
                continue
            one = at_hand.get(found.fit.id, found)
            trial = one.trial(entry.backend)
            if (entry.id in trial.shows or not is_here) and one.is_tight and one.is_explained:
                self.taken += [one] if one not in at_hand.values() else []
                return
        self.notes.append(f"no case shows {entry.id}")

    def make(self) -> list[Chosen]:
        small, real = small_ones(self.op), real_ones(self.op)
        self._meet_goals(small)
        defects = _defects(self.op, [evaluate(one.drawn) for one in small[:_SAMPLE]])
        filled = (one for one in small if one.traits["empty"] == "no")
        by_promise = sorted(filled, key=lambda one: not one.has_ordinary_form)
        mixed = [one for pair in zip(by_promise, reversed(by_promise)) for one in pair]
        at_real_sizes = [defect for defect in defects if defect.kind == AT_A_REAL_SIZE]
        defects = [defect for defect in defects if defect not in at_real_sizes]
        for defect in defects:
            self._catch(defect, mixed)
        self._thin_out(defects)
        self._catch_at_real_sizes(at_real_sizes, real)
        for entry in self.known.values():
            if entry.suite == "ops" and entry.op[0] == self.op:
                self._show(entry)
        for one in (*small, *real):
            self.notes += [f"left out {one.chosen}: {why}" for why in one.unexplained() if "new finding" in why]
        catches.cache_clear()
        return [one.recorded() for one in (*self.taken, *self.kept)]


def _counts(one: Candidate, goals: frozenset[str]) -> bool:
    return bool(one.fit) and (goals == EMPTY or one.is_telling)
