"""What the suite hands over is faithful, and what it takes in cannot lead it astray."""

import json
import os
import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

from backends.secrets import without_secrets
from backends.specs import resolve
from conformance.nightly.job import slim_down
from generators.case import Case, Input
from generators.folder import case_files, read_cases
from generators.model import to_model
from reports.records import AuditedNode, NodeVerdict
from reports.store import read_run, write_files
from tests.command import GELU, opconform
from tests.planted import Planted, right, scaled
from tests.reports.support import ROOT, cell, command, finding, stored
from tests.test_audit import audit, save, verdicts
from tests.test_triage import judge

CASE = ROOT / "tests/cases/QLinearAdd-truncates"
CONFIG = """
[backends.mine]
adapter = "mine.py"
settings = { mode = "hasty", api_key = "s3cr3t-one" }
env = { PYTHONPATH = "$BUILD", SCALE = "2", HF_TOKEN = "s3cr3t-two", PROXY = "http://me:s3cr3t-three@host.invalid" }
"""


def test_a_reproducer_has_the_environment_and_no_secret(tmp_path, monkeypatch):
    (tmp_path / "build").mkdir()
    (tmp_path / "build/my_runtime.py").touch()
    (tmp_path / "mine.py").write_text(
        GELU.format("y = y * np.float32(os.environ.get('SCALE', 1))") + "import my_runtime\nconfigure = len"
    )
    (tmp_path / "opconform.toml").write_text(CONFIG)
    monkeypatch.setenv("BUILD", str(tmp_path / "build"))
    assert opconform("run", "--op=Gelu", "--examples=2", "--backend=mine", "--out=out", cwd=tmp_path).returncode == 1
    assert [path for path in (tmp_path / "out").rglob("*.*") if b"s3cr3t" in path.read_bytes()] == []
    case = tmp_path / "out" / read_run(tmp_path / "out").findings[0].case
    assert all(text in (case / "report.md").read_text() for text in ('"SCALE": "2"', '"mode": "hasty"'))
    done = subprocess.run([sys.executable, case / "repro.py"], capture_output=True, text=True)
    assert (done.returncode, "are wrong" in done.stderr, "HF_TOKEN" in done.stderr) == (1, True, True)


def test_ordinary_settings_are_no_secrets():
    plain = {"properties": {"KEY_CACHE_PRECISION": "u8"}, "TOKENIZERS_PARALLELISM": "false", "max_tokens": 8}
    assert without_secrets(plain) == plain


def replayed(capsys, *arguments):
    status, printed = command(capsys, "replay", *arguments, "--json")
    return status, json.JSONDecoder().raw_decode(printed)[0]


def test_tensors_go_by_their_names(tmp_path, capsys):
    source = ROOT / "tests/cases/DynamicQuantizeLSTM-input-forget-ignored"
    data_set = shutil.copytree(source, tmp_path / "case") / "test_data_set_0"
    for stem in ("input", "output"):
        for old, new in ((1, 9), (2, 1), (9, 2)):
            (data_set / f"{stem}_{old}.pb").rename(data_set / f"{stem}_{new}.pb")
    assert replayed(capsys, tmp_path / "case", "--backend=recorded")[1][0]["verdict"] == "pass"


@pytest.mark.parametrize("name", ["add.prototxt", "model.textproto", "model.onnxtxt"])
@pytest.mark.filterwarnings("ignore:The onnxtxt format")
def test_a_model_in_text_form(name, tmp_path):
    folder = shutil.copytree(CASE, tmp_path / "case")
    onnx.save_model(onnx.load_model(folder / "model.onnx"), folder / name)
    (folder / "model.onnx").unlink()
    (folder / name).write_bytes(b"\xef\xbb\xbf" + (folder / name).read_bytes().replace(b"\n", b"\r\n"))
    assert right(read_cases(folder)[0])[0].tolist() == right(read_cases(CASE)[0])[0].tolist()


def attention(folder, slots, length, total, heads=1, sequence=1, declared=np.float32):
    token, cache = np.ones((1, sequence, 8), np.float32), np.ones((1, 1, slots, 8), np.float32)
    values = [np.tile(token, heads), token, token, cache, cache, np.int32([length]), np.int32([total])]
    inputs = tuple(Input(f"in{n}", value) for n, value in enumerate(values))
    case = Case("GroupQueryAttention", {"num_heads": heads, "kv_num_heads": 1}, inputs, ("y", "k", "v"))
    write_files(
        folder, case_files(to_model(case, [(np.dtype(declared), [None] * rank) for rank in (3, 4, 4)]), [case], [[]])
    )
    return folder


def test_bad_and_invalid_folders_cost_only_themselves(tmp_path, capsys):
    folders = [
        attention(tmp_path / "long", 8, 11, 8),
        tmp_path / "gone",
        attention(tmp_path / "type", 8, 3, 4, declared="f2"),
        CASE,
    ]
    status, rows = replayed(capsys, *folders, "--backend=ort")
    assert (status, [row["verdict"] for row in rows]) == (2, ["invalid", "invalid", "pass"])
    assert "seqlens_k" in rows[0]["cause"] and rows[1]["cause"] == "`output` must be declared as float32, not float16"
    assert command(capsys, "bisect", folders[0], "--good=ort@1.26.0", "--bad=ort")[0] == 2


