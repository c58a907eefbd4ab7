import shutil
import subprocess

from conformance.cli import _parser
from conformance.nightly.job import plans, slim_down
from reports.store import read_run
from tests.backends.support import TEST_TOOLS, unavailable
from tests.reports.support import GELU_ADAPTER, ROOT, cell, finding, python, stored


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
        finished = python(ROOT / "tools/nightly.py", folder, *options, cwd=tmp_path, **environment)
        return finished, (folder / "summary.md").read_text(encoding="utf-8")

    finished, summary = night(1)
    assert finished.returncode == 0 and "## Fixed seed: No new finding" in summary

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


def test_fusions_are_a_part_of_the_night_unless_the_options_ask_for_something_else():
    def fusions(*options):
        return plans(_parser().parse_args(["nightly", "folder", *options])).get("fusions")

    assert {"--examples=9", "--suite=fusions"} <= set(fusions("--examples", "9"))
    assert fusions("--op=QLinear*") is not None
    assert [fusions(one) for one in ("--op=Rfft", "--backend=ort", "--profile=real")] == [None] * 3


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
