"""The command and the pytest suite from the outside, on real worker processes."""

import json
import shutil
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from conformance.cli import main
from conformance.ops import select_ops
from generators.folder import read_tensor
from tests.command import adapter, opconform, results

ROOT = Path(__file__).parents[1]
CASE = ROOT / "tests/cases/QLinearAdd-truncates"

DEFECTS = {
    "right": ("print('noise'); os.write(1, b'more noise')", "pass"),
    "subtle": ("y = np.asarray(y * np.float32(1.0001))", "mismatch"),
    "shape": ("y = y[None]", "mismatch"),
    "dtype": ("y = y.astype(np.float64)", "mismatch"),
    "nothing": ("return []", "mismatch"),
    "rubbish": ("return {'y': y}", "error"),
    "abort": ("x.ndim == 4 and os.abort()", "crash"),
    "hang": ("x.ndim == 4 and time.sleep(600)", "timeout"),
    "huge": ("y = y if x.ndim < 4 else np.ones(2**21, np.float32)", "error"),
    "refuses": ("raise NotImplementedError('not today')", "unsupported"),
}


@pytest.mark.parametrize("name", DEFECTS)
def test_a_wrong_adapter_gets_its_verdict(name, tmp_path):
    """In a folder with a `backends` package and pytest settings of its own, as users' repositories have."""
    defect, verdict = DEFECTS[name]
    for package in ("backends", "generators"):
        (tmp_path / package).mkdir()
        (tmp_path / package / "__init__.py").write_text("raise ImportError('the wrong package')")
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-flag")
    (tmp_path / "out").mkdir()
    (tmp_path / "out/notes.txt").write_text("mine")
    adapter(tmp_path, name, defect)
    arguments = ["--op", "gelu", "--backend", f"{name}.py", "--examples", 12, "--out", "out"]
    timeout = 1 if name == "hang" else 60
    done = opconform("run", "-n", int(name == "subtle"), *arguments, "--case-timeout", timeout, cwd=tmp_path)

    assert done.returncode == (verdict not in ("pass", "unsupported")), done.stdout + done.stderr
    assert "Traceback" not in done.stdout + done.stderr
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    run = results(tmp_path / "out")
    (cell,) = run["cells"]
    assert (run["format"], cell["backend"], sum(cell["counts"].values())) == (1, f"{name}.py", 12)
    assert cell["counts"][verdict] > 0
    assert [finding["verdict"] for finding in run["findings"]] == [verdict] * done.returncode
    if verdict in ("crash", "timeout"):
        assert cell["counts"]["pass"] > 0
        assert run["findings"][0]["cause"].startswith(verdict)
    for finding in run["findings"]:
        case = tmp_path / "out" / finding["case"]
        assert "opconform replay" in done.stdout
        assert main(["replay", str(case), "--backend", str(tmp_path / f"{name}.py"), f"--case-timeout={timeout}"]) == 1
        assert subprocess.run([sys.executable, "-I", case / "repro.py"], capture_output=True).returncode != 0
        shutil.copy(adapter(tmp_path, "mended"), case / "adapter.py")
        assert subprocess.run([sys.executable, "-I", case / "repro.py"], capture_output=True).returncode == 0
        assert finding["node"] in (case / "report.md").read_text()


def test_pytest_items_pass_skip_xfail_and_fail(tmp_path):
    excused = adapter(tmp_path, "excused", "y = y[None]")
    common = ["--op", "Gelu", "--examples", 6, "--out", tmp_path / "out"]
    assert opconform("run", "-n", 0, *common, "--backend", excused, cwd=tmp_path).returncode == 1
    assert main(["draft", str(tmp_path / "out"), "--out", str(tmp_path / "known.toml")]) == 0

    names = {"right": "right", "refuses": "refuses", "shape": "shape", "unselected": "right"}
    backends = [excused, *(adapter(tmp_path, name, DEFECTS[defect][0]) for name, defect in names.items())]
    arguments = [*common, f"--known={tmp_path / 'known.toml'}", *(f"--backend={path}" for path in backends)]
    arguments += ["-n", 2, "-k", "not unselected.py", f"--junitxml={tmp_path / 'junit.xml'}"]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "conformance", *map(str, arguments)], cwd=ROOT, capture_output=True
    )
    assert done.returncode == 1
    items = ElementTree.parse(tmp_path / "junit.xml").iter("testcase")
    outcomes = {Path(item.get("name")).stem: [child.get("type", child.tag) for child in item] for item in items}
    assert outcomes == {"right": [], "refuses": ["pytest.skip"], "excused": ["pytest.xfail"], "shape": ["failure"]}
    assert b"unsupported: " in (tmp_path / "junit.xml").read_bytes()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--op", "Gleu"], "did you mean Gelu"),
        (["--op", "EPContext"], "is exempt"),
        (["--backend", "openvion"], "did you mean openvino"),
        (["--backend", "broken.py"], "no_such_runtime"),
        (["--out", "broken.py/out"], "cannot write to --out"),
        (["--known", "absent.toml"], "absent.toml"),
        (["--examples", "0"], "above 0"),
    ],
)
def test_bad_input_to_a_run_is_one_line(arguments, message, tmp_path):
    (tmp_path / "broken.py").write_text("import no_such_runtime")
    done = opconform("run", *arguments, cwd=tmp_path)
    (line,) = (done.stdout + done.stderr).strip().splitlines()
    assert done.returncode == 2
    assert message in line


