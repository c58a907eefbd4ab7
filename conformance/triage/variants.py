"""Finds the variants of each symptom, and tries their triggers on other cases, inside and outside.

Inside, a case that passes is compared with the smallest failing one. That finds further conditions, such as an input
that must be absent. Outside, other failures within the trigger get the cure. A case that still fails then has a second
fault, and is minimised in turn. So is each failure outside all triggers.
"""

from collections import Counter, deque
from collections.abc import Sequence
from dataclasses import replace

from conformance.triage.classify import Classified
from conformance.triage.cures import BUDGET, CureFinder, has_run, is_free_of, would_show
from conformance.triage.evidence import ENOUGH, Evidence, is_trivial
from conformance.triage.fault import Seen, Symptom, Variant
from conformance.triage.kinship import have_one_cause
from conformance.triage.shrink import Experiments, Shrinker, changed, traits_of_recipe
from generators.choices import Recipe
from generators.conditions import Conditions, within
from generators.recipes import complexity
from generators.traits import Traits, matches

_MOST_FRUITLESS = 4  # failures of a symptom in a row that may be minimised without showing a new fault
_MOST_CONTRASTS = 2  # clean cases within a trigger that are tried in vain for a further cure
_MOST_IDLE = 4  # clean cases that are passed over, since the named defect would not have shown in them
_LEAST_FRESH = 3  # cases that are made to lie within each trigger
# The runs that a variant may spend on curing the failures within its trigger. A symptom that identifies its fault needs
# less proof.
_CHECKS, _CHECKS_IF_NAMED = 40, 3


