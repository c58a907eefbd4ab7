"""What quantizers write: integer products, and float ops between DequantizeLinear and QuantizeLinear."""

import numpy as np
from numpy.typing import DTypeLike
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.images import convolution, image
from generators.graphs.patterns.parts import features
from generators.values import Shape

STEP = 0.03


def _integer_product(g: GraphBuilder, a: Tensor, a_scale: Tensor, a_zero: Tensor, k: int) -> Tensor:
    n, dtype = g.dim("N"), g.form("weights", "int8", "uint8")
    columns = [n] if g.flag("per column") else []
    product = g.MatMulInteger(a, g.codes("b", [k, n], dtype), a_zero, g.codes("b_zero", columns, dtype, 3))
    y = g.Cast(product, to=TensorProto.FLOAT) * (a_scale * g.positive("b_scale", columns, 0.01))
    return y + g.weight("bias", [n]) if g.flag("biased") else y


@pattern()
def DynamicQuantizeMatMul(g: GraphBuilder) -> Tensor:
    x = g.fed("x", [*g.dims("leading", 1, 2, 0), k := g.dim("K")])
    a, scale, zero = g.outputs_of(g.DynamicQuantizeLinear(x, outputs=3))
    return _integer_product(g, a, scale, zero, k)


@pattern()
def MatMulIntegerToFloat(g: GraphBuilder) -> Tensor:
    shape = [*g.dims("leading", 1, 2, 0), k := g.dim("K")]
    if g.flag("dequantizes"):
        return dequantized(g, "a", shape) @ dequantized_weights(g, [k, g.dim("N")], 1)[0]
    a, scale = g.codes("a", shape, np.uint8, source="fed"), g.leaf("a_scale", STEP, source="fed")
    return _integer_product(g, a, scale, g.codes("a_zero", [], np.uint8, 9), k)


@pattern(variant_of="MatMulIntegerToFloat")
def DequantizedMatMul(g: GraphBuilder) -> Tensor:
    return MatMulIntegerToFloat(g.only({"dequantizes": True}))


