"""Scaled dot-product attention and its masks. Tensors are (batch, heads, sequence, size)."""

from dataclasses import dataclass

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.attending import in_parts, is_large, part_of
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, Reading, current, declared_dtype, defect, reading, wanted
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import biased, merge_heads, split_heads
from backends.oracle.core.rotary import rotate
from generators.dtypes import Array

FILTER_VALUE = -10000.0
# A mask value or bias below this is meant to hide a key, not to weigh it.
HIDING = -1000.0

ALIGNS_BOTH = Reading("queries count from the first new key, and the last sees all keys")
ALIGNS_FIRST = Reading("queries count from the first new key")
ALIGNS_LAST = Reading("queries count back from the last key")
FUTURE_IS_FILTERED = Reading("future keys count as padding")
FUTURE_IS_FILTERED_AGAIN = Reading("future keys get `mask_filter_value` on top of padding")
FUTURE_IS_HIDDEN = Reading("future keys have no weight")
QK_IS_MASKED = Reading("`qk` includes the mask and the bias")
QK_IS_BARE = Reading("`qk` is the scaled product alone")
OVERWRITES_QUERIES = Diagnosis("writes results over queries not yet read")
SCALES_MASK = Diagnosis("scales the mask along with the products")
OFFSETS_AS_STARTS = Diagnosis("takes a mask's offsets for its starts")


@dataclass(frozen=True)
class Attended:
    context: Bounded
    products: Bounded
    scores: Bounded  # the products with bias and masks
    hidden: Array  # true for a key that a query is not to see

    def output(self, sequence_axis: int = 1) -> Output:
        """(batch, sequence, heads * size). A query that sees no key is open."""
        values, blind = merge_heads(self.context).swapaxes(1, sequence_axis), self.hidden.all(-1, keepdims=True)
        if not blind.any():
            return Output(values, open=False)
        is_open = merge_heads(Bounded(np.broadcast_to(blind, self.context.shape))).swapaxes(1, sequence_axis)
        return Output(values, open=is_open.value > 0)

    def qk(self) -> Output:
        dtype = declared_dtype("qk", current().storage)
        if self.scores is self.products or reading(QK_IS_MASKED, QK_IS_BARE) == QK_IS_BARE:
            return Output(self.products, dtype=dtype)
        return Output(self.scores, open=self.hidden, dtype=dtype)


def attend(
    q: Bounded,
    k: Bounded,
    v: Bounded,
    *,
    scale: float | None = None,
    bias: Bounded | None = None,
    padding: Array | None = None,
    future: Array | None = None,
    filter_value: float = FILTER_VALUE,
) -> Attended:
    """`padding` and `future` are true for masked keys. They and `bias` broadcast to the scores."""
    factor = f.stored(bounded(scale) if scale else 1 / f.sqrt(q.shape[-1]))

    def attention_of(q: Bounded) -> Attended:
        if not is_large(q, k.shape[2]) or wanted("qk"):
            return whole(q, k, v, bias, padding, future)
        blind = np.zeros((*q.shape[:3], 1), bool)

        def part(heads: slice, queries: slice) -> Bounded:
            masks = (part_of(one, heads, queries) for one in (bias, padding, future))
            attended = whole(q[:, heads, queries], k[:, heads], v[:, heads], *masks)
            blind[:, heads, queries] = attended.hidden.all(-1, keepdims=True)
            return attended.context

        return Attended(in_parts(q, k.shape[2], 1, part), f.zeros(), f.zeros(), blind)

    def whole(
        q: Bounded, k: Bounded, v: Bounded, bias: Bounded | None, padding: Array | None, future: Array | None
    ) -> Attended:
        masks = [mask for mask in (padding, future) if mask is not None]
        # Kernels scale the queries, the keys or the products, and may round before and after.
        products = f.stored(f.stored(q * factor) @ k.swapaxes(-1, -2))
        scores, hidden = products, sum(masks, np.zeros(products.shape)) > 0
        if masks:
            scores = f.stored(_masked(products, padding, future, filter_value, factor))
        if bias is not None:
            scores, hidden = f.stored(scores + bias), hidden | (bias.value < HIDING)
        return Attended(f.stored(f.softmax(scores)) @ v, products, scores, hidden)

    heads = q.shape[1]
    if heads == q.shape[2] and q.shape[3] == v.shape[3] and defect(OVERWRITES_QUERIES):
        q = q.copy()
        for head in range(heads - 1):  # the result is (sequence, heads) where the queries are (heads, sequence)
            q[:, head + 1 :, head] = attention_of(q).context[:, head, head + 1 :]
    return attention_of(q)


