"""The standard ops that sample a tensor between its elements."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded, summation_error
from backends.oracle.core.context import arithmetic_of, current, values_only
from backends.oracle.graphs.standard import Values, exact, moved, numbers, require, standard, undefined_where
from backends.oracle.resampling import cubic_weight, grid_sampled, linear_weight
from generators.dtypes import Array, DType, is_float

# A coordinate takes up to this many roundings. They are float32's whatever the tensor's type, as the scales are.
_ROUNDINGS_OF_A_COORDINATE = 6
_NEAREST: dict[str, Callable[[Array], Array]] = {
    "round_prefer_floor": lambda place: np.ceil(place - 0.5),
    "round_prefer_ceil": lambda place: np.floor(place + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}


@dataclass(frozen=True)
class _Axis:
    number: int
    length: int
    resized: int
    scale: tuple[float, float]  # as a numerator and a denominator, so that a tie stays one
    region: Bounded  # its start and end, as shares of the length


def _fits_float32(value: Array | float) -> Array:
    return np.asarray(np.asarray(value).astype(np.float32).astype(np.float64) == value)


def _coordinates(axis: _Axis, transformation: str) -> Bounded:
    """Where in the input each element of the output lies. Exact arithmetic stays exact, so that ties are tested."""
    x, (up, down), last = np.arange(axis.resized, dtype=np.float64), axis.scale, axis.length - 1
    offset, carried = 0.0, 0.0
    if transformation in ("align_corners", "tf_crop_and_resize"):
        start, end = (0.0, 1.0) if transformation == "align_corners" else axis.region.value.tolist()
        up, down, offset = max(axis.resized - 1, 1), (end - start) * last, start * last
        if transformation == "tf_crop_and_resize":
            carried = float(axis.region.radius.max()) * last
            offset = offset if axis.resized > 1 else (start + end) / 2 * last
    elif transformation == "pytorch_half_pixel" and axis.resized == 1:
        return f.zeros(1)
    elif transformation in ("half_pixel", "pytorch_half_pixel", "half_pixel_symmetric"):
        x, offset = x + 0.5, -0.5
        if transformation == "half_pixel_symmetric":
            offset += (axis.length - axis.resized * down / up) / 2
    elif transformation == "tf_half_pixel_for_nn":
        x = x + 0.5
    else:
        require(transformation == "asymmetric", f"Resize with the coordinate transformation {transformation!r}")
    steps = x * down / up
    ratio_fits = _fits_float32(down / up if "corners" in transformation or "crop" in transformation else up / down)
    is_exact = (ratio_fits | (x == 0)) & _fits_float32(steps) & _fits_float32(offset) & _fits_float32(steps + offset)
    reach = np.abs(steps) + abs(offset) + (axis.length if transformation == "half_pixel_symmetric" else 0)
    rounding = _ROUNDINGS_OF_A_COORDINATE * arithmetic_of("float32").unit * reach
    return Bounded(steps + offset).widened(np.where(is_exact, 0, rounding) + carried)


def _taken(x: Values, places: Array, axis: _Axis) -> Values:
    indices = places.clip(0, axis.length - 1).astype(np.int64)
    return moved(x, lambda array: array.take(indices, axis.number))


def _nearest(x: Values, axis: _Axis, places: Bounded, rounding: Callable[[Array], Array]) -> Values:
    """Near a tie, either element."""
    low, middle, high = (rounding(end).clip(0, axis.length - 1) for end in places.ends())
    y = _taken(x, middle, axis)
    for other in (low, high):
        if (other != middle).any():
            y = f.either(numbers(y), numbers(_taken(x, other, axis)), _along(other != middle, x, axis))
    return y


def _along(line: Array, x: Values, axis: _Axis) -> Array:
    return line.reshape(len(line), *[1] * (x.ndim - 1 - axis.number))


def _interpolated(
    x: Bounded, axis: _Axis, places: Bounded, cubic_coeff_a: float | None, antialias: int, exclude_outside: int
) -> Bounded:
    """A weighted mean of the elements around each place. Beyond the edge, the outermost element is repeated."""
    stretch = max(axis.scale[1] / axis.scale[0], 1) if antialias else 1
    reach = stretch * (1 if cubic_coeff_a is None else 2)
    taps = np.floor(places.value) + np.arange(-math.ceil(reach), math.ceil(reach) + 2)[:, None]
    distances = np.abs(taps - places.value)
    counts = (distances < reach + places.radius) & ((taps >= 0) & (taps < axis.length) if exclude_outside else True)
    if cubic_coeff_a is None:
        weights, slope, units = linear_weight(distances / stretch), 1.0, 2.0
    else:  # the terms of the polynomial, which cancel, add up to 48 |a| at a distance of 2
        weights = cubic_weight(distances / stretch, cubic_coeff_a)
        slope, units = 1.5 + abs(cubic_coeff_a), 8 + 48 * abs(cubic_coeff_a)
    total = (weights * counts).sum(0)
    used = [
        (tap, weight * count / total, count / total) for tap, weight, count in zip(taps, weights, counts) if count.any()
    ]

    def around(array: Array, tap: Array, share: Array) -> Array:
        elements = array.take(tap.clip(0, axis.length - 1).astype(np.int64), axis.number)
        return np.where(_along(share != 0, x, axis), elements, 0)

    y = np.asarray(sum(around(x.value, tap, weight) * _along(weight, x, axis) for tap, weight, _ in used))
    if values_only():
        return Bounded(y)
    # The weights add up to 1, so an error in the place only matters as far as the elements differ from their mean.
    unit = max(current().arithmetic.unit, arithmetic_of("float32").unit)
    radius, drift = np.zeros(y.shape), slope * places.radius / stretch
    for tap, weight, share in used:
        elements = around(x.value, tap, share)
        rounding = units * unit * share + (sum(summation_error(len(used))) + 2 * unit) * np.abs(weight)
        radius += np.abs(elements) * _along(rounding, x, axis) + np.abs(elements - y) * _along(drift * share, x, axis)
        if not x.is_exact:
            radius += around(x.radius, tap, share) * _along(np.abs(weight) + drift * share, x, axis)
    # Kernels also multiply elements by a weight of 0, so an infinity or a NaN may spoil any result that is near.
    is_near = (~np.isfinite(x.value.take(tap.clip(0, axis.length - 1).astype(np.int64), axis.number)) for tap in taps)
    if not np.isfinite(x.value).all():
        y = np.where(functools.reduce(np.logical_or, is_near), np.nan, y)
    return f.stored(Bounded(y, radius + current().arithmetic.tiny))


def _length_by_scale(length: int, scale: float) -> int:
    resized = math.floor(length * scale)
    in_float32 = math.floor(np.float32(length) * np.float32(scale))
    require(resized == in_float32, f"Resize of {length} elements by {scale:.9g}, whose length depends on a rounding")
    # Runtimes either copy such an axis or sample it by the scale, and the spec supports both.
    require(resized != length or scale == 1 or not length, f"Resize by {scale:.9g} that keeps the length of {length}")
    return resized


def _axes(
    x: Values, chosen: Sequence[int], roi: Bounded | None, scales: Array | None, sizes: Array | None, policy: str
) -> list[_Axis]:
    lengths = [x.shape[number] for number in chosen]
    if scales is not None and scales.size:
        ratios = [(scale, 1.0) for scale in scales.tolist()]
        resized = [_length_by_scale(*pair) for pair in zip(lengths, scales.tolist(), strict=True)]
    else:
        require(sizes is not None, "Resize with neither scales nor sizes")
        resized = np.asarray(sizes).tolist()
        ratios = list(zip(resized, lengths, strict=True))
        if policy != "stretch":
            up, down = (min if policy == "not_larger" else max)(ratios, key=lambda ratio: ratio[0] / ratio[1])
            ratios, resized = [(up, down)] * len(lengths), [math.floor(one * up / down + 0.5) for one in lengths]
    regions = roi if roi is not None and roi.size == 2 * len(chosen) else Bounded(np.repeat([0, 1], len(chosen)))
    return [
        _Axis(number % x.ndim, lengths[n], resized[n], ratios[n], regions[n :: len(chosen)])
        for n, number in enumerate(chosen)
    ]


def _cropped(y: Bounded, axis: _Axis, places: Bounded, fill: float) -> Bounded:
    low, inside, high = (_along((end >= 0) & (end <= axis.length - 1), y, axis) for end in places.ends())
    return f.either(f.where(inside, y, fill), f.where(inside, fill, y), (low != inside) | (high != inside))


@exact
def Resize(
    x: Values,
    roi: Bounded | None = None,
    scales: Bounded | None = None,
    sizes: Array | None = None,
    *,
    mode: str = "nearest",
    coordinate_transformation_mode: str = "half_pixel",
    nearest_mode: str = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    axes: Sequence[int] = (),
    keep_aspect_ratio_policy: str = "stretch",
    opset: int,
    dtypes: Sequence[DType],
) -> Values:
    """Opset 10 has the scales as its second input, and leaves the coordinates open. They are ONNX Runtime's here."""
    transformation = coordinate_transformation_mode
    if opset < 11:
        roi, scales, transformation = None, roi, "asymmetric"
    require(mode in ("nearest", "linear", "cubic"), f"Resize in the mode {mode!r}")
    require(mode == "nearest" or is_float(dtypes[0]), "Resize that interpolates integers")
    factors = None if scales is None else scales.value.astype(np.float32).astype(np.float64)
    resized = _axes(x, axes or range(x.ndim), roi, factors, sizes, keep_aspect_ratio_policy)
    if not x.size or not all(axis.resized for axis in resized):
        shape = [next((one.resized for one in resized if one.number == n), size) for n, size in enumerate(x.shape)]
        require(0 in shape, "Resize of an empty tensor to one with elements")
        return np.zeros(shape, dtypes[0])
    crops = transformation == "tf_crop_and_resize"
    is_by_scales = factors is not None and factors.size > 0
    require(not (crops and is_by_scales), "Resize that crops by scales, whose output size runtimes compute differently")
    located = [(axis, _coordinates(axis, transformation)) for axis in resized]
    for axis, places in located:
        if np.array_equal(places.value, np.arange(axis.length)) and places.is_exact:
            continue
        if mode == "nearest":
            old_rounding = "ceil" if axis.resized < axis.length else "floor"
            x = _nearest(x, axis, places, _NEAREST[old_rounding if opset < 11 else nearest_mode])
        else:
            coefficient = cubic_coeff_a if mode == "cubic" else None
            within = Bounded(places.value.clip(0, axis.length - 1), places.radius) if crops else places
            x = _interpolated(numbers(x), axis, within, coefficient, antialias, exclude_outside)
    for axis, places in located if crops else ():
        x = _cropped(numbers(x), axis, places, extrapolation_value)
    return x


