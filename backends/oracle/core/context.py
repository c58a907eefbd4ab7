"""What a formula can ask while it is evaluated: the arithmetic, the reading, a defect, the backend's outputs.

A formula only asks. The judge sees which questions came up in a case, and evaluates it again with other answers.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from generators.case import Case
from generators.dtypes import Array, DType

_VARIANT = " // "


@dataclass(frozen=True, eq=False)
class Arithmetic:
    dtype: DType
    unit: float  # the unit roundoff
    tiny: float  # the smallest normal number; what is below may be flushed to zero
    smallest: float  # subnormal


@cache
def arithmetic_of(dtype: DTypeLike) -> Arithmetic:
    limits = ml_dtypes.finfo(dtype)
    # In float64 the oracle's own roundings are as large as the backend's, so both are counted.
    unit = float(limits.eps) if np.dtype(dtype) == np.float64 else float(limits.eps) / 2
    return Arithmetic(np.dtype(dtype), unit, float(limits.smallest_normal), float(limits.smallest_subnormal))


@dataclass
class Context:
    case: Case | None = None
    arithmetic: Arithmetic = field(default_factory=lambda: arithmetic_of("float32"))
    storage: DType = field(default_factory=lambda: np.dtype("float32"))  # the case's float dtype
    switches: frozenset[str] = frozenset()  # the readings, envelopes and defects that are on
    backend_outputs: Mapping[int, Array] = field(default_factory=dict)
    # What the formula has asked about, in order.
    readings: dict[tuple[str, ...], str] = field(default_factory=dict)
    envelopes: dict[str, bool] = field(default_factory=dict)
    defects: dict[str, bool] = field(default_factory=dict)
    observes: bool = False


_CURRENT: ContextVar[Context] = ContextVar("oracle")
current = _CURRENT.get


@contextmanager
def evaluating(context: Context) -> Iterator[Context]:
    token = _CURRENT.set(context)
    try:
        with np.errstate(all="ignore"):
            yield context
    finally:
        _CURRENT.reset(token)


def the_case() -> Case:
    case = current().case
    assert case is not None
    return case


def dtype_of(name: str) -> DType:
    """The dtype that an input has in the model."""
    return the_case()[name].dtype


def wanted(name: str) -> bool:
    """Whether the node has this output."""
    case = the_case()
    return any(slot.name == name and tensor for slot, tensor in zip(case.schema.outputs, case.outputs))


def reading(*options: str) -> str:
    """One of the ways in which correct runtimes differ by design. The first is the spec's own.

    A backend passes under any that the op's rule accepts. The others serve as diagnoses.
    """
    context = current()
    context.readings[options] = next((option for option in options if option in context.switches), options[0])
    return context.readings[options]


def envelope(name: str) -> bool:
    """Whether to allow a wide band of results. Unlike a reading it reproduces nothing, so it is no diagnosis."""
    context = current()
    context.envelopes[name] = name in context.switches
    return context.envelopes[name]


def defect(cause: str, variant: str = "") -> bool:
    """Whether to compute wrongly in the named way, to see if that explains a mismatch.

    Known findings name the `cause`, so keep its wording. Variants are forms that one cause can take.
    """
    context = current()
    switch = f"{cause}{_VARIANT}{variant}" if variant else cause
    context.defects[switch] = switch in context.switches
    return context.defects[switch]


def cause_of(switch: str) -> str:
    return switch.partition(_VARIANT)[0]


def observed(name: str, shape: tuple[int, ...]) -> Array | None:
    """The backend's own value of an output, if there is one of this shape.

    For a recurrence to restart from, or to learn which of several right answers was chosen. The formula must
    still return what that output should be, or it would be judged against itself.
    """
    context = current()
    context.observes = True
    position = [slot.name for slot in the_case().schema.outputs].index(name)
    output = context.backend_outputs.get(position)
    return output if output is not None and output.shape == shape else None
