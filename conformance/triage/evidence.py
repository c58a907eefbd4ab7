"""Learns triggers from a cell's cases: those that have a symptom, and the clean ones that are free of it."""

from collections.abc import Sequence

from conformance.triage.classify import Classified
from conformance.triage.cures import has_run
from conformance.triage.fault import Seen, Symptom, Variant
from conformance.triage.trigger import learn_trigger, proved_conditions
from generators.traits import Traits, Trigger, matches

ENOUGH = 10  # failures that a trigger should rest on


def is_trivial(traits: Traits) -> bool:
    """Whether a case has an input that is empty or whose floats are all zero, which hides most faults."""
    zeros = (key.removesuffix(".values") for key, value in traits.items() if value == "zero")
    return traits["empty"] == "yes" or any("float" in traits.get(f"{name}.dtype", "") for name in zeros)


class Evidence:
    def __init__(self, ran: Sequence[Seen]) -> None:
        """`ran` are the drawn cases that gave outputs, right or wrong."""
        self.ran = ran

    def clean(self, symptoms: Sequence[Symptom], smallest: Traits, tried: Sequence[Classified] = ()) -> list[Traits]:
        """The traits of the cases that have none of these symptoms, though they could have shown them."""
        cases = [(seen.traits, seen.causes) for seen in self.ran]
        # A controlled experiment counts twice.
        cases += 2 * [(one.traits, one.result.causes) for one in tried if has_run(one)]
        clean = [traits for traits, causes in cases if all(symptom.ruled_out_by(causes) for symptom in symptoms)]
        if symptoms[0].cause.stage or is_trivial(smallest):
            return clean
        return [traits for traits in clean if not is_trivial(traits)]

    def learn(self, variant: Variant, others: Sequence[Variant]) -> None:
        """Gives the variant its trigger. Failures within the exact triggers of `others` say nothing about it."""
        symptom, smallest, certain = variant.symptom, variant.classified.traits, variant.certain
        rivals = [one.trigger for one in others if one is not variant and one.symptom is symptom and one.exact]
        shown = [seen.traits for seen in symptom.failures]
        shown += [one.traits for one in variant.experiments if symptom.shown_by(one)]
        likely = [traits for traits in shown if not any(matches(trigger, traits) for trigger in rivals)]
        clean = self.clean([symptom], smallest, variant.experiments)
        variant.needs = proved_conditions(variant.cures_of_form, smallest, certain, likely, clean)
        causal = [key for key in smallest if any(key in cure.traits for cure in variant.cures)]
        variant.trigger, variant.exact = _trigger(causal, smallest, certain, likely, clean, variant.needs)

    def shared_trigger(self, variants: Sequence[Variant]) -> tuple[Trigger, bool]:
        """One trigger for all the cases of these variants, and whether it is exact."""
        smallest = variants[0].classified.traits
        certain = [one.classified.traits for one in variants[1:]]
        certain += [seen.traits for one in variants for seen in one.cases]
        tried = [classified for one in variants for classified in one.experiments]
        clean = self.clean([one.symptom for one in variants], smallest, tried)
        cures = [cure for one in variants for cure in one.cures]
        needs = proved_conditions([cure for cure in cures if cure.is_of_form], smallest, certain, [], clean)
        causal = [key for key in smallest if any(key in cure.traits for cure in cures)]
        return _trigger(causal, smallest, certain, [], clean, needs)


def _trigger(
    causal: Sequence[str],
    smallest: Traits,
    certain: Sequence[Traits],
    likely: Sequence[Traits],
    clean: Sequence[Traits],
    needs: Trigger,
) -> tuple[Trigger, bool]:
    """A trigger and whether it is exact.

    It uses the `causal` traits, which cures change, unless they do not suffice.
    """
    trigger, exact = learn_trigger(causal, smallest, certain, likely, clean, needs)
    if exact:
        return trigger, exact
    # Traits that no cure changes may go with the fault by chance, so it takes many cases to believe in them.
    wider, is_exact = learn_trigger(smallest, smallest, certain, likely, clean, needs)
    is_borne_out = is_exact and sum(matches(wider, one) for one in (*certain, *likely)) >= ENOUGH
    return (wider, is_borne_out) if is_borne_out or not causal else (trigger, False)
