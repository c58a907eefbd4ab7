"""Groups a cell's new failures into faults. Two failures are one fault if the changes that cure one cure the other."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from conformance.check.causes import FLAKY, STALE, UNSTABLE, Cause
from conformance.known.entries import name_in_passed
from conformance.triage.classify import Classified, Classifier
from conformance.triage.fault import Fault, Seen, Symptom
from conformance.triage.shrink import Experiments, Shrinker, changed, is_cured
from conformance.triage.trigger import learn_trigger
from generators.choices import Recipe
from generators.conditions import Conditions, within
from generators.recipes import build, complexity
from generators.traits import Traits, matches
from generators.traits import traits as traits_of

_MOST_KEPT = 1000  # cases per symptom, and cases that ran: enough to learn from, and memory stays flat
_MOST_FRUITLESS = 4  # failures of a symptom in a row that belong to a fault that is known by then
_MOST_RETRIED = 12  # cases of a symptom that other diagnoses must explain, to take it over
_EVIDENCE = 10  # cases that a trigger should rest on; fresh ones make up for those that the run lacks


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
        self._experiments = Experiments(classifier)
        self._symptoms: list[Symptom] = []
        self._faults: list[Fault] = []
        self._noted: list[tuple[Recipe, Traits | None, list[Cause]]] = []

    @cached_property
    def _ran(self) -> list[Seen]:
        """Most cells have nothing new, and so never need the traits of their passes."""
        return [Seen(recipe, found or traits_of(build(recipe)[1]), causes) for recipe, found, causes in self._noted]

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
                symptom.failures.append(Seen(recipe, classified.traits, causes))
        return [symptom.cause for symptom in self._symptoms[known_symptoms:]]

    def passes_within(self, fault: Fault) -> list[str]:
        """The cases that its trigger takes in and that are right. A fault that comes by chance proves none so."""
        if not fault.comes_each_time or fault.cause.diagnosis in (UNSTABLE, STALE, FLAKY):
            return []
        right = (seen for seen in self._ran if not seen.causes and matches(fault.trigger, seen.traits))
        return [name_in_passed(build(seen.recipe)[1]) for seen in right]

    def symptoms(self) -> list[Fault]:
        """Without any experiment: one for each symptom, with its first case."""
        return [Fault(one.cause, one.first, one.count, cases=one.failures) for one in self._symptoms]

    def faults(self) -> list[Fault]:
        # A case's cause came from that case alone. Now the diagnoses of all may help to explain the others.
        likely = [symptom.cause.diagnosis for symptom in self._symptoms if symptom.cause.diagnosis]
        flaky = [symptom for symptom in self._symptoms if symptom.cause.diagnosis is FLAKY]
        self._symptoms = [symptom for symptom in self._symptoms if symptom not in flaky]
        self._classifier = replace(self._classifier, likely=likely, only_likely=True)
        careful = bool(flaky) or any(map(self._spoils_the_process, self._symptoms))
        self._experiments.classifier = self._classifier = replace(self._classifier, careful=careful)
        for symptom in sorted(self._symptoms, key=lambda symptom: symptom.count):
            if heir := self._other_explanation(symptom):
                heir.count += symptom.count
                self._symptoms.remove(symptom)
        for symptom in sorted(self._symptoms, key=lambda one: (not one.cause.names_a_defect, -one.count)):
            self._sort_out(symptom)
        if self._symptoms:
            self._classifier.backend.restart()
        return self._faults + [Fault(one.cause, one.first, one.count, comes_each_time=False) for one in flaky]

    def _spoils_the_process(self, symptom: Symptom) -> bool:
        """As an illegal access does on a GPU. Then every experiment after the first would seem to show the fault."""
        passing = next((recipe for recipe, _, causes in self._noted if not causes and not recipe.real), None)
        if passing is None or symptom.cause.kind in ("crash", "timeout"):
            return False
        self._classifier.classify_recipe(symptom.failures[0].recipe)
        return bool(self._classifier.classify_recipe(passing).new)

    def _other_explanation(self, symptom: Symptom) -> Symptom | None:
        """Cases can fit two diagnoses, or come before those that explain them are known. Then the others take over."""
        others = [one for one in self._symptoms if one is not symptom and one.cause.names_a_defect]
        heirs: list[Symptom | None] = []
        without = replace(self._classifier, barred=[symptom.cause.diagnosis] if symptom.cause.diagnosis else [])
        small = [failure for failure in symptom.failures if not failure.recipe.real] or symptom.failures[:1]
        for failure in small[:_MOST_RETRIED] if others and not symptom.cause.stage else []:
            causes = without.classify_recipe(failure.recipe).new
            heirs += [next((one for one in others if one.includes(cause)), None) for cause in causes] or [None]
            if None in heirs:
                return None
        return max(heirs, key=heirs.count, default=None)

    def _sort_out(self, symptom: Symptom) -> None:
        """From the simplest failure on. Each takes those with it that are within its fault's trigger."""
        unsorted, fruitless = sorted(symptom.failures, key=lambda seen: complexity(seen.recipe)), 0
        own: list[Fault] = []
        while unsorted and fruitless < _MOST_FRUITLESS:
            if own and unsorted[0].recipe.real and (symptom.cause.stage or any(one.onset for one in own)):
                break  # it would take minutes
            fault = self._cured_like(unsorted[0].recipe, symptom) or self._shrunk(symptom, unsorted)
            first, *unsorted = unsorted
            fruitless = fruitless + 1 if fault is None or fault in own else 0
            if fault is None:
                continue
            own += [fault] * (fault not in own)
            fault.symptoms += [symptom] * (symptom not in fault.symptoms)
            fault.cases.append(first)
            if not matches(fault.trigger, first.traits):
                self._learn(fault, [])
            is_telling = fault.exact and bool(fault.trigger)  # or it would take the failures of other faults too
            within_it = [seen for seen in unsorted if is_telling and matches(fault.trigger, seen.traits)]
            taken = unsorted if symptom.cause.names_a_defect else within_it
            fault.cases += taken
            fault.count += 1 + len(taken)
            unsorted = [seen for seen in unsorted if seen not in taken]
        if not own:  # it was confirmed in a fresh process once, so it is real, though it does not come every time
            self._faults.append(Fault(symptom.cause, symptom.first, symptom.count, comes_each_time=False))
            return
        for seen in unsorted:
            fault = next((one for one in own if matches(one.trigger, seen.traits)), own[0])
            fault.cases.append(seen)
            fault.count += 1
        own[0].count += symptom.count - sum(seen in symptom.failures for fault in own for seen in fault.cases)

    def _cured_like(self, recipe: Recipe, symptom: Symptom) -> Fault | None:
        """The fault whose cures all cure this case too. Sizes and values count only among failures that look alike."""

        def cures_it(name: str, pick: int, fault: Fault) -> bool:
            is_a_change = name in recipe.offered and recipe.picks.get(name, 0) != pick
            return is_a_change and is_cured(
                self._experiments.run(changed(recipe, {name: pick})), [symptom, *fault.symptoms]
            )

        if recipe.real or symptom.cause.names_a_defect or not self._faults:
            return None
        empty = traits_of(build(recipe)[1])["empty"]
        for fault in self._faults:
            cures = [cure for cure in fault.cures if cure.is_of_form]
            # Unrelated faults can need one type, and one that comes by chance is cured by any change.
            # Empty tensors have faults of their own, which any feature may only lead to.
            is_sure = (fault.exact or fault.cause.names_a_defect) and fault.classified.traits["empty"] == empty
            if symptom not in fault.symptoms and (not is_sure or all(cure.name in recipe.degrees for cure in cures)):
                continue
            if (
                cures
                and fault.cause.by == symptom.cause.by
                and all(cures_it(one.name, one.pick, fault) for one in cures)
            ):
                return fault
        return None

    def _shrunk(self, symptom: Symptom, alike: list[Seen]) -> Fault | None:
        """The fault of the first of these failures: a new one, unless its smallest case shows otherwise."""
        earlier = [fault for fault in self._faults if symptom in fault.symptoms]

        def is_other_fault(traits: Traits) -> bool:
            return not within(self._subsets, traits) or any(
                one.exact and matches(one.trigger, traits) for one in earlier
            )

        shrinker = Shrinker(self._experiments, symptom, alike[0].recipe)
        if (smallest := shrinker.smallest(alike, is_other_fault)) is None:
            return None
        recipe, classified = smallest
        if known := self._cured_like(recipe, symptom):
            return known
        clean = [seen for seen in self._ran if symptom.ruled_out_by(seen.causes) and not seen.recipe.real]
        cures, tried = shrinker.cures(recipe, alike, clean)
        of_form = {cure for cure in cures if cure.is_of_form}
        for fault in earlier:  # with the same cures, or with none but sizes and values
            if of_form == {cure for cure in fault.cures if cure.is_of_form} or matches(
                fault.trigger, classified.traits
            ):
                return fault
        fault = Fault(symptom.shown_by(classified) or symptom.cause, classified, onset=shrinker.onset)
        fault.symptoms, fault.cures, fault.experiments = [symptom], cures, list(tried)
        kept = {cure.name: 0 for cure in cures} | dict(recipe.picks)
        fresh = (changed(seen.recipe, kept) for seen in clean[: 0 if recipe.real else max(_EVIDENCE - len(alike), 0)])
        fault.experiments += map(shrinker.run, fresh)
        self._learn(fault, [seen.traits for seen in alike])
        if twin := next((one for one in self._faults if self._is_twin(one, fault)), None):
            return twin
        fault.nearest_pass = self._nearest_pass(classified, tried)
        self._faults.append(fault)
        return fault

    def _is_twin(self, first: Fault, second: Fault) -> bool:
        """Several choices can lead to one trait, such as `empty`. Then their cures are the same change."""
        if second.cause.names_a_defect or first.cause.by != second.cause.by or not first.cures:
            return False
        if second.symptoms[0] not in first.symptoms:
            return first.exact and second.exact and bool(first.trigger) and first.trigger == second.trigger
        shared = {key for cure in second.cures for key in cure.traits}
        cases = [*first.cases, replace(first.cases[0], traits=second.classified.traits)]
        both = replace(first, cases=cases, cures=[replace(cure, traits=cure.traits & shared) for cure in first.cures])
        self._learn(both, [])
        return both.exact and bool(both.trigger) and both.trigger.keys() <= shared

    def _learn(self, fault: Fault, likely: list[Traits]) -> None:
        """`likely` cases have its symptom, but may have another fault."""

        def is_free(causes: list[Cause]) -> bool:
            return all(symptom.ruled_out_by(causes) for symptom in fault.symptoms)

        def is_others(traits: Traits) -> bool:
            return any(one is not fault and one.exact and matches(one.trigger, traits) for one in self._faults)

        smallest, tried = fault.classified.traits, fault.experiments
        shown = [one.traits for one in tried if fault.symptoms[0].shown_by(one) and not is_others(one.traits)]
        certain = [seen.traits for seen in fault.cases]
        if fault.cause.names_a_defect:
            certain, likely = certain + shown + likely, []
        else:
            likely = likely + shown
        clean = [seen.traits for seen in self._ran if is_free(seen.causes)]
        clean += 2 * [one.traits for one in tried if _ran(one) and is_free(one.result.causes)]  # controlled, so double
        if not fault.cause.stage and not _is_trivial(smallest):
            clean = [traits for traits in clean if not _is_trivial(traits)]
        # Traits that no cure changes may go with the fault by chance, so it takes many cases to believe in them.
        causal = [key for key in smallest if any(key in cure.traits for cure in fault.cures)]
        fault.trigger, fault.exact = learn_trigger(causal, smallest, certain, likely, clean) if causal else ({}, False)
        if not fault.exact:
            trigger, exact = learn_trigger(smallest, smallest, certain, likely, clean)
            if not causal or (exact and sum(matches(trigger, one) for one in (*certain, *likely)) >= _EVIDENCE):
                fault.trigger, fault.exact = trigger, exact

    def _nearest_pass(self, smallest: Classified, neighbours: list[Classified]) -> Classified | None:
        def distance(traits: Traits) -> int:
            return len(traits.items() ^ smallest.traits.items())

        passes = [one for one in neighbours if one.result.verdict == "pass"]
        generated = [seen for seen in self._ran if not seen.causes]
        if not passes and generated:
            again = self._classifier.classify_recipe(min(generated, key=lambda one: distance(one.traits)).recipe)
            passes = [again] if again.result.verdict == "pass" else []
        # A pass that differs in a trait tells more than one that differs in its values alone.
        return min(passes, key=lambda one: distance(one.traits) or len(smallest.traits), default=None)
