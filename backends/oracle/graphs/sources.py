"""The standard ops that make a tensor from attributes, shapes or a few numbers, and those that draw one at random."""

import math
from collections.abc import Sequence

import numpy as np
from onnx import SparseTensorProto, TensorProto, helper, numpy_helper

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded, rounded
from backends.oracle.core.expected import Output
from backends.oracle.graphs.standard import Values, exact, moved, numbers, require, selected, standard, value_of
from generators.dtypes import Array, DType, is_float

# The chance that a normal draw lies further out than this many standard deviations is 2e-23.
_FURTHEST_DRAW = 10.0


def _of_type(number: int, otherwise: DType) -> DType:
    return np.dtype(helper.tensor_dtype_to_np_dtype(number)) if number else otherwise


def densified(sparse: SparseTensorProto) -> Array:
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.full(tuple(sparse.dims), "" if values.dtype.kind == "O" else 0, values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return dense


def _as_given(array: Array) -> Output:
    return Output(f.taken_in(array) if is_float(array.dtype) else array, dtype=array.dtype)


@exact
def Constant(
    *, value: TensorProto | None = None, sparse_value: SparseTensorProto | None = None, **listed: object
) -> Output:
    if value is not None:
        return _as_given(numpy_helper.to_array(value))
    if sparse_value is not None:
        return _as_given(densified(sparse_value))
    [(name, stated)] = listed.items()
    return _as_given(np.array(stated, {"value_float": "float32", "value_int": "int64"}.get(name.rstrip("s"), "O")))


@exact
def ConstantOfShape(shape: Array, *, value: TensorProto | None = None) -> Output:
    fill = np.zeros((), np.float32) if value is None else numpy_helper.to_array(value).reshape(())
    return _as_given(np.full(shape.tolist(), fill, fill.dtype))


@exact
def Shape(x: Values, *, start: int = 0, end: int | None = None) -> Output:
    return Output(np.array(x.shape[start:end], np.int64), dtype=np.int64)


@exact
def Size(x: Values) -> Output:
    return Output(np.array(x.size), dtype=np.int64)


@exact
def EyeLike(x: Values, *, dtype: int = 0, k: int = 0, dtypes: Sequence[DType]) -> Output:
    rows, columns = x.shape
    return Output(np.eye(rows, columns, k, bool), dtype=_of_type(dtype, dtypes[0]))


def _counts_of_range(start: Bounded, limit: Bounded, step: Bounded) -> list[int]:
    """The exact number of elements, and then those that the radii or a division in float32 can give."""
    spans = (limit.value - start.value) + np.array([0, -1, 1]) * (start.radius + limit.radius)
    quotients = [*(spans[:, None] / np.array([step.value, *step.ends()])).ravel()]
    quotients.append(spans[0].astype(np.float32) / step.value.astype(np.float32))
    return [max(math.ceil(one), 0) for one in quotients]


@standard
def Range(start: Values, limit: Values, step: Values, *, stash_type: int = 1, dtypes: Sequence[DType]) -> Output:
    start, limit, step = (moved(one, np.squeeze) for one in (start, limit, step))
    if not any(isinstance(one, Bounded) for one in (start, limit, step)):
        first, last, delta = (int(value_of(one)) for one in (start, limit, step))
        return Output(first + np.arange(len(range(first, last, delta))) * delta, dtype=dtypes[0])
    require(stash_type == TensorProto.FLOAT or dtypes[0].itemsize > 2, "Range that adds in 16 bits")
    start, limit, step = map(numbers, (start, limit, step))
    lengths = _counts_of_range(start, limit, step)
    counts = np.arange(lengths[0])
    # Kernels may add the step again and again, which rounds each time unless all the numbers are whole and small.
    y = start + Bounded(counts) * step
    if not (y.is_exact and (y.value % 1 == 0).all()):
        y = y.widened(counts * rounded(np.maximum(np.abs(y.value), np.abs(start.value)), 1e-300).radius)
    if min(lengths) == max(lengths):
        return Output(y, dtype=dtypes[0])
    return Output(y, open=counts >= min(lengths), dtype=dtypes[0], spare_from=(0, min(lengths)))


@exact
def OneHot(indices: Values, depth: Values, values: Values, *, axis: int = -1, dtypes: Sequence[DType]) -> Output:
    """Indices and a depth that are floats are cast to integers."""
    places, count = (f.monotone(np.trunc, numbers(one)) for one in (indices, depth))
    require(count.is_exact, "OneHot with a depth that depends on an earlier rounding")
    size = int(count.value.item())
    is_hot = np.where(places.value < 0, places.value + size, places.value)[..., None] == np.arange(size)
    uncertain = np.broadcast_to(places.radius[..., None] > 0, is_hot.shape)
    off, on = (values[n : n + 1] for n in (0, 1))
    return Output(selected(np.moveaxis(is_hot, -1, axis), on, off), np.moveaxis(uncertain, -1, axis), dtypes[2])


def _cosine_window(size: Array, periodic: int, output_datatype: int, *coefficients: float) -> Output:
    """a0 - a1 cos(2 pi n / N) + a2 cos(4 pi n / N). The functions that define the windows compute in float32."""
    dtype, count = helper.tensor_dtype_to_np_dtype(output_datatype), int(size.item())
    require(is_float(dtype), "a window of integers")
    angles = Bounded(np.arange(count)) * (bounded(2 * math.pi) / (count if periodic else count - 1))
    terms = (f.cos(angles * n) * (coefficient * (-1) ** n) for n, coefficient in enumerate(coefficients))
    return Output(sum(terms, f.zeros(count)), dtype=dtype)


@standard
def HannWindow(size: Array, *, periodic: int = 1, output_datatype: int = 1) -> Output:
    return _cosine_window(size, periodic, output_datatype, 0.5, 0.5)


@standard
def HammingWindow(
    size: Array, *, periodic: int = 1, output_datatype: int = 1, alpha: float = 25 / 46, beta: float = 21 / 46
) -> Output:
    """The defaults here are those before opset 29, which made the coefficients attributes."""
    return _cosine_window(size, periodic, output_datatype, alpha, beta)


@standard
def BlackmanWindow(size: Array, *, periodic: int = 1, output_datatype: int = 1) -> Output:
    return _cosine_window(size, periodic, output_datatype, 0.42, 0.5, 0.08)


# A random tensor is its mean, with a radius that any draw meets.


@standard
def RandomNormal(*, shape: Sequence[int], mean: float, scale: float, dtype: int = 1, seed: float = 0) -> Output:
    draws = Bounded(np.full(shape, mean)).widened(_FURTHEST_DRAW * abs(scale))
    return Output(draws, dtype=helper.tensor_dtype_to_np_dtype(dtype))


@standard
def RandomUniform(*, shape: Sequence[int], low: float, high: float, dtype: int = 1, seed: float = 0) -> Output:
    draws = low + Bounded(np.full(shape, 0.5)).widened(0.5) * (bounded(high) - low)
    return Output(draws, dtype=helper.tensor_dtype_to_np_dtype(dtype))


@standard
def RandomNormalLike(
    x: Values, *, mean: float, scale: float, dtype: int = 0, seed: float = 0, dtypes: Sequence[DType]
) -> Output:
    dtype = dtype or helper.np_dtype_to_tensor_dtype(dtypes[0])
    return RandomNormal(shape=x.shape, mean=mean, scale=scale, dtype=dtype)


@standard
def RandomUniformLike(
    x: Values, *, low: float, high: float, dtype: int = 0, seed: float = 0, dtypes: Sequence[DType]
) -> Output:
    dtype = dtype or helper.np_dtype_to_tensor_dtype(dtypes[0])
    return RandomUniform(shape=x.shape, low=low, high=high, dtype=dtype)


@standard
def Bernoulli(chance: Bounded, *, dtype: int = 0, seed: float = 0, dtypes: Sequence[DType]) -> Output:
    """Integers and booleans cannot hold the mean, and take the likelier outcome."""
    result = _of_type(dtype, dtypes[0])
    mean = chance.value if is_float(result) else np.rint(chance.value)
    is_certain = (chance.value % 1 == 0) & (chance.radius == 0)
    return Output(Bounded(mean).widened(np.where(is_certain, 0, np.maximum(mean, 1 - mean))), dtype=result)
