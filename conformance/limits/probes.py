"""Tiny models of standard ops. Each shows whether a runtime takes one feature that models of any op can have."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from generators.dtypes import Array, DType, bits_of, integer_range, is_float, is_integer, is_sub_byte, name_of
from generators.model import add_consumer, versions_for
from generators.schema import schemas

SYMBOLIC_INPUTS, SYMBOLIC_OUTPUTS = "symbolic sizes", "symbolic sizes of outputs"
FIXED_BY_OTHERS = "symbolic sizes that must equal another tensor's"
CHANGING_SIZES = "sizes that change between calls"
EMPTY_TENSORS, SCALARS = "empty tensors", "scalars"
EMPTY_INPUT_NAMES, EMPTY_OUTPUT_NAMES = "empty input names", "empty output names"
CONSUMER = "Reshape(y, Shape(y))"
PLAIN_OPS = "Add", "Relu"
_FLOAT32 = np.dtype(np.float32)


@dataclass(frozen=True, eq=False)
class Probe:
    op: str
    model: bytes
    input_sets: list[dict[str, Array]]
    outputs: list[Array]  # the right first output for each input set. Its values are exact in any precision.


@dataclass(frozen=True)
class Question:
    """A runtime lacks the `feature` if it fails each probe whose `control`, the same without the feature, it passes."""

    feature: str
    probes: Sequence[tuple[Probe, Probe]]  # each with its control
    unless: str = ""  # a wider feature; if that is missing, this question is not asked


def _values(shape: Sequence[int], dtype: DTypeLike = _FLOAT32) -> Array:
    """Input values for a probe: 1 and 2, which every type holds.

    A 64-bit type also gets a value too large for 32 bits.
    """
    dtype, numbers = np.dtype(dtype), np.resize([1, 2, 1, 1, 2], shape)
    if dtype.kind == "O":
        return numbers.astype(str).astype(object)
    if is_integer(dtype):
        numbers = np.minimum(numbers, min(2, integer_range(dtype)[1]))
    values = np.asarray(numbers.astype(np.float32).astype(dtype))
    if bits_of(dtype) == 64 and dtype.kind != "c":
        values.flat[0] = 2**40 + 1
    return values


def _declared(name: str, value: Array, symbolic: bool) -> onnx.ValueInfoProto:
    shape = ["rows" if symbolic and axis == 0 else size for axis, size in enumerate(value.shape)]
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), shape)


def _probe(
    node: onnx.NodeProto,
    xs: Sequence[Array],
    compute: Callable[[Array], Array],
    constants: Sequence[tuple[str, Array]] = (),
    symbolic: str = "",
    consumer: bool = False,
) -> Probe:
    """A probe of one node that takes `x` and gives `y`.

    `symbolic` names those of the two whose first size is symbolic.
    """
    outputs, graph = [np.asarray(compute(x)) for x in xs], onnx.GraphProto(name=node.op_type, node=[node])
    if consumer:
        add_consumer(graph, graph.node[0])
    graph.input.append(_declared("x", xs[0], "x" in symbolic))
    graph.output.append(_declared("y", outputs[0], "y" in symbolic))
    graph.initializer.extend(numpy_helper.from_array(value, name) for name, value in constants)
    ir_version, opset = versions_for({xs[0].dtype, *(value.dtype for _, value in constants)})
    model = onnx.ModelProto(ir_version=ir_version, opset_import=[helper.make_opsetid("", opset)], graph=graph)
    return Probe(node.op_type, model.SerializeToString(), [{"x": x} for x in xs], outputs)


def _node(op: str, *inputs: str, outputs: Sequence[str] = ("y",), **attributes: Any) -> onnx.NodeProto:
    return helper.make_node(op, inputs, outputs, "node", **attributes)


def plain(op: str, *shapes: Sequence[int], dtype: DTypeLike = _FLOAT32, **how: Any) -> Probe:
    """A probe of an Add, a Relu or an Identity, with an input set of each shape."""
    xs = [_values(shape, dtype) for shape in shapes or [(2, 3)]]
    if op == "Add":
        return _probe(_node(op, "x", "one"), xs, lambda x: x + np.ones((), dtype), [("one", np.ones((), dtype))], **how)
    return _probe(_node(op, "x"), xs, lambda x: x, **how)


def _clip(*bounds: str) -> Probe:
    """A probe of Clip with these bounds. All values lie within them, so leaving a bound out changes nothing."""
    constants = [(name, np.asarray(value, _FLOAT32)) for name, value in (("low", 0), ("high", 4)) if name in bounds]
    return _probe(_node("Clip", "x", *bounds), [_values((2, 3))], lambda x: x, constants)


def _concat(symbolic: str) -> Probe:
    x, weights = _values((2, 3)), _values((2, 2))
    node = _node("Concat", "x", "weights", axis=1)
    return _probe(node, [x], lambda x: np.hstack([x, weights]), [("weights", weights)], symbolic)


def _dropout(*outputs: str) -> Probe:
    return _probe(_node("Dropout", "x", outputs=outputs), [_values((2, 3))], lambda x: x)


def to_float32(dtype: DType) -> Probe:
    """A probe that casts `dtype` to float32. A type that adapters cannot be fed comes from an initializer."""
    given, cast = _values((2, 3), dtype), _node("Cast", "x", to=onnx.TensorProto.FLOAT)
    if not is_sub_byte(dtype):
        return _probe(cast, [given], lambda x: x.astype(_FLOAT32))
    cast.input[0] = "weights"
    return _probe(cast, [_values((2, 3))], lambda _: given.astype(_FLOAT32), [("weights", given)])


@cache
def dtypes() -> list[DType]:
    """The dtypes to probe: all that the suite's ops take, except float32, which the controls use."""
    taken = {dtype for schema in schemas().values() for slot in schema.inputs for dtype in slot.dtypes}
    return sorted(taken - {_FLOAT32}, key=name_of)


