"""Known findings: runtime faults that excuse the cases which show exactly them. docs/findings.md has the format."""

import re
import tomllib
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from packaging.specifiers import InvalidSpecifier, SpecifierSet
from packaging.version import Version

from conformance.causes import Cause, without_particulars
from conformance.trigger import holds
from generators.errors import InputError, nearest
from generators.folder import read_cases
from generators.schema import schemas
from generators.traits import Traits, is_aspect
from generators.traits import traits as traits_of

FORMAT = 1
BUILT_IN = Path(__file__).with_name("known")

_ANY = "*"  # any message, or any output
_TEXTS = ("id", "backend", "reason", "witness", "versions", "stage", "report")
_LISTS = ("op", "cpu", "diagnosis", "error", "wrong_values", "wrong_shape", "missing")
_FLAGS = ("crash", "timeout", "intermittent")
_REQUIRED = ("id", "backend", "op", "reason", "witness")
_SYMPTOMS = ("diagnosis", "error", "crash", "timeout", "wrong_values", "wrong_shape", "missing")


@dataclass(frozen=True, eq=False)
class KnownFinding:
    id: str
    backend: str
    op: tuple[str, ...]
    reason: str
    witness: Path
    versions: SpecifierSet
    traits: Sequence[Mapping[str, tuple[str, ...]]]  # alternatives
    cpu: tuple[str, ...] = ()
    report: str = ""
    diagnosis: tuple[str, ...] = ()
    error: tuple[str, ...] = ()
    stage: str = ""
    crash: bool = False
    timeout: bool = False
    wrong_values: tuple[str, ...] = ()
    wrong_shape: tuple[str, ...] = ()
    missing: tuple[str, ...] = ()
    intermittent: bool = False  # it reads memory that it does not own, say, so a witness that passes proves nothing
    borrowed: bool = False  # from a backend with the same code; only its errors hold, unless its witness fails alike

    @property
    def broad(self) -> bool:
        """It excuses what no diagnosis or message pins down, so it could hide another fault within its traits."""
        return bool(self.wrong_values or self.wrong_shape or self.missing or _ANY in self.error)

    def errors_alone(self) -> "KnownFinding":
        """A message identifies its fault on any backend, which a crash or a wrong output does not."""
        return replace(self, diagnosis=(), wrong_values=(), wrong_shape=(), missing=(), crash=False, timeout=False)

    def is_about(self, op: str) -> bool:
        return any(fnmatchcase(op, pattern) for pattern in self.op)

    def applies_to(self, version: str, processor_features: Collection[str]) -> bool:
        release = release_of(version)
        if self.versions and (release is None or release not in self.versions):
            return False
        return all((name.removeprefix("not ") in processor_features) != name.startswith("not ") for name in self.cpu)

    def covers(self, traits: Traits) -> bool:
        return any(
            all(_any_of(key, values, traits) for key, values in conditions.items()) for conditions in self.traits
        )

    def shows(self, cause: Cause) -> bool:
        if cause.kind == "diagnosis":
            return cause.text in self.diagnosis
        if cause.outputs:
            return _ANY in getattr(self, cause.kind) or set(cause.outputs) <= set(getattr(self, cause.kind))
        if self.stage not in ("", cause.stage):
            return False
        if cause.kind == "error":
            messages = cause.text, without_particulars(cause.text)
            return any(part == _ANY or part in message for part in self.error for message in messages)
        return self.crash if cause.kind == "crash" else self.timeout


def borrowed_by(kind: str, known: Iterable[KnownFinding]) -> list[KnownFinding]:
    """ort-wasm is compiled from the CPU's kernels. ORT's other providers share its schemas and checks of inputs."""
    lent = [entry for entry in known if kind.startswith("ort-") and entry.backend == "ort"]
    lent = [entry.errors_alone() if entry.cpu else entry for entry in lent if entry.error or not entry.cpu]
    if kind != "ort-wasm":
        lent = [replace(entry.errors_alone(), crash=entry.crash and entry.stage == "load") for entry in lent]
        lent = [entry for entry in lent if entry.error or entry.crash]
    # WebNN loads a model with symbolic sizes only when it runs.
    return [replace(entry, borrowed=True, stage="" if kind == "ort-webnn" else entry.stage) for entry in lent]


def release_of(version: str) -> Version | None:
    """The release in a runtime's version, such as 2026.5.1 in "2026.5.1-23000-abcdef"."""
    numbers = re.search(r"\d+(\.\d+)*", version)
    return Version(numbers[0]) if numbers else None


def _any_of(key: str, values: Sequence[str], traits: Traits) -> bool:
    """A list allows any of its values; a list of negations forbids all of them."""
    combine = all if all(value.startswith("not ") for value in values) else any
    return combine(holds(key, value, traits) for value in values)


def excuse(known: Sequence[KnownFinding], cause: Cause, traits: Traits) -> KnownFinding | None:
    return next((entry for entry in known if entry.shows(cause) and entry.covers(traits)), None)


