"""The standard Attention and RotaryEmbedding, which share only their names with the contrib ops."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import helper

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import merge_heads, split_heads
from backends.oracle.core.rotary import rotate
from backends.oracle.graphs.standard import Values, require, standard
from generators.dtypes import Array, DType, is_float


def _bias_of(mask: Values | None, dtype: DType | None, keys: int, opset: int) -> Bounded:
    """What the mask adds to the scores. From opset 24, keys beyond its last axis are hidden, even if that is 1."""
    if mask is None:
        return f.zeros(keys)
    if not isinstance(mask, Bounded):
        mask = Bounded(np.where(mask, 0, -np.inf) if dtype == np.bool_ else mask)
    else:
        require(dtype is not None and is_float(dtype), "Attention with a mask that depends on an earlier rounding")
    if opset < 24 and mask.shape[-1:] in ((), (1,)):
        return mask
    beyond = Bounded(np.full((*mask.shape[:-1], keys - mask.shape[-1]), -np.inf))
    return f.concatenate([mask, beyond], -1)


@standard
def Attention(
    q: Bounded,
    k: Bounded,
    v: Bounded,
    mask: Values | None = None,
    past_key: Bounded | None = None,
    past_value: Bounded | None = None,
    lengths: Array | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 0,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
    opset: int,
    dtypes: Sequence[DType],
    outputs: Sequence[bool],
) -> tuple[Bounded, Output, Output, Bounded]:
    """A query that sees no key gives zeros. The heads are taken one at a time, since their scores are large."""
    is_merged = q.ndim == 3
    if is_merged:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    if past_key is not None and past_value is not None:
        k, v = f.concatenate([past_key, k], 2), f.concatenate([past_value, v], 2)
    (batch, heads, queries, size), keys = q.shape, k.shape[2]
    ends = np.full((batch, 1, 1), keys) if lengths is None else lengths.reshape(batch, 1, 1)
    offset = past_key.shape[2] if past_key is not None else 0 if lengths is None else ends - queries
    ahead = np.arange(keys) - (np.arange(queries)[:, None] + offset)
    visible = (np.arange(keys) < ends) & ((ahead <= 0) | (not is_causal))
    visible &= (-ahead <= left_window_size) | (left_window_size < 0)
    visible &= (ahead <= right_window_size) | (right_window_size < 0)
    bias = _bias_of(mask, None if mask is None else dtypes[3], keys, opset)
    bias = bias.rearranged(lambda array: np.broadcast_to(array, (batch, heads, queries, keys)))
    factor = 1 / math.sqrt(size) if scale is None else scale
    root = f.stored(f.sqrt(abs(factor)))  # the spec scales both Q and K by it
    precision = helper.tensor_dtype_to_np_dtype(softmax_precision) if softmax_precision else dtypes[0]
    results, shown = [], []
    for head in range(heads):
        shared = head // (heads // k.shape[1])
        scaled = f.stored(q[:, head] * (root if factor >= 0 else -root))
        products = f.stored(scaled @ f.stored(k[:, shared] * root).swapaxes(1, 2))
        capped = f.stored(f.stored(f.tanh(f.stored(products / softcap))) * softcap) if softcap else products
        scores = f.where(visible, f.stored(capped + bias[:, head]), -np.inf)
        with f.in_arithmetic(precision if precision.itemsize > 2 else "float32"):
            weights = f.stored(f.stored(f.softmax(f.stored(scores, precision)), precision))
        weights = f.where(np.isneginf(scores.value.max(-1, keepdims=True, initial=-np.inf)), 0, weights)
        results.append(f.stored(weights, dtypes[2]) @ v[:, shared])
        if any(outputs[3:]):
            shown.append((products, capped, scores, weights)[qk_matmul_output_mode])
    y = f.stack(results, 1)
    caches = Output(k, dtype=dtypes[1]), Output(v, dtype=dtypes[2])
    return merge_heads(y) if is_merged else y, *caches, f.stack(shown, 1) if shown else f.zeros(0)


@standard
def RotaryEmbedding(
    x: Bounded,
    cos: Bounded,
    sin: Bounded,
    positions: Array | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Bounded:
    heads = split_heads(x, num_heads) if x.ndim == 3 else x
    pairs = (rotary_embedding_dim or heads.shape[-1]) // 2
    require(cos.shape[-1] == pairs, "RotaryEmbedding whose caches do not have one angle for each pair")
    cos, sin = ((one if positions is None else one[positions])[:, None] for one in (cos, sin))
    y = rotate(heads, cos, sin, interleaved)
    return merge_heads(y) if x.ndim == 3 else y
