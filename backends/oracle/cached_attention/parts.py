"""The steps that these ops share. Heads are (..., heads, tokens, size) throughout."""

import math
from dataclasses import dataclass, replace

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.attending import in_parts, is_large, part_of
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, Envelope, defect, envelope, observed, wanted
from backends.oracle.core.layers import rms_normalized, split_heads
from backends.oracle.core.quantization import round_to_even, saturate, unpack
from backends.oracle.core.rotary import rotate
from generators.dtypes import Array, DType, is_float

# The 16 values of float4e2m1, by code.
_FLOAT4 = np.arange(16, dtype=np.uint8).view("float4_e2m1fn").astype(np.float64)
# A kernel's exp may stop at the smallest normal number of float32, even for a masked key.
_MASKED_WEIGHT = Bounded(0.0, float(np.finfo(np.float32).tiny))
CACHE_IN_8_BITS = Envelope("a cache of 8 bits")
WINDOW_TOO_LONG = Diagnosis("the window is one token too long")
WINDOW_TOO_SHORT = Diagnosis("the window is one token too short")
SINK_AS_ZERO = Diagnosis("`head_sink` is taken as zero")


def project_heads(
    query: Bounded, key: Bounded | None, value: Bounded | None, heads: int, kv_heads: int
) -> list[Bounded]:
    """Without `key` and `value`, `query` holds all three side by side."""
    if key is None or value is None:
        return f.split(split_heads(query, heads + 2 * kv_heads), [heads, heads + kv_heads], axis=-3)
    return [split_heads(query, heads), split_heads(key, kv_heads), split_heads(value, kv_heads)]


def normed(x: Bounded, weight: Bounded | None, epsilon: float) -> Bounded:
    return x if weight is None else f.stored(f.stored(rms_normalized(x, epsilon)) * weight)


def rotated(
    x: Bounded, cos: Bounded | None, sin: Bounded | None, positions: Array, interleaved: int, offset: int = 0
) -> Bounded:
    """Rotary embedding from channel `offset` on, if there are tables. `positions` is (..., tokens)."""
    if cos is None or sin is None:
        return x
    rows = np.clip(positions, 0, len(cos) - 1)[..., None, :]  # padding may lie beyond the tables
    return f.concatenate([x[..., :offset], f.stored(rotate(x[..., offset:], cos[rows], sin[rows], interleaved))], -1)


