"""What the oracle allows a graph that an optimiser has rewritten, and what it does not."""

import numpy as np
import onnx

import opconform as api


def _model(body):
    return onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {body}')


def test_a_mask_that_is_filled_with_the_lowest_float_leaves_a_tight_bound():
    model = _model("""g (float[3] x, int64[3] mask) => (float[3] y) <float one = {1}, float fill = {-3.4028234e38}>
    { m = Cast<to=1>(mask) hidden = Sub(one, m) term = Mul(hidden, fill) s = Add(x, term) y = Softmax(s) }""")
    [(y, allowance)] = api.expected(model, {"x": np.float32([0.3, 0.3, 9]), "mask": np.int64([1, 1, 0])})
    assert y.tolist() == [0.5, 0.5, 0] and allowance.max() < 1e-5


def test_two_quantizations_may_be_merged_but_must_still_clip():
    model = _model("""g (float[3] x) => (float[3] y) <float a = {0.03}, float b = {0.02}, uint8 z = {128}>
    { p = QuantizeLinear(x, a, z) d = DequantizeLinear(p, a, z) q = QuantizeLinear(d, b, z)
    y = DequantizeLinear(q, b, z) }""")
    inputs = {"x": np.float32([0.048, 1.2, 3.5])}
    in_turn, merged, unclipped = (
        api.judge(model, inputs, [np.float32(y)]) for y in ([0.06, 1.2, 2.54], [0.04, 1.2, 2.54], [0.06, 1.2, 3.5])
    )
    assert [one.verdict for one in (in_turn, merged, unclipped)] == ["pass", "pass", "mismatch"]
    assert "merged" in merged.reading and "merged" not in in_turn.reading


def test_float_weights_of_a_quantized_input_may_lose_half_a_step_and_no_more():
    model = _model("""g (uint8[1,1] x) => (float[1,2] y) <float s = {1}, float[1,2] w = {0.503, 2.55}>
    { d = DequantizeLinear(x, s) y = Gemm(d, w) }""")
    rounded, further = (api.judge(model, {"x": np.uint8([[1]])}, [np.float32([[y, 2.55]])]) for y in (0.5, 0.51))
    assert (rounded.verdict, further.verdict) == ("pass", "mismatch") and "8 bits" in rounded.reading


def test_quantizations_are_merged_across_a_node_that_only_moves_elements():
    body = """g (float[2] x) => (float[2] y) <float a = {0.03}, float b = {0.02}, uint8 z = {128}>
    { p = QuantizeLinear(x, a, z) d = DequantizeLinear(p, a, z) m = BETWEEN(d) q = QuantizeLinear(m, b, z)
    y = DequantizeLinear(q, b, z) }"""
    inputs, merged = {"x": np.float32([0.048, 1.2])}, [np.float32([0.04, 1.2])]
    verdicts = [api.judge(_model(body.replace("BETWEEN", op)), inputs, merged).verdict for op in ("Transpose", "Abs")]
    assert verdicts == ["pass", "mismatch"]


def test_a_slice_of_a_shape_may_start_where_a_node_says():
    model = _model("""g (float[4,3,2] x, int64[1] back, float[1] fill) => (float[?,?] y) <int64[1] end = {9}>
    { start = Neg(back) sizes = Shape(x) last = Slice(sizes, start, end) y = Expand(fill, last) }""")
    inputs = {"x": np.zeros((4, 3, 2), np.float32), "back": np.int64([-1]), "fill": np.float32([7])}
    assert api.expected(model, inputs)[0][0].shape == (3, 2)
