"""Gives one model its verdict, with the causes of a failure."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from backends.claims import BROKEN_CLAIM
from backends.oracle.core.context import Diagnosis
from backends.oracle.driver.evaluation import Evaluation
from backends.process import Outcome
from conformance.check.blame import Tuned, blame
from conformance.check.causes import (
    EXTRA_OUTPUTS,
    STALE,
    UNSTABLE,
    WRONG_DTYPE,
    Cause,
    diagnosed,
    stopped_by,
    unexplained,
)
from conformance.check.chance import COMES_AND_GOES
from conformance.check.compare import BEYOND, identical
from conformance.check.diagnose import Hints, diagnose
from conformance.check.execute import Execution, Runner, accepted_readings
from conformance.check.readings import Comparison, Readings
from conformance.rules import rule_of
from generators.case import Case
from generators.dtypes import Array, DType, from_adapter, is_float, is_sub_byte, to_adapter
from generators.graphs.case import GraphCase
from generators.model import CONSUMED, consumer_alone
from reports.records import LACKS, Limit


@dataclass(frozen=True, eq=False)
class CheckResult:
    verdict: str
    execution: Execution
    cases: Sequence[Case]  # the input sets that lead to this verdict; the last one decided it
    expected: Sequence[Evaluation]  # the oracle's outputs for each input set, under the spec's own reading
    causes: list[Cause] = field(default_factory=list)
    # The next four fields are set only if the backend gave outputs.
    readings: Readings | None = None
    comparison: Comparison | None = None  # under the accepted reading that the outputs match or come nearest to
    use: float | None = None
    loose: bool = False
    symptom: str = ""  # how a flaky case failed the first time
    fusion: str = ""  # for a failing graph: what the optimiser made of it, and how to turn that off
    corrupted_by: str = ""  # the failure of an earlier model that corrupted the process, so that this case failed too
    regression: str = ""  # what the listed release does better on this case, where that makes the failure a new one
    limit: Limit | None = None  # the backend's limit that turned this failure into a refusal

    @property
    def case(self) -> Case:
        return self.cases[-1]

    @property
    def outcome(self) -> Outcome:
        return self.execution.outcome

    @property
    def reading(self) -> str | None:
        return self.readings.name(self.comparison) if self.readings and self.comparison and not self.causes else None

    @property
    def comes_and_goes(self) -> bool:
        return any(cause.diagnosis in COMES_AND_GOES for cause in self.causes)

    @property
    def why(self) -> str:
        """The causes of a failure, or the words of a refusal."""
        causes = "; ".join(map(str, self.causes))
        return f"{causes} ({self.symptom})" if self.symptom else causes or self._refusal

    @property
    def _refusal(self) -> str:
        return LACKS + self.limit.lack if self.limit and self.limit.lack else self.outcome.message


@dataclass(frozen=True)
class Checker:
    backend: Runner
    hints: Callable[[Case], Hints] = lambda case: Hints()
    excuse: Callable[[CheckResult, CheckResult], str] = lambda result, first: ""  # the known finding of a failed run
    thorough: bool = False  # tries every reading, even after a match
    timeout: float = math.inf  # in seconds, if shorter than the backend's own time limit
    # Turns a failure that only shows a limit into a refusal.
    limited: Callable[[CheckResult], CheckResult] = lambda result: result

    def check(self, cases: Sequence[Case]) -> CheckResult:
        """Run and judge the input sets of one model."""
        return self.result_of(Execution(cases, self.backend).run(self.timeout))

    def result_of(self, execution: Execution) -> CheckResult:
        """Judges a model that has run.

        The consumer is the `Reshape(y, Shape(y))` that some cases put after their output. A backend that does not
        support it is judged on the case without it.
        """
        result = self._decided(execution)
        case = execution.cases[0]
        if not case.consumer or result.reading:
            return result
        without_consumer = [replace(one, consumer=False, model=None) for one in execution.cases]
        if result.verdict == "error" and result.outcome.stage == "load":
            # A provider may take only the consumer, and fail on it. That says nothing about an op that it refuses.
            alone = Execution(without_consumer, self.backend).run(self.timeout)
            if alone.outcome.status == "unsupported":
                return self.result_of(alone)
        if result.causes:
            is_accounted_for = result.regression or self.excuse(result, result)
            if is_accounted_for or self._has_consumer(execution):
                return result
            self.backend.restart()
        return self.check(without_consumer)

    def _has_consumer(self, execution: Execution) -> bool:
        """Whether the backend supports the consumer: run alone, it must hand the right output on unchanged."""
        output = execution.expected(0).outputs[0].rounded()
        if is_sub_byte(output.dtype):  # such a tensor cannot be fed to an adapter
            return False
        outcome = self.backend.run(consumer_alone(output), [{CONSUMED: to_adapter(output)}])
        return outcome.status == "ran" and identical(outcome.outputs[0], [to_adapter(output)])

    def _decided(self, execution: Execution) -> CheckResult:
        """The result of a model's runs.

        The first that does not pass decides, unless it is excused and a later one is not.
        """
        passes, runs = [], self._runs(execution)
        for result in runs:
            if result.verdict == "pass":
                passes.append(result)
                continue
            first = self.limited(self._blamed(self._after_passes(result) if passes else self._explained(result)))
            first = self._claimed(first) if first.verdict == "unsupported" else first
            if first.verdict == "unsupported":
                return first
            excuse = self.excuse(first, first)
            if execution.request:
                execution.request.failure = excuse or f"{first.case.op}: {first.why}"
                execution.request.is_known = bool(excuse)
            in_doubt = (one for one in (runs if excuse else ()) if not self._is_more_garbage(one, first, excuse))
            later = (self.limited(self._blamed(self._explained(one))) for one in in_doubt)
            return next((one for one in later if one.causes and not self.excuse(one, first)), first)
        worst = max(passes[: len(execution.cases)], key=lambda one: one.use or 0)
        shows_nothing = any(one.comparison and one.comparison.inconclusive for one in passes)
        if shows_nothing or execution.outcome.unvouched:
            return replace(worst, verdict="inconclusive", loose=False)
        return replace(worst, loose=True) if any(one.loose for one in passes) else worst

    def _is_more_garbage(self, result: CheckResult, first: CheckResult, excuse: str) -> bool:
        """Whether the known finding that excused garbage in the `first` run covers this mismatch too."""
        if result.verdict != "mismatch" or diagnosed(UNSTABLE) not in first.causes:
            return False
        return self.excuse(replace(result, causes=[diagnosed(UNSTABLE)]), first) == excuse

    def _claimed(self, refused: CheckResult) -> CheckResult:
        """Turns a refusal into an error if the listed release passes the case.

        A later release or a user's own build claims all that the listed release computes, but for its stated refusals.
        """
        execution, outcome = refused.execution, refused.outcome
        claims = getattr(self.backend, "claims_listed", False) and not outcome.stated_refusal
        if not (listed := claims and getattr(self.backend, "listed", None)):
            return refused
        theirs = execution.on(listed)
        # If the listed release has the op, later cases may be claimed, so they must still be tried.
        execution.outcome = replace(outcome, lacks_op=outcome.lacks_op and theirs.outcome.lacks_op)
        if theirs.outcome.status != "ran" or any(run.verdict != "pass" for run in runs_on(listed, theirs)):
            return refused
        cause = stopped_by("error", f"{BROKEN_CLAIM}: {refused.why}", outcome.stage, refused.case)
        regression = f"{listed.spec.name} passes this case"
        return replace(refused, verdict="error", causes=[cause], regression=regression, limit=None)

    def _blamed(self, result: CheckResult) -> CheckResult:
        """The result of a graph, with the optimiser's pass that is to blame added to its causes.

        A graph that runs with the optimiser off and is refused with it on is an error, whatever the message.
        """
        optimiser = getattr(self.backend, "optimiser", None)
        if not optimiser or not isinstance(result.case, GraphCase):
            return result
        if optimiser.is_offline and result.verdict == "unsupported":  # a tool may write ops that only a GPU has
            return result

        def rerun(**how: Any) -> tuple[str, Outcome]:
            checker = Checker(Tuned(self.backend, how), lambda _: Hints(evaluations=0), timeout=self.timeout)
            again = checker.check(result.cases)
            return again.verdict, again.outcome

        found, outcome = blame(optimiser, result.outcome, result.verdict, rerun, result.comes_and_goes), result.outcome
        if result.verdict == "unsupported" and found.by:
            cause = stopped_by("error", outcome.message, outcome.stage, result.case)
            result = replace(result, verdict="error", causes=[cause])
        causes = [replace(cause, by=found.by) for cause in result.causes]
        return replace(result, causes=causes, fusion=found.words if causes else "")

    def _runs(self, execution: Execution) -> Iterator[CheckResult]:
        """The result of each run, without a diagnosis. The last is left out if it only repeats the first."""
        cases, outputs = execution.cases, execution.outcome.outputs
        for run in range(min(len(cases), len(outputs)) + 1):
            sets = [number % len(cases) for number in range(run + 1)]
            if run == len(cases) < len(outputs) and identical(outputs[0], outputs[-1]):
                return
            base = CheckResult("pass", execution, [cases[n] for n in sets], [execution.expected(n) for n in sets])
            yield self._compared(base, outputs[run]) if run < len(outputs) else _stopped(base)

    def _after_passes(self, result: CheckResult) -> CheckResult:
        """Explains a failure that follows passes of the same model: it is unstable, stale, or fails by itself too."""
        if result.verdict == "unsupported":
            return result
        if len(result.cases) > len(result.execution.cases):
            return self._by_a_likely_defect(result, UNSTABLE) if result.verdict == "mismatch" else result
        alone = self.check([result.case])  # if it fails by itself too, that is the simpler account
        if alone.causes:
            return alone
        return result if result.causes else self._by_a_likely_defect(result, STALE)

    def _by_a_likely_defect(self, result: CheckResult, otherwise: Diagnosis) -> CheckResult:
        """Diagnoses a mismatch by the likely defects if one leaves an output unwritten, and else as `otherwise`.

        Without glibc, fresh memory holds zeros, so an output that a known fault leaves unwritten can pass at first.
        """
        hints = self.hints(result.case)
        if result.readings and any(one.leaves_unwritten for one in hints.likely):
            diagnoses, best = diagnose(result.readings, replace(hints, only_likely=True))
            if diagnoses and not best.mismatches:
                return replace(result, causes=[*map(diagnosed, diagnoses)])
        return replace(result, causes=[diagnosed(otherwise)])

    def _compared(self, base: CheckResult, outputs: Sequence[Array]) -> CheckResult:
        expected, spec = base.expected[-1], self.backend.spec
        if len(outputs) > len(expected.outputs):
            return replace(base, verdict="mismatch", causes=[diagnosed(EXTRA_OUTPUTS)], use=BEYOND)
        got = [
            _decoded(output, right.dtype, expected.asked.storage) for output, right in zip(outputs, expected.outputs)
        ]
        readings = Readings(base.case, got, expected, accepted_readings(self.backend, base.case), spec.precision)
        best = self._nearest(readings)
        verdict, loose = ("mismatch", False) if best.use > 1 else ("pass", best.loose)
        return replace(base, verdict=verdict, readings=readings, comparison=best, use=best.use, loose=loose)

    def _nearest(self, readings: Readings) -> Comparison:
        """The comparison under the reading that fits best.

        Relaxed tolerances are tried only if no other reading fits.
        """
        tried = []
        for comparison in readings.tight():
            tried.append(comparison)
            if not comparison.mismatches and not self.thorough:
                break
        for comparison in readings.wide() if all(one.mismatches for one in tried) else ():
            tried.append(comparison)
            if not comparison.mismatches:
                break
        return min(tried, key=lambda one: (len(one.mismatches), max(output.use for output in one.outputs)))

    def _explained(self, result: CheckResult) -> CheckResult:
        """The result with the causes of its mismatch: diagnoses where some fit, and symptoms for the other outputs."""
        readings, comparison = result.readings, result.comparison
        if readings is None or comparison is None or result.verdict == "pass":
            return result
        wrong_dtypes = ", ".join(f"`{output.expected.name}`" for output in comparison.outputs if output.wrong_dtype)
        causes = [diagnosed(WRONG_DTYPE, f" of {wrong_dtypes}")] if wrong_dtypes else []
        if comparison.mismatches:
            hints = self.hints(result.case)
            # Where garbage is known to come, a diagnosis that fits all of it does so by chance.
            is_garbage = UNSTABLE in hints.likely and _is_unstable(result, comparison)
            diagnoses, best = diagnose(readings, replace(hints, only_likely=True) if is_garbage else hints)
            # Only now can the unlikely defects matter.
            if is_garbage and best.mismatches and not _is_unstable(result, best):
                diagnoses, best = diagnose(readings, replace(hints, brief=True))
            differs_between_runs = _is_unstable(result, best) if best.mismatches else is_garbage
            if differs_between_runs:
                causes.append(diagnosed(UNSTABLE))
            else:
                causes += [*map(diagnosed, diagnoses), *unexplained(best.mismatches)]
        return replace(result, causes=causes)


def runs_on(backend: Runner, execution: Execution) -> list[CheckResult]:
    """The verdict on each run of a model that has run on this backend, without a diagnosis."""
    return list(Checker(backend)._runs(execution))


def _is_unstable(result: CheckResult, comparison: Comparison) -> bool:
    """Whether wrong elements came out otherwise when the first input set ran again."""
    outcome = result.outcome
    if rule_of(result.case.op).random or outcome.status != "ran" or len(result.cases) > 1:
        return False
    for output, first, again in zip(comparison.outputs, outcome.outputs[0], outcome.outputs[-1]):
        if output.mismatch == "wrong_values" and output.uses is not None and first.shape == again.shape:
            wrong = output.uses > 1
            if not identical(*([output.expected.fitted(run)[wrong]] for run in (first, again))):
                return True
    return False


def _decoded(output: Array, expected: DType, storage: DType) -> Array:
    """An adapter's output as an array of the expected dtype, where it came as raw bits.

    A float output that wrongly has the inputs' dtype may arrive as raw bits too, and its values still count.
    """
    output = from_adapter(output, expected)
    return from_adapter(output, storage) if is_float(expected) else output


def _stopped(base: CheckResult) -> CheckResult:
    outcome = base.outcome
    assert outcome.status != "ran"
    if outcome.status == "unsupported":
        return replace(base, verdict="unsupported")
    cause = stopped_by(outcome.status, outcome.message, outcome.stage, base.case)
    return replace(base, verdict=outcome.status, causes=[cause])
