"""Finds what each op has by importing the modules of a package, so that no list of ops is kept by hand."""

import importlib
import pkgutil
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from typing import Any, TypeVar

Entry = TypeVar("Entry")
Function = TypeVar("Function", bound=Callable[..., Any])


@cache
def discover(package: str, without: str = "") -> None:
    """Imports all modules of `package`, except those within its subpackage `without`."""
    for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
        if not module.name.startswith(f"{without}."):
            importlib.import_module(module.name)


class Table(dict[str, Entry]):
    """Entries by op name, each of which may be defined only once. Unlike a Registry, it imports nothing."""

    def __init__(self, owner: str) -> None:
        super().__init__()
        self._owner = owner

    def add(self, op: str, entry: Entry) -> None:
        if op in self:
            raise ValueError(f"{op} is defined twice in {self._owner}")
        self[op] = entry


class Registry(Mapping[str, Entry]):
    """Entries by op name, which the modules of `package` add as they are imported.

    Modules that must not import their registry add to a `table` of a lower layer. `without` is as for `discover`.
    """

    def __init__(self, package: str, table: Table[Entry] | None = None, without: str = "") -> None:
        self._package, self._without = package, without
        self._entries: Table[Entry] = Table(package) if table is None else table

    def add(self, op: str, entry: Entry) -> None:
        self._entries.add(op, entry)

    def __getitem__(self, op: str) -> Entry:
        discover(self._package, self._without)
        return self._entries[op]

    def __iter__(self) -> Iterator[str]:
        discover(self._package, self._without)
        return iter(sorted(self._entries))

    def __len__(self) -> int:
        discover(self._package, self._without)
        return len(self._entries)
