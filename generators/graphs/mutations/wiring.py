"""Mutations of a node's operands: their order, their places, and which of them it has."""

from dataclasses import replace
from functools import partial
from itertools import combinations

import numpy as np

from generators.dtypes import is_float
from generators.errors import Invalid
from generators.graphs.inference import schema_at
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    QUANTIZERS,
    Change,
    Changes,
    is_scale,
    retyped,
    with_together,
)
from generators.graphs.sketch import Leaf, Sketch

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
    values = start.value if is_float(start.value.dtype) else _SOME_VALUES
    leaves = {
        root: replace(start, value=np.resize(start.value, displaced.value.shape)),
        f"{made}_fed": Leaf(np.resize(values, known.shape), "fed"),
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
            could_scale_by_0 = is_scale(node, other) and node.inputs[made[0]] not in positive
            is_only_a_swap = len(node.inputs) == 2 and node.op != "Conv"
            if is_free and not could_scale_by_0 and not is_only_a_swap:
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
