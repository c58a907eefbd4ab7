"""A first run on a runtime that the suite does not know: ONNX Runtime behind an adapter that has quirks."""

import tomllib
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from packaging.specifiers import SpecifierSet

from backends.oracle.driver.evaluation import evaluate
from conformance.check.causes import Cause
from conformance.check.execute import Execution, model_of
from conformance.known.draft import _with_both_faces_of_garbage, draft_known
from conformance.known.entries import KnownFinding
from conformance.known.load import read_known
from conformance.limits import probes
from conformance.limits.claims import learn_claims
from conformance.limits.limits import Limits
from conformance.rules import rule_of
from conformance.triage.classify import Classifier
from conformance.triage.shared import shared_causes
from generators.case import Case, Input
from generators.choices import Recipe
from generators.conditions import within
from generators.drawing import draw_cases
from generators.recipes import build, input_sets
from generators.schema import schemas
from generators.trait_values import check_condition
from generators.traits import traits
from reports.records import Lack, by_cause
from reports.store import read_run
from tests.command import opconform, results
from tests.planted import Planted, right
from tests.reports.support import stored

ADAPTER = """
import os
import numpy as np
import onnx
import onnxruntime as ort

def load(model):
    graph = onnx.load_model_from_string(model).graph
    node, op = graph.node[0], graph.node[0].op_type
    sizes = [size for info in (*graph.input, *graph.output) for size in info.type.tensor_type.shape.dim]
    symbolic = any(size.dim_param for size in sizes)
    if any(info.type.tensor_type.elem_type in (10, 11, 16) for info in graph.output) and {only_float32}:
        raise NotImplementedError("float32 only")
    {at_load}
    options = ort.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    try:
        session = ort.InferenceSession(model, options)
    except Exception:
        raise NotImplementedError("no kernel") from None
    calls = []

    def run(inputs):
        calls.append([value.shape for value in inputs.values()])
        try:
            outputs = session.run(None, inputs)
        except Exception:
            raise NotImplementedError("no binding") from None
        {at_run}
        return outputs
    return run
"""
GELUS = "--op=Gelu", "--op=BiasGelu", "--op=QuickGelu"


def write(folder, at_load="pass", at_run="pass", only_float32=True):
    (folder / "mine.py").write_text(ADAPTER.format(at_load=at_load, at_run=at_run, only_float32=only_float32))


def run(folder, *more):
    return opconform("run", "-n0", "--backend=mine.py", "--profile=small", "--examples=25", *more, cwd=folder)


def drafted(folder):
    assert opconform("draft", "opconform-out", "--out", "known.toml", cwd=folder).returncode == 0
    return tomllib.loads((folder / "known.toml").read_text())


def faulty_lacks(found):
    return [lack["feature"] for lack in found["backends"]["mine.py"]["lacks"] if lack["verdict"] != "unsupported"]


def test_every_probe_is_a_valid_model():
    for question in probes.questions():
        assert question.probes, question.feature
        for probe in (probe for pair in question.probes for probe in pair):
            onnx.checker.check_model(probe.model, full_check=True)


@pytest.mark.parametrize(
    ("at_run", "said"), [("raise OSError(f'{op}: clang not found')", "clang not found"), ("os.abort()", "crash at run")]
)
def test_a_backend_that_fails_on_everything_stops_the_run_once(tmp_path, at_run, said):
    write(tmp_path, at_run=at_run)
    done = run(tmp_path, *GELUS)
    assert done.returncode == 2
    assert (done.stdout + done.stderr).count(said) == 1
    assert "a plain Add" in done.stdout + done.stderr


def test_an_adapter_for_one_op_may_fail_a_plain_add(tmp_path):
    write(tmp_path, at_load="if op != 'Gelu': raise ValueError('list.remove(x): x not in list')")
    assert run(tmp_path, "--op=Gelu").returncode == 0


