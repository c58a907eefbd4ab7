"""Two causes give two findings, one cause gives one, and the findings of a run take in all its failures."""

from types import SimpleNamespace

import numpy as np
import pytest

from conformance.known.draft import draft_known
from conformance.known.load import read_known
from conformance.run.cell import CellJudge, judge_cell
from conformance.triage import group, variants
from conformance.triage.group import _share_out
from conformance.triage.witnesses import Witnesses
from generators.drawing import draw_cases
from generators.traits import matches, traits
from reports.records import BackendInfo, Run
from reports.store import write_files, write_run
from tests.planted import Planted, right, scaled

OP = "MatMulNBits"
NORM = "SkipLayerNormalization"


def faults_of(compute, op=OP, examples=100):
    judge = CellJudge(op, Planted(compute))
    judge.judge(draw_cases(op, 0, examples))
    return judge.grouper.faults()


def wrong_where(*triggers):
    def compute(case):
        outputs = right(case)
        if any(matches(trigger, traits(case)) for trigger in triggers):
            outputs[0] = (outputs[0].astype(np.float64) * 1.5 + 1).astype(outputs[0].dtype)
        return outputs

    return compute


def as_sets(triggers):
    return {frozenset(trigger.items()) for trigger in triggers}


def test_one_diagnosis_with_two_causes_gives_two_findings():
    """ONNX Runtime drops packed zero points with `g_idx`, and for another reason when the scales are fed."""
    with_g_idx = {"g_idx": "present", "zero_points.dtype": "uint8"}
    with_fed_scales = {"scales.source": "fed", "zero_points.dtype": "uint8"}

    def compute(case):
        is_dropped = matches(with_g_idx, traits(case)) or matches(with_fed_scales, traits(case))
        return right(case, "`zero_points` is ignored") if is_dropped else right(case)

    faults = faults_of(compute, examples=200)
    assert [str(fault.cause) for fault in faults] == ["`zero_points` is ignored"] * 2
    assert as_sets(trigger for fault in faults for trigger in fault.triggers) == as_sets([with_g_idx, with_fed_scales])
    for fault in faults:
        assert fault.cases
        assert all(matches(fault.trigger, seen.traits) for seen in fault.cases)


def test_a_fault_of_the_simplest_case_hides_no_other():
    triggers = [{"beta": "absent"}, {"bias": "present"}]
    assert as_sets(fault.trigger for fault in faults_of(wrong_where(*triggers), NORM)) == as_sets(triggers)


def test_two_faults_of_the_simplest_case_are_told_apart():
    triggers = [{"beta": "absent"}, {"bias": "absent"}]
    assert as_sets(fault.trigger for fault in faults_of(wrong_where(*triggers), NORM)) == as_sets(triggers)


def test_a_failure_that_outlives_the_cure_leads_to_a_second_fault():
    common, rare = {"bias": "present"}, {"beta": "present", "output mean": "present"}
    drawn = [
        one for one in draw_cases(NORM, 0, 150) if matches(common, traits(one[1])) or not matches(rare, traits(one[1]))
    ]
    judge = CellJudge(NORM, Planted(wrong_where(common, rare)))
    judge.judge(drawn)
    assert as_sets(fault.trigger for fault in judge.grouper.faults()) == as_sets([common, rare])


def test_an_error_that_needs_more_than_a_wrong_result_does_is_its_own_finding():
    def compute(case):
        if case.value("bias") is not None and case.value("beta") is not None:
            raise RuntimeError("the shapes do not fit")
        return wrong_where({"bias": "present"})(case)

    found = {fault.cause.kind: fault.trigger for fault in faults_of(compute, NORM)}
    assert found == {"wrong_values": {"bias": "present"}, "error": {"bias": "present", "beta": "present"}}


@pytest.mark.parametrize(("message", "findings"), [("only plain nodes are compiled", 1), ("the shapes do not fit", 2)])
def test_only_a_message_that_says_little_is_split(message, findings):
    def compute(case):
        if case.attributes.get("bits") == 2 or case.value("g_idx") is not None:
            raise RuntimeError(message)
        return right(case)

    faults = faults_of(compute)
    assert len(faults) == findings
    triggers = (trigger for fault in faults for trigger in fault.triggers)
    assert as_sets(triggers) == as_sets([{"bits": "2"}, {"g_idx": "present"}])


def immature(case):
    """Most cases fail, the faults overlap, and which outputs are wrong hangs on the sizes of each input set."""
    found, size = traits(case), case["input"].size
    if found["epsilon"] == "absent" and found["beta"] == "present":
        raise RuntimeError(f"cannot broadcast {size} elements")
    if found["dtype"] == "float16" and size % 2:
        raise RuntimeError("no kernel for half")
    outputs = right(case, "`bias` is ignored")
    if size % 3 == 0 or found["output mean"] == "present":
        outputs = scaled(outputs, 1.4)
    if size % 4 == 0:
        outputs[-1] = outputs[-1][..., None]
    if size % 5 == 0:
        outputs = [output + output.dtype.type(1) for output in outputs]
    return outputs


@pytest.mark.parametrize("limit", ["none", "kept cases", "shrinkings", "no shrinking"])
def test_the_drafts_of_a_run_excuse_all_its_failures(limit, tmp_path, monkeypatch):
    def judge(known=()):
        backend = Planted(immature)
        witnesses = Witnesses(backend, known)
        return judge_cell(NORM, backend, seed=0, examples=80, witnesses=witnesses, shrink=limit != "no shrinking")

    if limit == "kept cases":
        monkeypatch.setattr(group, "_MOST_KEPT", 5)
    if limit == "shrinkings":
        monkeypatch.setattr(variants, "_MOST_FRUITLESS", 1)
    first = judge()
    assert first.cell.new > 40
    write_files(tmp_path, first.files)
    write_run(tmp_path, Run(backends={"planted": BackendInfo("planted", "1.0")}, findings=first.findings))
    draft_known(tmp_path, tmp_path / "known.toml")
    second = judge(read_known(tmp_path / "known.toml"))
    assert [finding.cause for finding in second.findings if not finding.known] == []
    assert (second.cell.new, second.cell.known) == (0, first.cell.new)


def test_faults_whose_smallest_cases_lack_the_same_input_stay_apart():
    triggers = [{"beta": "absent", "bias": "absent"}, {"output mean": "present"}, {"epsilon": "default"}]
    faults = faults_of(wrong_where(*triggers), NORM, examples=150)
    assert len(faults) == len(triggers)
    for trigger in triggers:
        assert any(trigger.items() <= fault.trigger.items() for fault in faults)


def test_a_smallest_case_is_kept_even_if_its_trigger_takes_in_none_of_the_failures():
    symptom = SimpleNamespace(failures=[SimpleNamespace(traits={"bits": "4"})])
    variant = SimpleNamespace(symptom=symptom, exact=False, trigger={"bits": "8"}, takes=lambda _: False, cases=[])
    assert (_share_out(symptom, [variant]), variant.cases) == ([], symptom.failures)
