"""Makes a comparison `inconclusive` where the reference's outputs show nothing, or where a node went unjudged."""

from conformance.compare.examination import Examination
from conformance.compare.exposure import Call
from conformance.compare.sensitivity import TIMES_SENSITIVITY
from conformance.compare.stretch_judge import NOTHING
from conformance.compare.whole_run import WholeRun
from conformance.models.nodes import name_of_node
from reports.comparisons import listed_nodes
from reports.records import BlamedNode
from reports.text import counted


def _outputs_vouch(exam: Examination, call: Call) -> bool:
    """Whether the call's outputs are so near to an independent reference that no node can be wrong by much."""
    right = call.right
    is_its_own_reference = bool(right.log.unconfirmed) and exam.backend.spec.runtime == "ort"
    if is_its_own_reference or not all(right.is_known):
        return False
    zeros_would_fail = all(TIMES_SENSITIVITY * one.relative < 1 for one in right.sensitivity())
    return zeros_would_fail and right.rounding_explains(right.gaps(call.outputs), exam.precision)


def _doubt_unjudged_nodes(exam: Examination, ran: WholeRun) -> None:
    unjudged = [exam.seen.nodes[key] for key, judge in exam.seen.judges.items() if judge == NOTHING]
    if not unjudged or exam.result.verdict == "differs":
        return
    names = listed_nodes([f"{name_of_node(node)} ({node.op_type})" for node in unjudged])
    subject = f"{counted(len(unjudged), 'node')} could not be judged alone: {names}."
    runs = [ran, exam.conversion.yardstick.applied_to(ran)] if exam.conversion else [ran]
    if any(all(_outputs_vouch(exam, call) for call in one.calls if not call.step) for one in runs):
        exam.result.notes.append(
            f"{subject} The outputs are so near to the reference that this part cannot be far off."
        )
    else:
        why = f", since {reason}" if (reason := ran.calls[0].right.why_unknown()) else ""
        exam.conclude("inconclusive", f"{subject} The outputs do not show whether this part is right{why}.")


def _partly_open(ran: WholeRun) -> str:
    rights = [call.right for call in ran.calls if call.right.log.has_choices]
    names = (
        name
        for right in rights
        for n, name in enumerate(right.names)
        if right.open[n] is not None or not right.is_known[n]
    )
    return listed_nodes([f"`{name}`" for name in dict.fromkeys(names)])


def raise_doubts(exam: Examination, ran: WholeRun) -> None:
    for call in ran.calls:
        if breakdown := call.right.breakdown():
            output, (node, words, _) = breakdown
            exam.conclude("inconclusive", f"On {call.name}, even the reference's `{output}` has a NaN or an infinity.")
            cause = f"the NaN or infinity begins here: {words}"
            exam.result.nodes.append(BlamedNode(name_of_node(node), node.op_type, cause, verdict="inconclusive"))
            return
    if all(getattr(value, "size", 1) == 0 for call in ran.calls for value in call.right.values):
        exam.conclude("inconclusive", "The reference's outputs are empty, so they show nothing. Give other --inputs.")
    _doubt_unjudged_nodes(exam, ran)
    if not exam.baseline.draws and (names := _partly_open(ran)):
        exam.result.notes.append(
            f"The spec leaves elements of {names} open, as at padding, so the error leaves them out."
        )
