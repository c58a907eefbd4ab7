"""`compare --original`: right conversions raise no alarm, and broken ones are named."""

import ast

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import opconform
from benchmarks.converters import renamed
from conformance.cli import main
from conformance.compare.conversion.probe import Probe
from tests.conversions import CNN, MLP, built, converted, weights, with_weight
from tests.test_compare import spoiler

ROWS = {"x": np.random.default_rng(5).standard_normal((32, 64), np.float32)}
CONVERSIONS = {
    "float16": (MLP, "in_float16", {}),
    "dynamic": (MLP, "dynamic_int8", {}),
    "dynamic convolutions": (CNN, "dynamic_int8", {}),
    "QDQ": (CNN, "static_int8", {}),
    "QOperator": (CNN, "static_int8", {"form": "QOperator"}),
}


def judged(model, original, inputs=None, backend="ort", **more):
    return opconform.compare(model, backend, inputs, original, **more)


def said(row):
    return row.verdict, [node.name for node in row.nodes]


def conversion(kind, folder, original=None):
    text, converter, how = CONVERSIONS[kind]
    original = original or built(text)
    return converted(original, converter, folder, **how), original


def regions(row):
    (note,) = (one for one in row.notes if "regions of up to" in one)
    return tuple(int(word) for word in note.split() if word.isdecimal())


@pytest.mark.parametrize("change", [lambda model: model, renamed], ids=["names kept", "renamed"])
@pytest.mark.parametrize("kind", CONVERSIONS)
def test_rounding_and_quantization_are_no_fault(kind, change, tmp_path):
    model, original = conversion(kind, tmp_path)
    row = judged(change(model), original)
    assert said(row) == ("agrees", [])
    assert 1e-4 < row.conversion_error < 0.05
    assert row.error == pytest.approx(row.conversion_error, rel=0.5)
    assert 1 - row.error**2 <= row.cosine < 1
    assert set(row.exclude) <= {node.name for node in original.graph.node}
    count, largest = regions(row)
    assert count >= 7 and largest <= 10


def test_a_model_is_its_own_conversion_whatever_its_values_are_called():
    """The second keeps all the old names, and gives each to another value."""
    original = renamed(built(MLP))
    for model in (original, renamed(original, lambda number: f"v{number + 1 if number > 7 else number}")):
        row = judged(model, original)
        assert (said(row), row.conversion_error, row.exclude, regions(row)) == (("agrees", []), 0, [], (10, 1))


@pytest.mark.parametrize("change", [lambda model: model, renamed], ids=["names kept", "renamed"])
@pytest.mark.parametrize("kind", [None, "float16", "dynamic"])
def test_a_wrong_attribute(kind, change, tmp_path):
    model = built(MLP.replace("alpha = 0.1", "alpha = 0.5"))
    row = judged(change(conversion(kind, tmp_path, model)[0] if kind else model), built(MLP))
    assert said(row) == ("differs", ["act0"])
    assert row.nodes[0].effect == pytest.approx(row.error, rel=0.2)
    assert "its `alpha` is 0.5, and the original's is 0.1" in row.nodes[0].cause
    assert "act0" in row.nodes[0].replaces and "act0" in row.exclude


def test_a_fault_far_below_the_loss_of_quantization(tmp_path):
    model, _ = conversion("dynamic", tmp_path, built(MLP.replace("1e-5", "1e-3")))
    row = judged(model, built(MLP))
    assert said(row) == ("differs", ["norm"])
    assert row.nodes[0].effect < row.conversion_error / 10


def test_each_fault_is_named_and_the_worst_first():
    row = judged(built(MLP.replace("alpha = 0.1", "alpha = 0.11").replace("Tanh", "Sigmoid")), built(MLP))
    assert said(row) == ("differs", ["act2", "act0"])
    assert [one.error_left for one in row.exclusions] == [pytest.approx(row.nodes[1].effect, rel=0.01), 0]


