"""What a run records: the content of `results.json`.

docs/reference/results.md is made from the comment beside or above each field, so write those for users.
"""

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
    """The largest difference between the outputs of two backends, on the cases that both passed."""

    cases: Count  # How many cases were compared: of the first 200, as many as have 2 MB of outputs.
    absolute: Size  # The largest difference of an element.
    relative: Size  # The same, as a share of the output's largest magnitude.


@dataclass
class NearMisses:
    """How many of a fusion pattern's single mutations a run has tried."""

    tried: Count  # Those that were run, whatever their verdict.
    total: Count  # All that the pattern has.


@dataclass
class CutDown:
    """A case that the backend was too slow for. A smaller version was judged in its place."""

    name: str  # The smaller version's N in `OP:SEED:N`.
    share: Size  # The share of the case's elements that the smaller version has.
    seconds: Size  # An estimate of what the case itself would take.
    architecture: str = ""  # The published architecture that the node is from, if any.
    left_out: bool = False  # The smaller version was outside `--where` or `--like`, so nothing was judged.


@dataclass
class Lack:
    """A missing feature, with which a backend fails even a plain standard op, such as symbolic sizes or a dtype."""

    feature: str  # Its name, as `lacks` in a file of known findings has it.
    verdict: str  # How the standard op failed.
    message: str  # What the backend said.
    gists: list[str] = field(default_factory=list)  # The backend's messages, without names, types, shapes and numbers.
    is_fault: bool = False  # The backend crashes or computes something wrong, so the cases that show it make a finding.
    accepted: bool = False  # The user's known findings state it.


@dataclass
class Limit:
    """Cases that a backend cannot do, or does less exactly, through no bug. One of the three kinds is set."""

    message: str  # What the backend said of the first case.
    lack: str = ""  # The missing feature that the cases need.
    pattern: str = ""  # A regular expression for an error that states the limit.
    trade: str = ""  # A relaxed tolerance that the cases need, though the backend has not stated it.
    accepted: bool = False  # A limit that is not accepted fails the run.
    count: Count = 0  # How many cases met it.
    case: str = ""  # The first case's N in `OP:SEED:N`.


@dataclass
class ListedFault:
    """A known finding about an op that the run did not show, such as one that needs other settings."""

    id: str  # The known finding's id.
    severity: str  # `wrong result`, `crash` or `error`.
    reason: str  # The known finding's reason.
    triggers: list[dict[str, str]]  # The fault needs the traits of one of these.
    settings: str = ""  # The built-in backend, such as `openvino-default`, whose settings the fault needs.
    cpu: list[str] = field(default_factory=list)  # What the fault needs of a processor, if the run's is not such a one.


