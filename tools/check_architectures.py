"""Report the contrib nodes of a model that no real case of its architecture resembles.

    python -m tools.check_architectures MODEL.onnx "Llama 3 8B"

Exits 1 if there are any. A type, rank or size that the file does not declare matches every case.
"""

import argparse
import sys
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from conformance.model_file import is_contrib, nodes_within, open_model, subgraphs
from generators.case import Case, Input
from generators.dtypes import DType
from generators.errors import InputError
from generators.model import attributes_of
from generators.real import Architecture, Form, architectures, forms_of
from generators.real_builder import RealBuilder
from generators.schema import schemas

DRAWN, OTHER_SIZES, OTHER_FORM = "drawn", "drawn only with other sizes or attribute values", "not drawn"


@dataclass(frozen=True)
class Tensor:
    dtype: DType | None = None
    shape: tuple[int | None, ...] | None = None  # None for a symbolic size

    def __str__(self) -> str:
        shape = "" if self.shape is None else f"[{','.join('?' if n is None else str(n) for n in self.shape)}]"
        return f"{self.dtype or '?'}{shape}"


@dataclass(frozen=True)
class Node:
    op: str
    inputs: tuple[tuple[int, Tensor], ...]  # those that are present, by position
    outputs: tuple[int, ...]
    attributes: Mapping[str, Any]  # those that are not at their default

    def __str__(self) -> str:
        inputs = " ".join(f"{schemas()[self.op].input_name(position)}={tensor}" for position, tensor in self.inputs)
        return f"{self.op} {inputs} outputs={list(self.outputs)} {dict(sorted(self.attributes.items()))}"

    def has_form_of(self, drawn: "Node") -> bool:
        mine, its = (([n for n, _ in one.inputs], one.outputs, set(one.attributes)) for one in (self, drawn))
        return mine == its and all(
            (own.dtype is None or own.dtype == other.dtype)
            and (own.shape is None or len(own.shape) == len(other.shape or ()))
            for (_, own), (_, other) in zip(self.inputs, drawn.inputs)
        )

    def has_sizes_of(self, drawn: "Node", cuts: Mapping[int, int]) -> bool:
        pairs = [(value, drawn.attributes[name]) for name, value in self.attributes.items()]
        for (_, own), (_, other) in zip(self.inputs, drawn.inputs):
            pairs += [pair for pair in zip(own.shape or (), other.shape or ()) if None not in pair]
        return all(own == other or (isinstance(other, int) and own == cuts.get(other)) for own, other in pairs)


def _node(op: str, inputs: Sequence[Tensor | None], outputs: Sequence[str], attributes: Mapping[str, Any]) -> Node:
    defaults = {name: attribute.default for name, attribute in schemas()[op].attributes.items()}
    return Node(
        op,
        tuple((position, tensor) for position, tensor in enumerate(inputs) if tensor),
        tuple(position for position, name in enumerate(outputs) if name),
        {name: value for name, value in attributes.items() if value != defaults.get(name)},
    )


def _declared(graph: onnx.GraphProto) -> dict[str, Tensor]:
    tensors = {}
    for info in (*graph.value_info, *graph.input, *graph.output):
        declared = info.type.tensor_type
        if declared.elem_type:
            shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in declared.shape.dim)
            dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
            tensors[info.name] = Tensor(dtype, shape if declared.HasField("shape") else None)
    for tensor in graph.initializer:
        tensors[tensor.name] = Tensor(onnx.helper.tensor_dtype_to_np_dtype(tensor.data_type), tuple(tensor.dims))
    return tensors


def nodes_of(graph: onnx.GraphProto) -> Iterator[Node]:
    tensors = _declared(graph)
    for inner in (one for node in nodes_within(graph) for one in subgraphs(node)):
        tensors |= _declared(inner)
    for node in filter(is_contrib, nodes_within(graph)):
        if node.op_type not in schemas():
            raise InputError(f"the suite has no op {node.op_type}")
        inputs = [tensors.get(name, Tensor()) if name else None for name in node.input]
        yield _node(node.op_type, inputs, node.output, attributes_of(node))


def _of_case(case: Case) -> Node:
    def tensor(given: Input) -> Tensor:
        shape = (None if axis in given.symbolic_axes else size for axis, size in enumerate(given.value.shape))
        return Tensor(given.value.dtype, tuple(shape))

    return _node(case.op, [tensor(given) if given else None for given in case.inputs], case.outputs, case.attributes)


def _variants(op: str, form: Form, model: Architecture, fixed: dict[str, int]) -> Iterator[tuple[Node, dict[int, int]]]:
    """The form at full size, with each combination of the choices of features and types that come after `fixed`."""
    possible: dict[str, list[int]] = {}

    def picker(name: str, edges: Sequence[float]) -> int:
        possible[name] = [n for n, (low, high) in enumerate(zip([0, *edges], edges)) if high > low]
        return fixed.get(name, possible[name][0])

    form(builder := RealBuilder(schemas()[op], picker, seed=0), model)
    degrees = builder.recipe(op).degrees
    names = [name for name in possible if name not in fixed and (name not in degrees or name.startswith("type "))]
    yield _of_case(builder.finish()), builder.cuts
    del builder  # its weights
    for position, name in enumerate(names):
        earlier = fixed | {one: possible[one][0] for one in names[:position]}
        for pick in possible[name][1:]:
            yield from _variants(op, form, model, earlier | {name: pick})


def standings(nodes: Sequence[Node], model: Architecture) -> list[str]:
    found = [OTHER_FORM] * len(nodes)
    for op in dict.fromkeys(node.op for node in nodes):
        forms = (form for form, one in forms_of(op) if one is model)
        for drawn, cuts in (variant for form in forms for variant in _variants(op, form, model, {})):
            waiting = [n for n, node in enumerate(nodes) if node.op == op and found[n] != DRAWN]
            if not waiting:
                break
            for n in waiting:
                if nodes[n].has_form_of(drawn):
                    found[n] = DRAWN if nodes[n].has_sizes_of(drawn, cuts) else OTHER_SIZES
    return found


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("architecture", choices=architectures())
    arguments = parser.parse_args()
    try:
        nodes = list(nodes_of(open_model(arguments.model).proto.graph))
    except InputError as error:
        parser.error(str(error))
    if not nodes:
        parser.error(f"{arguments.model} has no contrib nodes; optimise or quantize it first")
    found = standings(nodes, architectures()[arguments.architecture])
    for (standing, node), count in sorted(Counter(zip(found, map(str, nodes))).items()):
        if standing != DRAWN:
            print(f"{standing}: {count} x {node}")
    counts = "; ".join(f"{found.count(one)} {one}" for one in (DRAWN, OTHER_SIZES, OTHER_FORM))
    print(f"{len(nodes)} contrib nodes: {counts}")
    return int(set(found) != {DRAWN})


if __name__ == "__main__":
    sys.exit(main())
