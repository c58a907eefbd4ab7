"""Values, worked out without the oracle, for forms that no kernel on a CPU runs."""

from dataclasses import replace

import numpy as np
import pytest
from onnx import helper, numpy_helper

from backends.oracle.core.quantization import ROUNDS_TIES_AWAY
from backends.oracle.driver.evaluation import evaluate
from backends.oracle.driver.validation import checked_evaluation
from conformance.check.readings import Readings
from conformance.rules import rule_of
from generators.case import Case, Input
from generators.drawing import draw_cases
from generators.errors import InputError, Invalid
from generators.schema import schemas


def case_of(op, attributes, outputs=("y",), **inputs):
    slots = [slot.name for slot in schemas()[op].inputs]
    slots = slots[: max(map(slots.index, inputs)) + 1]
    return Case(op, attributes, tuple(Input(name, inputs[name]) if name in inputs else None for name in slots), outputs)


def result(case):
    return checked_evaluation(case).outputs[0]


@pytest.mark.parametrize(("shape", "expected"), [((0,), (0,)), ((2, 0), (2, 0)), ((0, 3), (0, 0))])
def test_the_tokens_of_no_texts(shape, expected):
    attributes = {"mark": 1, "mincharnum": 1, "pad_value": "#", "separators": [" "]}
    assert result(case_of("Tokenizer", attributes, X=np.empty(shape, object))).value.shape == expected


def test_a_scale_of_0_gives_dynamic_sparse_attention_equal_weights():
    def attended(**scale):
        past = np.zeros((1, 1, 2, 8), np.float32)
        tensors = dict.fromkeys(["query", "key", "value"], np.ones((1, 1, 8), np.float32))
        counts = {"selected_indices": [[0, 1]], "selected_counts": [2], "seqlens_k": [1], "total_sequence_length": 2}
        tensors |= {name: np.array(value, np.int32) for name, value in counts.items()}
        attributes = {"num_heads": 1, "kv_num_heads": 1, **scale}
        return result(case_of("DynamicSparseAttention", attributes, past_key=past, past_value=past, **tensors)).value

    np.testing.assert_allclose(attended(scale=0.0), 0.5)
    np.testing.assert_allclose(attended(), 1 / (1 + np.exp(-(8**0.5))))


@pytest.mark.parametrize(
    ("op", "in_a_search", "accepted"),
    [
        ("DecoderMaskedMultiHeadAttention", False, True),
        ("MultiHeadAttention", True, True),
        ("MultiHeadAttention", False, False),
    ],
)
def test_only_a_decoding_step_may_read_its_cross_keys_in_stripes(op, in_a_search, accepted):
    rng = np.random.default_rng(0)
    query, key, value = (rng.standard_normal(shape, np.float32) for shape in [(1, 1, 8), (1, 1, 3, 8), (1, 1, 3, 8)])
    search = {"past_sequence_length": np.int32([2]), "cache_indirection": np.zeros((1, 1, 4), np.int32)}
    stripes = np.concatenate([key[..., :4].ravel(), key[..., 4:].ravel()]).reshape(key.shape)
    case = case_of(op, {"num_heads": 1}, query=query, key=stripes, value=value, **(search if in_a_search else {}))
    weights = np.exp(key[0, 0] @ query[0, 0] / 8**0.5)
    got = np.float32(weights / weights.sum() @ value[0, 0]).reshape(query.shape)
    readings = Readings(case, [got], checked_evaluation(case), rule_of(op).accepts)
    assert any(not one.mismatches for one in readings.tight()) == accepted


def test_a_causal_convolution_on_a_plane_is_centred_on_its_rows():
    def convolved(weight):
        x, past = np.float32([[[[1, 2], [3, 4]]]]), np.float32([[[[5], [6]]]])
        case = case_of("CausalConvWithState", {"ndim": 2}, ("y", "state"), input=x, weight=weight, past_state=past)
        return [output.value[0, 0].tolist() for output in checked_evaluation(case).outputs]

    above_and_before_plus_own = np.float32([[[[10, 0], [0, 1], [0, 0]]]])
    assert convolved(above_and_before_plus_own) == [[[1, 2], [53, 14]], [[2], [4]]]
    with pytest.raises(InputError, match="even size"):
        convolved(above_and_before_plus_own[:, :, :2])


