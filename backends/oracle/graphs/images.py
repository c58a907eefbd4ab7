"""The standard convolutions and poolings."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from backends.oracle.convolution import convolve, convolve_transposed, transposed_size
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, accumulated
from backends.oracle.core.context import values_only
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import biased
from backends.oracle.core.windows import Windows, same_padding, windows
from backends.oracle.graphs.indexing import ScatterElements
from backends.oracle.graphs.normalization import norm
from backends.oracle.graphs.standard import Values, exact, in_integers, numbers, require, standard, undefined_where
from backends.oracle.resampling import interpolated
from generators.dtypes import Array, DType
from generators.errors import Invalid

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


def _sampled(image: Bounded, positions: Sequence[Bounded]) -> Bounded:
    """Linear samples of (channels, *image), around which lie zeros."""

    def pixels(*places: Array) -> Bounded:
        within = [place.clip(0, size - 1) for place, size in zip(places, image.shape[1:])]
        return f.where(functools.reduce(np.logical_and, map(np.equal, within, places)), image[:, *within], 0)

    is_lost = ~np.asarray(np.isfinite([position.value for position in positions]).all(0))
    return undefined_where(is_lost, interpolated(pixels, positions, "bilinear"))


@standard
def DeformConv(
    x: Bounded,
    w: Bounded,
    offset: Bounded,
    bias: Bounded | None = None,
    mask: Bounded | None = None,
    *,
    group: int = 1,
    offset_group: int = 1,
    kernel_shape: Sequence[int] = (),
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
) -> Bounded:
    """A convolution whose taps are each moved by an offset and scaled by the mask."""
    (batch, channels, *image), kernel = x.shape, w.shape[2:]
    shape = windows(image, kernel, pads=pads, strides=strides, dilations=dilations).shape
    rank, taps, count = len(image), math.prod(kernel), math.prod(shape)
    stride, dilation = (np.array(steps or [1] * rank)[:, None] for steps in (strides, dilations))
    origins = np.indices(shape).reshape(rank, count) * stride - np.array(pads[:rank] or [0] * rank)[:, None]
    unmoved = origins + np.indices(kernel).reshape(rank, taps).T[..., None] * dilation
    positions = offset.reshape(batch, offset_group, taps, rank, count) + unmoved
    images = x.reshape(batch, offset_group, channels // offset_group, *image)
    columns = f.zeros(*images.shape[:3], taps, count)
    for n, part, tap in np.ndindex(batch, offset_group, taps):
        columns[n, part, :, tap] = _sampled(images[n, part], list(positions[n, part, tap]))
    if mask is not None:
        columns = f.stored(columns) * mask.reshape(batch, offset_group, 1, taps, count)
    terms = channels // group * taps
    y = w.reshape(group, len(w) // group, terms) @ f.stored(columns).reshape(batch, group, terms, count)
    return biased(y.reshape(batch, len(w), *shape).moveaxis(1, -1), bias, terms).moveaxis(-1, 1)


@standard
def Col2Im(x: Values, image_shape: Array, block_shape: Array, **geometry: Any) -> Bounded | Output:
    """Each column is added to the window that a convolution would have read it from."""
    image = image_shape.tolist()
    sliding = windows(image, block_shape.tolist(), **geometry)
    count, taps = sliding.index.shape
    batch, channels = len(x), x.shape[1] // taps
    if x.shape != (batch, channels * taps, count):
        raise Invalid(f"Col2Im needs a row for each of {taps} taps of each channel, and {count} columns")

    def folded(columns: Array) -> Array:
        columns = columns.reshape(batch, channels, taps, count)
        y = np.zeros((batch, channels, math.prod(image)), columns.dtype)
        for tap, inside in enumerate(sliding.inside.T):
            y[..., sliding.index[inside, tap]] += columns[:, :, tap, inside]
        return y.reshape(batch, channels, *image)

    if not isinstance(x, Bounded):
        require(x.dtype.kind in "iu", f"Col2Im of {x.dtype} values")
        return in_integers(folded, x)
    if values_only():
        return Bounded(folded(x.value))
    terms = int(np.bincount(sliding.index[sliding.inside]).max(initial=0))
    return accumulated(folded(x.value), folded(x.radius), folded(np.abs(x.value)), terms)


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


@exact
def MaxUnpool(
    x: Bounded,
    indices: Array,
    output_shape: Array | None = None,
    *,
    kernel_shape: Sequence[int],
    pads: Sequence[int] = (),
    strides: Sequence[int] = (),
    dtypes: Sequence[DType],
) -> Output:
    """The indices count through the whole output. An element that gets different values is open."""
    rank = x.ndim - 2
    cut = np.reshape(pads or [0] * 2 * rank, (2, rank)).sum(0)
    image = (np.array(x.shape[2:]) - 1) * (strides or 1) + kernel_shape - cut
    shape = [*x.shape[:2], *image.tolist()] if output_shape is None else output_shape.tolist()
    if indices.shape != x.shape or (indices < 0).any():
        raise Invalid("MaxUnpool needs an index for each element, and none may be negative")
    y = ScatterElements(f.zeros(math.prod(shape)), indices.ravel(), x.reshape(x.size), dtypes=dtypes)
    return Output(y.values.reshape(*shape), np.reshape(np.asarray(y.open), shape), dtypes[0])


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
