"""`--where`, `--like`, claims and a backend's own refusals."""

import json
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

from backends.claims import unclaimed_defaults
from backends.specs import resolve
from conformance.run.cell import CellJudge
from conformance.subsets import Subsets
from generators.conditions import from_text, unmet, within
from generators.drawing import draw_named, draw_profile, fingerprint
from generators.errors import InputError
from generators.recipes import input_sets
from generators.traits import traits
from reports.store import read_run
from tests.command import adapter, opconform
from tests.planted import Planted, right, scaled
from tests.reports.support import command

RARE = {
    "MatMulNBits": ["bits=2", "g_idx=present", "dtype=float16", "bias!=absent", "A.source=initializer"],
    "MultiHeadAttention": ["as many queries as heads = yes", "past_key=present", "query.dim0=1"],
    "FusedMatMul": ["A.rank=3,4", "B.rank!=2,1", "transBatchA==1", "A.last axis=8n", "shapes=symbolic"],
}


@pytest.mark.parametrize("op", RARE)
def test_a_rare_subset_gets_varied_cases_whose_names_replay(op):
    (conditions,) = Subsets([op], RARE[op]).of(op)
    drawn = list(draw_profile("small", op, 5, 70, [conditions]))
    assert len({tuple(recipe.picks.items()) for recipe, _ in drawn}) == 70
    for recipe, case in drawn:
        sets = input_sets(recipe, case)
        assert [unmet(conditions, traits(one)) for one in sets] == [()] * len(sets)
        assert [*map(fingerprint, input_sets(*draw_named(op, 5, recipe.name)))] == [*map(fingerprint, sets)]
    free = [name for name, count in drawn[0][0].offered.items() if count > 1]
    assert sum(len({recipe.picks.get(name) for recipe, _ in drawn}) > 1 for name in free) > 0.6 * len(free)


def test_a_repeat_is_no_example():
    zeros = [("X.values", ("zero",)), ("X.rank", ("1",)), ("X.size", ("1",))]
    drawn = [fingerprint(case) for _, case in draw_profile("small", "Gelu", 0, 1000, [tuple(zeros)])]
    assert 12 <= len(drawn) == len(set(drawn)) <= 32


@pytest.mark.parametrize(
    ("ops", "text", "message"),
    [
        (["Gelu"], "dtyp=float32", "did you mean dtype"),
        (["Gelu", "Pad"], "bits!=4", "no trait of the selected ops"),
        (["Gelu"], "X.dtype!=int8", "bfloat16, float16, float32, float64"),
        (["Pad"], "mode=wrapped", "constant, edge, reflect"),
        (["MatMulNBits"], "bits=5", "no case of MatMulNBits could be drawn where bits=5"),
        (["Gelu"], "dtype", "TRAIT=VALUE"),
        (["Gelu"], "dtype=float32,shapes=static", "repeat it for each trait"),
    ],
)
def test_a_wrong_condition_is_refused_with_the_real_ones(ops, text, message):
    with pytest.raises(InputError, match=message):
        Subsets(ops, [text]).check()


def test_ops_that_cannot_meet_a_condition_are_left_out():
    subsets = Subsets(["Gelu", "MatMulNBits"], ["bits=8"])
    assert (subsets.ops, len(subsets.notes())) == (["MatMulNBits"], 1)


def test_each_listed_trait_can_be_asked_for(capsys):
    listed = json.loads(command(capsys, "ops", "--traits", "qlinearadd", "--json")[1])
    assert listed["A.dtype"] == ["int8", "uint8"]
    for key, values in listed.items():
        assert all(Subsets(["QLinearAdd"], [f"{key}={value}"]).of("QLinearAdd") for value in values)


def test_a_smallest_case_stays_within_the_subset():
    conditions = (from_text("X.rank=3"), from_text("dtype=float64"))
    judge = CellJudge("Gelu", Planted(lambda case: scaled(right(case), 2)), subsets=[conditions])
    judge.judge(draw_profile("small", "Gelu", 0, 5, [conditions]))
    assert [finding.node for finding in judge.result().findings] == ["Gelu(X: float64[1,1,1]) -> Y"]


def test_like_takes_the_forms_of_a_models_nodes(tmp_path):
    weights = {"B": np.zeros((4096, 2, 128), np.uint8), "scales": np.ones((4096, 2), np.float16)}
    contrib = {"domain": "com.microsoft"}
    nodes = [
        helper.make_node("MatMulNBits", ["x", *weights], ["a"], K=256, N=4096, bits=8, block_size=128, **contrib),
        helper.make_node("Relu", ["a"], ["b"]),
        helper.make_node("QuickGelu", ["b"], ["c"], alpha=1.0, **contrib),
        helper.make_node("QuickGelu", ["c"], ["y"], **contrib),
    ]
    ends = [[helper.make_tensor_value_info(name, TensorProto.FLOAT16, [1, "n", None])] for name in "xy"]
    graph = helper.make_graph(nodes, "g", *ends, [numpy_helper.from_array(v, name) for name, v in weights.items()])
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save(helper.make_model(graph, opset_imports=opsets), tmp_path / "m.onnx")
    subsets = Subsets(["Gelu", "MatMulNBits", "QuickGelu"], [], str(tmp_path / "m.onnx"))

    def seen(op, *keys):
        return {tuple(map(traits(case).get, keys)) for _, case in draw_profile("small", op, 0, 20, subsets.of(op))}

    assert (subsets.ops, subsets.notes()) == (["MatMulNBits", "QuickGelu"], [])
    assert seen("QuickGelu", "dtype", "alpha") == {("float16", "set"), ("float16", "absent")}
    assert seen("MatMulNBits", "bits", "block_size", "A.rank", "bias", "B.source") == {
        ("8", "128", "3", "absent", "initializer")
    }
    assert len(seen("MatMulNBits", "K", "N")) > 10
    with pytest.raises(InputError, match="no contrib node of the selected ops"):
        Subsets(["Gelu"], [], str(tmp_path / "m.onnx"))


