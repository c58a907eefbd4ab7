"""A case's traits, such as `bias=absent` or `dtype=float16`.

They are computed from the model and its inputs alone, so foreign cases have them too. Users' known findings
name them: add traits freely, but never rename one or change what it means.
"""

import math
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import combinations, permutations
from typing import Any, TypeAlias

import numpy as np

from generators.case import Case, Input
from generators.dtypes import Array, is_float, name_of
from generators.graphs.case import GraphCase
from generators.registry import discover
from generators.schema import Attribute, Schema

Traits: TypeAlias = dict[str, str]
Trigger: TypeAlias = dict[str, str]  # a trait's value, or "not " and a value
TraitFunction: TypeAlias = Callable[[Case], Mapping[str, str | bool]]

ABSENT, _NOT_FINITE = "absent", "not finite"
_SIZE = re.compile(r"[KN]|\w*(size|heads|groups?|dim)")  # of the name of an attribute
_OP_TRAITS: dict[str, list[TraitFunction]] = {}


def op_traits(*ops: str) -> Callable[[TraitFunction], TraitFunction]:
    """Add traits that only these ops have: relations between sizes or values, such as `cache=grows`."""

    def register(function: TraitFunction) -> TraitFunction:
        for op in ops:
            _OP_TRAITS.setdefault(op, []).append(function)
        return function

    return register


def has_own_traits(op: str) -> bool:
    discover(f"{__package__}.ops")
    return op in _OP_TRAITS


def attribute_trait(value: Any, stated: Attribute) -> str:
    if value is None:
        return ABSENT
    if stated.type in ("INT", "STRING"):
        return str(value)
    if stated.type == "INTS" and set(value) in ({0}, {1}):
        return f"all {value[0]}"
    if stated.type == "FLOAT" and value in (stated.default, 0):
        return "default" if value == stated.default else "0"
    return "set"


def _count(n: int) -> str:
    return str(n) if n < 2 else "many"


def _last_axis(size: int) -> str:
    """Against the narrowest vectors, whose width divides that of the others."""
    return "below 8" if size < 8 else "8n with a tail" if size % 8 else "8n"


def _values(value: Array) -> str:
    if value.dtype.kind in "Oc" or not value.size:
        return "ordinary"
    is_native = value.dtype.kind in "iub" or value.dtype.itemsize >= 4
    numbers = value if is_native else value.astype(np.float32)
    low, high = numbers.item(numbers.argmin()), numbers.item(numbers.argmax())  # quicker than min() and max()
    if low == high == 0:
        return "zero"
    if is_float(value.dtype):
        largest = max(-low, high)
        return _NOT_FINITE if not math.isfinite(largest) else "large" if largest > 15 else "ordinary"
    if low < -(2**31) or high >= 2**31:
        return "beyond int32"
    return "negative" if low < 0 else "ordinary"


def _input_traits(name: str, given: Input) -> Traits:
    value = given.value
    found = {
        f"{name}.source": "initializer" if given.constant else "fed",
        f"{name}.rank": str(value.ndim),
        f"{name}.size": _count(value.size),
        f"{name}.values": _values(value),
        f"{name}.last axis": _last_axis(value.shape[-1] if value.ndim else 1),
    }
    for axis, size in enumerate(value.shape):
        found[f"{name}.dim{axis}"] = _count(size)
    return found


def is_aspect(text: str) -> bool:
    """Whether a trait's name can have this after the name of an input and a dot."""
    return bool(re.fullmatch(r"source|rank|size|values|last axis|dim\d+|dtype|slot|attribute", text))


def _relations(case: Case, inputs: Mapping[str, Input]) -> Traits:
    """Between the attributes that are sizes and the axes of the first input. One that does not hold is absent."""
    stated = {
        name: one for name, one in sorted(case.attributes.items()) if isinstance(one, int) and _SIZE.fullmatch(name)
    }
    axes = {f"{name}.dim{n}": size for name in list(inputs)[:1] for n, size in enumerate(inputs[name].value.shape)}
    sizes = {name: size for name, size in (axes | stated).items() if size > 1}
    found = {f"{a} is {b}": "yes" for a, b in combinations(sizes, 2) if sizes[a] == sizes[b]}
    pairs = permutations(stated.keys() & sizes.keys(), 2)
    return found | {
        f"{a} leaves a rest by {b}": "yes" for a, b in sorted(pairs) if "block" in b and sizes[a] % sizes[b]
    }


