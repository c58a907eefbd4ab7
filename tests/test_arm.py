"""Arm's wheels under QEMU, and known findings that know their processors."""

import json
from dataclasses import replace

import numpy as np
import pytest
from onnx import TensorProto as T

from backends import emulated_arm
from backends.adapters._common import ON_ARM
from backends.oracle.core.narrowing import INTEGERS_IN_FLOAT32
from backends.oracle.core.quantization import INT16_WRAPAROUND
from backends.oracle.driver.evaluation import evaluate
from backends.specs import resolve
from conformance.check.execute import stated_readings
from conformance.check.verdict import Checker
from conformance.cli import main
from conformance.known.draft import draft_known
from conformance.known.entries import borrowed_by
from conformance.known.load import load_known, read_known
from conformance.triage.witnesses import Witnesses
from generators.case import Case, Input
from generators.folder import read_cases
from reports.store import read_run, write_run
from tests.backends.support import emulated, model_of, started
from tests.command import opconform
from tests.planted import Crash, Planted, right
from tests.test_compare import model_file

KNOWN = {entry.id: entry for entry in load_known()}
AVX2, A53, N1 = {"sse4_1", "avx2"}, {"asimd"}, {"asimd", "asimdhp", "asimddp"}


@pytest.fixture(scope="module")
def a53():
    with started(emulated("ort", "cortex-a53")) as backend:
        yield backend


@pytest.fixture(scope="module")
def n1():
    with started(emulated("ort", "neoverse-n1")) as backend:
        yield backend


@pytest.mark.parametrize(
    ("cpu", "applies"),
    [
        ((), [True, True, True]),
        (("x86",), [True, False, False]),
        (("x86", "not avx512f"), [True, False, False]),
        (("not arm64",), [True, False, False]),
        (("arm64", "not asimddp"), [False, True, False]),
    ],
)
def test_an_entry_applies_to_the_processors_that_it_names(cpu, applies):
    entry = replace(KNOWN["ort-QAttention-empty-batch"], cpu=cpu)
    assert [entry.applies_to("1.32.0", features) for features in (AVX2, A53, N1)] == applies


def test_no_built_in_entry_takes_in_arm_by_lacking_a_feature_of_x86():
    of_x86 = [one for one in KNOWN.values() if any(name.startswith(("not avx", "not amx")) for name in one.cpu)]
    assert of_x86 and [one.id for one in of_x86 if one.applies_to("9999.0", N1)] == []


@pytest.mark.parametrize(("listed_fails", "fixed"), [(None, False), (False, False), (True, True)])
def test_a_fault_is_fixed_only_if_the_listed_release_has_it_on_this_processor(listed_fails, fixed):
    def crashes(case):
        raise Crash

    entry, backend = KNOWN["ort-QLinearSigmoid-no-output-zero-point"], Planted()
    backend.is_listed, backend.listed = listed_fails is None, Planted(crashes if listed_fails else right)
    found = Witnesses(backend, [entry]).of("QLinearSigmoid")
    assert (found.fixed, found.known) == ([entry.id] * fixed, [])


def test_webassembly_borrows_the_faults_of_all_x86_but_not_those_of_a_special_kernel():
    borrowed = {entry.id for entry in borrowed_by("ort-wasm", KNOWN.values())}
    assert "ort-QAttention-empty-batch" in borrowed
    assert not {"ort-MatMulIntegerToFloat-int16-saturation", "ort-QLinearAdd-ties-away-on-arm"} & borrowed


def test_an_emulated_backend_says_so_and_has_its_processors_features(a53, n1):
    assert (a53.version, a53.features, n1.features) == ("1.32.0, on an emulated cortex-a53", A53, N1)
    assert a53.is_listed


