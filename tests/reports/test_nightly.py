import json
import shutil
import subprocess
import zipfile
from importlib import metadata

from backends.kinds import ORT_RELEASE
from conformance.cli import _parser
from conformance.nightly.job import plans, slim_down
from generators.drawing import draw_cases
from reports.store import read_run
from tests.backends.support import TEST_TOOLS, installed, unavailable
from tests.command import adapter
from tests.later_release import patched
from tests.reports.support import GELU_ADAPTER, ROOT, cell, finding, opconform, stored


def test_three_nights(tmp_path):
    """A fault comes with a release and goes with the next, and meanwhile an old results file is damaged."""
    (tmp_path / "gelu.py").write_text(GELU_ADAPTER, encoding="utf-8")
    folder = tmp_path / "nightly"

    def night(day, **environment):
        options = [
            f"--date=2026-03-0{day}",
            "--no-upgrade",
            "-n",
            "0",
            "--op=Gelu",
            "--backend=gelu.py",
            "--examples=5",
        ]
        finished = opconform("nightly", folder, *options, cwd=tmp_path, **environment)
        return finished, (folder / "summary.md").read_text(encoding="utf-8")

    finished, summary = night(1)
    assert finished.returncode == 0 and "## Fixed seed: No new finding" in summary
    assert 'href="opconform-corpus.zip"' in (folder / "site/index.html").read_text(encoding="utf-8")
    with zipfile.ZipFile(folder / "site/opconform-corpus.zip") as archive:
        cases = json.loads(archive.read("corpus/manifest.json"))["cases"]
        assert {case["op"] for case in cases} == {"Gelu"}
        assert all(archive.read(f"corpus/{case['path']}/model.onnx") for case in cases)

    finished, summary = night(2, PLANTED="1.01", RELEASE="2.0")
    assert finished.returncode == 1 and "## Fixed seed: 1 regression" in summary and "gelu.py: 1.0 -\\> 2.0" in summary
    (fault,) = read_run(folder / "history/2026-03-02/fixed").findings
    assert f"opconform replay site/{fault.case}" in summary.replace("\\", "/").replace("'", "")
    assert (folder / "site" / fault.case / "model.onnx").exists()

    damaged = folder / "history/2026-03-01/discovery/results.json"
    damaged.write_bytes(truncated := damaged.read_bytes()[:99])
    finished, summary = night(3, RELEASE="2.1")
    assert finished.returncode == 2 and f"{damaged} is truncated" in finished.stderr
    assert "## Fixed seed: No regression, 1 fixed or gained" in summary and "**Problem:**" in summary
    assert damaged.read_bytes() == truncated
    assert [(folder / f"history/2026-03-0{day}/fixed/index.html").exists() for day in "123"] == [False, True, True]
    assert "3 runs in the history" in (folder / "site/index.html").read_text(encoding="utf-8")
    assert "2 runs in the history" in (folder / "site/discovery/index.html").read_text(encoding="utf-8")
    assert [read_run(folder / "history/2026-03-03" / kind).seed for kind in ("fixed", "discovery")] == [0, 20260303]


def test_a_discovery_stays_open_until_its_case_passes(tmp_path):
    """No later seed draws that case again, so that its absence would prove nothing."""
    drawn = (case for _, case in draw_cases("Gelu", 20260301, 6))
    case = next(case for case in drawn if case["X"].dtype == "float32" and case["X"].size > 1 and case.fed())
    defect = f"if x.tobytes() == {case['X'].tobytes()!r} and not os.path.exists('mended'): y = y[None]"
    options = "--no-upgrade", "-n0", "--op=Gelu", "--profile=small", "--examples=6", "--no-shrink"

    def night(day):
        backend = f"--backend={adapter(tmp_path, 'rare', defect)}"
        return opconform("nightly", "nights", backend, *options, f"--date=2026-03-0{day}", cwd=tmp_path).returncode

    assert [night(1), night(2)] == [1, 1]
    assert not read_run(tmp_path / "nights/history/2026-03-02/fixed").findings
    (tmp_path / "mended").touch()
    assert night(3) == 0


