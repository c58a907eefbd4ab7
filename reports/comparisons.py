"""A whole model's comparisons, in words and as the geometry of a plot."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reports.records import BlamedNode, Depth, Exclusion, ModelComparison, Run
from reports.text import command_line, counted, one_line

LIMIT = 0.05  # of an output's relative error, unless its noise is larger
_MOST_NODES = 12  # on a terminal
_MOST_NAMES = 8  # in a sentence
_DECADES = 8  # that the plot shows below an error of 1


def size_text(share: float | None) -> str:
    if share is None:
        return "unknown"
    if share >= 1e9:  # as for another shape or a NaN
        return "unbounded"
    if share >= 9.995:
        return f"{100 * share:,.0f}%"
    return f"{100 * share:.3g}%" if share >= 1e-3 else f"{share:.1e}" if share else "0"


def listed_nodes(names: Sequence[str]) -> str:
    more = len(names[_MOST_NAMES:])
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more} more" if more else "")


def measures(comparison: ModelComparison) -> str:
    if comparison.error is None:
        return "it gave no outputs" if comparison.verdict == "fails" else "its error cannot be measured"
    if min(comparison.error, comparison.noise or 0) >= 1e9:
        return "rounding alone can change an output's shape or make it infinite, so its error cannot be measured"
    if comparison.error >= 1e9:
        return "an output has another shape or type than the reference, or a NaN or an infinity"
    if not comparison.scored_output:
        return f"error {size_text(comparison.error)}, noise {size_text(comparison.noise)}"
    figures = [f"error {size_text(comparison.error)} against the original"]
    if comparison.cosine is not None:
        figures.append(f"cosine {comparison.cosine:.6f}")
    if comparison.top_choice is not None:
        figures.append(
            f"the same top choice in {100 * comparison.top_choice:.4g}% of the rows of `{comparison.scored_output}`"
        )
    return ", ".join(figures)


def _shares(comparison: ModelComparison) -> str:
    if comparison.conversion_error is None:
        return ""
    lost = f"The conversion alone gives an error of {size_text(comparison.conversion_error)}."
    if comparison.conversion_error >= 1e9:
        return "The conversion alone gives an output another shape, a NaN or an infinity."
    if comparison.backend_error is None:
        return lost
    return f"{lost} Against the converted model, the backend's own error is {size_text(comparison.backend_error)}."


def advised(run: Run, comparison: ModelComparison) -> list[Exclusion]:
    """The fewest nodes that should halve the error and bring it within the limit, or only halve it, or else a dozen."""
    limit, exclusions = run.settings.get("max_error") or LIMIT, comparison.exclusions
    has_a_fault = any(node.replaces and node.verdict == "mismatch" for node in comparison.nodes)
    if comparison.verdict == "agrees" or not (has_a_fault or (comparison.conversion_error or 0) > limit / 2):
        return []
    half = (comparison.conversion_error or 0) / 2
    left = [(count, one.error_left) for count, one in enumerate(exclusions, 1) if one.error_left is not None]
    enough = (count for target in (min(limit, half), half) for count, error in left if error <= target)
    return exclusions[: next(enough, _MOST_NODES)]


def advice(exclusions: Sequence[Exclusion]) -> str:
    left = size_text(exclusions[-1].error_left)
    return f"With {counted(len(exclusions), 'node')} left unconverted, the conversion's estimated error is {left}:"


def exclusion_line(exclusions: Sequence[Exclusion]) -> str:
    """Python to paste. Its escapes keep every name whole and harmless."""
    names = [name for one in exclusions for name in (one.name, one.alias) if name]
    return f"nodes_to_exclude={names!a}"


def _furthest(comparison: ModelComparison) -> str:
    output = next((one.name for one in comparison.outputs if one.error == comparison.error), "")
    return f"`{output}` is furthest off, on {comparison.worst_input}." if output and comparison.error else ""


def _coverage(comparison: ModelComparison) -> str:
    counts = comparison.judged_by
    if not (total := sum(counts.values())):
        return ""
    words = {"reference": "held against the reference", "loose bound": "passed only under a loose bound"}
    others = ", ".join(f"{counts[judge]} {how}" for judge, how in words.items() if counts.get(judge))
    return f"The oracle judged {counts.get('oracle', 0)} of {counted(total, 'node')}{f' ({others})' if others else ''}."


def others_of(node: BlamedNode) -> str:
    """The other nodes that its fault needs."""
    ops = node.fused_ops or [""] * len(node.fused_with)
    return ", ".join(f"{name} ({op})" if op else name for name, op in zip(node.fused_with, ops))


def said_once(nodes: Sequence[BlamedNode]) -> list[tuple[BlamedNode, int]]:
    """Each with the number of nodes that it stands for. Those of one op that stop in the same way are one."""
    groups: dict[object, list[BlamedNode]] = {}
    for number, node in enumerate(nodes):
        stops = node.verdict in ("unsupported", "error", "crash", "timeout")
        groups.setdefault((node.op, node.case or node.cause) if stops else number, []).append(node)
    return [(group[0], len(group)) for group in groups.values()]


def parting(comparison: ModelComparison) -> str:
    for number, step in enumerate(comparison.steps):
        if step.got != step.expected:
            tie = "a near tie" if step.near_tie else "no near tie"
            choice = f"{step.got} in place of {step.expected}, whose logit is {step.margin:.2g} higher"
            return f"For token {number + 1} it picks {choice}. That is {tie}."
    return f"It picks the same {len(comparison.steps)} tokens as the reference." * bool(comparison.steps)


def remarks(comparison: ModelComparison) -> list[str]:
    readings = [f"Some nodes are right only with: {'; '.join(comparison.readings)}."] * bool(comparison.readings)
    # The message with which a model has stopped is said with the nodes that give it.
    messages = {node.cause.partition(": ")[2] for node in comparison.nodes} if comparison.verdict == "fails" else set()
    notes = [note for note in comparison.notes if note.partition(": ")[2] not in messages - {""}]
    if len(notes) < len(comparison.notes) and comparison.worst_input:
        notes.append(f"It stops on {comparison.worst_input}.")
    facts = _shares(comparison), _furthest(comparison), _coverage(comparison), *readings, parting(comparison)
    return [text for text in (*notes, *facts) if text]


def headline(run: Run) -> str:
    return "; ".join(f"{one.verdict} on {one.backend}" for one in run.comparisons)


def describe_comparisons(run: Run, folder: Path) -> str:
    lines = []
    for comparison in run.comparisons:
        lines.append(one_line(f"{comparison.backend}: {comparison.verdict}; {measures(comparison)}"))
        lines += [f"  {one_line(text)}" for text in remarks(comparison)]
        cases = set()
        for node, count in (nodes := said_once(comparison.nodes))[:_MOST_NODES]:
            who = f"{node.name} ({node.op})" if count == 1 else f"{count} {node.op} nodes, such as {node.name}"
            effect = "" if node.effect is None else f", effect {size_text(node.effect)}"
            lines.append("  " + one_line(f"{who}{effect}: {node.cause}"))
            finding = next((one for one in run.findings if one.case == node.case), None)
            rows = {
                "with": others_of(node),
                "worst": finding and finding.worst,
                "fusion": finding and finding.fusion,
                "known": node.known,
                "like": ", ".join(node.resembles),
                "replay": command_line(
                    ["opconform", "replay", str(folder / node.case), "--backend", comparison.backend]
                ),
            }
            shown = rows if node.case and node.case not in cases else {"with": rows["with"]}
            if node.replaces:
                shown["for"] = f"the original's {listed_nodes(node.replaces)}"
            shown["on"] = node.worst_input
            lines += [f"    {label:<7}{one_line(text)}" for label, text in shown.items() if text]
            cases.add(node.case)
        if more := sum(count for _, count in nodes[_MOST_NODES:]):
            lines.append(f"  and {counted(more, 'more node')}; the report lists all")
        if some := advised(run, comparison):
            lines += [f"  {advice(some)}", f"    {exclusion_line(some)}"]
        for remedy in comparison.remedies:
            lines += [f"  This setting leaves an error of {size_text(remedy.error)}:", f"    {one_line(remedy.text)}"]
    return "\n".join(lines)


def height(size: float) -> float:
    """In a square of 100, on a logarithmic scale."""
    return round(100 * min(max(-math.log10(size), 0), _DECADES) / _DECADES if size else 100, 1)


def line(depths: Sequence[Depth], field: str) -> str:
    """An SVG path."""
    return "M" + "L".join(f"{100 * one.depth:.1f} {height(getattr(one, field))}" for one in depths)


class Point(NamedTuple):
    nodes: int  # that are left unconverted
    error: float
    x: float  # in a square of 100
    y: float


class Curve(NamedTuple):
    top: float  # the error at the upper edge
    points: list[Point]


def errors_left(comparison: ModelComparison) -> Curve | None:
    """An error that has no size, such as a NaN, lies at the upper edge."""
    errors = [comparison.conversion_error, *(one.error_left for one in comparison.exclusions)]
    known = [(count, error) for count, error in enumerate(errors) if error is not None]
    top = max((error for _, error in known if error < 1e9), default=0)
    if len(known) < 2 or not top:
        return None
    last = known[-1][0]
    points = [
        Point(n, error, round(100 * n / last, 1), round(100 - 100 * min(error / top, 1), 1)) for n, error in known
    ]
    return Curve(top, points)