@pytest.mark.parametrize(
    ("metric", "rows", "error", "message"),
    [
        ("wminkowski", [[1, 2]], InputError, "no input gives its weights"),
        ("jensenshannon", [[1, -2]], Invalid, "must lie from 0"),
        ("mahalanobis", [[1, 2], [2, 4], [3, 6]], Invalid, "covariance that is invertible"),
    ],
)
def test_a_distance_that_is_not_defined_is_refused(metric, rows, error, message):
    with pytest.raises(error, match=message):
        result(case_of("CDist", {"metric": metric}, A=np.float32(rows), B=np.float32(rows)))


def with_telling_cross_qk(case, pairs):
    """Its decoder gets two layers of two heads, whose `qk` is 100 * layer + 1000 * head + the token that was fed."""
    decoder = type(case.attributes["decoder"])()
    decoder.CopyFrom(case.attributes["decoder"])
    decoder.initializer.append(numpy_helper.from_array(np.array([2, 3]), "last_axes"))
    decoder.node.append(helper.make_node("Cast", ["input_ids"], ["fed"], to=1))
    decoder.node.append(helper.make_node("Unsqueeze", ["fed", "last_axes"], ["fed_4d"]))
    for layer in range(2):
        offsets = np.float32([100 * layer, 100 * layer + 1000]).reshape(2, 1, 1)
        decoder.initializer.append(numpy_helper.from_array(offsets, f"offsets_{layer}"))
        decoder.node.append(helper.make_node("Add", ["fed_4d", f"offsets_{layer}"], [f"qk_{layer}"]))
        decoder.output.append(helper.make_tensor_value_info(f"qk_{layer}", 1, None))
    inputs = [*case.inputs, *[None] * (15 - len(case.inputs))]
    inputs[case.schema.input_position("cross_qk_layer_head")] = pairs and Input("pairs", np.int32(pairs))
    attributes = case.attributes | {"decoder": decoder, "decoder_output_cross_qk": 1}
    return replace(case, attributes=attributes, inputs=tuple(inputs), outputs=("sequences", "", "", "cross_qk"))


@pytest.mark.parametrize(("pairs", "offsets"), [(None, [0, 1000, 100, 1100]), ([[1, 0], [0, 1]], [100, 1000])])
def test_cross_qk_follows_each_returned_sequence_through_the_beams(pairs, offsets):
    rows = 0
    for _, case in draw_cases("WhisperBeamSearch", 0, 20):
        if case.attributes.get("decoder_output_cross_qk"):
            continue
        sequences, cross_qk = checked_evaluation(with_telling_cross_qk(case, pairs)).outputs
        begun = 1 if case.value("decoder_input_ids") is None else case["decoder_input_ids"].shape[1]
        judged = np.ones(cross_qk.value.shape, bool) if cross_qk.open is None else ~cross_qk.open
        for prompt, rank, pair, run, frame in np.argwhere(judged):
            fed = sequences.value[prompt, rank, begun + run]
            assert cross_qk.value[prompt, rank, pair, run, frame] == fed + offsets[pair]
        # All but the last token of a sequence went through the decoder.
        generated = (sequences.value[..., begun:] != case.attributes["pad_token_id"]).sum(-1)
        decided = True if sequences.open is None else ~sequences.open[..., 0]
        assert np.all(judged[:, :, 0, :, 0].sum(-1) >= generated - 1, where=decided)
        rows += judged.sum()
    assert rows


def test_cross_qk_of_a_layer_that_the_decoder_lacks_is_invalid():
    _, case = next(draw_cases("WhisperBeamSearch", 0, 1))
    with pytest.raises(Invalid, match="2 layers and 2 heads"):
        checked_evaluation(with_telling_cross_qk(case, [[2, 0]]))


@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "DynamicQuantizeLSTM"])
def test_a_default_run_shows_how_a_dynamic_quantization_rounds_ties(op):
    def is_caught(case):
        away = [output.rounded() for output in evaluate(case, frozenset([ROUNDS_TIES_AWAY])).outputs]
        return all(one.use > 1 for one in Readings(case, away, evaluate(case), rule_of(op).accepts).tight())

    assert any(is_caught(case) for _, case in draw_cases(op, 0, 50))
