"""Attention with int8 between its stages."""

from dataclasses import replace

import numpy as np

from backends.oracle.attention.dot_product import future_keys, padded_keys
from backends.oracle.attention.longformer import local_and_global
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import current, evaluating
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import merge_heads, split_heads
from backends.oracle.ordered.layouts import from_order, to_order, weights_from_order
from backends.oracle.ordered.matrices import product_in_steps, to_int8
from generators.dtypes import Array
from generators.errors import InputError


def _through_int8(x: Bounded, scale: Bounded | None) -> Bounded:
    return x if scale is None else to_int8(x, scale) * scale


def _in_order(codes: Bounded, is_open: Array, order: int) -> Output:
    is_open = np.broadcast_to(is_open, codes.shape)
    return Output(to_order(f.where(is_open, 0, codes), order), open=to_order(Bounded(is_open), order).value > 0)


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
