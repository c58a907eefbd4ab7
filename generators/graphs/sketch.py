"""A graph as patterns write it and mutations change it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Literal, TypeAlias

import numpy as np

from generators.dtypes import Array, is_float, is_sub_byte
from generators.errors import Invalid
from generators.graphs.inference import outputs_of, schema_at
from generators.graphs.open_cases import rules_for_one_answer
from generators.graphs.validity import Known

Source: TypeAlias = Literal["fed", "initializer", "Constant node", "initializer that is overridden"]
Symbols: TypeAlias = Literal["by size", "by axis", "none"]  # how symbolic axes are named
Encoding: TypeAlias = Literal[
    "", "all shapes stated", "nodes without names", "tensors in typed fields", "quantizers of com.microsoft"
]

NEWEST_OPSET = 25
IN_A_BRANCH = "If"  # the op of a node that passes its second input on, from within a subgraph
_MOST_ELEMENTS = 50_000
# The inputs after the first that older opsets have as attributes.
_ONCE_ATTRIBUTES = {
    "Clip": ("min", "max"),
    "Dropout": ("ratio",),
    "Pad": ("pads", "value"),
    "Slice": ("starts", "ends", "axes"),
    "Split": ("split",),
}


@dataclass(frozen=True)
class Leaf:
    value: Array
    source: Source = "initializer"
    is_structure: bool = False  # a shape or an index, which has no other value that would do
    has_free_length: bool = False  # of a shape that is fed, so that no rank can be inferred from it
    default: Array | None = None  # what the model holds for an initializer that is overridden

    @property
    def is_fed(self) -> bool:
        return self.source in ("fed", "initializer that is overridden")

    @cached_property
    def known(self) -> Known:
        can_shape_a_result = self.is_structure or self.value.dtype in (np.int64, np.int32, np.bool_)
        return Known(self.value.dtype, self.value.shape, self.value if can_shape_a_result else None)


@dataclass(frozen=True)
class Node:
    label: str  # such as Mul#2
    op: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any]
    is_surrounding: bool = False  # the pattern is fused only next to it, but mutations leave it alone
    signature: "Signature | None" = None  # of a contrib node, whose shapes ONNX cannot infer


@dataclass(frozen=True)
class Signature:
    """The operands with which a contrib node was written, and its result. With any others it counts as invalid."""

    inputs: tuple[Known | None, ...]
    result: Known

    def outputs(self, inputs: Sequence[Known | None]) -> list[Known | None]:
        if [one and one[:2] for one in inputs] != [one and one[:2] for one in self.inputs]:
            raise Invalid("a contrib node has got an operand of another type or shape")
        return [self.result]


def renamed(names: Sequence[str], new: Mapping[str, str]) -> tuple[str, ...]:
    return tuple(new.get(name, name) for name in names)


@cache
def _attribute_names(op: str, opset: int) -> frozenset[str] | None:
    """`axes` is written as an attribute, also where the opset makes it an input."""
    schema = schema_at(op, opset)
    return frozenset({*schema.attributes, "axes"}) if schema else None


@dataclass(frozen=True)
class Sketch:
    nodes: tuple[Node, ...]
    leaves: Mapping[str, Leaf]
    outputs: tuple[str, ...]
    opset: int
    symbolic_axes: int = 0  # the first of each fed input
    symbols: Symbols = "by size"
    subgraph: Literal["", "with its constants", "without its constants"] = ""
    # Of the Ifs around that subgraph, the innermost first.
    conditions: tuple[Literal["fed", "constant"], ...] = ("fed",)
    encoding: Encoding = ""
    labels: Mapping[str, str] = field(default_factory=dict)

    @property
    def own_nodes(self) -> list[Node]:
        return [node for node in self.nodes if not node.is_surrounding]

    @property
    def result(self) -> str:
        """The value with which the pattern itself ends."""
        return [node for node in self.own_nodes if not node.label.startswith("added ")][-1].outputs[0]

    def node(self, label: str) -> Node:
        return {node.label: node for node in self.nodes}[label]

    def with_node(self, label: str, **changes: Any) -> "Sketch":
        return replace(self, nodes=tuple(replace(one, **changes) if one.label == label else one for one in self.nodes))

    def with_input(self, label: str, position: int, name: str) -> "Sketch":
        inputs = [*self.node(label).inputs]
        inputs[position : position + 1] = [name]
        while not inputs[-1]:
            inputs.pop()
        return self.with_node(label, inputs=tuple(inputs))

    def with_leaf(self, label: str, position: int, leaf: Leaf) -> "Sketch":
        """For this one use of it."""
        name = self.node(label).inputs[position]
        if sum(node.inputs.count(name) for node in self.nodes) > 1:
            name = f"{name}_{len(self.leaves)}"
        return replace(self.with_input(label, position, name), leaves={**self.leaves, name: leaf})

    def with_nodes_after(self, name: str, added: Sequence[Node], leaves: Mapping[str, Leaf]) -> "Sketch":
        """Whatever took this value takes the last output of these nodes instead."""
        instead = {name: added[-1].outputs[-1]}
        at = next((number + 1 for number, node in enumerate(self.nodes) if name in node.outputs), 0)
        later = (replace(node, inputs=renamed(node.inputs, instead)) for node in self.nodes[at:])
        nodes, outputs = (*self.nodes[:at], *added, *later), renamed(self.outputs, instead)
        return replace(self, nodes=nodes, leaves={**self.leaves, **leaves}, outputs=outputs)

    def pruned(self) -> "Sketch":
        """Without the nodes on which no output depends."""
        needed, kept = set(self.outputs), list[Node]()
        for node in reversed(self.nodes):
            if needed & {*node.outputs} - {""}:
                needed.update(node.inputs)
                kept.insert(0, node)
        return replace(self, nodes=tuple(kept))

    def _in_its_opset(self, node: Node, leaves: dict[str, Leaf]) -> Node:
        if node.signature:
            return node
        if not (schema := schema_at(node.op, self.opset)):
            raise Invalid(f"opset {self.opset} has no {node.op}")
        if "axes" in node.attributes and "axes" not in schema.attributes and schema.max_input > 1:
            stated, name = dict(node.attributes), f"{node.outputs[0]}_axes"
            leaves[name] = Leaf(np.array(stated.pop("axes"), np.int64), is_structure=True)
            return replace(node, inputs=(*node.inputs, name), attributes=stated)
        if node.op in _ONCE_ATTRIBUTES and schema.max_input == 1:
            given = {key: leaves.get(name) for key, name in zip(_ONCE_ATTRIBUTES[node.op], node.inputs[1:]) if name}
            stated = {key: leaf.value.tolist() for key, leaf in given.items() if leaf and leaf.source == "initializer"}
            if len(stated) < sum(map(bool, node.inputs[1:])) or any(np.ndim(one) > 1 for one in stated.values()):
                raise Invalid(f"in opset {self.opset}, {node.op} takes these as attributes")
            return replace(node, inputs=node.inputs[:1], attributes={**node.attributes, **stated})
        return node

    @cached_property
    def lowered(self) -> tuple[list[Node], dict[str, Leaf]]:
        """The nodes as this opset writes them, and the leaves that they use."""
        leaves = dict(self.leaves)
        nodes = [self._in_its_opset(node, leaves) for node in self.nodes]
        used = dict.fromkeys((*(name for node in nodes for name in node.inputs), *self.outputs))
        return nodes, {name: leaves[name] for name in used if name in leaves}

    def _check_values(self, node: Node, inputs: Sequence[Known | None]) -> None:
        """Those that no shape shows to be valid."""
        for holds, words in rules_for_one_answer(node.op, self.opset, node.attributes, inputs):
            if not holds:
                raise Invalid(words)
        zero_point = self.leaves.get(node.inputs[2]) if node.op.endswith("Linear") and node.inputs[2:] else None
        if zero_point and is_float(zero_point.value.dtype) and zero_point.value.any():
            raise Invalid("the spec adds a zero point in float8, and its reference implementation does not")
        if node.op == "Dropout":
            ratio, is_training = (self.leaves[name].value if name else 0 for name in (*node.inputs, "", "")[1:3])
            if np.any(is_training) or np.ndim(ratio) or not 0 <= ratio < 1:
                raise Invalid("Dropout must not be random, and its ratio must be a scalar from 0 to below 1")

    def _check_contrib_nodes(self, known: Mapping[str, Known]) -> None:
        """A contrib node's formula takes only certain integers, and those that another one has rounded may be ties."""
        rounded = set[str]()
        for node in self.nodes:
            takes_rounded = not rounded.isdisjoint(node.inputs)
            if node.signature and takes_rounded:
                raise Invalid("a contrib node takes the integers of another")
            if node.signature or takes_rounded:
                rounded.update(name for name in node.outputs if name and not is_float(known[name].dtype))

    @cached_property
    def tensors(self) -> dict[str, Known]:
        """Raises Invalid."""
        nodes, leaves = self.lowered
        for names in [node.label for node in nodes], [name for node in nodes for name in node.outputs if name]:
            if len(set(names)) < len(names):
                raise Invalid("two mutations have added a node or a value of the same name")
        known = {name: leaf.known for name, leaf in (*self.leaves.items(), *leaves.items())}
        least = 0 if any(not leaf.value.size for leaf in leaves.values()) else 1  # so none is empty by accident
        for node in nodes:
            inputs = [known[name] if name else None for name in node.inputs]
            if node.op == IN_A_BRANCH:
                results = inputs[1:]
            elif node.signature:
                results = node.signature.outputs(inputs)
            else:
                results = outputs_of(node.op, self.opset, node.attributes, inputs, node.outputs)
            for name, result in zip(node.outputs, results):
                if result and (min(result.shape, default=1) < least or math.prod(result.shape) > _MOST_ELEMENTS):
                    raise Invalid(f"`{name}` is empty or too large")
                known |= {name: result} if result else {}
            self._check_values(node, inputs)
        self._check_contrib_nodes(known)
        fed = [name for name, leaf in leaves.items() if leaf.is_fed]
        if not fed or any(is_sub_byte(known[name].dtype) for name in (*fed, *self.outputs)):
            raise Invalid("something must be fed, and an adapter takes no 4-bit tensor")
        return known

    def settled(self) -> "Sketch":
        """In the first opset from its own on that has its ops and attributes, or else in one that has more types."""

        def has_all(opset: int) -> bool:
            standard = (node for node in self.nodes if not node.signature)
            names = ((_attribute_names(node.op, opset), node.attributes.keys()) for node in standard)
            return all(offered is not None and wanted <= offered for offered, wanted in names)

        is_pinned = "opset" in self.labels
        first = next(filter(has_all, range(self.opset, (self.opset if is_pinned else NEWEST_OPSET) + 1)), None)
        if first is None:
            raise Invalid("no opset has these attributes")
        sketch = self if first == self.opset else replace(self, opset=first)
        try:
            sketch.tensors  # noqa: B018 (raises)
        except Invalid:
            if is_pinned or first >= 21:
                raise
            return replace(self, opset=21).settled()
        return sketch
