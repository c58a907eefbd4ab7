"""Groups a cell's new failures into faults, each with its smallest case, its trigger and its nearest pass."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from backends.oracle.core.context import Switch
from backends.oracle.core.evaluation import evaluate
from conformance.check.causes import FLAKY, Cause
from conformance.triage.classify import Classified, Classifier
from conformance.triage.deduplicate import Fault, same_fault, same_fault_other_symptom
from conformance.triage.shrink import Shrinker
from conformance.triage.trigger import learn_trigger
from generators.choices import Recipe
from generators.conditions import Conditions, within
from generators.graphs.case import GraphCase
from generators.recipes import build, complexity
from generators.traits import Traits, matches
from generators.traits import traits as traits_of

_MOST_KEPT = 1000  # cases per symptom, and cases that ran: enough to learn from, and memory stays flat
_MOST_SHRUNK = 12  # per symptom
_MOST_RETRIED = 50  # cases of a symptom that other diagnoses must explain, to take it over


def _makes_sense(recipe: Recipe, defect: Switch) -> bool:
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
    first: Classified
    failures: list[tuple[Recipe, Traits]] = field(default_factory=list)
    count: int = 0

    def includes(self, cause: Cause) -> bool:
        """A fault that spoils several outputs shows in the next one when the first is left off."""
        if cause.outputs and (cause.kind, cause.by) == (self.cause.kind, self.cause.by):
            return isinstance(self.first.result.case, GraphCase) or cause.outputs[0] in self.cause.outputs
        return cause.key == self.cause.key

    def shown_by(self, classified: Classified) -> Cause | None:
        return next((cause for cause in classified.new if self.includes(cause)), None)

    def hand_over_to(self, fault: Fault) -> None:
        """A runtime that ignores an attribute finds, as the oracle does, that some cases make no sense without it."""
        if fault.cause.diagnosis and fault.cause.ignores_a_part:
            kept = [failure for failure in self.failures if _makes_sense(failure[0], fault.cause.diagnosis)]
            fault.count += len(self.failures) - len(kept)
            self.count -= len(self.failures) - len(kept)
            self.failures = kept

    def ruled_out_by(self, causes: list[Cause]) -> bool:
        """Of a case that ran. Outputs that are wrong for no known reason could hide any wrong result."""
        hidden = any(cause.diagnosis is FLAKY or (cause.outputs and not self.cause.stage) for cause in causes)
        return not hidden and not any(self.includes(cause) for cause in causes)


def _ran(classified: Classified) -> bool:
    return classified.result.verdict in ("pass", "mismatch")


def _is_trivial(traits: Traits) -> bool:
    """An input that is empty, or whose floats are all zero, hides most faults."""
    zeros = (key.removesuffix(".values") for key, value in traits.items() if value == "zero")
    return traits["empty"] == "yes" or any("float" in traits.get(f"{name}.dtype", "") for name in zeros)


class Grouper:
    def __init__(self, classifier: Classifier, subsets: Sequence[Conditions] = ((),)) -> None:
        """A fault's smallest case stays within the `subsets`."""
        self._classifier, self._subsets = classifier, subsets
        self._symptoms: list[Symptom] = []
        self._noted: list[tuple[Recipe, Traits | None, list[Cause]]] = []

    @cached_property
    def _ran(self) -> list[tuple[Recipe, Traits, list[Cause]]]:
        """Most cells have nothing new, and so never need the traits of their passes."""
        return [(recipe, found or traits_of(build(recipe)[1]), causes) for recipe, found, causes in self._noted]

    def note(self, recipe: Recipe, classified: Classified) -> list[Cause]:
        """Returns the causes whose symptoms are the first of their kind."""
        causes, known_symptoms = classified.result.causes, len(self._symptoms)
        if _ran(classified) and len(self._noted) < _MOST_KEPT:
            self._noted.append((recipe, classified.traits if causes or recipe.real else None, causes))
        for cause in classified.new:
            alike = (one for one in self._symptoms if one.first.result.verdict == classified.result.verdict)
            symptom = next((symptom for symptom in alike if symptom.includes(cause)), None)
            if symptom is None:
                self._symptoms.append(symptom := Symptom(cause, classified))
            symptom.count += 1
            if len(symptom.failures) < _MOST_KEPT:
                symptom.failures.append((recipe, classified.traits))
        return [symptom.cause for symptom in self._symptoms[known_symptoms:]]

    def symptoms(self) -> list[Fault]:
        """Without any experiment: one for each symptom, with its first case."""
        return [Fault(one.cause, one.first, count=one.count) for one in self._symptoms]

    def faults(self) -> list[Fault]:
        # A case's cause came from that case alone. Now the diagnoses of all may help to explain the others.
        likely = [symptom.cause.diagnosis for symptom in self._symptoms if symptom.cause.diagnosis]
        flaky = [symptom for symptom in self._symptoms if symptom.cause.diagnosis is FLAKY]
        self._symptoms = [symptom for symptom in self._symptoms if symptom not in flaky]
        careful = bool(flaky) or any(map(self._spoils_the_process, self._symptoms))
        self._classifier = replace(self._classifier, likely=likely, careful=careful)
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
            if same := next((one for one in found if one is not other and same_fault_other_symptom(other, one)), None):
                same.count += other.count
                found = [one for one in found if one is not other]
        if self._symptoms:
            self._classifier.backend.restart()
        return found + [Fault(one.cause, one.first, count=one.count, comes_each_time=False) for one in flaky]

    def _spoils_the_process(self, symptom: Symptom) -> bool:
        """As an illegal access does on a GPU. Then every experiment after the first would seem to show the fault."""
        passing = next((recipe for recipe, _, causes in self._noted if not causes and not recipe.real), None)
        if passing is None or symptom.cause.kind in ("crash", "timeout"):
            return False
        self._classifier.classify_recipe(symptom.failures[0][0])
        return bool(self._classifier.classify_recipe(passing).new)

    def _other_explanation(self, symptom: Symptom) -> Symptom | None:
        """Cases can fit two diagnoses, or come before those that explain them are known. Then the others take over."""
        others = [one for one in self._symptoms if one is not symptom and one.cause.names_a_defect]
        heirs: list[Symptom | None] = []
        without = replace(self._classifier, barred=[symptom.cause.diagnosis] if symptom.cause.diagnosis else [])
        small = [failure for failure in symptom.failures if not failure[0].real] or symptom.failures[:1]
        for recipe, _ in small[:_MOST_RETRIED] if others and not symptom.cause.stage else []:
            causes = without.classify_recipe(recipe).new
            heirs += [next((one for one in others if one.includes(cause)), None) for cause in causes] or [None]
            if None in heirs:
                return None
        return max(heirs, key=heirs.count, default=None)

    def _faults_behind(self, symptom: Symptom) -> list[Fault]:
        faults: list[Fault] = []
        widened: list[Fault] = []
        unsorted = sorted(symptom.failures, key=lambda failure: complexity(failure[0]))
        fruitless = 0
        for _ in range(_MOST_SHRUNK):
            if not unsorted or fruitless == (2 if symptom.cause.kind in ("crash", "timeout") else 5):
                break
            if faults and unsorted[0][0].real and any(one.onset for one in faults):  # it would take minutes again
                break
            fruitless += 1  # cases in a row that found no other fault; those that kill workers are dear
            form = self._shrunk(symptom, unsorted, faults)
            (_, first), *unsorted = unsorted
            if form is None:
                continue
            if fault := next((one for one in faults if same_fault(form, one)), None):
                widened.append(fault)
            else:
                faults.append(fault := form)
                fruitless = 0
            trigger = {} if symptom.cause.names_a_defect else form.trigger
            fault.cases += [first, *(traits for _, traits in unsorted if matches(trigger, traits))]
            fault.count = len(fault.cases)
            unsorted = [failure for failure in unsorted if not matches(trigger, failure[1])]
        for fault in widened:
            fault.trigger, fault.exact = learn_trigger(fault.classified.traits, fault.cases, [], fault.clean)
        if not faults:  # it was confirmed in a fresh process once, so it is real, though it does not come every time
            faults.append(Fault(symptom.cause, symptom.first, cases=[symptom.first.traits], comes_each_time=False))
        faults[0].count += symptom.count - sum(fault.count for fault in faults)
        return faults

    def _shrunk(self, symptom: Symptom, failures: list[tuple[Recipe, Traits]], settled: list[Fault]) -> Fault | None:
        def is_settled(traits: Traits) -> bool:
            return any(fault.exact and matches(fault.trigger, traits) for fault in settled)

        stops = bool(symptom.cause.stage)
        shrinker = Shrinker(
            self._classifier, failures[0][0], lambda classified: bool(symptom.shown_by(classified)), stops
        )
        smallest = shrinker.smallest(lambda traits: is_settled(traits) or not within(self._subsets, traits))
        if smallest is None:
            return None
        recipe, classified = smallest
        neighbours = list(shrinker.neighbours(recipe))
        certain = [one.traits for one in neighbours if symptom.shown_by(one) and not is_settled(one.traits)]
        likely = [traits for _, traits in failures]
        if symptom.cause.names_a_defect:
            certain, likely = certain + likely, []
        clean = [traits for _, traits, causes in self._ran if symptom.ruled_out_by(causes)]
        if not shrinker.depends_on_values:  # a neighbour is a controlled experiment, so it counts double
            clean += 2 * [one.traits for one in neighbours if _ran(one) and symptom.ruled_out_by(one.result.causes)]
        if not stops and not _is_trivial(classified.traits):
            clean = [traits for traits in clean if not _is_trivial(traits)]
        trigger, exact = learn_trigger(classified.traits, certain, likely, clean)
        if likely and not trigger and not exact:  # a neighbour may have met another fault with this symptom
            narrower, exact = learn_trigger(classified.traits, [], certain + likely, clean)
            trigger = narrower if exact else trigger
        cause = symptom.shown_by(classified)
        assert cause
        return Fault(
            cause,
            classified,
            # Symbolic shapes may be there only to give the second input set other sizes.
            frozenset(one for one in recipe.features if not (shrinker.needs_second_set and one.startswith("shapes="))),
            trigger,
            exact,
            depends_on_values=shrinker.depends_on_values,
            nearest_pass=self._nearest_pass(classified, neighbours),
            clean=clean,
            onset=shrinker.onset,
        )

    def _nearest_pass(self, smallest: Classified, neighbours: list[Classified]) -> Classified | None:
        def distance(traits: Traits) -> int:
            return len(traits.items() ^ smallest.traits.items())

        passes = [one for one in neighbours if one.result.verdict == "pass"]
        generated = [(recipe, traits) for recipe, traits, causes in self._ran if not causes]
        if not passes and generated:
            again = self._classifier.classify_recipe(min(generated, key=lambda one: distance(one[1]))[0])
            passes = [again] if again.result.verdict == "pass" else []
        # A pass that differs in a trait tells more than one that differs in its values alone.
        return min(passes, key=lambda one: distance(one.traits) or len(smallest.traits), default=None)
