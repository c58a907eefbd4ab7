from backends.oracle.attention import caches, dot_product, multi_head
from conformance.rules import rule

_FUTURE = {
    dot_product.FUTURE_IS_FILTERED: "The causal mask may be a part of the mask that `mask_filter_value` fills.",
    dot_product.FUTURE_IS_FILTERED_AGAIN: "The schema does not say how the causal mask and the padding combine.",
}
_ALIGNMENT = dict.fromkeys(
    [dot_product.ALIGNS_FIRST, dot_product.ALIGNS_LAST],
    "With more or fewer new keys than queries, the schema does not say which keys are previous.",
)
_QK = {dot_product.QK_IS_BARE: "The schema calls `qk` the normalized Q * K. ONNX Runtime adds mask and bias to it."}
_CACHED_BIAS = {
    multi_head.CACHE_GETS_BIAS: "The schema does not exempt them. ONNX Runtime takes their bias to be zero.",
}
_KEY_LAYOUT = {
    caches.KEYS_IN_ROWS: "The striped layout is a contract with the CUDA search ops. On the CPU nothing reorders keys.",
}
_STRIPES_IN_A_SEARCH = {
    caches.KEYS_IN_STRIPES: "In a step of a beam search, CUDA reads the shared `past_key` and a 4-D `key` so.",
}
_CROSS_STRIPES = {
    caches.KEYS_IN_STRIPES: "The schema says so only of `past_key`. CUDA reads a 4-D `key` in the same way.",
}

_MASK_GAPS = [
    "`mask_filter_value` is added to the scaled products of masked keys, as in ONNX Runtime.",
    "The result of a query whose keys are all masked, by the masks or by a bias below -1000, is open.",
    "A `scale` of 0 stands for the default, as in ONNX Runtime.",
]
_SHARED_GAP = "In a buffer that past and present share, the rows past the sequence's end are open."
_BEAM_GAP = "`cache_indirection` chooses what is attended to. The present state is not reordered by it."
_QK_GAP = "Where `qk` includes the mask, its masked elements are open."
_OFFSETS_GAP = "A mask of 3 * batch_size + 2 elements is not explained. It starts with the key lengths, which decide."
_ROTARY_GAP = "`do_rotary` is not explained. As in ONNX Runtime's CUDA kernel, it is GPT-NeoX's, with base 10000."

rule(
    "MultiHeadAttention",
    accepts={**_FUTURE, **_ALIGNMENT, **_QK, **_CACHED_BIAS, **_STRIPES_IN_A_SEARCH},
    gaps=[
        *_MASK_GAPS,
        _OFFSETS_GAP,
        _QK_GAP,
        _SHARED_GAP,
        _BEAM_GAP,
        "Past and present share a buffer where `past_sequence_length` is given.",
        "Causal cross-attention is not defined. ONNX Runtime's CPU kernel aligns the queries with the first new key "
        "but never masks the last query. Aligning all queries with the first or the last key passes too.",
    ],
)
rule(
    "DecoderMaskedMultiHeadAttention",
    accepts={**_QK, **_CACHED_BIAS, **_KEY_LAYOUT, **_CROSS_STRIPES},
    gaps=[*_MASK_GAPS, _QK_GAP, _SHARED_GAP, _BEAM_GAP],
)
rule(
    "Attention",
    accepts=_FUTURE,
    gaps=[
        *_MASK_GAPS,
        _OFFSETS_GAP,
        _ROTARY_GAP,
        _SHARED_GAP,
        "Of a 4-D mask, the rows of the new tokens' positions are used, as in ONNX Runtime's CUDA kernel.",
    ],
)
rule(
    "QAttention",
    accepts=_FUTURE,
    gaps=[
        *_MASK_GAPS,
        _ROTARY_GAP,
        "`mask_index` is documented as 1-D. Quantized models keep the masks of Attention, so those are taken too.",
        "No input gives the filled length of a shared buffer, so `past_present_share_buffer` is only tried at 0.",
    ],
)
rule("DecoderMaskedSelfAttention", accepts=_KEY_LAYOUT, gaps=[*_MASK_GAPS, _ROTARY_GAP, _SHARED_GAP, _BEAM_GAP])
rule(
    "DecoderAttention",
    gaps=[
        *_MASK_GAPS[:2],
        "The schema has no equations. As in ONNX Runtime's CUDA kernel, true in `key_padding_mask` is padding, "
        "self-attention does not read `key` and is not causal, and caches need both `use_past` and `has_layer_state`.",
    ],
)
rule("PackedMultiHeadAttention", gaps=["The op has no mask, so `mask_filter_value` has no effect."])
rule(
    "LongformerAttention",
    gaps=[
        "As in the Longformer paper, every token also attends to the global tokens, once each. Only the results of "
        "global tokens use the global weights.",
        "The result of a masked token is open.",
    ],
)
rule(
    "RelativePositionBias",
    reason="A distance on the border between two buckets may fall into either.",
    gaps=[
        "The buckets are those of T5. Unless `is_bidirectional`, keys ahead of the query are in bucket 0.",
        "`bias_table` is column-major: its elements are in the order (num_heads, num_buckets), despite its shape.",
    ],
)
rule("GatedRelativePositionBias", gaps=["With `token_offset`, the rows of padding tokens are open."])
