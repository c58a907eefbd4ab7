"""Elementwise ops and reductions on quantized tensors, and the ops that make and unmake them."""

from collections.abc import Sequence

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import Free
from generators.dtypes import Array, integer_range
from generators.ops import EXEMPT, generator
from generators.quantizing import ACTIVATION_SCALE, PerTensor
from generators.traits import op_traits

for _op in ("QuantizeBFP", "DequantizeBFP"):
    EXEMPT.add(_op, "its data is a byte stream whose layout and rounding are not stated, and it has no public kernel")

RANKS = (1, 2, 3, 4, 2, 3, 4, 0, 5)


def _scales_along_axis(node: NodeBuilder, name: str, shape: list[int], typical: float) -> tuple[Array, Array]:
    """The scales as given, and shaped to broadcast. An axis that has scales is no longer free."""
    if not shape or not node.sometimes("per axis", p=0.45):
        scale = node.scales(name, [], typical)
        return scale, scale
    axis = node.axis("axis", len(shape))
    node.attribute("axis", axis)
    shape[axis] = int(shape[axis]) or 1
    scales = node.scales(name, [shape[axis]], typical)
    return scales, scales.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


@generator
def QuantizeLinear(node: NodeBuilder) -> None:
    shape = node.shape("x", RANKS)
    has_zero_point = not node.sometimes("y_zero_point is absent")
    dtype = np.dtype("uint8")
    if has_zero_point:
        dtype = node.dtype("y_zero_point", "uint8", "int8", "int8", "uint16", "int16", "uint4", "int4", p=0.7)
    low, high = integer_range(dtype)
    scales, step = _scales_along_axis(node, "y_scale", shape, 8 / (high - low + 1))
    if has_zero_point:
        node.zero_points("y_zero_point", scales.shape)
    x = node.floats("x", shape, scale=node.usually("x against the range", 1, 5, p=0.15)).astype(np.float64)
    if node.sometimes("x lies on half steps", p=0.35):
        step = np.exp2(np.round(np.log2(step, dtype=np.float64)))  # or a tie would not be exact
        node.input("y_scale", step.reshape(scales.shape), weight=True)
        x = np.round(2 * x / step) * step / 2
    if node.sometimes("x has outliers beyond int32", p=0.08):
        x = np.where(node.rng("outliers").random(shape) < 0.3, np.copysign(1e12, x), x)
    node.input("x", x, shape)
    node.may_be_infinite("x")


@generator
def DequantizeLinear(node: NodeBuilder) -> None:
    shape = node.shape("x", RANKS)
    dtype = node.dtype("x", "uint8", "int8", "int8", "uint16", "int16", "int32", "uint4", "int4", p=0.7)
    scales, _ = _scales_along_axis(node, "x_scale", shape, ACTIVATION_SCALE if dtype.itemsize == 1 else 2**-12)
    if dtype == np.int32:  # a bias
        limit = 2**31 - 1 if node.dtype("x_scale") == np.float32 and node.sometimes("x has the full range") else 2**15
        node.integers("x", shape, -limit, limit)
    else:
        node.quantized("x", shape)
    if node.has("x_zero_point", p=0.75):
        if dtype == np.int32:
            value = node.usually("x_zero_point of int32", 0, 1000)
            node.input("x_zero_point", np.full(scales.shape, value), weight=True)
        else:
            node.zero_points("x_zero_point", scales.shape)


def _broadcast_together(node: NodeBuilder, *names: str) -> list[list[int]]:
    shape = node.shape("output", RANKS)
    return [node.broadcast_from(name, shape) for name in names]


def _operand(node: NodeBuilder, style: PerTensor, name: str, shape: Sequence[int]) -> None:
    node.quantized(name, shape)
    style.zero_point(f"{name}_zero_point")
    style.scale(f"{name}_scale")


