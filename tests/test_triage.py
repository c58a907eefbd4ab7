"""Planted faults must each give one finding, with the right cause and trigger."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

from backends.oracle.block_quantized import INT8_ACTIVATIONS
from backends.oracle.core.quantization import FLOAT_ACTIVATIONS, GROUPED_ACTIVATIONS, TRUNCATES, WRAPS
from conformance.known.draft import draft_known
from conformance.known.load import read_known
from conformance.run.cell import judge_cell
from conformance.triage.classify import Classifier
from conformance.triage.witnesses import Witnesses
from generators.drawing import draw_cases
from reports.records import BackendInfo, Run
from reports.store import write_files, write_run
from tests.planted import Crash, Planted, right, scaled, with_input

OP = "MatMulNBits"


def judge(compute, op=OP, examples=60, known=(), **more):
    backend = compute if isinstance(compute, Planted) else Planted(compute)
    return judge_cell(op, backend, seed=0, examples=examples, witnesses=Witnesses(backend, known), **more)


def new_causes(result):
    return sorted(finding.cause for finding in result.findings if not finding.known)


def ignores_bias(case):
    return right(case, "`bias` is ignored")


def test_a_right_backend_passes_every_case():
    result = judge(right)
    assert result.cell.counts["pass"] == 60
    assert not result.findings


def test_five_faults_give_five_findings():
    def compute(case):
        if case.attributes.get("bits") == 2:
            raise RuntimeError(f"no buffer for {case['A'].size} elements")
        if case.attributes.get("accuracy_level") == 3:
            raise Crash
        outputs = ignores_bias(case)
        if case.attributes["block_size"] == 64:
            outputs = scaled(outputs, 1.3)
        return scaled(outputs, 0.6) if case.value("g_idx") is not None else outputs

    result = judge(compute, examples=150)
    assert sorted((finding.verdict, *finding.trigger.items()) for finding in result.findings) == [
        ("crash", ("accuracy_level", "3")),
        ("error", ("bits", "2")),
        ("mismatch", ("bias", "present")),
        ("mismatch", ("block_size", "64")),
        ("mismatch", ("g_idx", "present")),
    ]
    assert sum(result.cell.counts.values()) == 150
    for finding in result.findings:
        assert finding.nearest_pass
        assert f"{finding.case}/passing/model.onnx" in result.files
        assert "N=1," in finding.node


def test_a_fault_that_needs_two_conditions_has_both_in_its_trigger():
    def compute(case):
        both = case.value("bias") is not None and case.attributes.get("bits") == 8
        return scaled(right(case), 1.2 if both else 1)

    (finding,) = judge(compute, examples=150).findings
    assert finding.trigger == {"bits": "8", "bias": "present"}


@pytest.mark.parametrize(
    ("op", "defects"),
    [
        ("Gelu", ["uses the tanh approximation of Gelu"]),
        ("BiasGelu", ["inputs are rounded to bfloat16"]),
        (OP, ["`bias` is ignored", "`zero_points` is ignored"]),
        ("QLinearAdd", ["truncates instead of rounding", "wraps instead of saturating"]),
        ("QLinearLeakyRelu", ["computes a plain Relu"]),
        ("MatMulIntegerToFloat", ["int16 saturation"]),
    ],
)
def test_diagnoses_compose_and_make_no_third_finding(op, defects):
    assert new_causes(judge(lambda case: right(case, *defects), op, examples=100)) == defects


def test_one_complaint_about_several_values_is_one_finding():
    def compute(case):
        if (level := case.attributes.get("accuracy_level")) in (2, 3):
            raise RuntimeError(f"no kernel was compiled for the type: {'half' if level == 2 else 'brain'}")
        return right(case)

    result = judge(compute)
    assert [finding.count for finding in result.findings] == [result.cell.counts["error"]]


def test_errors_that_follow_from_an_ignored_attribute_belong_to_its_finding():
    def compute(case):
        try:
            return right(case, "`transB` is ignored")
        except ValueError:
            raise RuntimeError("the shapes do not fit") from None

    result = judge(compute, "TransposeMatMul", examples=80)
    assert new_causes(result) == ["`transB` is ignored"]
    assert result.cell.counts["error"] > 0


def test_one_wrong_dtype_in_several_optional_outputs_is_one_finding():
    def compute(case):
        return [output.astype(case["input"].dtype) for output in right(case)]

    (cause,) = new_causes(judge(compute, "SkipLayerNormalization", examples=120))
    assert cause.startswith("wrong dtype of")


def test_a_common_fault_that_no_trait_describes_hides_no_rare_one():
    def compute(case):
        if (case.attributes["K"] + case.attributes["N"]) % 3:
            return scaled(right(case), 1.3)
        return right(case, "`bias` is ignored") if case.attributes.get("bits") == 8 else right(case)

    causes = new_causes(judge(compute, examples=200))
    assert set(causes) == {"`bias` is ignored", "wrong values in `Y`"}


def test_a_wrong_tail_is_one_finding():
    def compute(case):
        (y,) = right(case)
        if y.ndim and y.shape[-1] > 8 and y.shape[-1] % 8:
            y[..., -1] = 0.5
        return [y]

    (finding,) = judge(compute, "Gelu").findings
    assert finding.trigger == {"X.last axis": "8n with a tail"}


def test_a_fault_that_hangs_on_the_values_is_one_finding():
    (finding,) = judge(
        lambda case: right(with_input(case, "X", lambda x: np.minimum(x, x.dtype.type(3)))), "Gelu"
    ).findings
    assert finding.cause == "wrong values in `Y`"


def test_outputs_that_differ_from_run_to_run():
    noise = itertools.count(1)
    result = judge(lambda case: [np.full_like(right(case)[0], next(noise) % 50)], "BiasGelu", examples=10)
    assert new_causes(result) == ["differs from run to run"]


def test_two_unstable_faults_are_two_findings():
    noise = itertools.count(1)

    def compute(case):
        unstable = case.attributes.get("bits") == 8 or case.value("g_idx") is not None
        return [np.full_like(right(case)[0], 100 + next(noise) % 50)] if unstable else right(case)

    findings = judge(compute, examples=120).findings
    assert sorted(tuple(finding.trigger.items()) for finding in findings) == [(("bits", "8"),), (("g_idx", "present"),)]


def test_one_complaint_about_any_empty_input_is_one_finding():
    def compute(case):
        if not all(given.value.size for given in case.inputs):
            raise RuntimeError("a size is zero")
        return right(case)

    result = judge(compute, "FusedMatMul", examples=200)
    assert [(one.count, one.trigger) for one in result.findings] == [(result.cell.counts["error"], {"empty": "yes"})]


def test_state_left_over_from_an_earlier_input_set():
    cache = {}

    def compute(case):
        return cache.setdefault(backend.runs, right(case))

    backend = Planted(compute)
    assert new_causes(judge(backend, "BiasGelu", examples=10)) == ["depends on an earlier run's inputs"]


def test_a_backend_that_lacks_the_op_is_asked_once():
    class Lacks(NotImplementedError):
        lacks_op = True

    def compute(case):
        raise Lacks("no such op")

    backend = Planted(compute)
    assert judge(backend).cell.counts["unsupported"] == 60
    assert backend.runs == 1


def test_the_oracle_is_the_suspect_only_if_all_backends_agree_against_it():
    def doubled(case):
        return scaled(right(case), 2)

    def view(*others):
        backends = [Planted(compute, f"other{n}") for n, compute in enumerate(others)]
        (finding,) = judge(doubled, "BiasGelu", examples=3, others=backends).findings
        return finding.oracle_suspect, [said.split()[0] for said in finding.others.values()]

    assert view(doubled) == (True, ["mismatch"])
    assert view(doubled, right) == (False, ["mismatch", "pass"])
    assert view(lambda case: scaled(right(case), 3)) == (False, ["mismatch"])
    assert view() == (False, [])


def test_an_accepted_reading_passes_under_its_name():
    cell = judge(lambda case: right(case, INT8_ACTIVATIONS)).cell
    assert cell.counts["pass"] == 60
    assert cell.readings[INT8_ACTIVATIONS.text] > 0
    assert 1e-4 < cell.noise < 0.5


def test_an_envelope_is_only_for_a_backend_that_was_granted_it():
    def compute(case):
        slightly_off = not case.attributes.get("accuracy_level") and case["A"].dtype == np.float32
        return right(with_input(case, "A", lambda a: a * np.float32(1.002)) if slightly_off else case)

    assert new_causes(judge(compute, examples=110)) == ["wrong values in `Y`"]
    granted = judge(Planted(compute, grants={"MatMul*": (GROUPED_ACTIVATIONS.text,)}), examples=110)
    assert not granted.findings
    assert granted.cell.grants == [GROUPED_ACTIVATIONS.text]


@pytest.fixture(scope="module")
def known(tmp_path_factory):
    """The drafts from a run on a backend that ignores `bias`."""
    folder, result = tmp_path_factory.mktemp("known"), judge(ignores_bias)
    write_files(folder, result.files)
    write_run(folder, Run(backends={"planted": BackendInfo("planted", "1.0")}, findings=result.findings))
    assert len(draft_known(folder, folder / "known.toml")) == 1
    assert draft_known(folder, folder / "known.toml") == []
    return read_known(folder / "known.toml")


def test_a_known_finding_excuses_its_cases_but_they_are_no_passes(known):
    result = judge(ignores_bias, known=known)
    (finding,) = result.findings
    assert (finding.known, finding.broad) == (known[0].id, False)
    assert finding.count == result.cell.known == result.cell.counts["mismatch"] > 0


def test_a_new_defect_inside_the_trigger_of_a_known_finding_is_still_reported(known):
    def compute(case):
        inside = case.value("bias") is not None and case["A"].dtype == np.float32
        return scaled(ignores_bias(case), 1.001 if inside and case.attributes["N"] > 1 else 1)

    result = judge(compute, known=known)
    assert new_causes(result) == ["wrong values in `Y`"]
    assert result.cell.new > 0


def test_a_known_finding_excuses_nothing_outside_its_traits(known):
    narrow = replace(known[0], traits=[{"bias": ("present",), "N": ("1",)}])
    assert new_causes(judge(ignores_bias, known=[narrow])) == ["`bias` is ignored"]


def test_a_witness_that_passes_is_fixed(known):
    result = judge(right, known=known)
    assert (result.cell.fixed, result.findings) == ([known[0].id], [])


def test_a_cases_reading_and_causes_do_not_depend_on_the_cases_before_it():
    def seen(op, defects, step):
        classifier = Classifier(Planted(lambda case: right(case, *defects)), [])
        drawn = classifier.classify_drawn(list(draw_cases(op, 0, 40))[::step])
        return [(one.result.reading, one.result.causes) for _, _, one in drawn][::step]

    for op, defects in [("DynamicQuantizeMatMul", [FLOAT_ACTIVATIONS]), ("QLinearAdd", [TRUNCATES, WRAPS])]:
        assert seen(op, defects, 1) == seen(op, defects, -1)