def test_a_fusion_that_loses_its_bias():
    fused = MLP.replace("[fc0] p0 = MatMul(x, w0)  [bias0] a0 = Add(p0, b0)", "[gemm] a0 = Gemm(x, w0BIAS)")
    assert said(judged(built(fused.replace("BIAS", ", b0")), built(MLP))) == ("agrees", [])
    row = judged(built(fused.replace("BIAS", "")), built(MLP))
    assert said(row) == ("differs", ["gemm"])
    assert "bias0" in row.nodes[0].replaces


def rescaled(undone=True):
    """As SmoothQuant does, it moves a scale for each channel from one layer into the next, and keeps all names."""
    values, scales = weights(), np.random.default_rng(1).uniform(0.5, 2, 64).astype(np.float32)
    following = values["w1"] / scales[:, None] if undone else values["w1"]
    return built(MLP, w0=values["w0"] * scales, b0=values["b0"] * scales, w1=following)


@pytest.mark.parametrize("kind", [None, "dynamic"])
def test_a_name_that_has_another_meaning_is_no_fault_if_a_later_node_makes_up_for_it(kind, tmp_path):
    for undone, verdict in ((True, "agrees"), (False, "differs")):
        model = conversion(kind, tmp_path, rescaled(undone))[0] if kind else rescaled(undone)
        assert judged(model, built(MLP)).verdict == verdict


def test_a_small_bias_is_not_added_twice_when_its_product_is_taken_for_the_sum(tmp_path):
    fused = MLP.replace("[fc0] p0 = MatMul(x, w0)  [bias0] a0 = Add(p0, b0)", "[gemm] a0 = Gemm(x, w0, b0)")
    model, original = conversion("dynamic", tmp_path, built(fused, b0=weights()["b0"] / 30))
    assert said(judged(renamed(model), original, ROWS)) == ("agrees", [])


@pytest.mark.parametrize(("kind", "node"), [("QDQ", "conv1"), ("QOperator", "conv1_quant")])
def test_a_clipped_bias(kind, node, tmp_path):
    """Tiny weights give their bias a tiny scale. Today's quantizer avoids that, but not where the bias is 0."""
    tiny = weights()["k1"] * 1e-7
    model, original = conversion(kind, tmp_path, built(CNN, k1=tiny))
    without_bias, _ = conversion(kind, tmp_path, built(CNN, k1=tiny, d1=np.zeros(8, np.float32)))
    for tensor in without_bias.graph.initializer:
        if tensor.name.startswith(("k1_", "d1_")):
            with_weight(model, tensor.name, lambda _, tensor=tensor: numpy_helper.to_array(tensor))
    with_weight(model, "d1_quantized", lambda _: np.sign(weights()["d1"]).astype(float) * (2**31 - 2**20))
    row = judged(model, original)
    assert said(row) == ("differs", [node])
    assert "`d1_quantized` is clipped" in row.nodes[0].cause


@pytest.mark.parametrize(("kind", "node"), [("QDQ", "c1_QuantizeLinear"), ("QOperator", "conv1_quant")])
@pytest.mark.parametrize(("share", "verdict"), [(0.2, "differs"), (0.85, "agrees")])
def test_saturation_is_a_fault_unless_it_clips_only_outliers(kind, node, share, verdict, tmp_path):
    model, original = conversion(kind, tmp_path)
    row = judged(with_weight(model, "c1_scale", lambda scale: scale * share), original)
    assert said(row) == (verdict, [node] if verdict == "differs" else [])
    assert verdict == "agrees" or ("saturates" in row.nodes[0].cause and row.exclude[:2] == ["conv1", "skip"])


@pytest.mark.parametrize("change", [lambda model: model, renamed], ids=["names kept", "renamed"])
@pytest.mark.parametrize(("kind", "node"), [("QDQ", "conv1"), ("QOperator", "conv1_quant")])
def test_a_wrong_scale_of_weights(kind, node, change, tmp_path):
    model, original = conversion(kind, tmp_path)
    row = judged(change(with_weight(model, "k1_scale", lambda scale: scale * 0.8)), original)
    assert (row.verdict, row.nodes[0].name) == ("differs", node)


