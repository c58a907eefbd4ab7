"""Ops that move, pick or enumerate elements."""

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.dtypes import Array, integer_range, is_float
from generators.ops import generator
from generators.traits import op_traits
from generators.values import Shape

_WORDS = np.array(["", "a", "b", "word", "two words", "é", "日本語", "long enough to be kept on the heap"], object)


def any_values(
    node: NodeBuilder, name: str, shape: Shape, *, weight: bool = False, others: float = 0.5, finite: bool = False
) -> Array:
    """For an op that takes many dtypes and computes nothing. `others` is the share of those but float32."""
    dtypes = node.schema.input_slot(node.schema.input_position(name)).dtypes
    common = [dtype for dtype in dtypes if dtype in (np.int64, np.float16)]
    dtype = node.dtype(name, np.float32, *common, *common, *(d for d in dtypes if d != np.float32), p=others)
    if dtype.kind in "iu":
        low, high = integer_range(dtype)
        if not node.sometimes(f"{name} has the full range", p=0.5):
            low, high = max(low, -9), 9
        return node.integers(name, shape, low, high, weight=weight)
    if is_float(dtype):
        values = node.floats(name, shape, weight=weight).astype(np.float64)
        if not finite and node.sometimes(f"{name} is not finite", p=0.1):  # these survive a copy, but no arithmetic
            values = np.where(np.abs(values) > 1, node.rng(name).choice([np.nan, np.inf, -np.inf], shape), values)
    else:
        codes = node.integers(name, shape, 0, len(_WORDS) - 1, weight=weight, dtype=np.int64)
        values = _WORDS[codes] if dtype.kind == "O" else codes % 2 if dtype.kind == "b" else codes + 1j * (codes % 3)
    return node.input(name, values, shape, weight=weight)


@generator
def GatherND(node: NodeBuilder) -> None:
    shape = node.shape("data", (2, 1, 3, 4), last=33, empty=False)
    depth = node.one_of("indexed axes", *range(1, len(shape) + 1))
    any_values(node, "data", shape)
    index_shape = [*node.shape("indices", (1, 0, 2, 3), last=5), depth]
    sizes = np.array(shape[:depth])
    draws = node.integers("indices", index_shape, 0, 9999)
    indices = draws % (2 * sizes) - sizes if node.sometimes("negative indices", p=0.25) else draws % sizes
    node.input("indices", indices, index_shape)


@generator
def Pad(node: NodeBuilder) -> None:
    mode = node.option("mode", "reflect", "edge", p=0.6)
    shape = node.shape("data", (2, 1, 3, 4), last=33, empty=mode == "constant")
    any_values(node, "data", shape, others=0.2)
    crops = node.sometimes("negative pads", p=0.3)
    pads = np.zeros((2, len(shape)), np.int64)
    for axis, size in enumerate(shape):
        amounts = (0, 1, 2, 3, 0, -1, -2) if crops else (0, 1, 2, 3, 0)
        begin, end = (node.one_of(f"pad {side} of axis {axis - len(shape)}", *amounts) for side in ("begin", "end"))
        spare = size - (mode != "constant")  # the other modes need an element to copy
        begin = max(begin, -spare)
        end = max(end, -spare - min(begin, 0))
        most = spare + min(begin, 0) + min(end, 0) if mode == "reflect" else 3
        pads[:, axis] = min(begin, most), min(end, most)
    pads_shape = (1, -1) if node.sometimes("pads are a row") else (-1,)
    node.input("pads", pads.reshape(pads_shape), weight=not node.sometimes("pads are computed", p=0.15))
    if node.has("value", p=0.6 if mode == "constant" else 0.15):
        node.floats(
            "value", node.one_of("value shape", (), (1,)), weight=not node.sometimes("value is computed", p=0.35)
        )


