"""Mutations that put nodes next to a pattern, so that another pass works on it before or after its own."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from generators.errors import Invalid
from generators.graphs.mutations import mutation
from generators.graphs.mutations.changes import Change, Changes, own_leaves
from generators.graphs.sketch import IN_A_BRANCH, Leaf, Node, Sketch


def _followed(name: str, op: str, *constants: Any, sketch: Sketch, **attributes: Any) -> tuple[Sketch, str]:
    """With the name of the new node's result, which the readers of the value now take."""
    result = f"{name}_{op.lower()}"
    leaves = {f"{result}_c{n}": Leaf(np.asarray(value)) for n, value in enumerate(constants, 1)}
    node = Node(f"added {op} of {name}", op, (name, *leaves), (result,), attributes)
    return sketch.with_nodes_after(name, [node], leaves), result


def _quantized(name: str, scale: float, zero: Any, sketch: Sketch) -> tuple[Sketch, str]:
    sketch, codes = _followed(name, "QuantizeLinear", np.float32(scale), zero, sketch=sketch)
    return _followed(codes, "DequantizeLinear", np.float32(scale), zero, sketch=sketch)


def _requantized(label: str, sketch: Sketch) -> Sketch:
    """A DequantizeLinear ends up as the last of two pairs in a row, which an optimiser merges."""
    node = sketch.node(label)
    (codes, scale, *_), (name,) = node.inputs, node.outputs
    step, zero = sketch.leaves[scale].value, np.int8(0) if sketch.tensors[codes].dtype == np.int8 else np.uint8(128)
    if step.size != 1:
        raise Invalid("it has several scales")
    for factor in (1.3, 0.9) if codes in sketch.leaves else (0.9,):
        sketch, name = _quantized(name, factor * step.item(), zero, sketch)
    return sketch


def _with_axes_moved(name: str, sketch: Sketch) -> Sketch:
    """An input arrives with its channels last, and the result is put that way again."""
    leaf, rank = sketch.leaves[name], len(sketch.tensors[sketch.result].shape)
    if min(leaf.value.ndim, rank) < 2:
        raise Invalid("there are no axes to move")

    def channels_last(rank: int) -> list[int]:
        return [0, *range(2, rank), 1] if rank > 2 else [1, 0]

    order = channels_last(leaf.value.ndim)
    sketch, _ = _followed(sketch.result, "Transpose", sketch=sketch, perm=channels_last(rank))
    sketch, _ = _followed(name, "Transpose", sketch=sketch, perm=np.argsort(order).tolist())
    return replace(sketch, leaves={**sketch.leaves, name: replace(leaf, value=leaf.value.transpose(order).copy())})


@mutation("neighbour", 0.6)
def _neighbours(sketch: Sketch) -> Changes:
    """Puts Transposes, a quantization or another node next to the pattern."""

    def after(op: str, constants: list[Any], sketch: Sketch) -> Sketch:
        return _followed(sketch.result, op, *constants, sketch=sketch)[0]

    def quantized(name: str, sketch: Sketch) -> Sketch:
        return _quantized(name, 0.05, np.uint8(120), sketch)[0]

    def in_a_branch(sketch: Sketch) -> Sketch:
        """The result's only reader has it as no input of its own."""
        nodes = [
            Node("added Not", "Not", ("is_skipped",), ("is_taken",), {}),
            Node("added If after it", IN_A_BRANCH, ("is_taken", sketch.result), ("passed_on",), {}),
        ]
        return sketch.with_nodes_after(sketch.result, nodes, {"is_skipped": Leaf(np.array(False), "fed")})

    result = sketch.tensors[sketch.result]
    yield Change("its reader", "a subgraph", in_a_branch)
    fed = {name: leaf.value for name, leaf in sketch.leaves.items() if leaf.source == "fed" and not leaf.is_structure}
    for name in [name for name, value in fed.items() if value.ndim > 1][:1]:
        yield Change("around it", "Transposes", partial(_with_axes_moved, name))
    if result.dtype == np.float32:
        bias = np.arange(1, 1 + (result.shape or (1,))[-1], dtype=np.float32) / 4
        yield Change("after it", "a quantization", partial(quantized, sketch.result))
        yield Change("after it", "a bias", partial(after, "Add", [bias]))
        yield Change("after it", "a scale", partial(after, "Mul", [np.float32(-1.5)]))
        yield Change("after it", "a Relu", partial(after, "Relu", []))
    for name in [name for name, value in fed.items() if value.dtype == np.float32 and name in own_leaves(sketch)][:1]:
        yield Change("before it", "a quantization", partial(quantized, name))
    for node in [node for node in sketch.own_nodes if node.op == "DequantizeLinear"][:1]:
        yield Change("within it", "two quantizations", partial(_requantized, node.label))
