"""Embedding lookups, and BERT's normalized sums of them."""

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Reading, reading, wanted
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import stored
from backends.oracle.core.layers import layer_normalized, residual_sum
from backends.oracle.core.quantization import dequantize
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array

COUNTS_WORDS = Reading("the mask index counts the ones")
FIRST_ZERO = Reading("the mask index is the first zero")
SUM_WITH_SEGMENTS = Reading("the sum has the segment embedding")
SUM_WITHOUT_SEGMENTS = Reading("the sum lacks the segment embedding")


def _mask_index(mask: Array | None, batch: int) -> Array:
    if mask is None:
        return np.zeros(batch, np.int32)
    ones, leading_ones = (mask != 0).sum(-1), np.cumprod(mask != 0, -1).sum(-1)
    has_holes = (ones != leading_ones).any()
    return np.asarray(leading_ones if has_holes and reading(COUNTS_WORDS, FIRST_ZERO) == FIRST_ZERO else ones)


def _check_embeddings(node: Validity, suffix: str = "", has_position_ids: bool = False) -> None:
    """`suffix` ends the names of the required weights."""
    node.at_least(0, "epsilon")
    for name in ("input_ids", "segment_ids", "mask"):
        node.shape(name, "batch, sequence")
    node.shape(f"word_embedding{suffix}", "words, hidden")
    node.shape(f"position_embedding{suffix}", "positions, hidden")
    node.shape(f"gamma{suffix}", "hidden")
    node.shape(f"beta{suffix}", "hidden")
    node.within("input_ids", 0, node.words - 1)
    node.within("mask", 0, 1)
    node.shape("segment_embedding", "segments, hidden")
    if node.has("segment_ids"):
        node.check(node.has("segment_embedding"), "`segment_ids` needs `segment_embedding`")
        node.within("segment_ids", 0, node.segments - 1)
    if has_position_ids:
        node.shape("position_ids", "batch | 1, sequence")
        node.within("position_ids", 0, node.positions - 1)
    else:
        node.require("sequence <= positions")
    node.computes(node.batch, node.sequence, node.hidden)


@validity_of("EmbedLayerNormalization")
def _embed_layer_normalization(node: Validity) -> None:
    node.one_of("mask_index_type", 0, 1)
    _check_embeddings(node, has_position_ids=node.has("position_ids"))


@formula
def EmbedLayerNormalization(
    input_ids: Array,
    segment_ids: Array | None,
    word_embedding: Bounded,
    position_embedding: Bounded,
    segment_embedding: Bounded | None,
    gamma: Bounded,
    beta: Bounded,
    mask: Array | None,
    position_ids: Array | None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int | None = None,
) -> tuple[Bounded, Array, Bounded]:
    batch, sequence = input_ids.shape
    words = word_embedding[input_ids]
    positions = position_embedding[np.arange(sequence) if position_ids is None else position_ids]
    segments = None if segment_ids is None or segment_embedding is None else segment_embedding[segment_ids]
    total = residual_sum(words, positions, segments)
    output = layer_normalized(stored(total), gamma, beta, epsilon)
    if (
        segments is not None
        and wanted("embedding_sum")
        and reading(SUM_WITH_SEGMENTS, SUM_WITHOUT_SEGMENTS) == SUM_WITHOUT_SEGMENTS
    ):
        total = words + positions
    return output, _mask_index(mask, batch), total


@validity_of("QEmbedLayerNormalization")
def _quantized_embed_layer_normalization(node: Validity) -> None:
    _check_embeddings(node, "_quant")
    node.together("segment_ids", "segment_embedding", "segment_embedding_scale", "segment_embedding_zero_point")
    for name in ("word_embedding", "position_embedding", "segment_embedding", "gamma", "beta"):
        node.scalar(f"{name}_scale", f"{name}_zero_point")
    node.computes(node.positions, node.hidden)  # that table is dequantized whole


@formula
def QEmbedLayerNormalization(
    input_ids: Array,
    segment_ids: Array | None,
    word_embedding_quant: Array,
    position_embedding_quant: Array,
    segment_embedding: Array | None,
    gamma_quant: Array,
    beta_quant: Array,
    mask: Array | None,
    word_embedding_scale: Bounded,
    position_embedding_scale: Bounded,
    segment_embedding_scale: Bounded | None,
    gamma_scale: Bounded,
    beta_scale: Bounded,
    word_embedding_zero_point: Array,
    position_embedding_zero_point: Array,
    segment_embedding_zero_point: Array | None,
    gamma_zero_point: Array,
    beta_zero_point: Array,
    *,
    epsilon: float = 1e-12,
) -> tuple[Bounded, Array]:
    segments = None
    if segment_embedding is not None and segment_embedding_scale is not None:
        segments = dequantize(segment_embedding, segment_embedding_scale, segment_embedding_zero_point)
    rows, ids = np.unique(input_ids, return_inverse=True)  # of a large table, few are looked up
    output, mask_index, _ = EmbedLayerNormalization(
        ids.reshape(input_ids.shape),
        segment_ids,
        dequantize(word_embedding_quant[rows], word_embedding_scale, word_embedding_zero_point),
        dequantize(position_embedding_quant, position_embedding_scale, position_embedding_zero_point),
        segments,
        dequantize(gamma_quant, gamma_scale, gamma_zero_point),
        dequantize(beta_quant, beta_scale, beta_zero_point),
        mask,
        None,
        epsilon=epsilon,
    )
    return output, mask_index


@validity_of("TorchEmbedding")
def _torch_embedding(node: Validity) -> None:
    node.shape("weight", "rows, width")
    node.within("indices", 0, node.rows - 1)
    node.scalar("padding_idx", "scale_grad_by_freq")
    node.within("padding_idx", min(-node.rows, -1), node.rows - 1)  # -1 also stands for none
    node.computes(node["indices"].size, node.width)


@formula
def TorchEmbedding(
    weight: Bounded | Array, indices: Array, padding_idx: Array | None, scale_grad_by_freq: Array | None
) -> Bounded | Array:
    """The optional inputs bear on gradients alone."""
    return weight[indices]