@pattern()
def MatMulNBits(g: GraphBuilder) -> Tensor:
    block = g.form("block_size", 16, 32, 16, 32, 512, 24, 8)
    dtype = g.form("weights", "int4", "uint4", "int4", "uint4", "int8", "uint8", "int2")
    g.opset = 25 if dtype == "int2" else g.opset
    k, n = g.one_of("K", block, 2 * block, block + 5), g.dim("N")
    blocks = [-(-k // block), n]
    zero = g.codes("zero", blocks, dtype, 2) if g.flag("asymmetric") else None
    w = g.DequantizeLinear(
        g.codes("w", [k, n], dtype, 8), g.positive("scales", blocks, 0.05), zero, axis=0, block_size=block
    )
    bias = g.form("bias", "none", "an Add", "a Gemm's", "both")
    g.note("biased", bias != "none")
    if bias in ("a Gemm's", "both"):
        y = g.Gemm(g.fed("x", [g.dim("M"), k]), w, g.weight("own_bias", [n]))
    else:
        y = g.fed("x", [*g.dims("leading", 1, 2, 0), k]) @ w
    return y + g.weight("bias", [n]) if bias in ("an Add", "both") else y


def parameters(g: GraphBuilder, name: str, step: float = STEP) -> tuple[Tensor, Tensor]:
    return g.positive(f"{name}_scale", [], step), g.codes(
        f"{name}_zero", [], np.int8 if _is_within_a_model(g) else np.uint8, 9
    )


def _is_within_a_model(g: GraphBuilder) -> bool:
    """There each QuantizeLinear has its DequantizeLinear, and some passes look for that pair.

    Its integers are signed, as ONNX Runtime's quantizer makes them by default.
    """
    return g.form("in pairs", False, False, True)


def dequantized(g: GraphBuilder, name: str, shape: Shape, step: float = STEP) -> Tensor:
    own = parameters(g, name, step)
    if not _is_within_a_model(g):
        return g.DequantizeLinear(g.codes(name, shape, np.uint8, source="fed"), *own)
    with g.surroundings():
        codes = g.QuantizeLinear(g.leaf(name, step * g.rng(name).uniform(-50, 50, shape), source="fed"), *own)
    return g.DequantizeLinear(codes, *own)


def quantized(g: GraphBuilder, y: Tensor, step: float = STEP, clips: bool = False) -> Tensor:
    """An optimiser drops a Relu or Clip that the quantization seems to make needless."""
    before = g.form("before the output", "nothing", "nothing", "nothing", "Relu", "Clip") if clips else "nothing"
    y = g.Relu(y) if before == "Relu" else g.Clip(y, -20, 20) if before == "Clip" else y
    y = g.QuantizeLinear(y, *(own := parameters(g, "y", step)))
    if not _is_within_a_model(g):
        return y
    with g.surroundings():
        return g.DequantizeLinear(y, *own)


def dequantized_weights(g: GraphBuilder, shape: Shape, axis: int, dtype: DTypeLike = np.int8) -> tuple[Tensor, Tensor]:
    """With their scale."""
    channels = [shape[axis]] if g.flag("per channel") else []
    scale, zero = g.positive("w_scale", channels, 0.01), g.codes("w_zero", channels, dtype, 0)
    along = axis if channels else None
    if g.form("weights are floats", False, False, False, True):  # as after training with quantization
        codes = g.QuantizeLinear(g.leaf("w", g.rng("w").uniform(-0.4, 0.4, shape)), scale, zero, axis=along)
    else:
        codes = g.codes("w", shape, dtype)
    return g.DequantizeLinear(codes, scale, zero, axis=along), scale


def _bias(g: GraphBuilder, size: int, w_scale: Tensor) -> Tensor | None:
    form = g.form("bias", "int32", "int32", "none", "float")
    if form != "int32":
        return g.weight("bias", [size]) if form == "float" else None
    scale = g.leaf("bias_scale", g.value_of(Tensor(g, "x_scale")) * g.value_of(w_scale))
    return g.DequantizeLinear(
        g.codes("bias", [size], np.int32, 2000), scale, axis=0 if g.value_of(scale).ndim else None
    )


@pattern()
def QGemm(g: GraphBuilder) -> Tensor:
    m, k, n = g.dim("M"), g.dim("K"), g.dim("N")
    x, (w, scale) = dequantized(g, "x", [m, k]), dequantized_weights(g, [k, n], 1)
    y = g.Gemm(x, w, _bias(g, n, scale))
    return y if g.form("stays float", False, False, True) else quantized(g, y, clips=True)


@pattern(variant_of="QGemm")
def FloatQGemm(g: GraphBuilder) -> Tensor:
    return QGemm(g.only({"stays float": True, "per channel": True}))


@pattern()
def QLinearMatMul(g: GraphBuilder) -> Tensor:
    a, n = dequantized(g, "a", [*g.dims("leading", 1, 2, 0), k := g.dim("K")]), g.dim("N")
    b = dequantized(g, "b", [k, n], 0.01) if g.flag("b is fed") else dequantized_weights(g, [k, n], 1)[0]
    return quantized(g, a @ b)


@pattern(becomes="MatMulNBits")
def QuantizedWeights(g: GraphBuilder) -> Tensor:
    """With one scale, or one for each column, and activations that stay floats."""
    k, n = g.dim("K", 16, 32, 5), g.dim("N")
    x, (w, _) = (
        g.fed("x", [g.dim("M"), k]),
        dequantized_weights(g, [k, n], 1, g.form("weights", "int8", "int4", "uint8")),
    )
    return g.Gemm(x, w, g.weight("bias", [n])) if g.flag("is a Gemm") else x @ w


@pattern()
def QLinearConv(g: GraphBuilder) -> Tensor:
    shape, kernel, group = convolution(g)
    x, (w, scale) = dequantized(g, "x", shape), dequantized_weights(g, kernel, 0)
    return quantized(g, g.Conv(x, w, _bias(g, kernel[0], scale), group=group), clips=True)


@pattern(variant_of="QLinearConv")
def SignedConv(g: GraphBuilder) -> Tensor:
    """As ONNX Runtime's quantizer writes it."""
    forms = {"in pairs": True, "per channel": True, "weights are floats": False, "bias": "int32", "spatial axes": 2}
    return QLinearConv(g.only(forms))


@pattern(variant_of="QLinearConv")
def ClippedConv(g: GraphBuilder) -> Tensor:
    """Its quantization begins at 0, so the Relu before it changes nothing, and is fused along."""
    shape, kernel, group = convolution(g.only({"spatial axes": 2, "in pairs": False, "weights are floats": False}))
    with g.surroundings():
        x, (w, _) = dequantized(g, "x", shape), dequantized_weights(g, kernel, 0)
    y = g.Conv(x, w, group=group)
    y = g.Relu(y) if g.form("node", "Relu", "Clip") == "Relu" else g.Clip(y, 0, 6)
    return g.QuantizeLinear(y, 6 / 255, g.leaf("y_zero", 0, np.uint8))


@pattern()
def NhwcMaxPool(g: GraphBuilder) -> Tensor:
    """It comes only after a convolution that has put the channels last."""
    shape = image(g, channels := g.dim("channels", 2, 3, 8))
    ones = [1] * (len(shape) - 2)
    with g.surroundings():
        y = g.Conv(dequantized(g, "x", shape), dequantized_weights(g, [channels, channels, *ones], 0)[0])
    same = parameters(g, "y")
    y = g.DequantizeLinear(g.QuantizeLinear(y, *same), *same)
    return g.QuantizeLinear(g.MaxPool(y, kernel_shape=[2] * len(ones)), *same)


def _shape(g: GraphBuilder) -> list[int]:
    return features(g, 1, 2, 0)


def _operands(g: GraphBuilder, shape: Shape) -> tuple[Tensor, Tensor]:
    return dequantized(g, "a", shape), dequantized(
        g, "b", shape[-1:] if g.form("b is a row", False, False, True) else shape
    )


@pattern()
def QLinearAdd(g: GraphBuilder) -> Tensor:
    return quantized(g, g.Add(*_operands(g, _shape(g))), clips=True)


@pattern()
def QLinearMul(g: GraphBuilder) -> Tensor:
    return quantized(g, g.Mul(*_operands(g, _shape(g))))


@pattern()
def QLinearWhere(g: GraphBuilder) -> Tensor:
    shape = _shape(g)
    condition = g.leaf("which", g.rng("which").random(shape) < 0.5, bool, source="fed")
    if g.form("else a constant", False, False, True):
        return quantized(g, g.Where(condition, dequantized(g, "a", shape), -1.25))
    return quantized(g, g.Where(condition, *_operands(g, shape)))


@pattern(variant_of="QLinearWhere")
def WhereWithConstant(g: GraphBuilder) -> Tensor:
    """The constant gets a DequantizeLinear of its own, so that the node can run on integers."""
    return QLinearWhere(g.only({"else a constant": True}))


@pattern()
def QLinearConcat(g: GraphBuilder) -> Tensor:
    shape = _shape(g)
    return quantized(g, g.Concat(*(dequantized(g, name, shape) for name in "abc"[: g.form("inputs", 2, 3)]), axis=-1))


@pattern()
def QLinearSigmoid(g: GraphBuilder) -> Tensor:
    return quantized(g, g.Sigmoid(dequantized(g, "x", _shape(g))), 1 / 128)


@pattern(variant_of="QLinearSigmoid")
def SignedSigmoid(g: GraphBuilder) -> Tensor:
    """On x86, pairs in int8 are first made unsigned."""
    return QLinearSigmoid(g.only({"in pairs": True}))


@pattern()
def QLinearLeakyRelu(g: GraphBuilder) -> Tensor:
    return quantized(g, g.LeakyRelu(dequantized(g, "x", _shape(g)), alpha=0.2))


@pattern()
def QLinearSoftmax(g: GraphBuilder) -> Tensor:
    """Quantizers give the result the whole range."""
    return g.QuantizeLinear(g.Softmax(dequantized(g, "x", _shape(g)), axis=-1), 1 / 256, g.leaf("y_zero", 0, np.uint8))


@pattern(variant_of="QLinearSoftmax")
def SignedSoftmax(g: GraphBuilder) -> Tensor:
    """Of a classifier that is sure, so that a result reaches the end of the range."""
    x = g.DequantizeLinear(g.codes("x", _shape(g), np.int8, source="fed"), 0.5, g.codes("x_zero", [], np.int8, 9))
    return g.QuantizeLinear(g.Softmax(x, axis=-1), 1 / 256, g.leaf("y_zero", -128, np.int8))


@pattern()
def QLinearAveragePool(g: GraphBuilder) -> Tensor:
    shape = image(g, g.dim("channels", 2, 3, 1))
    pads = [1] * 2 * (len(shape) - 2) if g.flag("padded") else None
    twos = [2] * (len(shape) - 2)
    strides = twos if g.flag("strided") else None
    return quantized(g, g.AveragePool(dequantized(g, "x", shape), kernel_shape=twos, pads=pads, strides=strides))


@pattern()
def QLinearGlobalAveragePool(g: GraphBuilder) -> Tensor:
    return quantized(g, g.GlobalAveragePool(dequantized(g, "x", image(g, g.dim("channels", 2, 3, 1)))), STEP / 4)
