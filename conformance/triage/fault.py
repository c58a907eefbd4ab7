"""The failures that look alike, and a fault that lies behind some of them."""

from dataclasses import dataclass, field

from conformance.check.causes import FLAKY, Cause
from conformance.triage.classify import Classified
from generators.choices import Recipe
from generators.graphs.case import GraphCase
from generators.traits import Traits, Trigger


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
        """A fault that spoils several outputs shows in the next one when the first is left off."""
        if cause.outputs and (cause.kind, cause.by) == (self.cause.kind, self.cause.by):
            return isinstance(self.first.result.case, GraphCase) or cause.outputs[0] in self.cause.outputs
        return cause.key == self.cause.key

    def shown_by(self, classified: Classified) -> Cause | None:
        return next((cause for cause in classified.new if self.includes(cause)), None)

    def ruled_out_by(self, causes: list[Cause]) -> bool:
        """Of a case that ran. Outputs that are wrong for no known reason could hide any wrong result."""
        hidden = any(cause.diagnosis is FLAKY or (cause.outputs and not self.cause.stage) for cause in causes)
        return not hidden and not any(self.includes(cause) for cause in causes)


@dataclass(frozen=True)
class Cure:
    """One choice, and the option for it with which a failing case is right."""

    name: str
    pick: int
    is_of_form: bool  # or it changes only sizes and values, which hides many a fault
    traits: frozenset[str] = field(default=frozenset(), compare=False)  # those that it changes


@dataclass(eq=False)
class Fault:
    cause: Cause
    classified: Classified  # on its smallest case
    count: int = 0
    trigger: Trigger = field(default_factory=dict)
    exact: bool = False  # nearly every case that matches the trigger has the fault
    comes_each_time: bool = True
    nearest_pass: Classified | None = None
    onset: str = ""  # the sizes at which it starts, if it needs a real node
    symptoms: list[Symptom] = field(default_factory=list)
    cures: list[Cure] = field(default_factory=list)  # of its smallest case
    experiments: list[Classified] = field(default_factory=list)  # around that case
    cases: list[Seen] = field(default_factory=list)  # the generated cases that are put down to it
