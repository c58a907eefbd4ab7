"""`compare --original`: what a conversion costs, and which nodes to leave unconverted."""

import ast
from types import SimpleNamespace

import numpy as np
import pytest

import opconform
from benchmarks.converters import renamed
from conformance.compare.conversion.probe import Probe
from reports.comparisons import advised
from reports.records import Exclusion, ModelComparison
from tests.conversions import (
    MLP,
    ROWS,
    built,
    conversion,
    judged,
    said,
    weights,
)
from tests.test_compare import spoiler


@pytest.mark.parametrize("change", [lambda model: model, renamed], ids=["names kept", "renamed"])
def test_an_overflow_and_the_nodes_that_must_stay_in_float32(change, tmp_path):
    original = built(MLP, w0=weights()["w0"] * 300, w1=weights()["w1"] * 300)
    row = judged(change(conversion("float16", tmp_path, original)[0]), original, ROWS)
    assert (row.verdict, row.nodes[0].name) == ("differs", "fc1")
    assert "float16 overflow" in row.nodes[0].cause
    assert set(row.exclude[:4]) == {"fc1", "bias1", "skip", "norm"}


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
    better = judged(*conversion("dynamic", tmp_path, original, row.exclude[:1]), ROWS)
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
    assert row.conversion_error == judged(model, original, ROWS).conversion_error < 0.05
    assert row.backend_error == pytest.approx(0.3, abs=0.01)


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


def test_a_gemm_is_listed_so_that_the_dynamic_quantizer_finds_it(tmp_path):
    model, original = conversion(
        "dynamic", tmp_path, built("g (float[4, 64] x) => (float[4, 64] y) { [fc] y = Gemm(x, w0, b0) }")
    )
    row = judged(model, original, max_error=1e-3)
    assert (row.verdict, row.exclude) == ("imprecise", ["fc"])
    names = ast.literal_eval(repr(row).partition("nodes_to_exclude=")[2].splitlines()[0])
    assert judged(*conversion("dynamic", tmp_path, original, names)).error < 1e-6


@pytest.mark.parametrize(("least", "count"), [(0.01, 20), (0.08, 14), (0.2, 12)])
def test_the_advice_ends_within_the_limit_or_else_where_the_error_is_halved(least, count):
    left = [max(0.25 - 0.01 * number - 1e-9, least) for number in range(1, 31)]
    exclusions = [Exclusion(f"n{number}", 0.01, error) for number, error in enumerate(left)]
    comparison = ModelComparison("ort", "imprecise", conversion_error=0.22, exclusions=exclusions)
    assert len(advised(SimpleNamespace(settings={}), comparison)) == count
