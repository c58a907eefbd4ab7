"""Attention with int8 between its stages."""

from dataclasses import replace

import numpy as np

from backends.oracle.attention import rules
from backends.oracle.attention.dot_product import future_keys, padded_keys
from backends.oracle.attention.longformer import check_windowed_tokens, local_and_global
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import current, evaluating
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import merge_heads, split_heads
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.ordered.layouts import check_order, from_order, to_order, weights_from_order
from backends.oracle.ordered.matrices import check_steps, product_in_steps, to_int8
from generators.dtypes import Array
from generators.errors import InputError


def _through_int8(x: Bounded, scale: Bounded | None) -> Bounded:
    return x if scale is None else to_int8(x, scale) * scale


def _in_order(codes: Bounded, is_open: Array, order: int) -> Output:
    is_open = np.broadcast_to(is_open, codes.shape)
    return Output(to_order(f.where(is_open, 0, codes), order), open=to_order(Bounded(is_open), order).value > 0)


@validity_of("QOrderedAttention")
def _q_ordered_attention(node: Validity) -> None:
    rules.check_switches(node, "unidirectional")
    node.shape("input", "batch, sequence, input_hidden")
    for part, width in (("Q", "hidden"), ("K", "hidden"), ("V", "v_hidden")):
        node.shape(f"{part}_weight", f"input_hidden, {width}")
        node.shape(f"scale_{part}_weight", "", "1", width)
        node.shape(f"{part}_bias", width)
        check_order(node, "order_weight", node[f"{part}_weight"].shape, weights=True)
        check_steps(node, f"scale_{part}_gemm")
    node.require("qkv_hidden_sizes == [hidden, hidden, v_hidden]" if node.qkv_hidden_sizes else "v_hidden == hidden")
    node.let(head_size=rules.per_head(node, "hidden"), v_head_size=rules.per_head(node, "v_hidden"))
    check_order(node, "order_input", node["input"].shape)
    check_order(node, "order_output", (node.sequence, node.v_hidden))
    node.scalar("scale_input")
    check_steps(node, "scale_QKT_gemm", "scale_QKT_softmax", "scale_values_gemm")
    node.shape("past", "2, batch, num_heads, past_rows, head_size")
    node.let(total=node.sequence + (node.past_rows if node.has("past") else 0))
    forms = rules.ENDS, rules.ENDS_AND_STARTS, rules.PER_KEY, rules.PER_QUERY, rules.SQUARE
    rules.check_mask(node, "mask_index", *forms)
    rules.check_attention_bias(node)
    rules.computes_attention(node)


@formula
def QOrderedAttention(
    input: Array,
    scale_input: Bounded,
    scale_Q_gemm: Bounded,
    scale_K_gemm: Bounded,
    scale_V_gemm: Bounded,
    Q_weight: Array,
    K_weight: Array,
    V_weight: Array,
    scale_Q_weight: Bounded,
    scale_K_weight: Bounded,
    scale_V_weight: Bounded,
    Q_bias: Bounded,
    K_bias: Bounded,
    V_bias: Bounded,
    scale_QKT_gemm: Bounded | None,
    scale_QKT_softmax: Bounded | None,
    scale_values_gemm: Bounded,
    mask_index: Array | None,
    past: Array | None,
    attention_bias: Bounded | None,
    *,
    num_heads: int,
    order_input: int,
    order_weight: int,
    order_output: int,
    unidirectional: int = 0,
    qkv_hidden_sizes: list[int] | None = None,  # repeats the shapes of the weights
) -> Output:
    if past is not None or attention_bias is not None:
        raise InputError("the schema of QOrderedAttention gives `past` and `attention_bias` no meaning yet")
    x = from_order(input, order_input)
    batch, length, _ = x.shape

    def projected(weight: Array, scale_weight: Bounded, bias: Bounded, step: Bounded) -> Bounded:
        steps = product_in_steps(x, scale_input, weights_from_order(weight, order_weight), scale_weight, step)
        return split_heads(to_int8(steps + bias / step) * step, num_heads)

    q = projected(Q_weight, scale_Q_weight, Q_bias, scale_Q_gemm)
    k = projected(K_weight, scale_K_weight, K_bias, scale_K_gemm)
    v = projected(V_weight, scale_V_weight, V_bias, scale_V_gemm)
    scores = _through_int8(q @ k.swapaxes(-1, -2), scale_QKT_gemm) / f.sqrt(q.shape[-1])
    hidden = np.zeros((batch, 1, length, length), bool)
    if (padding := padded_keys(mask_index, batch, length, length)) is not None:
        hidden |= padding
    if unidirectional:
        hidden |= future_keys(length, 0, length)
    weights = _through_int8(f.softmax(f.where(hidden, -np.inf, scores)), scale_QKT_softmax)
    return _in_order(
        to_int8(merge_heads(weights @ v), scale_values_gemm),
        np.asarray(hidden[:, 0].all(-1, keepdims=True)),
        order_output,
    )


@validity_of("QOrderedLongformerAttention")
def _q_ordered_longformer_attention(node: Validity) -> None:
    check_windowed_tokens(node)
    for attribute in ("order_input", "order_output"):
        check_order(node, attribute, node["input"].shape)
    for prefix in ("", "global_"):
        node.shape(f"{prefix}weight", "hidden, 3 * hidden")
        node.shape(f"scale_{prefix}weight", "", "1", "3 * hidden")
        node.shape(f"{prefix}bias", "3 * hidden")
        check_order(node, f"order_{prefix}weight", node[f"{prefix}weight"].shape, weights=True)
    node.scalar("scale_input")
    check_steps(node, "scale_qkv_gemm", "scale_global_gemm", "scale_output")


@formula
def QOrderedLongformerAttention(
    input: Array,
    scale_input: Bounded,
    weight: Array,
    scale_weight: Bounded,
    bias: Bounded,
    scale_bias: Bounded,  # reserved
    scale_qkv_gemm: Bounded,
    mask: Bounded,
    global_weight: Array,
    scale_global_weight: Bounded,
    global_bias: Bounded,
    scale_global_gemm: Bounded,
    global_flags: Array,
    scale_output: Bounded,
    *,
    num_heads: int,
    window: int,
    order_input: int,
    order_weight: int,
    order_global_weight: int,
    order_output: int,
) -> Output:
    def projected(weight: Array, order: int, scale_weight: Bounded, bias_in_steps: Bounded, step: Bounded) -> Bounded:
        x, weights = from_order(input, order_input), weights_from_order(weight, order)
        return f.stored(to_int8(product_in_steps(x, scale_input, weights, scale_weight, step) + bias_in_steps) * step)

    with evaluating(replace(current(), storage=np.dtype(np.float16))):  # the type of the mask
        qkv = projected(weight, order_weight, scale_weight, bias, scale_qkv_gemm)
        global_qkv = projected(global_weight, order_global_weight, scale_global_weight, global_bias, scale_global_gemm)
        output, is_masked = local_and_global(qkv, global_qkv, mask, global_flags, num_heads, window)
        return _in_order(to_int8(f.stored(output), scale_output), is_masked, order_output)
