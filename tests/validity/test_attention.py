"""The rules of the attention, rotary, indexer and ordered ops name what a case breaks."""

import re
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import pytest

from backends.oracle.driver.catalog import FORMULAS
from backends.oracle.driver.validation import checked_evaluation, validate
from generators.case import Case
from generators.drawing import draw_cases
from generators.errors import InputError, Invalid

FAMILIES = "attention", "cached_attention", "rotary", "sparse_indexers", "ordered"
Change = Callable[[Case], Case]


def drawn(op: str, *needs: str) -> Case:
    """The first case without an empty input that has these inputs and `attribute=value`s, and lacks each `no input`."""
    for _, case in draw_cases(op, 0, 2000):
        names = {case.schema.input_name(n) for n, given in enumerate(case.inputs) if given}
        facts = names | {f"no {slot.name}" for slot in case.schema.inputs if slot.name not in names}
        facts |= {f"{name}={value}" for name, value in case.attributes.items()}
        if facts.issuperset(needs) and all(given.value.size for given in case.inputs if given):
            return case
    raise LookupError(needs)


def edited(name: str, edit: Callable[[np.ndarray], object]) -> Change:
    return lambda case: case.with_value(name, np.asarray(edit(case[name]), case[name].dtype))


def holding(name: str, value: float, at: int = 0) -> Change:
    return edited(name, lambda old: np.where(np.arange(old.size) == at % old.size, value, old.flat).reshape(old.shape))


def longer(name: str, axis: int = -1) -> Change:
    return edited(name, lambda old: old.take(range(old.shape[axis] + 1), axis, mode="wrap"))


def without(*names: str) -> Change:
    def change(case: Case) -> Case:
        kept = (None if case.schema.input_name(n) in names else given for n, given in enumerate(case.inputs))
        return replace(case, inputs=tuple(kept))

    return change


def setting(**attributes: object) -> Change:
    return lambda case: replace(case, attributes={**case.attributes, **attributes})


def cut_tables(case: Case) -> Case:
    for name in ("cos_cache", "sin_cache"):
        case = case.with_value(name, case[name][..., :1, :])
    return case


def past_the_tables(case: Case) -> Case:
    table = case["cosine" if case.op == "RMSNormRotary" else "cos_cache"]
    return holding("position_ids", table.shape[-2])(case)


