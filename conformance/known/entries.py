"""A known finding: the record of a runtime's fault. The cases that show exactly that fault are expected failures."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path

from packaging.specifiers import SpecifierSet

from backends.adapters._ort_passes import RULES
from backends.cpu import FAMILIES
from backends.kinds import TOOLS, VARIANTS, BackendSpec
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
    traits: Sequence[Mapping[str, tuple[str, ...]]]  # alternative sets of conditions, of which a case must meet one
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
    # A witness that passes proves nothing, as where the fault reads memory that it does not own.
    intermittent: bool = False
    passed: Collection[str] = ()  # fingerprints of cases within the traits that were right in the drafted run
    built_in: bool = False
    of_listed_release: bool = False  # on another build, the entry excuses only what the listed release gets wrong too
    # The entry is from a backend with the same code; only its errors hold, unless its witness fails alike.
    borrowed: bool = False

    @property
    def fault(self) -> str:
        return self.same_as or self.id

    @property
    def is_draft(self) -> bool:
        return self.reason.startswith(DRAFT_MARK)

    @property
    def broad(self) -> bool:
        """Whether the entry takes failures that no diagnosis or message identifies, so their cause is only presumed."""
        takes_any_output = self.wrong_values or self.wrong_shape or self.missing
        return bool(takes_any_output or self.crash or self.timeout or self.takes_any_error)

    @property
    def is_of_a_special_kernel(self) -> bool:
        """Whether the fault needs a certain kind of processor.

        A fault of all x86 processors does not count: it may be in the portable code, such as a division by zero.
        """
        return self.cpu not in ((), ("x86",))

    @property
    def takes_any_error(self) -> bool:
        return _ANY in self.error

    @property
    def can_corrupt(self) -> bool:
        """Whether the fault may corrupt the worker.

        A fault that can kill a process can also leave it alive and damaged.
        """
        return self.crash or (self.intermittent and FLAKY.text not in self.diagnosis)

    def errors_alone(self) -> "KnownFinding":
        """The entry with error messages as its only symptom.

        A message identifies its fault on any backend, which a crash or a wrong output does not.
        """
        return replace(self, diagnosis=(), wrong_values=(), wrong_shape=(), missing=(), crash=False, timeout=False)

    def is_about(self, op: str) -> bool:
        base = PATTERNS[op].variant_of if self.suite == "fusions" and op in PATTERNS else ""
        return any(fnmatchcase(name, pattern) for name in filter(None, (op, base)) for pattern in self.op)

    def holds_in(self, version: str) -> bool:
        """Whether the entry is about this version of its runtime."""
        release = release_of(version)
        return not self.versions or (release is not None and release in self.versions)

    def applies_to(self, version: str, processor_features: Collection[str]) -> bool:
        """Whether the entry is for this version of the runtime and this processor."""
        if not self.holds_in(version):
            return False
        has = {*processor_features, *(name for name, feature in FAMILIES.items() if feature in processor_features)}
        return all((name.removeprefix("not ") in has) != name.startswith("not ") for name in self.cpu)

    def covers(self, traits: Traits) -> bool:
        """Whether a case with these traits is within the entry's trigger."""
        return within((conditions.items() for conditions in self.traits), traits)

    def shows(self, cause: Cause) -> bool:
        """Whether the cause is one of the entry's symptoms, and comes from the same pass of the optimiser."""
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


def names_of(spec: BackendSpec) -> list[str]:
    """The names by which a known finding can mean this backend. A built-in variant has its runtime's too."""
    names = [spec.kind, spec.name]
    if spec.is_built_in and spec.kind in VARIANTS:
        names.append(VARIANTS[spec.kind])
    return names


def borrowed_by(kind: str, known: Iterable[KnownFinding]) -> list[KnownFinding]:
    """The known findings of `ort` that may also hold for another `kind` of ONNX Runtime backend.

    ort-wasm is compiled from the CPU's kernels. The other providers share only the CPU's schemas and checks of inputs.
    """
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
    """A case's fingerprint for an entry's `passed`. It ignores the consumer, which is dropped for some backends."""
    return fingerprint(replace(case, consumer=False))


def matching(known: Iterable[KnownFinding], cause: Cause, traits: Traits) -> list[KnownFinding]:
    return [entry for entry in known if entry.shows(cause) and entry.covers(traits)]
