"""Writes a fault up as a finding, with what the other backends say of its case."""

import hashlib
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from backends.process import Backend
from conformance.case_folders import saved_case
from conformance.check.causes import Cause
from conformance.check.compare import compare_output
from conformance.check.describe import describe_change, describe_node, describe_worst
from conformance.check.isolate import check_alone
from conformance.check.verdict import CheckResult
from conformance.findings.error_map import error_map
from conformance.findings.recurrence import recurrence
from conformance.findings.reproducer import finding_files
from conformance.known.entries import KnownFinding
from conformance.known.impact import facts_of, recorded_for
from generators.documents import listed
from generators.graphs.case import GraphCase
from generators.traits import traits
from reports.records import Finding


def _of_a_graph(cause: Cause) -> dict[str, Any]:
    """The symptom of a graph's failure. Its outputs can have any names, so the symptom names none."""
    symptom = {key: ["*"] if cause.outputs else value for key, value in _symptom(cause).items()}
    return {"suite": "fusions", **({"by": cause.by} if cause.by else {}), **symptom}


def _symptom(cause: Cause) -> dict[str, Any]:
    """The keys by which a known finding would match this cause."""
    if cause.kind == "diagnosis":
        return {"diagnosis": cause.text}
    if cause.outputs:
        return {cause.kind: list(cause.outputs)}
    return {cause.kind: cause.key[1] if cause.kind == "error" else True, "stage": cause.stage}


def _joined(symptoms: list[dict[str, Any]]) -> dict[str, Any]:
    joined = dict(symptoms[0])
    for key, value in (pair for symptom in symptoms[1:] for pair in symptom.items()):
        if joined.setdefault(key, value) != value:
            joined[key] = list(dict.fromkeys([*listed(joined[key]), *listed(value)]))
    return {key: value for key, value in joined.items() if key != "stage" or isinstance(value, str)}


def _agree(first: CheckResult, second: CheckResult) -> bool:
    """Whether two backends' outputs lie within twice the tolerance of each other."""
    if first.comparison is None or second.comparison is None or first.case is not second.case:
        return False
    for mine, theirs in zip(first.comparison.outputs, second.comparison.outputs):
        if mine.got is None or theirs.got is None or mine.got.dtype != theirs.got.dtype:
            return False
        expected = replace(mine.expected, dtype=mine.got.dtype, value=mine.got, allowance=None, open=None)
        if mine.uses is not None and mine.got.dtype.kind not in "Oc":
            expected = replace(expected, open=mine.expected.open)
            if mine.expected.allowance is not None:
                expected = replace(expected, value=mine.got.astype(float), allowance=2 * mine.expected.allowance)
        if compare_output(expected, theirs.got).mismatch:
            return False
    return True


def _folder(result: CheckResult, cause: Cause, backend: Backend) -> str:
    """The case's folder. It is named after its content, so that a later run leaves no case half overwritten."""
    digest = hashlib.sha256(f"{backend.spec.name} {cause.key}".encode())
    for content in saved_case(result).values():
        digest.update(content)
    backend_name = re.sub(r"[^\w@-]+", "_", backend.spec.name.removesuffix(".py"), flags=re.ASCII)[-40:].strip("_")
    return f"cases/{result.case.op}-{backend_name}-{digest.hexdigest()[:8]}"


def build_finding(
    result: CheckResult,
    cause: Cause,
    backend: Backend,
    others: Sequence[Backend],
    entry: KnownFinding | None = None,
    passing: CheckResult | None = None,
    rare: bool = False,
    also: Sequence[Cause] = (),
    **learned: Any,
) -> tuple[Finding, dict[str, bytes]]:
    """The finding and its files.

    A `rare` failure does not come every time. `learned` has the fields that one case cannot tell, such as the trigger.
    """
    again = recurrence(result, backend) if rare or result.symptom else None
    opinions = {other.spec.name: check_alone(result.cases, other, thorough=False) for other in others}
    with_outputs = [opinion for opinion in opinions.values() if opinion.comparison]
    # Releases, builds and settings of one runtime share its faults.
    is_independent = any(
        opinions[one.spec.name].comparison and one.spec.runtime != backend.spec.runtime for one in others
    )

    def is_its_own(other: Cause) -> bool:
        return entry.shows(other) if entry else any(other.key == one.key for one in (cause, *also))

    finding = Finding(
        op=result.case.op,
        backend=backend.spec.name,
        verdict=result.verdict,
        cause=str(cause),
        known=entry.id if entry else None,
        case=_folder(result, cause, backend),
        symptom=_joined(
            [(_of_a_graph if isinstance(result.case, GraphCase) else _symptom)(one) for one in (cause, *also)]
        ),
        also=list(map(str, also)),
        fusion=result.fusion,
        regression="" if entry else result.regression,
        accepted=bool(entry and not entry.built_in),
        node=describe_node(result.case),
        worst=describe_worst(result.comparison) if result.comparison else "",
        others={name: _said(opinion) for name, opinion in opinions.items()},
        # A graph that passes with the optimiser off shows that the runtime itself agrees with the oracle.
        oracle_suspect=is_independent
        and not cause.by
        and all(opinion.verdict == "mismatch" and _agree(result, opinion) for opinion in with_outputs),
        nearest_pass=describe_change(traits(result.case), traits(passing.case)) if passing else None,
        picture=error_map(result),
        other_faults=[str(one) for one in result.causes if not is_its_own(one)],
        recurrence=again.words if again else "",
        **learned,
    )
    if entry:
        facts = facts_of(entry, recorded_for(backend.spec))
        facts["architectures"] = sorted({*facts["architectures"], *finding.architectures})
        finding = replace(finding, **facts)
    return finding, finding_files(finding, result, backend, passing, again)


def _said(opinion: CheckResult) -> str:
    if opinion.verdict == "mismatch":
        return f"mismatch ({', '.join(map(str, opinion.causes))})"
    return "pass (loose)" if opinion.loose else opinion.verdict
