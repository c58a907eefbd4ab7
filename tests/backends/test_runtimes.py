"""A short real test of each optional runtime and example. They skip until .ci/runtimes has installed them."""

import shutil
from dataclasses import replace

import numpy as np
import psutil
import pytest
from onnx import TensorProto as T

from conformance.known.entries import borrowed_by
from conformance.known.load import load_known, read_known
from conformance.limits.limits import Limits
from conformance.run.cell import judge_cell
from conformance.triage.classify import Classifier
from conformance.triage.witnesses import Witnesses
from generators.case import Case, Input
from generators.errors import InputError
from tests.backends.support import (
    EXAMPLES,
    FURTHER_RUNTIMES,
    PAST_CASES,
    ROOT,
    WITH_SHORT_ADAPTERS,
    assert_reads_packed_inputs,
    installed,
    model_of,
    started,
)

KNOWN_SAMPLE = ROOT / "tests/samples/known-format-1.toml"
NORMALIZATION = model_of(
    "SkipLayerNormalization",
    {"x": (T.FLOAT, [1, "rows", 4]), "skip": (T.FLOAT, [1, "rows", 4]), "gamma": None, "beta": None},
    {"y": T.FLOAT},
    constants={"gamma": np.float32([1, 2, 3, 4]), "beta": np.float32([0, 0, 0, 1])},
    epsilon=1e-12,
)


def rows(count):
    return {"x": np.float32([[[0, 2, 0, 2]] * count]), "skip": np.float32([[[0, 2, 0, 2]] * count])}


def with_settings(name, **settings):
    spec = installed(name)
    return replace(spec, settings=spec.settings | settings)


@pytest.mark.parametrize("name", [*FURTHER_RUNTIMES, *EXAMPLES, "ort@1.20.0", "openvino@2025.3.0"])
def test_it_computes_rightly_and_refuses_what_it_lacks(name):
    with started(installed(name)) as backend:
        if "@" in name:
            assert backend.version == name.partition("@")[2]
        outcome = backend.run(NORMALIZATION, [rows(1), rows(3)])
        assert outcome.status == "ran", outcome.message
        for [output], count in zip(outcome.outputs, (1, 3), strict=True):
            np.testing.assert_allclose(output, np.float32([[[-1, 2, -3, 5]] * count]), atol=1e-5, strict=True)
        # ORT has a CPU kernel for this, to which a provider must not hand it.
        inverse = model_of("Inverse", {"x": (T.FLOAT, [1, 1])}, {"y": T.FLOAT})
        on_orts_cpu = backend.spec.kind in ("ort", "ort-wasm")
        assert backend.run(inverse, [{"x": np.float32([[2]])}]).status == ("ran" if on_orts_cpu else "unsupported")


@pytest.mark.parametrize("name", WITH_SHORT_ADAPTERS)
def test_a_short_adapter_passes_a_right_op_and_refuses_an_unknown_one(name):
    x = Input("X", np.float32([[1, -2], [3, 4]]))
    with started(installed(name)) as backend:
        classifier = Classifier(backend, [], limits=Limits(backend.spec, accepts_all=True))
        assert classifier.classify([Case("Gelu", {}, (x,), ("Y",))]).result.verdict == "pass"
        assert classifier.classify([Case("Inverse", {}, (x,), ("Y",))]).result.verdict == "unsupported"


@pytest.mark.parametrize("name", ["tract", "opencv"])
def test_a_short_adapter_shows_a_known_finding_on_its_witness(name):
    [entry] = [entry for entry in load_known() if entry.id == f"{name}-QLinearConv-channels-last-ignored"]
    with started(installed(name)) as backend:
        witnessed = Witnesses(backend, [entry]).of("QLinearConv")
    assert (list(witnessed.shown), witnessed.new, witnessed.fixed) == ([entry], [], [])


def test_a_4_bit_input_reaches_javascript_packed():
    with started(installed("ort-wasm")) as backend:
        assert_reads_packed_inputs(backend, "int4")
        assert_reads_packed_inputs(backend, "uint4")


