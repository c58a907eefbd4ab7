"""Backend SPECs, opconform.toml, and the cache of installs."""

import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto as T

from backends.config import read_config
from backends.installs import Install, ToolFailed
from backends.process import Backend
from backends.specs import resolve
from generators.errors import InputError
from tests.backends.support import ROOT, model_of

SAMPLE = """\
format = 1

[backends.mine]
kind = "openvino"
python = "venv/bin/python"
env = { PYTHONPATH = "$BUILD/python", LEVEL = 2 }
precision = "bfloat16"
properties = { NUM_STREAMS = 1 }
known = "known.toml"
grants = { "DynamicQuantize*" = ["half a step"] }
memory_limit_mb = 8000
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPCONFORM_CONFIG", raising=False)
    monkeypatch.setenv("OPCONFORM_CACHE", str(tmp_path / "cache"))
    return tmp_path


def defined(table):
    Path("opconform.toml").write_text(f"[backends.mine]\n{table}\n", encoding="utf-8")
    return resolve("mine")


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_backend_is_read_from_the_nearest_file(folder, monkeypatch, encoding, newline):
    (folder / "opconform.toml").write_text(SAMPLE, encoding=encoding, newline=newline)
    (folder / "known.toml").touch()
    (folder / "below").mkdir()
    monkeypatch.chdir(folder / "below")
    monkeypatch.setenv("BUILD", "/build")
    spec = resolve("mine")
    assert (spec.name, spec.kind, spec.precision, spec.memory_limit_mb) == ("mine", "openvino", "bfloat16", 8000)
    assert spec.command == (str(folder / "venv/bin/python"),)
    assert spec.environment == {"PYTHONPATH": "/build/python", "LEVEL": "2"}
    assert spec.settings == {"properties": {"INFERENCE_PRECISION_HINT": "bf16", "NUM_STREAMS": 1}}
    assert (spec.known, spec.grants) == ((folder / "known.toml",), {"DynamicQuantize*": ("half a step",)})


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('kind = "ort"\npyton = "x"', "unknown key backends.mine.pyton; did you mean python?"),
        ('knd = "ort"', "unknown key backends.mine.knd; did you mean kind?"),
        ('kind = "ort"\n[backend.other]', "unknown key backend; did you mean backends?"),
        ('kind = "ort"\noptimisation = "all"', "unknown key backends.mine.optimisation; did you mean optimization?"),
        ('kind = "openvno"', "backends.mine.kind: unknown backend openvno; did you mean openvino?"),
        ('python = "x"', "backends.mine needs either kind or adapter"),
        ('kind = "ort"\nprecision = "bf16"', "backends.mine.precision must be 'float32' or 'float16' or 'bfloat16'"),
        ('kind = "ort"\nthreads = true', "backends.mine.threads must be a positive whole number, not True"),
        ('kind = "ort"\ncommand = [1]', "backends.mine.command must be a list of strings, not [1]"),
        ('kind = "ort"\nenv = { A = [] }', "backends.mine.env.A must be"),
        ('kind = "ort"\ngrants = { Gelu = 0.1 }', "backends.mine.grants.Gelu must be a list of strings, not 0.1"),
        ('kind = "ort@1.26.0"\npython = "x"', "backends.mine: python and the release in kind both choose"),
        ('kind = "ort"\n[backends.ort]\nkind = "ort"', "backends.ort: the name ort already has a meaning"),
        ('adapter = "gone.py"', "gone.py, which is not a file"),
        ('adapter = "a.py"\nsettings = { day = 2026-01-01 }', "backends.mine: put dates and times in quotes"),
        ('python = "C:\\Users\\me"', "put a path with backslashes in 'single quotes'"),
        ("kind = ort", "line 2"),
        ('kind = "ort-arm64"\nemulate = "neoverse-n3"', "unknown processor neoverse-n3; did you mean neoverse-n"),
        ('kind = "ort"\nemulate = "m1"', "choose from cortex-a53, neoverse-n1"),
        ('kind = "tract"\nemulate = "max"', "backends.mine.emulate is for ONNX Runtime and OpenVINO on the CPU"),
        ('kind = "ort"\nemulate = "max"\ncommand = ["python"]', "emulate and command both say how Python starts"),
    ],
)
def test_a_mistake_names_the_file_and_the_key(folder, table, message):
    with pytest.raises(InputError) as raised:
        defined(table)
    assert str(raised.value).startswith(f"{folder / 'opconform.toml'}: ")
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("opnevino", "unknown backend opnevino; did you mean openvino?"),
        ("onnxruntime", "did you mean ort?"),
        ("zzz", "choose from ort, openvino"),
        ("ort@", "a release is a version number"),
        ("ort@latest", "a release is a version number"),
        ("migraphx@7.1", "migraphx has no releases to choose from"),
        ("gone.py", "the adapter file gone.py does not exist"),
    ],
)
def test_a_bad_spec_is_explained(spec, message):
    with pytest.raises(InputError) as raised:
        resolve(spec)
    assert message in str(raised.value)


@pytest.mark.parametrize(
    ("table", "kind"),
    [
        ('kind = "ort@1.26.0"', "ort"),
        ('kind = "ort-arm64"\nemulate = " Cortex-A53"', "ort"),
        ('kind = "openvino-default"\nemulate = "max"', "openvino-default"),
        ('kind = "ort"\nprovider = "CUDAExecutionProvider"', "ort-cuda"),
        ('kind = "openvino"\ndevice = "GPU.1"', "openvino-gpu"),
    ],
)
def test_known_findings_follow_the_kernels_that_run(table, kind):
    assert defined(table).kind == kind


def test_settings_and_environment_reach_an_adapter(folder):
    source = "import os\nload = print\nseen = {}\nconfigure = seen.update\nversion = lambda: (seen, os.environ['MODE'])"
    (folder / "own.py").write_text(source, encoding="utf-8")
    spec = defined(f"adapter = 'own.py'\npython = '{sys.executable}'\nsettings.a = [1]\nenv.MODE = 'fast'")
    with Backend(spec, 60) as backend:
        assert (spec.kind, backend.version) == ("own", "({'a': [1]}, 'fast')")


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ('kind = "ort"\nprovider = "NoExecutionProvider"', "this build has no NoExecutionProvider"),
        ('kind = "openvino"\nproperties = { NO_SUCH = 1 }', "NO_SUCH"),
        ('kind = "openvino"\ndevice = "ABACUS"', "ABACUS"),
        ('kind = "ort-webgpu"', "not set up; run: opconform backends --install mine"),
    ],
)
def test_a_backend_that_cannot_run_fails_before_any_case(table, message):
    with pytest.raises(InputError, match=message):
        _ = Backend(defined(table), 60).version


def test_a_provider_may_not_fall_back_to_the_cpu():
    with Backend(defined('kind = "ort"\nprovider = "AzureExecutionProvider"'), 60) as backend:
        try:
            _ = backend.version
        except InputError:
            pytest.skip("this wheel has no second provider")
        outcome = backend.run(model_of("Gelu", {"x": (T.FLOAT, [1])}, {"y": T.FLOAT}), [{"x": np.float32([1])}])
    assert (outcome.status, outcome.message) == ("unsupported", "the provider does not take this node")


def test_the_examples_are_valid():
    examples = read_config(ROOT / "examples/opconform.toml")
    assert [spec.kind for spec in examples.values()] == ["ort", "openvino", "ort-openvino", "tract"]
    assert len(examples["my-tract"].adapter.read_text(encoding="utf-8").splitlines()) < 30


def test_an_install_happens_once_however_many_ask(folder):
    fills = []

    def fill(target):
        fills.append(target)
        time.sleep(0.2)
        (target / "runtime").touch()

    def use(_):
        Install("a runtime", folder / "cache/one", fill).ensure()
        return (folder / "cache/one/runtime").exists()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(4)))
    assert len(fills) == 1


def test_a_failed_install_leaves_nothing_that_looks_installed(folder):
    def fill(target):
        (target / "half").touch()
        raise ToolFailed("no network")

    install = Install("a runtime", folder / "cache/one", fill)
    with pytest.raises(InputError, match="cannot install a runtime: no network"):
        install.ensure()
    assert not install.done and not install.folder.exists()