@dataclass
class Cell:
    """The results of one op on one backend. Its cases are numbered from 0."""

    op: str  # The op, or the fusion pattern. Required.
    backend: str  # The backend, as `--backend` named it. Required.
    family: str = ""  # The op's family, such as `attention`.
    status: str = "confirmed"  # `confirmed`, or `unconfirmed` if nothing has checked the op's oracle.
    # Cases by verdict, known failures included. Required.
    counts: dict[str, Count] = field(default_factory=lambda: dict.fromkeys(VERDICTS, 0))
    known: Count = 0  # How many failures known findings excuse.
    loose: Count = 0  # How many passes had a tolerance so wide that they prove little. Required.
    unrepeated: int = 0  # How many cases failed once, but not again in a fresh process.
    # Those of them that an earlier model's failure brought about, by its cause or known finding.
    corrupted_by: dict[str, Count] = field(default_factory=dict)
    # The largest use of a pass, or null. A use is an error divided by its tolerance. Required.
    worst_use: Size | None = None
    worst_case: Count | None = None  # The number of that case.
    worst_name: str = ""  # That case's N in `OP:SEED:N`.
    # The use of each of the first 200 cases, to three digits; null unless the case passed.
    uses: list[Size | None] = field(default_factory=list)
    verdicts: str = ""  # The first letter of the verdict of each of those cases, or `k` for an excused failure.
    # For each of those cases, the position of its reading in `readings`; empty if all are 0.
    matched: list[Count] = field(default_factory=list)
    # For each of those cases, the N in `OP:SEED:N` or an audit's node; empty if they are 0, 1, 2, ...
    names: list[str] = field(default_factory=list)
    digest: str = ""  # A hash of the models and inputs; empty if the backend lacks the op, so that not all ran.
    readings: dict[str, Count] = field(default_factory=dict)  # Passes by the reading that they matched.
    # The readings and relaxed tolerances that `opconform.toml` allows this backend.
    grants: list[str] = field(default_factory=list)
    # The activation-quantization noise on up to 25 passes, as a share of the output's largest magnitude.
    noise: Size | None = None
    # By relaxed tolerance, the largest error of the passes that needed it, as the same share. Outputs near zero do not
    # count.
    traded: dict[str, Size] = field(default_factory=dict)
    # Cases by how they ran, where the adapter can tell: `kernel`, `cast` or `expansion`. On an offline optimiser,
    # `oracle` counts the passes that rest on the oracle alone.
    execution: dict[str, int] = field(default_factory=dict)
    fused: Count | None = None  # How many of a pattern's graphs were fused; null where the backend cannot tell.
    near_misses: NearMisses | None = None  # Null for a single op.
    refusals: dict[str, int] = field(default_factory=dict)  # Unsupported cases by the backend's message.
    # For each form of the op, or kind of mutation, cases by verdict. `known` and `loose` are counted apart. Empty if
    # the backend lacks the op.
    coverage: dict[str, dict[str, int]] = field(default_factory=dict)
    fixed: list[str] = field(default_factory=list)  # The known findings whose witness no longer fails.
    differences: dict[str, Difference] = field(default_factory=dict)  # By the name of the other backend.
    processor: str = ""  # Set if an emulator, a shard or a remote worker had another processor than the run's.
    witnessed: Count = 0  # How many known findings only their witness shows, and no drawn case.
    # The extra cases that were drawn to avoid known faults and missing features, by state: `pass`, `loose`, `known`,
    # `new`, `unsupported` or `inconclusive`. They are not in `counts`.
    further: dict[str, Count] = field(default_factory=dict)
    # By published architecture, its nodes by those states, or `cut down`.
    architectures: dict[str, dict[str, Count]] = field(default_factory=dict)
    cut_down: list[CutDown] = field(default_factory=list)  # The cases that the backend was too slow for.
    # The run was stopped here. The cases that had been judged are counted, and new findings have their first case and
    # no trigger.
    cut_short: bool = False
    limits: list[Limit] = field(default_factory=list)  # Their cases count as unsupported, except those of a `trade`.
    # For a new runtime, tables of traits that take in its passes and no refused case. `draft` copies them.
    claims: list[dict[str, list[str]]] = field(default_factory=list)
    also_known: list[ListedFault] = field(default_factory=list)  # The op's known faults that this run did not show.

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
        """Why `--strict` fails for this op and backend. Empty if it does not."""
        for count, what in ((self.unsupported, "refused"), (self.inconclusive, "inconclusive")):
            if count:
                return f"{count} of {sum(self.counts.values())} models were {what}"
        if self.cut_down:
            return f"the backend was too slow for {len(self.cut_down)} of the models at their full size"
        if self.fused == 0:
            return "none of its graphs was fused"
        return (
            ""
            if self.passes > self.loose and self.status == "confirmed"
            else "it has only loose or unconfirmed passes, or none"
        )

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
    """One wrong element of an output. Its numbers are text, since JSON has no NaN and loses large integers."""

    index: list[int]  # Its position.
    expected: str  # The oracle's value.
    got: str  # The backend's value.
    allowed: str  # Its tolerance.


