"""What the model that an offline optimiser wrote means by the oracle, or which rule it breaks."""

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
    """With the original's outputs. ONNX Runtime inlines functions and sorts nodes, so a tool may rely on that."""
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
    except InputError as error:  # it declares other shapes than the original, which the inputs do not fit
        raise Invalid(str(error)) from None


def _check_standard_nodes(case: GraphCase) -> None:
    """ONNX's own inference stops at the first contrib node, so the shapes come from an evaluation."""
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
    """Raises Invalid if the model breaks a rule, and another InputError if the oracle cannot evaluate it.

    A formula takes its node for valid, and might compute the right values from one that no kernel has to accept.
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
