"""One op on one backend, from drawing its cases to its record and findings."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace

from backends.process import Backend
from conformance.crosswise import Sample
from conformance.describing import describe_change
from conformance.dossier import dossier
from conformance.findings import write_up
from conformance.hearing import Hearing, Ruling
from conformance.known_findings import KnownFinding
from conformance.picture import picture_of
from conformance.tally import Tally
from conformance.triage import Triage
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import draw_cases
from generators.folder import read_cases
from reports.records import Cell, Finding


@dataclass
class CellResult:
    cell: Cell
    findings: list[Finding] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)  # by path relative to the run's folder
    sample: Sample = field(default_factory=Sample)


def _hear_witnesses(op: str, hearing: Hearing, cell: Cell) -> dict[KnownFinding, Ruling]:
    """The rulings on the witnesses that still show their fault. A fixed finding excuses nothing any more."""
    shown = {}
    for entry in [entry for entry in hearing.known if entry.op[0] == op]:
        cases = read_cases(entry.witness)
        ruling = hearing.rule_on(cases)
        if not any(entry.shows(cause) for cause in ruling.judgement.causes):
            hearing.backend.restart()
            ruling = hearing.rule_on(cases)
        if any(entry.shows(cause) for cause in ruling.judgement.causes):
            shown[entry] = ruling
        elif entry.borrowed:
            hearing.known[hearing.known.index(entry)] = entry.errors_alone()
        elif not (ruling.judgement.causes or entry.intermittent or hearing.backend.spec.precision):  # a wider bound
            cell.fixed.append(entry.id)
            hearing.known.remove(entry)
    return shown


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
    hearing = Hearing(op, backend, [entry for entry in known if entry.is_about(op)])
    witnesses = _hear_witnesses(op, hearing, cell)
    triage = Triage(hearing)
    excused: Counter[KnownFinding] = Counter()
    for number, (recipe, case, ruling) in enumerate(hearing.hear(draw(op, seed, examples)), 1):
        tally.add(case, ruling)
        triage.note(recipe, ruling)
        excused.update(list(ruling.excused))
        for entry in ruling.excused:
            witnesses.setdefault(entry, ruling)
        if ruling.judgement.outcome.lacks_op:
            cell.counts["unsupported"] += examples - number
            cell.refusals[ruling.judgement.outcome.message] = cell.counts["unsupported"]
            cell.digest = ""  # of only some of the cases, it would make them look like others
            if cell.unsupported == examples:
                cell.coverage = {}
            break
    if not any(cell.matched):
        cell.matched = []

    result = CellResult(cell, sample=tally.sample)
    for fault in triage.faults():
        passing = fault.nearest_pass
        finding = replace(
            write_up(fault.ruling.judgement, fault.cause, backend, others),
            count=fault.count,
            trigger=fault.trigger,
            exact_trigger=fault.exact,
            nearest_pass=describe_change(fault.ruling.traits, passing.traits) if passing else None,
            picture=picture_of(fault.ruling.judgement),
        )
        result.findings.append(finding)
        result.files |= dossier(finding, fault.ruling.judgement, backend, passing.judgement if passing else None)
    for entry, ruling in witnesses.items():
        cause = next(cause for cause in ruling.judgement.causes if entry.shows(cause))
        finding = replace(
            write_up(ruling.judgement, cause, backend, others),
            known=entry.id,
            count=excused[entry],
            trigger={key: " or ".join(values) for key, values in entry.traits[0].items()},
            reason=entry.reason,
            broad=entry.broad,
            intermittent=entry.intermittent,
            picture=picture_of(ruling.judgement),
        )
        result.findings.append(finding)
        result.files |= dossier(finding, ruling.judgement, backend, None)
    return result
