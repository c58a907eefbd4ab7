"""How `compare` divides a model: large nodes into parts, and the graph between its fusions."""

import numpy as np
import onnx
import pytest
from onnx import helper

from conformance.compare import exposure, parts
from conformance.compare.layout import Layout
from tests.test_compare import QUANTIZED_LAYER, model_file, spoiler, stack
from tests.test_compare_verdicts import said

LARGE = """g (int64[3] ids) => (float[3, 128] y) {
    e = Gather(w0, ids)  w = DequantizeLinear(c0, step)  t = Transpose(w)  [product] p = MatMul(e, t)
    [gemm] g = Gemm<transB = 1>(p, w1)  [softmax] s = Softmax<axis = -1>(g)  [sum] y = Add(s, p) }"""


@pytest.mark.parametrize("node", ["", "product", "gemm", "softmax", "sum"])
def test_large_nodes_are_judged_in_parts_and_in_several_runs(node, tmp_path, compare, monkeypatch):
    monkeypatch.setattr(parts, "_PART_ELEMENTS", 200)
    monkeypatch.setattr(parts, "_MOST_ELEMENTS", 1000)
    monkeypatch.setattr(exposure, "_BYTES_AT_ONCE", 100)
    (row,) = compare(model_file(tmp_path, LARGE), spoiler(tmp_path, f"return node.name == {node or None!r} and 1.05"))
    assert said(row) == (("differs", [node]) if node else ("agrees", []))
    assert row["judged_by"]["oracle"] == 7


def test_blocks_of_weights_stay_whole_in_each_part(monkeypatch):
    monkeypatch.setattr(parts, "_PART_ELEMENTS", 40)
    nodes = [
        helper.make_node("DequantizeLinear", ["codes", "scales"], ["w"], axis=1, block_size=4),
        helper.make_node("MatMul", ["x", "w"], ["y"]),
    ]
    values = {"x": np.ones((1, 4)), "codes": np.ones((4, 22), np.int8), "scales": np.arange(24.0).reshape(4, 6)}
    found = list(parts.parts(nodes, values))
    weights = [
        one.values["codes"] * one.values["scales"].repeat(4, 1)[:, : one.values["codes"].shape[1]] for one in found
    ]
    assert len(found) > 1
    np.testing.assert_array_equal(np.concatenate(weights, 1), values["scales"].repeat(4, 1)[:, :22])


def test_the_cuts_between_fusions_leave_a_quantized_product_whole(tmp_path):
    layout = Layout(onnx.load(stack(tmp_path, QUANTIZED_LAYER, 3)).graph, {})
    assert layout.cuts_between_fusions(set(layout.makers)) == {"x1", "x2", "x3"}
