"""Runs one model on a backend and gives it a verdict, with the causes of a failure."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase

from backends.oracle.core.evaluation import Evaluation
from backends.process import Outcome
from backends.specs import BackendSpec
from conformance.causes import STALE, UNDIAGNOSED, UNSTABLE, WRONG_DTYPE, Cause, unexplained
from conformance.comparison import BEYOND, identical
from conformance.diagnosis import diagnose
from conformance.readings import Attempt, Readings
from conformance.rules import rule_of
from conformance.trial import Runner, Trial
from generators.case import Case
from generators.dtypes import Array, DType, from_adapter, is_float


@dataclass(frozen=True, eq=False)
class Judgement:
    verdict: str
    model: bytes
    cases: Sequence[Case]  # the input sets that it takes to get this verdict; the last one decided
    specs: Sequence[Evaluation]  # of each of them, under the spec's own reading
    outcome: Outcome
    causes: list[Cause] = field(default_factory=list)
    # If the backend gave outputs:
    readings: Readings | None = None
    attempt: Attempt | None = None  # under the accepted reading that it matched, or came nearest to
    use: float | None = None
    loose: bool = False

    @property
    def case(self) -> Case:
        return self.cases[-1]

    @property
    def reading(self) -> str | None:
        return self.readings.name(self.attempt) if self.readings and self.attempt and not self.causes else None


def granted(backend: BackendSpec, op: str) -> list[str]:
    """The readings and envelopes that the user allows this backend beyond the op's rule."""
    return [name for ops, names in backend.grants.items() if fnmatchcase(op.lower(), ops.lower()) for name in names]


def accepted_readings(backend: BackendSpec, op: str) -> set[str]:
    return {*rule_of(op).accepts, *granted(backend, op)}


