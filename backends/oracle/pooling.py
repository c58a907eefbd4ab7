"""Pooling: quantized, channels-last and masked."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, defect
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.requantization import mean_of, real, requantized
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.core.windows import check_image, check_windows, per_axis, windows
from backends.oracle.quantized import check_per_tensor
from generators.dtypes import Array

COUNTS_PAST_PADDING = Diagnosis("counts what lies past the padding")
WRONG_MASK_OFFSET = Diagnosis("reads a channel's mask from the wrong offset")


def _check_pooling(node: Validity, name: str, channels_last: bool) -> None:
    check_image(node, name, channels_last)
    node.check(node.kernel_shape, "`kernel_shape` must be given")
    check_windows(node, per_axis(node, "kernel_shape", 1))


@validity_of("QLinearAveragePool")
def _qlinear_average_pool(node: Validity) -> None:
    check_per_tensor(node, "x", "y")
    _check_pooling(node, "X", node.channels_last)
    node.computes(node["X"].size)


@formula
def QLinearAveragePool(
    X: Array,
    x_scale: Bounded,
    x_zero_point: Array | None,
    y_scale: Bounded,
    y_zero_point: Array | None,
    *,
    channels_last: int = 0,
    count_include_pad: int = 0,
    **geometry: Any,
) -> Output:
    x = real(np.moveaxis(X, -1, 1) if channels_last else X, x_scale, x_zero_point)
    sliding = windows(x.shape[2:], **geometry)
    counted = sliding.inside_padding if count_include_pad else sliding.inside
    if count_include_pad and not counted.all() and defect(COUNTS_PAST_PADDING):
        counted = np.ones_like(counted)
    mean = mean_of(x.rearranged(sliding.gather), counted.sum(-1)).reshape(*x.shape[:2], *sliding.shape)
    Y = requantized(mean, y_scale, y_zero_point, X.dtype)
    return Output(Y.moveaxis(1, -1), open=sliding.empty[..., None]) if channels_last else Output(Y, open=sliding.empty)


@validity_of("QLinearGlobalAveragePool")
def _qlinear_global_average_pool(node: Validity) -> None:
    check_per_tensor(node, "x", "y")
    check_image(node, "X", node.channels_last)
    node.computes(node["X"].size)


@formula
def QLinearGlobalAveragePool(
    X: Array, x_scale: Bounded, x_zero_point: Array, y_scale: Bounded, y_zero_point: Array, *, channels_last: int = 0
) -> Output:
    axes = tuple(range(1, X.ndim - 1) if channels_last else range(2, X.ndim))
    count = math.prod(X.shape[axis] for axis in axes)
    mean = mean_of(real(X, x_scale, x_zero_point), count, axes, keepdims=True)
    return Output(requantized(mean, y_scale, y_zero_point, X.dtype), open=count == 0)


@validity_of("NhwcMaxPool")
def _nhwc_max_pool(node: Validity) -> None:
    _check_pooling(node, "x", channels_last=True)


@formula
def NhwcMaxPool(x: Array, **geometry: Any) -> Output:
    batch, *image, channels = x.shape
    sliding = windows(image, **geometry)
    y = sliding.gather(np.moveaxis(x, -1, 1), np.iinfo(x.dtype).min).max(-1).reshape(batch, channels, *sliding.shape)
    return Output(np.moveaxis(y, 1, -1), open=sliding.empty[..., None])


def _mask_of_each_plane(M: Array, planes: int) -> Array:
    masks, pixels = math.prod(M.shape[:2]), math.prod(M.shape[2:])
    starts = np.arange(planes) * pixels
    starts %= max(masks if defect(WRONG_MASK_OFFSET) else masks * pixels, 1)
    return np.asarray(M.ravel()[starts[:, None] + np.arange(pixels)] != 0)


@validity_of("MaxpoolWithMask")
def _maxpool_with_mask(node: Validity) -> None:
    node.one_of("storage_order", 0, 1)
    _check_pooling(node, "X", channels_last=False)
    node.shape("M", "_, _, *image")
    node.check(node["M"].size or not node["X"].size, "`M` must hold a mask")


@formula
def MaxpoolWithMask(
    X: Bounded, M: Array, *, kernel_shape: Sequence[int], storage_order: int = 0, **geometry: Any
) -> Output:
    """`storage_order` is about indices, which this op does not return."""
    sliding = windows(X.shape[2:], kernel_shape, **geometry)
    mask = _mask_of_each_plane(M, math.prod(X.shape[:2])).reshape(X.shape)
    values, shown = sliding.gather(X.value, -np.inf), sliding.gather(mask, True)
    Y = np.where(shown, values, -np.inf).max(-1)
    # Where it matters, these are open: what follows a masked pixel in a window's row, and a masked first pixel.
    rows = shown.reshape(*shown.shape[:-1], math.prod(kernel_shape[:-1]), kernel_shape[-1])
    surely = np.where(np.logical_and.accumulate(rows, -1).reshape(shown.shape), values, -np.inf).max(-1)
    possibly = np.where(shown | (sliding.index == 0), values, -np.inf).max(-1)
    shape = (*X.shape[:2], *sliding.shape)
    return Output(Bounded(Y.reshape(shape)), open=((surely != possibly) | (-np.inf == Y)).reshape(shape))
