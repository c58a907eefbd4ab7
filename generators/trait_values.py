"""The traits that an op's cases have, and the values that each can take."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache
from itertools import islice

from generators.conditions import Condition, forbids
from generators.dtypes import name_of
from generators.errors import InputError, nearest
from generators.graphs.mutations import KINDS
from generators.graphs.walk import forms_of
from generators.graphs.writing import case_of
from generators.ops import GENERATORS
from generators.schema import schemas
from generators.steering import sample
from generators.traits import ABSENT, Traits, attribute_key, has_own_traits, is_aspect, is_relation, named_value, traits

_COUNTS, _YES_NO = {"0", "1", "many"}, {"yes", "no"}
_OF_EVERY_OP = {
    **dict.fromkeys(("empty", "empty initializer", "consumer"), _YES_NO),
    "sizes": {"small", "large"},
    "shapes": {"static", "symbolic", "all symbolic"},
}
_BY_ASPECT = {
    "source": {"fed", "initializer"},
    "size": _COUNTS,
    "dim": _COUNTS,
    "values": {"ordinary", "zero", "large", "not finite", "negative", "beyond int32"},
    "last axis": {"below 8", "8n", "8n with a tail"},
    "slot": {"named", "empty name", "left off"},
}
_BY_ATTRIBUTE_TYPE = {"FLOAT": {"default", "0", "set"}, "INTS": {"all 0", "all 1", "set"}}
_FOR_OWN_TRAITS = 40  # cases that show the names of an op's own traits


def _drawn(op: str) -> Iterator[Traits]:
    return (found for _, found in (sample(op) if op in GENERATORS else ()))


@cache
def drawn_values(op: str) -> dict[str, set[str]]:
    """Those of a sample of generated cases."""
    values: dict[str, set[str]] = {}
    for key, value in (pair for found in _drawn(op) for pair in found.items()):
        values.setdefault(key, set()).add(value)
    return {
        key: some | ({ABSENT} if any(key not in one for one in _drawn(op)) else set()) for key, some in values.items()
    }


def graph_traits(ops: Iterable[str]) -> set[str]:
    """The names of those that the graphs of these patterns can have."""
    return {*KINDS, *(f"{kind}.how" for kind in KINDS), *(key for op in ops for key in _forms(op))}


@cache
def _forms(op: str) -> set[str]:
    return {key for _, _, sketch in forms_of(op) for key in traits(case_of(sketch, op))}


def has_trait(op: str, key: str) -> bool:
    schema, (subject, _, aspect) = schemas()[op], key.partition(".")
    optional = [slot.name for slot in schema.inputs if slot.optional]
    optional += [f"output {slot.name}" for slot in schema.outputs if slot.optional]
    if key in (*_OF_EVERY_OP, "dtype", *optional, *(attribute_key(schema, name) for name in schema.attributes)):
        return True
    if aspect == "slot":
        return subject in optional
    if aspect != "attribute" and is_aspect(aspect) and schema.has_input(subject.partition("[")[0]):
        return True
    if is_relation(key) and any(key in found for found in _drawn(op)):
        return True
    return has_own_traits(op) and any(key in found for found in islice(_drawn(op), _FOR_OWN_TRAITS))


def _stated_values(op: str, key: str) -> set[str]:
    """Those that follow from the schema."""
    schema, (subject, _, aspect) = schemas()[op], key.partition(".")
    values = {*_OF_EVERY_OP.get(key, ()), *_BY_ASPECT.get(aspect.rstrip("0123456789"), ())}
    if "dtype" in (key, aspect):
        slots = [slot for slot in schema.inputs if key == "dtype" or slot.name == subject.partition("[")[0]]
        values |= {name_of(dtype) for slot in slots for dtype in slot.dtypes}
    if subject in schema.attributes and key == attribute_key(schema, subject):
        values |= _BY_ATTRIBUTE_TYPE.get(schema.attributes[subject].type, set())
    elif not aspect and (schema.has_input(key) or key.startswith("output ")):
        values.add("present")
    return values if key in (*_OF_EVERY_OP, "dtype") else {ABSENT, *values}


def values_of(op: str, key: str) -> set[str]:
    """All but the numbers of a rank or an integer attribute, of which it has only those that are drawn."""
    values = _stated_values(op, key) | drawn_values(op).get(key, set())
    return values | (_YES_NO if values & _YES_NO else set())


def can_be(op: str, key: str, value: str) -> bool:
    attribute = schemas()[op].attributes.get(key.removesuffix(".attribute"))
    is_number = key.endswith(".rank") or (attribute is not None and attribute.type == "INT")
    if (is_number and value.removeprefix("-").isdecimal()) or value in _stated_values(op, key):
        return True
    subject, _, aspect = key.partition(".")
    if key in (*_OF_EVERY_OP, "dtype") or (aspect == "dtype" and subject not in schemas()[op].attributes):
        return False
    return any(found.get(key) == value for found in _drawn(op)) or value in values_of(op, key)


def can_meet(op: str, condition: Condition) -> bool:
    key, values = condition
    return forbids(values) or ABSENT in values or (has_trait(op, key) and any(can_be(op, key, v) for v in values))


def in_order(values: set[str]) -> list[str]:
    return sorted(
        values, key=lambda value: (0, int(value), "") if value.removeprefix("-").isdecimal() else (1, 0, value)
    )


def check_condition(ops: Sequence[str], condition: Condition) -> None:
    """A misspelt name would count as absent, and so widen or void the condition in silence."""
    key, values = condition
    subject = ops[0] if len(ops) == 1 else "the selected ops"
    owners = [op for op in ops if has_trait(op, key)]
    if not owners:
        names = dict.fromkeys(name for op in ops for found in islice(_drawn(op), 1 + 20 // len(ops)) for name in found)
        main = [name for name in names if "." not in name and (len(ops) <= 3 or name in (*_OF_EVERY_OP, "dtype"))]
        hint = nearest(key, names).replace("?", "? There are") or "; there are"
        more = f"more, which `opconform ops --traits {ops[0] if len(ops) == 1 else 'NAME'}` lists"
        raise InputError(f"`{key}` is no trait of {subject}{hint} {', '.join(main)}, and {more}")
    for value in map(named_value, values):
        if not any(can_be(op, key, value) for op in owners):
            real = in_order({one for op in owners[:3] for one in values_of(op, key)})
            hint = nearest(value, real).replace("?", "? It can be") or "; it can be"
            raise InputError(f"`{key}` is never {value!r} in {subject}{hint} {', '.join(real)}")
