"""One op on one backend, from drawing its cases to its record and findings."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from backends.process import Backend
from conformance.findings.build import build_finding
from conformance.known.entries import KnownFinding
from conformance.run.cross_backend import Sample
from conformance.run.tally import Tally
from conformance.triage.classify import Classifier
from conformance.triage.group import Grouper
from conformance.triage.witnesses import try_witnesses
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
    known: Sequence[KnownFinding] = (),
    others: Sequence[Backend] = (),
    draw: Callable[[str, int, int], Iterable[tuple[Recipe, Case]]] = draw_cases,
) -> CellResult:
    """`known` are the known findings that apply to this backend. `others` give their view of each finding."""
    tally = Tally(op, backend.spec)
    cell = tally.cell
    witnessed = try_witnesses(op, backend, known)
    cell.fixed = witnessed.fixed
    classifier = Classifier(backend, witnessed.known)
    grouper = Grouper(classifier)
    excused: Counter[KnownFinding] = Counter()
    for number, (recipe, case, classified) in enumerate(classifier.classify_drawn(draw(op, seed, examples)), 1):
        tally.add(case, classified)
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

    built = []
    for fault in grouper.faults():
        passing = fault.nearest_pass.result if fault.nearest_pass else None
        learned = {"count": fault.count, "trigger": fault.trigger, "exact_trigger": fault.exact}
        built.append(build_finding(fault.classified.result, fault.cause, backend, others, None, passing, **learned))
    for entry, result in witnessed.shown.items():
        cause = next(filter(entry.shows, result.causes))
        trigger = {key: " or ".join(values) for key, values in entry.traits[0].items()}
        built.append(build_finding(result, cause, backend, others, entry, count=excused[entry], trigger=trigger))
    files = {name: content for _, files in built for name, content in files.items()}
    return CellResult(cell, [finding for finding, _ in built], files, tally.sample)
