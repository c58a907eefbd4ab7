"""Attention a part at a time, since the scores of a long prompt would not fit into memory."""

import math
from collections.abc import Callable
from typing import Any, TypeAlias

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.functions import concatenate

_SCORES_AT_ONCE = 1 << 16
_LEAST_QUERIES = 16  # at once, or going through the keys for each part would cost the most

# From some heads and some queries, to their results as (..., heads, queries, size).
Part: TypeAlias = Callable[[slice, slice], Bounded]


def is_large(q: Bounded, keys: int) -> bool:
    return math.prod(q.shape[:-1]) * keys > _SCORES_AT_ONCE


def in_parts(q: Bounded, keys: int, group: int, part: Part) -> Bounded:
    """Each part has the `group` heads that share their keys."""
    *batch, heads, queries, _ = q.shape
    step = max(_SCORES_AT_ONCE // (math.prod(batch) * group * keys), _LEAST_QUERIES // group, 1)
    rows = [slice(start, start + step) for start in range(0, queries, step)]
    groups = (slice(start, start + group) for start in range(0, heads, group))
    return concatenate([concatenate([part(some, one) for one in rows], axis=-2) for some in groups], axis=-3)


def part_of(array: Any, heads: slice, queries: slice) -> Any:
    """Of a mask or a bias that broadcasts to the scores."""
    if array is None:
        return None
    array = array.reshape(*[1] * (3 - array.ndim), *array.shape)
    return array[..., heads if array.shape[-3] > 1 else slice(None), queries if array.shape[-2] > 1 else slice(None), :]
