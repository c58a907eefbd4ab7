"""Mutations of the edges: where an operand comes from, and what else reads a value."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np
from onnx import TensorProto

from generators.dtypes import is_float
from generators.errors import Invalid
from generators.graphs.inference import schema_at
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    QUANTIZERS,
    Change,
    Changes,
    inner_values,
    is_scale,
    leaf_change,
    leaf_uses,
    own_leaves,
    with_together,
)
from generators.graphs.sketch import IN_A_BRANCH, Leaf, Node, Sketch


@mutation("operand order", 1.2)
def _orders(sketch: Sketch) -> Changes:
    """A fusion may see which op makes an operand, and not check which of the node's inputs that is."""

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


@mutation("optional", 1.5)
def _optionals(sketch: Sketch) -> Changes:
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
            yield Change(f"{node.label} output {position}", "used", partial(used, node.label, position))


def _computed(name: str, how: str, sketch: Sketch) -> Sketch:
    """A leaf comes from a node that reads a graph input, as values do within a model."""
    leaf, made = sketch.leaves[name], f"{name}_made"
    if how == "a node":
        leaves = {name: replace(leaf, value=np.asarray(np.negative(leaf.value)), source="fed")}
        node = Node("added Neg", "Neg", (name,), (made,), {})
    elif how == "a second output":
        sizes = Leaf(np.array(leaf.value.shape[-1:] * 2, np.int64), is_structure=True)
        leaves = {name: replace(leaf, value=np.concatenate([np.flip(leaf.value), leaf.value], -1)), "halves": sizes}
        node = Node("added Split", "Split", (name, "halves"), (f"{name}_rest", made), {"axis": leaf.value.ndim - 1})
    else:
        leaves = {"any_shape": Leaf(np.array(leaf.value.shape, np.int64), "fed", True, has_free_length=True)}
        node = Node("added Reshape", "Reshape", (name, "any_shape"), (made,), {})
    nodes = (replace(one, inputs=_renamed(one.inputs, {name: made})) for one in sketch.nodes)
    return replace(sketch, nodes=(node, *nodes), leaves={**sketch.leaves, **leaves})


def _renamed(names: Sequence[str], new: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(new.get(name, name) for name in names)


@mutation("source", 1)
def _sources(sketch: Sketch) -> Changes:
    for node, position, leaf in leaf_uses(sketch):
        if leaf.source == "fed":
            others = ["initializer"]
        elif leaf.is_structure or leaf.value.dtype == np.bool_:
            others = ["fed"]
        else:
            others = ["initializer that is overridden", "fed"]
        first, *rest = (leaf_change(node, position, source, source=source) for source in others)
        yield first
        if leaf.source != "fed" and is_float(leaf.value.dtype) and not leaf.is_structure:
            yield Change(first.where, "a node", partial(_computed, node.inputs[position], "a node"))
        yield from rest
    for name, leaf in own_leaves(sketch).items():
        if leaf.source == "fed" and leaf.value.ndim and leaf.value.size:
            hows = ["a second output", "of unknown rank", *(["a node"] if is_float(leaf.value.dtype) else [])]
            yield from (Change(name, how, partial(_computed, name, how)) for how in hows)


@mutation("detour", 0.45)
def _detours(sketch: Sketch) -> Changes:
    """An operand comes through a node that another pass removes, so the fusion meets edges that were just rewired."""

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


def _again(starts: set[str], skipped: set[str], sketch: Sketch) -> Sketch:
    """A copy of all nodes that depend on these values, on other values of the leaves that are not `skipped`."""
    reached, copied = set(starts), []
    for node in sketch.nodes:
        if reached & set(node.inputs):
            reached |= set(node.outputs)
            copied.append(node)
    leaves = {
        f"{name}_twin": replace(leaf, value=np.array(np.flip(leaf.value)))
        for name, leaf in sketch.leaves.items()
        if name not in skipped and leaf.value.size > 1 and not leaf.is_structure
    }
    own = (*(name for node in copied for name in node.outputs if name), *(n.removesuffix("_twin") for n in leaves))
    new = {name: f"{name}_twin" for name in own}
    if not copied or any(node.label.endswith(" again") for node in sketch.nodes):
        raise Invalid("there is nothing to copy, or there is a copy already")
    nodes = (
        replace(one, label=f"{one.label} again", inputs=_renamed(one.inputs, new), outputs=_renamed(one.outputs, new))
        for one in copied
    )
    outputs = tuple(dict.fromkeys((*sketch.outputs, *_renamed(sketch.outputs, new))))
    return replace(sketch, nodes=(*sketch.nodes, *nodes), leaves={**sketch.leaves, **leaves}, outputs=outputs)


@mutation("second use", 1.3)
def _second_uses(sketch: Sketch) -> Changes:
    def read_by(node: Node, sketch: Sketch) -> Sketch:
        return replace(sketch, nodes=(*sketch.nodes, node), outputs=(*sketch.outputs, *node.outputs))

    def consumed(name: str, sketch: Sketch) -> Sketch:
        op, stated = ("Neg", {}) if is_float(sketch.tensors[name].dtype) else ("Cast", {"to": TensorProto.FLOAT})
        return read_by(Node(f"added {op} of {name}", op, (name,), (f"{name}_used",), stated), sketch)

    def in_a_branch(name: str, sketch: Sketch) -> Sketch:
        sketch = replace(sketch, leaves={**sketch.leaves, "is_read": Leaf(np.array(True), "fed")})
        return read_by(Node("added If", IN_A_BRANCH, ("is_read", name), (f"{name}_used",), {}), sketch)

    def returned(name: str, sketch: Sketch) -> Sketch:
        return replace(sketch, outputs=tuple(dict.fromkeys((*sketch.outputs, name))))

    def twice(name: str, sketch: Sketch) -> Sketch:
        return _again({name}, set(), sketch)

    for node, name in inner_values(sketch):
        where = node.label if name == node.outputs[0] else f"{node.label} output {node.outputs.index(name)}"
        ways = {"an output": returned, "a consumer": consumed, "the rest twice": twice, "a subgraph": in_a_branch}
        yield from (Change(where, how, partial(way, name)) for how, way in ways.items())
    for name, leaf in own_leaves(sketch).items():
        if leaf.value.size > 1 and leaf.source != "fed" and not leaf.is_structure:
            yield Change(name, "a consumer", partial(consumed, name))


@mutation("sharing", 0.5)
def _sharing(sketch: Sketch) -> Changes:
    def twice(sketch: Sketch) -> Sketch:
        """The whole graph again on other inputs, with the same constants."""
        fed = {name for name, leaf in sketch.leaves.items() if leaf.source == "fed"}
        return _again(fed, sketch.leaves.keys() - fed, sketch)

    yield Change("all constants", "the graph twice", twice)
    earlier = [name for name, leaf in sketch.leaves.items() if leaf.value.size > 1 and not leaf.is_structure]
    for node in sketch.nodes:
        for position, name in enumerate(node.inputs) if not node.is_surrounding else ():
            alike = [
                one for one in earlier if name and one != name and sketch.tensors[one][:2] == sketch.tensors[name][:2]
            ]
            # Its node's other operand, or else the first and the last that would fit.
            others = dict.fromkeys([*(one for one in alike if one in node.inputs), *alike[:1], *alike[-1:]])
            for other in [*others][:2] if not is_scale(node, position) else ():
                make = partial(Sketch.with_input, label=node.label, position=position, name=other)
                yield Change(f"{node.label}.{position}", f"takes {other}", make)
        earlier += node.outputs
