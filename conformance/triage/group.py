"""Groups a cell's new failures into faults: first by symptom, then by what cures them, and last by root cause.

1. Failures that look alike are one symptom.
2. A symptom's simplest failure is minimised (`shrink`). The changes that make it right give its trigger (`cures`,
   `trigger`).
3. The trigger is tried on other cases, inside and outside. A failure that it does not explain is minimised in turn, and
   gives another variant of the symptom (`variants`).
4. Variants with one root cause are one fault (`kinship`).
5. The faults are widened until they take in every new failure of the run (`coverage`).
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

from conformance.check.causes import FLAKY, Cause
from conformance.check.chance import COMES_AND_GOES
from conformance.known.entries import name_in_passed
from conformance.triage.classify import Classified, Classifier
from conformance.triage.coverage import Unexamined, add_trigger, cover, later_failure
from conformance.triage.cures import has_run, is_free_of
from conformance.triage.evidence import Evidence
from conformance.triage.fault import Fault, Seen, Symptom, Variant
from conformance.triage.kinship import families
from conformance.triage.shrink import Experiments, changed, traits_of_recipe
from conformance.triage.trigger import learn_trigger
from conformance.triage.variants import VariantFinder
from generators.choices import Recipe
from generators.conditions import Conditions
from generators.recipes import build, complexity
from generators.traits import Traits, matches

_MOST_KEPT = 1000  # cases per symptom, and cases that ran: enough to learn from, and memory stays flat
_MOST_RETRIED = 12  # cases of a symptom that are tried with the diagnoses of the others, unless they all fit


class Grouper:
    def __init__(self, classifier: Classifier, subsets: Sequence[Conditions] = ((),)) -> None:
        """A fault's smallest case stays within the `subsets`."""
        self._classifier, self._subsets = classifier, subsets
        self._experiments = Experiments(classifier)
        self._symptoms: list[Symptom] = []
        self._noted: list[tuple[Recipe, Traits | None, list[Cause]]] = []
        self._unexamined = Unexamined()

    @cached_property
    def _evidence(self) -> Evidence:
        """The cases that ran, with their traits.

        Lazy, since a cell without new failures never needs those of passes.
        """
        return Evidence(
            [Seen(recipe, found or traits_of_recipe(recipe), causes) for recipe, found, causes in self._noted]
        )

    def note(self, recipe: Recipe, classified: Classified) -> list[Cause]:
        """Records a judged case, and returns the causes of the symptoms that it is the first to show."""
        causes, known_symptoms = classified.result.causes, len(self._symptoms)
        if has_run(classified) and len(self._noted) < _MOST_KEPT:
            self._noted.append((recipe, classified.traits if causes or recipe.real else None, causes))
        if not classified.new:
            return []
        seen = Seen(recipe, classified.traits, causes)
        for cause in classified.new:
            alike = (one for one in self._symptoms if one.first.result.verdict == classified.result.verdict)
            symptom = next((symptom for symptom in alike if symptom.includes(cause)), None)
            if symptom is None:
                self._symptoms.append(symptom := Symptom(cause, classified))
            symptom.count += 1
            if len(symptom.failures) < _MOST_KEPT:
                symptom.failures.append(seen)
            else:
                self._unexamined.add(recipe, cause, classified.traits, count=1)
        if later := later_failure(self._classifier, classified):
            for cause in later.new:
                self._unexamined.add(recipe, cause, later.traits, count=0)
        return [symptom.cause for symptom in self._symptoms[known_symptoms:]]

    def passes_within(self, fault: Fault) -> list[str]:
        """The fingerprints of the cases within the fault's triggers that were right.

        Empty for an intermittent fault, since a pass may be luck there.
        """
        if not fault.comes_each_time or fault.cause.diagnosis in COMES_AND_GOES:
            return []
        right = (seen for seen in self._evidence.ran if not seen.causes and fault.covers(seen.traits))
        return [name_in_passed(build(seen.recipe)[1]) for seen in right]

    def so_far(self) -> list[Fault]:
        """A fault for each symptom, with its first case. Only this may be called while cases are still being noted."""
        return [_as_it_came(symptom) for symptom in self._symptoms]

    def symptoms(self) -> list[Fault]:
        """The faults of a run that makes no experiments, as with `--no-shrink`: one for each symptom."""
        return self._completed(self.so_far())

    def faults(self) -> list[Fault]:
        """Minimises the noted failures, and groups them into faults by experiment."""
        if not self._symptoms:
            return []
        # Each case was diagnosed alone. Now the diagnoses of all cases may help to explain the others.
        likely = [symptom.cause.diagnosis for symptom in self._symptoms if symptom.cause.diagnosis]
        flaky = [symptom for symptom in self._symptoms if symptom.cause.diagnosis is FLAKY]
        self._symptoms = [symptom for symptom in self._symptoms if symptom not in flaky]
        self._classifier = replace(self._classifier, likely=likely, only_likely=True)
        careful = bool(flaky) or any(map(self._spoils_the_process, self._symptoms))
        self._experiments.classifier = self._classifier = replace(self._classifier, careful=careful)
        for symptom in sorted(self._symptoms, key=lambda symptom: symptom.count):
            self._hand_over(symptom)
        self._symptoms.sort(key=lambda one: (not one.cause.names_a_defect, -one.count))
        finder = VariantFinder(self._experiments, self._evidence, self._subsets)
        for symptom in self._symptoms:
            finder.explain(symptom)
        strays = {symptom: _share_out(symptom, finder.variants) for symptom in self._symptoms}
        faults = [self._fault(family) for family in families(finder.variants)]
        for symptom, failures in strays.items():
            if failures:
                self._place(symptom, failures, faults)
        if self._symptoms:
            self._classifier.backend.restart()
        return self._completed(faults + [_as_it_came(symptom, comes_each_time=False) for symptom in flaky])

    def _spoils_the_process(self, symptom: Symptom) -> bool:
        """Whether a passing case fails once this symptom's case has run, as after an illegal access on a GPU.

        Every experiment after the first would then seem to show the fault.
        """
        passing = next((recipe for recipe, _, causes in self._noted if not causes and not recipe.real), None)
        if passing is None or symptom.cause.kind in ("crash", "timeout"):
            return False
        self._classifier.classify_recipe(symptom.failures[0].recipe)
        return bool(self._classifier.classify_recipe(passing).new)

    def _hand_over(self, symptom: Symptom) -> None:
        """Moves a symptom's failures to other symptoms whose named defects explain them.

        A case can fit two diagnoses, or be judged before the one that explains it is known. A diagnosis is dropped as a
        coincidence if the others explain all its cases.
        """
        others = [one for one in self._symptoms if one is not symptom and one.cause.names_a_defect]
        if not others or symptom.cause.stage:
            return
        left = [one.cause.diagnosis for one in self._symptoms if one.cause.diagnosis]  # without the coincidences so far
        barred = [symptom.cause.diagnosis] if symptom.cause.diagnosis else []
        without = replace(self._classifier, likely=left, barred=barred)
        heirs: dict[Seen, list[Symptom]] = {}
        for tried, failure in enumerate(sorted(symptom.failures, key=lambda seen: seen.recipe.real)):
            if len(heirs) < tried and (symptom.cause.diagnosis or failure.recipe.real or tried >= _MOST_RETRIED):
                break
            causes = without.classify_recipe(failure.recipe).new
            if causes and all(any(one.includes(cause) for one in others) for cause in causes):
                heirs[failure] = [one for one in others if any(map(one.includes, causes))]
        # Some case needs this diagnosis, so it stays.
        if symptom.cause.diagnosis and len(heirs) < len(symptom.failures):
            return
        for failure, of_failure in heirs.items():
            symptom.failures.remove(failure)
            for heir in (one for one in of_failure if failure not in one.failures):
                heir.failures.append(failure)
                heir.count += 1
        if not symptom.failures:
            self._symptoms.remove(symptom)

    def _fault(self, family: list[Variant]) -> Fault:
        """The fault of a family of variants with one root cause. It is shown by the first variant's smallest case."""
        first, cases = family[0], list(dict.fromkeys(seen for one in family for seen in one.cases))
        fault = Fault(first.symptom.shown_by(first.classified) or first.symptom.cause, first.classified, len(cases))
        fault.symptoms = list(dict.fromkeys(one.symptom for one in family))
        fault.cures, fault.experiments, fault.onset, fault.cases = first.cures, first.experiments, first.onset, cases
        fault.nearest_pass = self._nearest_pass(first.classified, first.experiments)
        fault.trigger, fault.exact = (
            self._evidence.shared_trigger(family) if family[1:] else (first.trigger, first.exact)
        )
        triggers = [one.trigger for one in family]
        if family[1:] and not (fault.exact and fault.trigger):
            widest = [one for one in triggers if not any(other.items() < one.items() for other in triggers)]
            fault.trigger, *fault.other_triggers = (one for n, one in enumerate(widest) if one not in widest[:n])
            fault.exact = all(one.exact for one in family)
        self._take_in(fault, first.symptom, cases)
        return fault

    def _place(self, symptom: Symptom, strays: list[Seen], faults: list[Fault]) -> None:
        """Gives a fault to the `strays`, the failures of a symptom that no variant explains.

        They are a finding of their own, unless their symptom identifies their fault.
        """
        owner = next((fault for fault in faults if symptom in fault.symptoms), None)
        # The symptom was confirmed in a fresh process once, so it is real, though it does not come every time.
        if owner is None:
            faults.append(_as_it_came(symptom, comes_each_time=False))
            return
        if not symptom.names_its_fault:
            unexplained = [seen for seen in strays if owner.exact or not self._is_cured_by(owner, symptom, seen)]
            if fault := self._of_their_own(symptom, unexplained):
                faults.append(fault)
                strays = [seen for seen in strays if seen not in unexplained]
        owner.cases = list(dict.fromkeys([*owner.cases, *strays]))
        owner.count = len(owner.cases)
        self._take_in(owner, symptom, strays)

    def _is_cured_by(self, fault: Fault, symptom: Symptom, failure: Seen) -> bool:
        """Whether the failure goes without an input that the fault needs. That suffices where the trigger is vague."""
        recipe, inputs = failure.recipe, {key for key, value in fault.trigger.items() if value == "present"}
        cures = (cure for cure in fault.cures if cure.traits & inputs and cure.name in recipe.picks)
        return any(is_free_of(symptom, self._experiments.run(changed(recipe, {one.name: one.pick}))) for one in cures)

    def _of_their_own(self, symptom: Symptom, failures: list[Seen]) -> Fault | None:
        """A separate fault for these failures, or None if the simplest does not fail again.

        A failure that comes by chance has no cure by which to tell its fault from another.
        """
        if not failures:
            return None
        again = self._classifier.classify_recipe(min(failures, key=lambda seen: complexity(seen.recipe)).recipe)
        if (cause := symptom.shown_by(again)) is None:
            return None
        certain, clean = [seen.traits for seen in failures], self._evidence.clean([symptom], again.traits)
        trigger, _ = learn_trigger(again.traits, again.traits, certain, [], clean)
        return Fault(cause, again, len(failures), trigger, symptoms=[symptom], cases=failures)

    def _take_in(self, fault: Fault, symptom: Symptom, cases: list[Seen]) -> None:
        """Adds a trigger to the fault for those of the `cases` that lie outside its triggers."""
        if outside := [seen.traits for seen in cases if not fault.covers(seen.traits)]:
            add_trigger(fault, symptom, outside, self._evidence)

    def _completed(self, faults: list[Fault]) -> list[Fault]:
        """The faults, widened so that their symptoms and triggers take in every new failure of the cell."""
        for fault in faults:
            for cause in (cause for seen in fault.cases for cause in seen.causes):
                if any(symptom.includes(cause) for symptom in fault.symptoms):
                    fault.note_cause(cause)
            # The fault's smallest case becomes a witness, which must show nothing new either.
            for cause in fault.classified.new if fault.cases else ():
                self._unexamined.add(fault.cases[0].recipe, cause, fault.classified.traits, count=0)
        if faults:
            cover(faults, self._unexamined, self._evidence)
        self._unexamined = Unexamined()
        return faults

    def _nearest_pass(self, smallest: Classified, neighbours: list[Classified]) -> Classified | None:
        """The passing case whose traits differ least from those of the `smallest` failing one."""

        def distance(traits: Traits) -> int:
            return len(traits.items() ^ smallest.traits.items())

        passes = [one for one in neighbours if one.result.verdict == "pass"]
        generated = [seen for seen in self._evidence.ran if not seen.causes]
        if not passes and generated:
            again = self._classifier.classify_recipe(min(generated, key=lambda one: distance(one.traits)).recipe)
            passes = [again] if again.result.verdict == "pass" else []
        # A pass that differs in a trait tells more than one that differs in its values alone.
        return min(passes, key=lambda one: distance(one.traits) or len(smallest.traits), default=None)


def _as_it_came(symptom: Symptom, comes_each_time: bool = True) -> Fault:
    """A whole symptom as one fault, with its first case and no trigger."""
    fault = Fault(symptom.cause, symptom.first, len(symptom.failures), comes_each_time=comes_each_time)
    fault.symptoms, fault.cases = [symptom], symptom.failures
    return fault


def _share_out(symptom: Symptom, variants: Sequence[Variant]) -> list[Seen]:
    """Gives each failure to the rarest variant that explains it, and returns those that none does."""
    own = [one for one in variants if one.symptom is symptom]
    own.sort(key=lambda one: (not one.exact, sum(matches(one.trigger, seen.traits) for seen in symptom.failures)))
    strays: list[Seen] = []
    for failure in symptom.failures:
        next((one.cases for one in own if one.takes(failure)), strays).append(failure)
    # The variant was minimised from one of these failures, and is the better case to show.
    if own and len(strays) == len(symptom.failures):
        own[0].cases, strays = strays, []
    return strays
