"""Tells whether one model is a conversion of the other at all. Even a broken one still has its original's weights."""

import math
from collections.abc import Iterator

import numpy as np
import onnx

from conformance.model_file import ModelFile, tensors_within
from generators.dtypes import Array, is_float, is_integer

_LEAST_ELEMENTS = 8  # of a weight, as opposed to a setting such as a shape
_SAMPLE, _MOST_WEIGHTS = 4096, 64


def _weights(model: ModelFile) -> list[onnx.TensorProto]:
    def is_weight(tensor: onnx.TensorProto) -> bool:
        dtype = model.dtype(tensor)
        return math.prod(tensor.dims) >= _LEAST_ELEMENTS and (
            is_float(dtype) or (is_integer(dtype) and dtype.itemsize < 4)
        )

    return list(filter(is_weight, tensors_within(model.proto.graph)))


def _beginnings(model: ModelFile, tensor: onnx.TensorProto) -> Iterator[Array]:
    """The first elements of a weight, and those of its transpose.

    Elements that are all equal are left out, since they would match any other such tensor.
    """
    value = model.array(tensor)
    for form in (value, value.T):
        if np.ptp(first := form.flat[:_SAMPLE].astype(np.float64)) > 0:
            yield first


def _are_alike(first: Array, second: Array) -> bool:
    """Whether two samples come from the same weight.

    A quantized weight correlates with its original, and a weight that is packed with others keeps its very numbers.
    """
    with np.errstate(all="ignore"):
        if first.size == second.size and np.corrcoef(first, second)[0, 1] > 0.9:
            return True
    exact = second[second.astype(np.float16) != second]
    return len(np.intersect1d(first, exact)) >= _LEAST_ELEMENTS


def share_weights(model: ModelFile, original: ModelFile) -> bool | None:
    """Whether the two models have a weight in common, or None if one of them has no weights."""
    own, theirs = _weights(model), _weights(original)
    if not own or not theirs:
        return None
    names = {one.name for one in own}
    # Packed codes cannot be recognised by their values, but a quantizer adds a suffix to the weight's name.
    if any(
        name.startswith((f"{one.name}_", f"{one.name}.")) for one in theirs if one.name not in names for name in names
    ):
        return True
    with np.errstate(all="ignore"):
        firsts = [first for one in own[:_MOST_WEIGHTS] for first in _beginnings(model, one)]
        seconds = (second for one in theirs[:_MOST_WEIGHTS] for second in _beginnings(original, one))
        return any(_are_alike(first, second) for second in seconds for first in firsts)
