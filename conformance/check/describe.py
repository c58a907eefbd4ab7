"""Describes cases and their wrong outputs in words."""

from typing import Any

import numpy as np
import onnx

from backends.oracle.core.expected import Expected
from conformance.check.readings import Comparison
from generators.case import Case, Input
from generators.dtypes import Array, name_of
from generators.graphs.case import GraphCase
from generators.model import attributes_of
from generators.traits import ABSENT, Traits
from reports.records import Element

_MOST_NODES = 50


def _input(name: str, given: Input | None) -> str:
    if given is None:
        return '""'
    sizes = (
        f"?{n}" if axis in given.symbolic_axes and not given.constant else n for axis, n in enumerate(given.value.shape)
    )
    prefix = "const " if given.constant else ""
    return f"{name}: {prefix}{name_of(given.value.dtype)}[{','.join(map(str, sizes))}]"


def _attribute(value: object) -> str:
    if isinstance(value, list):
        items = [_attribute(item) for item in value[:16]]
        if len(value) > 16:
            items.append("...")
        return f"[{','.join(items)}]"
    if isinstance(value, onnx.GraphProto | onnx.TensorProto):
        return "<graph>" if isinstance(value, onnx.GraphProto) else "<tensor>"
    return f"{value:.6g}" if isinstance(value, float) else str(value)


def _graph(case: GraphCase) -> str:
    """A graph's inputs, nodes and outputs on one line. A scalar constant is shown as its value, where it is used."""
    inputs = [given for given in case.inputs if given]
    values = {
        one.name: f"{one.value.astype(float).item():.6g}" for one in inputs if one.constant and not one.value.ndim
    }
    steps = [", ".join(_input(given.name, given) for given in inputs if given.name not in values)]
    for node in case.nodes[:_MOST_NODES]:
        stated = ", ".join(f"{name}={_attribute(value)}" for name, value in attributes_of(node).items())
        operands = "; ".join(filter(None, [", ".join(values.get(name, name or '""') for name in node.input), stated]))
        steps.append(f"{', '.join(node.output)} = {node.op_type}({operands})")
    if len(case.nodes) > _MOST_NODES:
        steps.append("...")
    return "; ".join(steps) + f" -> {', '.join(case.outputs)}"


def describe_node(case: Case) -> str:
    """A case on one line, such as `BiasGelu(A: float32[?2,3], B: const float32[3]) -> C`.

    `?2` is a symbolic size whose value in this case is 2.
    """
    if isinstance(case, GraphCase):
        return _graph(case)
    inputs = ", ".join(_input(case.schema.input_name(position), given) for position, given in enumerate(case.inputs))
    attributes = ", ".join(f"{name}={_attribute(value)}" for name, value in sorted(case.attributes.items()))
    outputs = ", ".join(slot.name if name else '""' for slot, name in zip(case.schema.outputs, case.outputs))
    return f"{case.op}({'; '.join(filter(None, (inputs, attributes)))}) -> {outputs}"


def _value(array: Array, index: tuple[int, ...]) -> str:
    value = np.asarray(array[index])
    return f"{float(value):.9g}" if "float" in name_of(array.dtype) else repr(value.item())[:80]


def describe_element(expected: Expected, got: Array, flat_index: Any) -> Element:
    index = tuple(int(n) for n in np.unravel_index(flat_index, got.shape))
    allowed = 0 if expected.allowance is None else expected.allowance[index]
    return Element(list(index), _value(expected.value, index), _value(got, index), f"{allowed:.2g}")


def describe_worst(comparison: Comparison) -> str:
    """Describes the element that uses most of its tolerance, or else what is wrong with a whole output."""
    output = max(comparison.outputs, key=lambda one: (bool(one.mismatch), one.wrong_dtype, one.use))
    expected, got, uses = output.expected, output.got, output.uses
    if got is None:
        return f"`{expected.name}` is missing"
    if uses is None:
        return f"`{expected.name}`: expected shape {list(expected.value.shape)}, got {list(got.shape)}"
    if output.wrong_dtype and not output.mismatch:
        return f"`{expected.name}`: expected {name_of(expected.dtype)}, got {name_of(got.dtype)}"
    if not uses.size:
        return f"`{expected.name}` is empty"
    if output.as_a_whole:
        return f"`{expected.name}` as a whole: {output.as_a_whole}"
    worst = describe_element(expected, got, np.argmax(uses))
    wrong = f" ({np.count_nonzero(uses > 1)} of {uses.size} elements are wrong)" if output.mismatch else ""
    values = f"expected {worst.expected}, got {worst.got}, allowed error {worst.allowed}"
    return f"`{expected.name}`{worst.index}: {values}{wrong}"


def describe_change(before: Traits, after: Traits) -> str:
    """Names the traits that differ between two cases, such as `with bias=absent`."""
    changed = [key for key in before | after if before.get(key, ABSENT) != after.get(key, ABSENT)]
    # Details such as `bias.rank` only follow from a change such as `bias` or `dtype`.
    changed = [key for key in changed if "." not in key] or changed
    return "with " + (", ".join(f"{key}={after.get(key, ABSENT)}" for key in changed[:4]) or "other sizes or values")
