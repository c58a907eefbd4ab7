"""Convolutions: fused, channels-last, quantized and transposed."""

import math

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import TILE
from generators.ops import generator
from generators.quantizing import ACTIVATION_SCALE, SMALL_CODES, PerTensor
from generators.traits import op_traits
from generators.values import MODERATE
from generators.windows import draw_pads, draw_window, laid_out, per_axis, spatial_rank, steps

_FLOAT32_MAX = float(np.finfo(np.float32).max)
_ACTIVATION_PARAMETERS = {
    "LeakyRelu": ([0.1], [0.01], [1.5]),
    "Clip": ([0, 6], [-0.5, 0.75], [0, 1], [-_FLOAT32_MAX, 0.5]),
    "HardSigmoid": ([0.2, 0.5], [1 / 6, 0.5], [0.7, 0.3]),
}


def _channels(node: NodeBuilder, rank: int) -> tuple[int, int, int]:
    """Set `group`, and return it with the numbers of input and output channels of one group."""
    widest, tile = (33, TILE) if rank < 3 else (9, 32)
    kind = node.usually("grouping", "none", "depthwise", "groups", p=0.4)
    if kind == "depthwise":
        sizes = node.size("group", 2 * widest, low=2), 1, node.usually("channel multiplier", 1, 2, p=0.15)
    elif kind == "groups":
        sizes = node.one_of("group", 2, 3, 4), node.size("input channels", 8), node.size("output channels", 9)
    else:
        sizes = 1, node.size("input channels", widest, tile=tile), node.size("output channels", widest, tile=tile)
    node.attribute("group", sizes[0])
    return sizes


def _float_convolution(node: NodeBuilder, *, channels_last: bool, filter_channels_last: bool = False) -> list[int]:
    """Give X, W and B, and return the shape of the output."""
    window = draw_window(node, pooling=False)
    groups, inputs, outputs = _channels(node, len(window.kernel))
    batch = node.batch(2)
    node.floats("X", laid_out(batch, groups * inputs, window.image, channels_last), values=MODERATE)
    scale = 2 / math.sqrt(inputs * math.prod(window.kernel))
    filters = laid_out(groups * outputs, inputs, window.kernel, filter_channels_last)
    node.floats("W", filters, scale, weight=True, values=MODERATE)
    if node.has("B", p=0.6):
        node.floats("B", [groups * outputs], weight=True)
    return laid_out(batch, groups * outputs, window.output, channels_last)


def _fused(node: NodeBuilder, *, channels_last: bool) -> None:
    output = _float_convolution(node, channels_last=channels_last)
    if node.has("Z", p=0.3):
        node.floats("Z", output)
    activation = node.usually(
        "activation", "Relu", *_ACTIVATION_PARAMETERS, "Sigmoid", "Tanh", "HardSwish", None, p=0.75
    )
    node.attribute("activation", activation)
    if activation in _ACTIVATION_PARAMETERS:
        node.attribute("activation_params", node.one_of("activation_params", *_ACTIVATION_PARAMETERS[activation]))


@generator
def FusedConv(node: NodeBuilder) -> None:
    _fused(node, channels_last=False)


@generator
def NhwcFusedConv(node: NodeBuilder) -> None:
    _fused(node, channels_last=True)


@generator
def NhwcConv(node: NodeBuilder) -> None:
    _float_convolution(node, channels_last=True, filter_channels_last=True)


