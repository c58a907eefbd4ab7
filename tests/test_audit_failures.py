"""Audits in which nodes fail, or the audit itself is stopped."""

import numpy as np
import pytest

from backends.oracle.core.expected import OracleError
from backends.oracle.driver import evaluation
from backends.oracle.driver.evaluation import evaluate, remembering
from conformance.audit.auditor import Auditor
from conformance.check.execute import model_of
from conformance.cli import main
from conformance.known.load import load_known
from conformance.models.shrink import shrink_node
from generators.drawing import draw_cases
from generators.folder import read_cases
from reports.store import read_run
from tests.test_audit import ENCODER, ODD_NAME, ROOT, audit, save, verdicts
from tests.test_compare import model_file, spoiler
from tests.test_compare_verdicts import changer, given

CHAIN = """g (float[4, 32] x) => (float[4, 32] out) {
    [plain] a = com.microsoft.FastGelu(x)
    [biased] b = com.microsoft.FastGelu(a, bias)
    half = Cast<to = 10>(b)
    [narrow] c = com.microsoft.FastGelu(half)
    [other] out = com.microsoft.Gelu(b)
}"""


def spoiled(folder, body):
    """ORT's adapter, where `body` may change the outputs `ys` of a `model` on the inputs `xs`."""
    source = (ROOT / "backends/adapters/ort.py").read_text(encoding="utf-8")
    wrapper = f"""
def load(model, load=load):
    def run(xs):
        ys = load(model)(xs)
        {body}
        return ys
    return run
"""
    (folder / "spoiled.py").write_text(source + wrapper, encoding="utf-8")
    return folder / "spoiled.py"


def test_nodes_with_different_causes_are_not_merged(tmp_path):
    body = "ys[0] += 3 * (b'bias' in model) - 5 * (ys[0].dtype == np.float16)"
    _, run = audit(save(tmp_path, CHAIN), backend=spoiled(tmp_path, body))
    assert verdicts(run) == {"plain": "pass", "biased": "mismatch", "narrow": "mismatch", "other": "pass"}
    assert [(finding.cause, finding.count) for finding in run.findings] == [("wrong values in `Y`", 1)] * 2


def test_one_cause_is_one_finding_whatever_else_the_nodes_have(tmp_path):
    body = "ys[0] += 3 * (b'FastGelu' in model and ys[0].dtype == np.float32)"
    _, run = audit(save(tmp_path, CHAIN), backend=spoiled(tmp_path, body))
    assert [finding.count for finding in run.findings] == [2]


@pytest.mark.parametrize(("end", "verdict"), [("os._exit(7)", "crash"), ("__import__('time').sleep(99)", "timeout")])
def test_an_adapter_that_dies_on_a_node_costs_only_that_node(end, verdict, tmp_path):
    text = """g (float[8] x) => (float[8] y) {
        [fatal] a = com.microsoft.QuickGelu(x)
        [after] y = com.microsoft.Gelu(a)
    }"""
    adapter = spoiled(tmp_path, f"if b'QuickGelu' in model: {end}")
    status, run = audit(save(tmp_path, text), "--case-timeout", 1.5, backend=adapter)
    assert (status, verdicts(run)) == (1, {"fatal": verdict, "after": "pass"})
    assert read_cases(tmp_path / "out" / run.findings[0].case)[0]["X"].size == 1


def test_a_cut_case_is_valid_and_still_fails(tmp_path):
    text = """g (float[5, 96] x) => (float[5, 24] y) {
        y = com.microsoft.MatMulNBits<K = 96, N = 24, block_size = 16, bits = 4>(x, blocks, steps)
    }"""
    # Unlike ORT it checks nothing, so every invalid cut would fail too.
    (tmp_path / "lax.py").write_text("import numpy\nload = lambda model: lambda xs: [numpy.zeros((), 'f')]")
    _, run = audit(save(tmp_path, text), backend=tmp_path / "lax.py")
    folder = tmp_path / "out" / run.findings[0].case
    (case,) = read_cases(folder)
    assert (case["A"].shape, case["B"].shape, case["scales"].shape) == ((1, 1), (1, 1, 8), (1, 1))
    assert main(["replay", str(folder), "--backend", "ort"]) == 0
    assert main(["replay", str(folder), "--backend", str(tmp_path / "lax.py")]) == 1


@pytest.mark.parametrize(
    "op",
    [
        *["MatMulNBits", "RotaryEmbedding", "FusedConv", "Attention", "GroupQueryAttention", "BiasGelu"],
        *["FusedMatMul", "Crop", "GatedDeltaNet", "MoE", "QMoE"],
    ],
)
def test_the_rules_alone_keep_cuts_valid(op, runtimes):
    """ONNX Runtime may refuse a cut, as it does a head size of 1, but finds nothing wrong with it."""

    def status(case):
        return runtimes["ort"].run(model_of(case, evaluate(case)), [case.feeds()]).status

    def size(case):
        return sum(given.value.size for given in case.inputs if given)

    cases = [case for _, case in draw_cases(op, 0, 10) if status(case) == "ran"]
    smallest = [shrink_node(case, lambda _: True, 60) for case in cases]
    assert {status(case) for case in smallest} <= {"ran", "unsupported"}
    assert sum(map(size, smallest)) < sum(map(size, cases))


def test_cuts_keep_whole_groups_of_channels():
    for _, case in draw_cases("GroupNorm", 0, 8):
        smallest = shrink_node(case, lambda _: True, 60)
        assert len(smallest["gamma"]) == len(smallest["beta"]) in smallest["X"].shape
        assert len(smallest["gamma"]) % smallest.attributes["groups"] == 0


