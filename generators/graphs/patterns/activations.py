"""The Gelu family, as PyTorch's and TensorFlow's exporters write it."""

from math import pi, sqrt

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern


def _features(g: GraphBuilder, biased: bool = False) -> Tensor:
    x = g.fed("x", [*g.dims("leading", 1, 2, 0), width := g.dim("width")])
    return x + g.weight("bias", [width]) if biased else x


def _by_erf(g: GraphBuilder, x: Tensor) -> Tensor:
    gate = g.Erf(x / sqrt(2)) + 1
    return x * 0.5 * gate if g.flag("halves first") else x * gate * 0.5


@pattern
def Gelu(g: GraphBuilder) -> Tensor:
    return _by_erf(g, _features(g))


@pattern
def BiasGelu(g: GraphBuilder) -> Tensor:
    x = _features(g, biased=True)
    return g.Gelu(x) if g.form("one node", False, False, True) else _by_erf(g, x)


@pattern
def FastGelu(g: GraphBuilder) -> Tensor:
    x = _features(g, g.form("biased", False, False, True))
    root = sqrt(2 / pi)
    inner = (x + x**3 * 0.044715) * root if g.flag("has Pow") else x * root * (x * 0.044715 * x + 1)
    return x * 0.5 * (g.Tanh(inner) + 1)


@pattern
def QuickGelu(g: GraphBuilder) -> Tensor:
    x = _features(g)
    return x * g.Sigmoid(x if g.form("is SiLU", False, False, True) else x * 1.702)