class Judge:
    def __init__(
        self,
        op: str,
        backend: Runner,
        suspects: Callable[[Case], Collection[str]] = lambda case: (),
        thorough: bool = False,
    ) -> None:
        """`suspects` gives the diagnoses to try first. A `thorough` judge tries every reading even after a match."""
        self._backend, self._suspects, self._thorough = backend, suspects, thorough
        self._rule = rule_of(op)
        self._accepted = accepted_readings(backend.spec, op)
        self._habits: frozenset[str] = frozenset()  # the readings and envelopes that this backend has needed

    def examine(self, cases: Sequence[Case], barred: Collection[str] = ()) -> Judgement:
        """Run and judge the input sets of one model. `barred` diagnoses are not tried."""
        return self.judge(Trial(cases, self._backend).run(), barred)

    def judge(self, trial: Trial, barred: Collection[str] = ()) -> Judgement:
        cases, outcome = trial.cases, trial.outcome

        def judge_set(number: int, run: int, history: int) -> Judgement:
            sets = [*range(history), number]
            base = Judgement("pass", trial.model, [cases[n] for n in sets], [trial.spec(n) for n in sets], outcome)
            return self._judge_outputs(base, outcome.outputs[run]) if run < len(outcome.outputs) else _stopped(base)

        passes = []
        for number in range(len(cases)):
            judgement = judge_set(number, run=number, history=number)
            if judgement.verdict == "pass":
                passes.append(judgement)
            elif number and judgement.verdict != "unsupported":
                return self._after_earlier_sets(judgement, barred)
            elif judgement.verdict == "mismatch":
                return self._explained(judgement, barred)
            else:
                return judgement
        if outcome.status != "ran" or not identical(outcome.outputs[0], outcome.outputs[-1]):
            again = judge_set(0, run=len(cases), history=len(cases))
            if again.verdict == "mismatch":
                return replace(again, causes=[Cause("diagnosis", UNSTABLE)])
            if again.verdict != "pass":
                return again
        worst = max(passes, key=lambda one: one.use or 0)
        return replace(worst, loose=True) if any(one.loose for one in passes) else worst

    def _judge_outputs(self, base: Judgement, outputs: Sequence[Array]) -> Judgement:
        spec = base.specs[-1]
        if len(outputs) > len(spec.outputs):
            cause = Cause("diagnosis", "returns more outputs than the graph has")
            return replace(base, verdict="mismatch", causes=[cause], use=BEYOND)
        got = [_decoded(output, expected.dtype, spec.asked.storage) for output, expected in zip(outputs, spec.outputs)]
        readings = Readings(base.case, got, spec, self._accepted, self._backend.spec.precision)
        attempt = self._nearest(readings)
        if attempt.use > 1:
            return replace(base, verdict="mismatch", readings=readings, attempt=attempt, use=attempt.use)
        return replace(base, readings=readings, attempt=attempt, use=attempt.use, loose=attempt.loose)

    def _nearest(self, readings: Readings) -> Attempt:
        tried = []
        for attempt in readings.tight(self._habits):
            tried.append(attempt)
            if not attempt.faults and not self._thorough:
                break
        best = min(tried, key=lambda one: (len(one.faults), max(output.use for output in one.outputs)))
        if best.faults:
            best = next((attempt for attempt in readings.wide() if not attempt.faults), best)
        if not best.faults and best is not tried[0]:
            self._habits = (self._habits - tried[0].switches) | best.switches
        return best

    def _explained(self, judgement: Judgement, barred: Collection[str]) -> Judgement:
        readings, attempt = judgement.readings, judgement.attempt
        if readings is None or attempt is None:
            return judgement
        wrong_dtypes = ", ".join(f"`{output.expected.name}`" for output in attempt.outputs if output.wrong_dtype)
        causes = [Cause("diagnosis", f"{WRONG_DTYPE} of {wrong_dtypes}")] if wrong_dtypes else []
        if attempt.faults:
            bases = list(readings.tight(self._habits))
            suspects = self._suspects(judgement.case)
            brief = UNDIAGNOSED in suspects or (UNSTABLE in suspects and self._is_unstable(judgement, attempt))
            diagnoses, best = diagnose(readings, bases, suspects, barred, brief=brief)
            if best.faults and self._is_unstable(judgement, best):
                causes.append(Cause("diagnosis", UNSTABLE))
            else:
                causes += [Cause("diagnosis", text) for text in diagnoses] + unexplained(best.faults)
        return replace(judgement, causes=causes)

    def _is_unstable(self, judgement: Judgement, attempt: Attempt) -> bool:
        """Whether wrong elements came out otherwise when the first input set ran again."""
        outcome = judgement.outcome
        if self._rule.random or outcome.status != "ran" or len(judgement.cases) > 1:
            return False
        for output, first, again in zip(attempt.outputs, outcome.outputs[0], outcome.outputs[-1]):
            if output.fault == "wrong_values" and output.uses is not None and first.shape == again.shape:
                wrong = output.uses > 1
                if not identical(*([output.expected.fitted(run)[wrong]] for run in (first, again))):
                    return True
        return False

    def _after_earlier_sets(self, judgement: Judgement, barred: Collection[str]) -> Judgement:
        """A later input set failed. If it fails by itself too, that is the simpler account."""
        alone = self.examine([judgement.case], barred)
        if alone.causes:
            return alone
        return replace(judgement, causes=judgement.causes or [Cause("diagnosis", STALE)])


def _decoded(output: Array, expected: DType, storage: DType) -> Array:
    """A float output that wrongly has the inputs' dtype may arrive as raw bits, and its values still count."""
    output = from_adapter(output, expected)
    return from_adapter(output, storage) if is_float(expected) else output


def _stopped(base: Judgement) -> Judgement:
    outcome = base.outcome
    assert outcome.status != "ran"
    if outcome.status == "unsupported":
        return replace(base, verdict="unsupported")
    return replace(base, verdict=outcome.status, causes=[Cause(outcome.status, outcome.message, stage=outcome.stage)])
