"""Normalizations, as exporters spell them out."""

import numpy as np
from onnx import TensorProto

from generators.graphs.builder import GraphBuilder, Tensor
from generators.graphs.patterns import pattern
from generators.graphs.patterns.parts import is_traced, linear

# Inputs vary by about 1, so a lost epsilon shows only if it is large. Offline optimisers take none above this.
_EPSILON = 9e-5


def _hidden_states(g: GraphBuilder, *ranks: int) -> list[int]:
    return [*g.dims("leading", *ranks), g.dim("width", 4, 3, 2, 8, 17)]


def _affine(g: GraphBuilder, name: str, width: int) -> tuple[Tensor, Tensor]:
    return g.weight(f"{name}gamma", [width], mean=1), g.weight(f"{name}beta", [width])


def layer_norm(g: GraphBuilder, x: Tensor, width: int, name: str = "", spelled_out: bool = False) -> Tensor:
    """As one node, or as exporters wrote it before opset 17."""
    gamma, beta = _affine(g, name, width)
    if g.opset >= 17 and not spelled_out:
        return g.LayerNormalization(x, gamma, beta, axis=-1, epsilon=_EPSILON)
    centered = x - g.ReduceMean(x, axes=[-1])
    return centered / g.Sqrt(g.ReduceMean(centered**2, axes=[-1]) + _EPSILON) * gamma + beta


@pattern()
def LayerNormalization(g: GraphBuilder) -> Tensor:
    shape = _hidden_states(g, 2, 1, 0)
    casts = g.form("casts", "none", "around it", "before Pow")  # of mixed precision
    narrow = np.float32 if casts == "none" else np.float16
    x = g.fed("x", shape, narrow)
    x = g.Cast(x, to=TensorProto.FLOAT) if casts == "around it" else x
    centered = x - (mean := g.ReduceMean(x, axes=[-1]))
    again = x - mean if g.flag("subtracts twice") else centered
    if casts == "before Pow":
        centered, again = g.Cast(centered, to=TensorProto.FLOAT), g.Cast(again, to=TensorProto.FLOAT)
    normed = again / g.Sqrt(g.ReduceMean(centered**2, axes=[-1]) + _EPSILON)
    normed = normed if casts == "none" else g.Cast(normed, to=TensorProto.FLOAT16)
    return normed * g.weight("gamma", shape[-1:], mean=1, dtype=narrow) + g.weight("beta", shape[-1:], dtype=narrow)


@pattern(variant_of="LayerNormalization")
def MixedLayerNormalization(g: GraphBuilder) -> Tensor:
    return LayerNormalization(g.only({"casts": "before Pow", "subtracts twice": True}))


@pattern(variant_of="LayerNormalization")
def TwiceCenteredLayerNormalization(g: GraphBuilder) -> Tensor:
    return LayerNormalization(g.only({"casts": "none", "subtracts twice": True}))


@pattern()
def SkipLayerNormalization(g: GraphBuilder) -> Tensor:
    shape = _hidden_states(g, 2, 2, 2, 1)
    x, skip = g.fed("x", shape), g.fed("skip", shape)
    bias = g.form("bias", "none", "on the input", "on the skip", "of a product")
    if bias == "on the input":
        x = x + g.weight("bias", shape[-1:])
    elif bias == "on the skip":
        skip = skip + g.weight("bias", shape[-1:])
    elif bias == "of a product":
        x = linear(g, "dense", x, shape[-1], shape[-1])
    return layer_norm(g, x + skip, shape[-1], spelled_out=g.form("norm", "one node", "spelled out") != "one node")


@pattern(variant_of="SkipLayerNormalization")
def BiasSkipLayerNormalization(g: GraphBuilder) -> Tensor:
    return SkipLayerNormalization(g.only({"bias": "of a product", "norm": "one node"}))


def _rms_norm(g: GraphBuilder, x: Tensor, width: int, root: str, casts: bool = False) -> Tensor:
    x = g.Cast(x, to=TensorProto.FLOAT) if casts else x
    rms = g.Sqrt(g.ReduceMean(x**2, axes=[-1], keepdims=1, noop_with_empty_axes=0 if g.opset > 17 else None) + _EPSILON)
    normed = x / rms if root == "Div" else x * (g.Reciprocal(rms) if root == "Reciprocal" else 1 / rms)
    normed = g.Cast(normed, to=TensorProto.FLOAT16) if casts else normed
    gamma = g.weight("gamma", [width], mean=1, dtype=np.float16 if casts else np.float32)
    return normed * gamma if root == "Div" else gamma * normed


@pattern()
def SimplifiedLayerNormalization(g: GraphBuilder) -> Tensor:
    shape = _hidden_states(g, 2, 1, 0)
    root, casts = g.form("root", "Div", "Div", "1 / x", "Reciprocal"), g.flag("in mixed precision")
    g.opset = 18 if root == "Reciprocal" else g.opset
    return _rms_norm(g, g.fed("x", shape, np.float16 if casts else np.float32), shape[-1], root, casts)


@pattern(fused_by="onnxscript")
def SkipSimplifiedLayerNormalization(g: GraphBuilder) -> Tensor:
    """Between the layers of Llama and its kin, where the sum also goes on as the next residual."""
    shape, root = _hidden_states(g, 2), "1 / x" if is_traced(g) else "Reciprocal"
    x = g.fed("x", shape)
    total = g.fed("skip", shape) + (x + g.weight("bias", shape[-1:]) if g.flag("biased") else x)
    if g.form("the sum goes on", True, False):
        with g.surroundings():
            g.also_returns(g.Neg(total))
    return _rms_norm(g, total, shape[-1], root)


@pattern(fused_by="onnxscript")
def GroupNorm(g: GraphBuilder) -> Tensor:
    """PyTorch writes it as an InstanceNormalization of the groups."""
    groups, traced = g.dim("groups", 2, 1, 3), is_traced(g)
    channels = groups * g.one_of("channels of a group", 2, 4)
    shape = [g.dim("batch", 2, 1), channels, g.dim("height", 2, 3, 1), g.dim("width", 2, 3, 4)]
    x, ones, zeros = g.fed("x", shape), g.leaf("ones", np.ones(groups)), g.leaf("zeros", np.zeros(groups))
    normed = g.InstanceNormalization(g.Reshape(x, [0, groups, -1]), ones, zeros, epsilon=_EPSILON)
    scaled = g.Reshape(normed, g.Shape(x) if traced else shape) * g.weight("gamma", [channels, 1, 1], mean=1)
    y = scaled + g.weight("beta", [channels, 1, 1])
    return y * g.Sigmoid(y) if g.flag("with SiLU") else y