def _result(style: PerTensor, prefix: str, fitting: float) -> None:
    style.output_scale(f"{prefix}_scale", fitting)
    style.zero_point(f"{prefix}_zero_point")


@generator
def QLinearAdd(node: NodeBuilder) -> None:
    style = PerTensor(node, node.dtype("A"), vectors=False)
    for name, shape in zip("AB", _broadcast_together(node, "A", "B")):
        _operand(node, style, name, shape)
    _result(style, "C", 2.5 * ACTIVATION_SCALE)


@generator
def QLinearMul(node: NodeBuilder) -> None:
    style = PerTensor(node, node.dtype("A"), vectors=False)
    for name, shape in zip("AB", _broadcast_together(node, "A", "B")):
        style.factor(name, shape, style.zero_point(f"{name}_zero_point"), node.dtype(name))
        style.scale(f"{name}_scale")
    _result(style, "C", (4 if style.seeks_ties else 160) * ACTIVATION_SCALE**2)


@generator
def MulInteger(node: NodeBuilder) -> None:
    style = PerTensor(node, node.dtype("A"), vectors=False)
    for name, shape in zip("AB", _broadcast_together(node, "A", "B")):
        node.quantized(name, shape)
        style.zero_point(f"{name}_zero_point")


def _activation_input(node: NodeBuilder) -> PerTensor:
    shape = node.shape("X", RANKS, last=257)
    style = PerTensor(node, node.dtype("X"), vectors=bool(shape))
    _operand(node, style, "X", shape)
    return style


def _probabilities(node: NodeBuilder, style: PerTensor, scale: str, zero_point: str) -> None:
    """Quantizers map 0 to 1 onto the whole range, so that a probability near 1 saturates."""
    dtype = node.dtype("X")
    steps = node.usually("steps from 0 to 1", 256, 255, 128, 1024, "any", "any", p=0.45)
    if isinstance(steps, int):
        style.fixed(scale, 1 / steps, np.float32)
    else:
        style.scale(scale, 1 / 200)
    if node.sometimes(f"{zero_point} is not the lowest code", p=0.4):
        style.zero_point(zero_point)
    else:
        style.fixed(zero_point, integer_range(dtype)[0], dtype)


@generator
def QLinearSigmoid(node: NodeBuilder) -> None:
    _probabilities(node, _activation_input(node), "Y_scale", "Y_zero_point")


@generator
def QLinearLeakyRelu(node: NodeBuilder) -> None:
    node.option("alpha", 0.1, 0.2, 0.25, 0.5, 0.0, 1.5, -0.5, p=0.7)
    _result(_activation_input(node), "Y", 1.5 * ACTIVATION_SCALE)


@generator
def QLinearSoftmax(node: NodeBuilder) -> None:
    shape = node.shape("X", (1, 2, 2, 3, 4))
    node.attribute("opset", node.usually("opset", 13, 11, 12, 1, 17, p=0.45))
    node.attribute("axis", node.axis("axis", len(shape)) if node.sometimes("any axis", p=0.5) else -1)
    style = PerTensor(node, node.dtype("X"))
    node.quantized("X", shape)
    style.scale("X_scale", node.usually("typical X_scale", 1 / 32, 1 / 8, 1, 1 / 256, p=0.5))
    style.zero_point("x_zero_point")
    _probabilities(node, style, "y_scale", "y_zero_point")


def _like_output(node: NodeBuilder, style: PerTensor, output: tuple[Array, Array], scale: str, zero_point: str) -> None:
    """Quantizers often give an input the parameters of the output, and kernels then only copy it."""
    shared = node.usually(f"{scale} shares with the output", "nothing", "both", "scale", "zero point", "both", p=0.4)
    if shared in ("both", "scale"):
        style.fixed(scale, output[0], np.float32)
    else:
        style.scale(scale)
    if shared in ("both", "zero point"):
        style.fixed(zero_point, output[1], output[1].dtype)
    else:
        style.zero_point(zero_point)


