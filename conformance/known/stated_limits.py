"""The `[[limits]]` tables of a known-findings file: what a backend lacks, trades, refuses and claims."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from backends.config import claims_from, refusals_from
from backends.kinds import BackendSpec
from generators.conditions import Conditions
from generators.documents import FilledText, Table, Texts, checked, listed
from generators.errors import InputError

_KEYS: dict[str, Any] = {"backend": FilledText, "lacks": Texts, "trades": Texts, "refusals": Texts, "claims": Table}


@dataclass(frozen=True)
class StatedLimits:
    backend: str
    lacks: tuple[str, ...]
    trades: tuple[str, ...]
    refusals: tuple[str, ...]
    claims: Mapping[str, list[Conditions]]

    def is_about(self, spec: BackendSpec) -> bool:
        return self.backend in (spec.kind, spec.name)


def stated_limits(table: dict[str, Any]) -> StatedLimits:
    checked(table, _KEYS, "`{}`")
    if "backend" not in table:
        raise InputError("`backend` is missing")
    lacks, trades = (tuple(listed(table.get(key, ()))) for key in ("lacks", "trades"))
    return StatedLimits(table["backend"], lacks, trades, refusals_from(table, ""), claims_from(table, ""))


def with_stated(spec: BackendSpec, tables: Iterable[StatedLimits]) -> BackendSpec:
    """The backend's spec with the refusals and claims of its tables added to those of opconform.toml."""
    for table in (table for table in tables if table.is_about(spec)):
        claims = {op: [*spec.claims.get(op, ()), *table.claims.get(op, ())] for op in {**spec.claims, **table.claims}}
        spec = replace(spec, refusals=(*spec.refusals, *table.refusals), claims=claims)
    return spec
