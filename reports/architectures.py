"""Which backend runs all the nodes of a published architecture right, and what stops the others."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field

from reports.impact import SEVERITIES, RankedFault
from reports.records import CUT_DOWN, Cell, Run

# What can keep a backend from running an architecture right, the most serious first.
FAILS, REFUSED, TOO_SLOW, INCONCLUSIVE = "fails", "refused", "too slow", "inconclusive"
UNCONFIRMED, NOT_RUN, LOOSE = "unconfirmed", "not run", "loose"
_OBSTACLES = (*SEVERITIES, FAILS, REFUSED, TOO_SLOW, INCONCLUSIVE, UNCONFIRMED, NOT_RUN, LOOSE)
_OF_A_STATE = {"new": FAILS, "known": FAILS, "unsupported": REFUSED, CUT_DOWN: TOO_SLOW, "loose": LOOSE}


@dataclass
class Standing:
    """One architecture on one backend."""

    passes: int = 0  # of its nodes
    faults: Counter[str] = field(default_factory=Counter)  # by severity
    is_whole: bool = False  # the run tells which nodes the architecture has, so that none can be missing unnoticed
    _ops: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))  # by obstacle

    def add(self, obstacle: str, op: str) -> None:
        self._ops[obstacle].add(op)

    @property
    def obstacles(self) -> dict[str, list[str]]:
        """What keeps the architecture from being right, each with its ops. An op with a fault is named only once."""
        with_a_fault = {op for severity in SEVERITIES for op in self._ops.get(severity, ())}
        ops = {**self._ops, FAILS: self._ops.get(FAILS, set()) - with_a_fault}
        present = (obstacle for obstacle in _OBSTACLES if ops.get(obstacle) or self.faults[obstacle])
        return {obstacle: sorted(ops.get(obstacle, ())) for obstacle in present}

    @property
    def obstacle_count(self) -> int:
        return sum(max(len(ops), 1) for ops in self.obstacles.values())

    @property
    def is_right(self) -> bool:
        """Whether every node has run at its size and has passed, not loosely, and no known fault touches any."""
        return self.is_whole and self.passes > 0 and not self.obstacles


def _add_nodes(standing: Standing, cell: Cell, states: dict[str, int]) -> None:
    for state, count in states.items():
        if state == "pass" and cell.status == "confirmed":
            standing.passes += count
        elif count:
            standing.add(UNCONFIRMED if state == "pass" else _OF_A_STATE.get(state, INCONCLUSIVE), cell.op)


def _add_missing_nodes(run: Run, name: str, row: dict[str, Standing], cells: dict[tuple[str, str], Cell]) -> None:
    """Note the ops of which the run did not draw every node that the architecture has."""
    for backend, standing in row.items():
        standing.is_whole = name in run.architectures
        for op, nodes in run.architectures.get(name, {}).items():
            cell = cells.get((op, backend))
            states = cell.architectures.get(name, {}) if cell else {}
            if sum(states.values()) < nodes and "unsupported" not in states:
                standing.add(NOT_RUN, op)


def standings(run: Run, faults: Iterable[RankedFault]) -> dict[str, dict[str, Standing]]:
    """The standing of each architecture that the run has met, by its name and then by backend."""
    table: dict[str, dict[str, Standing]] = defaultdict(lambda: {name: Standing() for name in run.backends})
    for cell in run.cells:
        for name, states in cell.architectures.items():
            _add_nodes(table[name][cell.backend], cell, states)
    for fault in faults:
        for name in fault.architectures:
            standing = table[name][fault.findings[0].backend]
            standing.faults[fault.severity] += 1
            # A known fault of several ops touches an architecture by any of them, and the run may have met another.
            for op in set(fault.ops).intersection(run.architectures.get(name, fault.ops)):
                standing.add(fault.severity, op)
    cells = {(cell.op, cell.backend): cell for cell in run.cells}
    for name, row in table.items():
        _add_missing_nodes(run, name, row, cells)
    return dict(sorted(table.items(), key=lambda row: row[0].lower()))


def right_on(table: dict[str, dict[str, Standing]], backend: str) -> list[str]:
    """The architectures all of whose nodes the backend runs right."""
    return [name for name, row in table.items() if row[backend].is_right]
