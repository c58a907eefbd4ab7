"""The steps that mutations are made of."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from generators.dtypes import Array, DType, integer_range, is_float, is_integer, is_sub_byte
from generators.graphs.builder import WIDEST_CODE, middle_of
from generators.graphs.sketch import Leaf, Node, Sketch


class Change(NamedTuple):
    where: str
    how: str
    make: Callable[[Sketch], Sketch]


def leaf_uses(sketch: Sketch) -> Iterator[tuple[Node, int, Leaf]]:
    for node in sketch.nodes:
        yield from ((node, n, sketch.leaves[name]) for n, name in enumerate(node.inputs) if name in sketch.leaves)


def leaf_change(
    node: Node, position: int, how: str, change: Callable[[Array], Any] = np.asarray, **kind: Any
) -> Change:
    def make(sketch: Sketch) -> Sketch:
        leaf = sketch.leaves[sketch.node(node.label).inputs[position]]
        value = np.array(change(leaf.value), leaf.value.dtype)
        return sketch.with_leaf(node.label, position, replace(leaf, value=value, **kind))

    return Change(f"{node.label}.{position}", how, make)


def stating(node: Node, name: str, value: Any, how: str | None = None) -> Change:
    def make(sketch: Sketch) -> Sketch:
        attributes = {**sketch.node(node.label).attributes, name: value}
        return sketch.with_node(node.label, attributes={key: one for key, one in attributes.items() if one is not None})

    return Change(f"{node.label}.{name}", how or str(value).replace(", ", " "), make)


def with_rank(rank: int, value: Array) -> Array:
    return value.reshape((1,) * (rank - value.ndim) + value.shape)


def spread(shape: tuple[int, ...], varied: bool, value: Array) -> Array:
    """The values again and again. Those of a scalar are all equal, unless they are to vary."""
    filled = np.resize(value, shape)
    return filled * (1 + varied * np.arange(filled.size).reshape(shape) % 5 / 4) if is_float(value.dtype) else filled


def retyped(names: Mapping[str, DType], sketch: Sketch) -> Sketch:
    leaves = dict(sketch.leaves)
    for name, dtype in names.items():
        value = leaves[name].value
        if is_integer(dtype) and is_float(value.dtype):
            value = np.where(value < 0, np.floor(2 * value), np.ceil(2 * value))
        elif is_integer(dtype) and dtype.itemsize < 4:
            centered = np.clip(value.astype(np.int64) - middle_of(value.dtype), -WIDEST_CODE, WIDEST_CODE)
            value = np.clip(centered // (8 if is_sub_byte(dtype) else 1) + middle_of(dtype), *integer_range(dtype))
        leaves[name] = replace(leaves[name], value=np.asarray(value).astype(dtype))
    return replace(sketch, leaves=leaves)


def float_leaves(sketch: Sketch, dtype: Any) -> dict[str, DType]:
    return {name: np.dtype(dtype) for name, leaf in sketch.leaves.items() if leaf.value.dtype == np.float32}