@pytest.mark.parametrize("change", [lambda model: model, renamed], ids=["names kept", "renamed"])
def test_an_overflow_and_the_nodes_that_must_stay_in_float32(change, tmp_path):
    original = built(MLP, w0=weights()["w0"] * 300, w1=weights()["w1"] * 300)
    row = judged(change(conversion("float16", tmp_path, original)[0]), original, ROWS)
    assert (row.verdict, row.nodes[0].name) == ("differs", "fc1")
    assert "float16 overflow" in row.nodes[0].cause
    assert set(row.exclude[:4]) == {"fc1", "bias1", "skip", "norm"}


MASKED = """g (float[batch, 64] x, int64[batch, 64] mask) => (float[batch, 64] y) <float one = {1}> {
    p = MatMul(x, w0)  kept = Cast<to = 1>(mask)  hidden = Sub(one, kept)  [hide] bias = Mul(hidden, low)
    scores = Add(p, bias)  s = Softmax(scores)  y = MatMul(s, w1)
}"""


@pytest.mark.parametrize(("low", "answer"), [(-1e4, []), (-100, []), (-2, ["hide"])])
def test_another_number_for_minus_infinity_is_a_fault_only_if_it_shows(low, answer):
    row = judged(built(MASKED, low=np.float32(low)), built(MASKED, low=np.finfo(np.float32).min))
    assert said(row) == ("differs" if answer else "agrees", answer)


def test_a_mask_that_is_taken_for_a_length():
    attention = """g (float[batch, sequence, 64] x, int32[batch, sequence] attention_mask) => (float[b, s, 64] y)
        <int64[1] axes = {{1}}> {{
        lengths = ReduceSum<keepdims = 0>(attention_mask, axes)
        [attention] y = com.microsoft.Attention<num_heads = 2>(x, qkv, bias, {})
    }}"""
    values = {"qkv": np.hstack([weights()[f"w{n}"] for n in range(3)]), "bias": np.zeros(192, np.float32)}
    model, original = (built(attention.format(mask), **values) for mask in ("lengths", "attention_mask"))
    row = judged(model, original)
    assert row.verdict == "agrees" and "With padding on the left" in repr(row)
    assert "padding on the left" not in repr(judged(original, original))
    row = judged(model, original, {"attention_mask": np.int32([[0, 0, 1, 1]])})
    assert (said(row), row.nodes[0].fused_with) == (("differs", ["lengths"]), ["attention"])


def with_outliers():
    """Two large channels make the steps of the third product's activations coarse, though it ignores them."""
    values = weights()
    values["gain"][:2], values["w2"][:2] = 100, 0
    return built(MLP, **values)


def test_leaving_out_the_first_node_gives_the_error_that_was_estimated(tmp_path):
    model, original = conversion("dynamic", tmp_path, with_outliers())
    row = judged(model, original, ROWS, out=tmp_path / "out")
    assert (row.verdict, row.nodes[0].name, row.nodes[0].replaces) == ("imprecise", "fc2_quant", ["fc2"])
    assert row.exclude[0] == "fc2" and sorted(row.exclude) == ["fc0", "fc1", "fc2", "fc3"]
    assert "nodes_to_exclude=['fc2']" in repr(row)
    assert "The error that is left, by the number" in (tmp_path / "out/index.html").read_text(encoding="utf-8")
    assert 0.2 < row.top_choice < 0.8
    better = judged(converted(original, "dynamic_int8", tmp_path, exclude=row.exclude[:1]), original, ROWS)
    assert better.verdict == "agrees"
    assert better.error == pytest.approx(row.exclusions[0].error_left, rel=0.2)
    assert judged(model, original, ROWS, max_error=0.9).verdict == "agrees"


def test_nodes_are_ranked_where_onnx_runtime_cannot_run_the_original(tmp_path, monkeypatch):
    pair = conversion("dynamic", tmp_path, with_outliers())
    usual = judged(*pair, ROWS).exclusions
    monkeypatch.setattr(Probe, "effects", lambda *_: None)
    for own, other in zip(judged(*pair, ROWS).exclusions, usual, strict=True):
        assert own.name == other.name
        assert (own.effect, own.error_left) == pytest.approx((other.effect, other.error_left), rel=0.01)


