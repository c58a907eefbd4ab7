"""The envelopes and diagnoses that apply to any op: a runtime holds or computes a tensor in a narrower type.

A float16 or bfloat16 model is held to float32 arithmetic. Only its outputs, and the intermediates that a formula
marks as `stored`, are rounded to the model's type. A backend that computes in less has to say so, with a `precision`
or with one of these envelopes.
"""

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import STORAGE, Diagnosis, Envelope, defect, envelope
from backends.oracle.core.functions import taken_in
from generators.dtypes import Array, DType, integer_range, is_float

FLOAT16_ARITHMETIC = Envelope("float16 arithmetic")
FLOAT16_STEPS = Envelope("float16 between the steps")
BFLOAT16_STORAGE = Envelope("bfloat16 storage")
ALL_IN_FLOAT16 = Envelope("float16 in place of float32")
_OF_ANY_MODEL = BFLOAT16_STORAGE, ALL_IN_FLOAT16  # the others are of float16 models alone
_NARROWER = {
    FLOAT16_STEPS: "float16" + STORAGE,
    FLOAT16_ARITHMETIC: "float16",
    BFLOAT16_STORAGE: "bfloat16" + STORAGE,
    ALL_IN_FLOAT16: "float16",
}
ROUNDED_INPUTS = {to: Diagnosis(f"inputs are rounded to {to}", floats_only=True) for to in ("float16", "bfloat16")}
INT64_NARROWED = Diagnosis("int64 narrowed to 32 bits")
FLOAT64_NARROWED = Diagnosis("float64 narrowed to 32 bits")
UINT32_NARROWED = Diagnosis("uint32 narrowed to int32")
INTEGERS_IN_FLOAT32 = Diagnosis("integers are rounded to float32")
_CLAMPS, _CLAMPS_INITIALIZERS = INT64_NARROWED.in_another_form(), INT64_NARROWED.in_another_form()
_INFINITIES_SATURATE = FLOAT64_NARROWED.in_another_form()


def compute_dtype(storage: DType, precision: str | None) -> str:
    if precision:
        return precision
    bands = _NARROWER if storage == np.float16 else _OF_ANY_MODEL
    wanted = [_NARROWER[band] for band in bands if envelope(band)]
    if wanted:
        return wanted[-1]
    if storage != np.float64:
        return "float32"
    return "float32" if defect(FLOAT64_NARROWED) or defect(_INFINITIES_SATURATE) else "float64"


def maybe_narrowed(value: Array, constant: bool = False) -> Array:
    if value.dtype.kind not in "iu" or value.dtype.itemsize < 8:
        return value
    by_source = defect(_CLAMPS_INITIALIZERS)
    if defect(INT64_NARROWED) or (by_source and not constant):
        return value.astype(np.int32).astype(value.dtype)
    if defect(_CLAMPS) or by_source:
        low, high = integer_range(np.dtype(np.int32))
        return np.clip(value, max(low, integer_range(value.dtype)[0]), high)
    return value


def maybe_in_float32(value: Array) -> Array:
    """As int32 comes back from a kernel that only has floats: exact up to 2²⁴, and saturated."""
    if value.dtype.kind not in "iu" or value.dtype.itemsize < 4 or not value.size:
        return value
    if -(2**24) <= value.min() <= value.max() <= 2**24 or not defect(INTEGERS_IN_FLOAT32):
        return value
    held = value.astype(f"i{value.dtype.itemsize}")
    rounded = np.minimum(held.astype(np.int32).astype(np.float32).astype(np.int64), 2**31 - 1)
    # What int32 cannot hold is left alone, since to lose it is another defect.
    return np.where(held == held.astype(np.int32), rounded, held).astype(value.dtype)


def as_operand(value: Array, constant: bool = False, inexact: bool = False) -> Bounded | Array:
    if not is_float(value.dtype):
        if value.dtype == np.uint32 and constant and defect(UINT32_NARROWED):  # fed ones keep their bits
            value = np.asarray(np.minimum(value, 2**31 - 1))
        return maybe_narrowed(value, constant).copy()
    if value.dtype == np.float64 and defect(_INFINITIES_SATURATE):
        value = np.asarray(np.clip(value, np.finfo(np.float32).min, np.finfo(np.float32).max))
    for narrow, rounds in ROUNDED_INPUTS.items():
        if value.dtype.itemsize > 2 and defect(rounds):
            value = value.astype(narrow).astype(value.dtype)
    return taken_in(value, inexact)
