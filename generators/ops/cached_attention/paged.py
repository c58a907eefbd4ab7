"""Ops whose cache is a pool of pages, and whose tokens are packed without padding."""

from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from generators.builder import NodeBuilder
from generators.choices import Free
from generators.dtypes import Array, DType
from generators.ops import generator, generator_except
from generators.ops.cached_attention import parts
from generators.ops.cached_attention.parts import Heads
from generators.values import MODERATE

_ONNX_NAMES = {"uint8": "int4", "float8_e4m3fn": "float8e4m3fn"}


@dataclass(frozen=True)
class Requests:
    past: Array
    new: Array

    @property
    def tokens(self) -> Free:
        return Free(self.new.sum())

    @property
    def longest(self) -> int:
        return int((self.past + self.new).max())

    @property
    def owners(self) -> Array:
        return np.repeat(np.arange(len(self.new)), self.new)

    @property
    def positions(self) -> Array:
        return np.concatenate([past + np.arange(new) for past, new in zip(self.past, self.new)])


def draw_requests(
    node: NodeBuilder, offsets: str, past_lengths: str, reach: int = 0, one_each: bool = False
) -> Requests:
    """Prompts, single tokens and idle requests in one batch. The first request has over `reach` tokens."""
    batch, rng = node.batch(empty=False), node.rng("lengths")
    most_new, most_past = node.length("most new tokens", 9, tile=16), node.length("longest past", 24) - 1 + reach
    new, past = rng.integers(0, most_new + 1, batch), rng.integers(0, most_past + 1, batch)
    new[0], past[0] = most_new, most_past
    new = np.ones_like(new) if one_each else new
    node.input(offsets, np.cumsum([0, *new]), [batch + 1])
    node.input(past_lengths, past, [batch])
    return Requests(past, new)


