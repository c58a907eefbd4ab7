"""In which forms a backend runs an op: its types, its optional inputs and outputs, and its attributes."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from reports.records import FAILURES, Cell

_NO_TYPES = {"omitted", "given", "default", "other", "present", "absent"}  # what the other parts of a schema are set to
_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}
_IN_WORDS = {"default": "at its default", "other": "at another value"}


@dataclass
class Forms:
    """The forms of an op, such as `T=float16` or `bias=present`, by the best result that a case with each got."""

    passing: list[str] = field(default_factory=list)  # at least one case passes, and not loosely
    failing: list[str] = field(default_factory=list)  # none does, and some fail
    unproven: list[str] = field(default_factory=list)  # all are loose or inconclusive, or the oracle is unconfirmed
    refused: list[str] = field(default_factory=list)  # all were refused
    untried: list[str] = field(default_factory=list)  # no case had it
    types: list[str] = field(default_factory=list)  # the passing values of the op's first type parameter


def _short(dtype: str) -> str:
    prefix = next((prefix for prefix in _SHORT if dtype.startswith(prefix)), "")
    return _SHORT.get(prefix, "") + dtype.removeprefix(prefix)


def _main_types(parts: list[str], passing: list[str]) -> list[str]:
    pairs = [(key, value) for key, _, value in (part.partition("=") for part in parts)]
    types = [(key, value) for key, value in pairs if value and value not in _NO_TYPES]
    return [_short(value) for key, value in types if key == types[0][0] and f"{key}={value}" in passing]


def forms_of(cell: Cell) -> Forms:
    forms = Forms()
    for part, tried in cell.coverage.items():
        states = {state for state, count in tried.items() if count}
        if "pass" in states and cell.status == "confirmed":
            forms.passing.append(part)
        elif states & {"known", *FAILURES} and "pass" not in states:
            forms.failing.append(part)
        elif states - {"unsupported"}:
            forms.unproven.append(part)
        elif states:
            forms.refused.append(part)
        else:
            forms.untried.append(part)
    forms.types = _main_types(list(cell.coverage), forms.passing)
    return forms


def by_name(parts: Iterable[str], cell: Cell) -> dict[str, list[str]]:
    """Groups forms for reading: `T=float16` and `T=float32` give `type T` with both values."""
    grouped: dict[str, list[str]] = {}
    for name, _, value in (part.partition("=") for part in parts):
        if value == "given" and f"{name}=omitted" not in cell.coverage:  # every node has it
            continue
        grouped.setdefault(name if value in _NO_TYPES else f"type {name}", []).append(_IN_WORDS.get(value, value))
    return grouped
