"""Tries the witnesses of known findings, since a fault that has been fixed excuses nothing any more."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from backends.process import Backend
from conformance.check.isolate import isolated
from conformance.check.verdict import CheckResult
from conformance.known.entries import KnownFinding
from conformance.triage.classify import Classifier
from generators.folder import read_cases


@dataclass
class Witnessed:
    known: list[KnownFinding] = field(default_factory=list)  # those that still hold
    shown: dict[KnownFinding, CheckResult] = field(default_factory=dict)
    fixed: list[str] = field(default_factory=list)


def try_witnesses(op: str, backend: Backend, known: Sequence[KnownFinding]) -> Witnessed:
    known = [entry for entry in known if entry.is_about(op)]
    checker, found = Classifier(backend, known).checker, Witnessed()
    for entry in known:
        if entry.op[0] == op:
            result = checker.check(cases := read_cases(entry.witness))
            result = isolated(checker, cases, result, in_doubt=not any(map(entry.shows, result.causes)))
            if any(map(entry.shows, result.causes)):
                found.shown[entry] = result
            elif entry.borrowed:
                entry = entry.errors_alone()
            elif not (result.causes or entry.intermittent or backend.spec.precision):  # that gives a wider bound
                found.fixed.append(entry.id)
                continue
        found.known.append(entry)
    return found
