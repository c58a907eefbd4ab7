"""For each layer, quantized product and search: a generated case that breaks one rule is invalid, and says which."""

import re
from dataclasses import replace

import numpy as np
import pytest

from backends.oracle.driver.catalog import FORMULAS
from backends.oracle.driver.evaluation import evaluate
from backends.oracle.driver.validation import checked_evaluation, validate
from generators.drawing import draw_cases
from generators.errors import InputError, Invalid

MODULES = {
    *("linear_attention", "causal_convolution", "search", "decoding", "recurrent", "experts", "engram", "dropout"),
    *("hyper_connections", "fused_projections", "embeddings", "weight_formats", "block_quantized", "normalization"),
}


# A change gives None for a case that does not suit it.
def edited(name, edit):
    def change(case):
        value = case.value(name)
        return None if value is None or not value.size else case.with_value(name, np.asarray(edit(value.copy(), case)))

    return change


def holds(name, number, at=-1):
    """`number` may be a function of the case."""

    def edit(value, case):
        value.flat[at] = number(case) if callable(number) else number
        return value

    return edited(name, edit)


def longer(name, axis=-1):
    return edited(name, lambda value, _: value.take(range(value.shape[axis] + 1), axis, mode="wrap"))


def cast(name, dtype):
    return edited(name, lambda value, _: value.astype(dtype))


def without(name):
    def change(case):
        at = case.schema.input_position(name)
        inputs = (*case.inputs[:at], None, *case.inputs[at + 1 :])
        return None if case.value(name) is None else replace(case, inputs=inputs)

    return change


def sets(**attributes):
    return lambda case: replace(case, attributes={**case.attributes, **attributes})


def every_output(case):
    return replace(case, outputs=tuple(f"y{n}" for n in range(len(case.schema.outputs))))


def where(condition, change):
    return lambda case: change(case) if condition(case) else None


def given(name):
    return lambda case: case.value(name) is not None


def absent(name):
    return lambda case: case.value(name) is None


def has(**attributes):
    return lambda case: all(case.attributes.get(name) == value for name, value in attributes.items())


def size(name, axis=0):
    return lambda case: case[name].shape[axis]


def is_gpt(case):
    return "encoder" not in case.attributes


def changed(op, change):
    for _, case in draw_cases(op, 0, 400):
        if variant := change(case):
            validate(case)
            return variant
    pytest.fail(f"no case of {op} suits the change")


