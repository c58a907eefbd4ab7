"""Which runtime a built-in name stands for, and what happens where there is none."""

import json
import os
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto
from packaging import tags

from backends import kinds
from backends.beside import can_import
from backends.config import read_config
from backends.kinds import ORT_RELEASE, built_in
from backends.listed import is_listed, listed_build
from backends.process import Backend
from conformance.cli import main
from generators.errors import InputError
from reports.store import read_run, write_files
from tests.backends.support import installed, model_of
from tests.command import OPCONFORM

# The command on Windows for Arm, without OpenVINO. Its judging processes know nothing of that.
WITHOUT_OPENVINO = """
from backends import kinds
kinds.tags.platform_tags = lambda: ["win_arm64"]
kinds.can_import = lambda modules, path: "openvino" not in modules
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "model.onnx").write_bytes(model_of("Gelu", {"X": (TensorProto.FLOAT, [4])}, {"Y": TensorProto.FLOAT}))
    return tmp_path


@pytest.fixture
def offline(folder, monkeypatch):
    for name, value in {"OPCONFORM_CACHE": folder / "cache", "UV_CACHE_DIR": folder / "uv", "UV_OFFLINE": 1}.items():
        monkeypatch.setenv(name, str(value))


def hide(monkeypatch, *hidden):
    """As if they were not installed. A PYTHONPATH with the word `build` still has them."""
    monkeypatch.setattr(kinds, "can_import", lambda modules, path: "build" in path or not set(modules) & set(hidden))


def test_a_runtime_is_found_by_its_module_and_is_not_imported(folder, monkeypatch):
    files = {"build/runtime/__init__.py": b"raise SystemExit(3)", "build/clone/README": b"", "source/__init__.py": b""}
    write_files(folder, files | {"build/gone-1.0.dist-info/METADATA": b"Name: gone\nVersion: 1.0\n"})
    monkeypatch.syspath_prepend(folder)  # which no worker has
    found = [name for name in ("runtime", "clone", "gone", "source") if can_import((name,), str(folder / "build"))]
    assert found == ["runtime"]
    assert not can_import(("runtime",), "") and not can_import(("runtime", "gone"), str(folder / "build"))


@pytest.mark.parametrize("name", ["ort", "ort-default", "ort-opt-in", "ort-transformers", "openvino-default"])
def test_without_a_runtime_a_name_stands_for_the_listed_release(name, monkeypatch):
    hide(monkeypatch)
    assert (built_in(name).command[-1], built_in(name).install) == (sys.executable, None)  # maybe after an emulator
    hide(monkeypatch, "onnxruntime", "openvino")
    spec, listed = built_in(name), built_in(f"{name}@{kinds.KINDS[name].listed}")
    assert (spec.name, spec.command, spec.settings) == (name, listed.command, listed.settings)


@pytest.mark.parametrize(
    ("name", "module", "pinned"),
    [
        ("tract", "tract", "tract==0.23.9"),
        ("tinygrad", "tinygrad", "tinygrad==0.14.0"),
        ("opencv", "cv2", "opencv-python-headless==5.1.0.95"),
        ("ort-openvino", "onnxruntime_ep_openvino", f"onnxruntime-ep-openvino==1.8.1 onnxruntime=={ORT_RELEASE}"),
    ],
)
def test_an_optional_runtime_is_the_one_beside_opconform_or_else_waits_to_be_installed(
    name, module, pinned, offline, monkeypatch
):
    hide(monkeypatch)
    assert (built_in(name).command[-1], built_in(name).install) == (sys.executable, None)  # maybe after an emulator
    hide(monkeypatch, module)
    assert built_in(name).install.what == pinned
    with pytest.raises(InputError, match=f"opconform backends --install {name}$"):
        built_in(name).set_up()
    older = built_in(f"{name}@0.1.2")
    assert "==0.1.2" in older.install.what and not older.optional
    version = kinds.KINDS[name].listed_version
    assert is_listed(built_in(name), version, {})
    own_build = replace(built_in(name), command=("python3",))
    assert not is_listed(own_build, version, {}) and listed_build(own_build).command == built_in(name).command


def test_a_configured_build_needs_no_fetching(folder, monkeypatch):
    hide(monkeypatch, "onnxruntime")
    own = {"path": "env.PYTHONPATH = 'build'", "python": "python = 'python3'", "plain": "threads = 2"}
    tables = (f"[backends.{name}]\nkind = 'ort'\n{line}\n" for name, line in own.items())
    (folder / "opconform.toml").write_text("".join(tables))
    specs = read_config(folder / "opconform.toml")
    assert {name: (spec.command, spec.install and spec.install.what) for name, spec in specs.items()} == {
        "path": ((sys.executable,), None),
        "python": (("python3",), None),
        "plain": (built_in(f"ort@{ORT_RELEASE}").command, f"onnxruntime=={ORT_RELEASE}"),
    }
    assert "PYTHONPATH" not in specs["python"].environment


def test_a_fetched_runtime_is_the_listed_release(monkeypatch, capsys):
    installed(f"ort@{ORT_RELEASE}")
    hide(monkeypatch, "onnxruntime")
    assert main(["audit", "model.onnx", "--backend=ort", "--optimize"]) == 0
    printed = capsys.readouterr()
    assert "your own build" not in printed.out and "fetching" not in printed.err


@pytest.mark.parametrize(
    "command",
    [
        "run -n2 --op=Gelu --examples=2",
        "run -n0 --op=Gelu --examples=2 --suite=fusions",
        "compare model.onnx",
        "compare model.onnx --json",
        "audit model.onnx",
        "audit model.onnx --list",
        "replay Gelu:0:1 --json",
        "faults --json",
        "faults --model=model.onnx --json",
    ],
)
def test_a_default_without_a_wheel_is_left_out_and_named_once(command, folder, offline):
    script = WITHOUT_OPENVINO + OPCONFORM[-1]
    done = subprocess.run([*OPCONFORM[:-1], script, *command.split()], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    sentence = r"openvino(-default)? is left out, since openvino==[\d.]+ has no wheel for this platform"
    assert len(re.findall(sentence, done.stdout + done.stderr)) == 1
    if "--json" in command:
        assert isinstance(json.loads(done.stdout), list)
    if (folder / "opconform-out/results.json").exists():
        run = read_run(folder / "opconform-out")
        assert run.complete and {name.partition("-")[0] for name in run.backends} == {"ort"}
        assert re.match(sentence, run.settings["left_out"][0])
        assert re.search(sentence, (folder / "opconform-out/index.html").read_text(encoding="utf-8"))


def test_a_night_says_what_it_left_out(folder, offline):
    in_its_runs = f"import sys\nif '-m' in sys.orig_argv: exec({WITHOUT_OPENVINO!r})"
    write_files(folder, {"site/sitecustomize.py": in_its_runs.encode()})
    arguments = "nightly", "nights", "--no-upgrade", "-n0", "--op=Inverse", "--examples=1", "--date=2026-03-01"
    environment = os.environ | {"PYTHONPATH": str(folder / "site")}
    done = subprocess.run([*OPCONFORM, *arguments, "--minutes=0"], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert list(read_run(folder / "nights/history/2026-03-01/fixed").backends) == ["ort", "ort-default", "ort-opt-in"]
    assert Path("nights/summary.md").read_text(encoding="utf-8").count("is left out, since") == 2


@pytest.mark.parametrize(
    ("platform", "options", "message"),
    [
        ("win_arm64", ["--backend=openvino"], r"backend openvino: openvino==[\d.]+ has no wheel for this platform"),
        ("macosx_14_0_x86_64", [], "no backend is left to run: ort is left out.*; openvino is left out.*pip install"),
        ("win_amd64", [], r"cannot install onnxruntime==[\d.]+: .*not found in the cache"),
    ],
)
def test_any_other_want_of_a_runtime_is_an_error(platform, options, message, offline, monkeypatch, capsys):
    hide(monkeypatch, "onnxruntime", "openvino")
    monkeypatch.setattr(tags, "platform_tags", lambda: [platform])
    assert main(["replay", "Gelu:0:1", *options]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_the_list_of_backends_fetches_nothing(folder, offline, monkeypatch, capsys):
    hide(monkeypatch, "onnxruntime", "openvino")
    monkeypatch.setattr(tags, "platform_tags", lambda: ["win_arm64"])
    assert main(["backends"]) == 0
    states = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert "installs on first use" in states["ort"] and "no wheel for this platform" in states["openvino"]
    assert not (folder / "cache").exists()


def test_a_flavour_whose_other_provider_does_not_load_runs_on_the_cpu(folder):
    """onnxruntime-gpu without CUDA's libraries, and onnxruntime-openvino, crash when asked for their kernels."""
    flavour = b"""
import os, onnxruntime as ort
ort.get_available_providers = lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"]
ort.capi._pybind_state.get_all_opkernel_def = os.abort
"""
    write_files(folder, {"flavour/sitecustomize.py": flavour})
    without_a_kernel = model_of("BiasAdd", dict.fromkeys("xbs", (TensorProto.FLOAT, None)), {"y": TensorProto.FLOAT})
    with Backend(replace(built_in("ort"), environment={"PYTHONPATH": str(folder / "flavour")}), 30) as backend:
        assert backend.run((folder / "model.onnx").read_bytes(), [{"X": np.ones(4, np.float32)}]).status == "ran"
        assert backend.run(without_a_kernel, []).status == "unsupported"