def test_float16_arithmetic_is_stated_only_for_the_kernels_that_have_it(a53, n1):
    def is_stated(backend, op):
        return "float16 arithmetic" in {one.text for one in stated_readings(backend, Case(op, {}, (), ()))}

    assert [is_stated(n1, "MatMulNBits"), is_stated(n1, "SkipLayerNormalization")] == [True, False]
    assert not is_stated(a53, "MatMulNBits")


def test_the_wraparound_is_reproduced_to_the_bit(a53, n1):
    rng = np.random.default_rng(0)
    A, B = rng.choice(np.uint8([0, 0, 255, 7]), (5, 43)), rng.choice(np.int8([-128, -128, 127, 3]), (43, 6))
    one = np.float32([1])
    case = Case("MatMulIntegerToFloat", {}, tuple(map(Input, ("A", "B", "a", "b"), (A, B, one, one))), ("Y",))
    model = model_of("MatMulInteger", {"A": (T.UINT8, A.shape), "B": (T.INT8, B.shape)}, {"Y": T.INT32}, domain="")
    without_dot_products, with_them = (one.run(model, [{"A": A, "B": B}]).outputs[0][0].tolist() for one in (a53, n1))
    assert right(case, INT16_WRAPAROUND)[0].tolist() == without_dot_products != with_them == right(case)[0].tolist()


def test_each_fault_of_onnx_runtime_on_arm_shows_on_its_processors_alone(a53, n1):
    entries = [entry for entry in KNOWN.values() if entry.backend == "ort" and "arm64" in entry.cpu]
    assert len(entries) >= 3
    for backend in (a53, n1):
        for entry in (
            entry for entry in entries if set(entry.cpu) <= {"arm64", "asimdhp", "not asimddp", "not asimdhp"}
        ):
            shows = any(map(entry.shows, Checker(backend).check(read_cases(entry.witness)).causes))
            assert shows == entry.applies_to(backend.version, backend.features), (entry.id, backend.version)


@pytest.mark.skipif(ON_ARM, reason="an Arm machine emulates nothing")
def test_a_run_on_arm_is_green_and_says_that_it_is_emulated(tmp_path):
    emulated("ort"), emulated("openvino")
    backends = "--backend=ort-arm64", "--backend=openvino-arm64"
    options = "--op=QuantizeLinear", "--op=QAttention", "--examples=4", "--profile=small", "-n0", f"--out={tmp_path}"
    done = opconform("run", *backends, *options, cwd=tmp_path)
    assert done.returncode == 0, done.stdout
    run = read_run(tmp_path)
    assert {cell.processor for cell in run.cells} == {"neoverse-n1 (64-bit Arm), emulated by QEMU"}
    (finding,) = (one for one in run.findings if one.known == "openvino-QuantizeLinear-truncates-codes-on-arm")
    assert "under an emulator" in (tmp_path / finding.case / "report.md").read_text(encoding="utf-8")


def test_faults_answers_for_the_processor_of_the_backend(capsys):
    emulated("ort")
    assert main(["faults", "--json", "--backend=ort-arm64"]) == 0
    models = {row["id"]: row["models"] for row in json.loads(capsys.readouterr().out)}
    assert "ort-QLinearAdd-ties-away-on-arm" in models
    assert not {"ort-MatMulIntegerToFloat-int16-saturation", "ort-QAttention-empty-batch"} & models.keys()


@pytest.mark.skipif(ON_ARM, reason="an Arm machine emulates nothing")
@pytest.mark.parametrize(("version", "is_taken"), [("7.2.22", False), ("10.1.0", True)])
def test_a_qemu_on_the_path_is_taken_if_it_is_new_enough(version, is_taken, monkeypatch):
    monkeypatch.setattr("shutil.which", lambda name: f"/usr/bin/{name}")
    monkeypatch.setattr("backends.installs.run_tool", lambda *command: f"qemu-aarch64 version {version}")
    monkeypatch.setattr(emulated_arm, "_users_qemu", emulated_arm._users_qemu.__wrapped__)
    assert (resolve("ort-arm64").command[0] == "/usr/bin/qemu-aarch64") == is_taken


