"""Mutations of what else reads a value: another node, a subgraph, or a second copy of the pattern."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import TensorProto

from generators.dtypes import is_float, is_sub_byte
from generators.errors import Invalid
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import (
    Change,
    Changes,
    computed_from_an_input,
    inner_values,
    is_scale,
    own_leaves,
)
from generators.graphs.sketch import IN_A_BRANCH, Leaf, Node, Sketch, renamed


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
        replace(one, label=f"{one.label} again", inputs=renamed(one.inputs, new), outputs=renamed(one.outputs, new))
        for one in copied
    )
    outputs = tuple(dict.fromkeys((*sketch.outputs, *renamed(sketch.outputs, new))))
    return replace(sketch, nodes=(*sketch.nodes, *nodes), leaves={**sketch.leaves, **leaves}, outputs=outputs)


def _twice(sketch: Sketch) -> Sketch:
    """The whole graph again on other inputs, with the same constants."""
    fed = {name for name, leaf in sketch.leaves.items() if leaf.source == "fed"}
    return _again(fed, sketch.leaves.keys() - fed, sketch)


def _computed_values(sketch: Sketch) -> Iterator[tuple[str, str]]:
    """Each with its place: the pattern's inner values, and those that it takes from its surroundings."""
    taken = {name for node in sketch.own_nodes for name in node.inputs}
    entering = ((node, name) for node in sketch.nodes if node.is_surrounding for name in node.outputs if name in taken)
    for node, name in (*inner_values(sketch), *entering):
        yield name, node.label if name == node.outputs[0] else f"{node.label} output {node.outputs.index(name)}"


@mutation("second use", 2.2)
def _second_uses(sketch: Sketch) -> Changes:
    """Makes an inner value an output, or lets another node, a subgraph or a copy of the pattern read it."""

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

    def passed_on(name: str, sketch: Sketch) -> Sketch:
        """Dropping the Identity renames the value, which a new node misses if its edges were not set."""
        if name in sketch.leaves:
            sketch, name = computed_from_an_input(name, sketch)
        node = Node(f"added Identity of {name}", "Identity", (name,), (f"{name}_passed",), {})
        at = 1 + {made: number for number, one in enumerate(sketch.nodes) for made in one.outputs}[name]
        nodes = *sketch.nodes[:at], node, *sketch.nodes[at:]
        return replace(sketch, nodes=nodes, outputs=(*sketch.outputs, *node.outputs))

    def with_its_constants(sketch: Sketch) -> Sketch:
        names = (name for name, leaf in own_leaves(sketch).items() if not leaf.is_fed)
        return replace(
            sketch, outputs=(*sketch.outputs, *(n for n in names if not is_sub_byte(sketch.tensors[n].dtype)))
        )

    def twice(name: str, sketch: Sketch) -> Sketch:
        return _again({name}, set(), sketch)

    for name, where in _computed_values(sketch):
        ways = {"an output": returned, "a subgraph": in_a_branch, "a consumer": consumed, "the rest twice": twice}
        if not any(name in node.outputs for node in sketch.own_nodes):  # for an inner value, it is just an output
            ways["an Identity"] = passed_on
        yield from (Change(where, how, partial(way, name)) for how, way in ways.items())
    for name, leaf in own_leaves(sketch).items():
        if leaf.source == "fed":
            yield Change(name, "an Identity", partial(passed_on, name))
        if leaf.value.size > 1 and leaf.source != "fed" and not leaf.is_structure:
            yield Change(name, "a consumer", partial(consumed, name))
    if any(not leaf.is_fed for leaf in own_leaves(sketch).values()):
        yield Change("all constants", "an output", with_its_constants)


@mutation("sharing", 0.5)
def _sharing(sketch: Sketch) -> Changes:
    """Lets nodes share an operand."""
    yield Change("all constants", "the graph twice", _twice)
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


@mutation("chain", 2)
def _chains(sketch: Sketch) -> Changes:
    """Feeds the pattern's result into a copy of itself.

    The pattern's result stands for a value in a second copy, so that two matches touch or overlap.
    """

    def chained(name: str, sketch: Sketch) -> Sketch:
        both, instead = _twice(sketch), {f"{name}_twin": sketch.result}
        if not any(f"{name}_twin" in node.inputs for node in both.nodes):
            raise Invalid("the copies share this value")
        nodes = tuple(replace(node, inputs=renamed(node.inputs, instead)) for node in both.nodes)
        return replace(both, nodes=nodes, outputs=both.outputs[len(sketch.outputs) :]).pruned()

    fed = [(name, name) for name, leaf in own_leaves(sketch).items() if leaf.source == "fed"]
    for name, where in (*fed, *reversed([*_computed_values(sketch)])):
        if name != sketch.result and sketch.tensors[name].dtype == sketch.tensors[sketch.result].dtype:
            yield Change("its result", f"as {where}", partial(chained, name))


@mutation("overlap", 1)
def _overlaps(sketch: Sketch) -> Changes:
    """Lets a copy of the pattern take an inner value in place of an input or a weight.

    Whichever match is fused first may then remove a value that the other one needs.
    """

    def overlapping(inner: str, leaf: str, sketch: Sketch) -> Sketch:
        both, instead = _twice(sketch), {leaf: inner, f"{leaf}_twin": inner}
        nodes = (
            replace(node, inputs=renamed(node.inputs, instead)) if node.label.endswith(" again") else node
            for node in both.nodes
        )
        return replace(both, nodes=tuple(nodes))

    leaves = {name: leaf for name, leaf in own_leaves(sketch).items() if leaf.value.size > 1 and not leaf.is_structure}
    fed, weights = ([name for name, leaf in leaves.items() if leaf.is_fed == is_fed] for is_fed in (True, False))
    for node, inner in inner_values(sketch):
        for leaf in (*fed[:1], *weights[:1]) if inner != sketch.result else ():
            if sketch.tensors[inner].dtype == sketch.tensors[leaf].dtype and inner == node.outputs[0]:
                yield Change(node.label, f"as {leaf}", partial(overlapping, inner, leaf))
