"""The formulas of the standard ops that select and move values, or make shapes."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, rounded
from backends.oracle.core.expected import Output
from backends.oracle.graphs.standard import Values, numbers, standard
from generators.dtypes import Array, DType


def _moved(x: Values, move: Callable[[Array], Array]) -> Values:
    return x.rearranged(move) if isinstance(x, Bounded) else np.asarray(move(x))


@standard
def Where(condition: Array, a: Values, b: Values, *, dtypes: Sequence[DType]) -> Output:
    if isinstance(a, Bounded) or isinstance(b, Bounded):
        return Output(f.where(condition, numbers(a), numbers(b)), dtype=dtypes[1])
    return Output(np.where(condition, a, b), dtype=dtypes[1])


@standard
def Concat(*parts: Any, axis: int) -> Values:
    return (
        f.concatenate([*map(numbers, parts)], axis)
        if any(isinstance(one, Bounded) for one in parts)
        else np.concatenate(parts, axis)
    )


@standard
def Transpose(x: Values, *, perm: Sequence[int] | None = None) -> Values:
    return _moved(x, lambda array: array.transpose(perm))


@standard
def Reshape(x: Values, shape: Array, *, allowzero: int = 0) -> Values:
    return (
        x.reshape(*(size or (0 if allowzero else x.shape[axis]) for axis, size in enumerate(shape.tolist())))
        if shape.size
        else _moved(x, lambda array: array.reshape(()))
    )


@standard
def Flatten(x: Values, *, axis: int = 1) -> Values:
    return x.reshape(math.prod(x.shape[:axis]), math.prod(x.shape[axis:]))


@standard
def Unsqueeze(x: Values, given: Array | None = None, *, axes: Sequence[int] = ()) -> Values:
    return _moved(x, lambda array: np.expand_dims(array, tuple(axes if given is None else given.ravel().tolist())))


@standard
def Squeeze(x: Values, given: Array | None = None, *, axes: Sequence[int] = ()) -> Values:
    return _moved(x, lambda array: array.squeeze(tuple(axes if given is None else given.tolist()) or None))


@standard
def Expand(x: Values, shape: Array) -> Values:
    return _moved(x, lambda array: np.broadcast_to(array, np.broadcast_shapes(array.shape, tuple(shape))).copy())


@standard
def Gather(x: Values, indices: Array, *, axis: int = 0) -> Values:
    return _moved(x, lambda array: array.take(indices, axis))


@standard
def Slice(x: Values, starts: Array, ends: Array, axes: Array | None = None, steps: Array | None = None) -> Values:
    index = [slice(None)] * x.ndim
    for n, (start, end) in enumerate(zip(starts.tolist(), ends.tolist())):
        index[n if axes is None else axes[n]] = slice(start, end, None if steps is None else steps[n])
    return _moved(x, lambda array: array[tuple(index)])


@standard
def Range(start: Values, limit: Values, step: Values) -> Values:
    first, last, delta = (numbers(one).value for one in (start, limit, step))
    counts = np.arange(max(math.ceil((last - first) / delta), 0))
    if isinstance(start, Bounded):  # kernels may add the step again and again
        return (start + Bounded(counts) * step).widened(counts * rounded(first + counts * delta, 1e-300).radius)
    return np.asarray(start + counts * step)


@standard
def Shape(x: Values, *, start: int = 0, end: int | None = None) -> Output:
    return Output(np.array(x.shape[start:end], np.int64), dtype=np.int64)


@standard
def Pad(
    x: Values,
    given: Array | None = None,
    fill: Values | None = None,
    axes: Array | None = None,
    *,
    mode: str = "constant",
    pads: Sequence[int] = (),
    value: float = 0.0,
) -> Bounded:
    x, widths = numbers(x), np.zeros((x.ndim, 2), int)
    widths[slice(None) if axes is None else axes] = np.reshape(pads if given is None else given, (2, -1)).T

    def cropped(array: Array) -> Array:
        return array[
            tuple(slice(max(-before, 0), n + min(after, 0)) for n, (before, after) in zip(array.shape, widths))
        ]

    if mode != "constant":
        return x.rearranged(lambda array: np.pad(cropped(array), widths.clip(0), mode))  # type: ignore[call-overload]
    inside = cropped(np.pad(np.ones(x.shape, bool), widths.clip(0)))
    padded = x.rearranged(lambda array: cropped(np.pad(array, widths.clip(0))))
    return f.where(inside, padded, value if fill is None else numbers(fill).reshape())
