"""Sorts a cell's new failures into faults, each with its smallest case, its trigger and its nearest pass."""

from dataclasses import dataclass, field
from functools import cached_property

from backends.oracle.core.evaluation import evaluate
from conformance.causes import Cause
from conformance.faults import Fault, is_form_of, is_guise_of
from conformance.hearing import Hearing, Ruling
from conformance.inquiry import Inquiry
from conformance.trigger import learn_trigger, matches
from generators.choices import Recipe
from generators.drawing import build, complexity
from generators.traits import Traits
from generators.traits import traits as traits_of

_MOST_KEPT = 1000  # cases per symptom, and cases that ran: enough to learn from, and memory stays flat
_MOST_INQUIRIES = 12  # per symptom
_MOST_RETRIED = 50  # cases of a symptom that other diagnoses must explain, to take it over


def _makes_sense(recipe: Recipe, defect: str) -> bool:
    try:
        evaluate(build(recipe)[1], frozenset([defect]))
    except ValueError:  # NumPy's word for shapes that do not fit
        return False
    except Exception:  # the formula misses the input itself, which says nothing about the runtime
        return True
    return True


@dataclass(eq=False)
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

    def hand_over_to(self, fault: Fault) -> None:
        """A runtime that ignores an attribute finds, as the oracle does, that some cases make no sense without it."""
        if fault.cause.ignores_a_part:
            kept = [failure for failure in self.failures if _makes_sense(failure[0], fault.cause.text)]
            fault.count += len(self.failures) - len(kept)
            self.count -= len(self.failures) - len(kept)
            self.failures = kept

    def ruled_out_by(self, causes: list[Cause]) -> bool:
        """Of a case that ran. Outputs that are wrong for no known reason could hide any wrong result."""
        hidden = not self.cause.stage and any(cause.outputs for cause in causes)
        return not hidden and not any(self.includes(cause) for cause in causes)


def _ran(ruling: Ruling) -> bool:
    return ruling.judgement.verdict in ("pass", "mismatch")


def _is_trivial(traits: Traits) -> bool:
    """An input that is empty, or whose floats are all zero, hides most faults."""
    zeros = (key.removesuffix(".values") for key, value in traits.items() if value == "zero")
    return traits["empty"] == "yes" or any("float" in traits.get(f"{name}.dtype", "") for name in zeros)