SHARED, ROTARY, QSA, CSA = "past_present_share_buffer=1", "do_rotary=1", "policy_mode=qsa", "policy_mode=csa"
# By op: what the case needs, the change, and a part of the message.
BROKEN: dict[str, list[tuple[list[str], Change, str]]] = {
    "Attention": [
        ([], setting(qkv_hidden_sizes=[2, 4, 2]), "qkv_hidden_sizes[0] == qkv_hidden_sizes[1]"),
        ([SHARED], holding("past_sequence_length", 999), "past_sequence_length + new_keys <= past_rows"),
        ([SHARED], without("past_sequence_length"), "`past_sequence_length` must be given"),
        (["mask_index"], holding("mask_index", -1), "`mask_index` must lie from 0"),
        (["past"], lambda case: replace(case, outputs=case.outputs[:1]), "`past` needs the output `present`"),
    ],
    "QAttention": [([], edited("weight_scale", lambda _: [1, 1]), "`weight_scale` must have the shape")],
    "DecoderAttention": [([], longer("kv_weight"), "`kv_weight` must have the shape [hidden, 2 * hidden]")],
    "DecoderMaskedSelfAttention": [
        ([], longer("input", 1), "`input` must have the shape [batch, 1, input_hidden]"),
        (["cache_indirection"], holding("cache_indirection", 3), "`cache_indirection` must lie from 0"),
    ],
    "MultiHeadAttention": [
        (["attention_bias"], longer("attention_bias"), "[batch | 1, num_heads | 1, sequence, total]"),
        (["past_key"], without("past_value"), "`past_key`, `past_value` must be given together"),
    ],
    "DecoderMaskedMultiHeadAttention": [
        (["past_key", "no cache_indirection", "beam_width"], holding("beam_width", 2), "`cache_indirection` must be"),
        (["output_qk=1"], setting(output_qk=0), "`qk` needs `output_qk`"),
    ],
    "LongformerAttention": [
        ([], setting(window=7), "sequence % (2 * window) == 0"),
        ([], holding("mask", 1), "`mask` must lie from -inf to 0"),
    ],
    "RemovePadding": [([], holding("sequence_token_count", 999), "`sequence_token_count` must lie from 0")],
    "RestorePadding": [([], holding("token_offset", 0, -1), "`token_offset` must be distinct")],
    "PackedAttention": [
        ([], holding("cumulative_sequence_length", -1, 1), "`cumulative_sequence_length` must not decrease"),
        ([], edited("token_offset", np.flip), "`token_offset` must start with the places"),
    ],
    "PackedMultiHeadAttention": [([], holding("cumulative_sequence_length", 999, -1), "must end at the number of")],
    "RelativePositionBias": [
        ([], setting(max_distance=1), "max_distance > exact_buckets"),
        ([], holding("key_length", -1), "`key_length` must lie from 0"),
    ],
    "GatedRelativePositionBias": [
        ([], longer("weight"), "D % 2 == 0"),
        (["token_offset"], without("token_offset"), "`token_offset` must be given"),
    ],
    "GroupQueryAttention": [
        ([], holding("seqlens_k", 9999), "the lengths `seqlens_k` + 1 must lie"),
        (["sliding_window_cache=1"], setting(local_window_size=999), "local_window_size <= past_rows"),
        ([ROTARY, "no position_ids"], cut_tables, "positions in `cos_cache` must lie from 0 to 0"),
        (["position_ids"], past_the_tables, "the positions that `position_ids` gives"),
        (["query_seqlens"], holding("query_seqlens", -1), "`query_seqlens` must lie from 0"),
        (["k_scale"], without("k_scale"), "`k_scale` must be given"),
        (["k_scale"], setting(v_quant_type="NONE"), "`v_quant_type` must not be NONE"),
        (["causal=0"], setting(local_window_size=2), "causal == 1 or local_window_size == -1"),
    ],
    "SparseAttention": [
        ([], holding("block_col_indices", 99), "`block_col_indices` must lie from 0"),
        ([], holding("block_row_indices", 1), "`block_row_indices` must start at 0"),
        ([], holding("total_sequence_length", 9999), "total_sequence_length <= past_rows"),
    ],
    "DynamicSparseAttention": [
        ([], holding("selected_counts", 99), "`selected_counts` must lie from 0"),
        ([], edited("selected_counts", np.zeros_like), "`selected_indices` must hold -1 after"),
        (["key_scale"], holding("key_scale", 0), "`key_scale` must be finite and positive"),
    ],
    "PagedAttention": [
        ([], holding("block_table", 999), "`block_table` must lie from -1"),
        ([], holding("past_seqlens", 9999), "which `block_table` has to map"),
        (["slot_mapping"], edited("slot_mapping", np.zeros_like), "`slot_mapping` gives the new tokens must be"),
        (["attention_metadata"], holding("attention_metadata", 1, 1), "attention_metadata[1] < longest"),
        (["value"], setting(kv_cache_layout="LATENT"), "`value` must be absent"),
    ],
    "SparsePagedAttention": [
        (["auxiliary_lengths"], holding("auxiliary_lengths", 999), "`auxiliary_lengths` must lie from 0"),
        ([], holding("selected_indices", 9999), "`selected_indices` must lie from 0"),
    ],
    "RotaryEmbedding": [
        ([], past_the_tables, "`position_ids` must lie from 0"),
        ([], setting(rotary_embedding_dim=2, num_heads=0), "`rotary_embedding_dim` needs `num_heads`"),
    ],
    "MRotaryEmbedding": [
        ([], setting(mrope_section=[0, 0, 0]), "2 * sum(mrope_section) == rotary_dim"),
        ([], holding("position_ids", -1), "`position_ids` must lie from 0"),
    ],
    "GemmaRotaryEmbedding": [([], longer("k", 1), "`k` must have the shape [batch, num_heads, sequence, dim]")],
    "RMSNormRotary": [
        ([], setting(input_start=999), "input_start + width <= stride"),
        ([], past_the_tables, "`position_ids` must lie from 0"),
    ],
    "SparseAttentionIndexer": [
        ([QSA], setting(index_topk=1), "`index_topk` must be omitted"),
        ([QSA], cut_tables, "the positions in `cos_cache` must lie"),
        ([CSA], without("gate"), "`gate` must be given"),
    ],
    "PackedSparseAttentionIndexer": [
        ([], holding("cumulative_sequence_lengths", 1), "`cumulative_sequence_lengths` must start at 0"),
        ([CSA], past_the_tables, "`position_ids` must lie from 0"),
    ],
    "PackedSparseAttentionIndexerMerge": [(["range_ends"], without("range_ends"), "`range_ends` must be given")],
    "QuantizeWithOrder": [
        (["order_output=2"], longer("input"), "needs whole tiles of 1 by 32"),
        ([], holding("scale_input", 0), "`scale_input` must not be 0"),
    ],
    "DequantizeWithOrder": [([], setting(to=11), "`to` must be one of [1, 10]")],
    "QOrderedGelu": [([], setting(order_X=0, order_Y=1), "order_X == order_Y")],
    "QOrderedLayerNormalization": [([], longer("scale"), "`scale` must have the shape")],
    "QOrderedMatMul": [
        (["order_B=3"], setting(order_A=1), "`order_A` must be 2 when `order_B` is 3"),
        (["C"], without("scale_C"), "`scale_C` must be given with `C`"),
    ],
    "QOrderedAttention": [([], setting(qkv_hidden_sizes=[1, 1, 1]), "qkv_hidden_sizes == [hidden, hidden, v_hidden]")],
    "QOrderedLongformerAttention": [([], holding("global", 2), "`global` must lie from 0 to 1")],
}


