"""The Gelu family, as PyTorch's and TensorFlow's exporters write it."""

from math import pi, sqrt

from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.parts import features


def _input(g: GraphBuilder, biased: bool = False) -> Tensor:
    x = g.fed("x", shape := features(g))
    return x + g.weight("bias", shape[-1:]) if biased else x


def gelu_by_erf(g: GraphBuilder, x: Tensor) -> Tensor:
    gate = g.Erf(x / sqrt(2)) + 1
    halved = g.form("halved", "last", "first", "in the gate")
    g.note("halves first", halved == "first")
    return x * gate * 0.5 if halved == "last" else x * 0.5 * gate if halved == "first" else x * (0.5 * gate)


@pattern()
def Gelu(g: GraphBuilder) -> Tensor:
    return gelu_by_erf(g, _input(g))


@pattern(becomes="BiasGelu, FastGelu")
def BiasGelu(g: GraphBuilder) -> Tensor:
    x = _input(g, biased=True)
    return g.Gelu(x) if g.form("one node", True, False) else gelu_by_erf(g, x)


@pattern()
def FastGelu(g: GraphBuilder) -> Tensor:
    root, form = sqrt(2 / pi), g.form("cube", "Pow", "Mul", "Pow after a Cast")
    g.note("has Pow", form != "Mul")
    if form == "Pow after a Cast":  # GPT-2 in mixed precision
        narrow = g.fed("x", features(g), "float16")
        x = g.Cast(narrow, to=TensorProto.FLOAT)
        gate = g.Tanh((x + x**3 * 0.044715) * root) + 1
        halved = g.Cast(narrow * g.leaf("half", 0.5, "float16"), to=TensorProto.FLOAT)
        return g.Cast(halved * gate, to=TensorProto.FLOAT16)
    x = _input(g, g.form("biased", False, False, True))
    inner = (x + x**3 * 0.044715) * root if form == "Pow" else x * root * (x * 0.044715 * x + 1)
    return x * 0.5 * (g.Tanh(inner) + 1)


@pattern(variant_of="FastGelu")
def FactoredFastGelu(g: GraphBuilder) -> Tensor:
    return FastGelu(g.only({"cube": "Mul"}))


@pattern()
def QuickGelu(g: GraphBuilder) -> Tensor:
    x = _input(g)
    return x * g.Sigmoid(x if g.form("is SiLU", False, False, True) else x * 1.702)