@generator
def Range(node: NodeBuilder) -> None:
    dtype = node.dtype("start", np.float32, np.int64, np.int32, np.int64, np.int16, np.float64, p=0.7)
    shape = node.usually("shape", (), (1,), p=0.1)
    has_delta, count = node.has("delta", p=0.7), node.size("count", 129, empty=True)
    if is_float(dtype):
        start = float(node.floats("start", (), scale=4, values=("ties", "normal", "large mean")))
        delta = float(dtype.type(node.one_of("delta", 1, 0.5, -1, 3, 0.1, -0.3, 2.5))) if has_delta else 1
        short = delta * node.one_of("limit falls short by", 0, 0.5, 0.875)
    else:
        start = int(node.integers("start", (), -9, 9))
        delta = node.one_of("delta", 1, 2, -1, 3, -4, 7) if has_delta else 1
        high = integer_range(dtype)[1]
        extent = node.usually("extent", "small", "far from zero", "far from zero", "most of the dtype", p=0.4)
        if extent == "far from zero":
            offsets = [n for n in (2**14, 2**24, 2**31 - 2000, 2**31 + 2000, -(2**40), 2**60) if abs(n) < high]
            start += node.one_of("offset", *offsets[-4:])
        elif extent == "most of the dtype" and has_delta:
            direction = 1 if delta > 0 else -1
            start, delta = start - direction * (high // 4 * 3), direction * (high // 2 * 3 // max(count, 2))
        short = (abs(delta) - 1) * (1 if delta > 0 else -1) * node.one_of("limit falls short", 0, 1)
    limit = start + count * delta - short * (count > 0)
    if abs(delta) < 9 and node.sometimes("limit is behind start", p=0.07):
        limit = start - 3 * delta
    node.input("start", np.full(shape, start))
    node.input("limit", np.full(shape, limit))
    if has_delta:
        node.input("delta", np.full(shape, delta), weight=True)


@op_traits("Range")
def _range_traits(case: Case) -> dict[str, bool]:
    start, limit, delta = (
        1 if (value := case.value(name)) is None else value.item() for name in ("start", "limit", "delta")
    )
    return {
        "limit behind start": (limit - start) * delta < 0,
        "span beyond int32": abs(limit - start) + abs(delta) > 2**31,
    }


@generator
def Trilu(node: NodeBuilder) -> None:
    node.option("upper", 0, p=0.5)
    *batch, columns = node.shape("X", (1, 2, 3), last=33)
    rows = node.length("rows", 17, empty=True)
    any_values(node, "X", [*batch, rows, columns], others=0.4)
    if node.has("k", p=0.7):
        if far := node.usually("k is far", 0, 2**32, -(2**32) - 1, 2**63 - 1, -(2**63), p=0.06):
            node.input("k", far, weight=True)
        else:
            node.integers("k", (), -rows - 1, columns + 1, weight=True)


@generator
def Crop(node: NodeBuilder) -> None:
    height, width = node.size("height", 9), node.size("width", 33)
    has_scale = node.sometimes("has scale", p=0.4)
    border = None
    if not has_scale or not node.sometimes("lacks border", p=0.08):
        border = [node.one_of(f"{side} border", 0, 1, 2, 3) for side in ("left", "top", "right", "bottom")]
    node.attribute("border", border)
    node.attribute("scale", [height, width] if has_scale else None)
    left, top, right, bottom = border or (0, 0, 0, 0)
    spare = node.one_of("spare", 0, 1, 2) if has_scale else 0
    shape = [node.batch(), node.size("channels", 3), top + height + bottom + spare, left + width + right + spare]
    any_values(node, "input", shape, others=0.2)


@generator
def DynamicSlice(node: NodeBuilder) -> None:
    shape = node.shape("data", last=33)
    any_values(node, "data", shape)
    rank = len(shape)
    axes = list(range(rank))
    if node.has("axes", p=0.6):
        axes = node.rng("axes").permutation(rank)[: node.one_of("sliced axes", *range(1, rank + 1))].tolist()
        node.input("axes", np.array(axes) - rank * node.sometimes("negative axes"), weight=True)
    low, high = integer_range(node.dtype("starts"))
    starts, ends = [], []
    for axis in axes:
        size = int(shape[axis])
        start, last = np.sort(node.rng(f"slice {axis}").integers(0, max(size, 1), 2)).tolist()
        starts.append(node.usually(f"start {axis}", start, start - size, start - size, low, last + 1, p=0.3))
        ends.append(node.usually(f"end {axis}", last + 1, -1 if size > start + 1 else size, 1000, high, p=0.4))
    node.input("starts", starts, weight=True)
    node.input("ends", ends, weight=True)


@generator
def ExpandDims(node: NodeBuilder) -> None:
    shape = node.shape("X", (1, 0, 2, 3, 4), last=9)
    any_values(node, "X", shape)
    node.input("axis", node.axis("axis", len(shape) + 1), weight=True)


@generator
def UnfoldTensor(node: NodeBuilder) -> None:
    shape = node.shape("input", last=17)
    dim = node.axis("dim", len(shape)) if node.sometimes("another dim", p=0.5) else -1
    size = node.size("size", 9)
    shape[dim] += size - 1 if shape[dim] else size
    node.attribute("dim", dim)
    node.attribute("size", size)
    node.option("step", 2, 3, 5, p=0.6)
    any_values(node, "input", shape)


@generator
def SampleOp(node: NodeBuilder) -> None:
    any_values(node, "X", node.shape("X", (1, 0, 2, 3, 4)), others=0.3)


@generator
def Unique(node: NodeBuilder) -> None:
    size = node.length("size", 129, empty=True)
    values = any_values(node, "x", [size], others=0.25, finite=True)
    distinct = min(node.size("distinct values", 65), size)
    node.input("x", values[node.rng("repeats").integers(0, distinct or 1, size)], [size])
