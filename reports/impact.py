"""What to fix first: faults by their impact, and the hazards of moving a model."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from reports.records import Cell, Finding, Run, by_cause

SEVERITIES = WRONG_RESULT, CRASH, ERROR = "wrong result", "crash", "error"
SEVERITY_OF = {"mismatch": WRONG_RESULT, "crash": CRASH, "timeout": CRASH, "error": ERROR}
_EMPTY = re.compile(r"(empty( initializer)?|.* is 0)=yes|.*\.(size|dim\d+)=0")
_LEAST_HAZARD = 1e-3  # of an output's largest magnitude


def worst_severity(finding: Finding) -> str:
    """The worst that the finding's fault does, which for a known fault may be in other cases than its own."""
    severities = {finding.severity, SEVERITY_OF.get(finding.verdict), ERROR}
    return next(one for one in SEVERITIES if one in severities)


def case_severity(finding: Finding) -> str:
    """What the fault does in the finding's own case."""
    return SEVERITY_OF.get(finding.verdict) or worst_severity(finding)


def needs_empty(trigger: Mapping[str, str]) -> bool:
    return any(_EMPTY.fullmatch(f"{key}={value}") for key, value in trigger.items())


@dataclass
class RankedFault:
    """The findings of one backend that have one root cause."""

    findings: list[Finding]  # the most telling first

    @property
    def id(self) -> str | None:
        return self.findings[0].fault or self.findings[0].known

    @property
    def ops(self) -> list[str]:
        return list(dict.fromkeys(finding.op for finding in self.findings))

    @property
    def architectures(self) -> list[str]:
        return sorted({name for finding in self.findings for name in finding.architectures})

    @property
    def severity(self) -> str:
        return worst_severity(self.findings[0])

    @property
    def needs_empty(self) -> bool:
        triggers = (trigger for finding in self.findings for trigger in finding.all_triggers)
        return not self.architectures and all(map(needs_empty, triggers))

    @property
    def rank(self) -> tuple[bool, bool, int, int]:
        return not self.architectures, self.needs_empty, SEVERITIES.index(self.severity), -len(self.architectures)


def ranked(findings: Sequence[Finding]) -> list[RankedFault]:
    """Groups findings into faults, the most serious first.

    Faults that touch a published architecture lead, and those that need an empty tensor come last. Within that,
    severity decides, then the number of architectures, then whether a fault is new, and then how many cases show it.
    """

    def order(one: Finding) -> tuple[object, ...]:
        # Of a known fault's findings, one that shows its worst leads, and then the op that it is named after.
        is_milder = case_severity(one) != worst_severity(one)
        is_of_another_op = f"-{one.op}-" not in (one.known or "")
        return *RankedFault([one]).rank, bool(one.known), is_milder, is_of_another_op, -one.count

    groups: dict[object, list[Finding]] = defaultdict(list)
    cause_of = {id(finding): number for number, group in enumerate(by_cause(findings)) for finding in group}
    for finding in sorted(findings, key=order):
        groups[finding.backend, finding.fault or finding.known or cause_of[id(finding)]].append(finding)
    return sorted(map(RankedFault, groups.values()), key=lambda fault: fault.rank)


@dataclass(frozen=True)
class Hazard:
    """Two backends that both pass an op's cases, and yet differ."""

    first: Cell
    second: Cell
    relative: float

    @property
    def readings(self) -> dict[str, list[str]]:
        """For each of the two backends, the readings that it alone needs."""
        own = [{part for name in cell.readings for part in name.split("; ")} for cell in (self.first, self.second)]
        alone = {self.first.backend: own[0] - own[1], self.second.backend: own[1] - own[0]}
        return {backend: sorted(names - {"spec"}) for backend, names in alone.items() if names - {"spec"}}

    @property
    def noise(self) -> float | None:
        return max(self.first.noise or 0, self.second.noise or 0) or None


def hazards(run: Run) -> list[Hazard]:
    """For each op, the two backends that differ most; the largest difference first.

    A difference that neither a reading nor activation quantization explains is the rounding of an odd case.
    """
    cells, widest = {(cell.op, cell.backend): cell for cell in run.cells}, dict[str, Hazard]()
    for cell in run.cells:
        for other, difference in cell.differences.items():
            if difference.relative >= _LEAST_HAZARD and (cell.op, other) in cells:
                hazard = Hazard(cell, cells[cell.op, other], difference.relative)
                if (hazard.readings or hazard.noise) and hazard.relative > getattr(widest.get(cell.op), "relative", 0):
                    widest[cell.op] = hazard
    return sorted(widest.values(), key=lambda hazard: -hazard.relative)
