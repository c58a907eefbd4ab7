"""Warns of names in users' files that the suite does not know. Such a name would widen or void an entry in silence."""

from collections.abc import Iterable, Iterator, Sequence

from backends.claims import check_claims
from backends.cpu import FAMILIES, KERNEL_FEATURES
from backends.kinds import BackendSpec
from backends.oracle.core.context import Reading
from backends.oracle.driver.catalog import switches_by_text
from conformance.check.causes import WRONG_DTYPE
from conformance.known.entries import KnownFinding
from conformance.known.stated_limits import StatedLimits
from generators.errors import InputError, nearest
from generators.folder import read_cases
from generators.schema import is_named, schemas
from generators.trait_values import can_be, values_of
from generators.traits import ABSENT, named_value
from generators.traits import traits as traits_of


def _unknown(what: str, word: str, candidates: Iterable[str]) -> str:
    names = sorted(candidates)
    if hint := nearest(word, names):
        return f"{what} {word!r}{hint}"
    shown = names[:12]
    if len(names) > 12:
        shown.append("...")
    return f"{what} {word!r}; there are {', '.join(shown)}"


def _of_entry(entry: KnownFinding) -> Iterator[str]:
    features = {*KERNEL_FEATURES, *FAMILIES}
    for feature in {name.removeprefix("not ") for name in entry.cpu} - features:
        yield _unknown("no processor feature is called", feature, features)
    for text in entry.diagnosis:
        if text not in switches_by_text() and not text.startswith(f"{WRONG_DTYPE.text} of `"):
            yield _unknown("no diagnosis is called", text, switches_by_text())
    if entry.suite == "fusions":  # the names in a graph are its own
        return
    ops = [op for op in schemas() if entry.is_about(op)]
    outputs = {"*", *(slot.name for op in ops for slot in schemas()[op].outputs)}
    for name in {*entry.wrong_values, *entry.wrong_shape, *entry.missing} - outputs:
        yield _unknown("no output is called", name, outputs)
    of_witness = [traits_of(case) for case in read_cases(entry.witness)]
    for key, values in (pair for conditions in entry.traits for pair in conditions.items()):
        for value in map(named_value, values):
            is_seen = any(found.get(key, ABSENT) == value for found in of_witness)
            if not is_seen and not any(can_be(op, key, value) for op in (entry.op[0], *ops)):
                yield _unknown(f"`{key}` is never", value, values_of(entry.op[0], key))


def of_known(entries: Sequence[KnownFinding]) -> list[str]:
    """Warnings about unknown names in these known findings, and about drafts that nobody has edited."""
    found = [f"known finding {entry.id}: {text}" for entry in entries for text in _of_entry(entry)]
    if drafts := [entry.id for entry in entries if entry.is_draft]:
        more = f" (and {len(drafts) - 1} more)" if len(drafts) > 1 else ""
        found.append(
            f"known finding {drafts[0]}{more}: it is a draft that nobody has edited; "
            "make sure that the runtime is at fault, and write its reason"
        )
    return found


def of_limits(table: StatedLimits) -> Iterator[str]:
    """Warnings about misspelt claims in a `[[limits]]` table, which would be void in silence.

    A misspelt name in `lacks` or `trades` needs no warning: the limit is then not accepted, which the run shows.
    """
    try:
        check_claims(table.claims, f"the [[limits]] of {table.backend}, ")
    except InputError as error:
        yield str(error)


def of_grants(spec: BackendSpec) -> Iterator[str]:
    """Warnings about unknown ops and readings in a backend's `grants`."""
    for pattern, names in spec.grants.items():
        at = f"backends.{spec.name}.grants:"
        if not any(is_named(op, pattern) for op in schemas()):
            yield _unknown(f"{at} no op matches", pattern, schemas())
        readings = [text for text, switch in switches_by_text().items() if isinstance(switch, Reading)]
        yield from (_unknown(f"{at} no reading is called", name, readings) for name in names if name not in readings)
