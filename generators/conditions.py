"""Conditions on a case's traits, as known findings, claims and `--where` state them."""

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Annotated, Any, TypeAlias

import msgspec

from generators.documents import FilledText, Table, checked_value, listed
from generators.errors import InputError
from generators.traits import Traits, holds, named_value

# A trait, with the values of which it must have one; or with "not " before each, those of which it must have none.
Condition: TypeAlias = tuple[str, tuple[str, ...]]
Conditions: TypeAlias = tuple[Condition, ...]  # which must all hold

Tables = Annotated[Table | Annotated[list[Table], msgspec.Meta(min_length=1)], "a table, or a list of tables"]
_Values = Annotated[
    FilledText | int | Annotated[list[FilledText | int], msgspec.Meta(min_length=1)],
    "a value that is not empty, or a list of such",
]


def from_table(table: Mapping[str, Any], prefix: str = "") -> Iterator[Condition]:
    for key, value in table.items():
        if isinstance(value, dict):  # TOML reads an unquoted A.rank as a table within a table
            yield from from_table(value, f"{prefix}{key}.")
        else:
            yield prefix + key, tuple(map(str, listed(checked_value(value, _Values, f"`{prefix}{key}`"))))


def from_text(text: str) -> Condition:
    """Such as `bits=4,8` or `bias!=absent`."""
    parts = re.fullmatch(r"\s*([^=]*?[^=!\s])\s*(!?)==?([^=]*)", text)
    values = [value.strip() for value in parts[3].split(",")] if parts else []
    if not parts or not all(values):
        raise InputError(f"--where {text!r} is not TRAIT=VALUE, TRAIT!=VALUE or TRAIT=A,B; repeat it for each trait")
    return parts[1], tuple("not " * len(parts[2]) + value for value in values)


def forbids(values: Sequence[str]) -> bool:
    return all(named_value(value) != value for value in values)


def as_text(conditions: Iterable[Condition]) -> str:
    def one(key: str, values: Sequence[str]) -> str:
        shown = map(named_value, values) if forbids(values) else values
        return f"{key}{'!' * forbids(values)}={','.join(shown)}"

    return " and ".join(one(*condition) for condition in conditions)


def unmet(conditions: Iterable[Condition], traits: Traits) -> Conditions:
    return tuple(
        (key, values)
        for key, values in conditions
        if not (all if forbids(values) else any)(holds(key, value, traits) for value in values)
    )


def within(alternatives: Iterable[Iterable[Condition]], traits: Traits) -> bool:
    return any(not unmet(conditions, traits) for conditions in alternatives)
