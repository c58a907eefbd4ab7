"""The traits that an op's cases have, and the values that each can take."""

from functools import cache

from generators.drawing import draw_cases
from generators.dtypes import name_of
from generators.ops import GENERATORS
from generators.schema import schemas
from generators.traits import ABSENT, attribute_key
from generators.traits import traits as traits_of

_SAMPLE = 300
_COUNTS = {"0", "1", "many"}
_BY_ASPECT = {
    "source": {"fed", "initializer"},
    "size": _COUNTS,
    "dim": _COUNTS,
    "values": {"ordinary", "zero", "large", "not finite", "negative", "beyond int32"},
    "last axis": {"below 8", "8n", "8n with a tail"},
    "slot": {"named", "empty name", "left off"},
}
_BY_ATTRIBUTE_TYPE = {"FLOAT": {"default", "0", "set"}, "INTS": {"all 0", "all 1", "set"}}


@cache
def drawn_values(op: str) -> dict[str, set[str]]:
    """Those of a sample of generated cases."""
    values: dict[str, set[str]] = {}
    for _, case in draw_cases(op, 0, _SAMPLE) if op in GENERATORS else ():
        for key, value in traits_of(case).items():
            values.setdefault(key, set()).add(value)
    return values


def values_of(op: str, key: str) -> set[str]:
    """All but the numbers of a rank or an integer attribute, of which it has only those that are drawn."""
    schema, (subject, _, aspect) = schemas()[op], key.partition(".")
    values = {ABSENT, *drawn_values(op).get(key, ()), *_BY_ASPECT.get(aspect.rstrip("0123456789"), ())}
    if "dtype" in (key, aspect):
        values |= {name_of(dtype) for slot in schema.inputs for dtype in slot.dtypes}
    if subject in schema.attributes and key == attribute_key(schema, subject):
        values |= _BY_ATTRIBUTE_TYPE.get(schema.attributes[subject].type, set())
    elif not aspect and (schema.has_input(key) or key.startswith("output ")):
        values.add("present")
    return values | ({"yes", "no"} if values & {"yes", "no"} else set())


def can_be(op: str, key: str, value: str) -> bool:
    attribute = schemas()[op].attributes.get(key.removesuffix(".attribute"))
    is_number = key.endswith(".rank") or (attribute is not None and attribute.type == "INT")
    return (is_number and value.removeprefix("-").isdecimal()) or value in values_of(op, key)
