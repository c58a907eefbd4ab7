"""The standard ops of detection models, which select boxes and read features from them."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, summation_error
from backends.oracle.core.context import current, values_only
from backends.oracle.core.expected import Output
from backends.oracle.graphs.standard import Observed, exact, require, standard
from backends.oracle.resampling import linear_weight
from generators.dtypes import Array
from generators.errors import Invalid

# From a box to those that it suppresses: for certain, by the exact values, and possibly.
Suppressed: TypeAlias = Callable[[int], list[Array]]


def _suppression(boxes: Bounded, threshold: Bounded, center_point_box: int) -> Suppressed:
    """Each box is compared only with those that it may touch, and only once for all classes."""
    first, second = boxes[:, :2], boxes[:, 2:]
    if center_point_box:
        first, second = first - second / 2, first + second / 2
    starts, ends = f.minimum(first, second), f.maximum(first, second)
    sides = ends - starts
    areas = sides[:, 0] * sides[:, 1]
    lowest, highest = starts.ends()[0].T.copy(), ends.ends()[2].T.copy()

    @functools.cache
    def suppressed(box: int) -> list[Array]:
        near = np.flatnonzero(((lowest < highest[:, box, None]) & (highest > lowest[:, box, None])).all(0))
        common = f.maximum(f.minimum(ends[near], ends[box]) - f.maximum(starts[near], starts[box]), 0)
        intersection = common[:, 0] * common[:, 1]
        excess = intersection - threshold * (areas[near] + areas[box] - intersection)
        # Kernels divide by the union, which rounds unless the quotient is the threshold itself.
        excess = excess.widened(2 * current().arithmetic.unit * intersection.value * (excess.value != 0))
        return [near[end > 0] for end in excess.ends()]

    return suppressed


def _selection(
    scores: Bounded, threshold: Bounded | None, limit: int, suppressed: Suppressed, theirs: Sequence[int] | None
) -> tuple[list[int], int | None]:
    """The boxes of one class, and how many of them come before the first choice between right answers, if any.

    Each choice follows `theirs`, the backend's selection, for as long as that is a right one.
    """
    low, middle, high = scores.ends()
    # The boxes that are still to be selected: for certain, by the exact values, and possibly.
    left = certain, likely, possible = np.ones((3, len(scores)), bool)
    if threshold is not None:
        least, value, most = threshold.ends()
        left[:] = low > most, middle > value, high >= least
    chosen: list[int] = []
    first_choice = None
    while len(chosen) < limit and possible.any():
        may_be_next = possible & (high >= low[certain].max(initial=-np.inf))
        may_end = not certain.any()
        if first_choice is None and (may_end or np.count_nonzero(may_be_next) > 1):
            first_choice = len(chosen)
        if theirs is not None and len(theirs) == len(chosen) and may_end:
            break
        box = theirs[len(chosen)] if theirs is not None and len(theirs) > len(chosen) else -1
        if not (0 <= box < len(scores) and may_be_next[box]):
            theirs, candidates = None, np.flatnonzero(likely)
            if not candidates.size:
                break
            box = int(candidates[middle[candidates].argmax()])
        chosen.append(box)
        left &= low <= high[box]  # A better box that was passed over has been dropped for good.
        left[:, box] = False
        for remaining, dropped in zip(left, suppressed(box)[::-1]):
            remaining[dropped] = False
    return chosen, first_choice


@exact
def NonMaxSuppression(
    boxes: Bounded,
    scores: Bounded,
    max_output_boxes_per_class: Array | None = None,
    iou_threshold: Bounded | None = None,
    score_threshold: Bounded | None = None,
    *,
    center_point_box: int = 0,
    observed: Observed,
) -> Output:
    """The rows are in the order of batch, class and falling score, as in ONNX Runtime.

    Scores may tie, and a score or an overlap may be within rounding of its threshold. The backend's own output then
    tells which right answer it chose. Without that output, the rows from the first such choice on are open.
    """
    if scores.ndim != 3 or boxes.shape != (len(scores), scores.shape[2], 4):
        raise Invalid("NonMaxSuppression needs four coordinates, and a score in each class, for each box")
    limit = 0 if max_output_boxes_per_class is None else max_output_boxes_per_class.item()
    overlap = Bounded(0) if iou_threshold is None else iou_threshold.reshape()
    least_score = None if score_threshold is None else score_threshold.reshape()
    if not 0 <= overlap.value <= 1:
        raise Invalid("the `iou_threshold` of NonMaxSuppression must lie between 0 and 1")
    if not values_only() and (np.isnan(scores.value).any() or not np.isfinite(boxes.value).all()):
        return Output(np.zeros((1, 3), np.int64), open=True, dtype=np.int64, spare_from=(0, 0))
    theirs = None if values_only() else observed(0)
    if theirs is not None and (theirs.shape[1:] != (3,) or theirs.dtype.kind not in "iu"):
        theirs = np.zeros((0, 3), np.int64)
    rows: list[tuple[int, int, int]] = []
    choices = []
    for batch in range(len(scores)):
        suppressed = _suppression(boxes[batch], overlap, center_point_box)
        for label, of_label in enumerate(scores[batch]):
            guide = None if theirs is None else theirs[(theirs[:, 0] == batch) & (theirs[:, 1] == label), 2].tolist()
            chosen, first_choice = _selection(of_label, least_score, limit, suppressed, guide)
            if first_choice is not None:
                choices.append(len(rows) + first_choice)
            rows += [(batch, label, box) for box in chosen]
    if not choices or theirs is not None or values_only():
        return Output(np.array(rows, np.int64).reshape(-1, 3), dtype=np.int64)
    selected = np.array(rows or [(0, 0, 0)], np.int64)  # An empty result would not show that anything is open.
    return Output(selected, np.arange(len(selected))[:, None] >= choices[0], np.int64, spare_from=(0, choices[0]))


def _sample_counts(bin_size: Bounded, sampling_ratio: int) -> list[int]:
    """Along one axis of a bin. The exact count comes first, and then any other that a rounding can give."""
    if sampling_ratio > 0:
        return [sampling_ratio]
    low, middle, high = (max(math.ceil(end), 0) for end in bin_size.ends())
    return list(dict.fromkeys([middle, *range(low, high + 1)]))


def _sample_weights(start: Bounded, bin_size: Bounded, bins: int, count: int, length: int) -> tuple[slice, Bounded]:
    """The pixels that are read along one axis, and their weights as (bins, samples, pixels).

    A sample up to one pixel outside the image takes the outermost pixel, and one further out is 0.
    """
    places = start + bin_size * np.arange(bins)[:, None] + bin_size * (np.arange(count) + 0.5) / count
    places = places[..., None]
    low, inside, high = ((end >= -1) & (end <= length) for end in places.ends())
    lowest, within, highest = (end.clip(0, length - 1) for end in places.ends())
    pixels = np.arange(math.floor(lowest.min()), math.ceil(highest.max()) + 1)
    distances = np.abs(within - pixels)
    errors = (distances <= 1 + places.radius) * (places.radius + 2 * current().arithmetic.unit)
    weights = Bounded(linear_weight(distances), errors)
    weights = f.either(f.where(inside, weights, 0), f.where(inside, 0, weights), (low != inside) | (high != inside))
    return slice(pixels[0], pixels[-1] + 1), weights


def _mean_of_samples(patch: Bounded, down: Bounded, across: Bounded) -> Bounded:
    """Kernels add up the four terms of each sample one by one, so the bound is that of this longer sum."""
    terms = 4 * down.shape[1] * across.shape[1]
    down, across = down.mean(1), across.mean(1).transpose()
    y = down @ patch @ across
    if values_only():
        return y
    return y.widened(sum(summation_error(terms)) * (down.value @ np.abs(patch.value) @ across.value))


def _largest_sample(patch: Bounded, down: Bounded, across: Bounded) -> Bounded:
    samples = down.reshape(-1, down.shape[2]) @ patch @ across.reshape(-1, across.shape[2]).transpose()
    return samples.reshape(len(patch), *down.shape[:2], *across.shape[:2]).max((2, 4))


def _largest_term(patch: Bounded, down: Bounded, across: Bounded) -> Bounded:
    """Of the four weighted pixels that each sample would be the sum of."""

    def neighbours(weights: Bounded) -> tuple[Array, Bounded, float]:
        """The two heaviest pixels of each sample, their weights, and how much a rounding could give to a third."""
        padded = weights.rearranged(lambda array: np.pad(array, [(0, 0), (0, 0), (0, 2)]))
        order = np.lexsort((-padded.radius, -padded.value))
        ranked = padded.rearranged(lambda array: np.take_along_axis(array, order, -1))
        return order[..., :2].clip(max=weights.shape[2] - 1), ranked[..., :2], ranked.radius[..., 2:].max()

    (rows, down, beside_rows), (columns, across, beside_columns) = neighbours(down), neighbours(across)
    terms = patch[:, rows[..., None, None, None], columns] * (down[..., None, None, None] * across)
    largest_pixel = (np.abs(patch.value) + patch.radius).max((1, 2), keepdims=True)
    return terms.max((2, 3, 5, 6)).widened((beside_rows + beside_columns) * largest_pixel)


@standard
def RoiAlign(
    x: Bounded,
    rois: Bounded,
    batch_indices: Array,
    *,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float,
    opset: int,
    observed: Observed,
) -> Bounded:
    """Before opset 16 there is no shift by half a pixel. Without that shift, a region is at least one pixel wide.

    In the mode "max", the spec's text takes the largest sample, and its node test the largest term of any sample.
    A backend may do either, as long as it does so for the whole output.

    Where a rounding decides the number of samples, or whether one lies outside the image, both results pass. A region
    without samples gives 0.
    """
    require(mode in ("avg", "max"), f"RoiAlign in the mode {mode!r}")
    transformation = coordinate_transformation_mode if opset >= 16 else "output_half_pixel"
    require(transformation in ("half_pixel", "output_half_pixel"), f"RoiAlign with the coordinates {transformation!r}")
    if ((batch_indices < 0) | (batch_indices >= len(x))).any():
        raise Invalid(f"each batch index of RoiAlign must lie within the batch of {len(x)}")
    bins = output_height, output_width
    corners = rois[:, [1, 0, 3, 2]] * Bounded(spatial_scale) - (0.5 if transformation == "half_pixel" else 0)
    starts, sizes = corners[:, :2], corners[:, 2:] - corners[:, :2]
    bin_sizes = (sizes if transformation == "half_pixel" else f.maximum(sizes, 1)) / np.array(bins)
    is_finite = np.isfinite(corners.value).all(1)
    # The number of samples grows with a region, so one far larger than the image would exhaust the memory.
    is_oversized = not sampling_ratio and ((sizes.value + sizes.radius)[is_finite] > 16 * max(*x.shape[2:], 64)).any()
    require(not is_oversized, "RoiAlign of a region many times the size of its image, without a `sampling_ratio`")

    def region(roi: int, counts: Sequence[int], pool: Callable[..., Bounded]) -> Bounded:
        if not all(counts):
            return f.zeros(x.shape[1], *bins)
        (rows, down), (columns, across) = map(_sample_weights, starts[roi], bin_sizes[roi], bins, counts, x.shape[2:])
        return pool(x[batch_indices[roi], :, rows, columns], down, across)

    def pooled(pool: Callable[..., Bounded]) -> Bounded:
        y = Bounded(np.full((len(rois), x.shape[1], *bins), np.nan))
        for roi in np.flatnonzero(is_finite).tolist():
            grids = itertools.product(*(_sample_counts(size, sampling_ratio) for size in bin_sizes[roi]))
            y[roi] = functools.reduce(f.either, (region(roi, counts, pool) for counts in grids))
        return y

    if mode == "avg":
        return pooled(_mean_of_samples)
    answers, theirs = [pooled(_largest_term), pooled(_largest_sample)], observed(0)
    if theirs is None or theirs.shape != answers[0].shape:
        return f.either(answers[0], answers[1])
    return min(answers, key=lambda one: np.nansum(np.abs(one.value - theirs.astype(np.float64))))
