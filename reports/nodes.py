"""An audit's table by node."""

from collections import Counter

from rich import box
from rich.table import Table
from rich.text import Text

from reports.records import FAILURES, AuditedNode, NodeVerdict, Run
from reports.text import one_line, printable

_MOST_ALIKE = 12  # rows in the terminal for nodes with the same verdicts, unless they fail


def state_of(verdict: NodeVerdict, status: str) -> str:
    if verdict.verdict in FAILURES:
        return "known" if verdict.known else "new"
    if verdict.verdict == "pass" and (status != "confirmed" or verdict.loose):
        return "loose" if status == "confirmed" else "unconfirmed"
    return verdict.verdict


def node_rows(run: Run) -> list[tuple[AuditedNode, list[tuple[str, NodeVerdict] | None]]]:
    """Each node with its state and verdict on each backend: failures first, then by noise."""
    statuses = {cell.op: cell.status for cell in run.cells}

    def urgency(node: AuditedNode) -> tuple[bool, bool, float]:
        fails = any(verdict.verdict in FAILURES for verdict in node.verdicts.values())
        return not fails, not node.skipped, -(node.noise or 0)

    def cell(node: AuditedNode, backend: str) -> tuple[str, NodeVerdict] | None:
        verdict = node.verdicts.get(backend)
        return (state_of(verdict, statuses.get(node.op, "confirmed")), verdict) if verdict else None

    return [(node, [cell(node, backend) for backend in run.backends]) for node in sorted(run.nodes, key=urgency)]


def _words(state: str, verdict: NodeVerdict) -> Text:
    if verdict.verdict in FAILURES:
        return Text(printable(f"{state} {verdict.verdict}: {verdict.detail}"), "bold red")
    return Text(printable(f"unsupported: {verdict.detail}" if state == "unsupported" else state))


def node_table(run: Run) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("node", "op", "noise", *run.backends):
        table.add_column(Text(printable(heading)), overflow="fold")
    alike: Counter[object] = Counter()
    for node, cells in node_rows(run):
        kind = node.skipped or tuple(cell and cell[0] for cell in cells)
        alike[kind] += 1
        if alike[kind] <= _MOST_ALIKE or any(cell and cell[1].verdict in FAILURES for cell in cells):
            unjudged = [Text(printable(f"not judged: {node.skipped}"))]
            said = unjudged if node.skipped else [_words(*cell) if cell else Text() for cell in cells]
            noise = "" if node.noise is None else f"{node.noise:.2%}"
            table.add_row(*(Text(one_line(text)) for text in (node.name, node.op, noise)), *said)
    if table.row_count < len(run.nodes):
        table.caption = f"{len(run.nodes) - table.row_count} more nodes are like those above; the report lists all"
    return table
