"""Results in words, for the terminal and for bug reports."""

import os
import shlex
import subprocess
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from rich import box
from rich.table import Table
from rich.text import Text

from reports.records import BY_THE_ORACLE, LACKS, Cell, Finding, Limit, NearMisses, Run, by_cause
from reports.slowness import slowness_text


def printable(text: str) -> str:
    """The text with its control characters spelled out, so that it cannot move the cursor or change colours."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)


def command_line(words: Sequence[str]) -> str:
    return subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words)


def replay_command(finding: Finding, folder: Path, spec: str = "") -> str:
    return command_line(["opconform", "replay", str(folder / finding.case), "--backend", spec or finding.backend])


def trigger_text(trigger: Mapping[str, str], exact: bool = True) -> str:
    conditions = ", ".join(
        f"{key}!={value[4:]}" if value.startswith("not ") and value != "not finite" else f"{key}={value}"
        for key, value in trigger.items()
    )
    if exact:
        return conditions or "every case that ran"
    return f"some cases with {conditions}" if conditions else "some cases; no trait tells them apart"


def triggers_text(finding: Finding) -> str:
    return "; or ".join(trigger_text(trigger, finding.exact_trigger) for trigger in finding.all_triggers)


def others_text(finding: Finding) -> str:
    said = "; ".join(f"{backend}: {verdict}" for backend, verdict in finding.others.items())
    return f"{said}. They agree with each other, so the oracle is the suspect" if finding.oracle_suspect else said


def other_faults_text(finding: Finding) -> str:
    if not finding.other_faults:
        return ""
    return f"This case also shows another fault, and fails until that is mended too: {'; '.join(finding.other_faults)}"


def failure_text(verdict: str, cause: str) -> str:
    """The verdict and the cause. That of an error or a crash begins with the verdict already."""
    return cause if cause.startswith(verdict) else f"{verdict}: {cause}"


def summary_of(finding: Finding) -> str:
    """What to say of a finding after a badge that has its verdict already."""
    return finding.reason or finding.cause.removeprefix(f"{finding.verdict} ")


def explain(finding: Finding, folder: Path) -> str:
    """A new finding in a few lines."""
    rows = {
        "trigger": triggers_text(finding) if finding.has_trigger else "",
        "new": finding.regression,
        "also": "; ".join(finding.also),
        "besides": other_faults_text(finding),
        "fusion": finding.fusion,
        "size": finding.onset,
        "when": finding.recurrence,
        "node": finding.node,
        "worst": finding.worst,
        "passes": finding.nearest_pass,
        "others": others_text(finding),
        "replay": replay_command(finding, folder),
    }
    cause = failure_text(finding.verdict, finding.cause)
    head = f"{finding.op} on {finding.backend}, {counted(finding.count, 'case')}: {cause}"
    return printable("\n".join([head, *(f"  {label:<8} {text}" for label, text in rows.items() if text)]))


def limit_text(limit: Limit) -> str:
    if limit.trade:
        return f"it computes a 16-bit model in 16 bits, and passes only with {limit.trade}"
    return f"{LACKS}{limit.lack}: {limit.message}" if limit.lack else limit.message


def further_text(cell: Cell) -> str:
    """Counts the extra cases, which were drawn to avoid known faults and missing features."""
    states = ", ".join(f"{count} {state}" for state, count in sorted(cell.further.items()))
    return f"{sum(cell.further.values())} extra ({states})"


def near_misses_text(covered: NearMisses | None) -> str:
    if not covered:
        return ""
    if covered.tried >= covered.total:
        return f"all {covered.total} near misses"
    return f"{covered.tried} of {covered.total} near misses ({100 * covered.tried // covered.total}%)"


def near_misses_summary(run: Run) -> str:
    """Says how many near misses the run has tried. Backends get the same graphs, so each pattern counts once."""
    patterns = {cell.op: cell.near_misses for cell in run.cells if cell.near_misses}.values()
    covered = NearMisses(sum(one.tried for one in patterns), sum(one.total for one in patterns))
    return f"tried {near_misses_text(covered)}" + (
        "; more --examples try more" if covered.tried < covered.total else ""
    )


def cell_text(cell: Cell) -> Text:
    """The counts of one op on one backend, for the terminal's table."""
    passes, is_confirmed = cell.passes, cell.status == "confirmed"
    passed = f"{passes} {'pass' if is_confirmed else 'unconfirmed'}"
    parts = [
        (cell.new, f"{cell.new} NEW", "bold red"),
        (passes, passed + (f" ({cell.loose} loose)" if cell.loose else ""), "green" if is_confirmed else ""),
        (cell.execution.get(BY_THE_ORACLE), f"{cell.execution.get(BY_THE_ORACLE)} of them by the oracle alone", ""),
        (cell.known, f"{cell.known} known", "yellow"),
        (cell.witnessed, f"{counted(cell.witnessed, 'more known fault')} in stored cases", "yellow"),
        (cell.further, further_text(cell), "bold red" if cell.further.get("new") else ""),
        (cell.inconclusive, f"{cell.inconclusive} inconclusive", "magenta"),
        (cell.counts.get("unsupported"), f"{cell.counts.get('unsupported')} unsupported", "dim"),
        (
            cell.fused is not None,
            f"{cell.fused} fused" if cell.fused else "never fused",
            "" if cell.fused else "magenta",
        ),
        (cell.near_misses, near_misses_text(cell.near_misses), "dim"),
        (cell.cut_down, f"{len(cell.cut_down)} too slow at full size", "magenta"),
        (cell.cut_short, "cut short", "magenta"),
        (cell.grants, "with grants", "magenta"),
    ]
    return Text(", ").join(Text(text, style) for shown, text, style in parts if shown)


