"""Plugin providers of ONNX Runtime: the two published ones, and stand-ins for those with several devices."""

import json
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from onnx import TensorProto as T

from backends import emulated_intel
from backends.config import read_config
from backends.kinds import KINDS, ORT_RELEASE, built_in
from backends.listed import listed_build
from backends.process import Backend
from conformance.audit.forms import is_ort_on_cpu
from conformance.check.execute import Execution
from conformance.check.verdict import Checker
from conformance.known.load import load_known
from conformance.run.cell import judge_cell
from conformance.triage.witnesses import Witnesses
from generators.case import Case, Input
from generators.drawing import draw_cases
from generators.errors import InputError
from tests.backends.support import installed, model_of, started
from tests.backends.test_devices import TF32, adapter_of  # noqa: F401

LIBRARY = 'plugin = "libmine.so"'
OPENVINO = "OpenVINOExecutionProvider"


@pytest.fixture
def spec_of(tmp_path):
    def spec_of(*lines):
        path = tmp_path / "opconform.toml"
        path.write_text("\n".join(["[backends.mine]", *lines]), encoding="utf-8")
        return read_config(path)["mine"]

    return spec_of


def device(provider, kind, **metadata):
    hardware = SimpleNamespace(type=SimpleNamespace(name=kind), vendor="Acme", metadata={})
    return SimpleNamespace(ep_name=provider, ep_metadata=metadata, device=hardware)


@pytest.fixture
def offering(spec_of, adapter_of, tmp_path, monkeypatch):  # noqa: F811
    """The adapter of a table whose library adds these devices to those of ONNX Runtime."""

    def offering(devices, *lines):
        (tmp_path / "libmine.so").touch()
        present = [device("CPUExecutionProvider", "CPU"), device("Acme", "GPU", version="compiled in")]
        monkeypatch.setattr("onnxruntime.get_ep_devices", present.copy)
        monkeypatch.setattr("onnxruntime.register_execution_provider_library", lambda *_: present.extend(devices))
        return adapter_of(spec_of(LIBRARY, *lines), _session=lambda *_, **how: None)

    return offering


SEVERAL = [
    device("Acme", "GPU", version="1"),
    device("Acme", "GPU", version="2"),
    device("Acme", "NPU", version="3"),
    device("Acme.AUTO", "NPU", version="4"),
    device("Other", "CPU", version="5"),
]


@pytest.mark.parametrize(
    ("lines", "version"),
    [
        (['plugin_device = "gpu"'], "1"),
        (['plugin_device = "GPU.0"'], "1"),
        (['plugin_device = "gpu.1"'], "2"),
        (['plugin_device = "npu"'], "3"),
        (['provider = "Acme"'], "1"),
        (['provider = "Acme.AUTO"'], "4"),
        (['provider = "Other"', 'plugin_device = "cpu"'], "5"),
    ],
)
def test_a_setting_picks_among_providers_and_devices(offering, lines, version):
    assert offering(SEVERAL, *lines).version() == f"{ORT_RELEASE} with plugin {version}"


@pytest.mark.parametrize(
    ("devices", "lines", "message"),
    [
        (SEVERAL, [], r'several choices.*"Acme", plugin_device = "gpu.1" \(Acme\).*"Other", plugin_device = "cpu"'),
        (SEVERAL, ['plugin_device = "gpu.2"'], 'offers no provider on gpu.2, only: .*plugin_device = "npu"'),
        (SEVERAL, ['provider = "Amce"'], 'offers no Amce, only: provider = "Acme"'),
        ([], [], "libmine.so finds no device; ONNX Runtime sees: Acme CPU, Acme GPU$"),
    ],
)
def test_without_one_choice_the_error_lists_what_there_is(offering, devices, lines, message):
    with pytest.raises(RuntimeError, match=message):
        offering(devices, *lines)


def test_a_plugin_without_a_version_is_not_given_that_of_onnx_runtime(offering):
    assert offering([device("Acme", "GPU")]).version().endswith(" with a plugin that states no version")


@pytest.mark.parametrize(("lines", "is_traded"), [([], False), (['kind = "ort-default"'], True)])
def test_tf32_is_off_or_stated_for_a_plugin_that_turns_out_to_be_cudas(offering, lines, is_traded):
    adapter = offering([device("CUDAExecutionProvider", "GPU")], *lines)
    assert adapter.SETTINGS["provider_options"] == ({} if is_traded else {"use_tf32": 0})
    assert (TF32 in adapter._trades()["*"]) == is_traded


@pytest.mark.parametrize(
    ("line", "precision", "traded"),
    [
        ("", "f32", set()),
        ("""provider_options.load_config = '{"CPU": {"INFERENCE_PRECISION_HINT": "bf16"}}'""", "bf16", {"bfloat16"}),
        ('kind = "ort-default"', None, {"bfloat16", "activations", "a"}),
    ],
)
def test_the_openvino_plugin_computes_in_float32_or_states_its_trades(offering, line, precision, traded):
    adapter = offering([device(OPENVINO, "CPU", ov_device="CPU", OPTIMIZATION_CAPABILITIES="BF16 FP32")], line)
    properties = json.loads(adapter.SETTINGS["provider_options"].get("load_config", "{}")).get("CPU", {})
    assert properties.get("INFERENCE_PRECISION_HINT") == precision
    assert {trade.split()[0] for trade in adapter._trades()["*"]} == {"float16", *traded}


