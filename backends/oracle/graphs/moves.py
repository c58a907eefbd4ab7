"""The standard ops that rearrange a tensor's elements."""

import math
from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.expected import Output
from backends.oracle.graphs.standard import Values, exact, moved, numbers, require, selected, value_of
from generators.dtypes import Array, DType, is_float


def listed(given: Array | None, stated: Sequence[int]) -> list[int]:
    """Integers that later opsets take as an input, and earlier ones as an attribute."""
    return list(stated if given is None else given.ravel().tolist())


def _zero(dtype: DType) -> Values:
    return Bounded(0) if is_float(dtype) else np.array("" if dtype.kind == "O" else 0, dtype)


@exact
def Identity(x: Values) -> Values:
    return x


@exact
def Dropout(
    x: Bounded,
    given_ratio: Bounded | None = None,
    training_mode: Array | None = None,
    *,
    ratio: float = 0.5,
    seed: int = 0,
    is_test: int = 0,
    opset: int,
    dtypes: Sequence[DType],
) -> tuple[Bounded, Output]:
    """Before opset 12 the spec does not say what the mask holds in inference."""
    is_training = not is_test if opset < 7 else training_mode is not None and training_mode.any()
    require(not is_training or (given_ratio is not None and not given_ratio.value.any()), "Dropout in training mode")
    return x, Output(np.ones(x.shape, bool), open=opset < 12, dtype=bool if opset >= 10 else dtypes[0])


@exact
def Concat(*parts: Values, axis: int) -> Values:
    if any(isinstance(one, Bounded) for one in parts):
        return f.concatenate([*map(numbers, parts)], axis)
    return np.concatenate([*map(value_of, parts)], axis)


