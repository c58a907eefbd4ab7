"""What a run records: the content of `results.json`. docs/results.md describes each field."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache
from importlib import metadata
from typing import Annotated, Any

from msgspec import Meta

FORMAT = 1
FAILURES = ("mismatch", "error", "crash", "timeout")
VERDICTS = ("pass", "unsupported", *FAILURES, "inconclusive", "invalid")
MODEL_VERDICTS = ("fails", "differs", "imprecise", "inconclusive", "agrees")  # the first that holds is given
# In `Cell.verdicts`, each case has its verdict's first letter, or this if known findings excuse it.
EXCUSED = "k"
BY_THE_ORACLE = "oracle"  # in `Cell.execution`: passes of a rewritten model that the kernels got wrong or did not run
CUT_DOWN = "cut down"  # in `Cell.architectures`: the node did not run at its size, and no smaller version failed
FLAKY = "fails, but not again in a fresh process"  # the cause of a failure that comes by chance
LACKS = "lacks "  # before a feature, in a refusal or in `Finding.shared`

Count = Annotated[int, Meta(ge=0, le=10**15)]
Size = Annotated[float, Meta(ge=0, le=1e308)]


@cache
def installed_version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


@dataclass
class Difference:
    """The largest direct difference between two backends, on the cases that both passed."""

    cases: Count
    absolute: Size
    relative: Size  # to the output's largest magnitude


@dataclass
class NearMisses:
    """The single mutations of a pattern."""

    tried: Count
    total: Count


@dataclass
class CutDown:
    """A case that the backend was too slow for. A smaller version was judged in its place."""

    name: str  # the smaller version's N in OP:SEED:N
    share: Size  # of the case's elements that it has
    seconds: Size  # that the case itself would take, as an estimate
    architecture: str = ""  # of a real node
    left_out: bool = False  # the smaller version was outside the run's subset, so nothing was judged


@dataclass
class Lack:
    """A feature with which a backend fails even a plain standard op, such as symbolic sizes or a dtype."""

    feature: str
    verdict: str  # of that probe
    message: str
    gists: list[str] = field(default_factory=list)  # of the probes' messages
    is_fault: bool = False  # it crashes or computes something wrong, so the cases that show it make a finding
    accepted: bool = False  # the user's known findings state it


@dataclass
class Limit:
    """Cases that a backend cannot do, or does less exactly, through no bug. Just one of the three kinds is set."""

    message: str  # that of the first
    lack: str = ""  # a feature that was probed
    pattern: str = ""  # a regular expression for an error that states the limit
    trade: str = ""  # an envelope that the cases need, though the backend has not stated it
    accepted: bool = False  # it does not fail the run
    count: Count = 0
    case: str = ""  # the first one's N in OP:SEED:N


@dataclass
class Cell:
    """One op on one backend."""

    op: str
    backend: str
    family: str = ""
    status: str = "confirmed"  # of the op's oracle
    counts: dict[str, Count] = field(default_factory=lambda: dict.fromkeys(VERDICTS, 0))
    known: Count = 0  # failures that known findings excuse
    loose: Count = 0
    unrepeated: int = 0  # cases that failed once, but not in a fresh process
    corrupted_by: dict[str, Count] = field(default_factory=dict)  # of those, by the earlier failure that was the cause
    worst_use: Size | None = None  # among the passes
    worst_case: Count | None = None  # its number, from 0
    worst_name: str = ""  # its N in OP:SEED:N
    uses: list[Size | None] = field(default_factory=list)  # of the first cases in order; None unless a pass
    verdicts: str = ""  # of the same cases, a letter each
    matched: list[Count] = field(default_factory=list)  # of the same cases, a position in `readings`; empty if all 0
    names: list[str] = field(default_factory=list)  # of the same cases, the N in OP:SEED:N; empty if 0, 1, 2, ...
    digest: str = ""  # of the models and inputs; empty if the backend lacks the op
    readings: dict[str, Count] = field(default_factory=dict)  # passes by the reading that they matched
    grants: list[str] = field(default_factory=list)
    noise: Size | None = None  # activation-quantization noise, relative to the output's largest magnitude
    traded: dict[str, Size] = field(default_factory=dict)  # by envelope, the largest error under it, relative likewise
    execution: dict[str, int] = field(default_factory=dict)
    fused: Count | None = None  # of a pattern's graphs, where the backend can tell
    near_misses: NearMisses | None = None
    refusals: dict[str, int] = field(default_factory=dict)
    coverage: dict[str, dict[str, int]] = field(default_factory=dict)  # schema part -> verdict, known or loose -> cases
    fixed: list[str] = field(default_factory=list)  # known findings whose witness no longer fails
    differences: dict[str, Difference] = field(default_factory=dict)  # by the other backend
    processor: str = ""  # if it is not the run's
    witnessed: Count = 0  # known findings that only their witness shows
    further: dict[str, Count] = field(default_factory=dict)  # by state, cases that avoid known faults and lacks
    architectures: dict[str, dict[str, Count]] = field(default_factory=dict)  # the real cases of each, by state
    cut_down: list[CutDown] = field(default_factory=list)
    cut_short: bool = False  # the run was stopped within this cell, which holds the cases that had been judged
    limits: list[Limit] = field(default_factory=list)  # but for those of a trade, their cases are unsupported
    claims: list[dict[str, list[str]]] = field(default_factory=list)  # that take in its passes, and no refused case

    @property
    def passes(self) -> int:
        return self.counts.get("pass", 0)

    @property
    def unsupported(self) -> int:
        return self.counts.get("unsupported", 0)

    @property
    def inconclusive(self) -> int:
        return self.counts.get("inconclusive", 0)

    @property
    def failures(self) -> int:
        return sum(self.counts.get(verdict, 0) for verdict in FAILURES)

    @property
    def new(self) -> int:
        return max(0, self.failures - self.known)

    @property
    def judged(self) -> int:
        return self.passes + self.failures

    @property
    def new_limits(self) -> list[Limit]:
        return [limit for limit in self.limits if not limit.accepted]

    @property
    def shortfall(self) -> str:
        """What `--strict` holds against the cell."""
        for count, what in ((self.unsupported, "refused"), (self.inconclusive, "inconclusive")):
            if count:
                return f"{count} of {sum(self.counts.values())} models were {what}"
        if self.cut_down:
            return f"the backend was too slow for {len(self.cut_down)} of the models at their full size"
        if self.fused == 0:
            return "none of its graphs was fused"
        return "" if self.passes > self.loose and self.status == "confirmed" else "it has no tight pass"

    @property
    def state(self) -> str:
        """What matters most about the cell: new, known, inconclusive, unsupported, unconfirmed, loose or pass."""
        if self.new or self.further.get("new"):
            return "new"
        if self.failures or self.witnessed:
            return "known"
        if not self.passes:
            return "inconclusive" if self.inconclusive else "unsupported" if self.unsupported else "not run"
        if self.fused == 0:  # so its passes say nothing of the fusion
            return "inconclusive"
        if self.status != "confirmed":
            return "unconfirmed"
        return "loose" if self.loose >= self.passes else "pass"

    @property
    def states(self) -> list[str]:
        """Every state and failing verdict that some case has."""
        passed = {"pass": self.passes - self.loose} if self.status == "confirmed" else {"unconfirmed": self.passes}
        counts = self.counts | {"pass": 0, **passed, "loose": self.loose, "known": self.known, "new": self.new}
        counts["known"] += self.witnessed
        counts["new"] += self.further.get("new", 0)
        return [state for state, count in counts.items() if count > 0] or ["not run"]


@dataclass
class Element:
    index: list[int]
    expected: str  # as text, since JSON has no NaN and loses large integers
    got: str
    allowed: str


@dataclass
class Picture:
    """Where the errors lie in one output, with its last axis across and the others down."""

    output: str
    shape: list[int]
    wrong: Count
    rows: list[str]  # a character per block: "." open, "0" allowed, "1" to "3" over 1, 10 and 1000 times the allowance
    elements: list[Element]  # the worst few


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
    intermittent: bool = False
    picture: Picture | None = None
    fusion: str = ""  # of a graph: whether it passes with the optimiser off, what it became, and the way around
    onset: str = ""  # of a fault that needs a real node: the architecture, and the sizes at which it starts
    recurrence: str = ""  # of a failure that does not come every time: after which models, or in how many tries
    triggers: list[dict[str, str]] = field(default_factory=list)  # all of them, if it has several
    also: list[str] = field(default_factory=list)  # the other symptoms of its fault
    fault: str = ""  # the known finding with the same root cause, if that is another
    report: str = ""  # the address of its upstream report
    architectures: list[str] = field(default_factory=list)  # published ones, whose nodes show it
    severity: str = ""  # where that is not the one of its verdict
    regression: str = ""  # what the listed release does better on its case, which makes it a new finding
    passed: list[str] = field(default_factory=list)  # of a new finding, fingerprints of the passes within its trigger
    accepted: bool = False  # the known finding is one of the user's own
    shared: str = ""  # equal for new findings with one cause, such as the gist of their message

    @property
    def all_triggers(self) -> list[dict[str, str]]:
        return self.triggers or [self.trigger]

    @property
    def has_trigger(self) -> bool:
        """An audit's findings have none, since a real node has no neighbours to compare it with."""
        return bool(self.trigger or self.triggers or self.exact_trigger or self.nearest_pass)


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    groups: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        groups.setdefault((finding.backend, finding.shared or number), []).append(finding)
    return list(groups.values())


