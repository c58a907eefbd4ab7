"""A user's model is wrong even if we know why, and a known finding is named only where it is the cause."""

import json
from pathlib import Path

import pytest

from backends.oracle.core.functions import TRUNCATES_TO_BFLOAT16
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from conformance.cli import main
from generators.folder import read_cases
from reports.store import read_run
from tests.planted import Planted, right, scaled
from tests.test_audit import audit
from tests.test_compare import FLOAT_LAYER, WRONG_AXIS, model_file, spoiler, stack
from tests.test_flaky import repro

SCALE_IGNORED = """g (float[1, 3, 4] x, float[4, 12] w, float[12] b) => (float[1, 3, 4] y) {
    y = com.microsoft.Attention<scale = 2.0, num_heads = 1>(x, w, b) }"""
HARD_SIGMOID = "g (float[2, 8] x) => (float[2, 8] y) { y = HardSigmoid<beta = 0.0>(x) }"
KEEPDIMS_0 = Path(__file__).with_name("samples") / "RMS-norm-keepdims-0"


def pages(folder):
    return [(folder / "out" / name).read_text(encoding="utf-8") for name in ("index.html", "summary.md")]


def accepted(folder, capsys):
    assert main(["draft", str(folder / "out"), "--out", str(folder / "known.toml")]) == 0
    assert "1 drafts added" in capsys.readouterr().out
    return "--known", folder / "known.toml"


def test_a_built_in_known_fault_fails_an_audit_until_the_user_accepts_it(tmp_path, capsys):
    model = model_file(tmp_path, SCALE_IGNORED)
    status, run = audit(model, backend="openvino")
    assert (status, [one.known for one in run.findings]) == (1, ["openvino-Attention-scale-ignored"])
    for text in (capsys.readouterr().out, *pages(tmp_path)):
        assert "model.onnx meets 1 fault (1 known)" in text and "No new finding" not in text
    known = accepted(tmp_path, capsys)
    status, run = audit(model, *known, backend="openvino")
    assert (status, [one.accepted for one in run.findings]) == (0, [True])
    assert audit(model, *known, "--optimize", backend="openvino")[0] == 0
    assert main(["faults", "--backend=openvino", *map(str, (*known, "--model", model))]) == 0


@pytest.mark.parametrize(("text", "backend"), [(HARD_SIGMOID, "openvino"), (WRONG_AXIS, "ort")])
def test_a_whole_model_that_differs_is_stored_and_fails_an_audit(text, backend, tmp_path, capsys):
    status, run = audit(model := model_file(tmp_path, text), "--optimize", backend=backend)
    ((whole,), (finding,)) = run.comparisons, run.findings
    assert (status, whole.verdict, repro(tmp_path / "out" / finding.case)) == (1, "differs", 1)
    assert all(f"differs on {whole.backend}" in page for page in pages(tmp_path))
    status, run = audit(model, "--optimize", *accepted(tmp_path, capsys), backend=backend)
    assert (status, run.comparisons[0].verdict) == (0, "differs")


def test_an_accepted_graph_does_not_accept_another_of_the_same_ops(tmp_path, capsys):
    audit(model_file(tmp_path, HARD_SIGMOID), "--optimize", backend="openvino")
    known, other = accepted(tmp_path, capsys), HARD_SIGMOID.replace("beta", "alpha = 0.4, beta")
    assert audit(model_file(tmp_path, other), "--optimize", *known, backend="openvino")[0] == 1


def test_a_right_model_passes_an_audit_with_the_optimiser(tmp_path):
    status, run = audit(stack(tmp_path, FLOAT_LAYER, 1), "--optimize")
    assert (status, [(one.backend, one.verdict) for one in run.comparisons]) == (0, [("ort", "agrees")])
    assert "<h1>No new finding</h1>" in pages(tmp_path)[0] and list(run.backends) == ["ort"]


def test_an_audit_whose_fusions_cannot_be_judged_is_no_success(tmp_path, capsys):
    text = "g (float[2] x) => (float[2] y) { h = com.microsoft.Gelu(x)  y = local.Secret(h) }"
    assert audit(model_file(tmp_path, text), "--optimize")[0] == 2
    assert "the fusions could not be compared with the nodes that they replace" in capsys.readouterr().err