@pytest.mark.parametrize(
    ("lines", "kind"),
    [
        ([LIBRARY], "ort-plugin"),
        (['plugin = "onnxruntime-ep-acme"', 'kind = "ort-default"'], "ort-plugin"),
        ([LIBRARY, 'kind = "ort"', 'provider = "AcmeExecutionProvider"'], "ort-acme"),
        (['plugin = "onnxruntime_ep_webgpu"'], "ort-webgpu"),
        (['plugin = "build/libonnxruntime_providers_webgpu.so"'], "ort-webgpu"),
        (['plugin = "onnxruntime_providers_openvino_plugin.dll"'], "ort-openvino"),
        (['kind = "ort-openvino"', 'plugin_device = "npu"'], "ort-openvino-npu"),
    ],
)
def test_a_plugin_is_never_taken_for_the_cpu(spec_of, lines, kind):
    spec = spec_of(*lines)
    assert spec.kind == kind and not is_ort_on_cpu(spec)
    listed = listed_build(spec)
    assert (listed and listed.settings["plugin"]) == (KINDS[kind].modules[0] if kind in KINDS else None)


def test_the_provider_that_is_compiled_in_is_not_held_against_the_plugin(spec_of):
    assert listed_build(spec_of('kind = "ort"', f'provider = "{OPENVINO}"')) is None


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([LIBRARY], r"libmine\.so is not a file"),
        (['plugin = "./opconform.toml"'], "ONNX Runtime cannot load opconform.toml"),
        (['plugin = "no_such_plugin"'], "has no module no_such_plugin"),
        (['plugin = "json"'], "json has no get_library_path"),
        ([LIBRARY, 'provider = "CPUExecutionProvider"'], "names ONNX Runtime's own CPU provider"),
        (['kind = "ort"', 'plugin_device = "gpu"'], "plugin_device needs a plugin"),
        (['kind = "openvino"', LIBRARY], "plugin"),
    ],
)
def test_a_bad_plugin_is_explained(spec_of, lines, message):
    with pytest.raises(InputError, match=message), Backend(spec_of(*lines), 60) as backend:
        _ = backend.version


@pytest.mark.parametrize(
    ("lines", "is_emulated"),
    [
        (['kind = "ort-openvino"'], True),
        (['plugin = "onnxruntime_ep_openvino"', 'python = "/own/python"'], True),
        (['kind = "ort-openvino"', 'plugin_device = "gpu"'], False),
        (['kind = "ort-openvino"', 'command = ["/own/python"]'], False),
        ([LIBRARY], False),
    ],
)
def test_only_the_openvino_plugins_cpu_is_emulated(spec_of, monkeypatch, lines, is_emulated):
    monkeypatch.setattr(emulated_intel, "emulator", lambda: ("qemu", "-cpu", "Haswell"))
    spec = spec_of(*lines)
    assert (len(spec.command), bool(spec.emulated)) == ((4, True) if is_emulated else (1, False))


@pytest.mark.parametrize("by_path", [False, True])
@pytest.mark.parametrize("name", ["ort-webgpu", "ort-openvino"])
def test_a_published_plugin_needs_one_line(spec_of, name, by_path):
    environment, plugin = installed(name).environment, KINDS[name].modules[0]
    if by_path:
        ask = [built_in(name).command[-1], "-c", f"import {plugin}; print({plugin}.get_library_path())"]
        plugin = subprocess.run(ask, capture_output=True, text=True, check=True).stdout.strip()
    with started(replace(spec_of(f"plugin = '{plugin}'"), environment=environment)) as backend:
        assert backend.version.startswith(KINDS[name].listed_version)
        assert backend.is_listed != by_path
        gelu = backend.run(model_of("Gelu", {"x": (T.FLOAT, [1])}, {"y": T.FLOAT}), [{"x": np.float32([1])}])
        assert gelu.outputs[0][0].tolist() == pytest.approx([0.841345], abs=1e-5)
        # The CPU has a kernel for this.
        inverse = backend.run(model_of("Inverse", {"x": (T.FLOAT, [1, 1])}, {"y": T.FLOAT}), [{"x": np.float32([[2]])}])
        assert inverse.status == "unsupported"


@pytest.fixture(scope="module")
def openvino_plugin():
    with started(installed("ort-openvino")) as backend:
        yield backend


def test_an_op_that_the_provider_lacks_is_unsupported_though_its_consumer_fails(openvino_plugin):
    consumed = [case for _, case in draw_cases("CDist", 0, 30) if case.consumer]
    failing = [case for case in consumed if Execution([case], openvino_plugin).run(120).outcome.status == "error"]
    assert {Checker(openvino_plugin).check([case]).verdict for case in failing} == {"unsupported"}


def test_openvinos_messages_mean_the_same_through_its_plugin(openvino_plugin, runtimes):
    fed_weights = {"A": (T.FLOAT, [1, 16]), "B": (T.UINT8, [1, 1, 8]), "scales": (T.FLOAT, [1])}
    refused = model_of("MatMulNBits", fed_weights, {"Y": T.FLOAT}, K=16, N=1, bits=4, block_size=16)
    outcome = openvino_plugin.run(refused, [])
    assert (outcome.status, outcome.message) == ("unsupported", runtimes["openvino"].run(refused, []).message)


def test_the_openvino_plugin_is_right_but_for_its_known_findings(openvino_plugin):
    known = [entry for entry in load_known() if entry.backend == "ort-openvino"]
    result = judge_cell("QuickGelu", openvino_plugin, seed=0, examples=10, witnesses=Witnesses(openvino_plugin, known))
    assert result.cell.counts["pass"] and result.findings
    assert all(finding.known for finding in result.findings)


def test_the_emulator_adds_no_wrong_values(openvino_plugin):
    """QEMU would, in this case."""
    case = Case("FastGelu", {}, (Input("X", np.linspace(-2, 2, 9).astype(np.float16)),), ("Y",))
    is_emulated = bool(openvino_plugin.spec.emulated)
    assert Checker(openvino_plugin).check([case]).verdict == ("unsupported" if is_emulated else "pass")