BROKEN = [
    ("LinearAttention", without("decay"), "needs `decay`"),
    ("LinearAttention", sets(q_num_heads=3, kv_num_heads=2), "q_num_heads % kv_num_heads"),
    ("LinearAttention", sets(state_window=9), "state_window <= 8"),
    ("LinearAttentionGate", longer("dt_bias"), "`dt_bias` must have the shape [heads]"),
    ("GatedDeltaNet", holds("cu_seqlens", 1, at=0), "`cu_seqlens` must run from 0"),
    ("GatedDeltaNet", without("a_log"), "needs `a_log`"),
    ("GatedDeltaNet", without("capture_count"), "`capture_count` must be given exactly when"),
    ("GatedDeltaNetStateReplay", holds("metadata", 9), "kept_count <= capacity"),
    ("GatedDeltaNetStateReplay", holds("metadata", 2**62, at=0), "<= source_size"),
    ("Mamba2Verify", longer("ssm_state", 0), "`ssm_state` must have the shape [slots,"),
    ("CausalConvWithState", longer("weight", 1), "`weight` must have the shape [channels, 1, taps]"),
    ("CausalConvWithState", sets(ndim=2, channels_last=1), "ndim == 1 or channels_last == 0"),
    (
        "CausalConvWithState",
        where(lambda c: c.attributes.get("input_channels"), sets(input_channel_offset=99)),
        "<= width",
    ),
    (
        "VarlenCausalConvWithState",
        where(lambda case: len(case["initial_state"]) > 1, holds("cumulative_sequence_length", 0, at=1)),
        "a length of at least 1, not 0",
    ),
    ("VarlenCausalConvWithState", where(given("kernel_delta"), sets(delta_offset=9)), "projected_taps - 2"),
    ("ConvStateReplay", holds("metadata", 1, at=0), "source_offset % element_bytes"),
    ("GreedySearch", where(is_gpt, holds("max_length", size("input_ids", 1))), "`max_length` must exceed"),
    ("GreedySearch", where(is_gpt, holds("input_ids", 99)), "`input_ids` must lie from 0"),
    ("GreedySearch", holds("repetition_penalty", 0), "repetition_penalty > 0"),
    ("GreedySearch", where(is_gpt, sets(model_type=1)), "`encoder` must be given"),
    ("Sampling", sets(temperature=0.0), "temperature > 0"),
    ("Sampling", longer("presence_mask"), "`presence_mask` must have the shape [batch, vocabulary]"),
    ("BeamSearch", holds("num_return_sequences", 5), "num_return_sequences <= num_beams"),
    ("BeamSearch", where(has(model_type=1), holds("input_ids", 99)), "`input_ids` must lie from 0"),
    ("BeamSearch", sets(eos_token_id=99), "eos_token_id < vocabulary"),
    ("WhisperBeamSearch", holds("decoder_input_ids", 99), "`decoder_input_ids` must lie from 0"),
    ("WhisperBeamSearch", sets(no_speech_token_id=99), "no_speech_token_id < vocabulary"),
    ("BifurcationDetector", where(given("pred_tokens"), holds("prev_suffix_match_idx", -1)), "must lie from 0"),
    ("BifurcationDetector", sets(min_ngram_size=3, max_ngram_size=2), "min_ngram_size <= max_ngram_size"),
    ("NGramRepeatBlock", holds("input_ids", size("scores", 1)), "`input_ids` must lie from 0"),
    ("DynamicTimeWarping", where(lambda case: case["input"].ndim == 3, longer("input", 0)), "[1, rows, columns]"),
    ("SpeculativePrefixCommit", longer("ctl"), "`ctl` must hold"),
    ("AttnLSTM", holds("memory_seq_lens", 0), "`memory_seq_lens` must lie from 1"),
    ("AttnLSTM", without("QW"), "not defined without `QW`"),
    ("DynamicQuantizeLSTM", holds("sequence_lens", lambda case: len(case["X"]) + 1), "`sequence_lens` must lie"),
    ("DynamicQuantizeLSTM", sets(activations=["Tanh"]), "3 functions for each direction"),
    ("MoE", sets(k=99), "k <= experts"),
    ("MoE", longer("router_probs", 0), "`router_probs` must have the shape [tokens, experts]"),
    ("MoE", where(has(swiglu_fusion=1), sets(activation_type="geglu", swiglu_fusion=0)), "geglu needs"),
    ("QMoE", without("fc1_scales"), "needs `fc1_scales`"),
    ("QMoE", without("fc2_global_scale"), "needs `fc2_global_scale`"),
    ("QMoE", longer("fc2_zero_points"), "`fc2_zero_points` must have the shape"),
    ("QMoE", where(has(expert_weight_bits=3), holds("fc1_zero_points", 3)), "code of `fc1_zero_points` must be 4"),
    ("QMoE", where(has(expert_weight_bits=3), holds("fc2_scales", -1)), "finite and not negative"),
    ("MoEPacked", sets(down_type=40), "`down_type` must be one of"),
    ("MoEPacked", where(absent("router_weights"), sets(routed_scaling_factor=2.0)), "need `router_weights`"),
    ("MoEGroupRouter", sets(topk_group=9), "topk_group <= n_group"),
    ("MoEGroupRouter", every_output, "`router_probs` alone"),
    ("EngramGate", where(absent("conv_norm_scale"), every_output), "needs `conv_norm_scale`"),
    ("NGramHashMapping", holds("vocab_sizes", 0), "`vocab_sizes` must lie from 1"),
    ("VarlenNGramHashMapping", holds("cumulative_sequence_length", 999), "must run from 0"),
    ("HyperConnectionPreMix", sets(num_branches=997), "features % num_branches"),
    ("HyperConnectionPostMix", longer("stream_mix"), "[*rows, branches, branches]"),
    ("HyperConnectionLowRankMix", sets(gate_div=0.0), "gate_div != 0"),
    ("MatMulNBitsMlp", where(given("skip"), without("norm_scale")), "`skip` needs `norm_scale`"),
    ("MatMulNBitsQkv", longer("v_scales"), "`v_scales` must have the shape [Nkv, blocks]"),
    ("MatMulNBitsQLoRA", sets(lora_block_size=48), "`lora_block_size` must be a power of 2"),
    ("RouterGateUpProj", longer("W"), "(columns - router_size) % 2"),
    ("EmbedLayerNormalization", holds("input_ids", size("word_embedding")), "`input_ids` must lie from 0"),
    ("EmbedLayerNormalization", holds("position_ids", -1), "`position_ids` must lie from 0"),
    ("QEmbedLayerNormalization", holds("segment_ids", size("segment_embedding")), "`segment_ids` must lie from 0"),
    ("QEmbedLayerNormalization", without("segment_embedding_scale"), "together or not at all"),
    ("TorchEmbedding", holds("indices", size("weight")), "`indices` must lie from 0"),
    ("MatMulBnb4", longer("absmax"), "[ceil(N * K / block_size)]"),
    ("MatMulFpQ4", holds("B_shape", 999), "`B` must have the shape"),
    ("MatMulBlockQuantizedFp4Weight", longer("A"), "`A` must have the shape [*rows, K]"),
    ("MatMulBlockQuantizedFp8Weight", longer("b_scale"), "[N, ceil(K / block_size)]"),
    ("GatherPacked", sets(packed_type=2, K=33), "K % 32 == 0"),
    ("MatMulPacked", where(has(packed_type=40), holds("B", 0x80, at=0)), "highest bit clear"),
    ("MatMulNBits", holds("g_idx", size("scales", 1)), "`g_idx` must lie from 0"),
    ("MatMulNBits", cast("zero_points", "bfloat16"), "uint8 or of the type of `A`"),
    ("MatMulNBits", edited("B", lambda B, _: np.zeros((0, 99, B.shape[2]), B.dtype)), "`B` must have the shape"),
    ("GatherBlockQuantized", where(given("zero_points"), sets(block_size=0)), "`block_size` must be a power of 2"),
    ("GatherBlockQuantized", longer("zero_points"), "`zero_points` must have the shape"),
    ("SkipLayerNormalization", longer("skip", -2), "`skip` must have the shape"),
    ("SkipSimplifiedLayerNormalization", longer("gamma"), "`gamma` must have the shape [hidden]"),
    ("SimplifiedLayerNormalization", sets(axis=4), "`axis` must be one of"),
    ("GatedRMSNorm", edited("gate", lambda gate, _: gate[None]), "`gate` must have the shape"),
    ("BranchwiseRMSNorm", edited("scale", lambda scale, _: scale[None, None]), "`scale` must have the shape"),
    ("GroupNorm", sets(groups=997), "channels % groups"),
    ("SkipGroupNorm", longer("skip", 0), "`skip` must have the shape"),
    ("BiasDropout", longer("residual"), "`residual` must have the shape"),
    ("BitmaskBiasDropout", longer("bias"), "`bias` must have the shape"),
    ("BitmaskDropout", holds("ratio", 1), "0 <= ratio < 1"),
]


