"""Makes a case of a single node of a user's model, and names nodes in reports."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import onnx

from backends.oracle.core.expected import Expected
from backends.oracle.graphs.fused import MOVERS
from conformance.model_file import MOST_MODEL_BYTES
from conformance.models.segments import Shape
from conformance.models.walk import Unavailable, Value
from conformance.ops import status_of
from generators.case import Case, Input
from generators.dtypes import Array, is_float
from generators.errors import InputError
from generators.model import attributes_of, schema_of

# Ops that only move, convert or measure a value on its way from one computing node to the next.
WRAPPERS = MOVERS | {"QuantizeLinear", "DequantizeLinear", "Cast", "Shape"}


def main_node(nodes: Sequence[onnx.NodeProto]) -> onnx.NodeProto:
    """The node after which a fault is named, where the fault needs all of `nodes`."""
    computing = [node for node in nodes if node.op_type not in WRAPPERS]
    converting = [node for node in nodes if node.op_type not in MOVERS | {"Shape"}]  # the first loses the precision
    return computing[-1] if computing else next(iter(converting), nodes[-1])


def name_of_node(node: onnx.NodeProto) -> str:
    return str(node.name or next(iter(node.output), ""))


def node_case(
    node: onnx.NodeProto,
    values: Mapping[str, Value],
    symbolic: Callable[[str, Shape], tuple[int, ...]] = lambda name, shape: (),
) -> Case:
    """The node as a case on these input values. Raises InputError, with the reason, if it cannot be judged.

    The tensors get the schema's names, since the model's own can be anything.
    """
    schema = schema_of(node)
    standing = status_of(node.op_type)
    if standing.status in ("exempt", "missing"):
        raise InputError(f"the op is {standing.status}: {standing.reason}")
    for name, value in values.items():
        if isinstance(value.content, Unavailable):
            raise InputError(f"its inputs are unknown, since {value.content.reason}")
        if not isinstance(value.content, np.ndarray):
            raise InputError(f"its input {name!r} is not a tensor")
    if sum(value.content.nbytes for value in values.values()) > MOST_MODEL_BYTES:
        raise InputError("its inputs are over 2 GB, which one ONNX model cannot hold")
    inputs = [
        Input(
            schema.input_name(n),
            values[name].content,
            values[name].constant,
            symbolic(name, values[name].content.shape),
        )
        if name
        else None
        for n, name in enumerate(node.input)
    ]
    if inputs[0] and all(given is None or given.constant for given in inputs):  # a runtime would fold it away
        inputs[0] = replace(inputs[0], constant=False)
    outputs = tuple(f"{slot.name}_out" if name else "" for slot, name in zip(schema.outputs, node.output))
    return Case(node.op_type, attributes_of(node), tuple(inputs), outputs, name=node.name or "node")


def passed_on(output: Expected) -> Array:
    """The oracle's output as the next nodes get it: rounded to its type, with 0 for open elements that are not finite.

    An element that the spec leaves open may be anything, but a NaN would spread to the nodes after it.
    """
    value = output.rounded()
    if output.open is not None and is_float(value.dtype):
        value[output.open & ~np.isfinite(output.value)] = 0
    return value


def by_position(case: Case, outputs: Iterable[Array]) -> list[Array | None]:
    """A case's outputs as its node lists them, with None for an empty name."""
    given = dict(zip(case.output_positions, outputs))
    return [given.get(position) for position in range(len(case.outputs))]
