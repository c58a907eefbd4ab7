"""Mutations of the shapes of operands, and of what a model declares about them."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from generators.dtypes import Array
from generators.errors import Invalid
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    QUANTIZERS,
    Change,
    Changes,
    first_valid,
    leaf_change,
    leaf_uses,
    own_leaves,
    shared_change,
    spread,
    stating,
    with_rank,
    with_together,
)
from generators.graphs.sketch import Sketch

_ELEMENTWISE = "Add", "Sub", "Mul", "Div", "Pow", "Where", "Sum", "Min", "Max", "PRelu", "Equal"
_BROADCASTING = *_ELEMENTWISE, "Gemm", "LayerNormalization", "MatMul", "MatMulInteger", "Expand"
_ALL_AXES = 9


def _first(value: Array) -> Array:
    return np.asarray(value[0])


@mutation("rank", 2)
def _ranks(sketch: Sketch) -> Changes:
    """Changes the rank of an operand."""
    for node, position, leaf in leaf_uses(sketch):
        if (node.op in QUANTIZERS and position) or (leaf.is_structure and node.op not in ("Gather", "Expand")):
            continue
        own, rank = leaf.value.ndim, len(sketch.tensors[node.outputs[0]].shape)
        if leaf.is_structure and node.op == "Expand":
            yield leaf_change(node, position, "one more", lambda shape: np.append(1, shape))
            continue
        ranks = {rank + 1: "above the result's", own + 1: "one more"} | (
            {rank: "the result's"} if rank > own + 1 else {}
        )
        yield from (leaf_change(node, position, how, partial(with_rank, n)) for n, how in ranks.items() if n > own)
        if own and leaf.value.size:
            yield leaf_change(node, position, "one less", _first)
        if own == 2 and 1 in leaf.value.shape and leaf.value.size > 1:
            yield leaf_change(node, position, "transposed", np.transpose)
    for name, leaf in own_leaves(sketch).items():
        if leaf.source == "fed" and leaf.value.size > 1 and sum(name in node.inputs for node in sketch.nodes) > 1:
            yield shared_change(name, "one more", partial(with_rank, leaf.value.ndim + 1))
            yield shared_change(name, "one less", _first)


def _other_shapes(own: tuple[int, ...], full: tuple[int, ...]) -> dict[tuple[int, ...], str]:
    shapes = {"column": (*full[-2:-1], 1), "row": full[-1:], "one element": (1,), "wider": (2, *full), "whole": full}
    shapes |= {f"axis {n - len(own)} is 1": (*own[:n], 1, *own[n + 1 :]) for n in range(len(own))}
    shapes |= {"scalar": (), "leading": (*full[:1], *[1] * (len(full) - 1))}
    if len(full) > 2:
        shapes |= {"matrix": full[-2:], "by channel": (*full[1:2], *[1] * (len(full) - 2))}
    distinct: dict[tuple[int, ...], str] = {}
    for how, shape in shapes.items():
        if shape != own:
            distinct.setdefault(shape, how)
    return distinct


def _without_rows(sketch: Sketch) -> Sketch:
    fed = {name: leaf for name, leaf in sketch.leaves.items() if leaf.source == "fed" and not leaf.is_structure}
    rank = max((leaf.value.ndim for leaf in fed.values()), default=0)
    if rank < 2:
        raise Invalid("no input has a batch")
    emptied = {name: replace(leaf, value=leaf.value[:0]) for name, leaf in fed.items() if leaf.value.ndim == rank}
    return replace(sketch, leaves={**sketch.leaves, **emptied})


def _without_columns(names: Collection[str], sketch: Sketch) -> Sketch:
    emptied = {name: replace(leaf := sketch.leaves[name], value=leaf.value[..., :0]) for name in names}
    return replace(sketch, leaves={**sketch.leaves, **emptied})


def _empty_beside_one(change: Change, sketch: Sketch) -> Sketch:
    """An empty constant broadcasts only against an axis of 1."""
    fed = {name: leaf for name, leaf in sketch.leaves.items() if leaf.source == "fed" and leaf.value.ndim}
    narrowed = {name: replace(leaf, value=leaf.value[..., :1]) for name, leaf in fed.items()}
    return change.make(replace(sketch, leaves={**sketch.leaves, **narrowed}))


def _without_an_axis(name: str, axis: int, sketch: Sketch) -> Sketch:
    """Where that alone is invalid, an axis of another operand is emptied with it."""

    def emptied(axes: Mapping[str, int], sketch: Sketch) -> Sketch:
        leaves = {one: replace(leaf := sketch.leaves[one], value=leaf.value.take([], n)) for one, n in axes.items()}
        return replace(sketch, leaves={**sketch.leaves, **leaves})

    if axis >= sketch.leaves[name].value.ndim:
        raise Invalid("an earlier mutation has taken this axis away")
    operands = {one: leaf for one, leaf in own_leaves(sketch).items() if one != name and not leaf.is_structure}
    partners = [{other: n} for other, leaf in operands.items() if leaf.value.ndim > 1 for n in range(leaf.value.ndim)]
    return first_valid((partial(emptied, {name: axis} | partner) for partner in ({}, *partners[:8])), sketch)


@mutation("emptied", 2)
def _empty_tensors(sketch: Sketch) -> Changes:
    """Gives an axis the size 0, or a constant no element."""
    wide = {
        name: leaf for name, leaf in sketch.leaves.items() if leaf.value.shape[-1:] > (1,) and not leaf.is_structure
    }
    groups = {"all tensors": [*wide], "all constants": [name for name, leaf in wide.items() if not leaf.is_fed]}
    yield from (
        Change(where, "the last axis", partial(_without_columns, names)) for where, names in groups.items() if names
    )
    for node, position, leaf in leaf_uses(sketch):
        if node.op in _ELEMENTWISE and not leaf.is_fed and leaf.value.size == 1:
            change = leaf_change(node, position, "", lambda value: value.ravel()[:0])
            yield Change("one constant", change.where, partial(_empty_beside_one, change))
    for name in [name for name, leaf in own_leaves(sketch).items() if leaf.source == "fed" and name in wide][:2]:
        for axis in range(sketch.leaves[name].value.ndim - 1):
            yield Change(name, f"axis {axis}", partial(_without_an_axis, name, axis))


def _of_like_constants(sketch: Sketch) -> Changes:
    """A fusion may only check that a scale and a bias have one shape."""

    def reshaped(names: Sequence[str], shape: tuple[int, ...], sketch: Sketch) -> Sketch:
        for name in names:
            sketch = shared_change(name, "", partial(spread, shape, True)).make(sketch)
        return sketch

    vectors: dict[tuple[int, ...], dict[str, None]] = {}
    for node, position, leaf in leaf_uses(sketch):
        if node.op in _BROADCASTING and not (leaf.is_fed or leaf.is_structure) and leaf.value.ndim == 1:
            vectors.setdefault(leaf.value.shape, {})[node.inputs[position]] = None
    for own, names in [(own, names) for own, names in vectors.items() if len(names) > 1][:1]:
        for shape, how in _other_shapes(own, sketch.tensors[sketch.result].shape).items():
            yield Change("all vectors", how, partial(reshaped, [*names], shape))


@mutation("broadcast", 2)
def _broadcasts(sketch: Sketch) -> Changes:
    """Changes the shape of an operand, or empties its batch."""

    def hidden(change: Change, sketch: Sketch) -> Sketch:
        """Axes without a size or a name look alike, though one of them is 1."""
        return replace(change.make(sketch), symbolic_axes=_ALL_AXES, symbols="none")

    for node, position, leaf in leaf_uses(sketch):
        if node.op not in _BROADCASTING or leaf.is_structure or not leaf.value.size:
            continue
        own, full = leaf.value.shape, sketch.tensors[node.outputs[0]].shape
        for shape, how in _other_shapes(own, full).items():
            yield (change := leaf_change(node, position, how, partial(spread, shape, True)))
            if leaf.source == "fed" and len(shape) == len(own) and how.startswith("axis"):
                yield Change(change.where, f"{how}, undeclared", partial(hidden, change))
        if not own and full:
            yield leaf_change(node, position, "row of equal values", partial(spread, full[-1:], False))
    yield Change("all inputs", "an empty batch", _without_rows)
    yield from _of_like_constants(sketch)
    for name, leaf in own_leaves(sketch).items():  # so that a constant is what gives the result its size
        if leaf.source == "fed" and leaf.value.size > 1 and sum(name in node.inputs for node in sketch.nodes) > 1:
            yield shared_change(name, "axis -1 is 1", lambda value: value[..., :1])


@mutation("scales", 3)
def _scales(sketch: Sketch) -> Changes:
    """Changes the axis or the blocks of a quantization."""

    def relaid(label: str, axis: int | None, shape: tuple[int, ...], block: int | None, sketch: Sketch) -> Sketch:
        node = sketch.node(label)
        for position in (position for position, name in enumerate(node.inputs) if position and name):
            # Scales that only change their axis keep their values, so that they still equal a neighbour's.
            if sketch.leaves[node.inputs[position]].value.shape != shape:
                sketch = leaf_change(node, position, "", partial(spread, shape, position == 1)).make(sketch)
        return stating(node, "axis", axis).make(stating(node, "block_size", block).make(sketch))

    def changes() -> Changes:
        for node in (node for node in sketch.own_nodes if node.op in QUANTIZERS):
            shape, own = sketch.tensors[node.inputs[0]].shape, sketch.tensors[node.inputs[1]].shape
            block = node.attributes.get("block_size", 2)
            layouts: list[tuple[str, int | None, tuple[int, ...], int | None]]
            layouts = [(f"axis {axis}", axis, (shape[axis],), None) for axis in (*range(len(shape)), -1) if shape]
            layouts += [("one element", None, (1,), None), ("scalar", None, (), None)]
            for axis in range(min(len(shape), 2)):
                blocks = (*shape[:axis], -(-shape[axis] // block), *shape[axis + 1 :])
                if math.prod(blocks) > 1:  # a single scale is one for the tensor, which takes no `block_size`
                    layouts.insert(2 + axis, (f"blocks along axis {axis}", axis, blocks, block))
            for how, along, other, size in layouts:
                if (along, other) != (node.attributes.get("axis"), own):
                    yield Change(node.label, how, partial(relaid, node.label, along, other, size))

    return with_together(changes(), sketch)


@mutation("symbolic", 0.5)
def _symbolic(sketch: Sketch) -> Changes:
    """Makes axes symbolic, with or without names."""
    for count, where in (_ALL_AXES, "all axes"), (0, "no axis"), (1, "the first axis"), (2, "two axes"):
        if count != sketch.symbolic_axes:
            yield Change(where, "", partial(replace, symbolic_axes=count))
    for count, where in (_ALL_AXES, "all axes"), (2, "two axes"):
        yield Change(where, "without names", partial(replace, symbolic_axes=count, symbols="none"))
        yield Change(where, "each with its own name", partial(replace, symbolic_axes=count, symbols="by axis"))