def test_one_message_in_several_ops_is_one_finding(tmp_path):
    quoting = "f'{op} node {node.name!r}: no plan for {node.input[0]} of {outputs[0].shape}'"
    write(tmp_path, at_run=f"if outputs[0].ndim == 3: raise RuntimeError({quoting})")
    done = run(tmp_path, *GELUS)
    (finding,) = results(tmp_path / "opconform-out")["findings"]
    assert {finding["op"], *(one["op"] for one in finding["elsewhere"])} == {"Gelu", "BiasGelu", "QuickGelu"}
    assert done.returncode == 1 and "1 new findings" in done.stdout
    assert len(read_run(tmp_path / "opconform-out").findings) == 3
    drafted(tmp_path)
    assert run(tmp_path, *GELUS, "--known=known.toml").returncode == 0


def test_optional_outputs_that_are_never_computed_are_one_finding(tmp_path):
    statistics = (
        "[one * 0 + 7 if info.name in ('mean', 'inv_std_var') else one for one, info in zip(outputs, graph.output)]"
    )
    write(tmp_path, at_run=f"outputs = {statistics}")
    run(tmp_path, "--op=SkipLayerNormalization", "--examples=60")
    groups = by_cause(read_run(tmp_path / "opconform-out").findings)
    assert [sorted(one.cause for one in group) for group in groups if "mean" in str([one.cause for one in group])] == [
        ["wrong values in `inv_std_var`", "wrong values in `mean`"]
    ]


@pytest.mark.parametrize(
    ("triggers", "are_one"),
    [
        ([{"direction": "reverse", "X.dim0": "many"}, {"direction": "bidirectional", "X.size": "many"}], True),
        ([{"direction": "reverse", "X.dim0": "many"}, {"direction": "reverse", "P": "present"}], False),
        ([{"X.dim0": "1", "B": "present"}, {"X.dim0": "many", "P": "present"}], False),
    ],
)
def test_wrong_values_that_need_two_values_of_one_attribute_are_one_finding(triggers, are_one):
    classified = SimpleNamespace(result=SimpleNamespace(case=build(Recipe("DynamicQuantizeLSTM", 0, {}))[1]))
    cause = Cause("mismatch", "wrong values in `Y`", ("Y",))
    faults = [SimpleNamespace(cause=cause, cases=[], classified=classified, trigger=trigger) for trigger in triggers]
    first, second = shared_causes(faults, SimpleNamespace(op="DynamicQuantizeLSTM", family=""), Limits(None))
    assert bool(first and first == second) == are_one


@pytest.mark.parametrize(
    ("quirk", "lacks"),
    [
        ({"at_run": "if symbolic: return [np.zeros(0, np.float32)]"}, ["symbolic sizes", "symbolic sizes of outputs"]),
        ({"at_run": "assert calls[0] == calls[-1]"}, ["sizes that change between calls"]),
    ],
)
def test_a_lack_is_said_once_and_the_op_is_judged_around_it(tmp_path, quirk, lacks):
    write(tmp_path, **quirk)
    done = run(tmp_path, *GELUS)
    found = results(tmp_path / "opconform-out")
    assert (done.returncode, found["findings"], faulty_lacks(found)[: len(lacks)]) == (1, [], lacks)
    for cell in found["cells"]:
        assert cell["counts"]["pass"] and cell["further"]["pass"]
        assert sum(cell["counts"].values()) == 25
        assert sum(cell["further"].values()) >= sum(one["count"] for one in cell["limits"] if one["lack"] in lacks) > 0
    assert set(lacks) <= set(drafted(tmp_path)["limits"][0]["lacks"])
    assert run(tmp_path, *GELUS, "--known=known.toml").returncode == 0


def test_a_lack_explains_no_case_that_does_not_have_it(tmp_path):
    has_static_inputs = "not any(size.dim_param for one in graph.input for size in one.type.tensor_type.shape.dim)"
    at_load = f"if symbolic and (op == 'Gelu' or {has_static_inputs}): raise RuntimeError('bad dim_param')"
    write(tmp_path, at_load)
    assert run(tmp_path, "--op=Gelu", "--examples=40", "--no-shrink").returncode == 1
    found = results(tmp_path / "opconform-out")
    assert faulty_lacks(found) == ["symbolic sizes of outputs"] and len(found["findings"]) == 1