def _draw_pages(node: NodeBuilder, requests: Requests) -> list[int]:
    """Each request's pages lie scattered in the pool. Returns the number of pages and their size."""
    size, rng = node.usually("page size", 16, 4, 32, 256, p=0.3), node.rng("pages")
    needed = -(-(requests.past + requests.new) // size)
    table = np.full((len(needed), needed.max() + node.one_of("spare columns", 0, 1)), -1)
    pages = int(needed.sum()) + (size < 256)
    table[np.arange(table.shape[1]) < needed[:, None]] = rng.permutation(pages)[: needed.sum()]
    if requests.past[0] >= size and node.sometimes("the oldest page is unmapped", p=0.2):
        table[0, 0] = -1
    node.input("block_table", table, [Free(length) for length in table.shape])
    if node.has("slot_mapping", p=0.3):
        page, row = np.divmod(requests.positions, size)
        slots = np.where(rng.random(requests.tokens) < 0.25, -1, table[requests.owners, page] * size + row)
        node.input("slot_mapping", slots, [requests.tokens])
    return [pages, size]


def _draw_pools(node: NodeBuilder, sides: str, pages: Sequence[int], heads: Heads, *quantized: DTypeLike) -> DType:
    """`sides` has a `k` and, unless the keys serve as values too, a `v`."""
    dtype = np.dtype(node.usually("cache type", node.dtype("query"), *quantized, p=0.3))
    for side, name in zip(sides, ("key_cache", "value_cache")):
        node.keep_fed(name)
        parts.draw_cache(node, name, [*pages, heads.kv, heads.size], dtype)
        mode = "NONE" if dtype.itemsize > 1 else node.one_of(f"{side} quantization", "PER_TENSOR", "PER_CHANNEL")
        node.attribute(f"{side}_quant_type", mode)
        if mode != "NONE":
            shape = [1] if mode == "PER_TENSOR" else [heads.kv, 1, heads.size]
            parts.draw_cache_scale(node, f"{side}_scale", shape, dtype)
    returns_pools = node.sometimes("returns the pools", p=0.75)
    node.output("key_cache_out", returns_pools)
    node.output("value_cache_out", returns_pools and "v" in sides)
    return dtype


def _draw_prologue(node: NodeBuilder, kv_heads: int | None = None) -> tuple[Heads, Requests, int, float]:
    """What the two ops share up to the cache. Returns the window too, and the deviation of queries and keys."""
    node.dtype("query", np.float16, ml_dtypes.bfloat16, p=0.45)
    node.exact_values()
    rotary = node.option("do_rotary", 1, default=0, p=0.45)
    heads = parts.draw_heads(node, rotary, kv_heads)
    node.option("is_causal", 0, p=0.15)
    window = node.option("local_window_size", 2, 1, 3, 8, p=0.4)
    requests = draw_requests(node, "cumulative_sequence_length", "past_seqlens", max(window, 0))
    if rotary:
        parts.draw_offset_rotation(node, heads, requests.longest)
    share = 0.15 if node.dtype("query") == np.float16 else 0.8  # float16 arithmetic cannot hold such a variance
    faint = parts.draw_norms(node, heads, p=0.35) and node.sometimes("variance near epsilon", p=share)
    parts.draw_softcap(node)
    parts.draw_sink(node, heads)
    return heads, requests, window, 1e-3 if faint else 1.0


@generator
def PagedAttention(node: NodeBuilder) -> None:
    latent = node.option("kv_cache_layout", "LATENT", p=0.15) == "LATENT"
    heads, requests, _, deviation = _draw_prologue(node, 1 if latent else None)
    if latent:
        node.floats("query", [requests.tokens, heads.query * heads.size], values=MODERATE)
        node.floats("key", [requests.tokens, heads.size], values=MODERATE)
        node.option("v_head_size", heads.size // 2, heads.size, default=0, p=0.7)
        node.attribute("scale", 0.2)
    else:
        parts.draw_qkv(node, [requests.tokens], heads, deviation)
        parts.draw_scale(node, heads)
    sides = "k" if latent else "kv"
    dtype = _draw_pools(node, sides, _draw_pages(node, requests), heads, np.int8, np.uint8, ml_dtypes.float8_e4m3fn)
    logical = _ONNX_NAMES.get(dtype.name, dtype.name)
    logical = node.usually("logical type", *((logical, "float4e2m1") if logical == "int4" else ("", logical)))
    for side in sides:
        node.attribute(f"{side}_cache_dtype", logical)
    if node.has("attention_metadata", p=0.25):
        bounds = [requests.new.max(), requests.longest]
        node.input("attention_metadata", node.one_of("metadata", bounds, [0, 0], [*np.add(bounds, 7), 1]))


@generator_except({"auxiliary_cache_layout=other": "The schema allows only `contiguous`."})
def SparsePagedAttention(node: NodeBuilder) -> None:
    heads, requests, window, deviation = _draw_prologue(node)
    parts.draw_qkv(node, [requests.tokens], heads, deviation)
    parts.draw_scale(node, heads)
    _draw_pools(node, "kv", _draw_pages(node, requests), heads, np.int8)
    local = window > 0 or node.sometimes("local without a window", p=0.1)
    node.attribute("attention_mode", "local_plus_selected" if local else "selected_only")
    auxiliary = node.usually("selects auxiliary rows", local, not local, p=0.15)
    node.attribute("selected_kv_source", "auxiliary" if auxiliary else "main")
    node.option("auxiliary_cache_layout")
    shared = node.option("auxiliary_kv_shared", *[1] * auxiliary, p=0.5)
    capacity = node.length("auxiliary capacity", 17) if auxiliary else 0
    if auxiliary:
        batch = Free(len(requests.new))
        shape = [batch, capacity, node.one_of("auxiliary heads", 1, heads.kv), heads.size]
        for name in ("auxiliary_key", "auxiliary_value")[: 2 - shared]:
            node.floats(name, shape, values=MODERATE)
        ends = node.input("auxiliary_lengths", node.rng("ends").integers(1, capacity + 1, batch), [batch])[
            requests.owners
        ]
    elif local:  # only what lies before the window: whether a row in both counts twice is not stated
        ends = requests.positions + 1 - window if window > 0 else 0 * requests.positions
    else:
        ends = (requests.past + requests.new)[requests.owners]
    width = parts.draw_selection(node, [np.arange(end) for end in ends])
    if node.has("attention_metadata", p=0.25):
        bounds = [requests.new.max(), requests.longest, width, capacity, requests.longest + width]
        node.input("attention_metadata", bounds)