def configured(folder, defect, keys):
    adapter(folder, "gelu", defect)
    (folder / "opconform.toml").write_text(f'format = 1\n[backends.mine]\nadapter = "gelu.py"\n{keys}\n')


RANK_3 = "if x.ndim == 3: raise {}('rank 3 is for later')"


@pytest.mark.parametrize(
    ("raised", "keys", "status"),
    [
        ("RuntimeError", "", 1),
        ("RuntimeError", "refusals = ['rank \\d is for LATER']", 0),
        ("RuntimeError", "refusals = ['for later']\nclaims.Gelu = { dtype = 'float32' }", 1),
        ("NotImplementedError", "claims = { 'Gel*' = [{ X.rank = 9 }, { dtype = 'float32' }] }", 1),
        ("NotImplementedError", "claims.Gelu = { dtype = 'float32', X.rank = 'not 3' }", 0),
    ],
)
def test_a_refusal_fails_just_within_a_claim(tmp_path, raised, keys, status):
    configured(tmp_path, RANK_3.format(raised), keys)
    done = opconform("run", "--op=Gelu", "--backend=mine", "--examples=15", "--no-shrink", "--out=out", cwd=tmp_path)
    findings = read_run(tmp_path / "out").findings
    assert (done.returncode, [one.verdict for one in findings]) == (status, ["error"] * status)
    for finding in findings:
        repro = subprocess.run([sys.executable, tmp_path / "out" / finding.case / "repro.py"], capture_output=True)
        assert repro.returncode == 1


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ("claims.Gleu = {}", "did you mean Gelu"),
        ("claims.Gelu = { dtype = 'float' }", "claims.Gelu: `dtype` is never 'float'"),
        ("claims.Gelu = 'all'", "must be a table"),
        ("refusals = ['(']", "not a regular expression"),
    ],
)
def test_a_wrong_claim_is_refused(tmp_path, monkeypatch, keys, message):
    configured(tmp_path, "pass", keys)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=message):
        resolve("mine")


@pytest.mark.parametrize("workers", ["0", "2"])
def test_run_stops_early_filters_and_says_a_finding_at_once(tmp_path, workers):
    backend = adapter(tmp_path, "gelu", "y += 1")
    options = "--op=*Gelu", "--backend", backend, "--examples=4", "--junitxml=junit.xml", "-n", workers
    done = opconform("run", *options, "-x", "-k", "not Bias and not Ordered", cwd=tmp_path)
    assert done.returncode == 1
    assert 0 <= done.stdout.index("found: FastGelu on ") < done.stdout.index("FAILURES")
    names = [one.get("name") for one in ElementTree.parse(tmp_path / "junit.xml").iter("testcase")]
    assert len(names) == len(set(names)) == len(read_run(tmp_path / "opconform-out").cells)
    assert "Bias" not in "".join(names)
    assert workers != "0" or len(names) == 1


def test_real_cases_have_a_reach_of_their_own():
    Subsets(["MatMulNBits"], ["sizes=large", "K=4096"], real=True).check()
    with pytest.raises(InputError, match="no real case of QGemm"):
        Subsets(["QGemm"], ["alpha=0"], real=True).check()


def test_a_claim_of_a_default_alone_gets_a_warning(tmp_path, monkeypatch):
    configured(tmp_path, "pass", "claims.'com.microsoft::FusedMatMul' = { transA = 0, transB = [0, 'absent'] }")
    monkeypatch.chdir(tmp_path)
    assert ["omit `transA`" in text for text in unclaimed_defaults(resolve("mine"))] == [True]


def test_a_junit_file_that_cannot_be_written_is_refused_first(tmp_path):
    (tmp_path / "file").touch()
    done = opconform("run", "--op=Gelu", "--junitxml=file/junit.xml", cwd=tmp_path)
    assert (done.returncode, "cannot write --junitxml" in done.stderr) == (2, True)


def test_not_finite_is_a_value_and_no_negation():
    wanted, unwanted = from_text("X.values=not finite"), from_text("X.values!=not finite")
    for value in ("not finite", "ordinary"):
        found = {"X.values": value}
        assert [within([[one]], found) for one in (wanted, unwanted)] == [value == "not finite", value == "ordinary"]
