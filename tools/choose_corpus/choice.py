"""The fewest cases of one op that meet its goals, catch its planted defects and show its known faults."""

import heapq
import math
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice

from backends.oracle.driver.evaluation import evaluate
from benchmarks import mutants
from benchmarks.defects import AT_A_REAL_SIZE, Defect
from conformance.corpus.chosen import Chosen
from conformance.known.entries import KnownFinding
from conformance.rules import rule_of
from generators.schema import schemas
from tools.choose_corpus.candidates import Candidate, chosen_before, real_ones, small_ones, within_trigger
from tools.choose_corpus.defects import all_defects, catchers, catches, ignoring
from tools.choose_corpus.goals import Goal, goals_met, goals_of
from tools.choose_corpus.runtimes import BACKENDS, runtime

# These constants weigh a case's bytes against what it tests, and so keep the corpus within its 25 MB.
_BYTES_OF_A_CASE = 3_000  # one more case is as dear as so many more bytes
_SMALL_ENOUGH = 3_000  # a case is not cut down below this
_WORTH_OF_A_DEFECT = {AT_A_REAL_SIZE: 250_000, mutants.KIND: 12_000, "a wrong tail": 40_000}
_WORTH_OF_ANOTHER_DEFECT = 60_000
_MOST_MISSES = 20  # cases that promise a goal and miss it, before the goal is left to the next tier
_SAMPLE = 150
_TRIES_FOR_A_FAULT, _TRIES_ON_A_SLOW_ONE, _MOST_BYTES_OF_AN_EXTRA = 150, 20, 32_000

# A goal is met by a case of the first tier that can meet it, so that a harness which skips rare forms loses little.
_TIERS: tuple[Callable[[Candidate], bool], ...] = (
    lambda one: one.has_ordinary_form and one.is_sharp and one.is_common and one.passes_on("openvino"),
    lambda one: one.has_ordinary_form and one.is_sharp and one.is_common,
    lambda one: one.is_sharp and one.passes_on("ort") and one.is_harmless,
    lambda one: one.is_tight and one.is_harmless,
)


def _tier(one: Candidate) -> int:
    return next((number for number, holds in enumerate(_TIERS) if holds(one)), len(_TIERS))


def _worth(deed: Goal | Defect) -> int:
    return deed.worth if isinstance(deed, Goal) else _WORTH_OF_A_DEFECT.get(deed.kind, _WORTH_OF_ANOTHER_DEFECT)


def _cost(one: Candidate) -> int:
    return 3 * _BYTES_OF_A_CASE + one.input_bytes  # a case that does more also spares later ones


