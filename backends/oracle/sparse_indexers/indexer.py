"""The arithmetic for one sequence, which the dense and the packed indexer share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import rms_normalized
from backends.oracle.core.nonlinear import relu
from backends.oracle.core.rotary import rotate
from generators.dtypes import Array


class Selection(NamedTuple):
    indices: Array
    uncertain: Array | bool = False  # the places where a near tie could put another entry


def _best(scores: Bounded, count: int) -> tuple[Array, Array]:
    """By falling score, and the smaller index first. Also tells whose place is uncertain."""
    low, value, high = scores.ends()
    index = np.arange(len(value))
    surely_before = (low[:, None] > high) | ((low[:, None] == high) & (index[:, None] <= index))
    certain = (surely_before | surely_before.T | (index[:, None] == index)).all(axis=1)
    best = np.argsort(-value, kind="stable")[:count]
    return best, ~certain[best]


@dataclass(frozen=True)
class Indexer:
    pools_tokens: bool  # the policy "qsa"; else "csa"
    ratio: int
    token_budget: int
    index_topk: int
    query_weight: Bounded
    key_weight: Bounded
    cos: Bounded
    sin: Bounded
    epsilon: float
    scale: float | None
    head_weight_scale: float | None

    @property
    def width(self) -> int:
        return self.token_budget + self.ratio - 1 if self.pools_tokens else self.index_topk

    def prepared(self, x: Bounded, weight: Bounded, positions: Array, sequence: int) -> Bounded:
        """Normalized and rotated."""
        x = rms_normalized(x, self.epsilon) * weight
        rows = np.clip(positions, 0, self.cos.shape[-2] - 1)
        cos, sin = (table[sequence, rows] if table.ndim == 3 else table[rows] for table in (self.cos, self.sin))
        width = cos.shape[-1]
        if self.pools_tokens:  # the tables have an entry for each channel, not for each pair
            turned = f.concatenate([-x[..., width // 2 : width], x[..., : width // 2]], axis=-1)
            x[..., :width] = x[..., :width] * cos + turned * sin
        else:
            x[..., -2 * width :] = rotate(x[..., -2 * width :], cos, sin, interleaved=1)
        return x

    def pooled(self, keys: Bounded, positions: Array, sequence: int) -> Bounded:
        """An entry for each complete block of `keys`."""
        whole = len(keys) // self.ratio * self.ratio
        means = keys[:whole].reshape(-1, self.ratio, keys.shape[-1]).mean(axis=1)
        return self.prepared(means, self.key_weight, positions[: whole : self.ratio], sequence)

    def compressed(
        self, keys: Bounded, gates: Bounded, bias: Bounded, buffered: int, first_entry: int, sequence: int
    ) -> Bounded:
        """An entry for each window that closes. A complete window among the `buffered` rows has closed before."""
        size, windows = keys.shape[-1] // 2, len(keys) // self.ratio
        keys, gates = (x[: windows * self.ratio].reshape(windows, self.ratio, 2 * size) for x in (keys, gates))

        def slots(x: Bounded, missing: float) -> Bounded:
            """The first half of the window before, and the second half of its own."""
            before = f.concatenate([Bounded(np.full((1, self.ratio, size), missing)), x[..., :size]])[:windows]
            return f.concatenate([before, x[..., size:]], axis=1)[int(buffered >= self.ratio) :]

        weights = f.softmax(slots(gates + bias, -np.inf), axis=1)
        pooled = (f.where(np.isnan(weights.value), 0, weights) * slots(keys, 0)).sum(axis=1)
        positions = (first_entry + np.arange(len(pooled))) * self.ratio
        return self.prepared(pooled, self.key_weight, positions, sequence)

    def spent(self, rows: int) -> int:
        """How many of its rows a buffer can drop. The next compressed window still needs the last complete one."""
        return max(rows // self.ratio - (not self.pools_tokens), 0) * self.ratio

    def queries(self, query: Bounded, positions: Array, sequence: int) -> Bounded:
        """(tokens, heads, size)"""
        heads = query.reshape(len(query), query.shape[-1] // self.query_weight.size, self.query_weight.size)
        return self.prepared(heads, self.query_weight, positions[:, None], sequence)

    def scores(self, queries: Bounded, entries: Bounded, head_weights: Bounded | None = None) -> Bounded:
        heads, size = queries.shape[-2:]
        of_heads = relu(queries @ entries.swapaxes(0, 1)) * (1 / math.sqrt(size) if self.scale is None else self.scale)
        if head_weights is not None:
            weight_scale = 1 / math.sqrt(heads) if self.head_weight_scale is None else self.head_weight_scale
            of_heads = of_heads * (head_weights * weight_scale)[..., None]
        return of_heads.sum(axis=-2)

    def selection(self, scores: Bounded, tokens: Array) -> Selection:
        """What a query selects, given the `tokens` that it sees."""
        complete = len(tokens) // self.ratio
        best, uncertain = _best(
            scores[:complete], self.token_budget // self.ratio if self.pools_tokens else self.index_topk
        )
        if not self.pools_tokens:
            return Selection(best, uncertain)
        blocks, tail = np.split(tokens, [complete * self.ratio])
        chosen = blocks.reshape(complete, self.ratio)[best].ravel()
        return Selection(np.append(chosen, tail), np.pad(uncertain.repeat(self.ratio), (0, len(tail))))


def padded(selections: Sequence[Selection], *shape: int) -> Output:
    """One row of `shape` for each selection."""
    rows, uncertain = np.full((len(selections), shape[-1]), -1), np.zeros((len(selections), shape[-1]), bool)
    for row, selection in enumerate(selections):
        rows[row, : len(selection.indices)] = selection.indices
        uncertain[row, : len(selection.indices)] = selection.uncertain
    return Output(rows.reshape(shape), open=uncertain.reshape(shape))
