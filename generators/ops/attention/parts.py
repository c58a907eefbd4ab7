"""The attributes and inputs that the attention ops have in common."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import ml_dtypes
import numpy as np

from generators.builder import NodeBuilder
from generators.choices import TILE, Free
from generators.values import MODERATE

LOWEST = float(np.finfo(np.float32).min)


@dataclass(frozen=True)
class Past:
    length: int = 0  # the tokens that it holds
    rows: int = 0  # of its tensor, which has spare ones if it is shared with the present


def head_count(node: NodeBuilder) -> int:
    heads = node.usually("num_heads", 2, 1, 3, 4, 1, 3, 8, p=0.6)
    node.attribute("num_heads", heads)
    return heads


def head_size(node: NodeBuilder, name: str = "head_size") -> int:
    """Half of the time a multiple of 8, as fused kernels demand."""
    size = node.usually(f"{name} of a model", 0, *[8, 16] * 5, *[32, 64] * 3, 80, 128, p=0.5)
    node.weigh(size // 8 or 1)
    return size or node.size(name, 33, p=0.07)


def attention_tile(planes: int) -> int:
    """Each head of each sequence has a square of scores, so a sequence is long only where those are few."""
    return {1: TILE, 2: TILE // 2}.get(planes, 0)


def sequence(node: NodeBuilder, planes: int) -> Free:
    return node.length("sequence", 33, empty=True, tile=attention_tile(planes), p=0.3 / max(planes, 1))


def scale(node: NodeBuilder, size: int) -> None:
    usual = 1 / math.sqrt(size)
    node.option("scale", 0.6 * usual, 1.7 * usual, usual, 0.125, 1.0, default=None, p=0.3)


def filter_value(node: NodeBuilder, masked: bool) -> None:
    """A mild value leaves masked keys some weight, so it shows whether the attribute is read."""
    values = -2.0, LOWEST, -0.75, -4.0, -1.25, -math.inf
    node.option("mask_filter_value", *values, default=-10000.0, p=0.45 if masked else 0.05)


def activations(node: NodeBuilder, name: str, shape: Sequence[int]) -> None:
    node.floats(name, shape, values=MODERATE)


def projection(node: NodeBuilder, name: str, inputs: int, outputs: int) -> None:
    """Weights that keep the deviation of ordinary activations."""
    node.floats(name, (inputs, outputs), 1 / math.sqrt(inputs), weight=True, values=("normal", "sparse", "ties"))


def projection_bias(node: NodeBuilder, name: str, size: int) -> None:
    node.floats(name, (size,), 0.5, weight=True, values=MODERATE)


def attention_bias(node: NodeBuilder, batch: int, heads: int, queries: int, total: int, p: float = 0.3) -> None:
    if not node.has("attention_bias", p):
        return
    shape = node.one_of("bias batch", batch, 1), node.one_of("bias heads", heads, 1), queries, total
    lowest = float(ml_dtypes.finfo(node.dtype("attention_bias")).min)
    hiding = node.usually("bias hides keys with", None, -10000.0, lowest, -math.inf, p=0.25)
    if hiding is None:
        node.floats("attention_bias", shape, values=MODERATE)
    else:
        rng = node.rng("attention_bias")
        hidden = (rng.random(shape) < 0.3) & (np.arange(total) > 0)
        node.input("attention_bias", np.where(hidden, hiding, rng.standard_normal(shape)), shape)


def key_mask(node: NodeBuilder, name: str, forms: Sequence[str], batch: int, queries: int, total: int) -> None:
    form, rng = node.one_of(f"{name} form", *forms), node.rng(name)
    keys = np.arange(total)
    ends = rng.integers(min(1, total), total + 1, batch)
    starts = rng.integers(0, np.maximum(ends, 1))
    if node.sometimes("a sequence is all padding", p=0.04):
        ends[-1:] = starts[-1:] = 0

    if form == "ends":
        node.input(name, ends, (batch,))
    elif form == "ends and starts":
        node.input(name, np.concatenate([ends, starts]), (2 * batch,))
    elif form == "ends and offsets":
        offsets = np.arange(batch + 1)
        node.input(name, np.concatenate([ends, offsets * queries, offsets * total]), (3 * batch + 2,))
    elif form == "per key":
        right, left = keys < ends[:, None], keys >= total - ends[:, None]
        kept = node.one_of("padding", right, left, rng.permuted(right, axis=1))
        node.input(name, kept, (batch, total))
    else:
        longest = total + 2
        shape = (batch, queries, total) if form == "per query" else (batch, 1, longest, longest)
        node.input(name, (rng.random(shape) < 0.7) | (np.arange(shape[-1]) == 0), shape)


def past_of(node: NodeBuilder, cache: str, new: int, *inputs: str) -> Past:
    """`cache` is "none", "grows" or "shared". A shared one has room for the new tokens, and is in `inputs`."""
    if cache == "none":
        return Past()
    length = node.length("past", 33)
    length = Free(0) if node.sometimes("past is empty", p=0.12) else length  # as at the prompt
    if cache == "grows":
        return Past(length, length)
    node.keep_fed(*inputs)
    node.input("past_sequence_length", [length])
    return Past(length, length + new + node.one_of("spare rows", 3, 0, 1, 8))


def beams(node: NodeBuilder, p: float) -> tuple[int, int]:
    """The batch, which holds all beams of each prompt, and the beam width; 0 if there is no beam search."""
    batch = node.batch()
    width = node.one_of("beam_width", 2, 3, 2, 1) if node.has("cache_indirection", p) else 0
    return batch * max(width, 1), width


def cache_indirection(node: NodeBuilder, batch: int, width: int, past: Past) -> None:
    node.integers("cache_indirection", (type(batch)(batch // width), width, past.rows), 0, width - 1)