def test_the_backends_loss_is_kept_apart_from_the_conversions(tmp_path):
    model, original = conversion("dynamic", tmp_path)
    row = judged(model, original, ROWS, spoiler(tmp_path, "return node.name == 'act2' and 1.3"))
    assert said(row) == ("differs", ["act2"])
    assert row.nodes[0].replaces == []
    assert row.conversion_error < 0.03 and row.backend_error == pytest.approx(0.3, abs=0.01)


def test_quantized_inputs_and_outputs_with_other_names():
    model = """g (uint8[4, 64] codes) => (int8[4, 64] result)
        <float step = {0.03}, uint8 middle = {128}, int8 zero = {0}> {
        x = DequantizeLinear(codes, step, middle)  [fc] y = MatMul(x, w0)  result = QuantizeLinear(y, step, zero)
    }"""
    original = built("g (float[batch, 64] x) => (float[batch, 64] y) { y = MatMul(x, w0) }")
    row = judged(built(model), original)
    assert said(row) == ("agrees", []) and 0.005 < row.error < 0.03
    assert said(judged(built(model, w0=weights()["w0"].T), original)) == ("differs", ["fc"])


def test_weights_that_are_quantized_within_a_loop(tmp_path):
    def looped(product, **values):
        body = built(
            f"b (int64 i, bool go, float[4, 64] h) => (bool on, float[4, 64] next) {{ on = Identity(go) {product} }}",
            **values,
        )
        model = built("g (float[4, 64] x) => (float[4, 64] y) <int64 trips = {2}> { y = Identity(x) }")
        model.graph.node[0].CopyFrom(helper.make_node("Loop", ["trips", "", "x"], ["y"], "loop", body=body.graph))
        return model

    codes, original = np.rint(weights()["w0"] * 200).astype(np.int8), looped("next = MatMul(h, w0)")
    for step, answer in ((0.005, ("agrees", [])), (0.006, ("differs", ["loop"]))):
        model = looped("w = DequantizeLinear(codes, step)  next = MatMul(h, w)", codes=codes, step=np.float32(step))
        assert said(judged(model, original)) == answer


def test_both_models_get_the_same_random_draws(tmp_path):
    text = "g (float[8, 64] x) => (float[8, 64] y) { r = RandomNormalLike(x)  s = Add(x, r)  [fc] y = MatMul(s, w0) }"
    model, original = conversion("dynamic", tmp_path, built(text))
    row = judged(model, original)
    assert said(row) == ("agrees", []) and 0.001 < row.error < 0.03
    assert said(judged(built(text, w0=weights()["w0"] * 2), original)) == ("differs", ["fc"])


DECODER = """g (int64[batch, sequence] input_ids, float[batch, past_length, 64] past_key_values_0)
    => (float[batch, sequence, 64] logits, float[batch, total, 64] present_0) {{
    new = Gather(w0, input_ids)  present_0 = Concat<axis = 1>(past_key_values_0, new)
    mean = ReduceMean<axes = [1]>(present_0)  mixed = Add(new, mean)  [head] logits = {}
}}"""


def in_four_bits(order=(0, 1)):
    blocks = weights()["w1"].T.reshape(64, 2, 32)
    scales = np.abs(blocks).max(-1) / 7
    codes = (np.rint(blocks / scales[..., None]) + 8).astype(np.uint8)
    head = "com.microsoft.MatMulNBits<K = 64, N = 64, bits = 4, block_size = 32>(mixed, packed, scales)"
    return built(DECODER.format(head), packed=codes[..., order[0] :: 2] | codes[..., order[1] :: 2] << 4, scales=scales)


def test_a_decoder_in_four_bits_gets_the_originals_tokens():
    original = built(DECODER.format("MatMul(mixed, w1)"))
    row, own = judged(in_four_bits(), original), opconform.compare(original, "ort")
    assert row.verdict in ("agrees", "imprecise") and 0.05 < row.conversion_error < 0.2
    assert (row.scored_output, row.exclude) == ("logits", ["head"])
    assert [step.expected for step in row.steps] == [step.expected for step in own.steps] != []
    assert said(judged(in_four_bits(order=(1, 0)), original)) == ("differs", ["head"])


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


