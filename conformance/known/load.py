"""Reads and checks files of known findings."""

from collections.abc import Iterable
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from packaging.specifiers import InvalidSpecifier, SpecifierSet

from conformance.known.entries import KnownFinding
from conformance.known.stated_limits import StatedLimits, stated_limits
from generators.conditions import Tables, from_table
from generators.documents import FilledText, Flag, Positive, Table, Text, checked, listed, read_toml
from generators.errors import InputError, nearest
from generators.folder import read_cases
from generators.graphs.case import GRAPH, GraphCase
from generators.graphs.patterns import PATTERNS
from generators.schema import schemas
from generators.trait_values import graph_traits
from generators.traits import is_aspect, is_relation
from generators.traits import traits as traits_of

FORMAT = 1
BUILT_IN = Path(__file__).resolve().parents[1] / "known_findings"  # BACKEND/FAMILY.toml, beside BACKEND/witnesses

_Names = Annotated[
    FilledText | Annotated[list[FilledText], msgspec.Meta(min_length=1)],
    "a string that is not empty, or a list of such",
]
_LISTS = ("op", "by", "cpu", "diagnosis", "error", "wrong_values", "wrong_shape", "missing", "passed")
_KEYS: dict[str, Any] = {
    **dict.fromkeys(("id", "backend", "reason", "witness", "versions", "report", "same_as"), Text),
    **dict.fromkeys(_LISTS, _Names),
    **dict.fromkeys(("crash", "timeout", "intermittent"), Flag),
    "suite": Literal["ops", "fusions"],
    "stage": Literal["load", "run"],
    "traits": Tables,
}
_REQUIRED = ("id", "backend", "op", "reason", "witness")
_SYMPTOMS = ("diagnosis", "error", "crash", "timeout", "wrong_values", "wrong_shape", "missing")


def _entry(table: dict[str, Any], folder: Path) -> KnownFinding:
    fields = checked(table, _KEYS, "`{}`")
    if missing := [key for key in _REQUIRED if not table.get(key)]:
        raise InputError(f"`{missing[0]}` is missing or empty")
    if not any(table.get(key) for key in _SYMPTOMS):
        raise InputError(f"the entry needs a symptom: one of {', '.join(_SYMPTOMS)}")
    fields |= {key: listed(table[key]) for key in _LISTS if key in table}
    names = [*schemas(), *(PATTERNS if table.get("suite") == "fusions" else ())]
    for number, op in enumerate(fields["op"]):
        is_a_glob = number > 0 and any(fnmatchcase(name, op) for name in names)
        if op not in names and op != GRAPH and not is_a_glob:
            raise InputError(f"unknown op {op}{nearest(op, names)}")
    try:
        fields["versions"] = SpecifierSet(table.get("versions", ""))
    except InvalidSpecifier:
        raise InputError(f'`versions` must be a range such as ">=1.26,<1.28", not {table["versions"]!r}') from None
    fields["traits"] = [dict(from_table(one)) for one in listed(table.get("traits", {}))]
    fields["witness"] = folder / table["witness"]
    if not (fields["witness"] / "model.onnx").is_file():
        raise InputError(f"its witness {fields['witness']} is not a case folder")
    is_built_in = folder.parent == BUILT_IN
    return KnownFinding(**fields, built_in=is_built_in, of_listed_release=is_built_in)


def _document(path: Path) -> dict[str, Any]:
    document = read_toml(path)
    if document.get("format") != FORMAT:
        raise InputError(f"{path} must begin with `format = {FORMAT}`; a higher format needs a newer opconform")
    tables = {name: Annotated[list[Table], f"[[{name}]] tables"] for name in ("finding", "limits")}
    try:
        checked(document, {"format": Positive, **tables}, "`{}`")
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    return document


def read_limits(path: Path) -> list[StatedLimits]:
    tables = _document(path).get("limits", [])
    try:
        return [stated_limits(table) for table in tables]
    except InputError as error:
        raise InputError(f"{path}, [[limits]]: {error}") from None


def read_known(path: Path) -> list[KnownFinding]:
    entries = []
    for number, table in enumerate(_document(path).get("finding", []), 1):
        try:
            entries.append(_entry(table, path.parent))
        except InputError as error:
            raise InputError(f"{path}, finding {table.get('id') or number}: {error}") from None
    return entries


def check_against_witness(entry: KnownFinding) -> None:
    """Raises InputError if an entry's op, suite or trait names do not fit its witness.

    A misspelt trait would count as absent, and so widen or void the entry in silence.
    """
    case = read_cases(entry.witness)[0]
    if case.op != entry.op[0]:
        raise InputError(f"known finding {entry.id} is about {entry.op[0]}, but its witness is a case of {case.op}")
    if isinstance(case, GraphCase) != (entry.suite == "fusions"):
        raise InputError(f'known finding {entry.id} needs `suite = "fusions"` if, and only if, its witness is a graph')
    names = {
        *traits_of(case),
        *(graph_traits(op for op in PATTERNS if entry.is_about(op)) if entry.suite == "fusions" else ()),
    }
    for schema in (schema for op, schema in schemas().items() if entry.suite == "ops" and entry.is_about(op)):
        names |= {*schema.attributes, *(slot.name for slot in schema.inputs)}
        names |= {f"output {slot.name}" for slot in schema.outputs}
    for key in (key for conditions in entry.traits for key in conditions):
        subject, _, aspect = key.partition(".")
        is_of_a_tensor = subject.partition("[")[0] in names and is_aspect(aspect)
        if key not in names and not is_relation(key) and not is_of_a_tensor:
            raise InputError(f"known finding {entry.id}: {case.op} has no trait `{key}`{nearest(key, names)}")


def load_known(own: Iterable[Path] = ()) -> list[KnownFinding]:
    """The known findings in the user's own files, which go first where both match, and the built-in ones."""
    entries: dict[str, KnownFinding] = {}
    for path in dict.fromkeys(path.resolve() for path in (*sorted(BUILT_IN.glob("*/*.toml")), *own)):
        for entry in read_known(path):
            if entries.setdefault(entry.id, entry) is not entry:
                raise InputError(f"{path}: another known finding has the id {entry.id}")
            if not entry.built_in:  # the tests check the built-in entries, which saves each run the time
                check_against_witness(entry)
    for entry in (entry for entry in entries.values() if entry.same_as):
        if entry.same_as not in entries or entries[entry.same_as].same_as:
            heads = [one.id for one in entries.values() if not one.same_as]
            problem = f"`same_as` must name an entry that has no `same_as` itself{nearest(entry.same_as, heads)}"
            raise InputError(f"known finding {entry.id}: {problem}")
    return sorted(entries.values(), key=lambda entry: entry.built_in)
