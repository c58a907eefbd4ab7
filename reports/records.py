"""What a run records: the content of `results.json`. docs/results.md describes each field."""

from dataclasses import dataclass, field
from typing import Any

FORMAT = 1
FAILURES = ("mismatch", "error", "crash", "timeout")
VERDICTS = ("pass", "unsupported", *FAILURES)


@dataclass
class Cell:
    """One op on one backend."""

    op: str
    backend: str
    family: str = ""
    status: str = "confirmed"  # of the op's oracle
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(VERDICTS, 0))
    known: int = 0  # failures that known findings excuse
    loose: int = 0
    unrepeated: int = 0  # cases that failed once, but not in a fresh process
    worst_use: float | None = None  # among the passes
    uses: list[float | None] = field(default_factory=list)  # of the first cases in order; None unless a pass
    digest: str = ""  # of the models and inputs
    readings: dict[str, int] = field(default_factory=dict)  # passes by the reading that they matched
    grants: list[str] = field(default_factory=list)
    noise: float | None = None  # activation-quantization noise, relative to the output's largest magnitude
    execution: dict[str, int] = field(default_factory=dict)
    refusals: dict[str, int] = field(default_factory=dict)
    coverage: dict[str, dict[str, int]] = field(default_factory=dict)  # part of the schema -> verdict -> cases
    fixed: list[str] = field(default_factory=list)  # known findings whose witness no longer fails

    @property
    def failures(self) -> int:
        return sum(self.counts.get(verdict, 0) for verdict in FAILURES)

    @property
    def new(self) -> int:
        return self.failures - self.known


@dataclass
class Finding:
    op: str
    backend: str
    verdict: str
    cause: str
    known: str | None
    case: str  # the folder of its smallest case, relative to results.json
    count: int = 0  # of the generated cases that show it
    symptom: dict[str, Any] = field(default_factory=dict)  # as a known finding would state it
    trigger: dict[str, str] = field(default_factory=dict)
    exact_trigger: bool = False  # nearly every case that matches the trigger has the fault
    node: str = ""
    worst: str = ""  # the worst element: expected, got, allowed
    nearest_pass: str | None = None  # how the case in the subfolder `passing` differs
    others: dict[str, str] = field(default_factory=dict)  # what the other backends said of the same case
    oracle_suspect: bool = False
    reason: str = ""  # of a known finding
    broad: bool = False


@dataclass
class BackendInfo:
    kind: str
    version: str
    settings: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None


@dataclass
class Run:
    started: str = ""  # ISO 8601, in UTC
    seconds: float = 0.0
    complete: bool = False
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # of the suite and what it computes with
    processor: dict[str, Any] = field(default_factory=dict)
    backends: dict[str, BackendInfo] = field(default_factory=dict)
    cells: list[Cell] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