def wheel(folder, name, version, files, more_metadata=""):
    info = f"{name}-{version}.dist-info"
    files = files | {f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n{more_metadata}"}
    files[f"{info}/WHEEL"] = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
    with zipfile.ZipFile(folder / f"{name}-{version}-py3-none-any.whl", "w") as archive:
        for path, content in files.items():
            archive.writestr(path, content)
        archive.writestr(f"{info}/RECORD", "".join(f"{path},,\n" for path in (*files, f"{info}/RECORD")))


def later_ort(folder, version, body):
    """A wheel that hands on to the installed ONNX Runtime, whose answers it changes."""
    packages = str(metadata.distribution("onnxruntime").locate_file(""))
    hands_on = f"""
import importlib.machinery, importlib.util, sys
spec = importlib.machinery.PathFinder.find_spec(__name__, [{packages!r}])
sys.modules[__name__] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules[__name__])
"""
    patch = (patched(folder, "ort", version, body) / "sitecustomize.py").read_text()
    wheel(folder, "onnxruntime", version, {"onnxruntime/__init__.py": hands_on + patch})


def test_a_night_upgrades_its_runtimes_and_holds_them_to_the_listed_release(tmp_path):
    installed(f"ort@{ORT_RELEASE}")
    (index := tmp_path / "wheels").mkdir()
    (tmp_path / "uv.toml").write_text(f"no-index = true\nfind-links = ['{index}']\n")

    def night(day):
        options = "--backend=ort", "--op=QLinearSoftmax", "--examples=12", "--no-shrink", f"--date=2026-03-0{day}"
        return opconform("nightly", "nights", "-n0", *options, cwd=tmp_path, UV_CONFIG_FILE=str(tmp_path / "uv.toml"))

    finished = night(1)
    assert (finished.returncode, "cannot install the newest runtimes" in finished.stderr) == (2, True)

    wheel(index, "openvino", "2099.1.0", {})
    later_ort(index, "1.98.0", "pass")
    finished = night(1)
    assert finished.returncode == 0, finished.stdout + finished.stderr
    first = read_run(tmp_path / "nights/history/2026-03-01/fixed")
    assert (first.backends["ort"].version, first.versions["numpy"]) == ("1.98.0", metadata.version("numpy"))
    assert first.cells[0].known and metadata.version("onnxruntime") == ORT_RELEASE

    later_ort(index, "1.99.0", "outputs[0][...] = ~outputs[0]")
    assert [night(2).returncode, night(3).returncode] == [1, 1]
    assert "with 1.99" in (tmp_path / "nights/summary.md").read_text(encoding="utf-8")

    wheel(index, "onnxruntime", "1.100.0", {}, "Requires-Dist: numpy>=99\n")
    finished = night(4)  # and not with the release before, in silence
    assert (finished.returncode, "numpy>=99" in finished.stderr) == (2, True), finished.stderr


def test_fusions_are_a_part_of_the_night_unless_the_options_ask_for_something_else():
    def fusions(*options):
        return plans(_parser().parse_args(["nightly", "folder", *options])).get("fusions")

    assert {"--examples=9", "--suite=fusions"} <= set(fusions("--examples", "9"))
    assert fusions("--op=QLinear*") is not None
    assert [fusions(one) for one in ("--op=Rfft", "--backend=ort", "--profile=real")] == [None] * 3


def test_the_fusions_of_a_night_run_on_the_offline_optimisers_too(tmp_path, monkeypatch):
    def backends(*options):
        fusions = plans(_parser().parse_args(["nightly", "folder", *options]))["fusions"]
        return [one.partition("=")[2] for one in fusions if one.startswith("--default-backend=")]

    assert backends() == ["ort-default", "openvino-default", "ort-transformers", "onnxscript"]
    # A night that is to install nothing goes without the tools that are not there.
    monkeypatch.setenv("OPCONFORM_CACHE", str(tmp_path))
    monkeypatch.setattr("backends.kinds.can_import", lambda modules, path: "onnxscript" not in modules)
    assert backends("--no-upgrade") == ["ort-default", "openvino-default", "ort-transformers"]


def test_only_the_cases_of_known_findings_are_dropped(tmp_path):
    findings = [finding(case="cases/new"), finding(known="a", case="cases/known"), finding(known="b", case="mine")]
    for one in findings:
        (tmp_path / one.case).mkdir(parents=True)
    slim_down(stored(tmp_path, cell(), *findings))
    assert [(tmp_path / one.case).exists() for one in findings] == [True, False, True]


def test_the_workflows_pass_actionlint():
    actionlint = shutil.which("actionlint") or shutil.which("actionlint", path=TEST_TOOLS / "actionlint/bin")
    if not actionlint:
        unavailable("actionlint is not installed; .ci/browser installs it")
    workflows = list(ROOT.glob(".github/workflows/*.yml"))
    finished = subprocess.run([actionlint, *workflows], capture_output=True, encoding="utf-8")
    assert workflows and finished.returncode == 0, finished.stdout
