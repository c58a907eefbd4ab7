"""Convolutions: fused, channels-last, quantized and transposed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from backends.oracle.core.bounded import Bounded, bilinear, matmul
from backends.oracle.core.context import Diagnosis, defect
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import clip, concatenate, einsum, stored, tanh, where
from backends.oracle.core.layers import biased
from backends.oracle.core.nonlinear import BY_NAME, hard_sigmoid, silu
from backends.oracle.core.quantization import centered, integer_matmul, quantize
from backends.oracle.core.requantization import scalar
from backends.oracle.core.running_sums import blocks
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.core.windows import (
    Windows,
    check_image,
    check_spans,
    check_windows,
    per_axis,
    same_padding,
    windows,
)
from backends.oracle.quantized import check_per_tensor
from generators.dtypes import Array
from generators.errors import InputError

RETURNS_Z = Diagnosis("returns `Z` unchanged")
REPEATS_Z = Diagnosis("adds the first pixel of `Z` to every pixel")
ACTIVATES_Z = Diagnosis("returns the activation of `Z` alone")
QUARTER_OFFSET = Diagnosis("reads channels at a quarter of their offset")
UNSCALED_BIAS = Diagnosis("`B` is added without its scale")
_TAPS_AT_ONCE = 1 << 20  # the patches hold the input once for each tap, so they are made a stretch at a time


def _pixels(x: Array, group: int) -> Array:
    """(batch, group, pixels, channels of a group), with a last pixel of zeros that stands for the padding."""
    (batch, channels), count = x.shape[:2], math.prod(x.shape[2:])
    pixels = np.zeros((batch, group, count + 1, channels // group))
    pixels[:, :, :-1] = x.reshape(batch, group, channels // group, count).swapaxes(2, 3)
    return pixels


def _patches(X: Bounded, sliding: Windows, group: int, weights: int) -> Iterator[Bounded]:
    """(batch, group, windows, taps * channels of a group), for one stretch of windows after another.

    A stretch is no smaller than the weights, since each goes through those again.
    """
    arrays = [_pixels(array, group) for array in ((X.value,) if X.is_exact else (X.value, X.radius))]
    index = np.where(sliding.inside, sliding.index, -1)
    (count, taps), (batch, channels) = index.shape, X.shape[:2]
    step = max(max(_TAPS_AT_ONCE, weights) // max(batch * channels * taps, 1), 1)
    for first in range(0, max(count, 1), step):
        stretch = index[first : first + step]
        shape = batch, group, len(stretch), taps * channels // group
        yield Bounded(*(array.take(stretch, 2).reshape(shape) for array in arrays))


def _filters(w: Array, group: int) -> Array:
    """(group, taps * channels of a group, filters of a group)"""
    return np.moveaxis(w, 1, -1).reshape(group, len(w) // group, math.prod(w.shape[1:])).swapaxes(1, 2)


def _ungrouped(y: Bounded, sliding: Windows) -> Bounded:
    """(batch, group, windows, filters of a group) to channels-last"""
    batch, group, _, filters = y.shape
    return y.swapaxes(1, 2).reshape(batch, *sliding.shape, group * filters)


def convolve(
    X: Bounded, W: Bounded, B: Bounded | None, *, group: int = 1, kernel_shape: Sequence[int] = (), **geometry: Any
) -> Bounded:
    """ONNX's Conv, but with a channels-last result."""
    sliding = windows(X.shape[2:], kernel_shape or W.shape[2:], **geometry)
    filters = W.rearranged(lambda w: _filters(w, group))
    # The patches go tap by tap. A kernel that works on channels-first data goes channel by channel.
    taps = math.prod(W.shape[2:])
    by_channel = [np.arange(filters.shape[1]).reshape(taps, -1).T.ravel()] if taps > 1 else []
    parts = [matmul(patches, filters, *by_channel) for patches in _patches(X, sliding, group, W.size)]
    Y = concatenate(parts, 2)
    if len(parts) > 1 and not W.is_exact:  # the stretches share the weights' errors
        Y.random_error = None
    return _biased(_ungrouped(Y, sliding), B, W.size // max(len(W), 1))


def convolve_integers(
    x: Array,
    x_zero: Array,
    w: Array,
    w_zero: Array,
    *,
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    **geometry: Any,
) -> Bounded:
    """ONNX's ConvInteger, but with a channels-last result."""
    sliding = windows(x.shape[2:], kernel_shape or w.shape[2:], **geometry)
    stretches = _patches(Bounded(centered(x, x_zero)), sliding, group, w.size)
    w_zeros = np.broadcast_to(w_zero.ravel(), len(w)).reshape(group, 1, len(w) // group)
    parts = [integer_matmul(patches, x_zero, _filters(w, group), w_zeros) for patches in stretches]
    return _ungrouped(concatenate(parts, 2), sliding)


def transposed_size(X: Bounded, W: Bounded, strides: Array, dilations: Array) -> Array:
    """How far the filters of a transposed convolution reach along each axis."""
    return np.asarray((np.array(X.shape[2:]) - 1) * strides + (np.array(W.shape[2:]) - 1) * dilations + 1)


def convolve_transposed(
    X: Bounded, W: Bounded, B: Bounded | None, size: Array, pads: Array, group: int, strides: Array, dilations: Array
) -> Bounded:
    """Each input pixel adds its filter to the window that a convolution would have read it from.

    `size` is that of the output before `pads`, with a row for the starts and one for the ends, are cut off.
    """
    (batch, channels, *image), (_, filters, *kernel) = X.shape, W.shape

    taps = list(np.ndindex(*kernel))

    def spread(x: Array, w: Array, of_taps: slice = np.s_[:], of_channels: slice = np.s_[:]) -> Array:
        x = x.reshape(batch, group, channels // group, math.prod(image))[:, :, of_channels]
        w = w.reshape(group, channels // group, filters, len(taps))[:, of_channels, :, of_taps]
        y = np.zeros((batch, group * filters, *size))
        for of_tap, tap in zip(w.transpose(3, 0, 2, 1).copy(), taps[of_taps]):
            first = np.array(tap) * dilations
            reached: Any = ..., *map(slice, first, first + strides * image, strides)
            y[reached] += (of_tap @ x).reshape(*y.shape[:2], *image)
        return y

    def by_tap(x: Array, w: Array) -> Iterator[Array]:
        return (spread(x, w, of_taps=block) for block in blocks(len(taps)))

    def by_channel(x: Array, w: Array) -> Iterator[Array]:
        return (spread(x, w, of_channels=block) for block in blocks(channels // group))

    terms = channels // group * len(taps)
    Y = bilinear(spread, X, W, terms, [by_tap, by_channel])[(..., *map(slice, pads[0], size - pads[1]))]
    return _biased(Y.moveaxis(1, -1), B, terms).moveaxis(-1, 1)


def _biased(Y: Bounded, B: Bounded | None, terms: int) -> Bounded:
    return Y if B is None else stored(biased(Y, B, terms))


def _activated(Y: Bounded, Z: Bounded | None, W: Bounded, activation: str, parameters: Sequence[float]) -> Bounded:
    if Z is not None and defect(RETURNS_Z):
        return Z
    Y = Z if Z is not None and activation and defect(ACTIVATES_Z) else _biased(Y, Z, W.size // max(len(W), 1))
    if not activation:
        return Y
    if activation == "Clip":
        return clip(Y, *parameters)
    if activation == "Silu":
        return silu(Y)
    if activation == "HardSwish":
        return Y * hard_sigmoid(Y, 1 / 6, 0.5)
    if activation not in BY_NAME:
        raise InputError(f"the oracle knows no activation {activation!r}")
    function, count = BY_NAME[activation]
    return function(Y, *parameters[:count])


def _check_kernel(node: Validity) -> None:
    node.require("len(kernel) == spatial_axes")
    if "kernel_shape" in node.case.attributes:
        stated, kernel = list(node.kernel_shape), list(node.kernel)
        node.check(stated == kernel, f"`kernel_shape` must be that of the weights, {kernel}, not {stated}")


def _check_convolution(
    node: Validity, x: str, w: str, *, channels_last: bool, filter_channels_last: bool = False
) -> None:
    check_image(node, x, channels_last)
    node.require("group >= 1", "channels % group == 0")
    node.shape(
        w, "filters, *kernel, channels // group" if filter_channels_last else "filters, channels // group, *kernel"
    )
    node.require("filters % group == 0")
    _check_kernel(node)
    node.shape("B", "filters")
    check_windows(node, node.kernel)
    node.computes(node.batch, node.filters, *node.output)


@validity_of("FusedConv", "NhwcFusedConv")
def _fused_conv(node: Validity) -> None:
    channels_last = node.case.op == "NhwcFusedConv"
    _check_convolution(node, "X", "W", channels_last=channels_last)
    node.shape("Z", "batch, *output, filters" if channels_last else "batch, filters, *output")
    count, given = 0, len(node.activation_params)
    if node.activation == "Clip":
        count = 2
    elif node.activation in BY_NAME and "activation_params" in node.case.attributes:  # or their defaults apply
        count = BY_NAME[node.activation][1]
    node.check(count in (0, given), f"`activation_params` of {node.activation} must be {count} long, not {given}")


@formula
def FusedConv(
    X: Bounded,
    W: Bounded,
    B: Bounded | None,
    Z: Bounded | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Bounded:
    channels = np.arange(X.shape[1])
    if len(channels) > 3 and len(channels) % 3 == 0 and defect(QUARTER_OFFSET):
        X = X[:, (channels - channels % 3) // 4 + channels % 3]
    return _activated(convolve(X, W, B, **attributes).moveaxis(-1, 1), Z, W, activation, activation_params)


@formula
def NhwcFusedConv(
    X: Bounded,
    W: Bounded,
    B: Bounded | None,
    Z: Bounded | None,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    **attributes: Any,
) -> Bounded:
    if Z is not None and defect(REPEATS_Z):
        Z = Z[:, *[slice(1)] * (Z.ndim - 2)]
    return _activated(convolve(X.moveaxis(-1, 1), W, B, **attributes), Z, W, activation, activation_params)


@validity_of("NhwcConv")
def _nhwc_conv(node: Validity) -> None:
    _check_convolution(node, "X", "W", channels_last=True, filter_channels_last=True)


@formula
def NhwcConv(X: Bounded, W: Bounded, B: Bounded | None, **attributes: Any) -> Bounded:
    return convolve(X.moveaxis(-1, 1), W.moveaxis(-1, 1), B, **attributes)


@validity_of("QLinearConv")
def _qlinear_conv(node: Validity) -> None:
    _check_convolution(node, "x", "w", channels_last=node.channels_last)
    check_per_tensor(node, "x", "y")
    node.shape("w_scale", "", "1", "filters")
    node.shape("w_zero_point", "", "1", "filters")
    node.computes(node["w"].size)


@formula
def QLinearConv(
    x: Array,
    x_scale: Bounded,
    x_zero_point: Array,
    w: Array,
    w_scale: Bounded,
    w_zero_point: Array,
    y_scale: Bounded,
    y_zero_point: Array,
    B: Array | None,
    *,
    channels_last: int = 0,
    **geometry: Any,
) -> Bounded:
    x = np.moveaxis(x, -1, 1) if channels_last else x
    sums = convolve_integers(x, x_zero_point.reshape(()), w, w_zero_point, **geometry)
    scale = x_scale.reshape() * w_scale.reshape(-1)
    y = sums * scale + B if B is not None and defect(UNSCALED_BIAS) else (sums if B is None else sums + B) * scale
    y = quantize(y, y_scale.reshape(), scalar(y_zero_point), y_zero_point.dtype)
    return y if channels_last else y.moveaxis(-1, 1)


@validity_of("ConvTransposeWithDynamicPads")
def _conv_transpose(node: Validity) -> None:
    check_image(node, "X", channels_last=False)
    node.require("min(image) >= 1", "group >= 1", "channels % group == 0")
    node.shape("W", "channels, filters_of_a_group, *kernel")
    _check_kernel(node)
    node.shape("B", "group * filters_of_a_group")
    node.shape("Pads", "2 * spatial_axes")
    node.within("Pads", 0)
    spans, strides = check_spans(node, node.kernel), per_axis(node, "strides", 1)
    extras, dilations = per_axis(node, "output_padding", 0), per_axis(node, "dilations", 1)
    node.check(
        all(extra < max(steps) for extra, *steps in zip(extras, strides, dilations)),
        f"`output_padding` must be less than the stride or the dilation, not {extras}",
    )
    full = [(n - 1) * stride + span + extra for n, stride, span, extra in zip(node.image, strides, spans, extras)]
    if node.has("Pads") and not node.auto_pad.startswith("SAME"):
        pads = node["Pads"].tolist()
        node.check(node.auto_pad != "VALID" or not any(pads), f"`Pads` must be 0 if `auto_pad` is VALID, not {pads}")
        remains = all(before + after < size for before, after, size in zip(pads, pads[len(full) :], full))
        node.check(remains, f"`Pads` must leave some of the output of {full}, and holds {pads}")
    node.computes(max(node.batch * node.group * node.filters_of_a_group, 1), *full)
    node.computes(*(size - span + 1 for size, span in zip(full, spans)), *node.kernel)


@formula
def ConvTransposeWithDynamicPads(
    X: Bounded,
    W: Bounded,
    Pads: Array | None,
    B: Bounded | None,
    *,
    auto_pad: str = "NOTSET",
    group: int = 1,
    kernel_shape: Sequence[int] = (),
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_padding: Sequence[int] = (),
) -> Bounded:
    image, rank = X.shape[2:], X.ndim - 2
    stride, dilation = (np.array(steps or [1] * rank) for steps in (strides, dilations))
    size = transposed_size(X, W, stride, dilation) + (output_padding or 0)
    pads = np.zeros((2, rank), int) if Pads is None or auto_pad not in ("", "NOTSET") else Pads.reshape(2, rank)
    if auto_pad.startswith("SAME"):
        pads = np.transpose([same_padding(max(total, 0), auto_pad) for total in size - image * stride])
    return convolve_transposed(X, W, B, size, pads, group, stride, dilation)


@validity_of("WordConvEmbedding")
def _word_conv_embedding(node: Validity) -> None:
    # ONNX Runtime takes a size of -1 as not stated.
    node.let(**{name: None for name, size in node.case.attributes.items() if size == -1})
    node.shape("Sequence", "words, word_length")
    node.shape("W", "embedding_size, 1, conv_window_size, char_embedding_size")
    node.shape("B", "embedding_size")
    node.shape("C", "alphabet, char_embedding_size")
    node.require("1 <= conv_window_size <= word_length")
    node.within("Sequence", 0, node.alphabet - 1)
    windows_of_a_word = node.word_length - node.conv_window_size + 1
    node.computes(node.words, windows_of_a_word, node.conv_window_size * node.char_embedding_size + node.embedding_size)


@formula
def WordConvEmbedding(Sequence: Array, W: Bounded, B: Bounded, C: Bounded, **sizes: int) -> Output:
    """The attributes only repeat sizes of W."""
    window = W.shape[2]
    starts = np.arange(Sequence.shape[1] - window + 1)
    features = tanh(einsum("nskc,fkc->nsf", C[Sequence[:, starts[:, None] + np.arange(window)]], W[:, 0]) + B)
    lengths = np.count_nonzero(Sequence > 0, axis=1)[:, None]
    in_word = starts + window <= np.maximum(lengths, window)
    return Output(where(in_word[..., None], features, -np.inf).max(1), open=Sequence[:, :1] <= 0)
