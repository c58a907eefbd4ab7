"""Reads a `required_operators_and_types.config`, which lists the ops and types of a reduced build of ONNX Runtime."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

from generators.documents import read_text
from generators.dtypes import DType, name_of
from generators.errors import InputError, nearest

GLOBAL_TYPES = "!globally_allowed_types"
_ALL_IF_EMPTY = "!no_ops_specified_means_all_ops_are_required"
_CPP_NAMES = {
    "float32": "float",
    "float64": "double",
    "float16": "MLFloat16",
    "bfloat16": "BFloat16",
    "bool": "bool",
    "string": "std::string",
    "complex64": "std::complex<float>",
    "complex128": "std::complex<double>",
    "int4": "Int4x2",
    "uint4": "UInt4x2",
    "float4_e2m1fn": "Float4E2M1x2",
    **{f"float8_{kind}": f"Float8{kind.upper()}" for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    **{f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}

# By "inputs" or "outputs" and position, the C++ types that are built. A position that is not named has all.
TypeLimits: TypeAlias = dict[tuple[str, int], set[str]]


def cpp_name(dtype: DType) -> str:
    return _CPP_NAMES.get(name_of(dtype), name_of(dtype))


@dataclass(frozen=True)
class Entry:
    domain: str  # "" for ai.onnx
    opset: int
    op: str
    types: TypeLimits


@dataclass
class OpsConfig:
    path: Path
    entries: list[Entry] = field(default_factory=list)
    global_types: set[str] | None = None
    all_if_empty: bool = False
    made_from: set[str] = field(default_factory=set)  # the file names that ORT's converter notes at the top

    @property
    def has_every_op(self) -> bool:
        return self.all_if_empty and not self.entries

    def type_limits(self, entries: list[Entry]) -> TypeLimits:
        """The types that these entries of one op allow together, by position."""
        slots = set.intersection(*(set(entry.types) for entry in entries)) if entries else set()
        return {slot: set().union(*(entry.types[slot] for entry in entries)) for slot in slots}


def _type_names(names: Any) -> set[str]:
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InputError("types must be a list of C++ type names")
    for name in set(names) - set(_CPP_NAMES.values()):
        raise InputError(f"unknown type {name!r}{nearest(name, _CPP_NAMES.values())}")
    return set(names)


def _type_limits(document: dict[str, Any]) -> TypeLimits:
    limits: TypeLimits = {}
    for side, positions in document.items():
        if side == "custom":  # OneHot's combinations of types
            continue
        is_by_position = isinstance(positions, dict) and all(map(str.isdecimal, positions))
        if side not in ("inputs", "outputs") or not is_by_position:
            raise InputError('type limits must look like {"inputs": {"0": ["float"]}, "outputs": {"0": ["float"]}}')
        limits |= {(side, int(position)): _type_names(names) for position, names in positions.items()}
    return limits


def _ops(text: str) -> Iterator[tuple[str, TypeLimits]]:
    while text := text.lstrip(", \t"):
        name = re.match(r"([A-Za-z_]\w*)\s*", text)
        if name is None:
            raise InputError(f"expected an op's name at {text[:30]!r}")
        text, limits = text[name.end() :], {}
        if text.startswith("{"):
            try:
                document, end = json.JSONDecoder().raw_decode(text)
            except (ValueError, RecursionError) as error:
                raise InputError(f"the types of {name[1]} are not JSON: {getattr(error, 'msg', error)}") from None
            text, limits = text[end:].lstrip(), _type_limits(document)
        if text.startswith("#"):
            raise InputError("a comment needs a line of its own: ONNX Runtime takes this one as part of an op's name")
        if text[:1] not in ("", ","):
            raise InputError(f"expected a comma after {name[1]}, not {text[:30]!r}")
        yield name[1], limits


def _listed(text: str) -> list[str]:
    return [word for word in map(str.strip, text.split(",")) if word]


def _read_line(line: str, config: OpsConfig) -> None:
    head, *rest = (part.strip() for part in line.split(";", 2))
    if head == _ALL_IF_EMPTY and not any(rest):
        config.all_if_empty = True
    elif head == GLOBAL_TYPES and len(rest) == 1:
        if config.global_types is not None:
            raise InputError(f"{GLOBAL_TYPES} is given twice")
        config.global_types = _type_names(_listed(rest[0]))
    elif head.startswith("!"):
        raise InputError(f"expected `{GLOBAL_TYPES};type,...` or `{_ALL_IF_EMPTY}`")
    elif len(rest) != 2 or not re.fullmatch(r"[\w.-]*", head):
        raise InputError("expected `domain;opset[,opset...];Op[,Op...]`")
    elif not (opsets := _listed(rest[0])) or not all(re.fullmatch(r"[0-9]{1,9}", opset) for opset in opsets):
        raise InputError(f"opsets must be whole numbers, not {rest[0]!r}")
    else:
        domain = "" if head == "ai.onnx" else head
        config.entries += [Entry(domain, int(n), op, limits) for op, limits in _ops(rest[1]) for n in opsets]


def read_ops_config(path: Path) -> OpsConfig:
    text = read_text(path, errors="replace")  # only a comment can be other than ASCII
    config = OpsConfig(path)
    for number, line in enumerate(re.split(r"\r*\n|\r", text), 1):
        line = line.replace("\ufeff", "").strip().removesuffix("\x1a")
        try:
            if source := re.fullmatch(r"# - (?:.*[/\\])?(.+\.ort)", line):
                config.made_from.add(source[1])
            elif line and not line.startswith("#"):
                _read_line(line, config)
        except InputError as error:
            raise InputError(f"{path}, line {number}: {error}") from None
    return config
