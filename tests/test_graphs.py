"""Graphs: the patterns, their validity, and the blame for a fusion."""

import json
from collections import Counter

import numpy as np
import onnx
import pytest

import opconform as api
from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend, Outcome
from backends.specs import resolve
from backends.worker_process import Optimiser
from conformance.check.blame import blame
from conformance.check.verdict import Checker
from conformance.known.entries import matching
from conformance.known.load import load_known
from generators.case import Input
from generators.drawing import draw_graphs
from generators.folder import read_cases
from generators.graphs.case import GraphCase
from generators.graphs.mutations import KINDS
from generators.graphs.patterns import PATTERNS
from generators.graphs.walk import walk
from generators.traits import traits
from tests.command import opconform, results


@pytest.fixture(scope="module")
def deployed():
    with Backend(resolve("ort-default"), 60) as backend:
        yield backend


@pytest.fixture(scope="module")
def faults_of_kernels():
    """Those that show in a graph with the optimiser off too."""
    return [one for one in load_known() if (one.backend, one.suite) == ("ort-default", "fusions") and not one.by]


@pytest.fixture(scope="module")
def optimisers(deployed):
    with Backend(resolve("onnxscript"), 60) as script, Backend(resolve("ort-transformers"), 60) as transformers:
        yield {"ort-default": deployed, "onnxscript": script, "ort-transformers": transformers}


@pytest.mark.parametrize("op", PATTERNS)
def test_a_pattern_is_valid_is_right_unfused_and_fuses(op, runtimes, optimisers, faults_of_kernels):
    cases = [case for _, case in (*draw_graphs(op, 0, 8), *draw_graphs(op, 0, 2, start=len(walk(op, 0))))]
    for case in cases:
        onnx.checker.check_model(case.proto, full_check=True)
    plain = [Checker(runtimes["ort"]).check([case]) for case in cases]
    of_kernels = [one for one in faults_of_kernels if one.is_about(op)]
    causes = ((cause, traits(one.case)) for one in plain for cause in one.causes)
    assert [cause for cause, facts in causes if not matching(of_kernels, cause, facts)] == []
    assert sum(one.verdict == "pass" for one in plain) >= 6
    # Near misses start from the first graph, so that very one must be fused, and rightly.
    fused = Checker(optimisers[PATTERNS[op].fused_by]).check(cases[:1])
    before, after = Counter(node.op_type for node in cases[0].nodes), Counter(fused.outcome.execution.split(", "))
    assert fused.verdict == "pass" and PATTERNS[op].shows_in(before, after)
    assert not PATTERNS[op].shows_in(before, before)


def test_an_axis_that_is_reduced_twice_is_invalid():
    body = "g (float[3] x) => (float[1] y) { mean = ReduceMean<axes=[0, -1]>(x) y = Neg(mean) }"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {body}')
    with pytest.raises(ValueError, match="named twice"):
        api.expected(model, {"x": np.ones(3, np.float32)})


@pytest.mark.parametrize(("precision", "step"), [("bfloat16 storage", 2**-7), ("float16 storage", 2**-10)])
def test_a_narrower_precision_rounds_a_graphs_inputs_and_weights_too(precision, step):
    weight = 1 + 0.49 * step  # which that precision takes for 1
    body = f"g (float[2] x) => (float[2] y) <float[2] w = {{{weight}, 1}}> {{ d = Sub(x, w) y = Neg(d) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {body}')
    given = Input("x", np.float32([1, weight]))
    case = GraphCase("Gelu", {}, (given,), ("y",), model=model.SerializeToString())
    [tight], [narrow] = evaluate(case).outputs, evaluate(case, precision=precision).outputs
    assert (tight.allowance < np.abs(tight.value)).all()
    assert (narrow.allowance >= np.abs(narrow.value)).all()


def test_every_kind_of_mutation_is_drawn():
    drawn = {step.kind for op in ("QGemm", "Gelu", "QLinearSoftmax") for step in walk(op, 0)}
    assert set(KINDS) <= drawn