def matrix(run: Run) -> Table:
    table = Table("op", box=box.SIMPLE_HEAD, pad_edge=False)
    for name, info in run.backends.items():
        table.add_column(Text(printable(f"{name} {info.version}".strip())), overflow="fold")
    cells = {(cell.op, cell.backend): cell for cell in run.cells}
    for op in sorted({cell.op for cell in run.cells}):
        row = (cells.get((op, backend)) for backend in run.backends)
        table.add_row(Text(printable(op)), *(cell_text(cell) if cell else Text("not run", "dim") for cell in row))
    return table


def flaky_text(cell: Cell) -> str:
    culprits = "".join(f"; {count} because of an earlier model's {name}" for name, count in cell.corrupted_by.items())
    return f"{cell.unrepeated} failed once, but not in a fresh process{culprits}"


def trades_text(cells: Iterable[Cell]) -> str:
    errors: dict[str, float] = {}
    for reading, error in (pair for cell in cells for pair in cell.traded.items()):
        errors[reading] = max(error, errors.get(reading, 0))
    return "; ".join(f"{reading} (off by up to {100 * error:.2g}% of an output)" for reading, error in errors.items())


def nothing_judged(run: Run) -> str:
    """Words to lead a headline if a backend was judged on nothing, since "no findings" would read as good news."""
    if not run.unjudged:
        return "Nothing was judged" if run.nodes and not run.cells and not run.findings else ""
    return "Nothing was judged" + (f" on {', '.join(run.unjudged)}" if any(cell.judged for cell in run.cells) else "")


def totals(run: Run) -> list[str]:
    """The last lines of a run in the terminal."""
    known = [finding for finding in run.findings if finding.known]
    models = sum(sum(cell.counts.values()) for cell in run.cells)
    new = by_cause(finding for finding in run.findings if not finding.known)
    counts = f"{len(new)} new findings, {len(known)} known"
    if broad := sum(one.broad for one in known):
        counts += f" (for {broad} of them, only the symptom matches and the cause is unconfirmed)"
    if run.cells and not run.findings and not any(cell.judged for cell in run.cells):
        counts = f"{(refused := sum(cell.unsupported for cell in run.cells))} refused, {models - refused} inconclusive"
    lines = [": ".join(filter(None, [nothing_judged(run), f"{models} models; {counts}"]))]
    lines += dict.fromkeys(f"fixed: {name} no longer shows on {one.backend}" for one in run.cells for name in one.fixed)
    lines += [f"{cell.op} on {cell.backend}: {flaky_text(cell)}" for cell in run.cells if cell.unrepeated]
    if any(cell.near_misses for cell in run.cells):
        lines.append(near_misses_summary(run))
    lines += filter(None, [slowness_text(run)])
    wanted = run.settings.get("examples") if run.complete else None
    for cell in (cell for cell in run.cells if isinstance(wanted, int) and sum(cell.counts.values()) < wanted):
        if any(cut.left_out for cut in cell.cut_down):
            continue
        lines.append(f"{cell.op} on {cell.backend}: only {sum(cell.counts.values())} of {wanted} cases were found")
    for name in run.backends:
        if traded := trades_text(cell for cell in run.cells if cell.backend == name):
            lines.append(f"{name} passes some models only with {traded}")
    if run.settings.get("strict") and (short := sum(bool(cell.shortfall) for cell in run.cells)):
        lines.append(f"--strict fails {short} of the results, for a model that was not judged or for only loose passes")
    if not run.complete:
        lines.append("the run was cut short: these are the results so far")
    return [printable(line) for line in lines]


def remark(*texts: str) -> None:
    """Print remarks on stderr, where they spoil no JSON."""
    for text in texts:
        print(f"opconform: {one_line(text)}", file=sys.stderr)


def counted(count: int, noun: str, plural: str = "s") -> str:
    return f"1 {noun}" if count == 1 else f"{count} {noun}{plural}"


def percent(share: float | None, digits: int = 2) -> str:
    if share is None:
        return ""
    return f"{100 * share:.0f}%" if share >= 10.0 ** (digits - 3) else f"{100 * share:.{digits}g}%"


def one_line(text: str) -> str:
    """The text on one printable line, so that no part of it can pass for a line of ours."""
    return " ".join(printable(text).split())