@dataclass
class Picture:
    """Where the errors lie in one output, with its last axis across and the others down."""

    output: str  # The output's name.
    shape: list[int]  # Its shape.
    wrong: Count  # How many elements are wrong.
    # Up to 16 texts of up to 48 characters, each the worst of a block: `.` is left open by the spec, `0` is right, and
    # `1`, `2` and `3` are over 1, 10 and 1000 times the tolerance.
    rows: list[str]
    elements: list[Element]  # The five worst.


@dataclass
class Finding:
    """One fault of one op on one backend, with its smallest case."""

    op: str  # Required.
    backend: str  # Required.
    verdict: str  # How its case fails. Required.
    cause: str  # The diagnosis, or else the symptom. Required.
    known: str | None  # The id of the known finding, or null if the finding is new. Required.
    case: str  # The folder of its smallest case, relative to `results.json` and below it. Required.
    count: int = 0  # How many drawn cases show it; 0 if only a known finding's witness does.
    symptom: dict[str, Any] = field(default_factory=dict)  # The symptom, as a known finding would state it.
    trigger: dict[str, str] = field(default_factory=dict)  # The traits that the fault needs.
    exact_trigger: bool = False  # Nearly every case with those traits has the fault.
    node: str = ""  # The case's node, in words.
    worst: str = ""  # The worst element: expected, got and allowed.
    nearest_pass: str | None = None  # How the case in the subfolder `passing` differs.
    others: dict[str, str] = field(default_factory=dict)  # What each other backend said of the same case.
    # The backends all agree with each other against the oracle, and no optimiser's pass is to blame.
    oracle_suspect: bool = False
    reason: str = ""  # The known finding's reason.
    broad: bool = False  # The known finding has no diagnosis or message that confirms its reason.
    intermittent: bool = False  # The known finding's witness can pass by luck.
    picture: Picture | None = None  # Null unless values are wrong.
    fusion: str = ""  # For a graph: whether it passes with the optimiser off, what it became, and the way around.
    onset: str = ""  # For a fault that needs a real size: the architecture, and the sizes at which it starts.
    recurrence: str = ""  # For a failure that does not come every time: after which models, or in how many tries.
    triggers: list[dict[str, str]] = field(default_factory=list)  # All its triggers, if it has several.
    also: list[str] = field(default_factory=list)  # The other symptoms of the same fault.
    fault: str = ""  # The id of the known finding with the same root cause, if that is another.
    report: str = ""  # The address of its upstream report.
    architectures: list[str] = field(default_factory=list)  # The published architectures whose nodes show it.
    # The worst that the known fault does in any case: `wrong result`, `crash` or `error`. If it is empty, the verdict
    # tells.
    severity: str = ""
    regression: str = ""  # What the listed release does better on its case, if that is why the finding is new.
    # For a new finding, fingerprints of the cases within its trigger that passed. `draft` copies them.
    passed: list[str] = field(default_factory=list)
    accepted: bool = False  # The known finding is one of the user's own.
    # A text that is equal for new findings with one cause. The file lists the first of them, with the others in its
    # `elsewhere`.
    shared: str = ""
    other_faults: list[str] = field(default_factory=list)  # The causes of other faults that its case shows too.

    @property
    def all_triggers(self) -> list[dict[str, str]]:
        return self.triggers or [self.trigger]

    @property
    def has_trigger(self) -> bool:
        """An audit's findings have none, since a real node has no neighbours to compare it with."""
        return bool(self.trigger or self.triggers or self.exact_trigger or self.nearest_pass)


