"""Each op's attributes, inputs, outputs and types, from a snapshot of ONNX Runtime's schemas."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cache, cached_property, lru_cache
from pathlib import Path
from typing import Any

from generators.dtypes import DType, from_onnx_name

CONTRIB_DOMAIN = "com.microsoft"


@dataclass(frozen=True)
class Attribute:
    type: str
    required: bool
    default: Any  # None where the schema states none, or only in its text


@dataclass(frozen=True)
class Slot:
    """An input or output position of a node."""

    name: str
    type: str  # a type parameter such as "T", or one fixed type
    dtypes: tuple[DType, ...]
    optional: bool
    variadic: bool
    sparse: bool = False  # the model declares a sparse tensor; a case holds its dense form


@dataclass(frozen=True)
class Schema:
    op: str
    domain: str
    version: int
    attributes: dict[str, Attribute]
    inputs: tuple[Slot, ...]
    outputs: tuple[Slot, ...]
    waves: dict[str, int]  # of each attribute, input and output that the op gained later, from 1 on

    def input_slot(self, position: int) -> Slot:
        return self.inputs[position if position < len(self.inputs) else -1]

    def input_name(self, position: int) -> str:
        """The members of a variadic input are called `inputs[0]`, `inputs[1]` and so on."""
        slot = self.input_slot(position)
        return f"{slot.name}[{position - len(self.inputs) + 1}]" if slot.variadic else slot.name

    def input_position(self, name: str) -> int:
        if name in self._positions:
            return self._positions[name]
        base, _, index = name.partition("[")
        return self._positions[base] + int(index.rstrip("]"))

    def has_input(self, name: str) -> bool:
        return name in self._positions

    @cached_property
    def _positions(self) -> dict[str, int]:
        return {slot.name: position for position, slot in enumerate(self.inputs)}


def _slots(rows: list[list[str]], types: dict[str, list[str]]) -> tuple[Slot, ...]:
    def dtypes(parameter: str) -> tuple[DType, ...]:
        return tuple(from_onnx_name(text.partition("(")[2][:-1]) for text in types.get(parameter, [parameter]))

    def is_sparse(parameter: str) -> bool:
        return types.get(parameter, [parameter])[0].startswith("sparse_")

    return tuple(
        Slot(name, parameter, dtypes(parameter), option == "optional", option == "variadic", is_sparse(parameter))
        for name, parameter, option in rows
    )


@cache
def schemas() -> dict[str, Schema]:
    snapshot, additions = (
        json.loads(Path(__file__).with_name(name).read_bytes()) for name in ("schemas.json", "additions.json")
    )
    return {
        op: Schema(
            op,
            facts["domain"],
            facts["version"],
            {name: Attribute(*row) for name, row in facts["attributes"].items()},
            _slots(facts["inputs"], facts["types"]),
            _slots(facts["outputs"], facts["types"]),
            {name: wave for wave, names in enumerate(additions.get(op, []), 1) for name in names},
        )
        for op, facts in snapshot.items()
    }


def without_domain(name: str) -> str:
    """In lower case."""
    name = name.strip().lower()
    for domain in (CONTRIB_DOMAIN, "ai.onnx"):
        name = name.removeprefix(f"{domain}::").removeprefix(f"{domain}.")
    return name


@lru_cache(maxsize=1 << 14)
def is_named(op: str, pattern: str) -> bool:
    """By a name or a glob, in any case, with or without its domain."""
    return fnmatchcase(op.lower(), without_domain(pattern))
