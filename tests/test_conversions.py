"""`compare --original`: right conversions raise no alarm, and broken ones are named."""

import numpy as np
import pytest
from onnx import helper, numpy_helper

from benchmarks.converters import renamed
from tests.conversions import CNN, CONVERSIONS, MASKED, MLP, ROWS, built, conversion, judged, said, weights, with_weight


def regions(row):
    (note,) = (one for one in row.notes if "subgraphs of up to" in one)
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
    assert row.verdict == "agrees" and "With padding on the left" in row.caveats[0]
    assert "agrees with a caveat" in repr(row) and "The model is right" not in repr(row)
    assert "padding on the left" not in repr(judged(original, original))
    row = judged(model, original, {"attention_mask": np.int32([[0, 0, 1, 1]])})
    assert (said(row), row.nodes[0].fused_with) == (("differs", ["lengths"]), ["attention"])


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


def test_a_wrong_fusion_is_not_taken_for_a_part_of_what_it_replaced():
    """With a doubled gain, it is nearer to the normalized value than to the one that it stands for."""
    text = "g (float[4, 64] x, float[4, 64] z) => (float[4, 64] y) {{ {}  y = {}(h, w1) }}"
    apart = """[sum] s = Add(x, z)  [norm] n = MeanVarianceNormalization<axes = [1]>(s)
        [scale] m = Mul(n, gain)  [shift] h = Add(m, b0)"""
    fused = "[fused] h = com.microsoft.SkipLayerNormalization(x, z, gain, b0)"
    half = weights()["gain"] / 2
    row = judged(renamed(built(text.format(fused, "Gemm"))), built(text.format(apart, "MatMul"), gain=half))
    assert (said(row), row.nodes[0].replaces) == (("differs", ["fused"]), ["sum", "norm", "scale", "shift"])


def test_a_scale_that_is_too_large_does_not_explain_its_own_error(tmp_path):
    """One large weight makes the steps so coarse that twice their error is as large as the result."""
    w0 = weights()["w0"]
    w0[0, 0], rows = 6.0, {"x": ROWS["x"] * (np.arange(64) > 0).astype(np.float32)}
    model, original = conversion(
        "dynamic", tmp_path, built("g (float[batch, 64] x) => (float[batch, 64] y) { [fc] y = MatMul(x, w0) }", w0=w0)
    )
    assert judged(model, original, rows).verdict == "imprecise"
    row = judged(with_weight(model, "w0_scale", lambda scale: 2 * scale), original, rows)
    assert row.verdict == "differs" and "times the original's `y`, as with a wrong scale" in row.nodes[0].cause