@exact
def Split(
    x: Values,
    given: Array | None = None,
    *,
    axis: int = 0,
    split: Sequence[int] = (),
    num_outputs: int = 0,
    outputs: Sequence[bool],
) -> tuple[Values, ...]:
    length, count = x.shape[axis], num_outputs or len(outputs)
    each = -(-length // count)
    sizes = listed(given, split) or [each] * (count - 1) + [length - each * (count - 1)]
    require(sum(sizes) == length and min(sizes) >= 0, f"Split of {length} elements into {sizes}")
    leading = (slice(None),) * (axis % x.ndim)
    return tuple(x[(*leading, slice(end - size, end))] for size, end in zip(sizes, accumulate(sizes)))


@exact
def Transpose(x: Values, *, perm: Sequence[int] | None = None) -> Values:
    return moved(x, lambda array: array.transpose(perm))


@exact
def Reshape(x: Values, shape: Array, *, allowzero: int = 0) -> Values:
    sizes = [size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(shape.tolist())]
    return moved(x, lambda array: array.reshape(sizes))


@exact
def Flatten(x: Values, *, axis: int = 1) -> Values:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@exact
def Unsqueeze(x: Values, given: Array | None = None, *, axes: Sequence[int] = ()) -> Values:
    return moved(x, lambda array: np.expand_dims(array, tuple(listed(given, axes))))


@exact
def Squeeze(x: Values, given: Array | None = None, *, axes: Sequence[int] = ()) -> Values:
    return moved(x, lambda array: array.squeeze(tuple(listed(given, axes)) or None))


@exact
def Expand(x: Values, shape: Array) -> Values:
    sizes = np.broadcast_shapes(x.shape, tuple(shape.ravel().tolist()))
    return moved(x, lambda array: np.broadcast_to(array, sizes).copy())


@exact
def Tile(x: Values, repeats: Array) -> Values:
    require(repeats.size == x.ndim, "Tile without one count for each axis")
    return moved(x, lambda array: np.tile(array, repeats.ravel().tolist()))


@exact
def Slice(
    x: Values,
    given_starts: Array | None = None,
    given_ends: Array | None = None,
    given_axes: Array | None = None,
    steps: Array | None = None,
    *,
    starts: Sequence[int] = (),
    ends: Sequence[int] = (),
    axes: Sequence[int] = (),
) -> Values:
    """As in Python, except that going backwards, a start before the first element is clamped to that element."""
    starts, index = listed(given_starts, starts), [slice(None)] * x.ndim
    axes = listed(given_axes, axes) or range(len(starts))
    for axis, start, end, step in zip(axes, starts, listed(given_ends, ends), listed(steps, [1] * len(starts))):
        # ONNX Runtime reads the largest integer as "to the far end", where the spec's clamping leaves nothing.
        require(step > 0 or end not in (2**31 - 1, 2**63 - 1), "Slice backwards to the largest integer")
        index[axis] = slice(max(start, -x.shape[axis]), end, step)
    return moved(x, lambda array: array[tuple(index)])


@exact
def Pad(
    x: Values,
    given: Array | None = None,
    fill: Values | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
    dtypes: Sequence[DType],
) -> Values:
    require(mode in ("constant", "edge", "reflect", "wrap"), f"Pad in the mode {mode!r}")
    if not x.ndim:
        return x
    widths = np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = np.reshape(listed(given, pads), (2, -1)).T

    def cropped(array: Array) -> Array:
        kept = (slice(max(-before, 0), max(n + min(after, 0), 0)) for n, (before, after) in zip(array.shape, widths))
        return array[tuple(kept)]

    if mode != "constant":
        return moved(x, lambda array: np.pad(cropped(array), widths.clip(0), mode))  # type: ignore[call-overload]
    inside = cropped(np.pad(np.ones(x.shape, bool), widths.clip(0)))
    padded = moved(x, lambda array: cropped(np.pad(array, widths.clip(0))))
    if fill is None or not fill.size:
        fill = bounded(value) if value else _zero(dtypes[0])
    return selected(inside, padded, moved(fill, np.squeeze))


@exact
def CenterCropPad(x: Values, shape: Array, *, axes: Sequence[int] = (), dtypes: Sequence[DType]) -> Values:
    chosen = np.array(axes or range(x.ndim))
    growth = shape - np.array(x.shape)[chosen]
    before = np.sign(growth) * (np.abs(growth) // 2)
    return Pad(x, np.concatenate([before, growth - before]), None, chosen, dtypes=dtypes)


@exact
def Trilu(x: Values, k: Array | None = None, *, upper: int = 1, dtypes: Sequence[DType]) -> Values:
    diagonals, chosen = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None], 0 if k is None else k.item()
    return selected(diagonals >= chosen if upper else diagonals <= chosen, x, _zero(dtypes[0]))


@exact
def DepthToSpace(x: Values, *, blocksize: int, mode: str = "DCR") -> Values:
    batch, depth, height, width = x.shape
    channels = depth // blocksize**2
    if mode == "DCR":
        blocks = x.reshape(batch, blocksize, blocksize, channels, height, width).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(batch, channels, blocksize, blocksize, height, width).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(batch, channels, height * blocksize, width * blocksize)


@exact
def SpaceToDepth(x: Values, *, blocksize: int, mode: str = "DCR") -> Values:
    batch, channels, height, width = x.shape
    rows, columns = height // blocksize, width // blocksize
    blocks = x.reshape(batch, channels, rows, blocksize, columns, blocksize)
    order = (0, 3, 5, 1, 2, 4) if mode == "DCR" else (0, 1, 3, 5, 2, 4)
    return blocks.transpose(*order).reshape(batch, channels * blocksize**2, rows, columns)


@exact
def ReverseSequence(x: Values, lengths: Array, *, batch_axis: int = 1, time_axis: int = 0) -> Values:
    steps, rows = np.arange(x.shape[time_axis])[:, None], np.arange(x.shape[batch_axis])
    source = np.where(steps < lengths, lengths - 1 - steps, steps)
    return moved(x, lambda array: array.swapaxes(0, time_axis)[source, rows].swapaxes(0, time_axis))
