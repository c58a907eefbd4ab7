"""Defects to plant in a backend that is otherwise right. Each is made from an op's schema and formula alone."""

import inspect
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import combinations, product
from random import Random
from typing import Any, TypeAlias, TypeVar
from unittest.mock import patch

import numpy as np

from backends.oracle.core import bounded
from backends.oracle.core.context import Switch, ignored
from backends.oracle.core.narrowing import ROUNDED_INPUTS
from backends.oracle.core.quantization import ROUNDS_TIES_AWAY, TRUNCATES
from backends.oracle.driver.catalog import FORMULAS
from backends.oracle.driver.evaluation import Evaluation, evaluate
from generators.case import Case
from generators.dtypes import Array, integer_range, is_float, is_integer
from generators.real import forms_of
from generators.schema import schemas

# From a case and its right outputs, the wrong ones; None where the defect does not come into play.
Wrong: TypeAlias = Callable[[Case, Evaluation], Sequence[Array] | None]

Option = TypeVar("Option")

TWO_CONDITIONS = "two conditions"
_PAIRS = 3  # of conditions, for each op
_WIDTHS = 8, 16, 32, 64, 128  # of vectors and tiles
AT_A_REAL_SIZE = "only at a real size"
_PANEL, _MANY = 1024, 2**16  # kernels split an axis into such panels, and a tensor of this many elements among threads
_SWITCHES = {
    TRUNCATES: "a wrong rounding",
    ROUNDS_TIES_AWAY: "a wrong rounding",
    ROUNDED_INPUTS["float16"]: "a lower precision",
}


@dataclass(frozen=True)
class Defect:
    kind: str
    name: str
    wrong: Wrong
    # The same slip without its condition. If that changes an output, the defect counts though no case may meet it.
    unconditional: Wrong | None = None


def outputs_of(evaluation: Evaluation) -> list[Array]:
    return [output.rounded() for output in evaluation.outputs]


def switched(switch: Switch) -> Wrong:
    return lambda case, spec: outputs_of(evaluate(case, frozenset([switch]))) if switch in spec.asked.defects else None


def _times(array: Array, factor: float) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(array.astype(np.float64) * factor).astype(array.dtype)


def _one_more(array: Array) -> Array:
    numbers = array.astype(np.float64)
    top = integer_range(array.dtype)[1] if is_integer(array.dtype) else np.inf
    return np.where(numbers < top, numbers + 1, numbers - 1).astype(array.dtype)


def with_input(name: str, change: Callable[[Array], Array | None]) -> Wrong:
    def wrong(case: Case, _: Evaluation) -> list[Array] | None:
        value = case.value(name)
        changed = None if value is None else change(value)
        return None if changed is None else outputs_of(evaluate(case.with_value(name, changed)))

    return wrong


def with_attribute(name: str, change: Callable[[Any], Any]) -> Wrong:
    def wrong(case: Case, _: Evaluation) -> list[Array] | None:
        value = change(case.attributes.get(name))
        return (
            None if value is None else outputs_of(evaluate(replace(case, attributes={**case.attributes, name: value})))
        )

    return wrong


def _default(name: str, value: float) -> Wrong:
    return with_attribute(name, lambda given: value if given is None else None)


def _spoiled(array: Array, factor: float) -> Array:
    return _times(array, factor) if is_float(array.dtype) else _one_more(array) if is_integer(array.dtype) else array


def _scaled_result(_: Case, spec: Evaluation) -> list[Array]:
    return [_times(output, 1.001) if is_float(output.dtype) else output for output in outputs_of(spec)]


def _wrong_tail(_: Case, spec: Evaluation) -> list[Array] | None:
    first, *rest = outputs_of(spec)
    if not first.ndim or first.shape[-1] < 16 or not first.shape[-1] % 16:
        return None
    first[..., -1] = first[..., -2]
    return [first, *rest]


def _dropped_tail(axis: int, width: int | None, array: Array) -> Array | None:
    """What lies past the last whole `width` reads as 0. Without a width, the last element does."""
    size = array.shape[axis] if array.ndim >= -axis else 0
    tail = min(size, 1) if width is None else size % width * (size > width)
    if not tail:
        return None
    array = array.copy()
    np.moveaxis(array, axis, 0)[-tail:] = 0
    return array