def test_a_lack_hides_nothing_that_the_backend_claims(tmp_path):
    write(tmp_path, at_load="if symbolic: raise RuntimeError('bad dim_param')")
    (tmp_path / "opconform.toml").write_text('[backends.b]\nadapter = "mine.py"\nclaims.Gelu = { dtype = "float32" }')
    done = opconform("run", "-n0", "--backend=b", "--op=Gelu", "--profile=small", "--examples=40", cwd=tmp_path)
    (finding,) = results(tmp_path / "opconform-out")["findings"]
    assert done.returncode == 1 and "bad dim_param" in finding["cause"]


def test_a_lack_that_gives_wrong_results_is_one_finding_for_all_ops(tmp_path):
    write(tmp_path, at_run="if calls[0] != calls[-1]: outputs[0] = outputs[0] + 1")
    assert run(tmp_path, *GELUS).returncode == 1
    (finding,) = results(tmp_path / "opconform-out")["findings"]
    assert (finding["verdict"], finding["shared"]) == ("mismatch", "lacks sizes that change between calls")
    assert len({finding["op"], *(one["op"] for one in finding["elsewhere"])}) == 3


@pytest.mark.parametrize("garbage", [("1", "len(calls)"), ("len(calls)", "1")])
def test_a_draft_takes_garbage_whether_or_not_it_repeats(tmp_path, garbage):
    first, second = (f"if node.domain and outputs[0].ndim == 2: outputs[0] += {amount}" for amount in garbage)
    write(tmp_path, at_run=first)
    assert run(tmp_path, "--op=Gelu").returncode == 1
    drafted(tmp_path)
    write(tmp_path, at_run=second)
    assert run(tmp_path, "--op=Gelu", "--known=known.toml").returncode == 0
    write(tmp_path, at_run="if node.domain: outputs[0] = np.asarray(outputs[0] + len(calls), np.float32)")
    assert run(tmp_path, "--op=Gelu", "--known=known.toml").returncode == 1


@pytest.mark.parametrize(
    ("symptom", "outputs"),
    [
        ({"wrong_values": ["output"]}, ["output"]),
        ({"wrong_values": ["output"], "diagnosis": "`past_state` is ignored"}, ["*"]),
        ({"wrong_values": ["output"], "diagnosis": "differs from run to run"}, ["*"]),
        ({"wrong_values": ["output"], "diagnosis": "wrong dtype of `output`"}, ["output"]),
        ({"diagnosis": "`past_state` is ignored"}, None),
    ],
)
def test_a_draft_takes_garbage_in_any_output_only_where_a_diagnosis_may_have_hidden_it(symptom, outputs):
    assert _with_both_faces_of_garbage(symptom).get("wrong_values") == outputs


def test_a_known_finding_turns_no_lack_into_a_new_finding():
    """The case shows a listed defect, and the wrong dtype that comes of the lack."""
    tanh = "uses the tanh approximation of Gelu"

    def widened(case):
        return right(case.with_value("X", case["X"].astype(np.float32)), tanh)

    backend = Planted(widened)
    limits = Limits(backend.spec, [Lack("float16", "mismatch", "the output is float32, not float16")])
    case = Case("Gelu", {}, (Input("X", np.linspace(-4, -2, 40).astype(np.float16)),), ("Y",))
    causes = Classifier(backend, []).classify([case]).new
    assert {cause.text for cause in causes} == {tanh, "wrong dtype of `Y`"}
    entry = KnownFinding("tanh", "planted", ("Gelu",), "", Path(), SpecifierSet(), [{}], diagnosis=(tanh,))
    for known in ([], [entry]):
        assert Classifier(backend, known, limits=limits).classify([case]).result.verdict == "unsupported"


def test_a_draft_takes_in_a_fault_that_only_a_later_input_set_of_a_failing_model_shows(tmp_path):
    later_too = "outputs[0] = np.asarray(outputs[0].astype(np.float64) + (len(calls) == 2))"
    write(tmp_path, at_run=f"if op == 'Gelu' and outputs[0].ndim == 2: {later_too}")
    assert run(tmp_path, "--op=Gelu").returncode == 1
    (entry,) = drafted(tmp_path)["finding"]
    assert (entry["traits"], entry["wrong_values"]) == ({"X.rank": "2"}, ["Y"])
    assert run(tmp_path, "--op=Gelu", "--known=known.toml").returncode == 0