def _masked(
    products: Bounded, padding: Array | None, future: Array | None, filter_value: float, factor: Bounded
) -> Bounded:
    mask = np.zeros(()) if padding is None else np.where(padding, filter_value, 0)
    if defect(SCALES_MASK):
        kept = products if future is None else f.where(future, filter_value * factor, products)
        return kept + mask * factor
    if future is not None:
        treatment = FUTURE_IS_HIDDEN
        if filter_value + 2 * np.abs(products.value).max(initial=0) > HIDING:  # else all three come to the same
            treatment = reading(FUTURE_IS_HIDDEN, FUTURE_IS_FILTERED, FUTURE_IS_FILTERED_AGAIN)
        of_future = -np.inf if treatment == FUTURE_IS_HIDDEN else filter_value
        mask = np.where(future, mask + of_future if treatment == FUTURE_IS_FILTERED_AGAIN else of_future, mask)
    return products + f.stored(bounded(mask))


def future_keys(queries: int, past: int, total: int) -> Array:
    alignment = ALIGNS_FIRST if past + queries == total else reading(ALIGNS_BOTH, ALIGNS_FIRST, ALIGNS_LAST)
    positions = np.arange(queries) + (total - queries if alignment == ALIGNS_LAST else past)
    if alignment == ALIGNS_BOTH:
        positions[-1:] = total
    return np.arange(total) > positions[:, None]


def padded_keys(mask: Array | None, batch: int, queries: int, total: int) -> Array | None:
    """Any form of `mask_index` or `key_padding_mask`, as (batch, 1, queries or 1, total)."""
    if mask is None:
        return None
    if mask.ndim == 1:  # the ends; then perhaps the starts, or offsets that only repeat the shapes
        ends = mask[:batch].reshape(batch, 1, 1, 1)
        has_starts = len(mask) == 2 * batch or (len(mask) > batch and defect(OFFSETS_AS_STARTS))
        starts = mask[batch : 2 * batch].reshape(ends.shape) if has_starts else 0
        return (np.arange(total) >= ends) | (np.arange(total) < starts)
    if mask.ndim == 4:  # a square for the longest sequence
        return mask[:, :, total - queries : total, :total] <= 0
    if 1 < mask.shape[-1] < total:  # it covers the new keys only
        mask = np.concatenate([np.ones((*mask.shape[:-1], total - mask.shape[-1]), mask.dtype), mask], -1)
    return np.expand_dims(mask[..., :total], (1, 2) if mask.ndim == 2 else 1) <= 0


def linear(x: Bounded, weights: Bounded, bias: Bounded | None) -> Bounded:
    return f.stored(biased(x @ weights, bias, terms=x.shape[-1]))


def split_qkv(qkv: Bounded, heads: int, hidden_sizes: list[int] | None = None) -> list[Bounded]:
    parts = f.split(qkv, [hidden_sizes[0], hidden_sizes[0] + hidden_sizes[1]] if hidden_sizes else 3)
    return [split_heads(part, heads) for part in parts]


def neox_rotated(x: Bounded, first_position: int, size: int | None = None) -> Bounded:
    """GPT-NeoX's rotary embedding: the halves of the first `size` elements are paired, and the base is 10000."""
    size = size or x.shape[-1]
    frequencies = f.exp(-f.log(10000) * (bounded(np.arange(0, size, 2)) / size))
    angles = frequencies * (first_position + np.arange(x.shape[-2])[:, None])
    return f.stored(rotate(x, f.stored(f.cos(angles)), f.stored(f.sin(angles))))
