"""Smoke tests of the suite itself, in a Python for Windows under Wine and in one for Arm under QEMU."""

import platform
import subprocess
import sys

import pytest

from reports.store import read_run
from tests.backends.support import ROOT, unavailable
from tests.command import opconform
from tools import other_python

pytestmark = pytest.mark.skipif((sys.platform, platform.machine()) != ("linux", "x86_64"), reason="needs Linux on x86")

CASES = "--op=QuantizeLinear", "--op=GreedySearch", "--examples=4", "--profile=small", "--backend=ort"


def in_python_for(system, *arguments, cwd):
    if not other_python.SYSTEMS[system]().install.done:
        unavailable(f"the Python for {system} is not installed; .ci/runtimes installs it")
    command = [sys.executable, other_python.__file__, system, *arguments]
    done = subprocess.run(command, cwd=cwd, capture_output=True, encoding="utf-8", errors="replace")
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.parametrize(
    ("system", "workers", "its_platform"), [("windows", "-n2", "Windows AMD64"), ("arm", "-n0", "Linux aarch64")]
)
def test_a_run_is_green_and_has_the_cases_of_linux_on_x86(system, workers, its_platform, tmp_path):
    there, here = tmp_path / "résultats 結果", tmp_path / "here"
    in_python_for(system, "-m", "opconform", "run", *CASES, workers, f"--out={there.name}", cwd=tmp_path)
    assert opconform("run", *CASES, "-n0", f"--out={here}", cwd=tmp_path).returncode == 0
    theirs, ours = read_run(there), read_run(here)
    assert theirs.processor["platform"] == its_platform
    assert [cell.digest for cell in theirs.cells] == [cell.digest for cell in ours.cells]
    assert all(cell.passes for cell in theirs.cells)
    assert all((there / finding.case / "repro.py").is_file() for finding in theirs.findings)


def test_kills_locks_and_limits_work_on_windows():
    tests = (
        "tests/backends/test_process.py::test_a_hang_is_a_timeout_and_leaves_no_process[False]",
        "tests/backends/test_process.py::test_endless_allocation_meets_the_memory_limit",
        "tests/backends/test_process.py::test_no_process_outlives_a_killed_parent",
        "tests/backends/test_process.py::test_a_bad_access_to_memory_is_named[scripted]",
        "tests/test_kills.py::test_a_folder_is_locked_until_its_run_is_killed",
    )
    assert f"{len(tests)} passed" in in_python_for("windows", "-m", "pytest", "-pno:cacheprovider", *tests, cwd=ROOT)
