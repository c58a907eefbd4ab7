"""A cache that is one buffer for each sequence: (batch, heads, rows, size)."""

from dataclasses import dataclass

import numpy as np

from backends.oracle.cached_attention.parts import (
    CacheFormat,
    in_window,
)
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import dtype_of
from backends.oracle.core.expected import Output
from generators.dtypes import Array


@dataclass(frozen=True)
class Step:
    """Where each sequence of the batch stands. Counts are (batch, 1), and positions start at a sequence's first."""

    total: Array  # the tokens after this step
    new: Array  # the tokens of this step, without padding
    sequence: int  # with padding
    oldest: Array  # the position in row 0 of the past

    @property
    def queries(self) -> Array:
        positions: Array = self.total - self.new + np.arange(self.sequence)
        return positions

    @property
    def padding(self) -> Array:
        return (np.arange(self.sequence) >= self.new)[..., None]

    def keys(self, rows: int) -> Array:
        return self.oldest + np.arange(rows)

    def visible(self, rows: int, causal: int = 1, window: int = -1) -> Array:
        """(batch, 1, queries, rows)"""
        keys, queries = self.keys(rows)[:, None, None], self.queries[:, None, :, None]
        exists = keys < self.total[:, None, None]
        return exists & ((keys <= queries) | (not causal)) & in_window(keys, queries, window)

    def appended(self, past: Bounded | None, new: Bounded, rows: int) -> Bounded:
        batch, heads, tokens, size = new.shape
        cache = f.zeros(batch, heads, rows, size)
        if past is not None:
            cache[:, :, : past.shape[2]] = past
        b, token = np.nonzero(np.arange(tokens) < self.new)
        cache[b, :, (self.queries - self.oldest)[b, token]] = new[b, :, token]
        return cache

    def unused(self, rows: int) -> Array:
        """(batch, 1, rows, 1)"""
        return (self.keys(rows) >= self.total)[:, None, :, None]

    def present(self, codes: Bounded, form: CacheFormat) -> Output:
        needed = int(self.total.max(initial=0))
        return Output(form.packed(codes), self.unused(codes.shape[2]), form.dtype, spare_from=(2, needed))

    def readable(self, cache: Bounded) -> Bounded:
        """Unused rows may hold anything, even NaN."""
        unused = self.unused(cache.shape[2])
        return f.where(unused, 0, cache) if unused.any() else cache


def step_to(totals: Array, sequence: int, new: Array | None = None) -> Step:
    total = totals.reshape(-1, 1).astype(np.int64)
    return Step(total, np.minimum(sequence, total) if new is None else new.reshape(-1, 1), sequence, 0 * total)


def cache_format(past: str, scale: Bounded | None, shape: tuple[int, ...]) -> CacheFormat:
    """A scale broadcasts to keys of this shape, or has one number for each head and channel in fewer axes."""
    _, heads, _, size = shape
    if scale is not None and scale.size == heads * size and scale.ndim < 4:
        scale = scale.reshape(heads, 1, size)
    return CacheFormat(dtype_of(past), scale)