def test_other_peoples_fusion_bugs_fail_only_where_they_should(shared, runtimes, deployed):
    folders = sorted(shared.glob("cases/fusion/*/"))
    for folder in folders:
        about, cases = json.loads((folder / "about.json").read_bytes()), read_cases(folder)
        assert Checker(runtimes["ort"]).check(cases).verdict == "pass", folder.name
        today = Checker(deployed).check(cases)
        is_wrong_today = about["fails_on"] == "ort@1.32.0" and about["how"] != "by design"
        assert bool(today.causes) == is_wrong_today, folder.name
        if about["fails_on"] != "ort@1.32.0":
            with Backend(resolve(about["fails_on"].replace("ort", "ort-default")), 60) as old:
                assert Checker(old).check(cases).causes, folder.name
    assert folders


def test_a_finding_names_its_pass_and_becomes_a_known_one(tmp_path):
    run = "run", "--suite=fusions", "--op=QLinearConcat", "--backend=ort-default", "--examples=30", "-n0"
    assert opconform(*run, "--no-known", "--out=new", cwd=tmp_path).returncode == 1
    (finding,), (cell,) = results(tmp_path / "new")["findings"], results(tmp_path / "new")["cells"]
    assert finding["verdict"] == "error" and 0 < cell["fused"] < 30
    assert "it passes" in finding["fusion"] and "QDQSelectorActionTransformer causes the failure" in finding["fusion"]
    assert opconform("draft", "new", "--out=known.toml", cwd=tmp_path).returncode == 0
    assert 'by = "QDQSelectorActionTransformer"' in (tmp_path / "known.toml").read_text()
    assert opconform(*run, "--known=known.toml", cwd=tmp_path).returncode == 0
    case = tmp_path / "new" / finding["case"]
    assert [
        opconform("replay", case, f"--backend={one}", cwd=tmp_path).returncode for one in ("ort", "ort-default")
    ] == [0, 1]
    assert opconform("export", case, "--format=pytest", "--backend=ort", "--out=py", cwd=tmp_path).returncode == 0
    assert "takes one node" in opconform("export", case, "--format=optester", "--out=cpp", cwd=tmp_path).stderr


def test_a_pattern_that_is_never_fused_is_no_pass(tmp_path):
    done = opconform(
        "run", "--suite=fusions", "--op=Gelu", "--backend=ort", "--examples=5", "-n0", "--strict", cwd=tmp_path
    )
    assert done.returncode == 1 and "never fused" in done.stdout


@pytest.mark.parametrize(("repeats", "by"), [(True, "Second"), (False, "")])
def test_a_failure_by_chance_of_the_same_nodes_is_laid_to_no_pass(repeats, by):
    def outcome(value):
        return Outcome("ran", [[np.float32([value])]], "run", execution="ScatterND")

    def rerun(off=False, without=()):
        is_right = off or "Second" in without
        return ("pass", outcome(0)) if is_right else ("mismatch", outcome(1 if repeats else 2))

    assert blame(Optimiser(["First", "Second"], "", "with it off"), outcome(1), "mismatch", rerun).by == by


@pytest.mark.parametrize(("plain", "by"), [("pass", "Second"), ("mismatch", "Second"), ("unsupported", "")])
def test_a_refusal_is_laid_to_a_pass_if_the_graph_runs_without_that(plain, by):
    def rerun(off=False, without=()):
        verdict = plain if off or "Second" in without else "unsupported"
        return verdict, Outcome("unsupported" if verdict == "unsupported" else "ran", [], "load", execution=verdict)

    found = blame(Optimiser(["First", "Second", "Third"], "", "with it off"), rerun()[1], "unsupported", rerun)
    assert found.by == by and ("it passes" in found.words) == (plain == "pass")


@pytest.mark.parametrize("rate", [0.08, 0.3, 0.9])
@pytest.mark.parametrize("racy_pass", ["", "Second"])
def test_a_race_is_laid_to_a_pass_only_if_it_never_comes_without_that(rate, racy_pass):
    passes, rng = ["First", "Second", "Third"], np.random.default_rng(0)

    def rerun(off=False, without=()):
        can_come = not racy_pass or not (off or racy_pass in without)
        return "mismatch" if can_come and rng.random() < rate else "pass", Outcome("ran", [], "run", execution=f"{off}")

    optimiser = Optimiser(passes, "", "with it off")
    blamed = {blame(optimiser, rerun()[1], "mismatch", rerun, comes_and_goes=True).by for _ in range(30)}
    assert blamed == {racy_pass} or (rate < 0.1 and blamed <= {racy_pass, ""})