class VariantFinder:
    def __init__(self, experiments: Experiments, evidence: Evidence, subsets: Sequence[Conditions]) -> None:
        self._experiments, self._evidence, self._subsets = experiments, evidence, subsets
        self.variants: list[Variant] = []
        self._leads: deque[Seen] = deque()  # the failures of the present symptom that are still to be explained
        self._spent_on_checks: Counter[Variant] = Counter()

    def explain(self, symptom: Symptom) -> None:
        """Finds a symptom's variants, from its simplest failure on.

        A failure that none explains gives the next variant.
        """
        self._leads = deque(sorted(symptom.failures, key=lambda seen: complexity(seen.recipe)))
        # An informative message is one fault anyway, so further variants of it only sharpen its trigger.
        patience = 1 if symptom.cause.kind == "error" and symptom.names_its_fault else _MOST_FRUITLESS
        fruitless = 0
        while self._leads:
            lead = self._leads.popleft()
            own = [one for one in self.variants if one.symptom is symptom]
            if any(self._explains(one, lead) for one in own) or any(self._widened(one, lead) for one in own):
                continue
            is_slow = lead.recipe.real and own and (symptom.cause.stage or any(one.onset for one in own))
            if fruitless >= (patience if own else _MOST_FRUITLESS) or is_slow:  # a real node would take minutes
                continue
            variant = self._variant_of(symptom, lead)
            is_new = variant and not any(have_one_cause(one, variant) for one in own)
            fruitless = 0 if is_new else fruitless + 1
            if variant and lead in symptom.failures and not variant.takes(lead):
                self._widened(variant, lead)

    def _seen(self, recipe: Recipe, found: Classified) -> Seen:
        return Seen(recipe, found.traits, found.result.causes)

    def _outside(self, recipe: Recipe, variants: Sequence[Variant]) -> Recipe:
        """The case with a cure for each of these variants whose trigger it meets."""
        for variant in variants:
            if variant.can_be_avoided and matches(variant.trigger, traits_of_recipe(recipe)):
                cured = (changed(recipe, {cure.name: cure.pick}) for cure in variant.cures_of_form or variant.cures)
                recipe = next((one for one in cured if not matches(variant.trigger, traits_of_recipe(one))), recipe)
        return recipe

    def _explains(self, variant: Variant, failure: Seen) -> bool:
        """Whether the variant accounts for a failure, which is checked by giving the failure the variant's cure.

        A failure that outlives the cure has another fault too, so the cured case becomes a new lead.
        """
        symptom = variant.symptom
        if not matches(variant.trigger, failure.traits):
            return False
        allowed = _CHECKS_IF_NAMED if symptom.names_its_fault else _CHECKS
        if failure.recipe.real or failure.recipe == variant.recipe or self._spent_on_checks[variant] >= allowed:
            return True
        before = self._experiments.spent
        if variant.can_be_avoided:
            self._check_outside(variant, failure)
        elif not symptom.names_its_fault and not self._fails_bare(variant, failure.recipe):
            variant.refuted.add(failure)
        self._spent_on_checks[variant] += self._experiments.spent - before
        return variant.can_be_avoided or variant.takes(failure)

    def _check_outside(self, variant: Variant, failure: Seen) -> None:
        """Runs a failure with the cures of all variants that it meets.

        If it still fails, that case becomes a new lead.
        """
        cured = self._outside(failure.recipe, [variant, *self.variants])
        if cured == failure.recipe:
            return
        found = self._experiments.run(cured, variant.needs_second_set)
        if variant.symptom.shown_by(found):
            if not variant.symptom.names_its_fault:
                variant.refuted.add(failure)
            triggers = [one.trigger for one in self.variants if one.symptom is variant.symptom and one.can_be_avoided]
            if within(self._subsets, found.traits) and not any(matches(one, found.traits) for one in triggers):
                self._leads.append(self._seen(cured, found))

    def _fails_bare(self, variant: Variant, recipe: Recipe) -> bool:
        """Whether a case still fails with only the variant's features, so that its sizes, types and values suffice."""
        features = {name: 0 for name in recipe.picks if name not in recipe.degrees}
        kept = {name: pick for name, pick in variant.recipe.picks.items() if name not in variant.recipe.degrees}
        bare = self._outside(changed(recipe, features | kept), self.variants)
        return bool(variant.symptom.shown_by(self._experiments.run(bare, variant.needs_second_set)))

    def _widened(self, variant: Variant, failure: Seen) -> bool:
        """Widens the variant's trigger to a failure outside it, if all its cures cure that failure too.

        Returns whether so.
        """
        if matches(variant.trigger, failure.traits) or not self._is_cured_alike(variant, failure):
            return False
        variant.certain.append(failure.traits)
        self._evidence.learn(variant, self.variants)
        return True

    def _is_cured_alike(self, variant: Variant, failure: Seen) -> bool:
        symptom, recipe, cures = variant.symptom, failure.recipe, variant.cures_of_form
        if symptom.cause.names_a_defect and all(cure.is_idle for cure in cures) and not variant.onset:
            return True  # the backend has this defect wherever it can show
        if symptom.names_its_fault and matches(variant.needs, failure.traits):
            return True
        if recipe.real or variant.recipe.real:
            return False
        if not cures:
            return not variant.exact and self._fails_bare(variant, recipe)
        if any(cure.name not in recipe.offered or recipe.picks.get(cure.name, 0) == cure.pick for cure in cures):
            return False
        cured = (changed(recipe, {cure.name: cure.pick}) for cure in cures)
        return all(is_free_of(symptom, self._experiments.run(one, variant.needs_second_set)) for one in cured)

    def _variant_of(self, symptom: Symptom, lead: Seen) -> Variant | None:
        """Minimises a failure, and finds its cures and trigger.

        None if it does not fail again, or gives no new case.
        """
        start = lead.recipe
        if not start.real and (apart := self._outside(start, self.variants)) != start:
            found = self._experiments.run(apart)
            start = apart if symptom.shown_by(found) and within(self._subsets, found.traits) else start
        starts_with = lead.traits if start.real else traits_of_recipe(start)
        avoided = [one.trigger for one in self.variants if one.exact and not matches(one.trigger, starts_with)]

        def is_other_fault(traits: Traits) -> bool:
            return not within(self._subsets, traits) or any(matches(trigger, traits) for trigger in avoided)

        shrinker = Shrinker(self._experiments, symptom, start)
        if (smallest := shrinker.smallest([lead, *self._leads], is_other_fault)) is None:
            return None
        variant = Variant(symptom, *smallest, onset=shrinker.onset, needs_second_set=shrinker.second_set)
        if any(one.symptom is symptom and one.recipe.picks == variant.recipe.picks for one in self.variants):
            return None
        self._experiments.spent = 0
        variant.cures = CureFinder(self._experiments, variant).by_resetting()
        self._evidence.learn(variant, self.variants)
        if not variant.recipe.real:
            self._narrow(variant, shrinker)
        self.variants.append(variant)
        return variant

    def _narrow(self, variant: Variant, shrinker: Shrinker) -> None:
        """Narrows the variant's trigger. A clean case within it, drawn or fresh, shows that it lacks a condition."""
        symptom, finder = variant.symptom, CureFinder(self._experiments, variant)
        clean = [seen for seen in self._evidence.ran if symptom.ruled_out_by(seen.causes) and not seen.recipe.real]
        # Outputs that are wrong may be this very fault in another guise, so right cases are the better contrast.
        if any(not seen.causes for seen in clean) and not symptom.cause.names_a_defect:
            clean = [seen for seen in clean if not any(cause.outputs for cause in seen.causes)]
        clean.sort(key=lambda seen: is_trivial(seen.traits))  # which makes the fresh cases less often trivial
        self._contrast(variant, clean, finder, shrinker)
        self._contrast(variant, self._fresh_inside(variant, clean, finder), finder, shrinker)

    def _contrast(self, variant: Variant, clean: Sequence[Seen], finder: CureFinder, shrinker: Shrinker) -> None:
        """Looks for further cures by comparing the smallest case with `clean` cases that meet the variant's needs."""
        if variant.recipe.graph and variant.needs:  # any mutation that stops the fusion would pass for a cure
            return
        cause, in_vain, idle = variant.symptom.cause, 0, 0
        hides_in_trivial = not is_trivial(variant.classified.traits)
        for seen in clean:
            if in_vain == _MOST_CONTRASTS or idle == _MOST_IDLE or self._experiments.spent > BUDGET:
                return
            if not matches(variant.needs, seen.traits) or (hides_in_trivial and is_trivial(seen.traits)):
                continue
            if cause.names_a_defect and not would_show(cause, self._experiments.run(seen.recipe)):
                idle += 1
            elif not self._adds_a_cure(variant, seen, finder, shrinker):
                in_vain += 1

    def _adds_a_cure(self, variant: Variant, clean: Seen, finder: CureFinder, shrinker: Shrinker) -> bool:
        if (found := finder.by_contrast(clean)) is None:
            return False
        recipe, cure = found
        if recipe.picks == variant.recipe.picks:
            variant.cures = [*(one for one in variant.cures if one.name != cure.name), cure]
        elif within(self._subsets, traits_of_recipe(recipe)) and (confirmed := shrinker.confirmed(recipe)):
            variant.recipe, variant.classified = confirmed
            variant.cures.append(cure)
            self._experiments.spent //= 2  # the cures of the new case are worth more than further contrasts
            variant.cures = finder.by_resetting()
        else:
            return False
        self._evidence.learn(variant, self.variants)
        return True

    def _fresh_inside(self, variant: Variant, clean: Sequence[Seen], finder: CureFinder) -> list[Seen]:
        """Makes fresh cases inside the trigger, by giving clean cases the smallest one's choices.

        Returns the right ones.
        """
        symptom, still_clean = variant.symptom, []
        inside = sum(matches(variant.trigger, seen.traits) for seen in symptom.failures)
        kept = {cure.name: 0 for cure in variant.cures} | dict(variant.recipe.picks)
        self._experiments.spent = 0
        for seen in clean[: max(ENOUGH - inside, _LEAST_FRESH)]:
            if self._experiments.spent > BUDGET // 2:
                break
            fresh = changed(replace(seen.recipe, name=""), kept)
            variant.experiments.append(found := finder.run(fresh))
            if has_run(found) and not found.result.causes:
                still_clean.append(self._seen(fresh, found))
        self._evidence.learn(variant, self.variants)
        return still_clean
