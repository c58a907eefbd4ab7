"""A model's graph as a list of nodes, and the subgraphs (stretches) into which some of its values divide it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property

import onnx
from onnx import helper

from conformance.model_file import is_contrib, nodes_within, subgraphs
from conformance.models.nodes import WRAPPERS
from conformance.models.walk import in_order, reads
from conformance.rules import rule_of
from generators.dtypes import Array
from generators.model import attributes_of

_RANDOM = ("Random", "Multinomial", "Bernoulli")
_PRODUCTS = ("MatMul", "Gemm", "Conv")  # as a part of an op's name
_BEFORE_A_PRODUCT = {"Transpose", "Reshape", "Flatten", "Cast", "Pad", "DequantizeLinear", "DynamicQuantizeLinear"}


def is_random(node: onnx.NodeProto) -> bool:
    within = [node, *(inner for graph in subgraphs(node) for inner in nodes_within(graph))]
    return any(rule_of(one.op_type).random if is_contrib(one) else one.op_type.startswith(_RANDOM) for one in within)


def is_product(node: onnx.NodeProto) -> bool:
    return any(word in node.op_type for word in _PRODUCTS)


def key_of(node: onnx.NodeProto) -> str:
    """A unique key for a node. Nodes need no name, but no two have the same outputs."""
    return ", ".join(node.output)


def taken_branches(graph: onnx.GraphProto, inputs: Mapping[str, Array]) -> dict[int, str]:
    """By the position of each If whose condition is an input of the model, the attribute that holds its branch."""
    on_inputs = ((n, node) for n, node in enumerate(graph.node) if node.op_type == "If" and node.input[0] in inputs)
    return {n: "then_branch" if inputs[node.input[0]].item() else "else_branch" for n, node in on_inputs}


def _flattened(graph: onnx.GraphProto, inputs: Mapping[str, Array]) -> onnx.GraphProto:
    """The graph with each If on a model input replaced by the branch that these inputs take.

    A merged decoder is one such If, and no value within a branch can be an output of the model.
    """
    if not (branches := taken_branches(graph, inputs)):
        return graph
    flat, inner_names = onnx.GraphProto(), set[str]()
    flat.CopyFrom(graph)
    flat.ClearField("node")
    for number, node in enumerate(graph.node):
        branch = attributes_of(node)[branches[number]] if number in branches else onnx.GraphProto()
        own = {name for one in branch.node for name in one.output} | {one.name for one in branch.initializer}
        if number not in branches or not inner_names.isdisjoint(own):  # two branches may use one name
            flat.node.append(node)
            continue
        inner_names |= own
        flat.MergeFrom(onnx.GraphProto(node=branch.node, initializer=branch.initializer, value_info=branch.value_info))
        renamed = ((info.name, name) for info, name in zip(branch.output, node.output) if info.name != name)
        flat.node.extend(helper.make_node("Identity", [inner], [outer]) for inner, outer in renamed)
    return flat


@dataclass(frozen=True, eq=False)
class Stretch:
    """A subgraph: nodes that compute the values `leaving` from the values `fed` and from `weights`."""

    layout: "Layout"
    numbers: tuple[int, ...]  # of its nodes in the layout
    fed: list[str]
    weights: list[str]
    leaving: list[str]

    @property
    def nodes(self) -> list[onnx.NodeProto]:
        return [self.layout.nodes[number] for number in self.numbers]

    @property
    def is_random(self) -> bool:
        return not self.layout.random.isdisjoint(self.numbers)

    @property
    def varying_nodes(self) -> list[onnx.NodeProto]:
        """The nodes that depend on the model's inputs, or all nodes if the stretch only computes constants."""
        return [node for node in self.nodes if self.layout.constants.isdisjoint(node.output)] or self.nodes

    @cached_property
    def graph(self) -> onnx.GraphProto:
        """The stretch as an ONNX graph, whose outputs have no types yet and whose inputs are not declared."""
        layout, nodes = self.layout, self.nodes
        inner = (name for node in nodes for name in node.output if name in layout.infos and name not in self.leaving)
        return onnx.GraphProto(
            name="piece",
            node=nodes,
            initializer=[layout.weights[name] for name in self.weights],
            output=[onnx.ValueInfoProto(name=name) for name in self.leaving],
            value_info=[layout.infos[name] for name in inner],
        )


