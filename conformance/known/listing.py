"""The known faults of an op that a run did not show, for the op's page to warn of."""

from collections.abc import Collection, Iterable

from backends.kinds import VARIANTS
from backends.process import Backend
from conformance.known.entries import KnownFinding
from conformance.known.impact import facts_of, recorded_for
from reports.records import ListedFault


def faults_not_shown(
    op: str, backend: Backend, known: Iterable[KnownFinding], settled: Collection[str]
) -> list[ListedFault]:
    """Those of the backend's release, also with the runtime's other settings and on other processors.

    `settled` has the ids of the known findings that the run has shown, or has seen to be fixed.
    """
    spec, faults = backend.spec, []
    own = spec.kind, spec.name, VARIANTS.get(spec.kind)
    with_other_settings = [name for name, base in VARIANTS.items() if base == spec.kind]
    for entry in known:
        is_about_it = entry.backend in (*own, *with_other_settings) and (spec.is_built_in or not entry.built_in)
        if not (is_about_it and entry.suite == "ops" and entry.is_about(op) and entry.holds_in(backend.version)):
            continue
        if entry.id not in settled:
            facts = facts_of(entry, recorded_for(spec))
            fault = ListedFault(entry.id, facts["severity"], entry.reason, facts["triggers"] or [facts["trigger"]])
            fault.settings = "" if entry.backend in own else entry.backend
            fault.cpu = [] if entry.applies_to(backend.version, backend.features) else list(entry.cpu)
            faults.append(fault)
    return faults
