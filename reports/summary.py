"""The Markdown summary, and the matrix as CSV."""

import csv
import io
import re
from collections import Counter
from pathlib import Path

from reports import comparisons
from reports.architectures import right_on, standings
from reports.changes import model_name
from reports.diff_text import sections, verdict_line
from reports.history import History
from reports.impact import ranked
from reports.records import VERDICTS, Cell, Run, by_cause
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
    """Markdown shows this as it is, apart from the `names` in it."""
    pieces = re.split(r"(?<!`)(`\w+`)(?!`)", one_line(text))
    special = r"([\\`*_<>\[\]|&~@#$]|:(?=//)|(?<=www)\.)"
    return "".join(piece if n % 2 else re.sub(special, r"\\\1", piece) for n, piece in enumerate(pieces))


def _code(text: str) -> str:
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {one_line(text)} {fence}"


def _clipped(text: str) -> str:
    return inline_markdown(text if len(text) <= _MOST_CHARACTERS else text[:_MOST_CHARACTERS] + "...")


def grid(run: Run) -> dict[str, list[Cell]]:
    """Each op with a cell for each backend. One that did not run is empty."""
    cells = {(cell.op, cell.backend): cell for cell in run.cells}
    families = {cell.op: cell.family for cell in run.cells}
    planned = run.settings.get("ops") if not run.complete and not run.shard else None
    ops = {*families, *(one.op for one in run.findings), *(map(str, planned) if isinstance(planned, list) else ())}
    return {
        op: [cells.get((op, name)) or Cell(op, name, families.get(op, "")) for name in run.backends]
        for op in sorted(ops, key=lambda op: (op.lower(), op))
    }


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


def _news(history: History) -> str:
    new = sum(not finding.known for finding in history.run.findings)
    if older := sum(one.alarm is not history.nights[-1] for one in history.open):
        return f"{verdict_line(history.diff)}; {counted(older, 'regression')} still open"
    if history.baseline:
        standing = new - sum(change.change == "new finding" for change in history.diff.changes)
        return verdict_line(history.diff) + f"; {counted(standing, 'new finding')} still open" * bool(standing)
    fixed = sum(change.gain for change in history.diff.changes)
    causes = len(by_cause(finding for finding in history.run.findings if not finding.known))
    words = counted(causes, "new finding") if causes else "No new finding"
    if any(cell.new_limits for cell in history.run.cells):
        words += ", and limits that are not accepted yet"
    return words + f", {fixed} fixed" * bool(fixed)


def heading_of(section: str, history: History) -> str:
    """Without an earlier run nothing has regressed, and what is wrong is called otherwise."""
    if section != "Regressions" or history.baseline:
        return section
    return "Faults that the model meets" if history.run.is_audit else "New findings"


def caveat(run: Run) -> str:
    if not run.complete and run.settings.get(SIDE_BY_SIDE):
        return "Some runs were cut short. What they did not reach is shown as not run."
    if not run.complete:
        return "This run was cut short. What it did not reach is shown as not run."
    return "This is shard {}/{} of a run.".format(*run.shard) if run.shard else ""


def overview_table(run: Run) -> list[str]:
    """Each backend's ops by how well it runs them, and its architectures. Then what kept any from running."""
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


def markdown(history: History, title: str = "opconform", site: Path = Path()) -> str:
    """Replay commands name their cases within `site`."""
    run, diff = history.run, history.diff
    if run.settings.get(SIDE_BY_SIDE):
        return side_by_side_markdown(run)
    against = f", against {history.baseline.label}" if history.baseline else ""
    lines = [f"## {title}: {headline(history)}", ""]
    lines += [inline_markdown(f"Run {history.nights[-1].label}, seed {run.seed}{against}."), ""]
    lines += [f"**{caveat(run)}**", ""] if caveat(run) else []
    for heading, changes in sections(diff).items():
        if not changes:
            continue
        lines += [f"### {heading_of(heading, history)}", ""]
        for change in changes[:_MOST_LISTED]:
            where = f"**{_clipped(change.op)}** on {_clipped(change.backend)}"
            lines.append(f"- {where}, {change.change}: {_clipped(change.detail)}")
            if change.regression and (command := change.replay(site)):
                lines.append(f"  - {_code(command)}")
        lines += [f"- and {len(changes) - _MOST_LISTED} more in the HTML report"] * (len(changes) > _MOST_LISTED) + [""]
    if history.open:
        lines += ["### Open regressions", ""]
        for one in history.open[:_MOST_LISTED]:
            change = one.changes[0]
            where = f"**{_clipped(change.op)}** on {_clipped(change.backend)}"
            lines.append(f"- {where}, {change.change} {_clipped(one.origin)}: {_clipped(change.detail)}")
            lines += [f"  - {_code(change.replay(site))}"] * bool(change.replay(site))
        more = len(history.open) - _MOST_LISTED
        lines += [f"- and {more} more in the HTML report"] * (more > 0) + [""]
    if history.acceptances:
        lines += ["### Accepted", "", *(f"- {_clipped(text)}" for text in history.acceptances[-5:]), ""]
    if run.comparisons:
        said = (f"{one.backend}: {one.verdict}; {comparisons.measures(one)}" for one in run.comparisons)
        lines += [*(f"- {_clipped(text)}" for text in said), ""]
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
    """A spreadsheet would run what begins like a formula."""
    text = one_line(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text


def matrix_csv(run: Run) -> str:
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow([*CSV_HEAD.split(","), *_LATER])
    for cell in (cell for row in grid(run).values() for cell in row):
        names = map(_no_formula, (cell.op, cell.family, cell.backend, cell.state))
        counts, later = ([cell.counts.get(verdict, 0) for verdict in some] for some in (_COUNTED, _LATER))
        use = "" if cell.worst_use is None else f"{cell.worst_use:.3g}"
        writer.writerow([*names, *counts, cell.known, cell.loose, use, _no_formula(" / ".join(cell.readings)), *later])
    return text.getvalue()
