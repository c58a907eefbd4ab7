"""What the first page's filters know of each row.

A row has a list of entries, one for each finding in it. It is shown if a single entry meets all filters and the
search together, so that a word of one finding and the backend of another make no match.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import TypeAlias

from reports.impact import RankedFault
from reports.records import Cell, Finding, Run
from reports.text import printable, trigger_text

Entry: TypeAlias = dict[str, list[str]]  # by the name of a filter, the values that it matches


def _of_a_finding(finding: Finding, family: str, fault: RankedFault) -> Entry:
    """Its severity and architectures are those of its fault, by which the table of architectures counts."""
    triggers = [trigger_text(one) for one in finding.all_triggers if one]
    words = [finding.op, family, finding.cause, *finding.also, finding.known or "", finding.reason, *triggers]
    return {
        "op": [finding.op],
        "backend": [finding.backend],
        "family": [family],
        "verdict": [finding.verdict, "known" if finding.known else "new"],
        "severity": [fault.severity],
        "architecture": fault.architectures,
        "search": [*words, *fault.architectures],
    }


def _as_json(entries: Iterable[Entry]) -> str:
    return json.dumps([{key: list(map(printable, values)) for key, values in one.items()} for one in entries])


def of_a_fault(fault: RankedFault, grid: Mapping[str, Sequence[Cell]]) -> str:
    return _as_json(_of_a_finding(one, grid[one.op][0].family, fault) for one in fault.findings)


def of_a_cell(run: Run, cell: Cell, faults: Sequence[RankedFault]) -> str:
    """An entry for the op's results on one backend, and one for each of its findings there."""
    own = {
        "backend": [cell.backend],
        "family": [cell.family],
        "verdict": cell.states,
        "severity": [],
        "architecture": list(cell.architectures),
        "search": [cell.op, cell.family],
    }
    entries = [own]
    for fault in faults:
        for finding in (one for one in fault.findings if (one.op, one.backend) == (cell.op, cell.backend)):
            # A fault of several ops may touch an architecture that does not have this op.
            with_the_op = [name for name in fault.architectures if cell.op in run.architectures.get(name, [cell.op])]
            entries.append(_of_a_finding(finding, cell.family, fault) | {"architecture": with_the_op})
    return _as_json(entries)
