"""The sliding windows of convolutions and poolings, as ONNX's Conv and MaxPool lay them out."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from backends.oracle.core.context import Diagnosis, Reading, defect, reading
from backends.oracle.core.validity import Validity
from generators.dtypes import Array

NO_NEGATIVE_PADDING = Reading("SAME padding is at least 0")
NEGATIVE_PADDING = Reading("SAME padding can be negative")
DROPS_OUTSIDE_WINDOW = Reading("drops a last window that starts past the input")
KEEPS_OUTSIDE_WINDOW = Reading("keeps a last window that starts past the input", changes_shapes=True)
AUTO_PAD_ROUNDS_DOWN = Reading("`auto_pad` overrides `ceil_mode`")
AUTO_PAD_ROUNDS_UP = Reading("`ceil_mode` applies under `auto_pad` too", changes_shapes=True)
PADS_WITHOUT_DILATIONS = Diagnosis("SAME padding ignores `dilations`")
_BYTES_PER_TAP = 32  # less than for a result, since taps are only copied


@dataclass(frozen=True)
class Windows:
    """Each array has a row for each window, and a column for each of its taps."""

    shape: tuple[int, ...]  # of the output's spatial axes
    index: Array  # into the flattened image; 0 where the tap is not inside
    inside: Array
    inside_padding: Array  # false only where `ceil_mode` lets a window reach past the padding

    @property
    def empty(self) -> Array:
        """Which windows hold no input, in the output's spatial shape."""
        return np.reshape(~self.inside.any(-1), self.shape)

    def gather(self, x: Array, fill: Array | float = 0) -> Array:
        """(batch, channels, *image) to (batch, channels, windows, taps)"""
        flat = x.reshape(*x.shape[:2], math.prod(x.shape[2:]))
        if not flat.shape[-1]:  # the windows hold only padding
            flat = np.zeros((*x.shape[:2], 1), x.dtype)
        return np.where(self.inside, flat[..., self.index], fill)


def same_padding(total: int, auto_pad: str) -> tuple[int, int]:
    half = math.trunc(total / 2) if auto_pad == "SAME_UPPER" else math.trunc((total + 1) / 2)
    return half, total - half


def _window_count(size: int, span: int, stride: int, before: int, after: int, is_auto: bool, ceil_mode: int) -> int:
    whole, rest = divmod(before + size + after - span, stride)
    if not ceil_mode or not rest:
        return whole + 1
    if is_auto and reading(AUTO_PAD_ROUNDS_DOWN, AUTO_PAD_ROUNDS_UP) == AUTO_PAD_ROUNDS_DOWN:
        return whole + 1
    starts_outside = (whole + 1) * stride >= before + size
    if starts_outside and reading(DROPS_OUTSIDE_WINDOW, KEEPS_OUTSIDE_WINDOW) == DROPS_OUTSIDE_WINDOW:
        return whole + 1
    return whole + 2


def windows(
    image: Sequence[int],
    kernel_shape: Sequence[int],
    *,
    auto_pad: str = "NOTSET",
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    ceil_mode: int = 0,
) -> Windows:
    rank = len(image)
    is_auto = auto_pad not in ("", "NOTSET")
    pads = pads if len(pads) and not is_auto else [0] * 2 * rank
    undilated = auto_pad.startswith("SAME") and max(dilations, default=1) > 1 and defect(PADS_WITHOUT_DILATIONS)
    shape: list[int] = []
    index, inside, inside_padding = np.zeros((1, 1), np.int64), np.ones((1, 1), bool), np.ones((1, 1), bool)
    for size, taps, stride, dilation, before, after in zip(
        image, kernel_shape, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:], strict=True
    ):
        span = (taps - 1) * dilation + 1
        if auto_pad.startswith("SAME"):
            total = (math.ceil(size / stride) - 1) * stride + (taps if undilated else span) - size
            if total < 0 and not undilated and reading(NO_NEGATIVE_PADDING, NEGATIVE_PADDING) == NO_NEGATIVE_PADDING:
                total = 0
            before, after = same_padding(total, auto_pad)
        count = _window_count(size, span, stride, before, after, is_auto and not undilated, ceil_mode)
        if undilated and -stride < before + size + after - span < 0:  # C's division rounds towards 0
            count = 1
        shape.append(max(count, 0))
        position = np.arange(shape[-1])[:, None] * stride + np.arange(taps) * dilation - before
        index = _crossed(np.add, index * size, position)
        inside = _crossed(np.logical_and, inside, (position >= 0) & (position < size))
        inside_padding = _crossed(np.logical_and, inside_padding, position < size + after)
    return Windows(tuple(shape), np.where(inside, index, 0), inside, inside_padding)


def _crossed(combine: np.ufunc, earlier: Array, this: Array) -> Array:
    """The windows and taps of the earlier axes, each with each of this axis."""
    both: Array = combine(earlier[:, None, :, None], this[None, :, None, :])
    return both.reshape(len(earlier) * len(this), earlier.shape[1] * this.shape[1])


def check_image(node: Validity, name: str, channels_last: bool) -> None:
    """Names `batch`, `channels`, the sizes of the `image` and their number, `spatial_axes`."""
    node.check(node[name].ndim > 2, f"`{name}` must have at least 3 axes, and has the shape {list(node[name].shape)}")
    node.shape(name, "batch, *image, channels" if channels_last else "batch, channels, *image")
    node.let(spatial_axes=len(node.image))


def per_axis(node: Validity, attribute: str, default: int) -> list[int]:
    """A list with a value for each spatial axis, of which the default is also the least."""
    if attribute not in node.case.attributes:
        return [default] * len(node.image)
    node.require(f"len({attribute}) == spatial_axes")
    node.at_least(default, attribute)
    return list(node.case.attributes[attribute])


def check_spans(node: Validity, kernel: Sequence[int]) -> list[int]:
    """Returns how far a window reaches along each axis."""
    if node.auto_pad:
        node.one_of("auto_pad", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
    node.check(min(kernel) > 0, f"the kernel's sizes must be at least 1, not {list(kernel)}")
    return [(taps - 1) * dilation + 1 for taps, dilation in zip(kernel, per_axis(node, "dilations", 1))]


def check_windows(node: Validity, kernel: Sequence[int]) -> None:
    """Of the image that `check_image` has named. Names the spatial sizes of the `output`."""
    spans, strides = check_spans(node, kernel), per_axis(node, "strides", 1)
    is_auto, rank = node.auto_pad not in ("", "NOTSET"), node.spatial_axes
    if "pads" in node.case.attributes:
        node.check(not is_auto, "`pads` and `auto_pad` exclude each other")
        node.require("len(pads) == 2 * spatial_axes")
        node.at_least(0, "pads")
    if node.auto_pad.startswith("SAME"):
        output = [-(-size // stride) for size, stride in zip(node.image, strides)]
    else:
        pads = node.pads or [0] * 2 * rank
        padded = [before + size + after for before, size, after in zip(pads, node.image, pads[rank:])]
        rounds_up = bool(node.case.attributes.get("ceil_mode"))
        output = [
            (size - span + (stride - 1) * rounds_up) // stride + 1 for size, span, stride in zip(padded, spans, strides)
        ]
        node.check(min(output) > 0, f"the window, which spans {spans}, must fit into the padded image of {padded}")
    node.let(output=tuple(output))
    # Each channel's taps are gathered, and their index is built even for an empty tensor.
    taps = math.prod(max(size, 1) for size in (*output, *kernel))
    node.bytes += _BYTES_PER_TAP * taps * (node.batch * node.channels + 1)
    node.computes(node.batch, node.channels, *output)
