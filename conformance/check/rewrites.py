"""Keeps the faults of an offline optimiser apart from those of the kernels that run its model afterwards.

Outputs that are right for the original need nothing more. Otherwise the oracle evaluates the rewritten model. If the
kernels computed that model correctly, their outputs stand, and the tool is at fault. If they did not, or do not exist,
the oracle's values take their place, and are judged against the original like any backend's.

- The rewritten model computes something else: a mismatch, whether or not a kernel exists.
- The oracle finds it right, but a kernel is wrong, fails or is missing: a pass "by the oracle alone".
- It does not run correctly, and has values that the oracle leaves open or cannot bound: inconclusive.
- It breaks a rule of an op or of ONNX: an error, or a mismatch if a kernel computes it all the same.
- It has an op with neither a kernel nor a formula: unsupported.
- It fails, and has an op without a formula: the failure stands, with a note that a kernel may be at fault.
"""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np

from backends.adapters._interface import INVALID, BrokenInterface, Interface
from backends.oracle.core.context import Switch
from backends.oracle.core.expected import Expected, OracleError
from backends.oracle.driver.evaluation import Evaluation
from backends.process import Outcome
from conformance.check.compare import compare_output
from conformance.check.readings import Readings
from conformance.check.rewritten_model import checked_meaning, rewritten_case
from generators.case import Case
from generators.dtypes import Array, from_adapter, to_adapter
from generators.errors import InputError, Invalid

_NO_FORMULA = "the oracle has no formula for"  # begins each of the oracle's refusals of an op or a form


def _is_loose(output: Expected) -> bool:
    return compare_output(output, None).loose


class RewriteJudge:
    """Judges what an offline optimiser made of one original model."""

    def __init__(
        self, original: bytes, accepted_for: Callable[[Case], Collection[Switch]], precision: str | None
    ) -> None:
        self._original, self._accepted_for, self._precision = original, accepted_for, precision

    def judged(self, outcome: Outcome, cases: Sequence[Case], expected_of: Callable[[int], Evaluation]) -> Outcome:
        """The outcome with the kernels' faults taken out, so that what is wrong in it is the optimiser's fault.

        The backend ran each of the `cases`, and then the first again.
        """
        if outcome.rewritten is None or outcome.message.startswith(INVALID):
            return outcome
        judged = replace(outcome, outputs=[])
        try:
            interface = Interface(self._original, outcome.rewritten)
            if interface.dropped_inputs:
                judged = replace(judged, remark=f"it has lost the input `{interface.dropped_inputs[0]}`")
            for run in range(len(cases) + 1):
                case, expected = cases[run % len(cases)], expected_of(run % len(cases))
                given = outcome.outputs[run] if run < len(outcome.outputs) else None
                if given is not None and self._is_right(given, case, expected):
                    judged = replace(judged, outputs=[*judged.outputs, given])
                    continue
                try:
                    judged = self._with_run(judged, outcome, given, interface, case, expected)
                except (InputError, OracleError) as error:
                    judged = _without_the_oracle(judged, error)
                    if given is not None:
                        judged = replace(judged, outputs=[*judged.outputs, given])
                    elif isinstance(error, Invalid) or str(error).startswith(_NO_FORMULA):
                        return _stopped(judged, error)
                    else:
                        # The rewritten model is valid but has open values, so nothing tells whose fault the failure is.
                        outputs = [to_adapter(output.rounded()) for output in expected.outputs]
                        judged = _with_stand_in(judged, outputs, _why_stopped(outcome), is_whole=False)
        except (BrokenInterface, NotImplementedError):  # the worker has reported the same problem already
            return outcome
        return replace(judged, status="ran", stage="run", message="", lacks_op=False, over_limit=False)

    def _readings(self, outputs: Sequence[Array], case: Case, expected: Evaluation) -> Readings:
        got = [from_adapter(output, right.dtype) for output, right in zip(outputs, expected.outputs)]
        return Readings(case, got, expected, self._accepted_for(case), self._precision)

    def _is_right(self, outputs: Sequence[Array], case: Case, expected: Evaluation) -> bool:
        readings = self._readings(outputs, case, expected)
        return any(one.use <= 1 for one in readings.tight()) or any(one.use <= 1 for one in readings.wide())

    def _with_run(
        self,
        judged: Outcome,
        outcome: Outcome,
        given: list[Array] | None,
        interface: Interface,
        case: Case,
        expected: Evaluation,
    ) -> Outcome:
        """Adds the outputs of a run in which the kernels gave nothing, or something that is wrong for the original."""
        assert outcome.rewritten is not None
        rewritten = rewritten_case(outcome.rewritten, interface, case)
        meaning = checked_meaning(rewritten, self._precision)
        if given is not None and self._is_right(given, rewritten, meaning):
            return replace(judged, outputs=[*judged.outputs, given])
        # Where the rewritten model's ops have several readings, it is right if one of them matches the original.
        candidates = [_stand_in(one.evaluation, expected) for one in self._readings([], rewritten, meaning).tight()]
        outputs, is_whole = next((one for one in candidates if self._is_right(one[0], case, expected)), candidates[0])
        why = _why_stopped(outcome) if given is None else "its kernels compute it wrongly"
        return _with_stand_in(judged, outputs, why, is_whole)


def _why_stopped(outcome: Outcome) -> str:
    return f"{outcome.status}: {outcome.message}"


def _with_stand_in(judged: Outcome, outputs: list[Array], why: str, is_whole: bool) -> Outcome:
    unvouched = judged.unvouched or not is_whole
    return replace(judged, outputs=[*judged.outputs, outputs], stand_in=judged.stand_in or why, unvouched=unvouched)


def _stand_in(meaning: Evaluation, expected: Evaluation) -> tuple[list[Array], bool]:
    """The rewritten model's values, and whether the oracle knows them closely wherever it knows the original's.

    An element that only the rewritten model leaves open gets the original's value, so that it raises no alarm.
    """
    outputs, is_whole = [], not meaning.asked.undefined
    for mine, right in zip(meaning.outputs, expected.outputs):
        values = right.fitted(mine.rounded())
        if mine.open is not None and values.shape == right.value.shape:
            unknown = right.fitted(mine.open)
            values = np.where(unknown, right.rounded().astype(values.dtype), values)
            if (unknown if right.open is None else unknown & ~right.open).any():
                is_whole = False
        if _is_loose(mine) and not _is_loose(right):
            is_whole = False
        outputs.append(to_adapter(values))
    return outputs, is_whole


def _without_the_oracle(judged: Outcome, error: Exception) -> Outcome:
    if isinstance(error, Invalid):
        return replace(judged, remark=f"that graph is invalid: {error}")
    return replace(
        judged, remark=f"the oracle cannot evaluate that graph, so a kernel may be at fault instead: {error}"
    )


def _stopped(judged: Outcome, error: Exception) -> Outcome:
    """The outcome of a rewritten model that did not run, and that the oracle cannot evaluate.

    A kernel is right to refuse an invalid node, so such a refusal becomes the tool's error.
    """
    if judged.status == "unsupported" and isinstance(error, Invalid):
        why, message = _why_stopped(judged), f"{INVALID}: {error}"
        return replace(judged, status="error", message=message, stand_in=why, lacks_op=False, stated_refusal=True)
    return judged
