"""Embedding lookups, and BERT's normalized sums of them."""

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.dtypes import integer_range
from generators.ops import generator
from generators.ops.normalization import draw_epsilon, has_large_mean, hidden_size, normalized_sum
from generators.ops.tensors import any_values
from generators.traits import op_traits


def _tokens(node: NodeBuilder) -> tuple[list[int], dict[str, int]]:
    """Draw the ids and the mask. Returns their shape, and the number of rows in each table."""
    shape: list[int] = [node.batch(), node.length("sequence", 9, empty=True, p=0.08)]
    positions = max(9, int(shape[1])) + node.one_of("spare positions", 0, 3)
    rows = {"word": node.size("vocabulary", 17), "position": positions}
    node.integers("input_ids", shape, 0, rows["word"] - 1)
    if node.has("segment_ids", p=0.6):
        rows["segment"] = node.one_of("segments", 2, 1, 3)
        node.integers("segment_ids", shape, 0, rows["segment"] - 1)
    if node.has("mask", p=0.6):
        mask = node.integers("mask", shape, 0, 1)
        if not node.sometimes("mask has holes", p=0.15):
            node.input("mask", np.sort(mask)[:, ::-1], shape)
    return shape, rows


@generator
def EmbedLayerNormalization(node: NodeBuilder) -> None:
    (batch, sequence), rows = _tokens(node)
    hidden = hidden_size(node, 129)
    tables = {f"{table}_embedding": [count, hidden] for table, count in rows.items()}
    normalized_sum(node, tables, hidden, weights=tuple(tables))
    node.floats("gamma", [hidden], weight=True)
    node.floats("beta", [hidden], weight=True)
    if node.has("position_ids"):
        node.integers("position_ids", [node.one_of("position rows", batch, 1), sequence], 0, rows["position"] - 1)
    has_index = node.wants("mask_index", p=0.8)
    node.attribute("mask_index_type", node.usually("mask_index_type", None, int(has_index), 0, p=0.4))
    node.wants("embedding_sum", p=0.2)


@op_traits("EmbedLayerNormalization")
def _row_traits(case: Case) -> dict[str, bool]:
    words = case["word_embedding"]
    return {"large mean": has_large_mean(words.take(case["input_ids"].ravel(), 0, mode="clip"))}


@generator
def QEmbedLayerNormalization(node: NodeBuilder) -> None:
    _, rows = _tokens(node)
    hidden = hidden_size(node, 129)
    epsilon = draw_epsilon(node)
    step = epsilon**0.5 / 100 if node.sometimes("variance near epsilon", p=0.25) else 0.02
    tensors = {f"{table}_embedding": ([count, hidden], step) for table, count in rows.items()}
    for name, (shape, typical) in (tensors | {"gamma": ([hidden], 0.02), "beta": ([hidden], 0.01)}).items():
        codes = name if name == "segment_embedding" else f"{name}_quant"
        node.integers(codes, shape, *integer_range(node.dtype(codes)), weight=True)
        node.scales(f"{name}_scale", (), typical)
        node.zero_points(f"{name}_zero_point", ())


@generator
def TorchEmbedding(node: NodeBuilder) -> None:
    rows = node.size("rows", 33)
    any_values(node, "weight", [rows, node.size("width", 129)], weight=True)
    node.integers("indices", node.shape("indices", (1, 0, 2, 3), last=8), 0, rows - 1)
    if node.has("padding_idx"):
        node.integers("padding_idx", (), 0, rows - 1, weight=True)
    if node.has("scale_grad_by_freq"):
        node.input("scale_grad_by_freq", node.one_of("scale_grad_by_freq", False, True), weight=True)
