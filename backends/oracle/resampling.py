"""Ops that sample an image at given coordinates."""

from collections.abc import Callable
from itertools import product
from typing import TypeAlias

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import current, dtype_of
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.functions import either, where
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array, is_float

Pixels: TypeAlias = Callable[[Array, Array], Bounded]  # from whole rows and columns; the channels come first


def _linear(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def _cubic(d: Array, a: float = -0.75) -> Array:
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


# The weight by distance, how far it reaches, its steepest slope, and the units of roundoff that computing it costs.
_KERNELS: dict[str, tuple[Callable[[Array], Array], int, float, int]] = {
    "bilinear": (_linear, 1, 1.0, 2),
    "bicubic": (_cubic, 2, 1.35, 24),
}


def _taps(position: Bounded, mode: str) -> tuple[Array, Bounded]:
    """The pixels around each position and their weights, with a spare one on each side for an uncertain position."""
    weight, reach, slope, units = _KERNELS[mode]
    taps = np.floor(position.value)[..., None] + np.arange(-reach, reach + 2)
    distance, radius = np.abs(position.value[..., None] - taps), position.radius[..., None]
    error = np.where(distance <= reach + radius, slope * radius + units * current().arithmetic.unit, 0)
    return taps.astype(np.int64), Bounded(weight(distance), error)


def _interpolated(pixels: Pixels, y: Bounded, x: Bounded, mode: str) -> Bounded:
    (rows, row_weights), (columns, column_weights) = _taps(y, mode), _taps(x, mode)
    around = pixels(rows[..., :, None], columns[..., None, :])
    return ((around * column_weights[..., None, :]).sum(-1) * row_weights).sum(-1)


def _nearest(pixels: Pixels, y: Bounded, x: Bounded, rounding: Callable[[Array], Array]) -> Bounded:
    """Near a tie, either pixel."""
    rows, columns = ([rounding(end).astype(np.int64) for end in position.ends()] for position in (y, x))
    result = pixels(rows[1], columns[1])
    for row, column in product(rows[::2], columns[::2]):
        result = either(result, pixels(row, column))
    return result


def _near_a_non_number(Y: Bounded) -> Array:
    """Whether a NaN or an infinity spoils its neighbours depends on the taps of weight 0 that a kernel reads."""
    return np.asarray(np.isnan(Y.value))


def _padded(index: Array, size: int, padding_mode: str, align_corners: int) -> Array:
    if padding_mode == "reflection":  # about the centres of the outer pixels, or about their edges
        period = max(2 * size - 2, 1) if align_corners else 2 * size
        index = index % period
        index = np.minimum(index, period - index - (0 if align_corners else 1))
    return np.clip(index, 0, size - 1)


def _check_samples(node: Validity, mode: str, *positions: int) -> None:
    node.check(node.height * node.width or 0 in positions, "the images of `X` must have a pixel to sample")
    taps = (2 * _KERNELS[mode][1] + 2) ** 2 if mode in _KERNELS else 1
    node.computes(max(node.channels, 1), *(max(size, 1) for size in positions), taps)


@validity_of("GridSample")
def _grid_sample(node: Validity) -> None:
    node.check(is_float(node["X"].dtype), "`X` must be a float, since the output takes its type")
    node.one_of("mode", "bilinear", "nearest", "bicubic")
    node.one_of("padding_mode", "zeros", "border", "reflection")
    node.one_of("align_corners", 0, 1)
    node.shape("X", "batch, channels, height, width")
    node.shape("Grid", "batch, rows, columns, 2")
    _check_samples(node, node.mode, node.batch, node.rows, node.columns)


@formula
def GridSample(
    X: Bounded, Grid: Bounded, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Output:
    batch, _, height, width = X.shape

    def position(grid: Bounded, size: int) -> Bounded:
        place = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
        if padding_mode != "reflection":
            return place
        # Reflecting a position rounds it, and turns a tie the other way.
        outside = (place.value < 0) | (place.value > size - 1)
        return place.widened(outside * 4 * current().arithmetic.unit * (np.abs(place.value) + size))

    def pixels(rows: Array, columns: Array) -> Bounded:
        images = np.arange(batch).reshape(batch, *[1] * (rows.ndim - 1))
        row, column = (_padded(*axis, padding_mode, align_corners) for axis in ((rows, height), (columns, width)))
        values = X.swapaxes(0, 1)[:, images, row, column]
        return where((row == rows) & (column == columns), values, 0) if padding_mode == "zeros" else values

    y, x = position(Grid[..., 1], height), position(Grid[..., 0], width)
    Y = _nearest(pixels, y, x, np.rint) if mode == "nearest" else _interpolated(pixels, y, x, mode)
    return Output(Y.swapaxes(0, 1), _near_a_non_number(Y.swapaxes(0, 1)), dtype_of("X"))


def _spaced(start: Bounded, end: Bounded, count: int, size: int) -> Bounded:
    """(boxes, count) positions, of which the first and the last are the corners themselves."""
    if count == 1:
        return ((start + end) / 2 * (size - 1))[:, None]
    positions = (start * (size - 1))[:, None] + ((end - start) * (size - 1) / (count - 1))[:, None] * np.arange(count)
    positions[:, -1] = end * (size - 1)
    return positions


def _within(position: Bounded, size: int) -> tuple[Array, Array]:
    """Whether a position is in the image, and whether rounding could decide otherwise."""
    low, inside, high = ((end >= 0) & (end <= size - 1) for end in position.ends())
    return inside, (low != inside) | (high != inside)


@validity_of("CropAndResize")
def _crop_and_resize(node: Validity) -> None:
    node.let(mode=node.mode.lower())  # as in ONNX Runtime
    node.one_of("mode", "bilinear", "nearest")
    node.shape("X", "batch, channels, height, width")
    node.shape("rois", "boxes, 4")
    node.shape("batch_indices", "boxes")
    node.within("batch_indices", 0, node.batch - 1)
    node.shape("crop_size", "2")
    node.within("crop_size", 1)
    _check_samples(node, node.mode, node.boxes, *node["crop_size"].tolist())


@formula
def CropAndResize(
    X: Bounded,
    rois: Bounded,
    batch_indices: Array,
    crop_size: Array,
    *,
    mode: str = "bilinear",
    extrapolation_value: float = 0.0,
) -> Output:
    height, width = X.shape[2:]

    def pixels(rows: Array, columns: Array) -> Bounded:
        images = batch_indices.reshape(len(batch_indices), *[1] * (rows.ndim - 1))
        return X.swapaxes(0, 1)[:, images, np.clip(rows, 0, height - 1), np.clip(columns, 0, width - 1)]

    y = _spaced(rois[:, 0], rois[:, 2], int(crop_size[0]), height)[:, :, None]
    x = _spaced(rois[:, 1], rois[:, 3], int(crop_size[1]), width)[:, None, :]
    if mode.lower() == "nearest":
        sampled = _nearest(pixels, y, x, lambda position: np.floor(position + 0.5))
    else:
        sampled = _interpolated(pixels, y, x, mode.lower())
    (y_inside, y_unsure), (x_inside, x_unsure) = _within(y, height), _within(x, width)
    inside, unsure = y_inside & x_inside, (y_unsure | x_unsure) & (y_inside | y_unsure) & (x_inside | x_unsure)
    Y = either(where(inside, sampled, extrapolation_value), where(inside, extrapolation_value, sampled), unsure)
    return Output(Y.swapaxes(0, 1), _near_a_non_number(Y.swapaxes(0, 1)))