@dataclass
class NodeVerdict:
    verdict: str
    use: Size | None = None
    loose: bool = False
    detail: str = ""  # the reading, the cause or the refusal
    known: bool = False
    case: str = ""  # the folder of a failure, relative to results.json


@dataclass
class AuditedNode:
    name: str
    op: str
    verdicts: dict[str, NodeVerdict] = field(default_factory=dict)  # by backend
    noise: Size | None = None  # activation-quantization noise, relative to the output's largest magnitude
    skipped: str = ""  # why it was not judged


@dataclass
class BlamedNode:
    name: str
    op: str
    cause: str
    effect: Size | None = None  # how far its fault alone moves the model's outputs, as `error` is measured
    fused_with: list[str] = field(default_factory=list)  # the other nodes that the fault needs
    fused_ops: list[str] = field(default_factory=list)  # their op types
    by: str = ""  # the optimiser's pass without which it is right
    verdict: str = "mismatch"
    known: str | None = None
    accepted: bool = False  # that known finding is one of the user's own
    resembles: list[str] = field(default_factory=list)  # known findings with its ops, pass and symptom
    case: str = ""  # the folder of a small case, relative to results.json
    # Of a conversion, the original's nodes that its region stands for.
    replaces: list[str] = field(default_factory=list)
    worst_input: str = ""  # the input set on which a conversion's fault shows


