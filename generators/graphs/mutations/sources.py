"""Mutations of where an operand comes from."""

from dataclasses import replace
from functools import partial

import numpy as np

from generators.dtypes import Array, is_float, is_sub_byte
from generators.errors import Invalid
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    Change,
    Changes,
    computed_from_an_input,
    first_valid,
    leaf_change,
    leaf_uses,
    own_leaves,
    retyped,
)
from generators.graphs.mutations.values import other_structures
from generators.graphs.sketch import Leaf, Node, Sketch

_OVERRIDDEN = "initializer that is overridden"


def _computed(name: str, how: str, sketch: Sketch) -> Sketch:
    leaf, made = sketch.leaves[name], f"{name}_made"
    if how == "a node":
        return computed_from_an_input(name, sketch)[0]
    if how == "a second output":
        if not leaf.value.ndim:
            raise Invalid("an earlier mutation has made it a scalar")
        sizes = Leaf(np.array(leaf.value.shape[-1:] * 2, np.int64), is_structure=True)
        leaves = {name: replace(leaf, value=np.concatenate([np.flip(leaf.value), leaf.value], -1)), "halves": sizes}
        node = Node("added Split", "Split", (name, "halves"), (f"{name}_rest", made), {"axis": leaf.value.ndim - 1})
    else:
        leaves = {"any_shape": Leaf(np.array(leaf.value.shape, np.int64), "fed", True, has_free_length=True)}
        node = Node("added Reshape", "Reshape", (name, "any_shape"), (made,), {})
    return sketch.with_nodes_after(name, [node], leaves)


def _halved(value: Array) -> Array:
    """Another value for each element, of the same sign."""
    if is_float(value.dtype):
        return np.where(value == 0, 1, np.where(np.isinf(value), np.sign(value), value / 2))
    return np.where(value == 0, 1, value // 2)


def _overridden(node: Node, position: int, sketch: Sketch) -> Sketch:
    """The model keeps the value that a fusion looks for, but only as the default of an input, and is fed another."""
    leaf = sketch.leaves[sketch.node(node.label).inputs[position]]
    others = [change for _, change in other_structures(leaf.value)] if leaf.is_structure else [_halved]
    changes = (leaf_change(node, position, "", other, source=_OVERRIDDEN, default=leaf.value) for other in others)
    changed = first_valid((change.make for change in changes), sketch)
    if _output_ranks(changed) != _output_ranks(sketch):
        raise Invalid("the outputs have one rank with the default and another with what is fed")
    return changed


def _output_ranks(sketch: Sketch) -> list[int]:
    return [len(sketch.tensors[name].shape) for name in sketch.outputs]


def _through_cast_like(sketch: Sketch) -> Sketch:
    """PyTorch's newer exporter gives a constant the type of an input so. Here it is stored in float16."""
    floats = {name: leaf for name, leaf in sketch.leaves.items() if leaf.value.dtype == np.float32}
    fed = [name for name, leaf in floats.items() if leaf.source == "fed"]
    constants = [name for name in own_leaves(sketch) if name in floats and not floats[name].is_fed]
    if not fed or not constants:
        raise Invalid("it needs an input and a constant in float32")
    for name in (name for name in constants if not floats[name].is_structure):
        node = Node(f"added CastLike of {name}", "CastLike", (name, fed[0]), (f"{name}_like",), {})
        sketch = retyped({name: np.dtype(np.float16)}, sketch).with_nodes_after(name, [node], {})
    return sketch


@mutation("source", 1)
def _sources(sketch: Sketch) -> Changes:
    """Changes an operand's source: a constant is overridden, fed, computed or cast, or an input is a constant."""
    for node, position, leaf in leaf_uses(sketch):
        if leaf.source != "fed" and leaf.value.dtype != np.bool_:
            yield Change(f"{node.label}.{position}", _OVERRIDDEN, partial(_overridden, node, position))
        source = "initializer" if leaf.source == "fed" else "fed"
        yield leaf_change(node, position, source, source=source)
        if leaf.source != "fed" and (is_float(leaf.value.dtype) or leaf.is_structure):
            yield Change(f"{node.label}.{position}", "a node", partial(_computed, node.inputs[position], "a node"))
    yield Change("all constants", "a CastLike", _through_cast_like)
    for name, leaf in own_leaves(sketch).items():
        hows = []
        if leaf.source == "fed" and leaf.value.ndim and leaf.value.size:
            hows = ["a second output", "of unknown rank", *(["a node"] if is_float(leaf.value.dtype) else [])]
        elif leaf.value.ndim > 1 and leaf.value.size and not is_sub_byte(leaf.value.dtype):
            hows = ["of unknown rank"]
        yield from (Change(name, how, partial(_computed, name, how)) for how in hows)


@mutation("detour", 0.3)
def _detours(sketch: Sketch) -> Changes:
    """Passes an operand through an Identity.

    An operand comes through a node that another pass removes, so the fusion meets edges that were just rewired.
    """

    def through_identity(label: str, position: int, sketch: Sketch) -> Sketch:
        user = sketch.node(label)
        node = Node("added Identity", "Identity", (user.inputs[position],), ("detour",), {})
        # As early as it can be, so that a pass has dealt with it by the time that it reaches the pattern.
        at = max((n + 1 for n, one in enumerate(sketch.nodes) if node.inputs[0] in one.outputs), default=0)
        nodes = *sketch.nodes[:at], node, *sketch.nodes[at:]
        return replace(sketch, nodes=nodes).with_input(label, position, "detour")

    for node in sketch.own_nodes:
        for position, name in enumerate(node.inputs[:2]):
            if name and not (name in sketch.leaves and sketch.leaves[name].is_structure):
                yield Change(f"{node.label}.{position}", "", partial(through_identity, node.label, position))
