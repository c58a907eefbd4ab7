"""GroupQueryAttention."""

import numpy as np

from backends.oracle.attention.dot_product import OVERWRITES_QUERIES
from backends.oracle.attention.rules import check_given, check_switches, check_values
from backends.oracle.cached_attention import rules
from backends.oracle.cached_attention.contiguous import Step, cache_format, step_to
from backends.oracle.cached_attention.parts import (
    Attention,
    CacheFormat,
    maybe_in_8_bits,
    mixed,
    normed,
    project_heads,
    rotated,
    sink_logits,
)
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Reading, defect, reading, wanted
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.infinities import indeterminate
from backends.oracle.core.layers import merge_heads
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array
from generators.errors import InputError

FIRST_POSITION_ONLY = Reading("a first prompt counts on from the first of `position_ids`")
EVERY_POSITION = Reading("a first prompt uses all of `position_ids`")
READS_CACHE = Reading("a first prompt reads its keys and values back from the quantized cache")
READS_INPUTS = Reading("a first prompt reads its keys and values before they are quantized")


def _evicted(tokens: Array, capacity: int, window: int) -> Array:
    """How many tokens a windowed cache has dropped by the time that it has seen `tokens`."""
    stride = capacity - window + 1
    evictions: Array = np.maximum(0, -((capacity - tokens) // stride))
    return stride * evictions


def _check_caches(node: Validity) -> None:
    node.together("past_key", "past_value")
    node.one_of("kv_cache_bit_width", 0, 4, 8)
    packed = node.has("past_key") and node["past_key"].dtype == np.uint8
    node.check(node.kv_cache_bit_width != (8 if packed else 4), "`kv_cache_bit_width` is 4 exactly for a uint8 cache")
    for side, name in (("k", "past_key"), ("v", "past_value")):
        node.shape(name, f"batch, kv_num_heads, past_rows, {'head_size / 2' if packed else 'head_size'}")
        rules.check_quantization(node, side, name)
        if getattr(node, f"{side}_quant_type") == "PER_CHANNEL":
            flat = "kv_num_heads * head_size", "kv_num_heads, head_size"
            broadcast = "head_size", "kv_num_heads | 1, 1, head_size", "batch | 1, kv_num_heads | 1, 1, head_size"
            node.shape(f"{side}_scale", *broadcast, *flat)
    if not node.has("past_key"):
        node.let(past_rows=0)


def _checked_step(node: Validity) -> Step:
    totals, new = node["seqlens_k"].ravel().astype(np.int64) + 1, node.case.value("query_seqlens")
    step = rules.checked_step(node, totals, "the lengths `seqlens_k` + 1", new)
    if new is not None:
        node.within("query_seqlens", 0, np.minimum(node.sequence, totals))
    if node.sliding_window_cache:
        node.require("0 < local_window_size <= past_rows")
        return step
    cached = step.total - (step.new if node.kv_sequence else 0)  # a layer that shares another's cache brings no keys
    check_values(node, "the tokens that `seqlens_k` counts in `past_key`", cached, 0, node.past_rows)
    if new is None:
        node.require("total_sequence_length <= past_rows or total_sequence_length == past_rows + kv_sequence")
    else:
        node.require("total_sequence_length >= sequence")
        rows = max(node.past_rows, node.total_sequence_length)
        check_values(node, "the ends of the padded chunks in `present_key`", cached + node.sequence, 0, rows)
    return step


def _check_positions(node: Validity, step: Step) -> None:
    if not (node.do_rotary and node.has("position_ids")):
        rules.check_rotation(node, rules.real_tokens(step, step.queries))
        return
    node.shape("position_ids", "batch, given_positions")
    node.require("given_positions >= sequence")
    given = node["position_ids"][:, : node.sequence]
    positions = [rules.real_tokens(step, given)]
    if (step.total == step.new).all():  # a first prompt counts on from the first one
        positions.append(rules.real_tokens(step, given[:1, :1] + step.queries))
    rules.check_rotation(node, np.concatenate(positions), "the positions that `position_ids` gives in `cos_cache`")


@validity_of("GroupQueryAttention")
def _group_query_attention(node: Validity) -> None:
    check_switches(node, "causal", "sliding_window_cache")
    node.one_of("smooth_softmax", -1, 0, 1)
    node.one_of("qk_output", 0, 1, 2)
    node.check(node.qk_output or not node.wants("output_qk"), "the output `output_qk` needs `qk_output` 1 or 2")
    rules.check_heads(node, "batch, sequence", "batch, kv_sequence")
    if not node.has("key"):
        node.let(kv_sequence=node.sequence)
    rules.check_scoring(node)
    node.require("causal == 1 or local_window_size == -1")
    for name in ("q_norm_epsilon", "k_norm_epsilon"):
        node.check(0 < node.case.attributes.get(name, 1) < np.inf, f"`{name}` must be finite and positive")
    _check_caches(node)
    node.shape("seqlens_k", "batch", "batch, 1")  # ONNX Runtime's own tests have both
    node.shape("query_seqlens", "batch")
    if node.has("query_seqlens"):
        check_given(node, "with `query_seqlens`", "past_key")
        node.require("causal == 1", "kv_sequence == sequence")
    if node.kv_sequence not in (node.sequence, 0):  # which the formula refuses
        return
    _check_positions(node, _checked_step(node))
    node.shape("attention_bias", "batch | 1, num_heads | 1, sequence, total_sequence_length")
    rows = node.past_rows + node.sequence if node.sliding_window_cache else node.total_sequence_length
    rules.computes_grouped(node, max(node.batch, 1), node.sequence, max(rows, node.past_rows))


@formula
def GroupQueryAttention(
    query: Bounded,
    key: Bounded | None,
    value: Bounded | None,
    past_key: Bounded | Array | None,
    past_value: Bounded | Array | None,
    seqlens_k: Array,
    total_sequence_length: Array,
    cos_cache: Bounded | None,
    sin_cache: Bounded | None,
    position_ids: Array | None,
    attention_bias: Bounded | None,
    head_sink: Bounded | None,
    k_scale: Bounded | None,
    v_scale: Bounded | None,
    q_norm_weight: Bounded | None,
    k_norm_weight: Bounded | None,
    query_seqlens: Array | None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float | None = None,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    sliding_window_cache: int = 0,
    smooth_softmax: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,  # follows from the cache's dtype
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
) -> tuple[Output | None, ...]:
    q, k, v = project_heads(query, key, value, num_heads, kv_num_heads)
    if k.shape[2] not in (q.shape[2], 0):
        raise InputError("the oracle cannot judge GroupQueryAttention with other numbers of new keys and of queries")
    sequence, longest = q.shape[2], int(total_sequence_length.item())
    step = step_to(seqlens_k + 1, sequence, query_seqlens)
    first_prompt = bool((step.total == step.new).all())
    capacity = 0 if past_key is None else past_key.shape[2]
    rows = max(capacity, longest, int(step.total.max(initial=0)))
    if sliding_window_cache:  # attend over the old rows and the new, and evict afterwards
        step = Step(step.total, step.new, sequence, _evicted(step.total - step.new, capacity, local_window_size))
        rows = capacity + sequence

    q = normed(q, q_norm_weight, q_norm_epsilon or qk_norm_epsilon)
    k = normed(k, k_norm_weight, k_norm_epsilon or qk_norm_epsilon)
    if do_rotary:
        positions = step.queries if position_ids is None else _given_positions(position_ids, q.shape, first_prompt)
        q = rotated(q, cos_cache, sin_cache, positions, rotary_interleaved)
        k = rotated(k, cos_cache, sin_cache, positions[:, : k.shape[2]], rotary_interleaved)

    read, presents = [], []
    for name, new, past, quantization, cache_scale in (
        ("key", k, past_key, k_quant_type, k_scale),
        ("value", v, past_value, v_quant_type, v_scale),
    ):
        quantized = quantization != "NONE"
        form = cache_format("query" if past is None else f"past_{name}", cache_scale if quantized else None, new.shape)
        cache = step.appended(None if past is None else form.unpacked(past), form.encoded(new), rows)
        if sliding_window_cache:
            present = _after_eviction(cache, form, f"present_{name}", step, capacity, local_window_size)
        else:
            cache = form.settled(cache, f"present_{name}")
            present = step.present(cache, form)
        presents.append(present)
        if quantized and first_prompt and new.size and reading(READS_CACHE, READS_INPUTS) == READS_INPUTS:
            read.append(step.appended(None, new, rows))
        else:
            read.append(step.readable(form.decoded(cache)))

    attention = Attention(scale or None, softcap, sink_logits(head_sink, smooth_softmax))
    visible = step.visible(rows, causal, local_window_size)

    bias = None
    if attention_bias is not None:
        columns = np.minimum(step.keys(rows), attention_bias.shape[-1] - 1)[:, None, None]
        bias = attention_bias.rearranged(lambda array: np.take_along_axis(array, columns, -1))
    keys, values = map(maybe_in_8_bits, read)
    if sequence == num_heads and defect(OVERWRITES_QUERIES):
        q = q.copy()
        for head in range(num_heads - 1):
            q[:, head + 1 :, head] = attention(q, keys, values, visible, bias)[:, head, head + 1 :]
    if not wanted("output_qk"):
        return _output(attention(q, keys, values, visible, bias), step), *presents, None
    scores = attention.scores(q, keys, bias)
    weights = attention.weights(scores, visible)
    output = _output(mixed(weights, values), step)
    open_qk = step.padding[:, None] | ((~visible | np.isneginf(scores.value)) & (qk_output == 1))
    qk = weights if qk_output == 2 else f.where(visible, scores, 0)
    open_qk = open_qk | np.broadcast_to(indeterminate(qk), qk.shape).any(-1, keepdims=True)
    return output, presents[0], presents[1], Output(qk[..., :longest], open=open_qk[..., :longest])


def _output(context: Bounded, step: Step) -> Output:
    """A bias of -inf can hide all keys from a query."""
    merged = merge_heads(context)
    return Output(merged, open=step.padding | indeterminate(merged))


def _given_positions(position_ids: Array, shape: tuple[int, ...], first_prompt: bool) -> Array:
    batch, _, sequence, _ = shape
    if position_ids.size == 1:
        return position_ids.reshape(1, 1) + np.arange(sequence)
    positions = position_ids.reshape(batch, position_ids.shape[-1])[:, :sequence]
    counted = positions[:1, :1] + np.arange(sequence)
    if first_prompt and (positions != counted).any():
        return positions if reading(FIRST_POSITION_ONLY, EVERY_POSITION) == EVERY_POSITION else counted
    return positions


def _after_eviction(cache: Bounded, form: CacheFormat, name: str, step: Step, capacity: int, window: int) -> Output:
    """The rows of `cache` that stay resident. Their codes are settled in `cache` too."""
    after = Step(step.total, step.new, step.sequence, _evicted(step.total, capacity, window))
    b, row = np.arange(len(cache))[:, None], np.minimum(after.keys(capacity) - step.oldest, cache.shape[2] - 1)
    resident = form.settled(cache[b, :, row].swapaxes(1, 2), name)
    cache[b, :, row] = resident.swapaxes(1, 2)
    return Output(form.packed(resident), open=after.unused(capacity))
