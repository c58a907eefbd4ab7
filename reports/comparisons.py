"""A whole model's comparisons, in words and as the geometry of a plot."""

import math
from collections.abc import Sequence
from pathlib import Path

from reports.records import Depth, ModelComparison, Run
from reports.text import command_line, counted, one_line

_MOST_NODES = 12  # on a terminal
_DECADES = 8  # that the plot shows below an error of 1


def size_text(share: float | None) -> str:
    if share is None:
        return "unknown"
    return "another shape, type or NaN" if share >= 1e9 else f"{100 * share:.3g}%" if share >= 1e-3 else f"{share:.1e}"


def measures(comparison: ModelComparison) -> str:
    noise = "without limit" if (comparison.noise or 0) >= 1e9 else size_text(comparison.noise)
    return f"error {size_text(comparison.error)}, noise {noise}"


def parting(comparison: ModelComparison) -> str:
    for number, step in enumerate(comparison.steps):
        if step.got != step.expected:
            tie = "a near tie" if step.near_tie else "no near tie"
            choice = f"{step.got} in place of {step.expected}, whose logit is {step.margin:.2g} higher"
            return f"the choices part at token {number + 1}: {choice}; that is {tie}"
    return f"all {len(comparison.steps)} tokens are the reference's" * bool(comparison.steps)


def remarks(comparison: ModelComparison) -> list[str]:
    readings = [f"some nodes are right under: {'; '.join(comparison.readings)}"] * bool(comparison.readings)
    return [text for text in (*comparison.notes, *readings, parting(comparison)) if text]


def headline(run: Run) -> str:
    return "; ".join(f"{one.verdict} on {one.backend}" for one in run.comparisons)


def describe_comparisons(run: Run, folder: Path) -> str:
    lines = []
    for comparison in run.comparisons:
        lines.append(one_line(f"{comparison.backend}: {comparison.verdict}; {measures(comparison)}"))
        lines += [f"  {one_line(text)}" for text in remarks(comparison)]
        cases = set()
        for node in comparison.nodes[:_MOST_NODES]:
            effect = "" if node.effect is None else f", effect {size_text(node.effect)}"
            lines.append("  " + one_line(f"{node.name} ({node.op}){effect}: {node.cause}"))
            rows = {
                "with": ", ".join(node.fused_with),
                "fusion": next((one.fusion for one in run.findings if one.case == node.case), ""),
                "known": node.known,
                "like": ", ".join(node.resembles),
                "replay": command_line(
                    ["opconform", "replay", str(folder / node.case), "--backend", comparison.backend]
                ),
            }
            lines += [
                f"    {label:<7}{one_line(text)}" for label, text in rows.items() if text and node.case not in cases
            ]
            cases.add(node.case)
        if more := len(comparison.nodes[_MOST_NODES:]):
            lines.append(f"  and {counted(more, 'more node')}; the report lists all")
    if stand_ins := run.settings.get("stand_ins"):
        lines.append(f"in the reference, the oracle stood in for {counted(len(stand_ins), 'node')}")
    return "\n".join(lines)


def height(size: float) -> float:
    """In a square of 100, on a logarithmic scale."""
    return round(100 * min(max(-math.log10(size), 0), _DECADES) / _DECADES if size else 100, 1)


def line(depths: Sequence[Depth], field: str) -> str:
    """An SVG path."""
    return "M" + "L".join(f"{100 * one.depth:.1f} {height(getattr(one, field))}" for one in depths)