@pytest.mark.parametrize(("length", "verdict"), [("past_length", "pass"), ("5", "mismatch")])
def test_a_node_keeps_the_models_symbolic_sizes(length, verdict, tmp_path):
    """Like OpenVINO, this backend is wrong only on a cache of static size, which few models have."""
    text = f"""g (float[1, 2, 48] qkv, float[1, 1, {length}, 16] past_key, float[1, 1, {length}, 16] past_value)
    => (float y) {{
        last = Constant<value = int32[1] {{6}}>()
        total = Constant<value = int32 {{7}}>()
        [attention] y, k, v = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            qkv, , , past_key, past_value, last, total)
    }}"""
    adapter = spoiled(tmp_path, "ys[0] += b'past_key_2' not in model and b'past_length' not in model")
    _, run = audit(save(tmp_path, text), *["--dim", "past_length=5"] * (verdict == "pass"), backend=adapter)
    assert verdicts(run) == {"attention": verdict}


def test_a_fault_of_the_oracle_costs_only_its_node(tmp_path, monkeypatch):
    def expectation(name, *rest, original=evaluation.expectation):
        if rest[0] == np.float16:
            raise OracleError("a NaN radius")
        return original(name, *rest)

    monkeypatch.setattr(evaluation, "expectation", expectation)
    _, run = audit(save(tmp_path, CHAIN))
    assert list(verdicts(run).values()) == ["pass", "pass", "the oracle failed: a NaN radius", "pass"]


def test_an_audit_that_judges_nothing_is_no_success(tmp_path, capsys):
    np.savez(tmp_path / "in.npz", input_ids=[[50]])
    assert audit(save(tmp_path, ENCODER), "--inputs", tmp_path / "in.npz")[0] == 2
    assert "no node could be judged" in (message := capsys.readouterr().err)
    assert "out of data bounds" in message
    assert len(read_run(tmp_path / "out").nodes) == 4


def test_an_interrupted_audit_keeps_the_nodes_so_far(tmp_path, monkeypatch, capsys):
    def judge(self, case, *rest, original=Auditor._judge):
        if case.op == "GroupNorm":
            raise KeyboardInterrupt
        return original(self, case, *rest)

    monkeypatch.setattr(Auditor, "_judge", judge)
    assert audit(save(tmp_path, ENCODER))[0] == 130
    run, cut = read_run(tmp_path / "out"), "the audit was cut short"
    assert (run.complete, verdicts(run)) == (False, {"first": "pass", "projection": "pass", "norm": cut, ODD_NAME: cut})
    assert "interrupted" in capsys.readouterr().err


def test_a_diff_of_audits_names_the_node(tmp_path, capsys):
    audit(save(tmp_path / "old", CHAIN), backend=spoiled(tmp_path, "pass"))
    audit(save(tmp_path / "new", CHAIN), backend=spoiled(tmp_path, "if b'bias' in model: raise NotImplementedError"))
    capsys.readouterr()
    assert main(["diff", str(tmp_path / "old/out"), str(tmp_path / "new/out")]) == 1
    assert "(node biased)" in (printed := capsys.readouterr().out)
    assert "replay" not in printed  # it would draw a generated case


def test_a_node_is_evaluated_once_for_each_reading(tmp_path, monkeypatch):
    calls = []
    monkeypatch.setattr(
        evaluation, "_attributes", lambda case, own=evaluation._attributes: calls.append(case.op) or own(case)
    )
    monkeypatch.setattr("conformance.audit.whole.WholeModel.judge_if_small", lambda self: None)
    audit(save(tmp_path, ENCODER), "--no-known", "--backend", spoiled(tmp_path, "pass"))
    assert calls.pop(0) == "GroupNorm"  # on other sizes, to find the symbolic axes after it
    assert calls == ["BiasGelu", "DynamicQuantizeMatMul", "DynamicQuantizeMatMul", "GroupNorm", "BiasGelu"]


def test_an_evaluation_that_restarts_from_a_backends_outputs_is_not_shared():
    case = next(case for _, case in draw_cases("DynamicQuantizeLSTM", 0, 20) if evaluate(case).asked.observes)
    with remembering(case):
        unaided = evaluate(case)
        aided = evaluate(case, backend_outputs={0: unaided.outputs[0].rounded()})
        assert evaluate(case) is unaided is not aided


def test_an_audit_takes_every_input_set(tmp_path, monkeypatch):
    monkeypatch.setattr("conformance.audit.whole.MOST_NODES_OF_A_CASE", 0)
    model = model_file(tmp_path, "g (float[4] x) => (float[4] y) { y = com.microsoft.Gelu(x) }")
    adapter = changer(tmp_path, "ys = {name: y.clip(max=50) for name, y in ys.items()}")
    small, large = given(tmp_path, "small", x=[1.0] * 4), given(tmp_path, "large", x=[99.0] * 4)
    assert [audit(model, *more, backend=adapter)[0] for more in (small, small + large, large + small)] == [0, 1, 1]


def test_an_audit_does_not_pass_a_small_model_that_replay_finds_wrong(tmp_path):
    model = model_file(tmp_path, "g (float[4] x) => (float[4] y) { a = Neg(x)  [it] y = Sin(a) }")
    status, run = audit(model, backend=spoiler(tmp_path, "return node.name == 'it' and 1.01"))
    assert (status, [finding.op for finding in run.findings]) == (1, ["Sin"])


def test_an_audit_does_not_pass_a_small_model_that_only_the_optimiser_keeps_from_loading(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    witness = next(entry.witness for entry in load_known() if entry.id == "ort-fusion-QDQ-float16")
    command = ["audit", str(witness / "model.onnx"), "--inputs", str(witness), "--no-known", "--backend"]
    assert [main([*command, backend]) for backend in ("ort-default", "ort")] == [1, 0]
