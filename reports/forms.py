"""In which forms a backend runs an op: its types, its optional inputs and outputs, and its attributes."""

from dataclasses import dataclass

from reports.records import FAILURES, Cell

_NO_TYPES = {"omitted", "given", "default", "other", "present", "absent"}  # what the other parts of a schema are set to
_SHORT = {"bfloat": "bf", "float": "f", "uint": "u", "int": "i", "complex": "c"}


@dataclass(frozen=True)
class Forms:
    """The parts of an op's schema that were drawn, such as `T=float16` or `bias=present`, by the best that they got."""

    passing: list[str]  # at least one case with it passes tightly
    failing: list[str]  # none does, and some fail
    unproven: list[str]  # its cases are loose or inconclusive, or agree with an unconfirmed oracle
    refused: list[str]  # all its cases were refused
    types: list[str]  # the passing values of the op's first type parameter

    @property
    def drawn(self) -> int:
        return len(self.passing) + len(self.failing) + len(self.unproven) + len(self.refused)


def _short(dtype: str) -> str:
    prefix = next((prefix for prefix in _SHORT if dtype.startswith(prefix)), "")
    return _SHORT.get(prefix, "") + dtype.removeprefix(prefix)


def _main_types(parts: list[str], passing: list[str]) -> list[str]:
    pairs = [(key, value) for key, _, value in (part.partition("=") for part in parts)]
    types = [(key, value) for key, value in pairs if value and value not in _NO_TYPES]
    return [_short(value) for key, value in types if key == types[0][0] and f"{key}={value}" in passing]


def forms_of(cell: Cell) -> Forms:
    passing, failing, unproven, refused = [], [], [], []
    for part, tried in cell.coverage.items():
        states = {state for state, count in tried.items() if count}
        if "pass" in states and cell.status == "confirmed":
            passing.append(part)
        elif states & {"known", *FAILURES} and "pass" not in states:
            failing.append(part)
        elif states - {"unsupported"}:
            unproven.append(part)
        elif states:
            refused.append(part)
    return Forms(passing, failing, unproven, refused, _main_types(list(cell.coverage), passing))
