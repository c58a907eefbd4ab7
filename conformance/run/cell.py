"""One op on one backend, from drawing its cases to its record and findings."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from backends.process import Backend
from conformance.findings.build import build_finding
from conformance.known.entries import KnownFinding
from conformance.run.cross_backend import Sample
from conformance.run.tally import Tally
from conformance.triage.classify import Classifier
from conformance.triage.group import Grouper
from conformance.triage.witnesses import Witnessed, Witnesses
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import draw_cases
from reports.records import Cell, Finding


@dataclass
class CellResult:
    cell: Cell
    findings: list[Finding]
    files: dict[str, bytes]  # by path relative to the run's folder
    sample: Sample


def judge_cell(
    op: str,
    backend: Backend,
    *,
    seed: int,
    examples: int,
    witnesses: Witnesses | None = None,
    others: Sequence[Backend] = (),
    draw: Callable[[str, int, int], Iterable[tuple[Recipe, Case]]] = draw_cases,
    shrink: bool = True,
) -> CellResult:
    """`witnesses` has the backend's known findings. `others` give their view of each finding."""
    tally = Tally(op, backend.spec)
    cell = tally.cell
    witnessed = witnesses.of(op) if witnesses else Witnessed()
    cell.fixed = witnessed.fixed
    classifier = Classifier(backend, witnessed.known)
    grouper = Grouper(classifier)
    excused: Counter[KnownFinding] = Counter()
    for number, (recipe, case, classified) in enumerate(classifier.classify_drawn(draw(op, seed, examples)), 1):
        tally.add(case, classified, recipe.name)
        grouper.note(recipe, classified)
        excused.update(list(classified.known))
        for entry in classified.known:
            witnessed.shown.setdefault(entry, classified.result)
        if classified.result.outcome.lacks_op:
            cell.counts["unsupported"] += examples - number
            cell.refusals[classified.result.outcome.message] = cell.counts["unsupported"]
            cell.digest = ""  # of only some of the cases, it would make them look like others
            if cell.unsupported == examples:
                cell.coverage = {}
            break
    if not any(cell.matched):
        cell.matched = []
    if cell.names == [str(number) for number in range(len(cell.names))]:
        cell.names = []

    built = []
    for fault in grouper.faults() if shrink else grouper.symptoms():
        passing = fault.nearest_pass.result if fault.nearest_pass else None
        learned: dict[str, Any] = {
            "count": fault.count,
            "trigger": fault.trigger,
            "exact_trigger": fault.exact,
            "onset": fault.onset,
        }
        result, rare = fault.classified.result, not fault.comes_each_time
        built.append(build_finding(result, fault.cause, backend, others, None, passing, rare=rare, **learned))
    for found in witnessed.new:
        unseen = (cause for cause in found.new if all(finding.cause != str(cause) for finding, _ in built))
        built += [build_finding(found.result, cause, backend, others) for cause in unseen]
    for entry, result in witnessed.shown.items():
        cause = next(filter(entry.shows, result.causes))
        trigger = {key: " or ".join(values) for key, values in entry.traits[0].items()}
        built.append(build_finding(result, cause, backend, others, entry, count=excused[entry], trigger=trigger))
    files = {name: content for _, files in built for name, content in files.items()}
    return CellResult(cell, [finding for finding, _ in built], files, tally.sample)
