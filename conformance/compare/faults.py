"""Looks for nodes and fusions that are wrong, given what the backend says that it trades for speed.

The model `fails` if it stops, and `differs` if one of these steps finds a fault:

1. The model runs again with every inner value as a further output. Each node is judged on the backend's own operands,
   so the rounding of earlier nodes can neither hide a fault nor cause an alarm.
2. Asking for every value undoes fusions. If that has changed the outputs, the model runs once more with far fewer
   further outputs, and each subgraph between them is judged as a graph.
3. A small model is also judged as one case.
4. If the user's run differs from those runs by more than rounding explains, subgraphs are cut out and narrowed until
   the wrong one is found. Repeated runs must agree too.

A fault that disappears as soon as any inner value is asked for shows only in the outputs. Unless the model is small, it
must then move them by more than rounding explains.
"""

import math
from collections import Counter
from contextlib import closing

import numpy as np

from conformance.check.compare import BEYOND
from conformance.compare.distance import Gap, gap
from conformance.compare.effects import Errors
from conformance.compare.examination import Examination
from conformance.compare.exposure import Call
from conformance.compare.layout import Layout
from conformance.compare.pieces import Judged, blamed
from conformance.compare.stretch_judge import JUDGES
from conformance.compare.whole_run import WholeRun
from conformance.models.nodes import name_of_node
from generators.dtypes import Array, is_float
from reports.comparisons import listed_nodes, size_text
from reports.records import BlamedNode

# A random model's output may be `_TIMES_SPREAD` times as far off as other draws move it. That is checked only with at
# least `_DRAWS_THAT_AVERAGE` random numbers: with fewer, one run can be far nearer to the mean than the next.
_DRAWS_THAT_AVERAGE, _TIMES_SPREAD = 32, 20
_HIDDEN = "the model is right only if this node's result is an output too, so a fusion or a reuse of memory spoils it"


def find_the_stop(exam: Examination, ran: WholeRun) -> None:
    """Concludes that the model `fails`, and looks for the nodes at which the backend refuses it or stops."""
    trials, outcome, culprits = exam.baseline.trials, ran.outcome, exam.culprits
    is_a_repeat = len(ran.calls) == len(trials)
    trial = trials[0 if is_a_repeat else len(ran.calls)]
    where = ""
    if outcome.stage == "run":
        exam.result.worst_input = f"{trial.name}, when it is run again" if is_a_repeat else trial.name
        where = f" on {exam.result.worst_input}"
    exam.conclude("fails", f"{outcome.status} at {outcome.stage}{where}: {outcome.message}")
    right = trial.right
    for judged in culprits.in_pieces(
        Layout(exam.baseline.model.proto.graph, right.inputs), right.inputs, right, outcome
    ):
        if judged.node:
            culprits.add(judged, right)
    if all(node.verdict == "mismatch" for node in culprits.nodes):
        as_it_is = culprits.in_the_model_itself(right)
        if as_it_is and as_it_is.node and as_it_is.node.verdict != "mismatch":
            culprits.add(as_it_is, right)
    for node in right.log.unknown:  # these cannot be cut out, since the reference has no outputs for them
        if node.op_type in outcome.message:
            cause = f"it is refused: {outcome.message}"
            culprits.nodes.append(BlamedNode(name_of_node(node), node.op_type, cause, verdict="unsupported"))


def _calls_to_inspect(exam: Examination, ran: WholeRun) -> list[Call]:
    inspected = ran.most_telling(exam.baseline.elements)
    exam.result.notes += ran.notes_on_the_rest(inspected)
    return inspected


