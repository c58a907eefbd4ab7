"""Activations, with the sums and gates that are fused into them."""

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator, generator_except
from generators.values import MODERATE

ANY_RANK = (1, 0, 2, 3, 4)
_NO_DEFAULTS = {f"{name}=omitted": "the schema states no default" for name in ("alpha", "beta")}


def _biased(node: NodeBuilder, data: str, bias: str) -> None:
    shape = node.shape(data, last=513)
    node.floats(data, shape, scale=2)
    node.floats(bias, shape[-1:], weight=True, values=MODERATE)
    node.may_be_infinite(data)


@generator
def Gelu(node: NodeBuilder) -> None:
    node.floats("X", node.shape("X", ANY_RANK, last=513), scale=2)
    node.may_be_infinite("X")


@generator
def BiasGelu(node: NodeBuilder) -> None:
    _biased(node, "A", "B")


@generator
def FastGelu(node: NodeBuilder) -> None:
    if node.has("bias", p=0.5):
        _biased(node, "X", "bias")
    else:
        node.floats("X", node.usually("scalar", node.shape("X", last=513), [], p=0.05), scale=2)
        node.may_be_infinite("X")


@generator
def QuickGelu(node: NodeBuilder) -> None:
    node.option("alpha", 1.0, 0.5, 3.0, -1.5, 1.0, 0.0, p=0.5)
    Gelu(node)


@generator
def ScaledSiLU(node: NodeBuilder) -> None:
    node.option("alpha", 0.25, 1.702, -0.7, p=0.5)
    node.floats("X", node.shape("X", ANY_RANK), scale=2)
    node.may_be_infinite("X")
    if node.has("scale"):
        node.floats("scale", (), weight=True, values=("positive", "negative", "ties"))


@generator_except(_NO_DEFAULTS)
def ParametricSoftplus(node: NodeBuilder) -> None:
    _with_alpha_and_beta(node, "X")


@generator_except(_NO_DEFAULTS)
def ScaledTanh(node: NodeBuilder) -> None:
    _with_alpha_and_beta(node, "input")


def _with_alpha_and_beta(node: NodeBuilder, data: str) -> None:
    node.attribute("alpha", node.one_of("alpha", 1.0, 1.7159, 0.2, -2.0))
    node.attribute("beta", node.one_of("beta", 1.0, 0.6667, 5.0, -0.5))
    node.floats(data, node.shape(data, ANY_RANK), scale=2)
    node.may_be_infinite(data)


@generator
def BiasSplitGelu(node: NodeBuilder) -> None:
    # GPU kernels exist for the widths of Stable Diffusion alone.
    width = node.usually("diffusion width", 0, 2560, 5120, 2560, 10240, p=0.4) or 2 * node.size("half", 129)
    pixels = node.length("pixels", 2, tile=0) if width > 1000 else node.length("pixels")
    node.floats("X", [node.batch(2), pixels, width], scale=2)
    node.floats("bias", [width], weight=True)
    node.may_be_infinite("X")


@generator
def SwiGLU(node: NodeBuilder) -> None:
    node.option("activation_alpha", 1.702, 0.5, p=0.4)
    node.option("activation_beta", 1.0, -0.5, p=0.4)
    node.option("limit", 1.5, 7.0, 3.0, -1.0, p=0.5)
    node.option("round_activation", 1)
    *rows, width = node.shape("gate")
    if node.has("up", p=0.6):
        node.floats("gate", [*rows, width], scale=4)
        node.floats("up", [*rows, width], scale=4)
    else:
        node.floats("gate", [*rows, 2 * width], scale=4)
    node.may_be_infinite("gate", "up")


@generator
def BiasSoftmax(node: NodeBuilder) -> None:
    shape = node.shape("data", (2, 1, 3, 4, 4), last=129)
    rank = len(shape)
    axis = rank - 1 if not node.sometimes("several axes", p=0.3) else node.one_of("axis", *range(rank))
    node.attribute("axis", axis - rank * node.sometimes("axis is negative", p=0.3))
    inner = node.one_of("is_inner_broadcast", 0, 1)
    node.attribute("is_inner_broadcast", inner)
    split = node.one_of("broadcast axis", *range(axis + 1))
    if inner:
        bias_shape = [*shape[:split], *[1] * (axis - split), *shape[axis:]]
    else:
        bias_shape = [*[1] * split * node.one_of("bias keeps its rank", 1, 0), *shape[split:]]
    node.floats("data", shape, scale=2, values=MODERATE)
    node.may_be_infinite("data", only_below=True)
    bias = node.floats("bias", bias_shape, values=MODERATE)
    if masked := node.usually("mask value", 0.0, -10000.0, -np.inf, p=0.3):
        hidden = bias < 0
        hidden[..., :1] = False
        node.input("bias", np.where(hidden, masked, 0), bias_shape)