def test_an_audit_with_an_invalid_node_is_no_success(tmp_path, capsys):
    text = "g (float[2, 3] x) => (float[2, 3] y) { h = com.microsoft.Gelu(x)  y = com.microsoft.BiasGelu(h, gamma) }"
    assert audit(model_file(tmp_path, text))[0] == 2
    assert "could not be judged, since it is invalid" in capsys.readouterr().err


def compared(model, backend, capsys, *more):
    out = model.parent / "out"
    assert main(["compare", str(model), f"--backend={backend}", "--json", f"--out={out}", *map(str, more)]) == 1
    return json.loads(capsys.readouterr().out)[0]["nodes"]


def test_the_reproducer_of_a_refused_model_fails_while_it_is_refused(tmp_path, capsys):
    adapter = spoiler(tmp_path, "if node.op_type == 'Sin': raise NotImplementedError('no sine')")
    (node,) = compared(stack(tmp_path, FLOAT_LAYER, 1), adapter, capsys)
    case = tmp_path / "out" / node["case"]
    assert (repro(case), "is refused:" in (case / "report.md").read_text(encoding="utf-8")) == (1, True)
    (case / "adapter.py").write_text(spoiler(tmp_path, "pass").read_text())
    assert repro(case) == 0


@pytest.mark.parametrize("likely", [[], [TRUNCATES_TO_BFLOAT16]])
@pytest.mark.parametrize("factor", [1.29, 3])
def test_a_diagnosis_that_fits_anything_is_not_named(likely, factor):
    """In bfloat16, truncation leaves this graph without a bound, so that it would explain any output."""
    backend = Planted(lambda case: scaled(right(case), factor))
    backend.trades = {"*": ["bfloat16 storage"]}
    assert Checker(backend, lambda _: Hints(likely)).check(read_cases(KEEPDIMS_0)).why == "wrong values in `y`"


def test_a_fault_is_not_laid_to_an_op_that_the_model_lacks(tmp_path, capsys):
    (model := tmp_path / "model.onnx").write_bytes((KEEPDIMS_0 / "model.onnx").read_bytes())
    (node,) = compared(model, "openvino-default", capsys, "--inputs", KEEPDIMS_0)
    assert (node["known"], node["resembles"], node["cause"][:15]) == (None, [], "wrong values in")


def own_entry(folder, op, witness, trigger):
    entry = f"id = 'mine'\nbackend = 'spoiler'\nop = {op}\ntraits = {trigger}\nerror = 'it broke'\nreason = 'It broke.'"
    (folder / "known.toml").write_text(f"format = 1\n[[finding]]\n{entry}\nwitness = '{witness}'")
    return "--known", folder / "known.toml"


@pytest.mark.parametrize(
    ("op", "trigger", "known"),
    [
        ("['Attention', '*']", "{ dtype = 'float32' }", "mine"),
        ("['Attention', '*']", "{ dtype = 'float16' }", None),
        ("['Attention', '*']", "{ bias = 'absent' }", None),
        ("'Attention'", "{}", None),
    ],
)
def test_a_message_alone_does_not_make_a_graphs_fault_known(op, trigger, known, tmp_path, capsys):
    adapter = spoiler(tmp_path, "if node.op_type == 'Softmax': raise RuntimeError('it broke')")
    entry = own_entry(tmp_path, op, Path(__file__).with_name("cases") / "Attention-no-bias", trigger)
    assert [node["known"] for node in compared(stack(tmp_path, FLOAT_LAYER, 1), adapter, capsys, *entry)] == [known]


def test_a_fusions_error_is_named_where_its_witness_gives_the_same(tmp_path, capsys):
    text = """g (float[2, 3, 4] x, float[2, 3, 4] skip) => (float[2, 3, 4] y) {
        s = Add(x, skip)  y = LayerNormalization<epsilon = -1e-7>(s, gamma, gamma) }"""
    (node,) = compared(model_file(tmp_path, text), "ort-default", capsys)
    assert node["known"] == "ort-fusion-negative-epsilon"
    assert not read_run(tmp_path / "out").findings[0].accepted