def is_relation(text: str) -> bool:
    return bool(re.fullmatch(r"[\w.\[\]]+ (is|leaves a rest by) [\w.\[\]]+", text))


def _shapes(inputs: list[Input]) -> str:
    fed = [given for given in inputs if not given.constant]
    if not any(given.symbolic_axes for given in fed):
        return "static"
    return "all symbolic" if all(len(given.symbolic_axes) == given.value.ndim for given in fed) else "symbolic"


def _presence(filled: list[bool], position: int) -> tuple[str, str]:
    """Whether a slot is filled, and how the node writes it."""
    if position >= len(filled):
        return ABSENT, "left off"
    return ("present", "named") if filled[position] else (ABSENT, "empty name")


def attribute_key(schema: Schema, name: str) -> str:
    """An attribute's trait bears its name, unless an input bears it already."""
    return f"{name}.attribute" if schema.has_input(name) else name


def _has_empty_initializer(inputs: Iterable[Input]) -> str:
    return "yes" if any(one.constant and not one.value.size for one in inputs) else "no"


def _of_a_graph(case: GraphCase) -> Traits:
    inputs = [given for given in case.inputs if given]
    dtypes = [given.value.dtype for given in inputs]
    found = {"dtype": name_of(next(filter(is_float, dtypes), dtypes[0]))} if dtypes else {}
    found |= {"shapes": _shapes(inputs), "empty": "no" if all(given.value.size for given in inputs) else "yes"}
    found["empty initializer"] = _has_empty_initializer(inputs)
    labels = case.labels
    return {key: value for key, value in labels.items() if "." not in key} | found | labels


def traits(case: Case) -> Traits:
    """Ordered from the most to the least telling, which settles ties when a trigger is chosen."""
    if isinstance(case, GraphCase):
        return _of_a_graph(case)
    schema = case.schema
    inputs = {schema.input_name(position): given for position, given in enumerate(case.inputs) if given}
    found = {
        attribute_key(schema, name): attribute_trait(case.attributes.get(name), stated)
        for name, stated in schema.attributes.items()
    }
    details: Traits = {}
    for prefix, slots, filled in (
        ("", schema.inputs, [given is not None for given in case.inputs]),
        ("output ", schema.outputs, [bool(name) for name in case.outputs]),
    ):
        for position, slot in enumerate(slots):
            if slot.optional:
                found[prefix + slot.name], details[f"{prefix}{slot.name}.slot"] = _presence(filled, position)
    found["empty"] = "yes" if any(not given.value.size for given in inputs.values()) else "no"
    found["empty initializer"] = _has_empty_initializer(inputs.values())
    found["sizes"] = "large" if any(max(one.value.shape, default=0) > 1024 for one in inputs.values()) else "small"
    found["consumer"] = "yes" if case.consumer else "no"
    found["shapes"] = _shapes(list(inputs.values()))
    for name, given in inputs.items():
        found.setdefault("dtype", name_of(given.value.dtype))
        found[f"{name}.dtype"] = name_of(given.value.dtype)
        details |= _input_traits(name, given)
    discover(f"{__package__}.ops")
    for function in _OP_TRAITS.get(case.op, []):
        for key, value in function(case).items():
            found[key] = value if isinstance(value, str) else "yes" if value else "no"
    return found | details | _relations(case, inputs)


def named_value(condition: str) -> str:
    """The value that a condition asks for or forbids. "not finite" is a value, and no negation."""
    return condition if condition == _NOT_FINITE else condition.removeprefix("not ")


def holds(key: str, condition: str, traits: Traits) -> bool:
    value = named_value(condition)
    return (traits.get(key, ABSENT) == value) == (value == condition)


def matches(trigger: Mapping[str, str], traits: Traits) -> bool:
    return all(holds(key, condition, traits) for key, condition in trigger.items())
