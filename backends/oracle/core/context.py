"""What a formula can ask while it is evaluated: the arithmetic, the reading, a defect, the backend's outputs.

A formula only asks. The checker sees which questions came up in a case, and evaluates it again with other answers.

Define each reading and diagnosis once, as a constant beside the formula that asks for it. Call `reading` where correct
runtimes differ by design, and `defect` where a runtime could be wrong in a way that has a name.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike

from generators.case import Case
from generators.dtypes import Array, DType
from generators.model import declared_outputs

# By their texts, those that have been defined so far. `driver.catalog.switches_by_text` gives them all.
DEFINED_SWITCHES: dict[str, "Switch"] = {}


@dataclass(frozen=True, eq=False)
class Switch:
    """Each is a constant, whose name is its id. Users' files name its text, so that never changes; no code reads it."""

    text: str
    of_activations: bool = False  # its distance from the spec's own reading is activation-quantization noise
    floats_only: bool = False  # on integer outputs it moves a few codes by one step, as nearly any small fault does
    names_a_defect: bool = True  # or several faults can be behind it, which only their triggers tell apart
    ignores_a_part: bool = False
    leaves_unwritten: bool = False  # so the same inputs can give a right output once, and a wrong one the next time
    changes_shapes: bool = False  # so a model must leave the sizes of its outputs open
    is_finer: bool = False  # an envelope that is narrower than the spec's own rounding, and so does not contain it
    form_of: "Switch | None" = None  # where one diagnosis can take several forms

    def __post_init__(self) -> None:
        if not self.form_of and DEFINED_SWITCHES.setdefault(self.text, self) is not self:
            raise ValueError(f"{self.text!r} is defined twice")

    @property
    def diagnosis(self) -> "Switch":
        return self.form_of or self


class Reading(Switch):
    """A way in which correct runtimes differ by design. Where the op's rule does not accept it, it is a diagnosis."""


class Envelope(Reading):
    """A reading that is a wide band of results. It reproduces nothing, so it is never a diagnosis."""


class Diagnosis(Switch):
    """A named way to be wrong."""

    def in_another_form(self) -> "Diagnosis":
        return replace(self, form_of=self)


@cache
def ignored(part: str) -> Diagnosis:
    """An attribute is taken at its default, or an input as absent."""
    return Diagnosis(f"`{part}` is ignored", ignores_a_part=True)


STORAGE = " storage"  # after a dtype's name, for a precision that stores each step in it but sums in float32


@dataclass(frozen=True, eq=False)
class Arithmetic:
    """The number format that a backend is held to. With `wide`, sums and functions are computed in that wider one."""

    dtype: DType
    unit: float  # the unit roundoff of a step's result
    tiny: float  # what is below this may be flushed to zero
    smallest: float  # subnormal
    wide: "Arithmetic | None" = None

    @property
    def inner(self) -> "Arithmetic":
        """That within a sum or a function."""
        return self.wide or self


@cache
def arithmetic_of(precision: DTypeLike) -> Arithmetic:
    if isinstance(precision, str) and precision.endswith(STORAGE):
        narrow, wide = arithmetic_of(precision.removesuffix(STORAGE)), arithmetic_of("float32")
        return replace(narrow, tiny=max(narrow.smallest, wide.tiny), wide=wide)
    limits = ml_dtypes.finfo(precision)
    # In float64 the oracle's own roundings are as large as the backend's, so both are counted.
    unit = float(limits.eps) if np.dtype(precision) == np.float64 else float(limits.eps) / 2
    return Arithmetic(np.dtype(precision), unit, float(limits.smallest_normal), float(limits.smallest_subnormal))


@dataclass
class Context:
    case: Case | None = None
    arithmetic: Arithmetic = field(default_factory=lambda: arithmetic_of("float32"))
    storage: DType = field(default_factory=lambda: np.dtype("float32"))  # the case's float dtype
    switches: frozenset[Switch] = frozenset()  # the readings, envelopes and defects that are on
    backend_outputs: Mapping[int, Array] = field(default_factory=dict)
    values_only: bool = False  # no radius is wanted, so the work on it is skipped
    # What the formula has asked about, in order.
    readings: dict[tuple[Reading, ...], Reading] = field(default_factory=dict)
    envelopes: dict[Envelope, bool] = field(default_factory=dict)
    defects: dict[Diagnosis, bool] = field(default_factory=dict)
    observes: bool = False
    has_other_answers: bool = False  # that are right too, so that no stored outputs and allowances can judge the case
    undefined: bool = False  # a NaN or an overflow within a graph has left nothing to judge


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


def values_only() -> bool:
    context = current(None)
    return context is not None and context.values_only


def the_case() -> Case:
    case = current().case
    assert case is not None
    return case


def dtype_of(name: str) -> DType:
    """The dtype that an input has in the model."""
    return the_case()[name].dtype


def declared_dtype(output: str, otherwise: DType) -> DType:
    """Of an output whose type nothing else settles. A model that was read declares it."""
    case = the_case()
    names = [case.schema.outputs[position].name for position in case.output_positions]
    declared = dict(zip(names, declared_outputs(case.model))).get(output) if case.model else None
    allowed = next(slot.dtypes for slot in case.schema.outputs if slot.name == output)
    return declared if declared is not None and declared in allowed else otherwise


def wanted(name: str) -> bool:
    """Whether the node has this output."""
    case = the_case()
    return any(slot.name == name and tensor for slot, tensor in zip(case.schema.outputs, case.outputs))


def reading(*options: Reading) -> Reading:
    """The one that is on. The first is the spec's own."""
    context = current()
    context.readings[options] = next((option for option in options if option in context.switches), options[0])
    return context.readings[options]


def envelope(band: Envelope) -> bool:
    context = current()
    context.envelopes[band] = is_on = band in context.switches
    return is_on


def defect(diagnosis: Diagnosis) -> bool:
    """Whether to compute wrongly in the named way, to see if that explains a mismatch."""
    context = current()
    context.defects[diagnosis] = is_on = diagnosis in context.switches
    return is_on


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


def other_answers_if(condition: object) -> None:
    """Say whether the backend really has a choice in this case, such as between two tokens that tie."""
    current().has_other_answers |= bool(condition)
