"""Draws the sliding window of a convolution or a pooling, and an image that it fits."""

from dataclasses import dataclass

from generators.builder import NodeBuilder
from generators.choices import Free

_LONGEST_SIDE = {1: 33, 2: 9, 3: 4}  # by the number of spatial axes


@dataclass(frozen=True)
class Window:
    kernel: list[int]
    image: list[int]  # the spatial sizes of the input
    output: list[int]  # and of the output, without `ceil_mode`


def spatial_rank(node: NodeBuilder) -> int:
    return node.usually("spatial axes", 2, 1, 3, 1, p=0.35)


def per_axis(node: NodeBuilder, name: str, rank: int, *options: int, p: float) -> list[int]:
    """Ordinarily the first option on every axis; else one option for all, or one for each."""
    form = node.usually(name, "ordinary", "alike", "unlike", p=p)
    if form == "unlike":
        return [node.one_of(f"{name} on axis {axis}", *options) for axis in range(rank)]
    return [options[0] if form == "ordinary" else node.one_of(f"{name} on all axes", *options[1:])] * rank


def steps(node: NodeBuilder, name: str, rank: int, p: float) -> list[int]:
    """Draw and set `strides` or `dilations`."""
    if name not in node.schema.attributes:
        return [1] * rank
    values = per_axis(node, name, rank, 1, 2, 3, 2, p=p)
    node.attribute(name, values, default=[1] * rank)
    return values


def draw_pads(node: NodeBuilder, most: list[int]) -> list[int]:
    """At the beginning of each axis, then at the end of each."""
    form = node.usually("pads", "none", "half", "half", "any", p=0.6)
    if form == "any":
        return [node.one_of(f"pad {side}", *range(limit + 1)) for side, limit in enumerate(most * 2)]
    return [(limit + 1) // 2 if form == "half" else 0 for limit in most] * 2


def draw_window(node: NodeBuilder, *, pooling: bool) -> Window:
    """Set `kernel_shape`, `strides`, `dilations`, `auto_pad` and `pads`."""
    rank = spatial_rank(node)
    sizes = (2, 3, 3, 1, 4) if pooling else (3, 1, 1, 2, *((5, 1, 2, 7) if rank < 3 else (2,)))
    kernel = per_axis(node, "kernel", rank, *sizes, p=0.6)
    node.attribute("kernel_shape", kernel, default=None if pooling else kernel)
    strides, dilations = steps(node, "strides", rank, p=0.6 if pooling else 0.4), steps(node, "dilations", rank, p=0.2)
    spans = [(size - 1) * dilation + 1 for size, dilation in zip(kernel, dilations)]
    auto_pad = node.option("auto_pad", "SAME_UPPER", "SAME_LOWER", "VALID")
    pads = [0] * 2 * rank
    if auto_pad == "NOTSET":
        # A window that holds nothing but padding has no maximum or mean.
        pads = draw_pads(node, [size - 1 for size in kernel] if pooling else [span - span % 2 for span in spans])
        node.attribute("pads", pads, default=[0] * 2 * rank)
    covers_image = node.sometimes("the window covers the image", p=0.08)
    image: list[int] = []
    output: list[int] = []
    for axis, (span, stride) in enumerate(zip(spans, strides)):
        padding = pads[axis] + pads[rank + axis]
        room = 0 if covers_image else node.length(f"room on axis {axis}", _LONGEST_SIDE[rank])
        size = max(span - padding, 1) + int(room)
        image.append(Free(size))
        output.append(Free(-(-size // stride) if "SAME" in auto_pad else (size + padding - span) // stride + 1))
    return Window(kernel, image, output)


def laid_out(batch: int, channels: int, spatial: list[int], channels_last: bool) -> list[int]:
    return [batch, *spatial, channels] if channels_last else [batch, channels, *spatial]
