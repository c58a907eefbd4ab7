"""Runs that meet dying workers, a kill or a full disk."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from reports.store import read_run
from tests.command import OPCONFORM, adapter, opconform, results


def test_every_case_has_a_verdict_when_one_in_ten_kills_or_hangs_the_worker(tmp_path):
    unlucky = "{3: os.abort, 11: lambda: time.sleep(600)}.get(__import__('zlib').crc32(model) % 20, int)()"
    arguments = ["--op=Gelu", "--examples=60", "--case-timeout=1", "--no-shrink", "--out=out"]
    done = opconform("run", *arguments, f"--backend={adapter(tmp_path, 'unlucky', unlucky)}", cwd=tmp_path)
    run = results(tmp_path / "out")
    counts = run["cells"][0]["counts"]
    assert (done.returncode, run["complete"], sum(counts.values())) == (1, True, 60)
    assert min(counts["crash"], counts["timeout"]) > 0 == counts["mismatch"] + counts["error"]
    assert counts["pass"] + counts["inconclusive"] > 30  # a single -inf is inconclusive
    assert {finding["verdict"] for finding in run["findings"]} == {"crash", "timeout"}


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("signal_name", ["SIGINT", "SIGKILL"])
def test_a_stopped_run_keeps_the_results_so_far_and_leaves_no_process(signal_name, workers, tmp_path):
    after_the_probes = "b'Gelu' in model and x.size > 1"
    stuck = adapter(tmp_path, "stuck", f"if {after_the_probes}: open('stuck', 'w').close(); time.sleep(600)")
    arguments = ["--op=Gelu", "--examples=5", f"--backend={adapter(tmp_path, 'right')}", f"--backend={stuck}"]
    command = [*OPCONFORM, "run", f"-n{workers}", *arguments, "--out=out", "--case-timeout=500"]
    with subprocess.Popen(
        command,
        cwd=tmp_path,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        while not (tmp_path / "stuck").exists() and process.poll() is None:
            time.sleep(0.1)
        time.sleep(1)  # for the first cell's report to reach the recorder
        tree = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, getattr(signal, signal_name))
        assert b"Traceback" not in process.communicate(timeout=60)[0]
    _, alive = psutil.wait_procs(tree, timeout=10)
    assert tree
    assert not [one for one in alive if one.status() != psutil.STATUS_ZOMBIE]
    run = results(tmp_path / "out")
    assert (run["complete"], sum(not cell["cut_short"] for cell in run["cells"])) == (False, 1)


@pytest.mark.skipif(sys.platform == "win32", reason="needs a limit on the size of files")
def test_a_write_that_fails_is_a_clear_error_and_keeps_the_earlier_results(tmp_path):
    import resource

    command = [*OPCONFORM, "run", "--op=Gelu", f"--backend={adapter(tmp_path, 'right')}", "--out=out"]
    assert subprocess.run([*command, "--examples=3"], cwd=tmp_path, capture_output=True).returncode == 0
    done = subprocess.run(
        command,
        cwd=tmp_path,
        env=os.environ | {"PYTHONDONTWRITEBYTECODE": "1"},
        capture_output=True,
        text=True,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000)),
    )
    assert (done.returncode, "Traceback" in done.stdout + done.stderr) == (2, False)
    assert "cannot write out/results.json: File too large" in done.stdout
    assert read_run(tmp_path / "out").settings["examples"] == 3
    assert not list((tmp_path / "out").glob(".*"))


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
@pytest.mark.parametrize("arguments", [["ops"], ["run", "--op=Gelu", "--backend=ort", "--examples=1"]])
def test_output_to_a_full_disk_is_one_line(arguments, tmp_path):
    with Path("/dev/full").open("w") as full:
        done = subprocess.run([*OPCONFORM, *arguments], cwd=tmp_path, stdout=full, stderr=subprocess.PIPE, text=True)
    assert (done.returncode, done.stderr) == (2, "opconform: cannot write its output: No space left on device\n")