@exact
def Upsample(
    x: Values,
    given: Bounded | None = None,
    *,
    mode: str = "nearest",
    scales: Sequence[float] = (),
    dtypes: Sequence[DType],
) -> Values:
    return Resize(x, bounded(np.array(scales)) if given is None else given, mode=mode, opset=10, dtypes=dtypes)


@standard
def GridSample(
    x: Bounded, grid: Bounded, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Bounded:
    """Opset 20 has dropped the "bi" from the names of the modes."""
    mode = {"linear": "bilinear", "cubic": "bicubic"}.get(mode, mode)
    is_lost = ~np.asarray(np.isfinite(grid.value).all(-1))  # the spec gives no sample for a NaN or an infinity
    return undefined_where(is_lost[:, None], grid_sampled(x, grid, mode, padding_mode, align_corners))


@standard
def AffineGrid(theta: Bounded, size: Array, *, align_corners: int = 0) -> Bounded:
    """The coordinates name the axes from the last to the first, as GridSample takes them."""
    image = size.tolist()[2:]
    require(not align_corners or 1 not in image, "AffineGrid that aligns both corners with one pixel")
    lines = [np.linspace(-1, 1, n) if align_corners else (2 * np.arange(n) + 1) / n - 1 for n in image]
    places = Bounded(np.stack(np.meshgrid(*lines, indexing="ij")[::-1], -1).reshape(-1, len(image)))
    # The function that defines the op counts from -1 with Range, which may round once for each step.
    steps = np.indices(image).reshape(len(image), -1)[::-1].T
    arithmetic = current().arithmetic
    places = f.stored(places.widened(_ROUNDINGS_OF_A_COORDINATE * arithmetic.unit + steps * arithmetic.inner.unit))
    homogeneous = f.concatenate([places, Bounded(np.ones((len(places), 1)))], 1)
    return (homogeneous @ theta.swapaxes(1, 2)).reshape(len(theta), *image, len(image))