class Triage:
    def __init__(self, hearing: Hearing) -> None:
        self._hearing = hearing
        self._symptoms: list[Symptom] = []
        self._noted: list[tuple[Recipe, Traits | None, list[Cause]]] = []

    @cached_property
    def _ran(self) -> list[tuple[Recipe, Traits, list[Cause]]]:
        """Most cells have nothing new, and so never need the traits of their passes."""
        return [(recipe, found or traits_of(build(recipe)[1]), causes) for recipe, found, causes in self._noted]

    def note(self, recipe: Recipe, ruling: Ruling) -> None:
        causes = ruling.judgement.causes
        if _ran(ruling) and len(self._noted) < _MOST_KEPT:
            self._noted.append((recipe, ruling.traits if causes else None, causes))
        for cause in ruling.new:
            symptom = next((symptom for symptom in self._symptoms if symptom.includes(cause)), None)
            if symptom is None:
                self._symptoms.append(symptom := Symptom(cause, ruling))
            symptom.count += 1
            if len(symptom.failures) < _MOST_KEPT:
                symptom.failures.append((recipe, ruling.traits))

    def faults(self) -> list[Fault]:
        for symptom in sorted(self._symptoms, key=lambda symptom: symptom.count):
            if heir := self._other_explanation(symptom):
                heir.count += symptom.count
                self._symptoms.remove(symptom)
        found: list[Fault] = []
        for symptom in sorted(self._symptoms, key=lambda symptom: symptom.cause.kind != "diagnosis"):
            if symptom.cause.kind in ("error", "wrong_shape"):
                for fault in found:
                    symptom.hand_over_to(fault)
            found += self._faults_behind(symptom) if symptom.count else []
        for other in sorted(found, key=lambda fault: fault.count):
            if same := next((one for one in found if one is not other and is_guise_of(other, one)), None):
                same.count += other.count
                found = [one for one in found if one is not other]
        return found

    def _other_explanation(self, symptom: Symptom) -> Symptom | None:
        """Cases can fit two diagnoses, or come before those that explain them are known. Then the others take over."""
        others = [one for one in self._symptoms if one is not symptom and one.cause.names_a_defect]
        heirs: list[Symptom | None] = []
        for recipe, _ in symptom.failures[:_MOST_RETRIED] if others and not symptom.cause.stage else []:
            causes = self._hearing.rule_on_recipe(recipe, barred=[symptom.cause.text]).new
            heirs += [next((one for one in others if one.includes(cause)), None) for cause in causes] or [None]
            if None in heirs:
                return None
        return max(heirs, key=heirs.count, default=None)

    def _faults_behind(self, symptom: Symptom) -> list[Fault]:
        faults: list[Fault] = []
        widened: list[Fault] = []
        unsorted = sorted(symptom.failures, key=lambda failure: complexity(failure[0]))
        fruitless = 0
        for _ in range(_MOST_INQUIRIES):
            if not unsorted or fruitless == (2 if symptom.cause.kind in ("crash", "timeout") else 5):
                break
            fruitless += 1  # inquiries in a row that found no other fault; those that kill workers are dear
            form = self._inquire(symptom, unsorted, faults)
            (_, first), *unsorted = unsorted
            if form is None:
                continue
            if fault := next((one for one in faults if is_form_of(form, one)), None):
                widened.append(fault)
            else:
                faults.append(fault := form)
                fruitless = 0
            trigger = {} if symptom.cause.names_a_defect else form.trigger
            fault.cases += [first, *(traits for _, traits in unsorted if matches(trigger, traits))]
            fault.count = len(fault.cases)
            unsorted = [failure for failure in unsorted if not matches(trigger, failure[1])]
        for fault in widened:
            fault.trigger, fault.exact = learn_trigger(fault.ruling.traits, fault.cases, [], fault.clean)
        if not faults:  # it was confirmed in a fresh process once, so it is real, though it does not come every time
            faults.append(Fault(symptom.cause, symptom.first, cases=[symptom.first.traits]))
        faults[0].count += symptom.count - sum(fault.count for fault in faults)
        return faults

    def _inquire(self, symptom: Symptom, failures: list[tuple[Recipe, Traits]], settled: list[Fault]) -> Fault | None:
        def is_settled(traits: Traits) -> bool:
            return any(fault.exact and matches(fault.trigger, traits) for fault in settled)

        stops = bool(symptom.cause.stage)
        inquiry = Inquiry(self._hearing, failures[0][0], lambda ruling: bool(symptom.shown_by(ruling)), stops)
        smallest = inquiry.smallest(is_settled)
        if smallest is None:
            return None
        recipe, ruling = smallest
        neighbours = list(inquiry.neighbours(recipe))
        certain = [one.traits for one in neighbours if symptom.shown_by(one) and not is_settled(one.traits)]
        likely = [traits for _, traits in failures]
        if symptom.cause.names_a_defect:
            certain, likely = certain + likely, []
        clean = [traits for _, traits, causes in self._ran if symptom.ruled_out_by(causes)]
        if not inquiry.depends_on_values:  # a neighbour is a controlled experiment, so it counts double
            clean += 2 * [one.traits for one in neighbours if _ran(one) and symptom.ruled_out_by(one.judgement.causes)]
        if not stops and not _is_trivial(ruling.traits):
            clean = [traits for traits in clean if not _is_trivial(traits)]
        trigger, exact = learn_trigger(ruling.traits, certain, likely, clean)
        if likely and not trigger and not exact:  # a neighbour may have met another fault with this symptom
            narrower, exact = learn_trigger(ruling.traits, [], certain + likely, clean)
            trigger = narrower if exact else trigger
        cause = symptom.shown_by(ruling)
        assert cause
        return Fault(
            cause,
            ruling,
            # Symbolic shapes may be there only to give the second input set other sizes.
            frozenset(one for one in recipe.features if not (inquiry.needs_second_set and one.startswith("shapes="))),
            trigger,
            exact,
            depends_on_values=inquiry.depends_on_values,
            nearest_pass=self._nearest_pass(ruling, neighbours),
            clean=clean,
        )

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
