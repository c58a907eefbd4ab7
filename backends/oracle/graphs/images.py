"""The standard convolutions and poolings."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from backends.oracle.convolution import convolve, convolve_transposed, transposed_size
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output
from backends.oracle.core.windows import Windows, same_padding, windows
from backends.oracle.graphs.normalization import norm
from backends.oracle.graphs.standard import Values, exact, numbers, require, standard, undefined_where

_TAPS_AT_ONCE = 1 << 20


@standard
def Conv(x: Bounded, w: Bounded, bias: Bounded | None = None, **geometry: Any) -> Bounded:
    return convolve(x, w, bias, **geometry).moveaxis(-1, 1)


@standard
def ConvTranspose(
    x: Bounded,
    w: Bounded,
    bias: Bounded | None = None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
    output_shape: Sequence[int] = (),
    opset: int,
) -> Bounded:
    rank = x.ndim - 2
    stride, dilation = (np.array(steps or [1] * rank) for steps in (strides, dilations))
    size = transposed_size(x, w, stride, dilation) + (output_padding or 0)
    cut = np.reshape(pads if pads and auto_pad in ("", "NOTSET") else [0] * 2 * rank, (2, rank))
    if output_shape or auto_pad.startswith("SAME"):
        totals = size - (output_shape[-rank:] if output_shape else x.shape[2:] * stride)
        # An output a little larger than the filters reach is extended at its end, as by `output_padding`.
        require((totals > -stride if output_shape else totals >= 0).all(), "ConvTranspose with negative padding")
        size, totals = size - totals.clip(max=0), totals.clip(0)
        require(opset >= 11 or not (totals % 2).any(), "ConvTranspose with uneven padding before opset 11")
        cut = np.transpose([same_padding(total, auto_pad) for total in totals])
    return convolve_transposed(x, w, bias, size, cut, group, stride, dilation)


def _pooled(x: Bounded, sliding: Windows, pool: Callable[[Bounded], Bounded]) -> Bounded:
    """`pool` takes (1, channels, *image) to (1, channels, windows). It gets a few channels at a time."""
    channels, step = math.prod(x.shape[:2]), max(_TAPS_AT_ONCE // max(sliding.index.size, 1), 1)
    images = x.reshape(1, channels, *x.shape[2:])
    parts = [pool(images[:, first : first + step]) for first in range(0, max(channels, 1), step)]
    return f.concatenate(parts, 1).reshape(*x.shape[:2], *sliding.shape)


@exact
def MaxPool(
    x: Values, *, storage_order: int = 0, outputs: Sequence[bool], **geometry: Any
) -> Bounded | tuple[Bounded, Output]:
    """An index is open where another element of the window could be as large."""
    x, sliding = numbers(x), windows(x.shape[2:], **geometry)

    def taps(part: Bounded) -> Bounded:
        return Bounded(sliding.gather(part.value, -np.inf), None if part.is_exact else sliding.gather(part.radius))

    def place(part: Bounded) -> Bounded:
        low, values, high = taps(part).ends()
        is_alone = (high >= low.max(-1, keepdims=True)).sum(-1) == 1
        return Bounded(sliding.index[np.arange(values.shape[2]), values.argmax(-1)], ~is_alone)

    y = undefined_where(sliding.empty, _pooled(x, sliding, lambda part: taps(part).max(-1)))
    if not any(outputs[1:]):
        return y
    places, image = _pooled(x, sliding, place), x.shape[2:]
    index = places.value.astype(np.int64)
    if storage_order:
        index = np.asarray(np.ravel_multi_index(np.unravel_index(index, image), image, order="F"))
    starts = np.arange(math.prod(x.shape[:2])).reshape(*x.shape[:2], *[1] * len(image)) * math.prod(image)
    return y, Output(starts + index, open=(places.radius > 0) | sliding.empty, dtype=np.int64)


@standard
def AveragePool(x: Bounded, *, count_include_pad: int = 0, **geometry: Any) -> Bounded:
    sliding = windows(x.shape[2:], **geometry)
    counts = (sliding.inside_padding if count_include_pad else sliding.inside).sum(-1)
    return _pooled(x, sliding, lambda part: part.rearranged(sliding.gather).sum(-1) / counts)


@standard
def LpPool(x: Bounded, *, p: float = 2, **geometry: Any) -> Bounded:
    sliding = windows(x.shape[2:], **geometry)
    return _pooled(x, sliding, lambda part: norm(part.rearranged(sliding.gather), p, -1)[..., 0])


@standard
def GlobalAveragePool(x: Bounded) -> Bounded:
    return x.mean(tuple(range(2, x.ndim)), keepdims=True)


@exact
def GlobalMaxPool(x: Bounded) -> Bounded:
    return x.max(tuple(range(2, x.ndim)), keepdims=True)


@standard
def GlobalLpPool(x: Bounded, *, p: float = 2) -> Bounded:
    return norm(x, p, tuple(range(2, x.ndim)))