def test_a_node_that_only_hands_on_a_mask_is_not_blamed():
    text = """g (int32[2, 6] input_ids, int32[2, 6] mask) => (float[2, 6, 64] y) {{
        [embed] x, {} = com.microsoft.EmbedLayerNormalization(input_ids, , w0, w1, , gain, b0, mask)
        [attention] y = com.microsoft.Attention<num_heads = {}>(x, qkv, bias, {})
    }}"""
    values = {"qkv": np.hstack([weights()[f"w{n}"] for n in range(3)]), "bias": np.zeros(192, np.float32)}
    model = built(text.format("lengths", 4, "lengths"), **values)
    model.graph.node[0].attribute.append(helper.make_attribute("epsilon", 1e-12))
    inputs = {"input_ids": np.arange(12).reshape(2, 6), "mask": np.ones((2, 6), int)}
    row = judged(model, built(text.format("unused", 2, "mask"), **values), inputs)
    assert said(row) == ("differs", ["attention"])
    assert "its `num_heads` is 4, and the original's is 2" in row.nodes[0].cause


def test_a_gemm_is_listed_so_that_the_dynamic_quantizer_finds_it(tmp_path):
    model, original = conversion(
        "dynamic", tmp_path, built("g (float[4, 64] x) => (float[4, 64] y) { [fc] y = Gemm(x, w0, b0) }")
    )
    row = judged(model, original, max_error=1e-3)
    assert (row.verdict, row.exclude) == ("imprecise", ["fc"])
    names = ast.literal_eval(repr(row).partition("nodes_to_exclude=")[2])
    assert judged(converted(original, "dynamic_int8", tmp_path, exclude=names), original).error < 1e-6


def test_an_output_that_was_folded_to_a_constant_differs():
    model = built("g (float[64] x) => (float[64] y, float[64] b1) { y = Add(x, b0)  unused = Neg(b1) }")
    row = judged(model, built("g (float[64] x) => (float[64] y, float[64] z) { y = Add(x, b0)  z = Add(x, b1) }"))
    assert row.verdict == "differs" and "No node computes the output `b1`" in repr(row)


def test_rounding_may_change_the_size_of_an_inner_value(tmp_path):
    """The first element is above the threshold only in float32."""
    text = """g (float[64] x) => (float[1] y) <float one = {1}> {
        above = Greater(x, one)  kept = Compress(x, above)  size = Shape(kept)  ones = Expand(one, size)
        more = Add(kept, ones)  y = ReduceMean(more)
    }"""
    model, original = conversion("float16", tmp_path, built(text))
    assert said(judged(model, original, {"x": np.float32([1.0001, *np.linspace(2, 3, 63)])})) == ("agrees", [])


@pytest.mark.parametrize(("rows", "answer"), [(slice(2, 4), []), (slice(1, 4), ["scale"])])
def test_rows_that_nothing_reads_may_differ_beside_rounding(rows, answer, tmp_path):
    text = """g (float[4, 64] x) => (float[1, 1] y) <int64[2] first = {0, 1}> {
        [scale] h = Mul(x, factors)  p = MatMul(h, w0)  read = Gather(p, first)  y = ReduceMax(read)
    }"""
    factors = np.full((4, 1), 1.1, np.float32)
    original = built(text, factors=factors)
    factors[rows] = 9
    assert said(judged(conversion("float16", tmp_path, built(text, factors=factors))[0], original))[1] == answer


def test_a_small_fault_right_after_a_quantized_product_whose_name_is_lost(tmp_path):
    model, original = conversion("dynamic", tmp_path)
    assert said(judged(renamed(with_weight(model, "b0", lambda bias: bias * 1.05)), original)) == ("differs", ["bias0"])


def test_a_wrong_fusion_whose_name_is_lost():
    layer = "[skip] s1 = Add(a1, x)\n    [norm] n1 = LayerNormalization<epsilon = 1e-5>(s1, gain, b2)"
    fused = MLP.replace(layer, "[fused] n1 = com.microsoft.SkipLayerNormalization<epsilon = 1e-5>(a1, x, gain, b1)")
    row = judged(renamed(built(fused)), built(MLP))
    assert (said(row), row.nodes[0].replaces) == (("differs", ["fused"]), ["skip", "norm"])
