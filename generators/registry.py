"""Finds what each op has by importing the modules of a package, so that no list of ops is kept by hand."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def discover(package: str) -> None:
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        importlib.import_module(module.name)


class Registry(Mapping[str, Entry]):
    """Entries by op name, which the modules of `package` add as they are imported."""

    def __init__(self, package: str) -> None:
        self._package = package
        self._entries: dict[str, Entry] = {}

    def add(self, op: str, entry: Entry) -> None:
        if op in self._entries:
            raise ValueError(f"{op} is defined twice in {self._package}")
        self._entries[op] = entry

    def __getitem__(self, op: str) -> Entry:
        discover(self._package)
        return self._entries[op]

    def __iter__(self) -> Iterator[str]:
        discover(self._package)
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        discover(self._package)
        return len(self._entries)
