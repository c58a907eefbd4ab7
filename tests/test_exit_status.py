"""Nothing judged is nothing passed, and a run that lost a part does not look whole."""

import os
import sys
from pathlib import Path

import pytest

from reports.store import read_run, writing_to
from tests.command import adapter, opconform
from tests.reports.support import cell, command, stored
from tests.test_audit import audit, save

REFUSES = "raise NotImplementedError('not today')"
GELU_MODEL = "g (float[3] X) => (float[3] Y) { Y = com.microsoft.Gelu(X) }"


def run(folder, *arguments):
    return opconform("run", "--op=Gelu", "--examples=2", "--out=out", *arguments, cwd=folder)


def test_a_run_of_refusals_says_that_nothing_was_judged(tmp_path):
    backend = f"--backend={adapter(tmp_path, 'refuses', REFUSES)}"
    done = run(tmp_path, backend)
    assert (done.returncode, "new findings" in done.stdout) == (0, False)
    assert "Nothing was judged: 2 models" in done.stdout
    assert "<h1>Nothing was judged</h1>" in (tmp_path / "out/index.html").read_text(encoding="utf-8")
    assert "## opconform: Nothing was judged\n" in (tmp_path / "out/summary.md").read_text(encoding="utf-8")
    assert "Nothing was judged on " in run(tmp_path, backend, "--backend=ort").stdout


@pytest.mark.parametrize("workers", [0, 1])
def test_strict_fails_a_refusal(workers, tmp_path):
    assert run(tmp_path, f"-n{workers}", "--strict", "--backend=ort").returncode == 0
    done = run(tmp_path, f"-n{workers}", "--strict", f"--backend={adapter(tmp_path, 'refuses', REFUSES)}")
    assert (done.returncode, "2 of 2 models were refused" in done.stdout) == (1, True)


def test_strict_wants_a_tight_pass_of_a_confirmed_oracle():
    cells = cell("pk"), cell("kk"), cell("pp", loose=2), cell("pp", status="unconfirmed")
    assert [bool(one.shortfall) for one in cells] == [False, True, True, True]


def test_an_audit_of_refusals_exits_2(tmp_path, capsys):
    assert audit(save(tmp_path, GELU_MODEL), backend=adapter(tmp_path, "refuses", REFUSES))[0] == 2
    assert "not today" in capsys.readouterr().err


def test_a_provider_whose_libraries_do_not_load_is_a_broken_backend(tmp_path):
    """The stand-in lists a provider and then goes on without it, as a CUDA build does that lacks cuDNN."""
    (tmp_path / "sitecustomize.py").write_text(
        "import onnxruntime as ort\n"
        "ort.get_available_providers = lambda: ['CUDAExecutionProvider', 'CPUExecutionProvider']\n"
        "real = ort.InferenceSession\n"
        "ort.InferenceSession = lambda model, options=None, providers=None, **_: real(model, options)\n"
    )
    table = f"[backends.cuda]\nkind = 'ort'\nprovider = 'CUDAExecutionProvider'\nenv.PYTHONPATH = '{tmp_path}'"
    (tmp_path / "opconform.toml").write_text(table)
    done = run(tmp_path, "--backend=cuda")
    assert (done.returncode, "its libraries do not load" in done.stdout + done.stderr) == (2, True)


def test_a_shard_that_was_cut_short_fails_a_merge_and_a_diff(tmp_path, capsys):
    whole = stored(tmp_path / "1", cell(), shard=(1, 2))
    cut = stored(tmp_path / "2", cell(op="Pad"), shard=(2, 2), complete=False)
    assert command(capsys, "merge", whole, cut, "--out", tmp_path / "out")[0] == 2
    assert command(capsys, "diff", whole, cut)[0] == 2
    assert [command(capsys, "diff", cut, whole, *more)[0] for more in ([], ["--strict"])] == [0, 2]


def test_a_merge_holds_strict_shards_to_it(tmp_path, capsys):
    shard = stored(tmp_path / "1", cell("pu"), shard=(1, 1), settings={"strict": True})
    assert command(capsys, "merge", shard, "--out", tmp_path / "out")[0] == 1


@pytest.mark.skipif(sys.platform == "win32", reason="sends a POSIX signal")
@pytest.mark.parametrize(("again", "status"), [(False, 0), (True, 2)])
def test_a_killed_judging_process_loses_no_cell(again, status, tmp_path):
    kill = f"({again} or not os.path.exists('killed')) and (open('killed', 'w'), os.kill(os.getppid(), 9))"
    kill = f"'PYTEST_XDIST_WORKER' in os.environ and os.environ['PYTEST_XDIST_WORKER_COUNT'] == '1' and {kill}"
    done = run(tmp_path, "-n1", "--backend=ort", f"--backend={adapter(tmp_path, 'fatal', kill)}")
    results = read_run(tmp_path / "out")
    assert (done.returncode, results.complete) == (status, not again), done.stdout
    assert [one.state for one in results.cells] == ["pass", "not run" if again else "pass"]


def test_a_second_command_into_one_folder_is_refused(tmp_path):
    save(tmp_path, GELU_MODEL), stored(tmp_path / "shard", cell(), shard=(1, 1))
    commands = [("run", "--op=Gelu"), ("audit", "model.onnx"), ("merge", "shard"), ("report", "shard")]
    with writing_to(tmp_path / "out"):
        for arguments in commands:
            done = opconform(*arguments, "--out=out", cwd=tmp_path)
            assert (done.returncode, "another run is writing" in done.stdout + done.stderr) == (2, True)
    assert list(Path(tmp_path / "out").iterdir()) == []


@pytest.mark.skipif(not hasattr(os, "geteuid"), reason="needs POSIX owners")
def test_another_users_configuration_is_refused_unless_it_is_named(tmp_path, monkeypatch, capsys):
    (tmp_path / "opconform.toml").write_text("[backends.mine]\nkind = 'ort'")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    monkeypatch.delenv("OPCONFORM_CONFIG", raising=False)
    monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)
    status, printed = command(capsys, "replay", "Gelu:0:0", "--backend=mine")
    assert (status, "belongs to another user" in printed) == (2, True)
    monkeypatch.setenv("OPCONFORM_CONFIG", str(tmp_path / "opconform.toml"))
    assert command(capsys, "replay", "Gelu:0:0", "--backend=mine")[0] == 0
