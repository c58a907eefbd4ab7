"""Ops that sample an image at given coordinates."""

from collections.abc import Callable, Sequence
from functools import reduce
from itertools import product
from typing import TypeAlias

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import current, dtype_of
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import either, where
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array, is_float

Pixels: TypeAlias = Callable[..., Bounded]  # from a whole position on each spatial axis; the channels come first


def linear_weight(distance: Array) -> Array:
    return np.where(distance < 1, 1 - distance, 0)


def cubic_weight(d: Array, a: float = -0.75) -> Array:
    return np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, np.where(d < 2, a * (((d - 5) * d + 8) * d - 4), 0))


# The weight by distance, how far it reaches, its steepest slope, and the units of roundoff that computing it costs.
_KERNELS: dict[str, tuple[Callable[[Array], Array], int, float, int]] = {
    "bilinear": (linear_weight, 1, 1.0, 2),
    "bicubic": (cubic_weight, 2, 1.35, 24),
}


def _taps(position: Bounded, mode: str) -> tuple[Array, Bounded]:
    """The pixels around each position and their weights, with a spare one on each side for an uncertain position."""
    weight, reach, slope, units = _KERNELS[mode]
    taps = np.floor(position.value)[..., None] + np.arange(-reach, reach + 2)
    distance, radius = np.abs(position.value[..., None] - taps), position.radius[..., None]
    error = np.where(distance <= reach + radius, slope * radius + units * current().arithmetic.unit, 0)
    return taps.astype(np.int64), Bounded(weight(distance), error)


def interpolated(pixels: Pixels, positions: Sequence[Bounded], mode: str) -> Bounded:
    """Each spatial axis gets an axis of taps, and those are summed from the last to the first."""
    places, weights, rank = [], [], len(positions)
    for axis, position in enumerate(positions):
        taps, of_taps = _taps(position, mode)
        places.append(taps[..., *[None] * axis, :, *[None] * (rank - 1 - axis)])
        weights.append(of_taps[..., *[None] * axis, :])
    result = pixels(*places)
    for of_taps in reversed(weights):
        result = (result * of_taps).sum(-1)
    return result


def _nearest(pixels: Pixels, positions: Sequence[Bounded], rounding: Callable[[Array], Array]) -> Bounded:
    """Near a tie, either pixel."""
    ends = [[rounding(end).astype(np.int64) for end in position.ends()] for position in positions]
    result = pixels(*(middle for _, middle, _ in ends))
    for corner in product(*(one[::2] for one in ends)):
        result = either(result, pixels(*corner))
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


def grid_sampled(X: Bounded, grid: Bounded, mode: str, padding_mode: str, align_corners: int) -> Bounded:
    """GridSample over any number of spatial axes. The grid names them from the last to the first."""
    batch, _, *image = X.shape

    def position(grid: Bounded, size: int) -> Bounded:
        place = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
        if padding_mode != "reflection":
            return place
        # Reflecting a position rounds it, and turns a tie the other way.
        outside = (place.value < 0) | (place.value > size - 1)
        return place.widened(outside * 4 * current().arithmetic.unit * (np.abs(place.value) + size))

    def pixels(*places: Array) -> Bounded:
        images = np.arange(batch).reshape(batch, *[1] * (places[0].ndim - 1))
        within = [_padded(place, size, padding_mode, align_corners) for place, size in zip(places, image)]
        values = X.swapaxes(0, 1)[:, images, *within]
        inside = reduce(np.logical_and, map(np.equal, within, places))
        return where(inside, values, 0) if padding_mode == "zeros" else values

    positions = [position(grid[..., -1 - axis], size) for axis, size in enumerate(image)]
    Y = _nearest(pixels, positions, np.rint) if mode == "nearest" else interpolated(pixels, positions, mode)
    return Y.swapaxes(0, 1)


@formula
def GridSample(
    X: Bounded, Grid: Bounded, *, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: int = 0
) -> Output:
    Y = grid_sampled(X, Grid, mode, padding_mode, align_corners)
    return Output(Y, _near_a_non_number(Y), dtype_of("X"))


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
        sampled = _nearest(pixels, (y, x), lambda position: np.floor(position + 0.5))
    else:
        sampled = interpolated(pixels, (y, x), mode.lower())
    (y_inside, y_unsure), (x_inside, x_unsure) = _within(y, height), _within(x, width)
    inside, unsure = y_inside & x_inside, (y_unsure | x_unsure) & (y_inside | y_unsure) & (x_inside | x_unsure)
    Y = either(where(inside, sampled, extrapolation_value), where(inside, extrapolation_value, sampled), unsure)
    return Output(Y.swapaxes(0, 1), _near_a_non_number(Y.swapaxes(0, 1)))