@pytest.mark.parametrize(("force_int32", "total"), [(False, 2**31 + 3), (True, -(2**31) + 3)])
def test_webnn_can_be_forced_to_fall_back_to_int32(force_int32, total):
    model = model_of("Add", dict.fromkeys("ab", (T.INT64, [1])), {"y": T.INT64}, domain="")
    with started(with_settings("ort-webnn", force_int32=force_int32)) as backend:
        assert backend.run(model, [{"a": np.int64([2**31 - 1]), "b": np.int64([4])}]).outputs[0][0].tolist() == [total]
        beyond = backend.run(model, [{"a": np.int64([2**40]), "b": np.int64([0])}])
        assert beyond.status == ("unsupported" if force_int32 else "ran")


def test_webnn_takes_a_model_that_is_too_large_for_one_message():
    table = np.arange(21 * 2**20, dtype=np.int32)
    model = model_of(
        "Gather", {"table": None, "at": (T.INT32, [1])}, {"y": T.INT32}, domain="", constants={"table": table}
    )
    with started(installed("ort-webnn")) as backend:
        outcome = backend.run(model, [{"at": table[-1:]}])
        assert outcome.status == "ran", outcome.message
        assert outcome.outputs[0][0].tolist() == [table[-1]]


def test_webnn_listens_on_loopback_only_and_leaves_no_browser():
    before = set(psutil.Process().children(recursive=True))
    with started(installed("ort-webnn")):
        family = set(psutil.Process().children(recursive=True)) - before
        sockets = [each for process in family for each in process.net_connections() if each.status == "LISTEN"]
        assert {each.laddr.ip for each in sockets} == {"127.0.0.1"}
    _, alive = psutil.wait_procs(family, timeout=2)
    assert [process for process in alive if process.status() != psutil.STATUS_ZOMBIE] == []


def test_the_death_of_node_is_a_crash_of_one_case():
    before = set(psutil.Process().children(recursive=True))
    with started(installed("ort-wasm")) as backend:
        [node] = [
            each for each in set(psutil.Process().children(recursive=True)) - before if "--eval" in each.cmdline()
        ]
        node.kill()
        assert backend.run(NORMALIZATION, [rows(1)]).status == "crash"
        assert backend.run(NORMALIZATION, [rows(1)]).status == "ran"


def test_a_users_own_wasm_build_is_the_one_that_runs(tmp_path):
    spec = with_settings("ort-wasm", wasm=str(tmp_path))
    for suffix in ("mjs", "wasm"):
        shutil.copy(f"{spec.settings['node_modules']}/onnxruntime-web/dist/ort-wasm-simd-threaded.{suffix}", tmp_path)
    with started(spec) as backend:
        assert backend.run(NORMALIZATION, [rows(1)]).status == "ran"
        backend.close()
        (tmp_path / "ort-wasm-simd-threaded.wasm").write_bytes(b"damaged")
        with pytest.raises(InputError, match="WebAssembly"):
            backend.run(NORMALIZATION, [rows(1)])


def test_orts_known_findings_are_borrowed_as_far_as_its_code_is_shared():
    [wrong, stops] = [replace(entry, backend="ort", cpu=()) for entry in read_known(KNOWN_SAMPLE)]
    assert [entry.id for entry in borrowed_by("ort-wasm", [wrong, stops])] == [wrong.id, stops.id]
    [on_a_gpu] = borrowed_by("ort-cuda", [wrong, stops])
    assert (on_a_gpu.error, on_a_gpu.wrong_values) == (stops.error, ())
    assert borrowed_by("openvino", [wrong, stops]) == borrowed_by("ort-wasm", [replace(wrong, cpu=("avx2",))]) == []


def test_a_borrowed_finding_whose_witness_passes_excuses_nothing_and_is_not_announced():
    [fixed_since] = [folder for folder in PAST_CASES if folder.name == "MatMulNBits-block512"]
    entry = replace(read_known(KNOWN_SAMPLE)[0], op=("MatMulNBits",), witness=fixed_since, borrowed=True)
    with started(installed("ort")) as backend:
        result = judge_cell("MatMulNBits", backend, seed=0, examples=1, witnesses=Witnesses(backend, [entry]))
    assert result.cell.fixed == [] and not any(finding.known for finding in result.findings)