def _some(options: Sequence[Option], count: int, name: str, seed: int | None) -> Sequence[Option]:
    return options if seed is None else Random(f"{name}{seed or ''}").sample(options, min(count, len(options)))


def _tails(op: str, cases: Sequence[Case], seed: int | None) -> Iterator[Defect]:
    """On the last two axes of the first two inputs, which include those that are summed over."""
    for position, axis in product(range(min(2, len(schemas()[op].inputs))), (-1, -2)):
        name = schemas()[op].input_name(position)
        values = (value for case in cases if (value := case.value(name)) is not None and value.dtype.kind != "O")
        # Other axes are counts, or multiples by the op's definition.
        if any(value.ndim >= -axis and value.shape[axis] > 8 and value.shape[axis] % 2 for value in values):
            for width in _some(_WIDTHS, 1, f"{op} {name} {axis}", seed):
                wrong, always = (with_input(name, partial(_dropped_tail, axis, one)) for one in (width, None))
                yield Defect("a wrong tail", f"axis {axis} of `{name}`, past a multiple of {width}", wrong, always)


def _first_element_for_all(array: Array) -> Array | None:
    return np.full_like(array, array.flat[0]) if array.size > 1 else None


def first_row_for_all(array: Array) -> Array | None:
    return array[:1].repeat(len(array), 0) if array.ndim > 1 and len(array) > 1 else None


def _sums_in_float16(case: Case, _: Evaluation) -> list[Array]:
    stored_sum = bounded._stored_sum

    def narrow(total: Array, *rest: Any) -> bounded.Bounded:  # where it overflowed, any suite would notice
        return stored_sum(np.where(np.abs(total) < 6e4, np.asarray(total).astype(np.float16), total), *rest)

    with patch.object(bounded, "_stored_sum", narrow), np.errstate(over="ignore"):
        return outputs_of(evaluate(case))


def conditions_of(op: str) -> dict[str, Callable[[Case], bool]]:
    def has_input(name: str) -> Callable[[Case], bool]:
        return lambda case: case.value(name) is not None

    def has_attribute(name: str) -> Callable[[Case], bool]:
        default = schemas()[op].attributes[name].default
        return lambda case: case.attributes.get(name, default) != default

    def is_fed(case: Case) -> bool:
        return not any(given.constant for given in case.inputs if given)

    def first(case: Case) -> Array:
        return next(given.value for given in case.inputs if given)

    return {
        "a batch": lambda case: first(case).ndim > 1 and len(first(case)) > 1,
        "no initializers": is_fed,
        "float16": lambda case: first(case).dtype == np.float16,
        **{slot.name: has_input(slot.name) for slot in schemas()[op].inputs if slot.optional},
        **{name: has_attribute(name) for name, stated in schemas()[op].attributes.items() if not stated.required},
    }


def _under_both(*conditions: Callable[[Case], bool]) -> Wrong:
    def wrong(case: Case, spec: Evaluation) -> list[Array] | None:
        holds = all(condition(case) for condition in conditions)
        return [_spoiled(output, 1.05) for output in outputs_of(spec)] if holds else None

    return wrong


def _wrong_last_of_many(axis: int, _: Case, spec: Evaluation) -> list[Array] | None:
    first, *rest = outputs_of(spec)
    if first.ndim < -axis or first.shape[axis] <= _PANEL:
        return None
    lines = np.moveaxis(first, axis, 0)
    lines[-1] = lines[-2]
    return [first, *rest]


def _first_panel_only(array: Array) -> Array | None:
    """What lies past the first panel of the longest axis reads as 0."""
    if max(array.shape, default=0) <= _PANEL:
        return None
    array = array.copy()
    np.moveaxis(array, int(np.argmax(array.shape)), 0)[_PANEL:] = 0
    return array


def _wrapped_offsets(array: Array) -> Array | None:
    return np.resize(array.reshape(-1)[:_MANY], array.shape) if array.size > _MANY else None


def _slightly_scaled(_: Case, spec: Evaluation) -> list[Array]:
    return [
        _times(output, 1.01 if output.itemsize == 2 else 1.0001) if is_float(output.dtype) else output
        for output in outputs_of(spec)
    ]


def _if_large(wrong: Wrong) -> Wrong:
    def on_large(case: Case, spec: Evaluation) -> Sequence[Array] | None:
        is_large = any(given.value.size > _MANY for given in case.inputs if given)
        return wrong(case, spec) if is_large else None

    return on_large


