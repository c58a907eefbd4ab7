"""What a known finding means to users: how bad it is, and which published architectures it touches."""

import json
from functools import cache
from typing import Any, TypeAlias

from backends.kinds import VARIANTS, BackendSpec
from conformance.known.entries import KnownFinding
from conformance.known.load import BUILT_IN
from reports.impact import CRASH, ERROR, WRONG_RESULT

# By known finding and architecture, the worst severity with which a node showed it.
Touched: TypeAlias = dict[str, dict[str, str]]

IMPACT_FILE = BUILT_IN / "impact.json"


@cache
def recorded_impact() -> dict[str, Touched]:
    """The architectures that each known finding touches, by built-in backend, from `tools/measure_impact.py`.

    An entry that is missing was not measured.
    """
    impact: dict[str, Touched] = json.loads(IMPACT_FILE.read_text(encoding="utf-8"))
    return impact


def recorded_for(spec: BackendSpec) -> Touched:
    """The recorded impact for a built-in backend. A variant, such as `ort-default`, shares that of its runtime."""
    return recorded_impact().get(VARIANTS.get(spec.kind, spec.kind), {}) if spec.is_built_in else {}


def severity_of(entry: KnownFinding, touched: Touched) -> str:
    """The worst severity that real nodes show for the entry, or else the worst of its symptoms."""
    if seen := {*touched.get(entry.id, {}).values()}:
        return next(one for one in (WRONG_RESULT, CRASH, ERROR) if one in seen)
    if entry.diagnosis or entry.wrong_values or entry.wrong_shape or entry.missing:
        return WRONG_RESULT
    return CRASH if entry.crash or entry.timeout else ERROR


def facts_of(entry: KnownFinding, touched: Touched) -> dict[str, Any]:
    """The fields of a finding that come from its entry."""
    triggers = [{key: " or ".join(values) for key, values in traits.items()} for traits in entry.traits]
    return {
        "reason": entry.reason,
        "broad": entry.broad,
        "intermittent": entry.intermittent,
        "trigger": triggers[0],
        "triggers": triggers if len(triggers) > 1 else [],
        "fault": entry.same_as,
        "report": entry.report,
        "architectures": sorted(touched.get(entry.id, {})),
        "severity": severity_of(entry, touched),
    }
