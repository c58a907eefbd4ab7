"""Biases that depend on the distance between a query and a key."""

import numpy as np

from backends.oracle.attention import rules
from backends.oracle.attention.dot_product import linear
from backends.oracle.attention.packed import check_token_offset, padded
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, defect, observed, other_answers_if
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import split_heads
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array

TABLE_BY_ROWS = Diagnosis("reads the table row by row")


def _buckets(distance: Array, count: int, max_distance: int) -> list[Array]:
    """Half of the buckets hold one distance each, and the others grow in width up to `max_distance`.

    Returns the exact buckets, and the lowest and the highest that rounded logarithms can give.
    """
    exact = count // 2
    steps = f.log(bounded(distance) / exact) / f.log(bounded(max_distance) / exact) * (count - exact)
    low, middle, high = steps.ends()
    far = (exact + np.clip(np.nan_to_num(end), 0, count - 1 - exact).astype(int) for end in (middle + 1e-12, low, high))
    return [np.where(distance < exact, distance, buckets) for buckets in far]


@validity_of("RelativePositionBias")
def _relative_position_bias(node: Validity) -> None:
    rules.check_switches(node, "is_bidirectional")
    node.shape("bias_table", "num_buckets, num_heads")
    # The other buckets divide the logarithm of `max_distance` over this number.
    node.let(exact_buckets=node.num_buckets // (4 if node.is_bidirectional else 2))
    node.require("num_buckets >= 2 + 2 * is_bidirectional", "max_distance > exact_buckets")
    for name in ("query_length", "key_length"):
        node.scalar(name)
        node.within(name, 0)
    # The distances have a row and a column even where the result is empty.
    node.computes(node.num_heads + 1, node["query_length"].item() + 1, node["key_length"].item() + 1)


@formula
def RelativePositionBias(
    bias_table: Bounded, query_length: Array, key_length: Array, *, max_distance: int, is_bidirectional: int = 0
) -> Bounded:
    count, heads = bias_table.shape
    table = bias_table.swapaxes(0, 1) if defect(TABLE_BY_ROWS) else bias_table.reshape(heads, count)
    ahead = np.arange(key_length.item()) - np.arange(query_length.item())[:, None]
    if is_bidirectional:  # keys ahead of the query have the upper half of the table
        choices = [b + count // 2 * (ahead > 0) for b in _buckets(np.abs(ahead), count // 2, max_distance)]
    else:
        choices = _buckets(np.maximum(-ahead, 0), count, max_distance)
    output, *neighbours = (table[None, :, buckets] for buckets in choices)
    other_answers_if(any((neighbour.value != output.value).any() for neighbour in neighbours))
    if (chosen := observed("output", output.shape)) is not None:
        for neighbour in neighbours:
            output = f.where(neighbour.value == chosen, neighbour, output)
    return output


@validity_of("GatedRelativePositionBias")
def _gated_relative_position_bias(node: Validity) -> None:
    if node.shape("query_layer", "batch, sequence, hidden", "tokens, hidden"):
        rules.check_given(node, "for a packed `query_layer`", "token_offset")
        check_token_offset(node)
    node.shape("token_offset", "batch, sequence")
    node.let(head_size=rules.per_head(node, "hidden"))
    node.shape("query_bias", "hidden")
    node.shape("rel_pos", "1, num_heads, sequence, sequence")
    node.shape("weight", "head_size, D")
    node.require("D % 2 == 0")
    node.shape("bias", "D")
    node.shape("eco_a", "1, num_heads, 1, 1")
    node.computes(node.batch, node.num_heads, node.sequence, node.sequence + node.head_size + node.D)


@formula
def GatedRelativePositionBias(
    query_layer: Bounded,
    query_bias: Bounded,
    rel_pos: Bounded,
    weight: Bounded,
    bias: Bounded,
    eco_a: Bounded,
    token_offset: Array | None,
    *,
    num_heads: int,
) -> Output:
    is_padding = None
    if token_offset is not None and query_layer.ndim == 2:
        is_padding = padded(Bounded(np.ones(len(query_layer))), token_offset).value[:, None, :, None] == 0
        query_layer = padded(query_layer, token_offset)
    queries = split_heads(f.stored(query_layer + query_bias), num_heads)
    halves = f.split(linear(queries, weight, bias), 2)
    gate_u, gate_r = (f.stored(f.sigmoid(f.stored(half.sum(-1, keepdims=True)))) for half in halves)
    return Output(f.stored(gate_u * f.stored(gate_r * eco_a - 1) + 2) * rel_pos, open=is_padding)
