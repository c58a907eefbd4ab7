"""The Markdown summary, and the matrix as CSV."""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from reports import comparisons
from reports.architectures import right_on, standings
from reports.changes import Change, model_name
from reports.diff_text import sections, verdict_line
from reports.history import History, OpenRegression
from reports.impact import ranked
from reports.lineage import by_cell
from reports.records import VERDICTS, Cell, Finding, Run
from reports.side_by_side import SIDE_BY_SIDE, overview
from reports.slowness import slowness_text
from reports.text import counted, nothing_judged, one_line, trades_text

STATES = {"new": "✖", "known": "▲", "pass": "✔", "loose": "≈", "inconclusive": "○", "unconfirmed": "?"}
STATES |= {"unsupported": "⊘", "not run": "·"}
# Further columns come after these, by which an earlier release's file is known as ours.
_COUNTED, _LATER = VERDICTS[:6], VERDICTS[6:]
CSV_HEAD = ",".join(["op", "family", "backend", "state", *_COUNTED, "known", "loose", "worst_use", "readings"])
_MOST_LISTED, _MOST_CHARACTERS = 20, 200  # keeps a summary within the 64 KB of a pull-request comment


def inline_markdown(text: str) -> str:
    """The text, escaped so that Markdown shows it as it is, apart from the `names` in it."""
    pieces = re.split(r"(?<!`)(`\w+`)(?!`)", one_line(text))
    special = r"([\\`*_<>\[\]|&~@#$]|:(?=//)|(?<=www)\.)"
    return "".join(piece if n % 2 else re.sub(special, r"\\\1", piece) for n, piece in enumerate(pieces))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {one_line(text)} {fence}"


def _clipped(text: str) -> str:
    return inline_markdown(text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "...")


def _cell_of_findings(op: str, backend: str, family: str, findings: Sequence[Finding]) -> Cell:
    """Stands in for an op that was judged only as a part of a whole model, or not at all."""
    counts = dict.fromkeys(VERDICTS, 0) | Counter(one.verdict for one in findings)
    return Cell(op, backend, family, counts=counts, known=sum(bool(one.known) for one in findings))


def grid(run: Run) -> dict[str, list[Cell]]:
    """Each op with its results on each backend. Where it did not run, those are empty."""
    cells, findings = {(cell.op, cell.backend): cell for cell in run.cells}, by_cell(run.findings)
    families = {cell.op: cell.family for cell in run.cells}
    planned = run.settings.get("ops") if not run.complete and not run.shard else None
    ops = {*families, *(one.op for one in run.findings), *(map(str, planned) if isinstance(planned, list) else ())}

    def cell_of(op: str, backend: str) -> Cell:
        key = op, backend
        return cells.get(key) or _cell_of_findings(op, backend, families.get(op, ""), findings.get(key, []))

    return {op: [cell_of(op, name) for name in run.backends] for op in sorted(ops, key=lambda op: (op.lower(), op))}


def tally(run: Run) -> dict[str, Counter[str]]:
    """For each backend, how many ops are in each state."""
    rows = grid(run).values()
    return {name: Counter(row[column].state for row in rows) for column, name in enumerate(run.backends)}


def audit_headline(run: Run) -> str:
    """What is wrong with the model of an audit. Empty if nothing is."""
    faults = run.failing_findings if run.is_audit else []
    verbs = {"imprecise": "is imprecise"}
    said = [
        f"{verbs.get(one.verdict, one.verdict)} on {one.backend}" for one in run.failing_comparisons if run.is_audit
    ]
    if faults:
        known = sum(bool(one.known) for one in faults)
        said.insert(0, f"meets {counted(len(faults), 'fault')}" + (f" ({known} known)" if known else ""))
    return f"{model_name(run)} {' and '.join(said)}" if said else ""


def _side_by_side_headline(run: Run) -> str:
    words = f"{counted(len(run.backends), 'runtime')} side by side"
    missing = len(run.problems.keys() - run.backends.keys())
    return f"{words}; {missing} did not run" if missing else words


def headline(history: History) -> str:
    if history.run.settings.get(SIDE_BY_SIDE):
        return _side_by_side_headline(history.run)
    words = _outcome(history)
    return words if history.run.complete else f"Cut short. So far: {words}"