@dataclass
class Choice:
    op: str
    known: Mapping[str, KnownFinding]
    kept: list[Candidate] = field(default_factory=list)  # cases of an earlier choice, whose ids are to stay
    taken: list[Candidate] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    _potent: list[str] = field(default_factory=list)  # the attributes and inputs that can change an output

    def keep(self, earlier: Iterable[Chosen]) -> None:
        for chosen in (one for one in earlier if not one.witness or one.witness in self.known):
            one = chosen_before(chosen, self.known)
            if one.fit and one.fit.id == chosen.id and one.is_explained:
                self.kept.append(one)

    def _meet_goals(self, pool: Sequence[Candidate], met: set[Goal], is_in_tier: Callable[[Candidate], bool]) -> None:
        """Takes cases for the goals not yet `met`, each time the case that does most for its cost.

        Only a case that promises to be the best is evaluated.
        """
        goals, misses = {one: goals_of(one) for one in pool}, Counter[Goal]()
        queue = [(-math.inf, number, False) for number in range(len(pool))]
        while queue:
            _, number, is_evaluated = heapq.heappop(queue)
            one = pool[number]
            new = {goal for goal in goals[one] - met if misses[goal] < _MOST_MISSES}
            worth = sum(map(_worth, new))
            if worth < _BYTES_OF_A_CASE:
                continue
            rank = -worth / _cost(one)
            if queue and rank > queue[0][0]:
                heapq.heappush(queue, (rank, number, is_evaluated))
            elif not is_evaluated:
                goals[one] = goals_met(one, self._potent)
                misses.update(new - goals[one] if goals[one] or len(new) <= 3 else ())
                heapq.heappush(queue, (rank, number, True))
            elif is_in_tier(one):
                met |= goals[one]
                self.taken.append(one)
            else:
                misses.update(new if len(new) <= 20 else ())  # among very many goals, nothing tells which was to blame

    def _best_tier(self, defect: Defect) -> int:
        """The best tier among the cases at hand that catch the defect, or `len(_TIERS)` if none does."""
        at_hand = sorted((one for one in (*self.kept, *self.taken) if not one.chosen.witness), key=_tier)
        return next((_tier(one) for one in at_hand if catches(one, defect)), len(_TIERS))

    def _catch(self, defect: Defect, pool: Sequence[Candidate]) -> None:
        """Takes a case from the pool that catches the defect, if it is of a better tier than those at hand."""
        best, found = self._best_tier(defect), []
        for one in islice(catchers(defect, pool), 12 if best else 0):
            found += [one] if _tier(one) < best else []
            if sum(not _tier(other) for other in found) == 3:
                break
        self.taken += sorted(found, key=lambda one: (_tier(one), one.bytes))[:1]

    def _catch_at_real_sizes(self, defects: Sequence[Defect], pool: Sequence[Candidate]) -> None:
        """Takes real nodes for the defects that only large sizes show.

        These cases take most of the corpus's bytes, so each must earn them. Their tier does not count.
        """
        left = [defect for defect in defects if self._best_tier(defect) == len(_TIERS)]
        usable = ((one for one in catchers(defect, pool) if _tier(one) < len(_TIERS)) for defect in left)
        found = list(dict.fromkeys(one for some in usable for one in islice(some, 4)))

        def bytes_for_each(one: Candidate) -> float:
            caught = sum(bool(catches(one, defect)) for defect in left)
            return one.bytes / caught if caught else math.inf

        while found and bytes_for_each(best := min(found, key=bytes_for_each)) <= _worth(defects[0]):
            self.taken.append(best)
            left = [defect for defect in left if not catches(best, defect)]

    def _thin_out(self, defects: Sequence[Defect]) -> None:
        """Cuts each taken case down to what only it tests, or drops it if that is too little for its size."""

        def deeds(one: Candidate, among: Iterable[Defect]) -> set[Goal | Defect]:
            return {*goals_met(one, self._potent), *(defect for defect in among if one.fit and catches(one, defect))}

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
            worth = sum(map(_worth, only_here)) + sum(map(_worth, duties - only_here)) / 8
            if worth >= _BYTES_OF_A_CASE + one.bytes:
                self.taken.append(one)
                done[one] = deeds(one, defects)

    def _reach_quantized_activations(self, small: Sequence[Candidate]) -> None:
        """Takes cases on which ONNX Runtime quantizes the activations.

        It has other kernels for that, to which no defect of the spec's own reading leads.
        """
        if not any(reading.of_activations for reading in rule_of(self.op).accepts):
            return
        met = {goal for one in self.kept if one.quantizes_on("ort") for goal in goals_met(one, self._potent)}
        pool = [one for one in small if one.has_ordinary_form and one not in self.taken and one.quantizes_on("ort")]
        self._meet_goals(
            pool, met, lambda one: one.is_tight and one.is_harmless and one.bytes < _MOST_BYTES_OF_AN_EXTRA
        )

    def _show(self, entry: KnownFinding) -> None:
        """Takes a case that shows a known fault.

        That is its witness, or where the witness has symbolic sizes or open elements, another case within its trigger.
        """
        at_hand = {one.corpus_case.id: one for one in (*self.taken, *self.kept)}
        likely = [one for one in at_hand.values() if entry.id in one.recorded().known + one.chosen.known]
        witness = chosen_before(Chosen(self.op, witness=entry.id), self.known)
        # Of a fault that needs another processor or an older release, only the witness is known to show it.
        is_here = runtime(entry.backend).applies(entry)
        others = within_trigger(entry, _TRIES_FOR_A_FAULT if entry.backend in BACKENDS else _TRIES_ON_A_SLOW_ONE)
        small = (one for one in others if one.input_bytes < _MOST_BYTES_OF_AN_EXTRA)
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
        defects = all_defects(self.op, [evaluate(one.drawn) for one in small[:_SAMPLE]])
        parts = (*schemas()[self.op].attributes, *(slot.name for slot in schemas()[self.op].inputs))
        self._potent = [part for part in parts if any(catchers(ignoring(part), small[:_SAMPLE]))]
        met = {goal for one in self.kept if not one.chosen.witness for goal in goals_met(one, self._potent)}
        for tier, is_in_tier in enumerate(_TIERS):
            self._meet_goals([one for one in small if one.has_ordinary_form or tier > 1], met, is_in_tier)
        filled = (one for one in small if one.traits["empty"] == "no")
        by_promise = sorted(filled, key=lambda one: not one.has_ordinary_form)
        mixed = [one for pair in zip(by_promise, reversed(by_promise)) for one in pair]
        at_real_sizes = [defect for defect in defects if defect.kind == AT_A_REAL_SIZE]
        defects = [defect for defect in defects if defect not in at_real_sizes]
        for defect in defects:
            self._catch(defect, mixed)
        self._thin_out(defects)
        self._reach_quantized_activations(small)
        self._catch_at_real_sizes(at_real_sizes, real)
        for entry in self.known.values():
            if entry.suite == "ops" and entry.op[0] == self.op:
                self._show(entry)
        for one in (*small, *real):
            self.notes += [f"left out {one.chosen}: {why}" for why in one.unexplained() if "new finding" in why]
        catches.cache_clear()
        goals_of.cache_clear()
        return [one.recorded() for one in (*self.taken, *self.kept)]