@dataclass
class Depth:
    """The error of one inner value."""

    name: str  # of its node
    depth: Size  # the share of the nodes that come before it
    error: Size
    noise: Size


@dataclass
class Step:
    """The prompt, or one later step of a decoding."""

    error: Size
    expected: int  # the reference's token
    got: int
    margin: Size  # in the reference, how far the logit of the backend's token lies below the best
    near_tie: bool  # the noise moves logits that far


@dataclass
class OutputError:
    """One output of a model, on the input set that is furthest off."""

    name: str
    error: Size | None  # its relative L2 distance from the reference; None if the reference cannot tell what is right
    noise: Size | None  # the same distance, between two runs of the reference that only round differently


@dataclass
class Remedy:
    """A setting that was tried, and that helped."""

    text: str  # a line to paste
    error: Size  # of the model, with that setting


@dataclass
class Exclusion:
    """A node of the original that is better left unconverted."""

    name: str
    effect: Size  # how far the error of its conversion alone moves the outputs
    error_left: Size | None  # an estimate of the conversion's error, without this node and those before it
    alias: str = ""  # the name by which the quantizer knows it, where that is another


@dataclass
class ModelComparison:
    """A whole model on one backend."""

    backend: str
    verdict: str  # one of MODEL_VERDICTS
    error: Size | None = None  # the largest relative L2 distance of an output from the reference's
    noise: Size | None = None  # of that output
    notes: list[str] = field(default_factory=list)
    readings: list[str] = field(default_factory=list)  # that some nodes need
    nodes: list[BlamedNode] = field(default_factory=list)  # the worst first
    depths: list[Depth] = field(default_factory=list)
    steps: list[Step] = field(default_factory=list)
    outputs: list[OutputError] = field(default_factory=list)
    worst_input: str = ""  # the input set, and the row of its batch, that is furthest off
    remedies: list[Remedy] = field(default_factory=list)
    # How many nodes were judged by the "oracle", by the "reference" and its noise, by a "loose bound", or by "nothing".
    judged_by: dict[str, Count] = field(default_factory=dict)
    # The rest is for a model with an original. Its `error` is then that of the backend against the original.
    conversion_error: Size | None = None  # of the model against its original, both on the reference
    backend_error: Size | None = None  # of the backend against the model's own reference
    scored_output: str = ""  # the one that the next two are about
    cosine: float | None = None
    top_choice: Size | None = None  # the share of its rows whose largest element is the original's
    exclude: list[str] = field(default_factory=list)  # names of the original's nodes, the most helpful first
    exclusions: list[Exclusion] = field(default_factory=list)  # the same nodes, with their figures

    @property
    def accepted(self) -> bool:
        """Whether the user's own known findings account for all that is wrong with it."""
        return bool(self.nodes) and all(node.accepted for node in self.nodes)