def _outcome(history: History) -> str:
    run = history.run
    if run.is_comparison:
        return f"{model_name(run)}: {comparisons.headline(run)}"
    if wrong := audit_headline(run):
        return f"{wrong}. {verdict_line(history.diff)}" if history.baseline else wrong
    if nothing_judged(run) and not any(cell.judged for cell in run.cells) and not history.diff.changes:
        return nothing_judged(run)
    return ". ".join(filter(None, [nothing_judged(run), _news(history)]))


def _open_regressions(history: History) -> str:
    """Counts all that the nightly job has open, so that the number is that of the list below it."""
    alarms, total = sum(map(history.is_alarm, history.open)), counted(len(history.open), "regression")
    if alarms == len(history.open):
        return total
    return f"{total} open, {alarms} of them new or worse tonight" if alarms else f"{total} still open"


def _news(history: History) -> str:
    if history.baseline and history.open:
        return verdict_line(history.diff, _open_regressions(history))
    if history.baseline:
        new = sum(not finding.known for finding in history.run.findings)
        older = new - sum(change.change == "new finding" for change in history.diff.changes)
        return verdict_line(history.diff) + (f"; {counted(older, 'earlier finding')} still not known" if older else "")
    count = len(history.regressions)
    parts = [counted(count, "new finding") if count else "No new finding"]
    if any(cell.new_limits for cell in history.run.cells):
        parts.append("and limits that are not accepted yet")
    if fixed := sum(change.gain for change in history.diff.changes):
        parts.append(f"{fixed} fixed")
    return ", ".join(parts)


def regressions_heading(history: History) -> str:
    """The heading of the list of what is wrong. Without an earlier run, nothing can have regressed."""
    if history.baseline:
        return "Regressions"
    return "Faults that the model meets" if history.run.is_audit else "New findings"


def other_sections(history: History) -> dict[str, list[Change]]:
    """The changes that are no regressions, under their headings."""
    return {heading: some for heading, some in sections(history.diff).items() if some and not some[0].regression}


def caveat(run: Run) -> str:
    if not run.complete and run.settings.get(SIDE_BY_SIDE):
        return "Some runs were cut short. What they did not reach is shown as not run."
    if not run.complete:
        return "This run was cut short. What it did not reach is shown as not run."
    return "This is shard {}/{} of a run.".format(*run.shard) if run.shard else ""


def overview_table(run: Run) -> list[str]:
    """A Markdown table of how well each backend runs the ops and architectures, and why any backend did not run."""
    table = standings(run, ranked(run.findings))
    heads = "ops right", "partly right", "failing", "unproven", "refused"
    lines = [f"| backend | {' | '.join(heads)} | architectures with every node right |"]
    lines.append("|---|" + "--:|" * len(heads) + "---|")
    for name, backend in run.backends.items():
        ops, right = overview(run, name), right_on(table, name)
        counts = map(str, (ops.right, ops.partly_right, ops.failing, ops.unproven, ops.refused))
        architectures = f"{len(right)} of {len(table)}" + (f": {', '.join(right)}" if right else "")
        label = _clipped(f"{name} {backend.version}")
        lines.append(f"| {label} | {' | '.join(counts)} | {inline_markdown(architectures)} |")
    if run.problems:
        lines += ["", *(f"- **{_clipped(name)}**: {inline_markdown(text)}" for name, text in run.problems.items())]
    if too_slow := slowness_text(run):
        lines += ["", inline_markdown(too_slow)]
    return lines


def side_by_side_markdown(run: Run, page: str = "index.html") -> str:
    lines = [f"## {_side_by_side_headline(run)}", "", *overview_table(run), ""]
    return "\n".join([*lines, f"`{page}` has each op, its forms, and what stops each architecture.", ""])


def _section(heading: str, items: Sequence[list[str]]) -> list[str]:
    """A heading with a list, each item of which is some lines. Empty if there is no item."""
    lines = [line for item in items[:_MOST_LISTED] for line in item]
    if len(items) > _MOST_LISTED:
        lines.append(f"- and {len(items) - _MOST_LISTED} more in the HTML report")
    return [f"### {heading}", "", *lines, ""] if items else []


def _change_line(change: Change, origin: str = "") -> str:
    what = f"{change.change} {_clipped(origin)}".strip()
    return f"- **{_clipped(change.op)}** on {_clipped(change.backend)}, {what}: {_clipped(change.detail)}"