def test_float16_arithmetic_is_no_wrong_result_and_no_silent_pass(tmp_path):
    write(tmp_path, only_float32=False)  # ONNX Runtime expands a float16 Gelu into float16 steps
    arguments = "--op=Gelu", "--where=dtype=float16"
    done = run(tmp_path, *arguments)
    found = results(tmp_path / "opconform-out")
    assert (done.returncode, found["findings"]) == (1, [])
    assert "float16 between the steps" in found["cells"][0]["traded"]
    assert drafted(tmp_path)["limits"][0]["trades"] == ["float16 between the steps"]
    assert run(tmp_path, *arguments, "--known=known.toml").returncode == 0


LIMITED = """
    if op == "FastGelu" and len(node.input) > 1: raise RuntimeError(f"{op}: expected 1..=1 inputs")
    if op in ("BiasSoftmax", "CDist", "Inverse"): raise RuntimeError(f"Unimplemented({op})")
""".strip()
OPS = *GELUS, "--op=FastGelu", "--op=BiasSoftmax", "--op=CDist", "--op=Inverse"


def test_limits_are_listed_apart_and_the_draft_guards_what_worked(tmp_path):
    wrong = "if op == 'QuickGelu' and outputs[0].ndim == 2: outputs[0] = outputs[0] + 1"
    write(tmp_path, LIMITED, wrong)
    done = run(tmp_path, *OPS)
    assert done.returncode == 1
    assert [one["op"] for one in results(tmp_path / "opconform-out")["findings"]] == ["QuickGelu"]
    assert done.stdout.index("wrong values") < done.stdout.index("BiasSoftmax and 2 more ops: Unimplemented")
    assert "FastGelu: expected 1..=1 inputs" in (tmp_path / "opconform-out/index.html").read_text("utf-8")
    (limits,) = drafted(tmp_path)["limits"]
    assert len(limits["refusals"]) == 2 and set(limits["claims"]) == {"Gelu", "BiasGelu", "QuickGelu", "FastGelu"}
    again = opconform("draft", "opconform-out", "--out", "known.toml", cwd=tmp_path)
    assert again.stdout.startswith("0 drafts")
    quiet = run(tmp_path, *OPS, "--known=known.toml")
    assert quiet.returncode == 0 and "Limits that" not in quiet.stdout and "[[limits]]" not in quiet.stdout
    # Each op now ends in what the draft accepts elsewhere.
    write(tmp_path, LIMITED + "\n    if 'Gelu' in op: raise RuntimeError(f'Unimplemented({op})')", wrong)
    assert run(tmp_path, *OPS, "--known=known.toml").returncode == 1
    new = {one.op for one in read_run(tmp_path / "opconform-out").findings if not one.known}
    assert new == set(limits["claims"])


@pytest.mark.parametrize(
    ("table", "status", "said"),
    [
        ('backend = "mine"\nclaims.Gelu = { dtpye = "float32" }', 0, "`dtpye` is no trait of Gelu"),
        ('backend = "mine"\nrefusals = "("', 2, "is not a regular expression"),
        ('lacks = "scalars"', 2, "`backend` is missing"),
    ],
)
def test_a_slip_in_the_limits_is_named(tmp_path, table, status, said):
    write(tmp_path)
    (tmp_path / "known.toml").write_text(f"format = 1\n[[limits]]\n{table}\n")
    done = run(tmp_path, "--op=Gelu", "--examples=1", "--known=known.toml")
    assert done.returncode == status and said in done.stdout + done.stderr


def test_many_findings_fit_on_one_screen(tmp_path):
    write(tmp_path, at_run="if node.domain: outputs[0] = np.asarray(outputs[0] + 1)")
    done = run(tmp_path, "--op=*Gelu", "--op=QLinear*", "--op=Q*MatMul", "--examples=3", "--no-shrink")
    count = len(results(tmp_path / "opconform-out")["findings"])
    assert done.returncode == 1 and count > 12 and f"{count} new findings" in done.stdout
    assert len(done.stdout.splitlines()) <= 40