@generator
def QLinearConv(node: NodeBuilder) -> None:
    window = draw_window(node, pooling=False)
    groups, inputs, outputs = _channels(node, len(window.kernel))
    channels_last = node.option("channels_last", 1, p=0.5)
    u8, s8 = np.dtype("uint8"), np.dtype("int8")
    x_type, w_type = node.usually("types", (u8, u8), *[(u8, s8), (s8, s8)] * 5, (s8, u8), p=0.7)
    y_type = node.usually("type of y", x_type, u8 if x_type == s8 else s8, p=0.04)
    style = PerTensor(node, x_type)

    image = laid_out(node.batch(2), groups * inputs, window.image, channels_last)
    filters = [groups * outputs, inputs, *window.kernel]
    x_zero_point = style.zero_point("x_zero_point")
    per_channel = [groups * outputs] if node.sometimes("per channel", p=0.4) else style.shape
    if per_channel != style.shape and node.sometimes("w_zero_point differs by channel", p=0.1):
        w_zero_point = node.zero_points("w_zero_point", per_channel, dtype=w_type)
    else:
        symmetric = 0 if w_type == s8 else 128
        offset = node.usually("w_zero_point off the middle by", 0, 3, -7, p=0.25 if w_type == s8 else 0.7)
        w_zero_point = node.input("w_zero_point", np.full(per_channel, symmetric + offset), weight=True, dtype=w_type)
    style.factor("x", image, x_zero_point, x_type)
    style.factor("w", filters, w_zero_point, w_type, weight=True)
    typical_product = SMALL_CODES**2 / 3 if style.seeks_ties else 3500 if w_type == s8 else 6000
    typical_sum = typical_product * math.sqrt(math.prod(filters[1:]))
    if node.has("B", p=0.6):
        node.integers("B", filters[:1], -int(typical_sum), int(typical_sum), weight=True)

    style.scale("x_scale")
    style.scale("w_scale", 1 / 128, per_channel)
    style.output_scale("y_scale", ACTIVATION_SCALE / 128 * typical_sum / 30)
    style.zero_point("y_zero_point", y_type)


@generator
def ConvTransposeWithDynamicPads(node: NodeBuilder) -> None:
    rank = spatial_rank(node)
    kernel = per_axis(node, "kernel", rank, 3, 2, 1, 4 if rank < 3 else 2, p=0.6)
    node.attribute("kernel_shape", kernel, default=kernel)
    strides, dilations = steps(node, "strides", rank, p=0.6), steps(node, "dilations", rank, p=0.2)
    extra = [node.usually(f"output_padding {axis}", 0, stride - 1, p=0.4) for axis, stride in enumerate(strides)]
    node.attribute("output_padding", extra, default=[0] * rank)
    groups, inputs, outputs = _channels(node, 3)
    image = [node.length(f"side {axis}", (17, 6, 3)[rank - 1]) for axis in range(rank)]
    node.floats("X", [node.batch(2), groups * inputs, *image])
    node.floats("W", [groups * inputs, outputs, *kernel], weight=True)
    if node.has("B", p=0.5):
        node.floats("B", [groups * outputs], weight=True)
    auto_pad = node.option("auto_pad", "SAME_UPPER", "SAME_LOWER", "VALID", p=0.2)
    if not node.sometimes("Pads is absent", p=0.08):
        full = [(n - 1) * s + (k - 1) * d + 1 for n, s, k, d in zip(image, strides, kernel, dilations)]
        most = [min(size, (length - 1) // 2) for size, length in zip(kernel, full)]
        node.input("Pads", draw_pads(node, most) if auto_pad == "NOTSET" else [0] * 2 * rank)


@generator
def WordConvEmbedding(node: NodeBuilder) -> None:
    filters, window, width = node.size("filters", 33), node.size("window", 4), node.size("char embedding", 17)
    for name, size in {"embedding_size": filters, "conv_window_size": window, "char_embedding_size": width}.items():
        node.attribute(name, size, default=size)
    words, longest = node.length("words", 6, empty=True), window + node.size("longest word", 8, tile=32) - 1
    alphabet = node.size("alphabet", 33, low=2)
    lengths = node.rng("lengths").integers(0 if node.sometimes("some words are empty") else 1, longest + 1, (words, 1))
    lengths[1:2] = longest  # as in a padded batch
    characters = node.integers("Sequence", [words, longest], 1, alphabet - 1)
    node.input("Sequence", np.where(np.arange(longest) < lengths, characters, 0), [words, longest])
    node.floats("W", [filters, 1, window, width], 0.7 / math.sqrt(window * width), weight=True, values=MODERATE)
    node.floats("B", [filters], 0.3, weight=True, values=MODERATE)
    node.floats("C", [alphabet, width], weight=True, values=MODERATE)


@op_traits("FusedConv")
def _stride_traits(case: Case) -> dict[str, bool]:
    return {"last two strides differ": len(set(case.attributes.get("strides", [])[-2:])) > 1}
