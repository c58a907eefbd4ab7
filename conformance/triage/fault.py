"""The records of grouping: symptoms, the variants that bring them about, and the faults behind the variants."""

import re
from dataclasses import dataclass, field

from conformance.check.causes import FLAKY, Cause
from conformance.triage.classify import Classified
from generators.choices import Recipe
from generators.graphs.case import GraphCase
from generators.traits import Traits, Trigger, matches

# Many faults lead to a bad shape, a bad index or a failed assertion, so such a message does not tell which one it was.
_NAMES_A_CONSEQUENCE = re.compile(
    r"shape|dimension|broadcast|\bind(ex|ices)\b|out of (range|bounds)|^\W*(assertion\w*|exception|error)?\W*$", re.I
)


@dataclass(frozen=True, eq=False)
class Seen:
    """A case that was judged."""

    recipe: Recipe
    traits: Traits
    causes: list[Cause]


@dataclass(eq=False)
class Symptom:
    """The failures that look alike. They may have several faults behind them, and one fault several symptoms."""

    cause: Cause
    first: Classified
    failures: list[Seen] = field(default_factory=list)
    count: int = 0

    def includes(self, cause: Cause) -> bool:
        """Whether a cause belongs to this symptom.

        A fault that spoils several outputs shows in the next one when the first is left off, so any of them counts.
        """
        if cause.outputs and (cause.kind, cause.by) == (self.cause.kind, self.cause.by):
            return isinstance(self.first.result.case, GraphCase) or cause.outputs[0] in self.cause.outputs
        return cause.key == self.cause.key

    @property
    def names_its_fault(self) -> bool:
        """Whether the symptom identifies its fault, as a named defect or an informative message does."""
        if self.cause.kind == "error":
            return not _NAMES_A_CONSEQUENCE.search(self.cause.key[1])
        return self.cause.names_a_defect

    def shown_by(self, classified: Classified) -> Cause | None:
        return next((cause for cause in classified.new if self.includes(cause)), None)

    def ruled_out_by(self, causes: list[Cause]) -> bool:
        """Whether a case that ran and has these causes is certainly free of the symptom.

        Outputs that are wrong for no known reason could hide any wrong result.
        """
        hidden = any(cause.diagnosis is FLAKY or (cause.outputs and not self.cause.stage) for cause in causes)
        return not hidden and not any(self.includes(cause) for cause in causes)


@dataclass(frozen=True)
class Cure:
    """One choice, and the option for it with which a failing case loses its symptom."""

    name: str
    pick: int
    is_of_form: bool  # false if it changes only sizes and values, which merely hides many a fault
    traits: frozenset[str] = field(default=frozenset(), compare=False)  # the traits that the cure changes
    cured: Traits = field(default_factory=dict, compare=False)  # the traits of the case after the change
    # The named defect would change no output of the cured case anyway.
    is_idle: bool = field(default=False, compare=False)


@dataclass(eq=False)
class Variant:
    """One way to bring a symptom about: a smallest case, its cures, and the trigger that they give."""

    symptom: Symptom
    recipe: Recipe
    classified: Classified
    cures: list[Cure] = field(default_factory=list)
    needs: Trigger = field(default_factory=dict)  # the conditions of the trigger that the cures of form have proved
    trigger: Trigger = field(default_factory=dict)
    exact: bool = False
    onset: str = ""
    needs_second_set: bool = False
    experiments: list[Classified] = field(default_factory=list)
    # Traits of failures that it explains, which its trigger must take in.
    certain: list[Traits] = field(default_factory=list)
    refuted: set[Seen] = field(default_factory=set)  # failures within its trigger that its cure does not cure
    cases: list[Seen] = field(default_factory=list)

    @property
    def cures_of_form(self) -> list[Cure]:
        return [cure for cure in self.cures if cure.is_of_form]

    @property
    def can_be_avoided(self) -> bool:
        """Whether the variant's trigger and cures tell how to keep a case clear of it."""
        return bool(self.needs or (self.exact and self.trigger and self.cures))

    def takes(self, failure: Seen) -> bool:
        """Whether the variant explains this failure.

        A failure that outlives the cure may have two faults. It has this one too if the trigger is exact.
        """
        return matches(self.trigger, failure.traits) and (self.exact or failure not in self.refuted)


@dataclass(eq=False)
class Fault:
    cause: Cause
    classified: Classified  # the result of its smallest case
    count: int = 0
    trigger: Trigger = field(default_factory=dict)
    exact: bool = False  # nearly every case that matches the trigger has the fault
    comes_each_time: bool = True
    nearest_pass: Classified | None = None
    onset: str = ""  # the sizes at which it starts, if it needs a real node
    symptoms: list[Symptom] = field(default_factory=list)
    cures: list[Cure] = field(default_factory=list)  # of its smallest case
    experiments: list[Classified] = field(default_factory=list)  # the neighbours of the smallest case that were run
    cases: list[Seen] = field(default_factory=list)  # the generated cases that are put down to it
    # Further triggers, each of which brings the fault about too.
    other_triggers: list[Trigger] = field(default_factory=list)
    also: list[Cause] = field(default_factory=list)  # what its cases show besides its cause

    @property
    def triggers(self) -> list[Trigger]:
        return [self.trigger, *self.other_triggers]

    def covers(self, traits: Traits) -> bool:
        return any(matches(trigger, traits) for trigger in self.triggers)

    def note_cause(self, cause: Cause) -> None:
        """Adds a cause to `also`, unless a known finding for the causes so far would match it already."""
        stated = [self.cause, *self.also]
        if cause.outputs:
            is_stated = set(cause.outputs) <= {name for one in stated if one.kind == cause.kind for name in one.outputs}
        else:
            is_stated = wording(cause) in map(wording, stated)
        if not is_stated:
            self.also.append(cause)


def wording(cause: Cause) -> tuple[str, ...]:
    """A key that is equal for causes that a known finding states in the same words."""
    return (*cause.key, cause.stage or cause.text)
