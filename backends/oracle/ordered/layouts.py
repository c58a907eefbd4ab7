"""A tensor has the shape of its matrices, while its elements lie in the order that an attribute names."""

from collections.abc import Sequence

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.validity import Validity
from generators.dtypes import Array

COL, ROW, COL32, COL4_4R2_8C, COL32_2R_4R4 = range(5)
_TILES = {COL: (1, 1), ROW: (1, 1), COL32: (1, 32), COL4_4R2_8C: (8, 32), COL32_2R_4R4: (32, 32)}


def check_order(node: Validity, attribute: str, shape: Sequence[int], weights: bool = False) -> None:
    """A tensor has no room for padding, so in a tiled order its matrices consist of whole tiles."""
    node.one_of(attribute, *_TILES)
    order = getattr(node, attribute)
    rows, columns = (1, 1, *shape)[-2:]
    high, wide = _TILES[order][:: -1 if weights and order in (COL4_4R2_8C, COL32_2R_4R4) else 1]
    node.check(
        rows % high == 0 and columns % wide == 0,
        f"`{attribute}` {order} needs whole tiles of {high} by {wide}, and the matrix is {rows} by {columns}",
    )


def _offsets(order: int, rows: int, columns: int) -> Array:
    """Where each element of a matrix lies. The tiled orders keep strips of 32 columns together."""
    r, c = np.indices((rows, columns))
    strip = c // 32 * 32 * rows
    offsets: Array = {
        COL: c * rows + r,
        ROW: r * columns + c,
        COL32: strip + r * 32 + c % 32,
        COL4_4R2_8C: strip + r // 8 * 256 + r % 2 * 128 + c % 32 // 4 * 16 + r % 8 // 2 * 4 + c % 4,
        COL32_2R_4R4: strip + r // 32 * 1024 + ((r % 8 // 2 * 4 + r % 32 // 8) * 2 + r % 2) * 32 + c % 32,
    }[order]
    return offsets.ravel()


def _reordered(x: Array, order: int, to_rows: bool) -> Array:
    if order == ROW:
        return x
    *batch, rows, columns = np.atleast_2d(x).shape
    offsets = _offsets(order, rows, columns)
    return x.reshape(*batch, rows * columns)[..., offsets if to_rows else np.argsort(offsets)].reshape(x.shape)


def from_order(x: Array, order: int) -> Array:
    return _reordered(x, order, to_rows=True)


def to_order(x: Bounded, order: int) -> Bounded:
    return x.rearranged(lambda array: _reordered(array, order, to_rows=False))


def weights_from_order(weights: Array, order: int) -> Array:
    """The two orders that are made for weights hold the transposed matrix."""
    if order not in (COL4_4R2_8C, COL32_2R_4R4):
        return from_order(weights, order)
    *batch, rows, columns = weights.shape
    return from_order(weights.reshape(*batch, columns, rows), order).swapaxes(-1, -2)
