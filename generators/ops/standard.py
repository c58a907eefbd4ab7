"""Four standard ops, on integers only. They probe how a runtime gets by without int64, or without a Shape op."""

import numpy as np
from onnx import helper

from generators.builder import NodeBuilder
from generators.case import Case
from generators.dtypes import DType, integer_range, name_of
from generators.ops import generator_except
from generators.traits import op_traits
from generators.values import Shape as Sizes

_INTEGERS = ("int64", "int32", "uint64", "uint32", "int16", "uint16", "int8", "uint8")
_FLOATS = ("float32", "float16", "bfloat16", "float64")
_EDGES = [sign * 2**bits + step for bits in (7, 8, 15, 16, 24, 31, 32, 53) for sign in (1, -1) for step in (-1, 0, 1)]


def _not_drawn(parameter: str, *dtypes: str) -> dict[str, str]:
    return {f"{parameter}={dtype}": "this op is in the suite only to probe integer widths" for dtype in dtypes}


def _range(node: NodeBuilder, name: str, dtype: DType) -> tuple[int, int]:
    low, high = (0, 1) if dtype == np.bool_ else integer_range(dtype)
    limit = node.one_of(f"{name} limit", 100, 2**31, 2**64)
    return max(low, -limit), min(high, limit - 1)


def _fill(node: NodeBuilder, name: str, shape: Sizes, low: int, high: int) -> None:
    if node.sometimes(f"{name} is at the edges of narrower types", p=0.3):
        edges = np.array([low, high, *(edge for edge in _EDGES if low < edge < high)], node.dtype(name))
        node.input(name, node.rng(name).choice(edges, shape), shape)
    else:
        node.integers(name, shape, low, high)


def _integers(node: NodeBuilder, name: str, shape: Sizes) -> None:
    _fill(node, name, shape, *_range(node, name, node.dtype(name, *_INTEGERS, "bool", p=0.65)))


@generator_except(_not_drawn("T", *_FLOATS[1:], "string", "complex64", "complex128"))
def Shape(node: NodeBuilder) -> None:
    shape = node.shape("data", ranks=(1, 0, 2, 3, 4, 3, 4), last=9)
    node.dtype("data", "float32", *_INTEGERS, "bool", p=0.6)
    node.integers("data", shape, 0, 1)
    node.option("start", 1, -1, 2, -9, 9)
    node.attribute("end", node.usually("end", None, 1, -1, 0, 2, -9, 9, p=0.3))


@generator_except(_not_drawn("T1", *_FLOATS, "string") | _not_drawn("T2", *_FLOATS, "string"))
def Cast(node: NodeBuilder) -> None:
    _integers(node, "input", node.shape("input", ranks=(1, 0, 2), last=33))
    node.attribute("to", helper.np_dtype_to_tensor_dtype(np.dtype(node.one_of("to", *_INTEGERS, "bool"))))


@op_traits("Cast")
def _cast_traits(case: Case) -> dict[str, str | bool]:
    to, values = helper.tensor_dtype_to_np_dtype(case.attributes["to"]), case["input"]
    lossy = to.kind in "iub" and values.dtype.kind in "iub" and values.astype(to).tolist() != values.tolist()
    return {"to.dtype": name_of(to), "out of range": lossy}


@generator_except(_not_drawn("T", *_FLOATS, "string", "complex64", "complex128"))
def Gather(node: NodeBuilder) -> None:
    shape = node.shape("data", ranks=(1, 2, 3), last=17, empty=False)
    _integers(node, "data", shape)
    size = shape[node.option("axis", *range(1, len(shape)), *range(-len(shape), 0))]
    node.dtype("indices", "int64", "int32")
    lowest = -size if node.sometimes("negative indices", p=0.3) else 0
    node.integers("indices", node.shape("indices", ranks=(1, 0, 2), last=5), lowest, size - 1, weight=True)


@generator_except(_not_drawn("T", *_FLOATS))
def Add(node: NodeBuilder) -> None:
    dtype = node.dtype("A", *_INTEGERS, p=0.65)
    shape = node.shape("A", ranks=(1, 0, 2, 3), last=33)
    # Operands that fit int32 may have a sum that does not. No sum overflows its own type.
    (low, high), (lowest, highest) = _range(node, "A", dtype), integer_range(dtype)
    low, high = max(low, lowest // 2), min(high, highest // 2)
    _fill(node, "A", shape, low, high)
    _fill(node, "B", node.broadcast_from("B", shape), low, high)
