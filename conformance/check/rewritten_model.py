"""Evaluates the model that an offline optimiser wrote with the oracle, or finds the rule that it breaks."""

from dataclasses import replace
from graphlib import CycleError, TopologicalSorter

import onnx
import onnx.inliner
from google.protobuf.message import DecodeError

from backends.adapters._interface import Interface
from backends.oracle.driver.evaluation import Evaluation, evaluate
from backends.oracle.driver.validation import validate
from conformance.model_file import nodes_within, subgraphs
from generators.case import Case
from generators.errors import InputError, Invalid
from generators.graphs.case import GraphCase
from generators.graphs.validity import Known, check_rules
from generators.model import STANDARD_DOMAINS, graph_case


def _reads(node: onnx.NodeProto) -> list[str]:
    inner = (one for graph in subgraphs(node) for one in nodes_within(graph))
    return [name for one in (node, *inner) for name in one.input if name]


def _for_the_oracle(rewritten: bytes, interface: Interface) -> onnx.ModelProto:
    """The rewritten model with its functions inlined, its nodes sorted, and just the original's outputs.

    ONNX Runtime inlines functions and sorts nodes too, so a tool may rely on that.
    """
    try:
        model = onnx.load_model_from_string(rewritten)
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        nodes = list(model.graph.node)
        producers = {name: number for number, node in enumerate(nodes) for name in node.output}
        needs = {n: [producers[name] for name in _reads(node) if name in producers] for n, node in enumerate(nodes)}
        order = list(TopologicalSorter(needs).static_order())
    except CycleError:
        raise Invalid("its nodes form a cycle") from None
    except (DecodeError, RuntimeError, onnx.checker.ValidationError) as error:
        raise Invalid(str(error)) from None
    outputs = interface.outputs(list(model.graph.output))
    del model.graph.node[:], model.graph.output[:]
    model.graph.node.extend(nodes[number] for number in order)
    model.graph.output.extend(outputs)
    return model


def rewritten_case(rewritten: bytes, interface: Interface, original: Case) -> GraphCase:
    """The rewritten model on the inputs of the original's case."""
    model, feeds = _for_the_oracle(rewritten, interface), interface.feeds(original.feeds())
    try:
        return graph_case(model, feeds, original.op)
    except InputError as error:  # the rewritten model declares shapes that the original's inputs do not fit
        raise Invalid(str(error)) from None


def _check_standard_nodes(case: GraphCase) -> None:
    """Checks each standard node against ONNX's rules.

    ONNX's own shape inference stops at the first contrib node, so the shapes come from an evaluation.
    """
    nodes = case.proto.graph.node
    names = tuple(name for node in nodes for name in node.output if name)
    exposed = onnx.load_model_from_string(case.model or b"")
    exposed.graph.ClearField("output")
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    values = evaluate(replace(case, outputs=names, model=exposed.SerializeToString()), values_only=True).outputs
    known = {given.name: Known(given.value.dtype, given.value.shape, given.value) for given in case.inputs if given}
    known |= {name: Known(one.dtype, one.value.shape) for name, one in zip(names, values)}
    opset = next((one.version for one in case.proto.opset_import if one.domain in STANDARD_DOMAINS), 1)
    for node in nodes:
        if node.domain in STANDARD_DOMAINS and node.output and node.output[0]:
            check_rules(node, [known.get(name) for name in node.input], known[node.output[0]], opset)


def checked_meaning(case: GraphCase, precision: str | None) -> Evaluation:
    """The oracle's evaluation of a rewritten model, with each node checked against its op's rules.

    Raises Invalid if the model breaks a rule, and another InputError if the oracle cannot evaluate it. The check is
    needed because a formula assumes a valid node, and might compute the right values from a node that no kernel has to
    accept.
    """
    try:
        meaning = evaluate(case, precision=precision, check_node=validate)
        _check_standard_nodes(case)
    except InputError as error:
        if isinstance(error.__cause__, (ValueError, IndexError)):  # a standard node's shapes or axes do not fit
            raise Invalid(str(error)) from error
        raise
    except (ArithmeticError, AttributeError, LookupError, MemoryError, TypeError, ValueError) as error:
        raise InputError(f"{type(error).__name__}: {error}") from error
    return meaning
