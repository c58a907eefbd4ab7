"""Rotary position embeddings."""

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import Free
from generators.dtypes import Array
from generators.ops import generator
from generators.traits import op_traits
from generators.values import MODERATE, Shape


def table_length(positions: int) -> int:
    """A round number of rows, so that one model serves several lengths."""
    return 32 * (positions // 32 + 1)


def rotary_tables(
    node: NodeBuilder, shape: Shape, names: tuple[str, str] = ("cos_cache", "sin_cache"), dtype: DTypeLike | None = None
) -> None:
    """Cosines and sines by position and pair. Random angles, since a model's own barely turn its last pairs."""
    angles = node.rng("angles").uniform(-np.pi, np.pi, shape)
    magnitude = node.usually("table magnitude", 1.0, 1.19)  # long-context models scale their tables
    for name, function in zip(names, (np.cos, np.sin)):
        node.input(name, magnitude * function(angles), weight=True, dtype=dtype)


def token_positions(node: NodeBuilder, shape: Shape, rows: int) -> Array:
    """Ordinarily consecutive along the last axis, from a start of each sequence's own."""
    rng, length = node.rng("positions"), shape[-1]
    if length > rows or node.sometimes("scattered positions", p=0.3):
        return rng.integers(0, rows, shape)
    return rng.integers(0, rows - length + 1, [*shape[:-1], 1]) + np.arange(length)


def _rotated_input(node: NodeBuilder) -> tuple[Free, Free, int, int]:
    """What RotaryEmbedding and MRotaryEmbedding share. Returns batch, sequence, the tables' rows and the pairs."""
    batch, sequence, heads = node.batch(), node.length("sequence", 17, empty=True), node.size("heads", 4, tile=8)
    pairs = node.size("pairs", 65, p=0.07)
    unrotated = node.usually("unrotated width", 0, 2 * pairs, 2, 8, 3, p=0.25)
    size = 2 * pairs + unrotated
    says_width = bool(unrotated) or node.sometimes("gives rotary_embedding_dim")
    node.attribute("rotary_embedding_dim", 2 * pairs * says_width, default=0)
    heads_apart = node.sometimes("heads have an axis", p=0.45)
    node.floats("input", [batch, heads, sequence, size] if heads_apart else [batch, sequence, heads * size])
    needs_heads = says_width or (node.schema.op == "MRotaryEmbedding" and not heads_apart)
    node.attribute("num_heads", heads if needs_heads or node.sometimes("gives num_heads", p=0.4) else 0, default=0)
    node.option("interleaved", 1, default=0, p=0.45)
    node.option("scale", 0.5, 1.25, default=1.0, p=0.15)
    # Sequences packed into one row are together longer than any position.
    packed = node.option("is_packed_batching", 1, default=0, p=0.1)
    rows = (
        max(1, (sequence + 1) // 2)
        if packed
        else node.usually("table rows", table_length(sequence), max(1, int(sequence)))
    )
    rotary_tables(node, [rows, pairs])
    return batch, sequence, rows, pairs


@generator
def RotaryEmbedding(node: NodeBuilder) -> None:
    batch, sequence, rows, _ = _rotated_input(node)
    if node.sometimes("one start position", p=0.25) and sequence <= rows:
        node.input("position_ids", [node.rng("start").integers(rows - max(sequence, 1) + 1)])
    else:
        node.input("position_ids", token_positions(node, [batch, sequence], rows), [batch, sequence])


@generator
def MRotaryEmbedding(node: NodeBuilder) -> None:
    batch, sequence, rows, pairs = _rotated_input(node)
    node.option("mrope_layout", 1, default=0, p=0.5)
    cuts = np.sort(node.rng("sections").integers(0, pairs + 1, 2))
    thirds = [pairs - 2 * (pairs // 3), pairs // 3, pairs // 3]
    node.attribute("mrope_section", node.one_of("sections", thirds, np.diff([0, *cuts, pairs]).tolist()))
    node.input("position_ids", token_positions(node, [3, batch, sequence], rows), [3, batch, sequence])


@op_traits("RotaryEmbedding", "MRotaryEmbedding")
def _rotary_traits(case: Case) -> dict[str, str | bool]:
    shape, heads = case["input"].shape, case.attributes.get("num_heads")
    width = case.attributes.get("rotary_embedding_dim") or 2 * case["cos_cache"].shape[-1]
    size = shape[-1] if len(shape) == 4 else shape[-1] // heads if heads else width
    several_heads = shape[1] > 1 if len(shape) == 4 else shape[-1] > size
    return {"partial rotation": width < size, "several tokens": shape[-2] > 1, "several heads": several_heads}


@generator
def GemmaRotaryEmbedding(node: NodeBuilder) -> None:
    batch, sequence = node.batch(), node.length("sequence", 9, empty=True)
    heads, size = node.size("heads", 4), node.size("head size", 65)
    node.floats("emb", [batch, sequence, size], scale=2)
    for name in ("q", "q_rot", "k", "k_rot"):
        node.floats(name, [batch, heads, sequence, size])


@generator
def RMSNormRotary(node: NodeBuilder) -> None:
    batch, sequence, heads = node.batch(), node.length("sequence", 5, empty=True), node.size("heads", 4)
    pairs = node.size("pairs", 33)
    width = 2 * pairs + node.usually("unrotated width", 0, 6 * pairs, 3, p=0.5)
    start = node.option("input_start", 1, width)
    after = node.usually("width after the slice", 0, width, 1, p=0.3)
    node.attribute("input_width", width if start or after or node.sometimes("gives input_width") else 0)
    node.attribute("rotary_embedding_dim", 2 * pairs)
    node.option("epsilon", 1e-5, 0.1)
    node.option("output_fp16", 1)
    node.option("use_fp32_arithmetic", 0)
    node.dtype("X", ml_dtypes.bfloat16, np.float16)
    node.floats("X", [batch, sequence, heads, start + width + after])
    node.floats("scale", [width], weight=True, values=MODERATE)
    rows = max(table_length(batch * sequence), sequence)  # the batch may be empty
    rotary_tables(node, [rows, pairs], ("cosine", "sine"), node.dtype("cosine", ml_dtypes.bfloat16, np.float32))
    tokens = [1, batch * sequence] if node.option("flatten_batch", 1) else [batch, sequence]
    if node.sometimes("one start position", p=0.3):
        node.input("position_ids", [node.rng("start").integers(rows - max(tokens[1], 1) + 1)])
    else:
        node.input("position_ids", token_positions(node, tokens, rows), tokens)
    if node.has("prefill_numerics"):
        node.input("prefill_numerics", node.one_of("prefill", 0, 1))
