"""The rules of validity that attention ops share.

They use these names for sizes: `batch`, `sequence` (of the queries), `head_size`, `v_head_size`, and `total` (of the
keys, with the past ones).
"""

import numpy as np

from backends.oracle.core.validity import Validity
from generators.dtypes import Array

ENDS, ENDS_AND_STARTS, ENDS_AND_OFFSETS = "batch", "2 * batch", "3 * batch + 2"
PER_KEY, PER_QUERY, SQUARE = "batch, total", "batch, sequence, total", "batch, 1, mask_length, mask_length"
ALL_KEYS_ALIKE = "batch | 1, 1"  # not in the schema, but ONNX Runtime takes it as no mask


def check_switches(node: Validity, *attributes: str) -> None:
    """Kernels differ on whether 2 is true. Attributes that the op lacks are passed over."""
    for attribute in attributes:
        if attribute in node.case.schema.attributes:
            node.one_of(attribute, 0, 1)


def check_given(node: Validity, reason: str, *names: str) -> None:
    for name in names:
        node.check(node.has(name), f"`{name}` must be given {reason}")


def check_absent(node: Validity, reason: str, *names: str) -> None:
    for name in names:
        node.check(not node.has(name), f"`{name}` must be absent {reason}")


def check_values(node: Validity, what: str, values: Array, low: int | Array, high: int | Array) -> None:
    """As `Validity.within`, for integers that are derived from inputs."""
    values, lows, highs = (array.ravel() for array in np.broadcast_arrays(values, low, high))
    for at in np.flatnonzero((values < lows) | (values > highs))[:1]:
        node.check(False, f"{what} must lie from {lows[at]} to {highs[at]}, and one is {values[at]}")


def check_distinct(node: Validity, what: str, values: Array) -> None:
    """Along the last axis. Negative values are padding."""
    ordered = np.sort(values)
    for value in ordered[..., 1:][(np.diff(ordered) == 0) & (ordered[..., 1:] >= 0)][:1]:
        node.check(False, f"{what} must be distinct, and {value} is there twice")


def checked_lengths(node: Validity, name: str, end: int | None = None) -> Array:
    """The steps of cumulative lengths, along a last axis that is not empty."""
    offsets = node[name].astype(np.int64)
    lengths = np.diff(offsets)
    node.check((offsets[..., 0] == 0).all(), f"`{name}` must start at 0")
    node.check((lengths >= 0).all(), f"`{name}` must not decrease")
    if end is not None:
        node.check(offsets[-1] == end, f"`{name}` must end at the number of tokens, {end}, not at {offsets[-1]}")
    return lengths


def per_head(node: Validity, width: str, heads: str = "num_heads") -> int:
    """The size of one head. Both arguments are names of sizes."""
    node.at_least(1, heads)
    node.require(f"{width} > 0", f"{width} % {heads} == 0")
    return int(getattr(node, width) // getattr(node, heads))


def check_projection(node: Validity, weights: str) -> None:
    """Merged weights for queries, keys and values, and `bias`. Needs the name `input_hidden`."""
    node.shape(weights, "input_hidden, qkv_hidden")
    node.shape("bias", "qkv_hidden")
    if sizes := node.case.attributes.get("qkv_hidden_sizes"):
        node.require("len(qkv_hidden_sizes) == 3", "min(qkv_hidden_sizes) > 0")
        node.require("qkv_hidden_sizes[0] == qkv_hidden_sizes[1]", "sum(qkv_hidden_sizes) == qkv_hidden")
        node.let(hidden=sizes[0], v_hidden=sizes[2])
    else:
        node.require("qkv_hidden % 3 == 0")
        node.let(hidden=node.qkv_hidden // 3, v_hidden=node.qkv_hidden // 3)
    node.let(head_size=per_head(node, "hidden"), v_head_size=per_head(node, "v_hidden"))


def checked_past_length(node: Validity, shared: bool, new: int) -> int:
    """The tokens in a past of `past_rows` rows. One that the present shares must have room for the `new` ones."""
    if not shared:
        return int(node.past_rows)
    check_given(node, "when past and present share a buffer", "past_sequence_length")
    node.scalar("past_sequence_length")
    node.let(past_sequence_length=node["past_sequence_length"].item(), new_keys=new)
    node.require("past_sequence_length >= 0", "past_sequence_length + new_keys <= past_rows")
    return int(node.past_sequence_length)


def check_beams(node: Validity, shared: bool) -> None:
    """Of an op that has a past, and whose `beam_width`, if any, is a positive scalar."""
    if node.case.schema.has_input("beam_width"):
        node.let(beam_width=node["beam_width"].item() if node.has("beam_width") else 1)
        if node.beam_width > 1:
            check_given(node, "for more than one beam", "cache_indirection")
    if not shared:
        check_absent(node, "unless past and present share a buffer", "cache_indirection")
    if node.shape("cache_indirection", "prompts, beam_width, past_rows") is not None:
        node.require("prompts * beam_width == batch")
        node.within("cache_indirection", 0, node.beam_width - 1, np.arange(node.past_rows) < node.past_sequence_length)


def check_mask(node: Validity, name: str, *forms: str) -> None:
    if (number := node.shape(name, *forms)) is None:
        return
    mask, batch = node[name], node.batch
    node.within(name, 0, 1 if mask.ndim > 1 else np.inf)  # an end past the last key hides nothing
    if forms[number] == SQUARE:
        node.require("mask_length >= total")
    elif forms[number] == ENDS_AND_OFFSETS:
        for offsets, length in zip(np.split(mask[batch:].astype(np.int64), 2), (node.sequence, node.total)):
            check_values(node, f"the offsets in `{name}`", offsets, 0, batch * length)
            node.check((np.diff(offsets) >= 0).all(), f"the offsets in `{name}` must not decrease")


def check_attention_bias(node: Validity) -> None:
    node.shape("attention_bias", "batch | 1, num_heads | 1, sequence, total")


def computes_attention(node: Validity) -> None:
    """The scores, and the queries, keys, values and results by head."""
    node.attends(node.batch, node.num_heads, node.sequence, node.total)
    node.computes(node.batch, node.num_heads, node.sequence + node.total, max(node.head_size, node.v_head_size))
