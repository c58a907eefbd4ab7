"""The known faults of an op that a run did not show, for the op's page to warn of."""

from collections.abc import Collection, Iterable
from fnmatch import fnmatchcase

from backends.kinds import VARIANTS
from backends.process import Backend
from conformance.known.entries import KnownFinding, names_of
from conformance.known.impact import facts_of, recorded_for
from reports.records import ListedFault


def faults_not_shown(
    op: str, backend: Backend, known: Iterable[KnownFinding], settled: Collection[str]
) -> list[ListedFault]:
    """The op's faults in the backend's release, also with the runtime's other settings and on other processors.

    `settled` has the ids of the known findings that the run has shown, or has seen to be fixed.
    """
    spec, faults = backend.spec, []
    own = names_of(spec)
    with_other_settings = [name for name, base in VARIANTS.items() if base == spec.kind]
    for entry in known:
        is_of_the_backend = entry.backend in (*own, *with_other_settings) and (spec.is_built_in or not entry.built_in)
        # An entry for all ops, such as one about float64, says nothing of whether this op can meet it.
        names_the_op = entry.suite == "ops" and any(fnmatchcase(op, name) for name in entry.op if name != "*")
        if is_of_the_backend and names_the_op and entry.holds_in(backend.version) and entry.id not in settled:
            facts = facts_of(entry, recorded_for(spec))
            fault = ListedFault(entry.id, facts["severity"], entry.reason, facts["triggers"] or [facts["trigger"]])
            fault.settings = "" if entry.backend in own else entry.backend
            fault.cpu = [] if entry.applies_to(backend.version, backend.features) else list(entry.cpu)
            faults.append(fault)
    return faults
