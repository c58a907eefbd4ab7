"""Compares one backend with a model's baseline.

1. `whole_run` runs the model as the user ships it.
2. `faults` looks for wrong nodes and fusions (`differs`), or for the node at which the model stops (`fails`).
3. `accuracy` measures the error of the outputs (`imprecise`).
4. `doubts` checks that there is an answer at all (`inconclusive`).
"""

from conformance.compare.accuracy import measure
from conformance.compare.conversion.record import add_conversion
from conformance.compare.culprits import WriteUp
from conformance.compare.doubts import raise_doubts
from conformance.compare.examination import Examination
from conformance.compare.faults import find_faults, find_the_stop
from conformance.compare.whole_run import run_whole
from reports.comparisons import listed_nodes
from reports.records import MODEL_VERDICTS, ModelComparison
from reports.text import counted


def _is_the_optimisers_fault(exam: Examination) -> bool:
    """Whether the backend refuses a small model only for a node that its own optimiser has made.

    That is a fault, and no limit of the runtime.
    """
    as_a_case = exam.culprits.in_the_model_itself(exam.baseline.trials[0].right)
    return bool(as_a_case and as_a_case.node and as_a_case.node.verdict == "error")


def compared(exam: Examination, write_up: WriteUp = lambda *_: None, skips_refusals: bool = False) -> ModelComparison:
    """Takes all steps for one backend, and returns its result.

    With `skips_refusals`, a model that the backend refuses is `inconclusive`, and is not looked into.
    """
    result, conversion, exam.write_up = exam.result, exam.conversion, write_up
    exam.progress.show(f"running on {result.backend}")
    ran = run_whole(exam.baseline, exam.backend, exam.path)
    if emulation := exam.backend.spec.emulation:
        result.notes.append(f"The processor was a {emulation}.")
    if on_cpu := ran.outcome.on_cpu:
        result.notes.append(f"{counted(len(on_cpu), 'node')} ran on the CPU: {listed_nodes(on_cpu)}.")
    if ran.outcome.status == "unsupported" and skips_refusals and not _is_the_optimisers_fault(exam):
        exam.conclude("inconclusive")
    elif ran.outcome.status != "ran":
        find_the_stop(exam, ran)
    else:
        find_faults(exam, ran)
        if conversion and conversion.verdict == "differs":
            exam.conclude("differs")
        measure(exam, ran)
        raise_doubts(exam, ran)
    without_fault = [node for node in result.nodes if node.verdict in MODEL_VERDICTS]
    result.nodes = [*exam.culprits.ranked(ran.outcome.message), *without_fault]
    if conversion:
        exam.conclude(conversion.verdict)
        add_conversion(result, conversion)
    return result
