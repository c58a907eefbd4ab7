"""No kill leaves an older result looking like this one's, nor copies of a model's weights."""

import os
import signal
import subprocess
import sys
import time

import pytest

from conformance.output_folder import EARLIER
from reports.store import ResultsError, read_run, writing_to
from tests.command import OPCONFORM, adapter, opconform
from tests.test_audit import save

posix_only = pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")

MODEL = "g (float[2, 32] x) => (float[2, 32] y) { h = com.microsoft.Gelu(x)  y = com.microsoft.Gelu(h) }"
# Right for any model of Gelu nodes, until there is a file called `hang`.
HANGS = """
import os, time, onnxruntime

def load(model):
    if os.path.exists("hang"):
        open("hanging", "w").close()
        time.sleep(600)
    return lambda inputs: onnxruntime.InferenceSession(model).run(None, inputs)
"""
COMMANDS = {
    "run": ["run", "--op=Gelu", "--examples=2", "--where=dtype=float32", "-n0", "--junitxml=junit.xml"],
    "audit": ["audit", "model.onnx"],
    "compare": ["compare", "model.onnx"],
}


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def green_and_then_killed(folder, arguments, number):
    """Returns the exit status of the second command."""
    save(folder, MODEL), (folder / "hangs.py").write_text(HANGS), (folder / "tmp").mkdir()
    assert opconform(*arguments, "--backend=hangs.py", cwd=folder).returncode == 0
    (folder / "hang").touch()
    command, environment = [*OPCONFORM, *arguments, "--backend=hangs.py"], os.environ | {"TMPDIR": str(folder / "tmp")}
    with subprocess.Popen(command, cwd=folder, env=environment, stderr=subprocess.PIPE) as process:
        wait_for(lambda: (folder / "hanging").exists() or process.poll() is not None)
        process.send_signal(number)
        assert b"Traceback" not in process.communicate(timeout=60)[1]
    return process.returncode


@posix_only
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
@pytest.mark.parametrize("command", COMMANDS)
def test_a_kill_leaves_nothing_that_looks_green(command, name, tmp_path):
    out = tmp_path / "out"
    status = green_and_then_killed(tmp_path, [*COMMANDS[command], "--out=out"], getattr(signal, name))
    assert status == {"SIGTERM": 2 if command == "run" else 128 + signal.SIGTERM, "SIGKILL": -signal.SIGKILL}[name]
    if command != "run" and name == "SIGTERM":
        assert "Cut short" in (out / "index.html").read_text(encoding="utf-8")
        assert (read_run(out).complete, len(read_run(out).nodes)) == (False, 2 * (command == "audit"))
    else:
        assert not {"index.html", "summary.md", "matrix.csv"} & {path.name for path in out.iterdir()}
        assert not read_run(out).complete if (out / "results.json").exists() else read_run(out / EARLIER).complete
    assert opconform("diff", out, out, cwd=tmp_path).returncode == 2
    wait_for(lambda: not [path for path in (tmp_path / "tmp").rglob("*") if path.suffix in (".data", ".onnx")])

    (tmp_path / "hang").unlink()
    assert opconform(*COMMANDS[command], "--out=out", "--backend=hangs.py", cwd=tmp_path).returncode == 0
    assert not (out / EARLIER).exists()


def test_a_folder_is_locked_until_its_run_is_killed(tmp_path):
    save(tmp_path, MODEL), (tmp_path / "hangs.py").write_text(HANGS), (tmp_path / "hang").touch()
    (temporary := tmp_path / "tmp").mkdir()
    arguments = "compare", "model.onnx", "--backend=hangs.py", "--out=out"
    with subprocess.Popen([*OPCONFORM, *arguments], cwd=tmp_path, env=os.environ | {"TMPDIR": str(temporary)}) as first:
        try:
            wait_for(lambda: (tmp_path / "hanging").exists() or first.poll() is not None)
            with pytest.raises(ResultsError, match="another"), writing_to(tmp_path / "out"):
                pass
            assert list(temporary.glob("opconform-*"))
        finally:
            first.kill()
    wait_for(lambda: not list(temporary.glob("opconform-*")))
    with writing_to(tmp_path / "out"):
        assert not (tmp_path / "out/index.html").exists()