@pytest.mark.parametrize(("op", "change", "rule"), BROKEN, ids=[f"{op}: {rule}" for op, _, rule in BROKEN])
def test_the_broken_rule_is_named(op, change, rule):
    variant = changed(op, change)
    with pytest.raises(Invalid, match=re.escape(rule)):
        validate(variant)


def test_each_op_has_a_broken_rule():
    ops = {op for op, function in FORMULAS.items() if function.__module__.split(".")[2] in MODULES}
    assert {op for op, *_ in BROKEN} == ops


def with_3_bits(case):
    weights = case["B"]
    return sets(bits=3)(case.with_value("B", np.zeros((*weights.shape[:2], 6), np.uint8))) if weights.size else None


@pytest.mark.parametrize(
    ("op", "change", "reason"),
    [
        ("GreedySearch", holds("max_length", 2**30), "too large"),
        ("BeamSearch", holds("num_beams", 2**30), "too large"),
        ("CausalConvWithState", where(absent("past_state"), sets(dilation=2**40)), "too large"),
        ("MatMulNBits", where(has(block_size=16), where(absent("zero_points"), with_3_bits)), "weights of 3 bits"),
        ("AttnLSTM", where(lambda case: len(case["R"]) == 1, sets(activations=["Softmax"] * 3)), "Softmax"),
        ("MatMulNBitsMlp", sets(activation="gelu"), "does not define the activation"),
    ],
)
def test_a_valid_case_beyond_the_oracle_is_refused_and_not_invalid(op, change, reason):
    with pytest.raises(InputError, match=reason) as raised:
        checked_evaluation(changed(op, change))
    assert not isinstance(raised.value, Invalid)


def test_forced_tokens_need_no_start_token():
    case = changed("WhisperBeamSearch", where(given("decoder_input_ids"), where(absent("logits_processor"), sets())))
    attributes = {name: value for name, value in case.attributes.items() if name != "decoder_start_token_id"}
    sequences = checked_evaluation(replace(case, attributes=attributes)).outputs[0]
    assert np.array_equal(sequences.value, evaluate(case).outputs[0].value)


def test_a_packed_scale_of_nan_gives_nan():
    case = changed("GatherPacked", where(has(packed_type=2), edited("data", lambda data, _: data | 0xFF)))
    output = checked_evaluation(case).outputs[0].value
    assert output.size and np.isnan(output).all()