def _of_dtype(dtype: DType) -> Iterator[tuple[Probe, Probe]]:
    is_numpys_own = dtype.type.__module__ != "ml_dtypes"
    if not is_sub_byte(dtype):
        yield plain("Identity", dtype=dtype), plain("Identity")
    if (is_float(dtype) or is_integer(dtype)) and (is_numpys_own or bits_of(dtype) == 16):
        yield plain("Add", dtype=dtype), plain("Add")
    if not is_numpys_own:
        yield to_float32(dtype), to_float32(np.dtype(np.int32))


def questions() -> Iterator[Question]:
    def of_plain_ops(*shapes: Sequence[int], control: dict[str, Any] | None = None, **how: Any) -> list[Any]:
        return [(plain(op, *shapes, **how), plain(op, **control or {})) for op in PLAIN_OPS]

    yield Question(SYMBOLIC_INPUTS, of_plain_ops(symbolic="xy"))
    yield Question(SYMBOLIC_OUTPUTS, of_plain_ops(symbolic="y"))
    yield Question(FIXED_BY_OTHERS, [(_concat("xy"), _concat(""))], unless=SYMBOLIC_INPUTS)
    yield Question(CHANGING_SIZES, of_plain_ops((2, 3), (4, 3), (1, 3), symbolic="xy", control={"symbolic": "xy"}))
    yield Question(EMPTY_TENSORS, of_plain_ops((0, 3)))
    yield Question(SCALARS, of_plain_ops(()))
    yield Question(EMPTY_INPUT_NAMES, [(_clip("", "high"), _clip("low", "high"))])
    yield Question(EMPTY_OUTPUT_NAMES, [(_dropout("y", ""), _dropout("y"))])
    yield Question(CONSUMER, of_plain_ops(consumer=True))
    for dtype in dtypes():
        yield Question(name_of(dtype), list(_of_dtype(dtype)))