@pytest.mark.parametrize("op", ["MatMulNBits", "Attention"])
def test_learnt_claims_take_in_the_passes_and_no_refusal(op):
    def is_refused(found):
        return found["dtype"] != "float32" or (found["bias"] == "present" and found["shapes"] != "static")

    seen, unseen = ([traits(case) for _, case in draw_cases(op, seed, 60)] for seed in (1, 2))
    claims = learn_claims(op, [one for one in seen if not is_refused(one)], [*filter(is_refused, seen)])
    alternatives = [[(key, tuple(values)) for key, values in claim.items()] for claim in claims]
    assert [within(alternatives, one) for one in seen] == [not is_refused(one) for one in seen]
    # On another seed they are a guess, which is wrong where a refusal needs what was never seen together.
    claimed = [one for one in unseen if within(alternatives, one)]
    assert sum(map(is_refused, claimed)) <= 0.1 * len(claimed)
    assert len(claimed) >= 0.6 * sum(not is_refused(one) for one in unseen)


@pytest.mark.parametrize("op", ["Cast", "QLinearConcat", "MatMulNBits"])
def test_learnt_claims_are_read_back_without_a_warning(op):
    seen = [traits(case) for _, case in draw_cases(op, 0, 8)]
    claims = learn_claims(op, seen[:4], seen[4:])
    assert claims
    for key, values in (condition for claim in claims for condition in claim.items()):
        check_condition([op], (key, tuple(values)))


def declared_sizes(model):
    outputs = onnx.load_model_from_string(model).graph.output
    return [[size.dim_param or size.dim_value for size in info.type.tensor_type.shape.dim] for info in outputs]


def test_no_accepted_reading_contradicts_a_declared_size():
    with_other_shapes = set()
    for op in (op for op in schemas() if rule_of(op).accepts):
        for _, case in draw_cases(op, 0, 300 if "Pool" in op or "Reduce" in op else 10):
            expected = evaluate(case, values_only=True)
            declared = declared_sizes(model_of(case, expected))
            for option in (one for options in expected.asked.readings for one in options[1:]):
                outputs = evaluate(case, frozenset([option]), values_only=True).outputs
                for sizes, ours, theirs in zip(declared, expected.outputs, outputs):
                    if option in rule_of(op).accepts and theirs.value.shape != ours.value.shape:
                        with_other_shapes.add(op)
                        assert all(isinstance(size, str) for size in sizes), (op, option.text)
    assert {"NhwcMaxPool", "QLinearAveragePool"} <= with_other_shapes


def test_static_inputs_get_static_outputs_unless_values_decide_them():
    for _, case in draw_cases("FusedMatMul", 0, 20):
        expected = evaluate(case)
        (sizes,) = declared_sizes(model_of(case, expected))
        shape = list(expected.outputs[0].value.shape)
        assert sizes == (shape if case.has_static_inputs else [f"Y_{axis}" for axis in range(len(shape))])
    varying = 0
    for drawn in draw_cases("Unique", 0, 20):
        execution = Execution(input_sets(*drawn), Planted())
        if len({execution.expected(n).outputs[0].value.shape for n in range(len(execution.cases))}) > 1:
            varying += 1
            assert declared_sizes(execution.model)[0] == ["y_0"]
    assert varying


def test_symbolic_sizes_are_identifiers():
    models = [model_of(case, evaluate(case)) for _, case in draw_cases("QLinearConcat", 0, 20)]
    inputs = (info for model in models for info in onnx.load_model_from_string(model).graph.input)
    symbols = [size.dim_param for info in inputs for size in info.type.tensor_type.shape.dim if size.dim_param]
    assert symbols and np.all([symbol.isidentifier() for symbol in symbols])


def test_a_draft_of_nothing_is_still_a_file_that_a_run_can_take(tmp_path):
    assert draft_known(stored(tmp_path / "run"), tmp_path / "known.toml") == []
    assert read_known(tmp_path / "known.toml") == []