@posix_only
def test_a_killed_run_leaves_no_earlier_junit_report(tmp_path):
    green_and_then_killed(tmp_path, COMMANDS["run"], signal.SIGKILL)
    assert (tmp_path / "junit.xml").read_bytes() == b""


@posix_only
def test_a_killed_night_leaves_no_earlier_summary(tmp_path):
    arguments = "nightly", "nights", "--no-upgrade", "--op=Gelu", "--examples=2", "--where=dtype=float32", "-n0"
    arguments += ("--date=2026-03-01",)  # which is the discovery seed
    assert green_and_then_killed(tmp_path, arguments, signal.SIGTERM) == 128 + signal.SIGTERM
    for name in ("summary.md", "site/index.html", "site/summary.md", "site/discovery/index.html"):
        assert "has begun and has not finished" in (tmp_path / "nights" / name).read_text(encoding="utf-8")
    assert "No new finding" not in (tmp_path / "nights/summary.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    "arguments",
    [
        ["run", "--op=Gleu"],
        ["run", "--op=Gelu", "--backend=ort", "-k=nothing"],
        ["audit", "missing.onnx"],
        ["compare", "missing.onnx"],
        ["merge", "missing"],
        ["report", "missing"],
    ],
    ids=" ".join,
)
def test_bad_input_costs_no_earlier_result(arguments, tmp_path):
    def content():
        return {path: path.read_bytes() for path in (tmp_path / "out").rglob("*") if path.is_file()}

    opconform("run", "--op=Gelu", "--examples=1", f"--backend={adapter(tmp_path, 'right')}", "--out=out", cwd=tmp_path)
    before = content()
    assert (opconform(*arguments, "--out=out", cwd=tmp_path).returncode, content()) == (2, before)
    assert len(before) > 4 and not (tmp_path / "out" / EARLIER).exists()


# Wrong on its first models, and stuck on the tenth.
WRONG_AND_THEN_STUCK = """
        y += 1
        seen = set(os.listdir("seen"))
        open(f"seen/{__import__('zlib').crc32(model)}", "w").close()
        if len(seen) >= 10:
            open("hanging", "w").close()
            time.sleep(600)
"""


@posix_only
@pytest.mark.parametrize(("workers", "name"), [(0, "SIGINT"), (0, "SIGTERM"), (1, "SIGINT"), (1, "SIGTERM")])
def test_a_stopped_op_keeps_its_judged_cases_and_its_failures(workers, name, tmp_path):
    (tmp_path / "seen").mkdir()
    backend = adapter(tmp_path, "stuck", WRONG_AND_THEN_STUCK.strip())
    arguments = ["run", f"-n{workers}", "--op=Gelu", "--where=dtype=float32", f"--backend={backend}", "--out=out"]
    with subprocess.Popen(
        [*OPCONFORM, *arguments, "--case-timeout=500"],
        cwd=tmp_path,
        start_new_session=True,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
    ) as process:
        assert any(line.startswith("found:") for line in process.stdout)
        wait_for((tmp_path / "hanging").exists)
        # A terminal sends Ctrl-C to the workers too, and CI sends SIGTERM to the command alone.
        os.killpg(process.pid, signal.SIGINT) if name == "SIGINT" else process.terminate()
        printed = process.stdout.read()
    run = read_run(tmp_path / "out")
    (cell,) = run.cells
    assert (process.returncode, run.complete, cell.cut_short) == (2, False, True)
    assert 0 < cell.new == sum(finding.count for finding in run.findings) <= 10
    assert "cut short" in printed and "Traceback" not in printed
    assert opconform("replay", f"out/{run.findings[0].case}", "--backend=recorded", cwd=tmp_path).returncode == 0
