"""Warns of a converted model that is right with padding on the right, and wrong with padding on the left.

Fusions often take a mask for a length, which is right only where the padding is at the end of each row. That is how
encoders are used, so made-up inputs are padded there and decide the verdict. The model `differs` only for a user who
gives inputs that are padded on the left.
"""

from dataclasses import replace

import numpy as np

from conformance.compare.conversion.yardstick import Yardstick
from conformance.compare.distance import gap
from conformance.compare.sensitivity import TIMES_SENSITIVITY
from conformance.models.inputs import InputSet
from generators.dtypes import Array, is_float
from reports.comparisons import LIMIT, size_text


def _error(yardstick: Yardstick, given: InputSet, is_token: Array) -> float:
    """How far the model's first output is from the original's, at the positions that are no padding."""
    own, name = next(iter(yardstick.interface.outputs.items()))
    (right,) = yardstick.original.reference.run(given.values, [name])
    (got,) = yardstick.model.reference.run(yardstick.interface.fed(given).values, [own])
    if not all(isinstance(one, np.ndarray) and is_float(one.dtype) for one in (right, got)) or right.shape != got.shape:
        return 0.0
    if right.shape[:2] == is_token.shape:
        right, got = right[is_token], got[is_token]
    return gap(right, got.astype(right.dtype)).relative


def warnings_of_left_padding(yardstick: Yardstick, padded: InputSet) -> list[str]:
    """A note for the user if the model is far off its original once the masks are mirrored, or else none.

    `padded` is a made-up set of the original, with its padding on the right.
    """
    masks = {name: value for name, value in padded.values.items() if "mask" in name and value.ndim == 2}
    if not masks:
        return []
    mask = next(iter(masks.values()))
    is_token = mask == mask[:, :1]
    mirrored = replace(padded, values=padded.values | {name: value[:, ::-1].copy() for name, value in masks.items()})
    error = _error(yardstick, mirrored, is_token[:, ::-1])
    if error <= LIMIT or error <= TIMES_SENSITIVITY * _error(yardstick, padded, is_token):
        return []
    return [
        f"The verdict is for padding on the right. With padding on the left, the model is {size_text(error)} off its "
        "original. If you pad there, pass such samples with --inputs to see which node misreads the mask."
    ]
