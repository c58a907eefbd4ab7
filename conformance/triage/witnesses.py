"""Tries the witnesses of known findings, since a fault that has been fixed excuses nothing any more."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.kinds import VARIANTS
from backends.process import Backend
from conformance.check.verdict import CheckResult
from conformance.known.entries import KnownFinding
from conformance.triage.classify import Classified, Classifier
from generators.folder import read_cases


@dataclass
class Witnessed:
    known: list[KnownFinding] = field(default_factory=list)  # those that still hold
    shown: dict[KnownFinding, CheckResult] = field(default_factory=dict)
    fixed: list[str] = field(default_factory=list)
    new: list[Classified] = field(default_factory=list)  # witnesses that fail in a way that nothing excuses


class Witnesses:
    """Of one backend. Each witness runs once, however many ops its entry lists."""

    def __init__(self, backend: Backend, known: Sequence[KnownFinding]) -> None:
        self._backend, self._known = backend, known
        self._cache: dict[KnownFinding, Classified] = {}

    def _about(self, op: str) -> list[KnownFinding]:
        return [entry for entry in self._known if entry.is_about(op)]

    def _tried(self, entry: KnownFinding) -> Classified:
        if entry not in self._cache:
            classifier, cases = Classifier(self._backend, self._about(entry.op[0])), read_cases(entry.witness)
            self._cache[entry] = classifier.classify(cases, confirm=True, awaited=entry)
        return self._cache[entry]

    def of(self, op: str) -> Witnessed:
        found = Witnessed()
        for entry in self._about(op):
            tried, is_own = self._tried(entry), entry.op[0] == op
            result = tried.result
            found.new += [tried] * bool(is_own and tried.new and not entry.borrowed)
            # A refusal shows nothing, and nor does a pass by luck or under a wider bound.
            # A variant of a backend may not reach the witness's kernel.
            is_exact = not self._backend.spec.precision and entry.backend != VARIANTS.get(self._backend.spec.kind)
            is_wide = result.loose or bool(result.comparison and result.comparison.envelopes)
            passes = is_exact and result.verdict == "pass" and not (is_wide or entry.intermittent)
            if any(map(entry.shows, result.causes)):
                found.shown |= {entry: result} if is_own else {}
            elif entry.borrowed and (is_own or passes):
                entry = entry.errors_alone()
            elif passes:
                found.fixed += [entry.id] * (op in entry.op)
                continue
            found.known.append(entry)
        return found