def test_compare_answers_for_arm(tmp_path, compare):
    emulated("ort")
    text = """g (uint8[2] a, uint8[2] b) => (uint8[2] y) <float one = {1}, float twice = {2}, uint8 zero = {0}> {
        y = com.microsoft.QLinearAdd(a, one, zero, b, one, zero, twice, zero) }"""
    np.savez(tmp_path / "ties.npz", a=np.uint8([101, 105]), b=np.uint8([0, 0]))
    (row,) = compare(model_file(tmp_path, text), "ort-arm64", more=["--inputs", tmp_path / "ties.npz"])
    assert (row["verdict"], [node["known"] for node in row["nodes"]]) == (
        "differs",
        ["ort-QLinearAdd-ties-away-on-arm"],
    )
    assert any("emulated by QEMU" in note for note in row["notes"]) != ON_ARM
    run = read_run(tmp_path / "out")
    write_run(tmp_path / "out", replace(run, findings=[replace(one, known=None) for one in run.findings]))
    draft_known(tmp_path / "out", tmp_path / "known.toml")
    assert [entry.cpu for entry in read_known(tmp_path / "known.toml")] == [() if ON_ARM else ("arm64",)]


def test_a_masked_key_may_weigh_the_smallest_normal_number():
    """That is where the exp of OpenVINO's softmax on Arm stops."""
    query, value = np.ones((1, 2, 8), np.float32), np.float32([[[0] * 8, [1] * 8]])
    lengths = Input("seqlens_k", np.int32([1])), Input("total", np.array(2, np.int32))
    inputs = Input("query", query), Input("key", query), Input("value", value), None, None, *lengths
    case = Case("GroupQueryAttention", {"num_heads": 1, "kv_num_heads": 1}, inputs, ("output", "keys", "values"))
    allowance = evaluate(case).outputs[0].allowance[0, 0]
    assert np.all((allowance >= np.finfo(np.float32).tiny) & (allowance < 1e-36))


def test_a_quantization_in_float16_may_miss_a_tie_by_a_fraction_of_a_step():
    inputs = (
        Input("x", np.float32([0.45, 0.1])),
        Input("y_scale", np.float32([1])),
        Input("y_zero_point", np.uint8([135])),
    )
    case = Case("QuantizeLinear", {}, inputs, ("y",))
    allowed = [evaluate(case, precision=one).outputs[0].allowance.tolist() for one in (None, "float16")]
    assert allowed == [[0, 0], [1, 0]]


def test_integers_in_float32_are_imitated_to_the_bit():
    """The sums are those of OpenVINO on Arm."""
    A, B = np.int32([2**24 + 1, 2**31 - 1, 2**31 - 1]), np.int32([2, -561836608, 0])
    case = Case("Add", {}, (Input("A", A), Input("B", B)), ("C",))
    assert right(case, INTEGERS_IN_FLOAT32)[0].tolist() == [2**24 + 2, 1585647104, 2**31 - 1]


def test_a_clamped_int64_is_not_taken_for_one_that_was_rounded_to_float32():
    case = Case("Trilu", {}, (Input("X", np.int64([[2**40, 2**24 + 1]])),), ("Y",))
    assert right(case, INTEGERS_IN_FLOAT32)[0].tolist() == [[2**40, 2**24]]


def test_wrong_values_under_a_reading_with_another_shape_are_not_called_a_wrong_shape():
    data, one = np.uint8([[100, 200]]), np.float32([1])
    inputs = Input("data", data), Input("a", one), None, Input("b", one)
    case = Case("QLinearReduceMean", {"axes": [], "keepdims": 0}, inputs, ("reduced",))
    result = Checker(Planted(lambda _: [np.uint8([[17, 33]])])).check([case])
    assert [cause.kind for cause in result.causes] == ["wrong_values"]