def _regression_lines(history: History, regression: OpenRegression, site: Path) -> list[str]:
    first, *others = regression.changes
    lines = [_change_line(first, regression.origin if history.open else "")]
    if others:
        lines.append(f"  - also: {_clipped('; '.join(f'{one.op}: {one.detail}' for one in others))}")
    if history.open and (causes := history.causes(regression)):
        lines.append(f"  - changed that night: {_clipped('; '.join(causes))}")
    if command := first.replay(site):
        lines.append(f"  - {_code(command)}")
    return lines


def markdown(history: History, title: str = "opconform", site: Path = Path()) -> str:
    """The summary for a CI job's page. Its replay commands name their cases within `site`."""
    run, diff = history.run, history.diff
    if run.settings.get(SIDE_BY_SIDE):
        return side_by_side_markdown(run)
    against = f", against {history.baseline.label}" if history.baseline else ""
    lines = [f"## {title}: {headline(history)}", ""]
    lines += [inline_markdown(f"Run of {history.nights[-1].label}, seed {run.seed}{against}."), ""]
    lines += [f"**{caveat(run)}**", ""] if caveat(run) else []
    regressions = history.regressions
    lines += _section(regressions_heading(history), [_regression_lines(history, one, site) for one in regressions])
    if any(one.changes[0].folder for one in regressions):
        lines += ["Run these commands in the folder that holds this summary.", ""]
    for heading, changes in other_sections(history).items():
        lines += _section(heading, [[_change_line(change)] for change in changes])
    if history.acceptances:
        lines += ["### Accepted", "", *(f"- {_clipped(text)}" for text in history.acceptances[-5:]), ""]
    if run.comparisons:
        for one in run.comparisons:
            lines.append(
                "- " + _clipped(f"{one.backend}: {comparisons.verdict_text(one)}; {comparisons.measures(one)}")
            )
            lines += [f"  - {_clipped(caveat)}" for caveat in one.caveats]
        lines.append("")
    if run.is_comparison:
        return "\n".join(lines)
    if diff.differences:
        lines += ["### What differs between the runs", "", *(f"- {_clipped(text)}" for text in diff.differences), ""]
    lines += ["### Ops by backend", "", f"| backend | {' | '.join(f'{sign} {s}' for s, sign in STATES.items())} |"]
    lines.append("|---|" + "--:|" * len(STATES))
    for name, states in tally(run).items():
        label = _clipped(f"{name} {run.backends[name].version}")
        lines.append(f"| {label} | {' | '.join(str(states[state]) for state in STATES)} |")
    table = standings(run, ranked(run.findings))
    for name in run.backends:
        if right := right_on(table, name):
            lines += ["", inline_markdown(f"{name} runs every node right of: {', '.join(right)}")]
    for name in run.backends:
        if grants := sorted({grant for cell in run.cells if cell.backend == name for grant in cell.grants}):
            lines += ["", _clipped(f"{name} is judged with grants: {', '.join(grants)}")]
    for name in run.backends:
        if traded := trades_text(cell for cell in run.cells if cell.backend == name):
            lines += ["", inline_markdown(f"{name} passes some models only with {traded}")]
    if too_slow := slowness_text(run):
        lines += ["", inline_markdown(too_slow)]
    return "\n".join(lines) + "\n"


def _no_formula(text: str) -> str:
    """The text for a CSV field, quoted if it begins like a formula, which a spreadsheet would run."""
    text = one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def matrix_csv(run: Run) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(head := [*CSV_HEAD.split(","), *_LATER])
    cells = [cell for row in grid(run).values() for cell in row]
    if run.is_comparison:  # a row for the model on each backend, and rows for the ops that were at fault
        for one in run.comparisons:
            names = map(_no_formula, (model_name(run), "whole model", one.backend, one.verdict))
            writer.writerow([*names, *[""] * (len(head) - 4)])
        cells = [cell for cell in cells if cell.failures]
    for cell in cells:
        names = map(_no_formula, (cell.op, cell.family, cell.backend, cell.state))
        counts, later = ([cell.counts.get(verdict, 0) for verdict in some] for some in (_COUNTED, _LATER))
        use = "" if cell.worst_use is None else f"{cell.worst_use:.3g}"
        writer.writerow([*names, *counts, cell.known, cell.loose, use, _no_formula(" / ".join(cell.readings)), *later])
    return text.getvalue()
