"""`compare --original`: other inputs and outputs, and pairs of models that cannot be compared."""

import numpy as np
import onnx
import pytest

from conformance.cli import main
from tests.conversions import CNN, MASKED, MLP, built, judged, said, weights
from tests.test_compare_verdicts import WITH_A_SECRET


def test_quantized_inputs_and_outputs_with_other_names():
    model = """g (uint8[4, 64] codes) => (int8[4, 64] result)
        <float step = {0.03}, uint8 middle = {128}, int8 zero = {0}> {
        x = DequantizeLinear(codes, step, middle)  [fc] y = MatMul(x, w0)  result = QuantizeLinear(y, step, zero)
    }"""
    original = built("g (float[batch, 64] x) => (float[batch, 64] y) { y = MatMul(x, w0) }")
    row = judged(built(model), original)
    assert said(row) == ("agrees", []) and 0.005 < row.error < 0.03
    assert said(judged(built(model, w0=weights()["w0"].T), original)) == ("differs", ["fc"])


def test_a_conversion_that_no_runtime_can_run_fails_at_its_node():
    text = "g (float[batch, 64] x) => (float[batch, 8, 8] y) {{ p = MatMul(x, w0)  [split] y = Reshape(p, {}) }}"
    shapes = {"any_batch": np.int64([-1, 8, 8]), "one_row": np.int64([1, 8, 8])}
    row = judged(built(text.format("one_row"), **shapes), built(text.format("any_batch"), **shapes))
    assert said(row) == ("fails", ["split"]) and "batch=2" in row.worst_input


def test_a_lost_output_differs_and_an_unused_input_may_go():
    text = "g (float[4, 64] x{}) => (float[4, 64] y{}) {{ p = MatMul(x, w0)  y = Relu(p) }}"
    plain = built(text.format("", ""))
    assert judged(plain, built(text.format(", int64[4] unused", ""))).verdict == "agrees"
    row = judged(plain, built(text.format("", ", float[4, 64] p")))
    assert row.verdict == "differs" and "lacks these outputs of the original: `p`" in repr(row)


def test_an_original_that_makes_nan_is_no_yardstick():
    text = "g (float[4, 64] x) => (float[4, 64] y) {{ p = MatMul(x, w0)  [root] y = {}(p) }}"
    assert judged(built(text.format("Sqrt")), built(text.format("Sqrt"))).verdict == "inconclusive"
    assert said(judged(built(text.format("Sqrt")), built(text.format("Abs")))) == ("differs", ["root"])


@pytest.mark.parametrize(
    ("model", "original", "cause"),
    [
        (built(MLP), built(CNN), "it takes 'x' ['batch', 64], and the original takes 'x' ['batch', 8, 12, 12]"),
        (built(MLP, seed=1), built(MLP), "no weight in common"),
        (built(MASKED, low=np.float32(-1e4)), built(MLP), "it needs the input 'mask'"),
        (
            built("g (float[9] a) => (float[9] b) { b = Exp(a) }"),
            built("g (float[9] x) => (float[9] y) { y = Neg(x) }"),
            "no output and no inner value",
        ),
    ],
    ids=["other shapes", "other weights", "other inputs", "no weights"],
)
def test_unrelated_models_get_an_error(model, original, cause, tmp_path, capsys):
    for name, one in (("model", model), ("original", original)):
        onnx.save_model(one, tmp_path / f"{name}.onnx")
    arguments = [tmp_path / "model.onnx", "--original", tmp_path / "original.onnx", "--out", tmp_path / "out"]
    assert main(["compare", *map(str, arguments), "--backend=ort"]) == 2
    error = capsys.readouterr().err
    assert "does not seem to be a conversion of --original" in error and cause in error


def test_a_bad_original_is_named(tmp_path):
    with pytest.raises(ValueError, match="`original` is not an ONNX model"):
        judged(built(MLP), b"no model")
    with pytest.raises(ValueError, match=r"cannot read .*missing\.onnx"):
        judged(built(MLP), tmp_path / "missing.onnx")


def test_an_output_that_was_folded_to_a_constant_differs():
    model = built("g (float[64] x) => (float[64] y, float[64] b1) { y = Add(x, b0)  unused = Neg(b1) }")
    row = judged(model, built("g (float[64] x) => (float[64] y, float[64] z) { y = Add(x, b0)  z = Add(x, b1) }"))
    assert row.verdict == "differs" and "No node computes the output `b1`" in repr(row)


def test_the_original_vouches_for_a_node_that_only_the_backend_knows(tmp_path):
    (tmp_path / "own.py").write_text(WITH_A_SECRET.format(swapped={}))
    text = "g (float[9] x) => (float[9] y) {{ h = {}  y = Sin(h) }}"
    model = built(text.format("local.Secret(x)"))
    model.opset_import.add(domain="local", version=1)
    for node, verdict in (("Add(x, x)", "agrees"), ("Neg(x)", "imprecise")):
        assert judged(model, built(text.format(node)), backend=tmp_path / "own.py").verdict == verdict


def test_without_an_original_a_made_up_set_that_a_reshape_cannot_take_is_left_out():
    text = "g (float[batch, 64] x) => (float[batch, 8, 8] y) { y = Reshape(x, one_row) }"
    row = judged(built(text, one_row=np.int64([1, 8, 8])), None)
    assert row.verdict == "agrees" and "so they were left out" in repr(row)
