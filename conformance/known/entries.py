"""A known finding: a runtime's fault, which excuses the cases that show exactly it."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import SpecifierSet

from backends.adapters._ort_passes import RULES
from backends.cpu import FAMILIES
from backends.kinds import TOOLS
from backends.listed import release_of
from conformance.check.causes import FLAKY, STALE, UNSTABLE, Cause
from conformance.check.messages import without_particulars
from generators.case import Case
from generators.conditions import within
from generators.drawing import fingerprint
from generators.graphs.patterns import PATTERNS
from generators.traits import Traits

DRAFT_MARK = "DRAFT"  # begins a reason that nobody has written yet
_ANY = "*"  # any message, or any output


@dataclass(frozen=True, eq=False)
class KnownFinding:
    id: str
    backend: str
    op: tuple[str, ...]
    reason: str
    witness: Path
    versions: SpecifierSet
    traits: Sequence[Mapping[str, tuple[str, ...]]]  # alternatives
    suite: str = "ops"
    by: tuple[str, ...] = ()  # the optimiser's passes that may be to blame for a graph
    cpu: tuple[str, ...] = ()
    report: str = ""
    same_as: str = ""  # the entry with the same root cause, with which it counts as one fault
    diagnosis: tuple[str, ...] = ()
    error: tuple[str, ...] = ()
    stage: str = ""
    crash: bool = False
    timeout: bool = False
    wrong_values: tuple[str, ...] = ()
    wrong_shape: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    intermittent: bool = False  # it reads memory that it does not own, say, so a witness that passes proves nothing
    passed: Collection[str] = ()  # the fingerprints of cases within its traits that were right when it was drafted
    built_in: bool = False
    of_listed_release: bool = False  # so on another build it excuses only what that release gets wrong too
    borrowed: bool = False  # from a backend with the same code; only its errors hold, unless its witness fails alike

    @property
    def fault(self) -> str:
        return self.same_as or self.id

    @property
    def is_draft(self) -> bool:
        return self.reason.startswith(DRAFT_MARK)

    @property
    def broad(self) -> bool:
        """It takes failures that no diagnosis or message pins down, so their cause is only presumed to be its fault."""
        takes_any_output = self.wrong_values or self.wrong_shape or self.missing
        return bool(takes_any_output or self.crash or self.timeout or self.takes_any_error)

    @property
    def is_of_a_special_kernel(self) -> bool:
        """One for a certain processor. A fault of all x86 may be in the portable code, such as a division by zero."""
        return self.cpu not in ((), ("x86",))

    @property
    def takes_any_error(self) -> bool:
        return _ANY in self.error

    @property
    def can_corrupt(self) -> bool:
        """A fault that can kill a process can also leave it alive and damaged."""
        return self.crash or (self.intermittent and FLAKY.text not in self.diagnosis)

    def errors_alone(self) -> "KnownFinding":
        """A message identifies its fault on any backend, which a crash or a wrong output does not."""
        return replace(self, diagnosis=(), wrong_values=(), wrong_shape=(), missing=(), crash=False, timeout=False)

    def is_about(self, op: str) -> bool:
        base = PATTERNS[op].variant_of if self.suite == "fusions" and op in PATTERNS else ""
        return any(fnmatchcase(name, pattern) for name in filter(None, (op, base)) for pattern in self.op)

    def applies_to(self, version: str, processor_features: Collection[str]) -> bool:
        release = release_of(version)
        if self.versions and (release is None or release not in self.versions):
            return False
        has = {*processor_features, *(name for name, feature in FAMILIES.items() if feature in processor_features)}
        return all((name.removeprefix("not ") in has) != name.startswith("not ") for name in self.cpu)

    def covers(self, traits: Traits) -> bool:
        return within((conditions.items() for conditions in self.traits), traits)

    def shows(self, cause: Cause) -> bool:
        # A transformer of ONNX Runtime stands for all its rules.
        rules = [rule for name in self.by for rule in RULES.get(name, "").split()]
        if cause.by not in (*(self.by or [""]), *rules):
            return False
        if cause.diagnosis is STALE and self.wrong_values and UNSTABLE.text in self.diagnosis:
            return True  # without glibc, memory that is read before it is written holds what an earlier run left
        if cause.kind == "diagnosis":
            return cause.text in self.diagnosis
        if cause.outputs:
            return _ANY in getattr(self, cause.kind) or set(cause.outputs) <= set(getattr(self, cause.kind))
        if self.stage not in ("", cause.stage):
            return False
        if cause.kind == "error":
            messages = cause.text, without_particulars(cause.text), cause.gist
            return any(part == _ANY or part in message for part in self.error for message in messages)
        return self.crash if cause.kind == "crash" else self.timeout


def borrowed_by(kind: str, known: Iterable[KnownFinding]) -> list[KnownFinding]:
    """ort-wasm is compiled from the CPU's kernels. ORT's other providers share its schemas and checks of inputs."""
    if not kind.startswith("ort-") or kind in TOOLS:  # a kernel's fault is never laid to an offline optimiser
        return []
    lent = [entry for entry in known if entry.backend == "ort"]
    lent = [entry for entry in lent if entry.error or not entry.is_of_a_special_kernel]
    lent = [entry.errors_alone() if entry.is_of_a_special_kernel else entry for entry in lent]
    if kind != "ort-wasm":
        lent = [replace(entry.errors_alone(), crash=entry.crash and entry.stage == "load") for entry in lent]
        lent = [entry for entry in lent if entry.error or entry.crash]
    # WebNN loads a model with symbolic sizes only when it runs.
    return [replace(entry, borrowed=True, stage="" if kind == "ort-webnn" else entry.stage) for entry in lent]


def name_in_passed(case: Case) -> str:
    """Without its consumer, which is dropped for a backend that lacks it."""
    return fingerprint(replace(case, consumer=False))


def matching(known: Iterable[KnownFinding], cause: Cause, traits: Traits) -> list[KnownFinding]:
    return [entry for entry in known if entry.shows(cause) and entry.covers(traits)]