def _hold_against_the_exposed_run(exam: Examination, call: Call) -> None:
    """Checks the user's run against the run with inner values as outputs, and searches for a fault if they differ.

    Asking for inner values can undo a fusion or change the memory plan, and so hide a fault.
    """
    right, exposed = call.right, None if exam.culprits.exposure_is_spoilt else exam.seen.outputs.get(call)
    known_to_be_right = right.gaps(exposed or right.values)

    def is_right(outputs: list[Array]) -> bool:
        return right.rounding_explains(right.gaps(outputs, exposed), exam.precision, known_to_be_right)

    if is_right(call.outputs):
        return
    with closing(Errors(right)) as rounding:
        exam.search(call, rounding)
        known_to_be_right = list(map(Gap.joined, known_to_be_right, rounding.effect()))
    if exam.culprits.nodes or is_right(call.outputs):
        return
    apart = size_text(max(one.relative for one in right.gaps(call.outputs, exposed)))
    exam.conclude("differs", f"On {call.name}, the outputs are off by more than rounding explains ({apart}).")
    if stretch := exposed and next(exam.inspections([call])).node_that_hides_a_fault(is_right):
        exam.culprits.add(Judged(stretch, {}, {}, blamed(stretch, _HIDDEN)), right)
    else:
        exam.result.notes.append("No subgraph shows that difference by itself, so no node can be named.")


def _hold_repeats_against_the_first(exam: Examination, ran: WholeRun) -> None:
    first, exposed = ran.calls[0], exam.seen.outputs.get(ran.calls[0])
    known_to_be_right = first.right.gaps(exposed) if exposed and not exam.culprits.nodes else ()
    for again in ran.repeats:
        gaps = first.right.gaps(again.outputs, first.outputs)
        if not first.right.rounding_explains(gaps, exam.precision, known_to_be_right):
            apart = size_text(max(one.relative for one in gaps))
            exam.conclude("differs", f"Two runs on the same inputs differ by more than rounding explains ({apart}).")
            return


def _check_random_outputs(exam: Examination, ran: WholeRun) -> None:
    """Checks the outputs of a random model as the user ships it, whose draws are other ones in each run.

    Other draws give no other type or rank and no NaN, and move an output only so far.
    """
    for call in (*ran.calls, *ran.repeats):
        types = (call.right.log.types.get(name) for name in exam.baseline.draws)
        has_many_draws = all(known and math.prod(known[1]) >= _DRAWS_THAT_AVERAGE for known in types)
        exposed = exam.seen.outputs.get(call)
        for n, (name, right, got) in enumerate(zip(call.right.names, call.right.values, call.outputs)):
            if not isinstance(right, np.ndarray):
                continue
            breaks_down = is_float(got.dtype) and not np.isfinite(got).all() and np.isfinite(right).all()
            if (right.dtype, right.ndim) != (got.dtype, got.ndim) or breaks_down:
                exam.conclude("differs", f"On {call.name}, `{name}` has a NaN, an infinity, or another type or rank.")
                return
            if has_many_draws and exposed and is_float(right.dtype) and right.size >= _DRAWS_THAT_AVERAGE:
                spread = max(call.right.spread[n], gap(right, exposed[n]).relative)
                if call.right.spread[n] and _TIMES_SPREAD * spread < gap(right, got).relative < BEYOND:
                    exam.conclude("differs", f"On {call.name}, `{name}` is further off than its random draws explain.")
                    return


def find_faults(exam: Examination, ran: WholeRun) -> None:
    result, seen, inspected = exam.result, exam.seen, _calls_to_inspect(exam, ran)
    for inspection in exam.inspections(inspected):
        inspection.each_node()
        inspection.fusions()
    if exam.baseline.is_small:
        for inspection in exam.inspections([*ran.calls, *ran.repeats]):
            inspection.as_one_case()
    for call in inspected:
        if result.verdict == "agrees" and call not in ran.repeats:
            _hold_against_the_exposed_run(exam, call)
    _hold_repeats_against_the_first(exam, ran)
    if exam.baseline.draws:
        _check_random_outputs(exam, ran)
    if seen.problem:
        result.notes.append(f"The backend does not give the model's inner values ({seen.problem}).")
    if avoided := listed_nodes(list(dict.fromkeys(f"{one.name} ({one.op})" for one in exam.culprits.avoided))):
        result.notes.append(
            f"These nodes are wrong when checked on their own, but that does not reach the outputs: {avoided}."
        )
    counts = Counter(seen.judges.values())
    result.judged_by = {judge: counts[judge] for judge in JUDGES}
    result.readings = sorted(one.text for one in seen.readings)
