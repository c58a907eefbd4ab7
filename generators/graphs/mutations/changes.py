"""The steps that mutations are made of."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial, reduce
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from generators.dtypes import Array, DType, integer_range, is_float, is_integer, is_sub_byte
from generators.errors import Invalid
from generators.graphs.builder import WIDEST_CODE, middle_of
from generators.graphs.sketch import Leaf, Node, Sketch

QUANTIZERS = "QuantizeLinear", "DequantizeLinear"


class Change(NamedTuple):
    where: str  # begins with the label of its node, if it has one
    how: str
    make: Callable[[Sketch], Sketch]


Changes: TypeAlias = Iterator[Change]


def is_scale(node: Node, position: int) -> bool:
    return node.op in QUANTIZERS and position == 1


def inner_values(sketch: Sketch) -> Iterator[tuple[Node, str]]:
    return ((node, name) for node in sketch.own_nodes for name in node.outputs if name not in sketch.outputs)


def computed_from_an_input(name: str, sketch: Sketch) -> tuple[Sketch, str]:
    """A leaf comes from a node that reads a graph input, as values do within a model. Also gives that value's name."""
    leaf, made = sketch.leaves[name], f"{name}_made"
    if leaf.value.dtype == np.bool_:
        op, before = "Not", np.logical_not(leaf.value)
    elif leaf.value.dtype.kind == "u":
        op, before = "Abs", leaf.value
    elif leaf.value.dtype.kind in "if":
        op, before = "Neg", np.negative(leaf.value)
    else:
        raise Invalid("no simple node gives this type")
    leaves = {name: replace(leaf, value=np.asarray(before), source="fed")}
    return sketch.with_nodes_after(name, [Node(f"added {op} of {name}", op, (name,), (made,), {})], leaves), made


def with_together(changes: Changes, sketch: Sketch) -> Changes:
    """Adds those that change all like places at once, since a fusion may only check that its nodes agree."""
    alike: dict[tuple[str, str], list[Change]] = {}
    for change in changes:
        yield change
        label, dot, part = change.where.partition(".")
        alike.setdefault((f"every {sketch.node(label).op}{dot}{part}", change.how), []).append(change)

    def all_of(group: list[Change], sketch: Sketch) -> Sketch:
        return reduce(lambda so_far, change: change.make(so_far), group, sketch)

    yield from (Change(*key, partial(all_of, group)) for key, group in alike.items() if len(group) > 1)


def leaf_uses(sketch: Sketch) -> Iterator[tuple[Node, int, Leaf]]:
    for node in sketch.own_nodes:
        yield from ((node, n, sketch.leaves[name]) for n, name in enumerate(node.inputs) if name in sketch.leaves)


def leaf_change(
    node: Node, position: int, how: str, change: Callable[[Array], Any] = np.asarray, **kind: Any
) -> Change:
    def make(sketch: Sketch) -> Sketch:
        leaf = sketch.leaves[sketch.node(node.label).inputs[position]]
        value = np.array(change(leaf.value), leaf.value.dtype)
        return sketch.with_leaf(node.label, position, replace(leaf, value=value, **kind))

    return Change(f"{node.label}.{position}", how, make)


def own_leaves(sketch: Sketch) -> dict[str, Leaf]:
    return {node.inputs[position]: leaf for node, position, leaf in leaf_uses(sketch)}


def shared_change(name: str, how: str, change: Callable[[Array], Any] = np.asarray, **kind: Any) -> Change:
    """Of a leaf in all its uses."""

    def make(sketch: Sketch) -> Sketch:
        leaf = sketch.leaves[name]
        value = np.array(change(leaf.value), leaf.value.dtype)
        return replace(sketch, leaves={**sketch.leaves, name: replace(leaf, value=value, **kind)})

    return Change(name, how, make)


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
    if not varied or not is_float(value.dtype):
        return filled
    factors = 1 + np.arange(filled.size).reshape(shape) % 5 / 4
    if not filled.any():
        return np.asarray(factors - 1)
    return np.asarray(
        filled / factors if np.abs(filled).max() > float(ml_dtypes.finfo(value.dtype).max) / 2 else filled * factors
    )


def _converted(value: Array, dtype: DType) -> Array:
    if is_integer(dtype) and is_float(value.dtype) and not value.ndim and value % 1 == 0:
        value = value.astype(np.float64).clip(*integer_range(dtype))  # such as the 1 of a reciprocal
    elif is_integer(dtype) and is_float(value.dtype):
        value = np.where(value < 0, np.floor(2 * value), np.ceil(2 * value)).clip(*integer_range(dtype))
    elif is_integer(dtype) and dtype.itemsize < 4:
        centered = np.clip(value.astype(np.int64) - middle_of(value.dtype), -WIDEST_CODE, WIDEST_CODE)
        value = np.clip(centered // (8 if is_sub_byte(dtype) else 1) + middle_of(dtype), *integer_range(dtype))
    elif dtype == np.float16:  # a mask's fill becomes the lowest number of the type
        value = np.where(np.isinf(value), value, value.clip(np.finfo(np.float16).min, np.finfo(np.float16).max))
    return np.asarray(value).astype(dtype)


def retyped(names: Mapping[str, DType], sketch: Sketch) -> Sketch:
    leaves = dict(sketch.leaves)
    for name, dtype in names.items():
        leaf = leaves[name]
        default = None if leaf.default is None else _converted(leaf.default, dtype)
        leaves[name] = replace(leaf, value=_converted(leaf.value, dtype), default=default)
    return replace(sketch, leaves=leaves)


def first_valid(ways: Iterable[Callable[[Sketch], Sketch]], sketch: Sketch) -> Sketch:
    for way in ways:
        with suppress(Invalid):
            return way(sketch).settled()
    raise Invalid("no way to make this change is valid")


def float_leaves(sketch: Sketch, dtype: Any) -> dict[str, DType]:
    floats = (name for name, leaf in sketch.leaves.items() if leaf.value.dtype == np.float32 and not leaf.is_structure)
    return dict.fromkeys(floats, np.dtype(dtype))
