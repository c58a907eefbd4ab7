"""Sorts a cell's new failures into faults, each with its smallest case, its trigger and its nearest pass."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from conformance.causes import Cause
from conformance.hearing import Hearing, Ruling, refills
from conformance.trigger import Trigger, learn_trigger, matches
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import build, complexity, shrink
from generators.traits import Traits

_MOST_KEPT = 1000  # cases per symptom, and cases that ran: enough to learn from, and memory stays flat
_MOST_INQUIRIES = 12  # per symptom
# What shrinking may spend, and then the look at the neighbours. A lost worker costs as much as several runs.
_BUDGET = 200
_COSTS = {"crash": 5, "timeout": 50}


@dataclass
class Symptom:
    """The failures that look alike. They may still have several faults behind them."""

    cause: Cause
    first: Ruling
    failures: list[tuple[Recipe, Traits]] = field(default_factory=list)
    count: int = 0

    def includes(self, cause: Cause) -> bool:
        """A fault that spoils several outputs shows in the next one when the first is left off."""
        if cause.outputs and cause.kind == self.cause.kind:
            return cause.outputs[0] in self.cause.outputs
        return cause.key == self.cause.key

    def shown_by(self, ruling: Ruling) -> Cause | None:
        return next((cause for cause in ruling.new if self.includes(cause)), None)

    def ruled_out_by(self, causes: list[Cause]) -> bool:
        """Of a case that ran. Outputs that are wrong for no known reason could hide any wrong result."""
        hidden = not self.cause.stage and any(cause.outputs for cause in causes)
        return not hidden and not any(self.includes(cause) for cause in causes)


@dataclass
class Fault:
    cause: Cause
    ruling: Ruling  # on its smallest case
    trigger: Trigger
    exact: bool  # nearly every case that matches the trigger has the fault
    depends_on_values: bool
    nearest_pass: Ruling | None
    count: int = 0


def _ran(ruling: Ruling) -> bool:
    return ruling.judgement.verdict in ("pass", "mismatch")


def _is_trivial(traits: Traits) -> bool:
    """Nearly any formula gets an empty or all-zero first input right."""
    return traits["empty"] == "yes" or next(v for key, v in traits.items() if key.endswith(".values")) == "zero"


class _Inquiry:
    """Experiments around one failing case."""

    def __init__(self, hearing: Hearing, symptom: Symptom, recipe: Recipe) -> None:
        self._hearing, self._symptom = hearing, symptom
        self._rulings: dict[tuple[object, ...], Ruling] = {}
        self._spent = 0
        self._start = recipe
        # Errors and crashes come from a model's structure nearly always, and are dear to repeat.
        self._copies = 0 if symptom.cause.stage else 2
        self.depends_on_values = not all(self._fails(other) for other in refills(recipe, self._copies))

    def _ruling(self, recipe: Recipe) -> Ruling:
        key = (recipe.seed, *recipe.picks.items())
        if key not in self._rulings:
            self._rulings[key] = self._hearing.rule_on_recipe(recipe)
            self._spent += _COSTS.get(self._rulings[key].judgement.verdict, 1)
        return self._rulings[key]

    def _fails(self, recipe: Recipe) -> bool:
        return self._symptom.shown_by(self._ruling(recipe)) is not None

    def smallest(self, settled: list[Fault]) -> tuple[Recipe, Ruling] | None:
        """The smallest case that fails in a fresh process, without slipping into a fault that is settled."""

        def still_fails(recipe: Recipe, _: Case) -> bool:
            if self._spent > _BUDGET or not self._fails(recipe):
                return False
            if any(fault.exact and matches(fault.trigger, self._ruling(recipe).traits) for fault in settled):
                return False
            # A case that fails by the luck of its few values would say little about the trigger.
            return self.depends_on_values or all(self._fails(other) for other in refills(recipe, self._copies))

        for recipe in (shrink(self._start, still_fails), self._start):
            self._hearing.backend.restart()
            ruling = self._hearing.rule_on_recipe(recipe)
            if self._symptom.shown_by(ruling):
                return recipe, ruling
        return None

    def neighbours(self, recipe: Recipe) -> Iterator[Ruling]:
        """The rulings on cases that differ in one choice, those that are simpler first."""
        self._spent = 0
        changes = [(name, 0) for name in recipe.picks]
        changes += [(name, 1) for name, options in recipe.offered.items() if options > 1 and name not in recipe.picks]
        changes += [(name, options - 1) for name, options in recipe.offered.items() if options > 2]
        for name, pick in changes:
            if self._spent > _BUDGET // 2:
                return
            neighbour, _ = build(replace(recipe, picks={**recipe.picks, name: pick}))
            tries = [neighbour, *refills(neighbour, self._copies // 2)]
            yield self._ruling(next((one for one in tries if self._fails(one)), neighbour))


class Triage:
    def __init__(self, hearing: Hearing) -> None:
        self._hearing = hearing
        self._symptoms: list[Symptom] = []
        self._ran: list[tuple[Recipe, Traits, list[Cause]]] = []

    def note(self, recipe: Recipe, ruling: Ruling) -> None:
        if _ran(ruling) and len(self._ran) < _MOST_KEPT:
            self._ran.append((recipe, ruling.traits, ruling.judgement.causes))
        for cause in ruling.new:
            symptom = next((symptom for symptom in self._symptoms if symptom.includes(cause)), None)
            if symptom is None:
                self._symptoms.append(symptom := Symptom(cause, ruling))
            symptom.count += 1
            if len(symptom.failures) < _MOST_KEPT:
                symptom.failures.append((recipe, ruling.traits))

    def faults(self) -> list[Fault]:
        found: list[Fault] = []
        for fault in (fault for symptom in self._symptoms for fault in self._faults_behind(symptom)):
            # One fault can end in several ways, depending on sizes and types.
            twin = next((one for one in found if _are_twins(one, fault)), None)
            if twin:
                twin.count += fault.count
            else:
                found.append(fault)
        return found

    def _faults_behind(self, symptom: Symptom) -> list[Fault]:
        faults: list[Fault] = []
        unsorted = sorted(symptom.failures, key=lambda failure: complexity(failure[0]))
        for _ in range(_MOST_INQUIRIES):
            if not unsorted:
                break
            fault = self._inquire(symptom, unsorted, faults)
            rest = unsorted[1:]
            if fault:
                # A diagnosis is a cause in itself. Other symptoms are told apart by their triggers.
                diagnosed = symptom.cause.kind == "diagnosis"
                rest = [] if diagnosed else [one for one in rest if not matches(fault.trigger, one[1])]
                same = next((one for one in faults if _is_instance(fault, of=one)), None)
                if same is None:
                    faults.append(same := fault)
                same.count += len(unsorted) - len(rest)
            unsorted = rest
        if not faults:  # it was confirmed in a fresh process once, so it is real, though it does not come every time
            faults.append(Fault(symptom.cause, symptom.first, {}, False, True, None))
        faults[0].count += symptom.count - sum(fault.count for fault in faults)
        return faults

    def _inquire(self, symptom: Symptom, failures: list[tuple[Recipe, Traits]], settled: list[Fault]) -> Fault | None:
        inquiry = _Inquiry(self._hearing, symptom, failures[0][0])
        smallest = inquiry.smallest(settled)
        if smallest is None:
            return None
        recipe, ruling = smallest
        neighbours = list(inquiry.neighbours(recipe))
        certain = [one.traits for one in neighbours if symptom.shown_by(one)]
        certain = [traits for traits in certain if not any(f.exact and matches(f.trigger, traits) for f in settled)]
        likely = [traits for _, traits in failures]
        if symptom.cause.kind == "diagnosis":
            certain, likely = certain + likely, []
        clean = [traits for _, traits, causes in self._ran if symptom.ruled_out_by(causes)]
        if not inquiry.depends_on_values:  # a neighbour is a controlled experiment, so it counts double
            clean += 2 * [one.traits for one in neighbours if _ran(one) and symptom.ruled_out_by(one.judgement.causes)]
        if not symptom.cause.stage and not _is_trivial(ruling.traits):
            clean = [traits for traits in clean if not _is_trivial(traits)]
        trigger, exact = learn_trigger(ruling.traits, certain, likely, clean)
        cause = symptom.shown_by(ruling)
        assert cause
        return Fault(cause, ruling, trigger, exact, inquiry.depends_on_values, self._nearest_pass(ruling, neighbours))

    def _nearest_pass(self, smallest: Ruling, neighbours: list[Ruling]) -> Ruling | None:
        def distance(traits: Traits) -> int:
            return len(traits.items() ^ smallest.traits.items())

        passes = [one for one in neighbours if one.judgement.verdict == "pass"]
        generated = [(recipe, traits) for recipe, traits, causes in self._ran if not causes]
        if not passes and generated:
            again = self._hearing.rule_on_recipe(min(generated, key=lambda one: distance(one[1]))[0])
            passes = [again] if again.judgement.verdict == "pass" else []
        # A pass that differs in a trait tells more than one that differs in its values alone.
        return min(passes, key=lambda one: distance(one.traits) or len(smallest.traits), default=None)


def _is_instance(fault: Fault, of: Fault) -> bool:
    """Triggers cannot tell faults apart that both depend on the values."""
    return matches(of.trigger, fault.ruling.traits) or (fault.depends_on_values and of.depends_on_values)


def _are_twins(first: Fault, second: Fault) -> bool:
    both_stop = bool(first.cause.stage and second.cause.stage)
    return both_stop and first.exact and bool(first.trigger) and first.trigger == second.trigger
