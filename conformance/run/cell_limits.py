"""The limits that a backend shows in one op: their record, what to draw in their place, and what it can claim."""

from collections import Counter
from dataclasses import replace

from conformance.limits.claims import Claim, learn_claims
from conformance.limits.lacks import features_of, is_dtype
from conformance.limits.limits import Limits
from conformance.limits.probes import CHANGING_SIZES
from conformance.triage.classify import Classified
from generators.schema import is_named
from generators.traits import Traits
from reports.records import Cell, Limit

_MOST_KEPT = 2000  # passes and refusals each, from which claims are learnt
_ENOUGH_REFUSED = 10  # cases that have none of the lacks, to believe that the backend lacks the op itself


class CellLimits:
    def __init__(self, cell: Cell, limits: Limits | None) -> None:
        self._cell, self._limits = cell, limits
        self._lacked = {lack.feature for lack in limits.lacks} if limits else set()
        self._met: Counter[str] = Counter()  # cases, by the lack that stopped them
        self._taken: set[str] = set()  # the features of its passes
        self._refused_without_a_lack = 0
        self._passes: list[Traits] = []
        self._refused: list[Traits] = []

    def note(self, name: str, classified: Classified) -> None:
        if self._limits is None:
            return
        result = classified.result
        features = features_of(result.case)
        if result.limit:
            self._record(result.limit, name)
        if fault := self._limits.fault_behind(result):
            self._met[fault.feature] += 1
        if result.verdict == "unsupported":
            self._refused_without_a_lack += self._lacked.isdisjoint(features)
            if len(self._refused) < _MOST_KEPT:
                self._refused.append(classified.traits)
        elif result.verdict == "pass":
            self._taken |= features
            # Such a case passed only because its input sets happened to have the same sizes.
            is_luck = CHANGING_SIZES in self._lacked & features
            if len(self._passes) < _MOST_KEPT and not is_luck:
                self._passes.append(classified.traits)

    def _record(self, limit: Limit, name: str) -> None:
        key = limit.lack, limit.pattern, limit.accepted
        same = next((one for one in self._cell.limits if (one.lack, one.pattern, one.accepted) == key), None)
        if same is None:
            self._cell.limits.append(same := replace(limit, case=name))
        same.count += 1
        if limit.lack:
            self._met[limit.lack] += 1

    def to_draw_around(self) -> tuple[int, set[str]]:
        """How many cases to replace, and the features to avoid. An op may take a type that a plain Add does not."""
        if not self._cell.judged and self._refused_without_a_lack >= _ENOUGH_REFUSED:
            return 0, set()
        avoided = {feature for feature in self._lacked if not (is_dtype(feature) and feature in self._taken)}
        return sum(self._met[feature] for feature in avoided), avoided

    def claims(self) -> list[Claim]:
        """None where the user has made some, or where the backend claims what its listed release computes."""
        if self._limits is None or self._limits.accepts_all:
            return []
        if any(is_named(self._cell.op, pattern) for pattern in self._limits.spec.claims):
            return []
        return learn_claims(self._cell.op, self._passes, self._refused)
