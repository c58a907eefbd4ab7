"""Whole models in a user's own CI: `opconform.compare`, `compare --junitxml` and the nightly job."""

import json
import pickle
import sys
import tempfile
from dataclasses import asdict
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest

from conformance.cli import main
from conformance.nightly.job import Nightly, _finishes
from opconform import compare
from reports.junit import write_junit
from reports.records import BlamedNode, ModelComparison, Run
from reports.store import read_run

HEADER = '<ir_version: 10, opset_import: ["": 18]>'
MODEL = onnx.parser.parse_model(HEADER + "g (float[n, 4] x) => (float[n, 4] y) { t = Relu(x) [last] y = Tanh(t) }")
X = np.float32([[1, 2, 0.5, -1]])
GREEN = '<?xml version="1.0"?><testsuites><testsuite><testcase name="ort"/></testsuite></testsuites>'
DOUBLING_ADAPTER = """
import onnxruntime

def load(model):
    session = onnxruntime.InferenceSession(model)
    factors = [2 if output.name == "y" and b"Tanh" in model else 1 for output in session.get_outputs()]
    return lambda inputs: [factor * y for factor, y in zip(factors, session.run(None, inputs))]
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The working folder, which also takes the temporary files."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    onnx.save_model(MODEL, "model.onnx")
    return tmp_path


def outcomes(path):
    return {case.get("name"): case[0] for case in ElementTree.parse(path).iter("testcase")}


def test_a_right_model_agrees_and_leaves_nothing_behind(folder, capfd):
    np.savez("in.npz", x=-X)
    result = compare(MODEL, inputs=[{"x": X}, "in.npz"])
    assert result.verdict == "agrees", result
    assert result.outputs[0].name == result["outputs"][0]["name"] == "y"
    assert repr(result).startswith("ort-default: agrees") and str(pickle.loads(pickle.dumps(result))) == repr(result)
    assert json.loads(json.dumps(result)).keys() == asdict(ModelComparison("", "")).keys()
    assert (capfd.readouterr().out, sorted(path.name for path in folder.iterdir())) == ("", ["in.npz", "model.onnx"])


@pytest.mark.parametrize("out", [None, "kept"])
def test_a_wrong_node_has_a_case_only_where_a_folder_keeps_it(out, folder):
    (folder / "doubling.py").write_text(DOUBLING_ADAPTER)
    result = compare("model.onnx", folder / "doubling.py", {"x": X}, out=out)
    assert (result.verdict, result.nodes[0].name) == ("differs", "last"), result
    assert bool(result.nodes[0].case) == ("replay" in str(result)) == bool(out)
    if out:
        assert (folder / out / result.nodes[0].case / "model.onnx").is_file()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": b"text"}, "^`model` is not an ONNX model"),
        ({"model": "absent.onnx"}, "cannot read absent.onnx"),
        ({"model": None}, "must be a path"),
        ({"backend": "no-such-runtime"}, "no-such-runtime"),
        ({"backend": ["ort", "openvino"]}, "one backend"),
        ({"inputs": {"z": X}}, "no input 'z'"),
        ({"inputs": [X]}, "must be a dict"),
        ({"inputs": []}, "at least one"),
        ({"max_error": float("nan")}, "above 0"),
        ({"out": "model.onnx"}, "model.onnx"),
    ],
)
def test_bad_input_is_a_value_error(arguments, message):
    with pytest.raises(ValueError, match=message):
        compare(**{"model": MODEL.SerializeToString()} | arguments)


def test_a_model_with_external_data_needs_its_path():
    model = onnx.load_model("model.onnx")
    model.graph.initializer.append(onnx.numpy_helper.from_array(X, "w"))
    onnx.save_model(model, "external.onnx", save_as_external_data=True, size_threshold=0)
    with pytest.raises(ValueError, match="give its path"):
        compare(model)


def test_each_verdict_has_its_outcome_in_valid_xml(folder):
    odd = "<a>&\x00\x1b\ufffe\ud800é"
    verdicts = ("agrees", "fails", "differs", "imprecise", "inconclusive")
    rows = [ModelComparison(verdict, verdict, nodes=[BlamedNode(odd, "Add", odd)]) for verdict in verdicts]
    rows += [
        ModelComparison(f"accepted {verdict}", verdict, nodes=[BlamedNode("n", "Add", "wrong", accepted=True)])
        for verdict in ("differs", "inconclusive")
    ]
    write_junit(folder / "a/b/junit.xml", Run(settings={"model": odd}, comparisons=rows), Path("out"))
    found = outcomes("a/b/junit.xml")
    assert [one.tag for one in found.values()] == ["system-out", *["failure"] * 3, "error", "failure", "error"]
    assert r"<a>&\x00\x1b\ufffe\ud800é (Add)" in found["differs"].text
    assert found["differs"].get("message").startswith("differs: differs")
    suite = ElementTree.parse("a/b/junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors", "skipped")] == ["7", "4", "2", "0"]


def test_an_inconclusive_model_is_an_error_in_junit_and_a_finished_night(folder):
    onnx.save_model(onnx.parser.parse_model(HEADER + "g (float[0] x) => (float[0] y) { y = Neg(x) }"), "empty.onnx")
    arguments = ["compare", "empty.onnx", "--backend=ort", "--junitxml=reports/junit.xml"]
    out = folder / "nights/history/2026-03-01/model-empty"
    assert _finishes(Path(sys.executable), arguments, out)
    assert (read_run(out).status, outcomes("reports/junit.xml")["ort"].attrib["type"]) == (2, "inconclusive")
    Nightly(folder / "nights").publish("2026-03-01", ["model-empty"], problems := [])
    assert not problems and "inconclusive on ort" in (folder / "nights/summary.md").read_text(encoding="utf-8")
    assert not _finishes(Path(sys.executable), [*arguments, "--inputs=absent.npz"], out)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent.onnx"], "cannot read absent.onnx"),
        (["model.onnx", "--max-error=5%"], "not a number above 0"),
        (["model.onnx", "--unknown"], "unrecognized arguments: --unknown"),
        ([], "required: MODEL"),
    ],
)
def test_bad_input_replaces_an_earlier_junit_file(arguments, message, folder):
    (folder / "junit.xml").write_text(GREEN)
    assert main(["compare", *arguments, "--junitxml", "junit.xml"]) == 2
    (outcome,) = outcomes("junit.xml").values()
    assert outcome.tag == "error" and message in outcome.text


def test_an_interrupted_command_replaces_an_earlier_junit_file(folder, monkeypatch):
    def interrupted(options):
        raise KeyboardInterrupt

    monkeypatch.setattr("conformance.compare.run.compare", interrupted)
    (folder / "junit.xml").write_text(GREEN)
    assert main(["compare", "model.onnx", "--junitxml=junit.xml"]) == 130
    assert [one.tag for one in outcomes("junit.xml").values()] == ["error"]


def test_a_model_is_not_overwritten_by_a_junit_file(capsys):
    assert main(["compare", "--junitxml", "model.onnx"]) == 2
    assert "is not a JUnit file" in capsys.readouterr().err and onnx.load_model("model.onnx") == MODEL