class Layout:
    def __init__(self, graph: onnx.GraphProto, inputs: Mapping[str, Array], keeps_ifs: bool = False) -> None:
        self.graph = graph if keeps_ifs else _flattened(graph, inputs)
        self.outputs = [info.name for info in self.graph.output]
        self.weights = {tensor.name: tensor for tensor in self.graph.initializer if tensor.name not in inputs}
        self.infos = {info.name: info for info in self.graph.value_info}
        self.nodes = in_order(self.graph.node, self.outputs)  # only those that the outputs need, as late as possible
        self.reads = [reads(node) for node in self.nodes]
        self.makers = {name: number for number, node in enumerate(self.nodes) for name in node.output if name}
        self.random = {number for number, node in enumerate(self.nodes) if is_random(node)}
        self.readers: dict[str, set[int]] = defaultdict(set)
        self.constants = set(self.weights)  # the values that follow from the weights alone, and that a runtime folds
        for number, node in enumerate(self.nodes):
            for name in self.reads[number]:
                self.readers[name].add(number)
            is_folded = number not in self.random and not any(name in self.outputs for name in node.output)
            if is_folded and self.constants.issuperset(self.reads[number]):
                self.constants.update(filter(None, node.output))

    def stretch(self, numbers: Iterable[int], is_given: Callable[[str], bool], leaving: Iterable[str]) -> Stretch:
        """The nodes at `numbers`, extended backwards until each operand is given, an input or a weight."""
        taken, edges = set(numbers), dict[str, None]()
        waiting = sorted(taken, reverse=True)
        while waiting:
            for name in self.reads[waiting.pop()]:
                if (maker := self.makers.get(name)) in taken:
                    continue
                if maker is None or is_given(name):
                    edges[name] = None
                else:
                    taken.add(maker)
                    waiting.append(maker)
        fed = [name for name in edges if name not in self.weights and self.makers.get(name) not in taken]
        return Stretch(self, tuple(sorted(taken)), fed, [one for one in edges if one in self.weights], list(leaving))

    def whole(self) -> Stretch:
        leaving = [name for name in dict.fromkeys(self.outputs) if name in self.makers]
        return self.stretch(range(len(self.nodes)), lambda name: False, leaving)

    def stretch_of_constants(self, names: list[str]) -> Stretch:
        made = self.stretch((self.makers[name] for name in names if name in self.makers), lambda name: False, names)
        return replace(made, weights=list({*made.weights, *(name for name in names if name in self.weights)}))

    def stretches(self, cuts: Collection[str]) -> list[Stretch]:
        """One stretch for each node that makes a value among `cuts`, reaching back to the cuts before it."""
        ends = sorted({self.makers[name] for name in cuts if name in self.makers})
        return [self.stretch([n], cuts.__contains__, filter(cuts.__contains__, self.nodes[n].output)) for n in ends]

    def with_makers(self, stretch: Stretch, cuts: Collection[str]) -> Stretch:
        """The stretch, with the nodes that have computed its operands."""
        opened, waiting = set[str](), list(stretch.fed)
        while waiting:
            name = waiting.pop()
            if name in opened or (maker := self.makers.get(name)) is None or maker in self.random:
                continue
            opened.add(name)
            if self.nodes[maker].op_type in WRAPPERS - {"Shape"}:
                waiting += self.reads[maker][:1]
        return self.stretch(stretch.numbers, lambda name: name in cuts and name not in opened, stretch.leaving)

    def draws(self) -> list[str]:
        return [name for number in sorted(self.random) for name in self.nodes[number].output if name]

    def _start_of_product(self, node: onnx.NodeProto) -> str | None:
        """The activations that go into a product with weights, before the nodes that runtimes fuse into the product.

        The result is None if the node is no such product.
        """
        has_weights = not self.constants.isdisjoint(node.input[1:4])
        if not has_weights or not is_product(node):
            return None
        name = node.input[0]
        while name in self.makers and self.nodes[self.makers[name]].op_type in _BEFORE_A_PRODUCT:
            name = self.nodes[self.makers[name]].input[0]
        return str(name)

    def cuts_between_fusions(self, can_be_cut: Collection[str]) -> set[str]:
        """Values that runtimes keep anyway, so that asking for them seldom undoes a fusion.

        Those are the activations that go into a product with weights, and what several stretches share, such as a
        residual. Values that follow from the inputs without any product stay inside, since attention fusions need to
        see how their mask is made.
        """
        starts = {name for node in self.nodes if (name := self._start_of_product(node)) and name in can_be_cut}
        cuts = {*self.outputs, *starts, *(name for name in self.draws() if name in can_be_cut)}
        follows_a_cut = set(cuts)
        for number, node in enumerate(self.nodes):
            if not follows_a_cut.isdisjoint(self.reads[number]):
                follows_a_cut.update(node.output)
        ends: dict[int, set[int]] = {}  # by node, the last nodes of the stretches that hold it
        for number, node in reversed(list(enumerate(self.nodes))):
            read = [name for name in node.output if self.readers.get(name)]
            ends[number] = {end for name in read for reader in self.readers[name] for end in ends[reader]}
            is_shared = len(ends[number]) > 1 and not follows_a_cut.isdisjoint(read)
            if not cuts.isdisjoint(node.output) or (is_shared and all(name in can_be_cut for name in read)):
                cuts.update(name for name in read if name in can_be_cut)
                ends[number] = {number}
        return cuts