def test_a_case_past_the_limit_is_refused(tmp_path, capsys):
    big = attention(tmp_path, 1_100_000, 1_099_999, 1_100_000, 32, 64)
    status, printed = command(capsys, "replay", big, "--backend=ort")
    assert (status, "too large to judge" in printed) == (2, True)


def test_an_audit_blames_no_runtime_for_an_invalid_node(tmp_path):
    text = """g (float[2, 5] x) => (float[2, 5] y, float[2, 5] z) {
        [bad] y = com.microsoft.BiasGelu(x, bias)
        [good] z = com.microsoft.Gelu(x)
    }"""
    status, run = audit(save(tmp_path, text))[0], read_run(tmp_path / "out")
    assert (status, run.nodes[0].verdicts["ort"].verdict, verdicts(run)["good"]) == (2, "invalid", "pass")
    assert not run.findings


def test_an_audit_survives_a_crash_between_its_nodes(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(
        "import os, onnxruntime as ort\n"
        "real = ort.InferenceSession\n"
        "read = lambda model: model if isinstance(model, bytes) else open(model, 'rb').read()\n"
        "ort.InferenceSession = lambda m, *a, **k: os.abort() if b'Softsign' in read(m) else real(m, *a, **k)\n"
    )
    text = """g (float[4] x) => (float[4] y) {
        [before] a = com.microsoft.Gelu(x)
        b = Softsign(a)
        [after] y = com.microsoft.Gelu(b)
    }"""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    status, run = audit(save(tmp_path / "model", text))
    assert (status, verdicts(run)["before"], verdicts(run)["b"]) == (1, "pass", "crash")
    assert "ONNX Runtime crashed" in verdicts(run)["after"]


def test_a_case_of_a_reduced_run_has_its_own_name(tmp_path, capsys):
    (tmp_path / "ops.config").write_text('com.microsoft;1;Gelu{"inputs": {"0": ["MLFloat16"]}}')
    opconform("run", "--ops-config=ops.config", "--examples=3", "--backend=ort", "--out=.", cwd=tmp_path)
    run = read_run(tmp_path)
    names = [run.case_name(run.cells[0], number) for number in range(3)]
    uses = [row["use"] for row in replayed(capsys, *names, "--backend=ort")[1]]
    assert uses == pytest.approx(run.cells[0].uses, rel=0.01)


def test_another_release_of_a_runtime_does_not_make_the_oracle_the_suspect():
    def twin(name):
        backend = Planted(lambda case: scaled(right(case), 2))
        backend.spec = resolve(name)
        return backend

    for other, suspect in (("ort@1.26.0", False), ("ort-wasm", False), ("openvino", True)):
        (found,) = judge(twin("ort"), "BiasGelu", 2, others=[twin(other)]).findings
        assert found.oracle_suspect == suspect


@pytest.fixture
def outside(tmp_path):
    if os.name == "nt":
        pytest.skip("needs symbolic links")
    return shutil.copytree(CASE, tmp_path / "outside/case")


@pytest.mark.parametrize("link", ["cases", "cases/case", "cases/case/model.onnx", "cases/case/test_data_set_0"])
def test_no_link_in_results_is_followed(link, outside, tmp_path, capsys):
    run = stored(tmp_path / "run", cell(), finding(case="cases/case", known=None), shard=(1, 1))
    shutil.copytree(CASE, run / "cases/case")
    shutil.rmtree(run / link) if (run / link).is_dir() else (run / link).unlink()
    (run / link).symlink_to(outside.parent / link.removeprefix("cases").lstrip("/"))
    for path in outside.rglob("*.*"):
        path.write_bytes(b"private")
    command(capsys, "report", run, "--out", tmp_path / "copies/site")
    command(capsys, "merge", run, "--out", tmp_path / "copies/whole")
    command(capsys, "draft", run, "--out", tmp_path / "copies/known.toml")
    assert [path for path in tmp_path.glob("copies/**/*.*") if path.read_bytes() == b"private"] == []
    slim_down(stored(run, cell(), finding(case="cases/case", known="a")))
    assert (outside / "model.onnx").exists()


def test_a_nodes_case_cannot_leave_the_folder(tmp_path, capsys):
    node = AuditedNode("n", "Gelu", {"ort": NodeVerdict("mismatch", case="../run/cases/x")})
    status, printed = command(
        capsys, "report", stored(tmp_path / "run", cell(), nodes=[node]), "--out", tmp_path / "site"
    )
    assert (status, "outside" in printed) == (2, True)


def test_the_nightly_job_refuses_a_history_with_a_link(outside, tmp_path):
    (tmp_path / "nightly/history").mkdir(parents=True)
    (tmp_path / "nightly/history/2026-03-01").symlink_to(outside)
    done = opconform("nightly", "nightly", "--no-upgrade", "--date=2026-03-01", "--op=Gelu", cwd=tmp_path)
    assert (done.returncode, (outside / "fixed").exists()) == (2, False)