def by_cause(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Groups the new findings that have one cause on one backend. Each other finding is a group of its own."""
    groups: dict[object, list[Finding]] = {}
    for number, finding in enumerate(findings):
        groups.setdefault((finding.backend, finding.shared or number), []).append(finding)
    return list(groups.values())


@dataclass
class NodeVerdict:
    """An audited node on one backend."""

    verdict: str  # Its worst verdict on any input set.
    use: Size | None = None  # Its error divided by its tolerance.
    loose: bool = False  # It passed under a tolerance that proves little.
    detail: str = ""  # The reading, the cause or the refusal.
    known: bool = False  # A known finding names its fault.
    case: str = ""  # The folder of a failure, relative to `results.json`.


@dataclass
class AuditedNode:
    """One contrib node of a model that `opconform audit` has judged."""

    name: str  # The node's name.
    op: str  # Its op.
    verdicts: dict[str, NodeVerdict] = field(default_factory=dict)  # By backend.
    noise: Size | None = None  # The activation-quantization noise, as a share of the output's largest magnitude.
    skipped: str = ""  # Why it was not judged. A node that breaks its op's rules also has the verdict `invalid`.


@dataclass
class BlamedNode:
    """A node that `opconform compare` holds to be at fault."""

    name: str  # The node's name.
    op: str  # Its op.
    cause: str  # What is wrong with it.
    effect: Size | None = None  # The error that its fault alone gives the model's outputs, or null.
    fused_with: list[str] = field(default_factory=list)  # The other nodes that the fault needs.
    fused_ops: list[str] = field(default_factory=list)  # Their ops.
    by: str = ""  # The optimiser's pass without which it is right.
    verdict: str = "mismatch"  # How it fails.
    known: str | None = None  # The id of the known finding that reproduces the failure, or null.
    accepted: bool = False  # That known finding is one of the user's own.
    resembles: list[str] = field(default_factory=list)  # Known findings that only share its ops, pass and symptom.
    case: str = ""  # The folder of a small case, relative to `results.json`.
    # If the conversion is at fault, the nodes of the original that this one replaced.
    replaces: list[str] = field(default_factory=list)
    worst_input: str = ""  # The input set on which a conversion's fault shows.


@dataclass
class Depth:
    """The error of one inner value of a model."""

    name: str  # The name of its node.
    depth: Size  # The share of the nodes that come before it.
    error: Size  # Its relative L2 distance from the reference.
    noise: Size  # Its sensitivity to rounding.


@dataclass
class Step:
    """The prompt of a decoder, or one later token."""

    error: Size  # The error of the logits.
    expected: int  # The reference's token.
    got: int  # The backend's token.
    margin: Size  # How far the reference's logit for the backend's token lies below its best.
    near_tie: bool  # Rounding alone moves logits that far.


@dataclass
class OutputError:
    """One output of a model, on the input set on which it is furthest off."""

    name: str  # The output's name.
    error: Size | None  # Its relative L2 distance from the reference; null if the reference cannot tell what is right.
    # Its sensitivity to rounding: the same distance, between two runs of the reference that only round differently.
    noise: Size | None


@dataclass
class Remedy:
    """A setting that was tried, and that helped."""

    text: str  # A line of Python to paste.
    error: Size  # The model's error with that setting.


@dataclass
class Exclusion:
    """A node of the original model that is better left unconverted."""

    name: str  # The node's name.
    effect: Size  # How far the error of its conversion alone moves the outputs.
    error_left: Size | None  # An estimate of the conversion's error without this node and those before it, or null.
    alias: str = ""  # The name by which the quantizer knows it, where that is another.


@dataclass
class ModelComparison:
    """A whole model on one backend. This is also a row of `opconform compare --json`."""

    backend: str  # The backend, as `--backend` named it.
    verdict: str  # `fails`, `differs`, `imprecise`, `inconclusive` or `agrees`.
    # The error of the output that is furthest off; for `imprecise`, of the furthest that is past its limit. It is null
    # if it could not be measured, and 1e9 for another shape or type, or a NaN. With `--original` it is measured against
    # the original, as are `noise`, `outputs` and `steps`.
    error: Size | None = None
    noise: Size | None = None  # That output's sensitivity to rounding.
    notes: list[str] = field(default_factory=list)  # Remarks in words.
    # Those of the notes that limit the verdict, such as that it holds only for padding on the right.
    caveats: list[str] = field(default_factory=list)
    readings: list[str] = field(default_factory=list)  # The readings that some nodes need.
    nodes: list[BlamedNode] = field(default_factory=list)  # The nodes to blame, the worst first.
    depths: list[Depth] = field(default_factory=list)  # Up to 24 inner values; empty with `--original`.
    steps: list[Step] = field(default_factory=list)  # Empty unless the model is a decoder.
    outputs: list[OutputError] = field(default_factory=list)  # Each output's error.
    worst_input: str = ""  # The input set, and the row of its batch, that is furthest off or on which the model stops.
    remedies: list[Remedy] = field(default_factory=list)  # The settings that helped.
    # How many nodes were judged by the `oracle`, by the `reference` and its sensitivity to rounding, by a `loose
    # bound`, or by `nothing`.
    judged_by: dict[str, Count] = field(default_factory=dict)
    # With `--original`: the error of the model against its original, when the oracle computes both.
    conversion_error: Size | None = None
    # With `--original`: the error of the backend against the converted model's own right outputs.
    backend_error: Size | None = None
    scored_output: str = ""  # With `--original`: a decoder's `logits`, or else the output that is furthest off.
    cosine: float | None = None  # That output's cosine with the original's, over all input sets.
    # The share of that output's rows whose largest element along the last axis is the original's.
    top_choice: Size | None = None
    # The names of the original's nodes to leave unconverted, the most helpful first.
    exclude: list[str] = field(default_factory=list)
    exclusions: list[Exclusion] = field(default_factory=list)  # The same nodes, with their figures.

    @property
    def accepted(self) -> bool:
        """Whether the user's own known findings account for all that is wrong with it."""
        return bool(self.nodes) and all(node.accepted for node in self.nodes)


@dataclass
class BackendInfo:
    """What a backend was in a run."""

    kind: str  # The built-in name, such as `ort` for `ort@1.26.0`, or the adapter file's stem.
    version: str  # The runtime's version.
    settings: dict[str, Any] = field(default_factory=dict)  # Its settings, without secrets.
    precision: str | None = None  # The 16-bit type that it is stated to compute in, or null.
    adapter: str = ""  # The whole path of a backend that was given as a file.
    lacks: list[Lack] = field(default_factory=list)  # Its missing features.
    adapter_digest: str = ""  # A hash of the adapter file, if that is the user's own.
    environment: dict[str, str] = field(default_factory=dict)  # Its `env` as the user wrote it, without secrets.


@dataclass
class RuleInfo:
    """How an op's outputs are judged."""

    reason: str  # Where its tolerance comes from.
    # The readings that pass besides the spec's own, each with its reason.
    accepts: dict[str, str] = field(default_factory=dict)
    gaps: list[str] = field(default_factory=list)  # Where the spec is silent.
    random: bool = False  # Its outputs may differ from run to run.


@dataclass
class Run:
    """The top level of `results.json`, which also has `format`: 1."""

    started: str = ""  # In ISO 8601 and UTC.
    seconds: float = 0.0  # The wall time, summed over the shards of a merged run.
    complete: bool = True  # False if the run was cut short, or is still going; true if absent.
    shard: tuple[Count, Count] | None = None  # `[I, N]`, or null.
    seed: int = 0  # `--seed`.
    # The other options: `ops`, `examples`, `profile`, `case_timeout`, `no_known` and `known`, and if given `suite`,
    # `where`, `like`, `strict`, `no_shrink` and `ops_config`. `fuzz` stands in for `examples` and `profile`. `left_out`
    # has a sentence on each default backend that has no wheel. An audit has `optimize`, and `fusions_unjudged` if it
    # could not judge the fusions. A comparison has the `model`, the shapes of the first set's `inputs`, the number of
    # `input_sets`, and any `max_error` and `original`.
    settings: dict[str, Any] = field(default_factory=dict)
    # Those of Python, opconform, NumPy, Hypothesis and onnx. `suite` is a hash of the code and the known findings.
    # `bounds` rises when tolerances change, and `diff` then compares no errors.
    versions: dict[str, str] = field(default_factory=dict)
    # Its `name`, the `platform`, and the `features` by which runtimes pick kernels.
    processor: dict[str, Any] = field(default_factory=dict)
    backends: dict[str, BackendInfo] = field(default_factory=dict)  # By the name that `--backend` gave.
    rules: dict[str, RuleInfo] = field(default_factory=dict)  # By op.
    cells: list[Cell] = field(default_factory=list)  # One for each op and backend that ran. Required.
    findings: list[Finding] = field(default_factory=list)  # Required.
    nodes: list[AuditedNode] = field(default_factory=list)  # An audit's nodes, in the model's order.
    # Those of `compare` and `audit --optimize`. A plain audit has one if a small model is wrong as a whole.
    comparisons: list[ModelComparison] = field(default_factory=list)
    # By architecture and op, how many real nodes the suite has, whether or not the run drew them.
    architectures: dict[str, dict[str, Count]] = field(default_factory=dict)
    # By backend, why the nightly job could not run it to the end.
    problems: dict[str, str] = field(default_factory=dict)

    @property
    def unjudged(self) -> list[str]:
        """The backends that got cases, and neither passed nor failed any."""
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
        """The findings that fail the run. An audited model is wrong even if we know why, so there known ones do too."""
        return [one for one in self.findings if not (one.accepted if self.is_audit else one.known)]

    @property
    def failing_comparisons(self) -> list[ModelComparison]:
        wrong = (one for one in self.comparisons if one.verdict not in ("agrees", "inconclusive"))
        return [one for one in wrong if not (self.is_audit and one.accepted)]

    @property
    def status(self) -> int:
        """The exit status of the command that made the run."""
        falls_short = self.settings.get("strict") and any(cell.shortfall for cell in self.cells)
        has_new_limits = any(cell.new_limits for cell in self.cells)
        if self.complete and (falls_short or has_new_limits or self.failing_findings or self.failing_comparisons):
            return 1
        return 2 if not self.complete or any(one.verdict == "inconclusive" for one in self.comparisons) else 0

    def case_name(self, cell: Cell, number: int) -> str:
        """The name, such as `Gelu:0:17`, by which `replay` draws a case again. Empty for an audit's nodes."""
        if number == cell.worst_case and cell.worst_name:
            name = cell.worst_name
        elif cell.names:
            name = cell.names[number] if number < len(cell.names) else ""
        else:
            name = "" if "ops_config" in self.settings and not cell.worst_name else str(number)
        release = self.versions.get("opconform", installed_version("opconform"))
        elsewhere = "" if release == installed_version("opconform") else f"@{release}"  # it draws other cases
        return f"{cell.op}:{self.seed}:{name}{elsewhere}" if name and not self.nodes else ""

    def spec_of(self, backend: str) -> str:
        """What to give `--backend` in a command that is to work in any folder."""
        return getattr(self.backends.get(backend), "adapter", "") or backend

    def sort(self) -> None:
        """Put the results into an order that does not depend on which worker or shard came first."""
        order = list(self.backends)
        self.cells.sort(key=lambda cell: (cell.op, order.index(cell.backend)))
        self.findings.sort(key=lambda finding: (finding.op, order.index(finding.backend)))
        self.rules = dict(sorted(self.rules.items()))


def processor_text(processor: dict[str, Any]) -> str:
    features = processor.get("features")
    details = [processor.get("platform"), " ".join(map(str, features)) if isinstance(features, list) else None]
    return "; ".join(str(part) for part in (processor.get("name"), *details) if part)
