"""The limits that a backend shows in one op: their record, what to draw in their place, and what it can claim."""

from collections import Counter
from dataclasses import replace

from conformance.check.execute import Runner
from conformance.limits.claims import Claim, learn_claims
from conformance.limits.lacks import features_of, is_dtype
from conformance.limits.limits import Limits
from conformance.triage.classify import Classified
from generators.schema import is_named
from generators.traits import Traits
from reports.records import Cell, Limit

_MOST_KEPT = 2000  # passes and refusals each, from which claims are learnt
_ENOUGH_REFUSED = 10  # refusals without any missing feature, after which the op itself counts as unsupported


def _key(limit: Limit) -> tuple[str, str, str, bool]:
    return limit.lack, limit.pattern, limit.trade, limit.accepted


class CellLimits:
    def __init__(self, cell: Cell, backend: Runner, limits: Limits | None) -> None:
        self._cell, self._backend, self._limits = cell, backend, limits
        self._lacked = {lack.feature for lack in limits.lacks} if limits else set()
        self._met: Counter[str] = Counter()  # cases, by the lack that stopped them
        self._taken: set[str] = set()  # the features of the cases that passed
        self._refused_without_a_lack = 0
        self._passes: list[tuple[Traits, set[str]]] = []
        self._refused: list[Traits] = []

    def note(self, name: str, classified: Classified) -> None:
        if self._limits is None:
            return
        result = classified.result
        features = features_of(result.case)
        for limit in [result.limit] if result.limit else self._limits.trades_in(result, self._backend):
            self._record(limit, name)
        if fault := self._limits.fault_behind(result):
            self._met[fault.feature] += 1
        if result.verdict == "unsupported":
            self._refused_without_a_lack += self._lacked.isdisjoint(features)
            if len(self._refused) < _MOST_KEPT:
                self._refused.append(classified.traits)
        elif result.verdict == "pass":
            self._taken |= features
            if len(self._passes) < _MOST_KEPT:
                self._passes.append((classified.traits, features))

    def _record(self, limit: Limit, name: str) -> None:
        same = next((one for one in self._cell.limits if _key(one) == _key(limit)), None)
        if same is None:
            self._cell.limits.append(same := replace(limit, case=name))
        same.count += 1
        if limit.lack:
            self._met[limit.lack] += 1

    def to_draw_around(self) -> tuple[int, set[str]]:
        """How many cases to replace by further ones, and the features that those must avoid.

        A dtype in which this op has passed is not avoided, since an op may take a type that a plain Add does not.
        """
        if not self._cell.judged and self._refused_without_a_lack >= _ENOUGH_REFUSED:
            return 0, set()
        avoided = {feature for feature in self._lacked if not (is_dtype(feature) and feature in self._taken)}
        return sum(self._met[feature] for feature in avoided), avoided

    def claims(self) -> list[Claim]:
        """The claims learnt for the op.

        Empty if the user has stated claims for it, or if the backend claims what its listed release computes.
        """
        if self._limits is None or self._limits.accepts_all:
            return []
        if any(is_named(self._cell.op, pattern) for pattern in self._limits.spec.claims):
            return []
        # A case that passed in spite of a lack was lucky, as with two input sets that have the same sizes.
        lacked = {feature for feature in self._lacked if not is_dtype(feature)}
        sure = [traits for traits, features in self._passes if lacked.isdisjoint(features)]
        return learn_claims(self._cell.op, sure or [traits for traits, _ in self._passes], self._refused)
