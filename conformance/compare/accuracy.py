"""Measures how far a backend's outputs are from the reference. Too far, with no node at fault, is `imprecise`.

The limit on an output's error is the user's --max-error. Without that it is `LIMIT`, or `TIMES_SENSITIVITY` times the
output's sensitivity to rounding if that is more.
"""

from contextlib import closing
from pathlib import Path

from backends.oracle.core.context import Envelope
from backends.process import Backend
from conformance.compare.conversion.record import record_losses
from conformance.compare.distance import gap
from conformance.compare.effects import Errors
from conformance.compare.examination import Examination
from conformance.compare.layout import key_of
from conformance.compare.pieces import blamed
from conformance.compare.remedies import remedies
from conformance.compare.sensitivity import TIMES_SENSITIVITY
from conformance.compare.whole_run import Offset, WholeRun, run_whole
from reports.comparisons import LIMIT, size_text
from reports.records import Depth, OutputError


def _with_its_conventions(exam: Examination, ran: WholeRun) -> WholeRun:
    """The run against a reference that follows the backend wherever the spec can be read in several ways.

    Readings that trade accuracy are not followed, so their cost counts as the backend's error.
    """
    return ran.choosing([one for one in exam.seen.readings if not (one.of_activations or isinstance(one, Envelope))])


def _as_measured(exam: Examination, ran: WholeRun) -> WholeRun:
    """The run against the original's outputs if the model is a conversion, and otherwise unchanged."""
    return exam.conversion.yardstick.applied_to(ran) if exam.conversion else ran


def _record(exam: Examination, ran: WholeRun, worst: Offset) -> None:
    result, right = exam.result, worst.call.right
    exam.progress.show("measuring the model's sensitivity to rounding")
    result.error, result.worst_input = worst.error, worst.place()
    result.noise = right.sensitivity()[worst.output].relative
    for own in {one.output: one for one in reversed(ran.offsets)}.values():
        measured = own.call.right if own.call.right.is_sensitivity_measured else right
        sensitivity = measured.sensitivity()[own.output].relative
        result.outputs[own.output] = OutputError(right.names[own.output], own.error, sensitivity)
    result.steps = [step for call, step in ran.steps(exam.decoder).items() if call is ran.calls[0] or call.step]


def _record_depths(exam: Examination, worst: Offset) -> None:
    result, right = exam.result, worst.call.right
    right.sensitivity()  # this also fills `sensitivity_of_samples`
    # A random model's samples come from a run with other draws than the reference's, so they cannot be compared.
    samples = {} if exam.baseline.draws else exam.seen.samples.get(worst.call.name, {})
    result.depths = [
        Depth(*place, gap(right.samples[name], samples[name]).relative, right.sensitivity_of_samples[name])
        for name, place in exam.baseline.depths.items()
        if name in samples and name in right.samples
    ]


def _name_the_costliest(exam: Examination, past: Offset) -> None:
    exam.progress.show("finding the node whose rounding costs most")
    with closing(Errors(past.call.right)) as errors:

        def explain_it() -> bool:
            return errors.effect()[past.output].relative >= past.error / TIMES_SENSITIVITY

        next(exam.inspections([past.call])).errors_of_nodes(errors)
        if not explain_it():  # the errors of single nodes are too small, so the error must come from a fusion
            errors.clear()
            exam.search(past.call, errors)
            if exam.culprits.nodes or not explain_it():
                return
        stretch, effect = errors.costliest(past.output)
    traded = sorted({one.text for node in stretch.nodes for one in exam.seen.needs.get(key_of(node), ())})
    how = f"it is right for a runtime that uses {' and '.join(traded)}" if traded else "it is within its tolerance"
    node = blamed(stretch, f"{how}, but its error moves the outputs most", "imprecise")
    node.effect = effect
    exam.result.nodes.append(node)


def _backend_loses_most(exam: Examination) -> bool:
    """Whether the backend's own error on a converted model is larger than the error of the conversion."""
    result = exam.result
    return (result.backend_error or 0) > (result.conversion_error or 0)


def measure(exam: Examination, ran: WholeRun) -> None:
    result, baseline = exam.result, exam.baseline
    if baseline.draws:
        with_draws = run_whole(baseline, exam.backend, baseline.with_draws.path, baseline.draws)
        if with_draws.outcome.status == "ran":
            ran = with_draws
            result.notes.append(
                "The model draws random numbers. To measure its error, the reference was given the backend's draws."
            )
    own = _with_its_conventions(exam, ran)
    ran = _as_measured(exam, own)
    result.outputs = [OutputError(name, None, None) for name in ran.calls[0].right.names]
    if not ran.offsets:
        return
    past = ran.past_the_limit(exam.decoder, exam.max_error)
    _record(exam, ran, worst := past or ran.offsets[0])
    if exam.conversion:
        record_losses(result, exam.conversion, own, ran, worst, exam.decoder)
    else:
        _record_depths(exam, worst)
    if past and exam.conversion and not exam.conversion.faults and not _backend_loses_most(exam):
        result.nodes += exam.conversion.costliest  # also beside a fault of the backend, which explains less
    elif past and result.verdict == "agrees":
        _name_the_costliest(exam, own.offsets[0] if exam.conversion else past)
    if past and result.verdict == "agrees":
        limit = size_text(exam.max_error or max(LIMIT, TIMES_SENSITIVITY * (result.noise or 0)))
        name = past.call.right.names[past.output]
        exam.conclude("imprecise", f"No fault was found, but `{name}` is further off than the limit of {limit}.")


def try_remedies(exam: Examination) -> None:
    result, baseline, optimiser = exam.result, exam.baseline, exam.backend.optimiser
    before = max([result.error or 0, *(node.effect or 0 for node in result.nodes)])
    is_refused = bool(result.nodes) and result.nodes[0].verdict == "unsupported"
    has_no_error_to_lower = result.verdict == "differs" and not before
    if result.verdict in ("agrees", "inconclusive") or is_refused or has_no_error_to_lower:
        return
    if exam.conversion and (exam.conversion.faults or exam.conversion.is_past_the_limit):
        return  # no setting of the backend gives back what the model has lost

    def error_on(backend: Backend, path: Path) -> float | None:
        exam.progress.show(f"trying remedies on {result.backend}")
        ran = _with_its_conventions(exam, run_whole(baseline, backend, path, baseline.draws))
        if ran.outcome.status != "ran":
            return None
        if not (ran := _as_measured(exam, ran)).offsets or ran.past_the_limit(exam.decoder, exam.max_error):
            return None
        # An output that is very sensitive to rounding stays as far off as it was, and says nothing of the remedy.
        left = next((one.error for one in ran.offsets if one.error <= LIMIT), ran.offsets[0].error)
        is_far_better = result.verdict != "differs" or left <= before / TIMES_SENSITIVITY
        return left if is_far_better else None

    blamed_passes = dict.fromkeys(node.by for node in result.nodes)
    passes = [name for name in blamed_passes if optimiser and name in optimiser.passes]
    model = baseline.with_draws if baseline.draws else baseline.model
    result.remedies = remedies(exam.backend, model.path if baseline.draws else exam.path, model, passes, error_on)
