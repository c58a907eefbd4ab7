"""Rotary position embeddings."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np

from backends.oracle.attention import rules
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, Reading, defect, dtype_of, reading
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import merge_heads, rms_normalized, split_heads
from backends.oracle.core.rotary import rotate
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array

SCALE_IS_UNUSED = Reading("`scale` has no effect")
SCALE_MULTIPLIES = Reading("`scale` multiplies cosines and sines")
START_FOR_ALL = Diagnosis("every token gets the start position")
HEADS_AS_TOKENS = Diagnosis("takes the heads for tokens")


def _positions(position_ids: Array, sequence: int) -> Array:
    """(batch or 1, sequence). A single position is that of the first token."""
    if position_ids.size != 1:
        return position_ids
    step = 0 if defect(START_FOR_ALL) else 1
    return position_ids.reshape(1, 1) + step * np.arange(sequence)


def _embedded(x: Bounded, cos: Bounded, sin: Bounded, num_heads: int, width: int, interleaved: int) -> Bounded:
    """`cos` and `sin` are by batch, token and pair."""
    width = width or 2 * cos.shape[-1]
    cos, sin = cos[:, None, :, : width // 2], sin[:, None, :, : width // 2]
    if x.ndim == 4:
        return rotate(x, cos, sin, interleaved)
    return merge_heads(rotate(split_heads(x, num_heads or x.shape[-1] // width), cos, sin, interleaved))


def _check_rotated_input(node: Validity) -> None:
    """The input, its attributes and the tables."""
    rules.check_switches(node, "interleaved", "is_packed_batching")
    node.at_least(0, "num_heads", "rotary_embedding_dim")
    node.check(node.num_heads or not node.rotary_embedding_dim, "`rotary_embedding_dim` needs `num_heads`")
    for name in ("cos_cache", "sin_cache"):
        node.shape(name, "table_rows, table_columns")
    if node.shape("input", "batch, sequence, hidden", "batch, heads, sequence, head_size"):
        node.require("num_heads in (0, heads)")
    elif node.num_heads:
        node.let(head_size=rules.per_head(node, "hidden"))
    else:
        node.require("hidden > 0", "table_columns > 0", "hidden % (2 * table_columns) == 0")
        node.let(head_size=2 * node.table_columns)
    node.let(rotary_dim=node.rotary_embedding_dim or node.head_size)
    node.require("0 < rotary_dim <= head_size", "rotary_dim % 2 == 0")
    node.shape("cos_cache", "table_rows, rotary_dim // 2", "table_rows, head_size // 2")


def _check_positions(node: Validity, sequence: int, *forms: str) -> None:
    """Of one of these forms, or a single position, from which `sequence` tokens count on."""
    is_start = node.shape("position_ids", "", "1", *forms) in (0, 1)
    node.within("position_ids", 0, node.table_rows - (sequence if is_start else 1))


@validity_of("RotaryEmbedding")
def _rotary_embedding(node: Validity) -> None:
    _check_rotated_input(node)
    _check_positions(node, node.sequence, "batch, sequence")


@formula
def RotaryEmbedding(
    x: Bounded,
    position_ids: Array,
    cos_cache: Bounded,
    sin_cache: Bounded,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Bounded:
    positions = _positions(position_ids, x.shape[-2])
    cos, sin = cos_cache[positions], sin_cache[positions]
    if scale not in (0, 1) and reading(SCALE_IS_UNUSED, SCALE_MULTIPLIES) == SCALE_MULTIPLIES:
        cos, sin = f.stored(cos * scale), f.stored(sin * scale)
    if x.ndim == 4 and min(x.shape[1:3]) > 1 and defect(HEADS_AS_TOKENS):
        tokens_first = x.reshape(len(x), x.shape[2], x.shape[1], x.shape[3]).swapaxes(1, 2)
        output = _embedded(tokens_first, cos, sin, num_heads, rotary_embedding_dim, interleaved)
        return f.maybe_truncated(output.swapaxes(1, 2).reshape(*x.shape))
    return f.maybe_truncated(_embedded(x, cos, sin, num_heads, rotary_embedding_dim, interleaved))


@validity_of("MRotaryEmbedding")
def _m_rotary_embedding(node: Validity) -> None:
    _check_rotated_input(node)
    node.one_of("mrope_layout", 0, 1)
    node.at_least(0, "mrope_section")
    node.require("len(mrope_section) == 3", "2 * sum(mrope_section) == rotary_dim")
    node.shape("position_ids", "3, batch, sequence")
    node.within("position_ids", 0, node.table_rows - 1)


@formula
def MRotaryEmbedding(
    x: Bounded,
    position_ids: Array,
    cos_cache: Bounded,
    sin_cache: Bounded,
    *,
    mrope_section: Sequence[int],
    mrope_layout: int = 0,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    scale: float = 1.0,
    is_packed_batching: int = 0,
) -> Bounded:
    pairs = np.arange(sum(mrope_section))
    if mrope_layout:
        stream = np.where(pairs < 3 * np.take(mrope_section, pairs % 3), pairs % 3, 0)
    else:
        stream = np.repeat([0, 1, 2], mrope_section)
    positions = np.moveaxis(position_ids[stream], 0, -1)
    cos, sin = (f.stored(table[positions, pairs] * scale) for table in (cos_cache, sin_cache))
    return _embedded(x, cos, sin, num_heads, rotary_embedding_dim, interleaved)


@validity_of("GemmaRotaryEmbedding")
def _gemma_rotary_embedding(node: Validity) -> None:
    node.shape("emb", "batch, sequence, dim")
    for name in ("q", "q_rot", "k", "k_rot"):
        node.shape(name, "batch, num_heads, sequence, dim")


@formula
def GemmaRotaryEmbedding(
    emb: Bounded, q: Bounded, q_rot: Bounded, k: Bounded, k_rot: Bounded
) -> tuple[Bounded, Bounded]:
    def half(x: Bounded) -> Bounded:
        return f.stored(x, np.float16)

    cos, sin = half(f.cos(emb))[:, None], half(f.sin(emb))[:, None]
    return half(q * cos) + half(q_rot * sin), half(k * cos) + half(k_rot * sin)


@validity_of("RMSNormRotary")
def _rms_norm_rotary(node: Validity) -> None:
    rules.check_switches(node, "flatten_batch", "output_fp16", "use_fp32_arithmetic")
    node.at_least(0, "input_start", "input_width", "epsilon")
    node.check(np.isfinite(node.epsilon), "`epsilon` must be finite")
    node.shape("X", "batch, sequence, heads, stride")
    node.let(width=node.input_width or node.stride)
    node.require("input_start + width <= stride", "0 < rotary_embedding_dim <= width", "rotary_embedding_dim % 2 == 0")
    node.shape("scale", "width")
    for name in ("cosine", "sine"):
        node.shape(name, "table_rows, rotary_embedding_dim // 2")
    if node.flatten_batch:
        _check_positions(node, node.batch * node.sequence, "batch, sequence", "1, batch * sequence")
    else:
        _check_positions(node, node.sequence, "batch, sequence")
    node.scalar("prefill_numerics")
    node.within("prefill_numerics", 0, 1)


@formula
def RMSNormRotary(
    X: Bounded,
    scale: Bounded,
    position_ids: Array,
    cosine: Bounded,
    sine: Bounded,
    prefill_numerics: Array | None,
    *,
    rotary_embedding_dim: int,
    epsilon: float = 1e-6,
    input_start: int = 0,
    input_width: int = 0,
    flatten_batch: int = 0,
    output_fp16: int = 0,
    use_fp32_arithmetic: int = 1,
) -> tuple[Output, Bounded]:
    batch, sequence, heads, stride = X.shape
    width = input_width or stride
    normalized = rms_normalized(X[..., input_start : input_start + width], epsilon) * scale
    if dtype_of("X") == dtype_of("cosine") == ml_dtypes.bfloat16 and not output_fp16:
        normalized = f.round_trip(normalized, ml_dtypes.bfloat16)
    tokens = (1, batch * sequence) if flatten_batch else (batch, sequence)
    positions = _positions(position_ids if position_ids.size == 1 else position_ids.reshape(tokens), tokens[1])[
        ..., None
    ]
    # `rotate` allows for 16-bit products, so one bound covers each of the rotary arithmetics.
    Y = rotate(normalized.reshape(*tokens, heads, width), cosine[positions], sine[positions])
    return Output(Y.reshape(*tokens, heads * width), dtype="float16" if output_fp16 else "bfloat16"), normalized