def test_names_of_an_op():
    assert select_ops(["com.microsoft::Gelu", "com.microsoft.Gelu", "gelu"]) == ["Gelu"]
    assert {"BiasGelu", "Gelu"} < set(select_ops(["*gelu"]))


def write_tensor(path, array):
    path.write_bytes(numpy_helper.from_array(np.asarray(array)).SerializeToString())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda case: shutil.rmtree(case), "does not exist"),
        (lambda case: (case / "model.onnx").unlink(), "model.onnx is missing"),
        (lambda case: (case / "model.onnx").write_bytes(b""), "has no node"),
        (lambda case: (case / "model.onnx").write_bytes((CASE / "model.onnx").read_bytes()[:99]), "is damaged"),
        (lambda case: (case / "test_data_set_0/input_1.pb").unlink(), "input_1.pb is missing"),
        (lambda case: (case / "test_data_set_0/input_0.pb").write_bytes(b"text"), "input_0.pb is damaged"),
        (lambda case: (case / "test_data_set_0/input_0.pb").write_bytes(b""), "input_0.pb is damaged"),
        (lambda case: write_tensor(case / "test_data_set_0/input_0.pb", np.zeros(5)), "is float64"),
        (lambda case: write_tensor(case / "test_data_set_0/input_0.pb", np.zeros(4, np.uint8)), "has shape [4]"),
    ],
)
def test_a_damaged_case_folder_is_one_line(damage, message, tmp_path, capsys):
    damage(shutil.copytree(CASE, tmp_path / "case"))
    assert main(["replay", str(CASE), str(tmp_path / "case")]) == 2
    printed = capsys.readouterr()
    (line,) = printed.err.splitlines()
    assert message in line
    assert "ort: pass" in printed.out  # the good folder is judged all the same


def replayed(capsys, *arguments):
    capsys.readouterr()
    status = main(["replay", *map(str, arguments), "--json"])
    return status, json.loads(capsys.readouterr().out)


def test_each_runtime_matches_its_own_reading_of_the_lstm_vector(shared, tmp_path, capsys):
    vector = shared / "vectors/DynamicQuantizeLSTM-forward"
    status, rows = replayed(capsys, vector)
    assert status == 0
    assert [row["reading"] for row in rows] == ["quantized activations; one range for `X`", "float activations"]
    assert rows[0]["noise"] == pytest.approx(1.4e-3, rel=0.05)

    for runtime in ("ort", "openvino"):
        source = (ROOT / f"backends/adapters/{runtime}.py").read_text(encoding="utf-8")
        wrapper = "load = lambda model, load=load: lambda x: load(model)(x | {'W_scale': x['W_scale'] * 1.004})"
        (tmp_path / "off.py").write_text(f"{source}\n{wrapper}", encoding="utf-8")
        status, (row,) = replayed(capsys, vector, "--backend", tmp_path / "off.py")
        assert (status, row["verdict"]) == (1, "mismatch")


def test_generated_cases_judge_recorded_outputs(tmp_path, capsys):
    command = ["generate", "--op", "BiasGelu", "--examples", "3", "--out", str(tmp_path)]
    assert main(command) == main(command) == 0
    folders = sorted(tmp_path.iterdir())
    onnx.checker.check_model(folders[0] / "model.onnx")
    output, allowance = (read_tensor(folders[0] / f"test_data_set_0/{name}_0.pb") for name in ("output", "allowance"))
    write_tensor(folders[0] / "test_data_set_0/output_0.pb", (output + 3 * allowance).astype(output.dtype) * 2)
    (folders[1] / "test_data_set_0/output_0.pb").unlink()

    status, rows = replayed(capsys, *folders, "--backend", "recorded")
    assert (status, [row["cause"] for row in rows]) == (1, ["wrong values in `C`", "`C` is missing", None])
    assert allowance.shape == output.shape
    assert main(command) == 2  # it would overwrite the recorded outputs


def test_ops_shows_a_schema_that_the_suite_lacks_as_missing(monkeypatch, capsys):
    monkeypatch.setattr("conformance.commands.ops._LIST_SCHEMAS", "print('Gelu Novelty')")
    assert main(["ops", "--json"]) == 0
    statuses = {row["op"]: row["status"] for row in json.loads(capsys.readouterr().out)}
    assert [statuses[op] for op in ("Gelu", "Snpe", "Novelty")] == ["confirmed", "exempt", "missing"]


def test_a_built_in_adapter_travels_with_its_helpers(tmp_path):
    source = (ROOT / "backends/adapters/ort.py").read_text(encoding="utf-8")
    wrapper = "load = lambda model, load=load: lambda x: [2 * y for y in load(model)(x)]"
    (tmp_path / "doubled.py").write_text(f"{source}\n{wrapper}", encoding="utf-8")
    assert (
        opconform("run", "--op=Gelu", "--examples=2", "--backend=doubled.py", "--out=.", cwd=tmp_path).returncode == 1
    )
    case = tmp_path / results(tmp_path)["findings"][0]["case"]
    done = subprocess.run([sys.executable, "-I", case / "repro.py"], capture_output=True, text=True)
    assert (done.returncode, "are wrong" in done.stderr) == (1, True)