def _merged_output(style: PerTensor, scale: str, zero_point: str) -> tuple[Array, Array]:
    offset = style.zero_point(zero_point)
    assert offset is not None
    return style.output_scale(scale, 1.5 * ACTIVATION_SCALE), offset


@generator
def QLinearWhere(node: NodeBuilder) -> None:
    condition, x, y = _broadcast_together(node, "condition", "X", "Y")
    style = PerTensor(node, node.dtype("X"), vectors=bool(condition or x or y))
    output = _merged_output(style, "z_scale", "z_zero_point")
    node.integers("condition", condition, 0, 1)
    for name, shape in (("X", x), ("Y", y)):
        node.quantized(name, shape)
        _like_output(node, style, output, f"{name.lower()}_scale", f"{name.lower()}_zero_point")


@generator
def QLinearConcat(node: NodeBuilder) -> None:
    shape = node.shape("Y", last=65)
    axis = node.axis("axis", len(shape))
    node.attribute("axis", axis)
    dtype = node.dtype("Y_zero_point")
    style = PerTensor(node, dtype)
    output = _merged_output(style, "Y_scale", "Y_zero_point")
    for part in range(node.usually("parts", 2, 3, 1, 3, 5, p=0.5)):
        tensor, scale, zero_point = (f"inputs[{3 * part + offset}]" for offset in range(3))
        if part:
            size = node.size(f"size of part {part}", 17, empty=True)
            shape[axis] = Free(size) if isinstance(shape[axis], Free) else size
        node.quantized(tensor, shape, dtype=dtype)
        _like_output(node, style, output, scale, zero_point)


def _reduction(node: NodeBuilder, *, for_ties: bool = False) -> None:
    shape = node.shape("data")
    rank = len(shape)
    first = node.axis("axis", rank)
    others = [axis for axis in range(rank) if axis != first % rank and node.sometimes(f"also axis {axis}", p=0.35)]
    axes = [] if node.sometimes("axes is empty", p=0.05) else [first, *others]
    if for_ties:  # many means, each of a power of two of elements
        reduced = [axis % rank for axis in axes]
        shape = [2 if axis in reduced else size + 4 for axis, size in enumerate(shape)]
    node.attribute("axes", axes)
    node.attribute("keepdims", node.one_of("keepdims", 1, 0))
    node.quantized("data", shape)


@generator
def QLinearReduceMean(node: NodeBuilder) -> None:
    style = PerTensor(node, node.dtype("data"), vectors=False)
    _reduction(node, for_ties=style.seeks_ties)
    style.scale("data_scale")
    style.zero_point("data_zero_point")
    _result(style, "reduced", 1.5 * ACTIVATION_SCALE)


@generator
def ReduceSumInteger(node: NodeBuilder) -> None:
    if not node.sometimes("the sum needs all its bits", p=0.08):
        _reduction(node)
        return
    node.attribute("axes", [-1])
    node.attribute("keepdims", node.one_of("keepdims", 1, 0))
    node.integers("data", [2, 2**24 // 100], 110, 127)  # past 2^24, float32 has no odd numbers


@op_traits("QLinearSoftmax")
def _softmax_traits(case: Case) -> dict[str, bool]:
    steps = (1 / case["y_scale"].astype(np.float64)).item()
    return {"1 / y_scale is whole": steps.is_integer(), "1 / y_scale exceeds 255": steps > 255}


@op_traits("QLinearReduceMean")
def _reduction_traits(case: Case) -> dict[str, bool]:
    return {"no axes": not case.attributes["axes"]}


@op_traits("QuantizeLinear", "DequantizeLinear")
def _axis_traits(case: Case) -> dict[str, bool]:
    x, axis = case.inputs[0], case.attributes.get("axis")
    assert x is not None
    symbolic = axis is not None and not x.constant and axis % max(x.value.ndim, 1) in x.symbolic_axes
    return {"axis has a symbolic size": symbolic}