def _at_real_sizes(op: str) -> Iterator[Defect]:
    for axis, line in ((-1, "column"), (-2, "row")):
        yield Defect(AT_A_REAL_SIZE, f"the last of over {_PANEL} {line}s is wrong", partial(_wrong_last_of_many, axis))
    names = [slot.name for slot in schemas()[op].inputs]
    for name in dict.fromkeys([*names[:2], *(name for name in names if name in ("past", "past_key", "past_value"))]):
        yield Defect(AT_A_REAL_SIZE, f"`{name}` is dropped past {_PANEL}", with_input(name, _first_panel_only))
    yield Defect(AT_A_REAL_SIZE, f"offsets into `{names[0]}` wrap at 16 bits", with_input(names[0], _wrapped_offsets))
    yield Defect(
        AT_A_REAL_SIZE, "a large result is off by 0.01%, or by 1% in a 16-bit type", _if_large(_slightly_scaled)
    )
    yield Defect(AT_A_REAL_SIZE, "a large case's sums are rounded to float16", _if_large(_sums_in_float16))


def defects_of(op: str, expected: Sequence[Evaluation], seed: int | None) -> Iterator[Defect]:
    """`expected` are evaluations of some cases, which tell the defects that the op's formula can name.

    The seed picks the widths of tails and the pairs of conditions. Without one, all are taken.
    """
    schema, parameters = schemas()[op], inspect.signature(FORMULAS[op]).parameters
    for switch in dict.fromkeys(switch for spec in expected for switch in spec.asked.defects):
        # `N` only repeats a weight's shape.
        if switch.ignores_a_part and not switch.form_of and switch is not ignored("N"):
            yield Defect("an attribute or input ignored", switch.text, switched(switch))
        elif switch in _SWITCHES:
            yield Defect(_SWITCHES[switch], switch.text, switched(switch))
    yield Defect("a lower precision", "sums are rounded to float16", _sums_in_float16)
    for name, stated in schema.attributes.items():
        default = parameters[name].default if name in parameters and stated.default is None else stated.default
        if stated.type == "FLOAT" and isinstance(default, float) and default and not stated.required:
            factor = 10 if "eps" in name else 1.01
            yield Defect(
                "a default off", f"`{name}` defaults to {factor} times its value", _default(name, default * factor)
            )
        if stated.type == "FLOAT" and name in ("scale", "alpha"):
            yield Defect("a scale off by 0.1%", f"`{name}`", with_attribute(name, lambda v: v and v * 1.001))
        if stated.type == "INT" and "window" in name and "cache" not in name:
            wider = with_attribute(name, lambda size: size + 1 if size and size > 0 else None)
            yield Defect("a zero point or window off by one", f"`{name}`", wider)
    for slot in schema.inputs:
        if "scale" in slot.name.lower() and all(map(is_float, slot.dtypes)):
            yield Defect("a scale off by 0.1%", f"`{slot.name}`", with_input(slot.name, lambda v: _times(v, 1.001)))
        if "zero_point" in slot.name:
            yield Defect("a zero point or window off by one", f"`{slot.name}`", with_input(slot.name, _one_more))
        if "scale" in slot.name.lower() or "zero_point" in slot.name:
            per_tensor = with_input(slot.name, _first_element_for_all)
            yield Defect("a wrong stride", f"`{slot.name}` is read as per tensor", per_tensor)
        elif not slot.variadic and (slot is schema.inputs[0] or "mask" in slot.name or "bias" in slot.name):
            first_row = with_input(slot.name, first_row_for_all)
            yield Defect("a wrong stride", f"each batch element reads the first of `{slot.name}`", first_row)
    yield Defect("a scale off by 0.1%", "the result", _scaled_result)
    yield Defect("a wrong tail", "past a multiple of 16", _wrong_tail)
    yield from _tails(op, [spec.asked.case for spec in expected if spec.asked.case], seed)
    if forms_of(op):
        yield from _at_real_sizes(op)
    conditions = conditions_of(op)
    for pair in _some(list(combinations(conditions, 2)), _PAIRS, op, seed):
        yield Defect(TWO_CONDITIONS, " with ".join(pair), _under_both(*(conditions[name] for name in pair)))
