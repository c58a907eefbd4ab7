"""Tries the witnesses of known findings, since a fault that has been fixed excuses nothing any more.

A witness is the stored case that shows an entry's fault. One that passes tightly is announced as fixed, and its entry
then excuses nothing in any op. One that is refused, or needs a relaxed tolerance, proves nothing. One that fails in
another way is a new finding.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from backends.kinds import VARIANTS
from backends.process import Backend
from conformance.check.causes import Cause
from conformance.check.verdict import Checker, CheckResult
from conformance.known.entries import KnownFinding
from conformance.limits.limits import Limits
from conformance.triage.classify import Classified, Classifier
from conformance.triage.regression import regression
from generators.folder import read_cases


@dataclass
class Witnessed:
    known: list[KnownFinding] = field(default_factory=list)  # the entries that still hold
    shown: dict[KnownFinding, CheckResult] = field(default_factory=dict)
    disproved: set[str] = field(default_factory=set)  # the ids of the entries whose witness passes here
    fixed: list[str] = field(default_factory=list)  # those of them to announce as fixed
    new: list[Classified] = field(default_factory=list)  # witnesses that fail in a way that nothing excuses


class Witnesses:
    """The known findings of one backend, with their witnesses' results. Each witness runs once for all its ops."""

    def __init__(self, backend: Backend, known: Sequence[KnownFinding], limits: Limits | None = None) -> None:
        self._backend, self._known, self.limits = backend, known, limits
        self._cache: dict[KnownFinding, Classified] = {}

    def _about(self, op: str) -> list[KnownFinding]:
        return [entry for entry in self._known if entry.is_about(op)]

    def _tried(self, entry: KnownFinding) -> Classified:
        if entry not in self._cache:
            classifier = Classifier(self._backend, self._about(entry.op[0]), limits=self.limits)
            self._cache[entry] = classifier.classify(read_cases(entry.witness), confirm=True, awaited=entry)
        return self._cache[entry]

    def _with_its_release(self, entry: KnownFinding, result: CheckResult) -> KnownFinding:
        """The entry, marked as being about the listed release too if that fails a user's witness in the same way."""
        listed = None if entry.of_listed_release else getattr(self._backend, "listed", None)
        if listed is None or regression(result, next(filter(entry.shows, result.causes)), entry, listed):
            return entry
        return replace(entry, of_listed_release=True)

    def _needs_another_processor(self, entry: KnownFinding) -> bool:
        """Whether a built-in entry's witness passes only because its fault needs another processor.

        That is so if the listed release passes the witness too, since then nothing has been fixed.
        """
        if not entry.built_in or getattr(self._backend, "is_listed", False):
            return entry.built_in
        listed = getattr(self._backend, "listed", None)
        return listed is not None and Checker(listed).check(read_cases(entry.witness)).verdict == "pass"

    def reproduces(self, entry: KnownFinding, cause: Cause) -> bool:
        """Whether the entry's witness fails with this very diagnosis or message, and by the same pass."""
        return any(cause.key == one.key for one in self._tried(entry).result.causes)

    def of(self, op: str) -> Witnessed:
        """Tries the witnesses of an op's known findings, and returns which entries hold and which are fixed."""
        found = Witnessed()
        for entry in self._about(op):
            tried, is_own = self._tried(entry), entry.op[0] == op
            result = tried.result
            if is_own and tried.new and not entry.borrowed:
                found.new.append(tried)
            # A refusal shows nothing, and nor does a pass by luck or under a wider bound.
            # A variant of a backend may not reach the witness's kernel.
            is_exact = not self._backend.spec.precision and entry.backend != VARIANTS.get(self._backend.spec.kind)
            is_wide = result.loose or bool(result.comparison and result.comparison.envelopes)
            passes = is_exact and result.verdict == "pass" and not (is_wide or entry.intermittent)
            if any(map(entry.shows, result.causes)):
                entry = self._with_its_release(entry, result)
                if is_own and not result.regression:
                    found.shown[entry] = result
            elif entry.borrowed and (is_own or passes):
                entry = entry.errors_alone()
            elif passes:
                found.disproved.add(entry.id)
                if op in entry.op and not self._needs_another_processor(entry):
                    found.fixed.append(entry.id)
                continue
            found.known.append(entry)
        return found
