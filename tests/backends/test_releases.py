"""Old releases: the bugs that later ones fixed, and the `bisect` and `backends` commands."""

import json
import re
import shutil
import sys

import pytest

from backends import worker
from backends.process import Backend
from backends.releases import changes
from backends.specs import resolve
from conformance.cli import main
from tests.backends.support import PAST_CASES, ROOT, WITH_NUMPY_1, installed
from tests.command import opconform
from tests.test_audit import save

VERDICTS = {"refused": ("error", "unsupported"), "mismatch": ("mismatch",), "crash": ("crash",)}
[EMPTY_BIAS] = [str(folder) for folder in PAST_CASES if folder.name == "BiasGelu-empty"]
[BLOCK_512] = [str(folder) for folder in PAST_CASES if folder.name == "MatMulNBits-block512"]


@pytest.mark.parametrize("folder", PAST_CASES, ids=lambda folder: folder.name)
def test_a_past_bug_fails_and_passes_on_the_stated_releases(folder, capsys):
    about = PAST_CASES[folder]
    backends = [f"--backend={installed(about[key]).name}" for key in ("fails_on", "passes_on")]
    main(["replay", str(folder), *backends, "--json"])
    old, new = json.loads(capsys.readouterr().out)
    assert old["verdict"] in VERDICTS[about["how"]]
    assert new["verdict"] == "pass"


@pytest.mark.parametrize("name", WITH_NUMPY_1)
def test_a_release_with_numpy_1_starts(name, tmp_path):
    """That imports `secrets` as it loads, and a file beside the worker has this name."""
    model = save(tmp_path, "g (float[2, 8] x) => (float[2, 8] y) { y = com.microsoft.Gelu(x) }")
    for arguments in ["replay", "Gelu:0:1"], ["compare", model]:
        done = opconform(*arguments, f"--backend={installed(name).name}", cwd=tmp_path)
        assert done.returncode == 0, done.stdout + done.stderr


def test_no_file_beside_the_worker_shadows_a_module(tmp_path, monkeypatch):
    for name in {*sys.stdlib_module_names, "numpy", "onnxruntime"} - {"__future__"}:  # which has to come first
        (tmp_path / f"{name}.py").write_text(f"raise SystemExit('{name} is shadowed')")
    shutil.copytree(ROOT / "backends/adapters", tmp_path / "adapters")
    monkeypatch.setattr(worker, "__file__", shutil.copy(ROOT / "backends/worker.py", tmp_path))
    with Backend(resolve("ort"), 30) as backend:
        assert backend.version


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        ("pppfffff", [(2, 3)]),
        ("fffffffp", [(6, 7)]),
        ("ffuuuuup", [(1, 2), (6, 7)]),
        ("--pp-pf-", [(5, 6)]),
        ("pp----ff", [(1, 6)]),
        ("pppppppp", []),
        ("---p----", []),
        ("--------", []),
    ],
)
def test_halving_finds_each_change_and_steps_over_the_releases_that_cannot_tell(verdicts, expected):
    found = changes("01234567", lambda release: verdicts[int(release)].strip("-") or None)
    assert [(int(before), int(after)) for before, after in found] == expected


def test_halving_tries_few_releases():
    tried = set()
    verdict_of = lambda release: tried.add(release) or ("pass" if int(release) < 40 else "crash")  # noqa: E731
    assert list(changes([str(number) for number in range(65)], verdict_of)) == [("39", "40")]
    assert len(tried) == 8


@pytest.mark.parametrize(("good", "bad"), [("ort@1.27.0", "ort@1.26.0"), ("ort@1.26.0", "ort@1.27.0")])
def test_bisect_names_the_first_release_that_differs(good, bad, capsys):
    assert main(["bisect", BLOCK_512, "--good", installed(good).name, "--bad", installed(bad).name]) == 0
    last_line = capsys.readouterr().out.splitlines()[-1]
    assert last_line == "The first release that differs is ort@1.27.0: unsupported, after mismatch in ort@1.26.0."


def test_bisect_says_so_if_nothing_differs(capsys):
    assert (
        main(["bisect", EMPTY_BIAS, "--good", installed("ort@1.26.0").name, "--bad", installed("ort@1.27.0").name]) == 2
    )
    assert "the verdict is crash at both ends" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("good", "bad", "message"),
    [
        ("ort@1.26.0", "openvino@2025.3.0", "are not releases of one runtime"),
        ("ort@1.26", "ort@1.26.0", "are the same release"),
        ("migraphx", "ort", "migraphx has no releases to search"),
    ],
)
def test_bisect_needs_two_releases_of_one_runtime(good, bad, message, capsys):
    assert main(["bisect", EMPTY_BIAS, "--good", good, "--bad", bad]) == 2
    assert message in capsys.readouterr().err


def test_backends_lists_versions_and_cures_and_a_missing_one_is_an_error(tmp_path, monkeypatch, capsys):
    config = '[backends.old]\nkind = "ort@1.26.0"\n[backends.broken]\nkind = "ort"\npython = "no-such-python"'
    (tmp_path / "opconform.toml").write_text(config, encoding="utf-8")
    monkeypatch.setenv("OPCONFORM_CONFIG", str(tmp_path / "opconform.toml"))
    monkeypatch.setenv("OPCONFORM_CACHE", str(tmp_path / "cache"))
    assert main(["backends"]) == 0
    states = dict(line.split(maxsplit=1) for line in capsys.readouterr().out.splitlines())
    assert re.fullmatch(r"[\d.]+", states["ort"])
    assert states["ort-wasm"] == "not set up; run: opconform backends --install ort-wasm"
    assert states["old"].startswith("installs on first use")
    assert states["broken"].startswith("cannot start no-such-python")
    assert not (tmp_path / "cache").exists()
    assert main(["replay", EMPTY_BIAS, "--backend", "ort-wasm"]) == 2
    assert "opconform backends --install ort-wasm" in capsys.readouterr().err
