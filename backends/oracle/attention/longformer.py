"""Attention within a window, with a few global tokens."""

import numpy as np

from backends.oracle.attention import rules
from backends.oracle.attention.dot_product import attend, linear, split_qkv
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import merge_heads
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array


def local_and_global(
    qkv: Bounded, global_qkv: Bounded, mask: Bounded, global_flags: Array, heads: int, window: int
) -> tuple[Bounded, Array]:
    """The result, and which of its rows are those of masked tokens."""
    is_global, positions = global_flags != 0, np.arange(qkv.shape[1])
    unseen = (np.abs(positions - positions[:, None]) > window) & ~is_global[:, None, None, :]
    bias = mask[:, None, None, :]
    context = attend(*split_qkv(qkv, heads), bias=bias, padding=unseen, filter_value=-np.inf).context
    if is_global.any():
        of_global = attend(*split_qkv(global_qkv, heads), bias=bias).context
        context = f.where(is_global[:, None, :, None], of_global, context)
    is_masked = mask.value[..., None] != 0
    return f.where(is_masked, 0, merge_heads(context)), is_masked


def check_windowed_tokens(node: Validity) -> None:
    node.shape("input", "batch, sequence, hidden")
    size = rules.per_head(node, "hidden")
    node.let(head_size=size, v_head_size=size, total=node.sequence)
    node.require("window > 0", "sequence % (2 * window) == 0")
    for name in ("mask", "global"):
        node.shape(name, "batch, sequence")
    node.within("global", 0, 1)
    rules.computes_attention(node)


@validity_of("LongformerAttention")
def _longformer_attention(node: Validity) -> None:
    check_windowed_tokens(node)
    node.within("mask", high=0)
    stacked = node.shape("weight", "hidden, 3 * hidden", "3, hidden, hidden")
    node.shape("global_weight", "3, hidden, hidden" if stacked else "hidden, 3 * hidden")
    node.shape("bias", "5 * hidden" if stacked else "3 * hidden")
    node.shape("global_bias", "hidden" if stacked else "3 * hidden")


@formula
def LongformerAttention(
    input: Bounded,
    weight: Bounded,
    bias: Bounded,
    mask: Bounded,
    global_weight: Bounded,
    global_bias: Bounded,
    global_flags: Array,
    *,
    num_heads: int,
    window: int,
) -> Output:
    if weight.ndim == 3:  # ONNX Runtime's other format: stacked weights, and the global K and V bias behind `bias`
        weight, global_weight = (f.concatenate(list(stack), axis=1) for stack in (weight, global_weight))
        bias, of_global_kv = f.split(bias, [weight.shape[1]])
        global_bias = f.concatenate([global_bias, of_global_kv])
    qkv, global_qkv = linear(input, weight, bias), linear(input, global_weight, global_bias)
    output, is_masked = local_and_global(qkv, global_qkv, mask, global_flags, num_heads, window)
    return Output(output, open=is_masked)