def _texts(key: str, value: Any, numbers: bool = False) -> tuple[str, ...]:
    values = value if isinstance(value, list) else [value]
    if not values or not all(
        (isinstance(one, str) and one.strip()) or (numbers and type(one) is int) for one in values
    ):
        raise InputError(f"`{key}` must be a text that is not empty, or a list of such")
    return tuple(map(str, values))


def _entry(table: dict[str, Any], folder: Path) -> KnownFinding:
    keys = (*_TEXTS, *_LISTS, *_FLAGS, "traits")
    for key, value in table.items():
        if key not in keys:
            raise InputError(f"unknown key `{key}`{nearest(key, keys)}")
        if key in _TEXTS and not isinstance(value, str):
            raise InputError(f"`{key}` must be a text")
        if key in _FLAGS and not isinstance(value, bool):
            raise InputError(f"`{key}` must be true or false")
    if missing := [key for key in _REQUIRED if not table.get(key)]:
        raise InputError(f"`{missing[0]}` is missing or empty")
    if not any(table.get(key) for key in _SYMPTOMS):
        raise InputError(f"it needs a symptom: one of {', '.join(_SYMPTOMS)}")
    if table.get("stage", "load") not in ("load", "run"):
        raise InputError('`stage` must be "load" or "run"')
    fields: dict[str, Any] = table | {key: _texts(key, table[key]) for key in _LISTS if key in table}
    for number, op in enumerate(fields["op"]):
        if op not in schemas() and not (number and any(fnmatchcase(name, op) for name in schemas())):
            raise InputError(f"unknown op {op}{nearest(op, schemas())}")
    try:
        fields["versions"] = SpecifierSet(table.get("versions", ""))
    except InvalidSpecifier:
        raise InputError(f'`versions` must be a range such as ">=1.26,<1.28", not {table["versions"]!r}') from None
    alternatives = table.get("traits", {})
    alternatives = alternatives if isinstance(alternatives, list) else [alternatives]
    if not alternatives or not all(isinstance(one, dict) for one in alternatives):
        raise InputError("`traits` must be a table, or a list of tables")
    fields["traits"] = [dict(_conditions(one)) for one in alternatives]
    fields["witness"] = folder / table["witness"]
    if not (fields["witness"] / "model.onnx").is_file():
        raise InputError(f"its witness {fields['witness']} is not a case folder")
    return KnownFinding(**fields)


def _conditions(table: dict[str, Any], prefix: str = "") -> Iterable[tuple[str, tuple[str, ...]]]:
    for key, value in table.items():
        if isinstance(value, dict):  # TOML reads an unquoted A.rank as a table within a table
            yield from _conditions(value, f"{prefix}{key}.")
        else:
            yield prefix + key, _texts(prefix + key, value, numbers=True)


def read_known(path: Path) -> list[KnownFinding]:
    try:
        document = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise InputError(f"cannot read the known findings {path}: {error.strerror}") from None
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise InputError(f"{path} is not TOML in UTF-8: {error}") from None
    if document.get("format") != FORMAT:
        raise InputError(f"{path} must begin with `format = {FORMAT}`; a higher format needs a newer opconform")
    tables = document.get("finding", [])
    if (
        set(document) - {"format", "finding"}
        or not isinstance(tables, list)
        or not all(type(t) is dict for t in tables)
    ):
        raise InputError(f"{path} may hold only `format` and [[finding]] tables")
    entries = []
    for number, table in enumerate(tables, 1):
        try:
            entries.append(_entry(table, path.parent))
        except InputError as error:
            raise InputError(f"{path}, finding {table.get('id') or number}: {error}") from None
    return entries


def check_against_witness(entry: KnownFinding) -> None:
    """A misspelt trait would count as absent, and so widen or void the entry in silence."""
    case = read_cases(entry.witness)[0]
    if case.op != entry.op[0]:
        raise InputError(f"known finding {entry.id} is about {entry.op[0]}, but its witness is a case of {case.op}")
    names = {*traits_of(case)}
    for schema in (schema for op, schema in schemas().items() if entry.is_about(op)):
        names |= {*schema.attributes, *(slot.name for slot in schema.inputs)}
        names |= {f"output {slot.name}" for slot in schema.outputs}
    for key in (key for conditions in entry.traits for key in conditions):
        subject, _, aspect = key.partition(".")
        if key not in names and not (subject.partition("[")[0] in names and is_aspect(aspect)):
            raise InputError(f"known finding {entry.id}: {case.op} has no trait `{key}`{nearest(key, names)}")


def load_known(own: Iterable[Path] = ()) -> list[KnownFinding]:
    """The built-in known findings, and those in the user's own files."""
    entries: dict[str, KnownFinding] = {}
    for path in dict.fromkeys(path.resolve() for path in (*sorted(BUILT_IN.glob("*.toml")), *own)):
        for entry in read_known(path):
            if entries.setdefault(entry.id, entry) is not entry:
                raise InputError(f"{path}: another known finding has the id {entry.id}")
            if path.parent != BUILT_IN.resolve():  # the tests check those, which saves each run the time
                check_against_witness(entry)
    return list(entries.values())
