"""The rules of validity that these ops share. Sizes have the names of `backends.oracle.attention.rules`."""

import numpy as np

from backends.oracle.attention import rules
from backends.oracle.cached_attention.contiguous import Step, step_to
from backends.oracle.core.validity import Validity
from generators.dtypes import Array, name_of

_BOOLEANS_PER_RESULT = 32  # as many of them take the memory of one bounded result


def check_heads(node: Validity, tokens: str, key_tokens: str | None = None) -> None:
    """`query`, `key` and `value`, apart or packed. `tokens` is the form of their leading axes."""
    node.at_least(1, "num_heads", "kv_num_heads")
    node.require("num_heads % kv_num_heads == 0")
    node.together("key", "value")
    node.shape("query", f"{tokens}, hidden")
    node.let(packed_heads=node.num_heads + 2 * node.kv_num_heads)
    node.let(head_size=rules.per_head(node, "hidden", "num_heads" if node.has("key") else "packed_heads"))
    for name in ("key", "value"):
        node.shape(name, f"{key_tokens or tokens}, kv_num_heads * head_size")


def check_scoring(node: Validity) -> None:
    """The norms before the scores, the window, the cap and the sink."""
    node.together("q_norm_weight", "k_norm_weight")
    for name in ("q_norm_weight", "k_norm_weight"):
        node.shape(name, "head_size")
    node.at_least(0, "qk_norm_epsilon")
    if "softcap" in node.case.attributes:
        node.at_least(0, "softcap")
    node.require("local_window_size == -1 or local_window_size > 0")
    node.shape("head_sink", "num_heads")


def check_rotation(node: Validity, positions: Array, what: str = "the tokens' positions in `cos_cache`") -> None:
    """`positions` are those of the tokens that are not padding."""
    rules.check_switches(node, "do_rotary", "rotary_interleaved")
    node.together("cos_cache", "sin_cache")
    has_offset = "rotary_offset" in node.case.attributes
    if has_offset:
        node.require("0 <= rotary_offset <= head_size")
    if not node.do_rotary:
        return
    rules.check_given(node, "when `do_rotary` is 1", "cos_cache")
    for name in ("cos_cache", "sin_cache"):
        node.shape(name, "table_rows, rotary_pairs")
    node.require("table_rows > 0")
    node.require("rotary_offset + 2 * rotary_pairs <= head_size" if has_offset else "2 * rotary_pairs <= head_size")
    rules.check_values(node, what, positions, 0, node.table_rows - 1)


def check_quantization(node: Validity, side: str, cache: str) -> None:
    """`side` is `k` or `v`. A cache is quantized exactly if its elements have one byte."""
    node.one_of(f"{side}_quant_type", "NONE", "PER_TENSOR", "PER_CHANNEL")
    mode = getattr(node, f"{side}_quant_type")
    quantized = node.has(cache) and node[cache].itemsize == 1
    held = f"is {name_of(node[cache].dtype)}" if node.has(cache) else "is absent"
    node.check(quantized == (mode != "NONE"), f"`{side}_quant_type` must not be {mode} when `{cache}` {held}")
    if quantized:
        rules.check_given(node, "for a quantized cache", f"{side}_scale")
    if mode == "PER_TENSOR":
        node.broadcasts(f"{side}_scale", (1, 1, 1, 1))


def checked_step(node: Validity, totals: Array, what: str, new: Array | None = None) -> Step:
    """`totals` are the tokens of each sequence after this step, and `new` those that this step brings.

    Without `new`, only a first prompt can have padding: elsewhere nothing tells how long the past is.
    """
    node.scalar("total_sequence_length")
    node.let(total_sequence_length=node["total_sequence_length"].item())
    if new is None:
        node.require("total_sequence_length >= sequence")
    may_have_padding = new is not None or node.total_sequence_length == node.sequence
    fewest = min(node.sequence, 1) if may_have_padding else node.sequence
    rules.check_values(node, what, totals, fewest, node.total_sequence_length)
    return step_to(totals, node.sequence, new)


def real_tokens(step: Step, of_tokens: Array) -> Array:
    """The elements of a (batch, sequence) array that do not belong to padding."""
    real: Array = of_tokens[~step.padding[..., 0]]
    return real


def check_auxiliary(node: Validity, form: str) -> None:
    node.one_of("attention_mode", "selected_only", "local_plus_selected")
    node.one_of("selected_kv_source", "main", "auxiliary")
    rules.check_switches(node, "auxiliary_kv_shared")
    if node.selected_kv_source == "auxiliary":
        rules.check_given(node, "when `selected_kv_source` is auxiliary", "auxiliary_key")
        if not node.auxiliary_kv_shared:
            rules.check_given(node, "unless `auxiliary_kv_shared` is 1", "auxiliary_value")
        for name in ("auxiliary_key", "auxiliary_value"):
            node.shape(name, form)


def check_selection(node: Validity, lengths: Array) -> None:
    """`lengths` has, for each query, the number of entries that it selects from."""
    node.let(queries=len(lengths))
    node.shape("selected_indices", "queries, most_selected")
    node.shape("selected_counts", "queries")
    node.within("selected_counts", 0, node.most_selected)
    indices, used = node["selected_indices"], np.arange(node.most_selected) < node["selected_counts"][:, None]
    node.within("selected_indices", 0, lengths[:, None] - 1, used)
    node.check((indices[~used] == -1).all(), "`selected_indices` must hold -1 after the first `selected_counts`")
    rules.check_distinct(node, "a query's `selected_indices`", indices)


def computes_booleans(node: Validity, *sizes: int) -> None:
    node.computes(*sizes[:-1], -(-int(sizes[-1]) // _BOOLEANS_PER_RESULT))


def computes_grouped(node: Validity, batch: int, queries: int, keys: int) -> None:
    """The scores, the results, and the cache as the queries read it."""
    node.attends(batch, node.num_heads, queries, keys)
    node.computes(batch, node.num_heads, queries, node.head_size)
    node.computes(batch, node.kv_num_heads, node.head_size, keys)
    node.bytes += 4 * batch * queries * int(keys)  # the masks
