"""What a release stored opens in every later one. Each folder of samples is named after the commit that wrote it."""

import json
import shutil
from pathlib import Path

import msgspec
import pytest

from backends.specs import configured
from reports.store import read_run
from tests.reports.support import command, opconform

SAMPLES = Path(__file__).with_name("samples") / "2bab5dc"


@pytest.fixture(autouse=True)
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(SAMPLES, tmp_path / "stored"))
    monkeypatch.delenv("OPCONFORM_CONFIG", raising=False)


def is_within(old, new):
    if isinstance(old, dict):
        return all(key in new and is_within(value, new[key]) for key, value in old.items())
    if isinstance(old, list):
        return len(old) == len(new) and all(map(is_within, old, new))
    return old == new


@pytest.mark.parametrize("path", sorted(SAMPLES.parent.rglob("results.json")), ids=lambda path: path.parent.name)
def test_results_open_whole(path, capsys):
    assert is_within(json.loads(path.read_bytes()), {"format": 1, **msgspec.to_builtins(read_run(path))})
    assert command(capsys, "report", path, "--out", "site")[0] == 0
    assert command(capsys, "diff", path, path) == (0, "No change\n")


def test_a_run_replaces_the_report_of_an_earlier_release():
    done = opconform("run", "--op=Gelu", "--examples=3", "--backend=exact", "--out=run", cwd=Path.cwd())
    assert (done.returncode, "not written by opconform" in done.stdout) == (0, False)
    assert "No new finding" in Path("run/index.html").read_text(encoding="utf-8")


def test_shards_merge(capsys):
    assert command(capsys, "merge", "shard-1", "shard-2", "--out", "whole")[0] == 0
    assert [(cell.op, cell.passes) for cell in read_run(Path("whole")).cells] == [("Gelu", 2), ("QuickGelu", 2)]


def test_a_nightly_folder_takes_another_night():
    options = ["--date=2026-03-03", "--no-upgrade", "--op=Gelu", "--examples=2", "--backend=exact"]
    done = opconform("nightly", "nightly", *options, cwd=Path.cwd())
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 runs in the history" in Path("nightly/site/index.html").read_text(encoding="utf-8")


def test_a_draft_still_excuses_its_fault():
    options = ["--op=Gelu", "--examples=3", "--backend=approximate", "--known=draft/known.toml", "--out=again"]
    assert opconform("run", *options, cwd=Path.cwd()).returncode == 0
    assert [finding.known for finding in read_run(Path("again")).findings] == ["gelu-Gelu-18c3a5"]


def test_the_configuration_means_what_it_meant():
    _, approximate, half, tuned = configured().values()
    assert (approximate.settings, approximate.environment) == ({"approximate": True}, {"MODE": "fast"})
    assert (approximate.kind, approximate.memory_limit_mb) == ("gelu", 1000)
    assert half.settings == {"properties": {"INFERENCE_PRECISION_HINT": "f16", "NUM_STREAMS": 1}}
    assert half.grants == {"DynamicQuantize*": ("half a step per activation",)}
    assert half.known == (Path.cwd() / "draft/known.toml",)
    assert tuned.settings == {"optimization": "all", "threads": 2, "session_options": {"mlas.use_lut_gemm": 1}}


@pytest.mark.parametrize("run", ["run", "audit"])
def test_a_findings_folder_replays(run, capsys):
    (finding,) = read_run(Path(run)).findings
    status, printed = command(capsys, "replay", Path(run, finding.case), "--backend=approximate", "--json")
    assert (status, json.loads(printed)[0]["cause"]) == (1, finding.cause)
    assert command(capsys, "replay", Path(run, finding.case), "--backend=exact", "--backend=recorded")[0] == 0


def test_a_case_keeps_its_name(capsys):
    assert command(capsys, "replay", "generated/BiasGelu-0-0000", "--backend=recorded")[0] == 0
    rows = json.loads(command(capsys, "replay", "generated/BiasGelu-0-0000", "BiasGelu:0:0", "--json")[1])
    assert [row["readings"] for row in rows if row["backend"] == "ort"] == [rows[0]["readings"]] * 2
