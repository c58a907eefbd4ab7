"""Stable Diffusion's UNet after ONNX Runtime's transformer optimiser, which puts the channels last."""

from itertools import pairwise
from math import isqrt

import numpy as np

from generators.choices import Free
from generators.real import ELEMENTS, MULTIPLY_ADDS, SCORES, Architecture, form
from generators.real_builder import RealBuilder

_ATTENTION_EPSILON = 1e-6  # of the norm before an attention block, which has no activation


def _images(node: RealBuilder, side: int, pixels: int) -> list[Free]:
    """A batch of at most this many pixels, or of 3 x 3. Guidance runs two images at once."""
    batch = node.size_of("batch", 1, 2)
    side = min(side, max(isqrt(pixels // batch), 3))
    return [Free(batch), Free(node.extent("height", side)), Free(node.extent("width", side))]


def _tokens(node: RealBuilder, side: int, width: int) -> list[Free]:
    batch, rows, columns = _images(node, side, ELEMENTS // width)
    return [batch, rows * columns]


@form("GroupNorm", "unet")
@form("SkipGroupNorm", "unet")
def group_norm(node: RealBuilder, model: Architecture) -> None:
    skips = node.schema.has_input("skip")
    width, side = node.layer(*model.levels, *([] if skips else model.joined_levels))
    groups = node.extent("groups", model.groups)
    channels = groups * node.extent("channels in a group", width // model.groups)
    shape = [*_images(node, side, ELEMENTS // width), channels]
    swish = node.one_of("activation", 0, 1, 1)
    node.attributes(groups=groups, activation=swish, epsilon=model.epsilon if swish else _ATTENTION_EPSILON)
    node.precision("X")
    node.dtype("gamma", np.float32)
    node.activations("X", shape)
    node.norm(channels)
    if skips:
        is_residual = node.one_of("the skip is a residual", False, True)  # or else the embedding of the time step
        node.activations("skip", shape if is_residual else [shape[0], 1, 1, channels])
        node.output("S", is_residual)


@form("NhwcConv", "unet")
def convolution(node: RealBuilder, model: Architecture) -> None:
    first, largest = model.levels[0]
    layers = [(model.latent_channels, first, largest), (first, model.latent_channels, largest)]
    layers += [(width, width, side) for width, side in model.levels]
    layers += [(joined, width, side) for (joined, side), (width, _) in zip(model.joined_levels, model.levels)]
    layers += [(narrow, wide, side) for (narrow, _), (wide, side) in pairwise(model.levels)]
    inputs, outputs, side = node.layer(*layers)
    kernel, stride = node.one_of("window", (3, 1), (1, 1), *[(3, 2)] * (inputs == outputs))
    pixels = min(MULTIPLY_ADDS // (inputs * outputs * kernel**2) * stride**2, ELEMENTS // (inputs + outputs))
    inputs, outputs = node.extent("input channels", inputs), node.extent("output channels", outputs)
    node.attributes(kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[kernel // 2] * 4, dilations=[1, 1], group=1)
    node.precision("X")
    node.can_be_exact = True
    node.activations("X", [*_images(node, side, pixels), inputs])
    node.weights("W", [outputs, kernel, kernel, inputs])
    node.weights("B", [outputs], 0.1)


@form("BiasSplitGelu", "unet")
def gate(node: RealBuilder, model: Architecture) -> None:
    width, side = node.layer(*[(4 * channels, side) for channels, side in model.levels])
    tokens, half = _tokens(node, side, 2 * width), node.extent("half", width)
    node.precision("X")
    node.activations("X", [*tokens, 2 * half])
    node.weights("bias", [2 * half], 0.1)


@form("BiasAdd", "unet")
def residual(node: RealBuilder, model: Architecture) -> None:
    width, side = node.layer(*model.levels)
    shape = [*_tokens(node, side, width), node.extent("channels", width)]
    node.precision("X")
    node.activations("X", shape)
    node.weights("bias", shape[-1:], 0.1)
    node.activations("skip", shape)


@form("SkipLayerNormalization", "unet")
def residual_norm(node: RealBuilder, model: Architecture) -> None:
    width, side = node.layer(*model.levels)
    shape = [*_tokens(node, side, width), node.extent("channels", width)]
    node.attribute("epsilon", model.epsilon)
    node.precision("input")
    node.activations("input", shape)
    node.activations("skip", shape)
    node.norm(shape[-1])
    node.weights("bias", shape[-1:], 0.1)
    node.output("input_skip_bias_sum", True)


@form("MultiHeadAttention", "unet")
def attention(node: RealBuilder, model: Architecture) -> None:
    """In float16, the optimiser packs the projections that have one input, unless it is told not to."""
    width, side = node.layer(*model.levels)
    kind = node.one_of("kind", "cross", "packed cross", "packed self")
    batch, rows, columns = _images(node, side, min(ELEMENTS // (3 * width), isqrt(SCORES // model.heads)))
    heads, size = node.extent("heads", model.heads), node.extent("head size", width // model.heads, 8)
    node.attribute("num_heads", heads)
    node.dtype("query", *[np.float32] * (kind == "cross"), np.float16, p=0.4)
    if kind == "packed self":
        node.activations("query", [batch, rows * columns, heads, 3, size])
        return
    text = Free(node.extent("text tokens", model.text_tokens))
    node.activations("query", [batch, rows * columns, heads * size])
    if kind == "packed cross":
        node.activations("key", [batch, text, heads, 2, size])
    else:
        node.activations("key", [batch, text, heads * size])
        node.activations("value", [batch, text, heads * size])
