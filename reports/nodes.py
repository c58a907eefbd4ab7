"""An audit's table by node."""

from collections import Counter

from rich import box
from rich.table import Table
from rich.text import Text

from reports.records import FAILURES, AuditedNode, Finding, NodeVerdict, Run
from reports.text import failure_text, one_line, printable

_MOST_ALIKE = 12  # rows in the terminal for nodes with the same verdicts, unless they fail


def state_of(verdict: NodeVerdict, status: str) -> str:
    if verdict.verdict in FAILURES:
        return "known" if verdict.known else "new"
    if verdict.verdict == "pass" and (status != "confirmed" or verdict.loose):
        return "loose" if status == "confirmed" else "unconfirmed"
    return verdict.verdict


def node_rows(run: Run) -> list[tuple[AuditedNode, list[tuple[str, NodeVerdict] | None]]]:
    """Each node with its state and verdict on each backend: failures first, then by quantization noise."""
    statuses = {cell.op: cell.status for cell in run.cells}

    def urgency(node: AuditedNode) -> tuple[bool, bool, float]:
        fails = any(verdict.verdict in FAILURES for verdict in node.verdicts.values())
        return not fails, not node.skipped, -(node.noise or 0)

    def cell(node: AuditedNode, backend: str) -> tuple[str, NodeVerdict] | None:
        verdict = node.verdicts.get(backend)
        return (state_of(verdict, statuses.get(node.op, "confirmed")), verdict) if verdict else None

    return [(node, [cell(node, backend) for backend in run.backends]) for node in sorted(run.nodes, key=urgency)]


def findings_of(run: Run, node: AuditedNode, backend: str) -> list[Finding]:
    """The findings of a node's failure. A node may have a case of its own, though it shares a finding with others."""
    verdict = node.verdicts[backend]
    if verdict.verdict not in FAILURES:
        return []
    of_the_op = [one for one in run.findings if (one.op, one.backend) == (node.op, backend)]
    with_its_case = [one for one in of_the_op if one.case == verdict.case]
    with_its_cause = [one for one in of_the_op if one.cause in verdict.detail]
    return with_its_case or with_its_cause or [one for one in of_the_op if one.verdict == verdict.verdict]


def _words(state: str, verdict: NodeVerdict) -> Text:
    if verdict.verdict in FAILURES:
        return Text(printable(f"{state} {failure_text(verdict.verdict, verdict.detail)}"), "bold red")
    return Text(printable(f"unsupported: {verdict.detail}" if state == "unsupported" else state))


def node_table(run: Run) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in ("node", "op", "quantization noise", *run.backends):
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
