"""Mutations of how the model as a whole is written."""

from dataclasses import replace
from functools import partial

from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import Change, Changes
from generators.graphs.sketch import Sketch
from generators.graphs.writing import has_a_contrib_twin


@mutation("opset", 0.7)
def _opsets(sketch: Sketch) -> Changes:
    """Changes the opset."""
    for opset in (10, 21, 13, 18, 23, 11, 20, 25, 7, 19, 14, 12, 22, 9, 24, 17):
        if opset != sketch.opset:
            yield Change(str(opset), "", partial(replace, opset=opset))


@mutation("subgraph", 1)
def _subgraphs(sketch: Sketch) -> Changes:
    """Puts the pattern within an If.

    An If with a constant condition is replaced by its branch, whose values then need new names.
    """
    ways = {"": ("fed",), "a constant condition": ("constant",), "within a constant condition": ("fed", "constant")}
    for how, conditions in ways.items():
        for where in ("without its constants", "with its constants"):
            yield Change(where, how, partial(replace, subgraph=where, conditions=conditions))


@mutation("encoding", 0.4)
def _encodings(sketch: Sketch) -> Changes:
    """Changes how the model is written: its stated shapes, its nodes' order and names, or its constants' storage."""

    def in_nodes(sketch: Sketch) -> Sketch:
        constants = {name: leaf for name, leaf in sketch.leaves.items() if leaf.source == "initializer"}
        changed = {name: replace(leaf, source="Constant node") for name, leaf in constants.items()}
        return replace(sketch, leaves={**sketch.leaves, **changed})

    def reordered(sketch: Sketch) -> Sketch:
        """Of the nodes whose operands are ready, the last comes first. Passes visit nodes in about the file's order."""
        ready, waiting, nodes = {"", *sketch.leaves}, list(sketch.nodes), []
        while waiting:
            nodes.append(node := next(one for one in reversed(waiting) if ready.issuperset(one.inputs)))
            waiting.remove(node)
            ready.update(node.outputs)
        return replace(sketch, nodes=tuple(nodes))

    if not sketch.symbolic_axes:
        yield Change("all shapes stated", "", partial(replace, encoding="all shapes stated"))
    if any(has_a_contrib_twin(sketch, node) for node in sketch.own_nodes):
        yield Change("quantizers of com.microsoft", "", partial(replace, encoding="quantizers of com.microsoft"))
    if reordered(sketch).nodes != sketch.nodes:
        yield Change("nodes in another order", "", reordered)
    yield Change("nodes without names", "", partial(replace, encoding="nodes without names"))
    if any(leaf.source == "initializer" for leaf in sketch.leaves.values()):
        yield Change("Constant nodes", "", in_nodes)
        yield Change("tensors in typed fields", "", partial(replace, encoding="tensors in typed fields"))
