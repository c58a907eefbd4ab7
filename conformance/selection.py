"""Turns the names and globs that users type into ops."""

from collections.abc import Sequence
from fnmatch import fnmatchcase

from conformance.status import status_of
from generators.errors import InputError, nearest
from generators.ops import GENERATORS
from generators.schema import CONTRIB_DOMAIN, schemas


def _matching(pattern: str) -> list[str]:
    name = pattern.strip().lower()
    for domain in (CONTRIB_DOMAIN, "ai.onnx"):
        name = name.removeprefix(f"{domain}::").removeprefix(f"{domain}.")
    if ops := [op for op in GENERATORS if fnmatchcase(op.lower(), name)]:
        return ops
    for op in schemas():
        if op.lower() == name:
            standing = status_of(op)
            raise InputError(f"{op} is {standing.status}: {standing.reason}")
    raise InputError(f"unknown op {pattern}{nearest(name, GENERATORS)}")


def select_ops(patterns: Sequence[str] | None) -> list[str]:
    return sorted({op for pattern in patterns or ["*"] for op in _matching(pattern)})
