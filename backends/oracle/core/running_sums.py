"""How large a long sum of products gets on its way, which is what its roundings scale with.

Terms of random signs keep it near the root of their squares. Trained weights need not: each tap of a filter can add
up to far more than that, and the next tap take it away again.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import TypeAlias

import numpy as np

from generators.dtypes import Array

Product: TypeAlias = Callable[[Array, Array], Array]
# An order in which a kernel may add the terms. Of two factors, it gives the sum of each block of terms in turn.
Order: TypeAlias = Callable[[Array, Array], Iterable[Array]]

_BLOCKS = 7  # a prime, so that their ends do not keep step with a pattern in the terms


def blocks(count: int) -> list[slice]:
    ends = sorted({count * number // _BLOCKS for number in range(_BLOCKS + 1)})
    return [slice(start, stop) for start, stop in pairwise(ends)]


def along(product: Product, axis_of_a: int, axis_of_b: int, positions: Array | None = None) -> Order:
    """Along the axis that is summed, from its start or else by these positions."""

    def part(factor: Array, axis: int, block: slice) -> Array:
        return factor[(*[slice(None)] * (axis % factor.ndim), block if positions is None else positions[block])]

    def sums(a: Array, b: Array) -> Iterator[Array]:
        for block in blocks(a.shape[axis_of_a]):
            yield product(part(a, axis_of_a, block), part(b, axis_of_b, block))

    return sums


def of_einsum(product: Product, equation: str, a: Array, b: Array) -> list[Order]:
    """One for each label that both factors are summed over."""
    inputs, _, kept = equation.partition("->")

    def axes(labels: str) -> dict[str, int]:
        first, _, last = labels.partition("...")
        found = dict(zip(first, range(len(first)))) | dict(zip(last, range(-len(last), 0)))
        return {label: axis for label, axis in found.items() if labels.count(label) == 1 and label not in kept}

    of_a, of_b = map(axes, inputs.split(","))
    pairs = ((of_a[label], of_b[label]) for label in of_a if label in of_b)
    return [along(product, *pair) for pair in pairs if a.shape[pair[0]] == b.shape[pair[1]]]


def mean_square(orders: Sequence[Order], a: Array, b: Array) -> Array | float:
    """Of the running sum, in the order that makes it largest."""
    largest: Array | float = 0.0
    for order in orders:
        total, count = np.zeros(()), 0
        for running in accumulate(order(a, b)):
            total, count = total + np.square(running), count + 1
        largest = np.maximum(largest, total / max(count, 1))
    return largest
