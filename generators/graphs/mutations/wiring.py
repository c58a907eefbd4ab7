"""Mutations of a node's operands: their order, which of them it has, and where they come from."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from generators.dtypes import Array, is_float, is_sub_byte
from generators.errors import Invalid
from generators.graphs.inference import schema_at
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    QUANTIZERS,
    Change,
    Changes,
    computed_from_an_input,
    first_valid,
    is_scale,
    leaf_change,
    leaf_uses,
    own_leaves,
    retyped,
    with_together,
)
from generators.graphs.mutations.values import other_structures
from generators.graphs.sketch import Leaf, Node, Sketch

_OVERRIDDEN = "initializer that is overridden"
_SOME_VALUES = np.array([0.5, -1.25, 0.75, 2, -0.25, 1.5, -0.875])


@mutation("operand order", 1.2)
def _orders(sketch: Sketch) -> Changes:
    """Swaps two operands.

    A fusion may see which op makes an operand, and not check which of the node's inputs that is.
    """

    def swapped(label: str, first: int, second: int, sketch: Sketch) -> Sketch:
        inputs = list(sketch.node(label).inputs)
        inputs[first], inputs[second] = inputs[second], inputs[first]
        return sketch.with_node(label, inputs=tuple(inputs))

    for node in (node for node in sketch.own_nodes if node.op not in QUANTIZERS):
        free = [
            position
            for position, name in enumerate(node.inputs[:3])
            if name and not (name in sketch.leaves and sketch.leaves[name].is_structure)
        ]
        for first, second in reversed(list(combinations(free, 2))):
            if node.inputs[first] != node.inputs[second]:
                how = f"{first} and {second}" if len(node.inputs) > 2 else ""
                yield Change(node.label, how, partial(swapped, node.label, first, second))


def _into_another_input(label: str, position: int, other: int, sketch: Sketch) -> Sketch:
    """The nodes that led to one input now lead to the other, and a graph input takes their place."""
    node, makers = sketch.node(label), {name: one for one in sketch.nodes for name in one.outputs}
    made = root = node.inputs[position]
    while root in makers:
        root = makers[root].inputs[0]
    start, displaced, known = sketch.leaves[root], sketch.leaves[node.inputs[other]], sketch.tensors[made]
    if not (start.value.size and known.dtype == displaced.value.dtype):
        raise Invalid("the two inputs take other types")
    leaves = {
        root: replace(start, value=np.resize(start.value, displaced.value.shape)),
        f"{made}_fed": Leaf(
            np.resize(start.value if is_float(start.value.dtype) else _SOME_VALUES, known.shape), "fed"
        ),
    }
    rewired = sketch.with_input(label, other, made).with_input(label, position, f"{made}_fed")
    return retyped({f"{made}_fed": known.dtype}, replace(rewired, leaves={**sketch.leaves, **leaves}))


@mutation("other input", 1.5)
def _other_inputs(sketch: Sketch) -> Changes:
    """Lets a node's result go to another input of its reader, such as the weights in place of the data.

    A fusion may see that one node feeds another, and not check where.
    """
    positive = [node.outputs[0] for node in sketch.nodes if node.op == "Sigmoid"]
    for node in sketch.own_nodes:
        made = [position for position, name in enumerate(node.inputs) if name and name not in sketch.leaves]
        for other, name in enumerate(node.inputs) if made else ():
            is_free = name in sketch.leaves and not sketch.leaves[name].is_structure
            could_be_no_scale = is_scale(node, other) and node.inputs[made[0]] not in positive
            is_only_a_swap = len(node.inputs) == 2 and node.op != "Conv"
            if is_free and not could_be_no_scale and not is_only_a_swap:
                yield Change(f"{node.label}.{other}", "", partial(_into_another_input, node.label, made[0], other))


@mutation("optional", 1.5)
def _optionals(sketch: Sketch) -> Changes:
    """Leaves out an optional input or uses an optional output, or gives either an empty name."""

    def used(label: str, position: int, sketch: Sketch) -> Sketch:
        outputs = sketch.node(label).outputs
        name = f"{outputs[0]}_out{position}"
        wider = sketch.with_node(label, outputs=(outputs[0], *[""] * (position - 1), name))
        return replace(wider, outputs=(*sketch.outputs, name))

    def emptied(label: str, position: int, sketch: Sketch) -> Sketch:
        return sketch.with_node(label, inputs=(*sketch.node(label).inputs[:position], ""))

    def changes() -> Changes:
        for node in sketch.own_nodes:
            schema = schema_at(node.op, sketch.opset)
            assert schema
            for position, slot in enumerate(schema.inputs[: len(node.inputs) + 1]):
                if slot.option != schema.FormalParameterOption.Optional or slot.name in node.attributes:
                    continue
                where = f"{node.label}.{position}"
                if any(node.inputs[position : position + 1]):
                    yield Change(
                        where, "left out", partial(Sketch.with_input, label=node.label, position=position, name="")
                    )
                if position >= len(node.inputs) - 1:
                    yield Change(where, "an empty name", partial(emptied, node.label, position))

    yield from with_together(changes(), sketch)
    for node in (node for node in sketch.own_nodes if node.op != "BatchNormalization"):
        schema = schema_at(node.op, sketch.opset)
        assert schema
        for position in range(len(node.outputs), len(schema.outputs)):
            where, unnamed = f"{node.label} output {position}", (*node.outputs, *[""] * position)[: position + 1]
            yield Change(where, "used", partial(used, node.label, position))
            yield Change(where, "an empty name", partial(Sketch.with_node, label=node.label, outputs=unnamed))


def _computed(name: str, how: str, sketch: Sketch) -> Sketch:
    leaf, made = sketch.leaves[name], f"{name}_made"
    if how == "a node":
        return computed_from_an_input(name, sketch)[0]
    if any(made in node.outputs for node in sketch.nodes):
        raise Invalid("an earlier mutation has put a node here")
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