@dataclass(frozen=True)
class Attention:
    scale: float | None = None
    softcap: float = 0.0
    sink: Bounded | None = None  # a logit for each head, which takes weight and has no value

    def scores(self, q: Bounded, k: Bounded, bias: Bounded | None = None) -> Bounded:
        products = f.stored(_by_shared_heads(q, k.swapaxes(-1, -2)))
        scores = f.stored(products * (1 / math.sqrt(q.shape[-1]) if self.scale is None else self.scale))
        scores = f.stored(self.softcap * f.tanh(scores / self.softcap)) if self.softcap else scores
        return scores if bias is None else f.stored(scores + bias)

    def weights(self, scores: Bounded, visible: Array) -> Bounded:
        """A query that sees nothing has no weights."""
        logits = f.where(visible, scores, -np.inf)
        if self.sink is not None:
            sinks = f.where(np.ones((*logits.shape[:-1], 1), bool), self.sink.reshape(-1, 1, 1), 0)
            logits = f.concatenate([logits, sinks], axis=-1)
        return f.where(visible, f.stored(f.softmax(logits)[..., : scores.shape[-1]]), _MASKED_WEIGHT)

    def __call__(self, q: Bounded, k: Bounded, v: Bounded, visible: Array, bias: Bounded | None = None) -> Bounded:
        if not is_large(q, k.shape[-2]):
            return mixed(self.weights(self.scores(q, k, bias), visible), v)
        group = q.shape[-3] // k.shape[-3]

        def part(heads: slice, queries: slice) -> Bounded:
            seen, its_bias = part_of(visible, heads, queries), part_of(bias, heads, queries)
            seen = np.broadcast_to(seen, (*seen.shape[:-1], k.shape[-2]))
            used = np.flatnonzero(seen.reshape(-1, k.shape[-2]).any(0))
            keys = slice(used[0], used[-1] + 1) if used.size else slice(1)
            shared = ..., slice(heads.start // group, heads.stop // group), keys, slice(None)
            own = self if self.sink is None or self.sink.size == 1 else replace(self, sink=self.sink.reshape(-1)[heads])
            scores = own.scores(q[..., heads, queries, :], k[shared], None if its_bias is None else its_bias[..., keys])
            return mixed(own.weights(scores, seen[..., keys]), v[shared])

        return in_parts(q, k.shape[-2], group, part)


def _by_shared_heads(x: Bounded, shared: Bounded) -> Bounded:
    """x @ shared, where each head of `shared` serves a group of those of `x`."""
    *batch, heads, rows, size = x.shape
    grouped = x.reshape(*batch, shared.shape[-3], heads // shared.shape[-3] * rows, size)
    return (grouped @ shared).reshape(*batch, heads, rows, shared.shape[-1])


def mixed(weights: Bounded, v: Bounded) -> Bounded:
    return _by_shared_heads(weights, v)


def maybe_in_8_bits(cache: Bounded) -> Bounded:
    """For a backend that quantizes its cache unasked, by token or by channel: half a step of the wider range."""
    if not (envelope(CACHE_IN_8_BITS) and cache.size):
        return cache
    by_token, by_channel = (np.ptp(cache.value, axis, keepdims=True) for axis in (-1, -2))
    return cache.widened(np.maximum(by_token, by_channel) / 255 / 2)


def sink_logits(head_sink: Bounded | None, smooth_softmax: int) -> Bounded | None:
    if head_sink is not None and defect(SINK_AS_ZERO):
        return f.zeros(1)
    return f.zeros(1) if head_sink is None and smooth_softmax == 1 else head_sink


def in_window(keys: Array, queries: Array, window: int) -> Array:
    """A window counts the query's own token."""
    if window <= 0:
        return np.ones((), bool)
    if defect(WINDOW_TOO_LONG):
        window += 1
    elif defect(WINDOW_TOO_SHORT):
        window -= 1
    return keys > queries - window


def in_selection(keys: Array, indices: Array, counts: Array) -> Array:
    """(queries, keys): whether a key is among the first `counts` of a query's `indices`."""
    valid = np.arange(indices.shape[-1]) < counts[:, None]
    found: Array = ((indices[..., None] == keys) & valid[..., None]).any(axis=-2)
    return found


@dataclass(frozen=True)
class CacheFormat:
    """How a cache holds its numbers. A code is a number divided by its scale and rounded, before any packing."""

    dtype: DType
    scale: Bounded | None = None  # broadcasts to the cache; None if it is not quantized
    float4: bool = False  # a uint8 cache holds two of these to a byte, or else two int4 plus 8

    def encoded(self, x: Bounded) -> Bounded:
        if self.scale is None:
            return f.stored(x, self.dtype)
        steps = f.stored(x / f.stored(self.scale))
        if self.float4:
            return f.round_trip(f.clip(steps, -6, 6), "float4_e2m1fn")
        if is_float(self.dtype):  # conversions to float8 may go by way of float16
            return f.round_trip(f.clip(f.stored(steps, np.float16), -448, 448), self.dtype)
        return saturate(round_to_even(steps), "int4" if self.dtype == np.uint8 else self.dtype)

    def decoded(self, codes: Bounded) -> Bounded:
        return codes if self.scale is None else f.stored(codes * f.stored(self.scale))

    def unpacked(self, cache: Bounded | Array) -> Bounded:
        if isinstance(cache, Bounded):
            return cache
        if self.dtype != np.uint8:
            return Bounded(cache.astype(np.float64))
        return Bounded(_FLOAT4[unpack(cache, 4)] if self.float4 else unpack(cache, 4) - 8.0)

    def packed(self, codes: Bounded) -> Bounded:
        if self.dtype != np.uint8:
            return codes
        if self.float4:  # a zero's sign, and so any code near a tie, has no neighbours in the order of the bits
            nibbles = Bounded(codes.value.astype("float4_e2m1fn").view(np.uint8), 15 * (codes.radius > 0))
        else:
            nibbles = Bounded(codes.value + 8, codes.radius)
        return nibbles.rearranged(lambda both: both[..., ::2] + 16 * both[..., 1::2])

    def settled(self, codes: Bounded, output: str) -> Bounded:
        """Near a tie either code is right. Taking the backend's keeps the bound of the attention tight."""
        if self.scale is None or not codes.radius.any() or not wanted(output):
            return codes
        theirs = observed(output, self.packed(codes).shape)
        if theirs is None or theirs.dtype != self.dtype:
            return codes
        chosen = self.unpacked(theirs)
        return f.where(np.abs(chosen.value - codes.value) <= codes.radius, chosen, codes)
