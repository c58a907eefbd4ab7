"""Pooling: quantized, channels-last and masked."""

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator, generator_except
from generators.quantizing import ACTIVATION_SCALE, PerTensor
from generators.windows import draw_window, laid_out, spatial_rank


def _quantized_average(node: NodeBuilder, style: PerTensor, image: list[int]) -> None:
    channels_last = node.option("channels_last", 1, p=0.4)
    node.quantized("X", laid_out(node.batch(), node.size("channels", 33), image, channels_last))
    style.scale("x_scale")
    style.zero_point("x_zero_point")
    style.output_scale("y_scale", ACTIVATION_SCALE)
    style.zero_point("y_zero_point")


@generator
def QLinearAveragePool(node: NodeBuilder) -> None:
    node.option("ceil_mode", 1)
    node.option("count_include_pad", 1, p=0.4)
    _quantized_average(node, PerTensor(node, node.dtype("X"), vectors=False), draw_window(node, pooling=True).image)


@generator
def QLinearGlobalAveragePool(node: NodeBuilder) -> None:
    style, rank = PerTensor(node, node.dtype("X")), spatial_rank(node)
    image: list[int] = [2] * rank
    if not style.seeks_ties:
        image = [node.length(f"side {axis}", (257, 17, 5)[rank - 1]) for axis in range(rank)]
    _quantized_average(node, style, image)


@generator
def NhwcMaxPool(node: NodeBuilder) -> None:
    node.option("ceil_mode", 1)
    node.quantized("x", [node.batch(), *draw_window(node, pooling=True).image, node.size("channels", 65)])


@generator_except({"kernel_shape=omitted": "the schema has it as optional, but no input tells the window's size"})
def MaxpoolWithMask(node: NodeBuilder) -> None:
    node.option("storage_order", 1, p=0.1)
    image = draw_window(node, pooling=True).image
    batch, channels = node.batch(), node.size("channels", 5, tile=16)
    node.floats("X", [batch, channels, *image])
    planes = node.usually("masks", [1, 1], [batch, channels], [1, channels], p=0.25)
    rng = node.rng("M")
    if node.sometimes("the mask has holes", p=0.15):
        mask = rng.random([*planes, *image]) < 0.7
    else:  # the image fills a corner of its frame
        mask = np.ones([*planes, *image], bool)
        for position, size in zip(np.indices(image), image):
            mask &= position < rng.integers(size // 2 + 1, size + 1, [*planes, *[1] * len(image)])
    node.input("M", mask, [*planes, *image])