def test_the_table_has_every_op_of_these_families():
    assert set(BROKEN) == {op for op, formula in FORMULAS.items() if formula.__module__.split(".")[2] in FAMILIES}


@pytest.mark.parametrize(
    ("op", "needs", "change", "rule"),
    [pytest.param(op, *row, id=f"{op}-{n}") for op, rows in BROKEN.items() for n, row in enumerate(rows)],
)
def test_the_broken_rule_is_named(op, needs, change, rule):
    case = drawn(op, *needs)
    validate(case)
    with pytest.raises(Invalid, match=re.escape(rule)):
        validate(change(case))


@pytest.mark.parametrize(
    ("op", "change"),
    [
        ("MultiHeadAttention", edited("query", lambda old: np.resize(old, (len(old), 10**5, *old.shape[2:])))),
        ("RelativePositionBias", holding("query_length", 2**40)),
        ("DynamicSparseAttention", holding("total_sequence_length", 2**30)),
        ("PackedSparseAttentionIndexerMerge", setting(max_output_entries=2**30)),
    ],
)
def test_a_huge_result_is_refused_beforehand(op, change):
    self_attention = ["no key", "no key_padding_mask", "no attention_bias"] * (op == "MultiHeadAttention")
    with pytest.raises(InputError, match="too large to judge"):
        validate(change(drawn(op, *self_attention)))


def test_more_new_keys_than_queries_are_valid_but_not_judged():
    case = longer("key", 1)(longer("value", 1)(drawn("GroupQueryAttention", "key", "no query_seqlens")))
    validate(case)
    with pytest.raises(InputError, match="cannot judge"):
        checked_evaluation(case)


def assert_same_outputs(one: Case, other: Case) -> None:
    for mine, theirs in zip(checked_evaluation(one).outputs, checked_evaluation(other).outputs, strict=True):
        np.testing.assert_array_equal(mine.rounded(), theirs.rounded())


def test_heads_may_share_the_scales_of_their_channels():
    case = drawn("GroupQueryAttention", "k_quant_type=PER_CHANNEL", "kv_num_heads=2")
    scales = case["k_scale"][0, 0, 0]
    assert_same_outputs(case.with_value("k_scale", scales), case.with_value("k_scale", np.tile(scales, (1, 2, 1, 1))))


def test_a_flattened_batch_takes_positions_by_sequence():
    cases = (case for _, case in draw_cases("RMSNormRotary", 0, 400) if case.attributes.get("flatten_batch"))
    case = next(case for case in cases if min(case["X"].shape[:2]) > 1 and case["position_ids"].ndim == 2)
    assert_same_outputs(case, case.with_value("position_ids", case["position_ids"].reshape(case["X"].shape[:2])))
