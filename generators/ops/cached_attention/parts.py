"""The choices that these ops share."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from generators.builder import NodeBuilder
from generators.choices import Free
from generators.dtypes import Array, DType, is_float
from generators.ops.rotary import rotary_tables, table_length
from generators.values import MODERATE, Shape


@dataclass(frozen=True)
class Heads:
    query: int
    kv: int
    size: int


def draw_heads(node: NodeBuilder, rotary: bool, kv: int | None = None, wide: float = 0.03) -> Heads:
    """Kernels want a size of 8n, or 16n with rotary embedding, so others are rare. `wide` is the share over 128."""
    size = node.usually("head size", 16, *((32, 48, 64, 80, 128) if rotary else (8, 24, 32, 40, 64, 72, 128)), p=0.5)
    size = node.usually("wide head size", size, *[144 if rotary else 136] * 2, 256, p=wide)
    size = node.usually("uneven head size", size, size + 2, p=0.02)
    kv = kv or node.usually(
        "kv heads", 1, *((2, 3, 2, 3, 2, 3, 4, 5) if size < 32 else (2, 3) if size < 64 else (2,)), p=0.6
    )
    groups = (2, 3, 4, 2, 3, 4, 5, 8) if kv * size < 32 else (2, 3, 4) if kv * size < 64 else (2,)
    query = kv * node.usually("heads in a group", 1, *groups, p=0.65)
    node.weigh(max(query * size // 32, 1))
    node.attribute("num_heads", query)
    node.attribute("kv_num_heads", kv)
    return Heads(query, kv, size)


def draw_qkv(node: NodeBuilder, tokens: Shape, heads: Heads, scale: float = 1.0) -> None:
    """Apart, or packed into `query`."""
    if node.sometimes("packed QKV", p=0.4):
        node.floats("query", [*tokens, (heads.query + 2 * heads.kv) * heads.size], scale, values=MODERATE)
        return
    node.floats("query", [*tokens, heads.query * heads.size], scale, values=MODERATE)
    node.floats("key", [*tokens, heads.kv * heads.size], scale, values=MODERATE)
    node.floats("value", [*tokens, heads.kv * heads.size], values=MODERATE)


def draw_rotation(node: NodeBuilder, width: int, positions: int) -> int:
    """Tables for all of `width` or for a part. Returns their number of rows."""
    node.option("rotary_interleaved", 1, default=0, p=0.4)
    pairs = node.usually("rotated pairs", width // 2, max(width // 32 * 8, min(8, width // 2)), p=0.35)
    rotary_tables(node, [table_length(positions), pairs])
    return table_length(positions)


def draw_scale(node: NodeBuilder, heads: Heads) -> None:
    node.attribute("scale", node.usually("scale", None, heads.size**-0.5, 0.1, 0.5, 0.0, p=0.4))


def draw_softcap(node: NodeBuilder) -> None:
    node.option("softcap", 1.0, 3.0, 30.0, default=0.0, p=0.18)


def draw_sink(node: NodeBuilder, heads: Heads) -> None:
    if node.has("head_sink", p=0.18):
        node.floats("head_sink", [heads.query], 1.5, weight=True, values=MODERATE)


def draw_norms(node: NodeBuilder, heads: Heads, p: float = 0.25) -> bool:
    if not node.has("q_norm_weight", p):
        return False
    for name in ("q_norm_weight", "k_norm_weight"):
        node.floats(name, [heads.size], weight=True, values=MODERATE)
    node.option("qk_norm_epsilon", 1e-5, 0.25, default=1e-6, p=0.4)
    return True


def draw_cache(node: NodeBuilder, name: str, shape: Shape, dtype: DType) -> Array:
    """Filled to the end, so that reading an unused row shows. A uint8 cache has two channels to a byte."""
    if dtype == np.uint8:
        return node.integers(name, [*shape[:-1], shape[-1] // 2], 0, 255, dtype=dtype)
    if not is_float(dtype):
        return node.integers(name, shape, -128, 127, dtype=dtype)
    return node.floats(name, shape, 64 if dtype.itemsize == 1 else 1, values=MODERATE, dtype=dtype)


def draw_cache_scale(node: NodeBuilder, name: str, shape: Shape, dtype: DType) -> None:
    """Such that a few of the normal values saturate."""
    node.scales(name, shape, 0.3 if dtype == np.uint8 else 0.012 if is_float(dtype) else 0.02)


def draw_offset_rotation(node: NodeBuilder, heads: Heads, positions: int) -> int:
    """For ops that can start to rotate after a head's first channels."""
    offset = node.option("rotary_offset", *[heads.size // 16 * 8] * (heads.size > 16), default=0, p=0.5)
    return draw_rotation(node, heads.size - offset, positions)


def draw_selection(node: NodeBuilder, candidates: Sequence[Array]) -> int:
    """For each query, some of its candidates in any order. Returns the width of a row."""
    rng, width = node.rng("selection"), node.size("most selected", 17)
    indices = np.full((len(candidates), width), -1)
    full = not node.sometimes("short selections", p=0.5)
    for row, among in zip(indices, candidates):
        chosen = rng.permutation(among)[: width if full else rng.integers(width + 1)]
        row[: len(chosen)] = chosen
    queries = Free(len(candidates))
    node.input("selected_indices", indices, [queries, width])
    node.input("selected_counts", (indices >= 0).sum(axis=1), [queries])
    return width