@dataclass
class BackendInfo:
    kind: str
    version: str
    settings: dict[str, Any] = field(default_factory=dict)
    precision: str | None = None
    adapter: str = ""  # the whole path, of a backend that was given as a file
    lacks: list[Lack] = field(default_factory=list)


@dataclass
class RuleInfo:
    reason: str
    accepts: dict[str, str] = field(default_factory=dict)  # readings besides the spec's own, with their reasons
    gaps: list[str] = field(default_factory=list)
    random: bool = False


@dataclass
class Run:
    started: str = ""  # ISO 8601, in UTC
    seconds: float = 0.0
    complete: bool = True
    shard: tuple[Count, Count] | None = None  # I of N
    seed: int = 0
    settings: dict[str, Any] = field(default_factory=dict)
    versions: dict[str, str] = field(default_factory=dict)  # of the suite and what it computes with
    processor: dict[str, Any] = field(default_factory=dict)
    backends: dict[str, BackendInfo] = field(default_factory=dict)
    rules: dict[str, RuleInfo] = field(default_factory=dict)  # by op
    cells: list[Cell] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    nodes: list[AuditedNode] = field(default_factory=list)  # of an audit, in the model's order
    comparisons: list[ModelComparison] = field(default_factory=list)  # of `compare` and `audit --optimize`, by backend
    architectures: dict[str, dict[str, Count]] = field(default_factory=dict)  # the real nodes that each has, by op
    problems: dict[str, str] = field(default_factory=dict)  # by backend, why a night could not run it to the end

    @property
    def unjudged(self) -> list[str]:
        """The backends that were asked, and judged on nothing."""
        asked, judged = ({cell.backend for cell in self.cells if cell.judged >= least} for least in (0, 1))
        return [name for name in self.backends if name in asked - judged]

    @property
    def is_audit(self) -> bool:
        return "optimize" in self.settings

    @property
    def is_comparison(self) -> bool:
        return bool(self.comparisons) and not self.is_audit

    @property
    def failing_findings(self) -> list[Finding]:
        """The new ones. A user's model is wrong even if we know why, so there a built-in known finding fails too."""
        return [one for one in self.findings if not (one.accepted if self.is_audit else one.known)]

    @property
    def failing_comparisons(self) -> list[ModelComparison]:
        wrong = (one for one in self.comparisons if one.verdict not in ("agrees", "inconclusive"))
        return [one for one in wrong if not (self.is_audit and one.accepted)]

    @property
    def status(self) -> int:
        """The exit status that it deserves."""
        falls_short = self.settings.get("strict") and any(cell.shortfall for cell in self.cells)
        has_new_limits = any(cell.new_limits for cell in self.cells)
        if self.complete and (falls_short or has_new_limits or self.failing_findings or self.failing_comparisons):
            return 1
        return 2 if not self.complete or any(one.verdict == "inconclusive" for one in self.comparisons) else 0

    def case_name(self, cell: Cell, number: int) -> str:
        """What `replay` draws again. Empty for an audit's nodes, and where the run did not record it."""
        if number == cell.worst_case and cell.worst_name:
            name = cell.worst_name
        elif cell.names:
            name = cell.names[number] if number < len(cell.names) else ""
        else:
            name = "" if "ops_config" in self.settings and not cell.worst_name else str(number)
        release = self.versions.get("opconform", installed_version("opconform"))
        elsewhere = f"@{release}" * (release != installed_version("opconform"))  # which draws other cases
        return f"{cell.op}:{self.seed}:{name}{elsewhere}" if name and not self.nodes else ""

    def spec_of(self, backend: str) -> str:
        """For a command that works in any folder."""
        return getattr(self.backends.get(backend), "adapter", "") or backend

    def sort(self) -> None:
        """Into an order that does not depend on which worker or shard came first."""
        order = list(self.backends)
        self.cells.sort(key=lambda cell: (cell.op, order.index(cell.backend)))
        self.findings.sort(key=lambda finding: (finding.op, order.index(finding.backend)))
        self.rules = dict(sorted(self.rules.items()))


def processor_text(processor: dict[str, Any]) -> str:
    features = processor.get("features")
    details = [processor.get("platform"), " ".join(map(str, features)) if isinstance(features, list) else None]
    return "; ".join(str(part) for part in (processor.get("name"), *details) if part)
