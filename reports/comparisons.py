"""A whole model's comparisons, in words and as the geometry of a plot."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from reports.records import BlamedNode, Depth, Exclusion, ModelComparison, Run
from reports.text import command_line, counted, one_line

LIMIT = 0.05  # of an output's relative error, unless rounding alone moves the output by a quarter of that or more
_MOST_NODES = 12  # on a terminal
_MOST_NAMES = 8  # in a sentence
_DECADES = 8  # that the plot shows below an error of 1
NAMES_IN_REMEDIES = (
    "`options` is your `onnxruntime.SessionOptions`, and `providers` your session's list of providers. `config` holds "
    "properties to add to those that you give OpenVINO's `compile_model`. `model` is the result of `onnx.load`."
)
_MEANINGS = {
    "fails": "The model does not run on this backend.",
    "differs": "The model is wrong on this backend.",
    "imprecise": "No node is at fault, but rounding or quantization takes an output too far from the reference.",
    "inconclusive": "opconform cannot tell whether the model is right on this backend.",
    "agrees": "The model is right on this backend, on the inputs that it was given.",
}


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


def _is_loose(comparison: ModelComparison) -> bool:
    """Whether a model agrees though its error is large, because rounding alone moves it nearly as far."""
    is_large = (comparison.error or 0) > LIMIT and (comparison.noise or 0) > LIMIT / 4
    return comparison.verdict == "agrees" and is_large


def verdict_text(comparison: ModelComparison) -> str:
    """The verdict, with a mark if it is an agreement that proves less than it seems to."""
    if comparison.verdict == "agrees" and comparison.caveats:
        return "agrees with a caveat"
    return "agrees loosely" if _is_loose(comparison) else comparison.verdict


def meaning(comparison: ModelComparison) -> str:
    """The verdict in whole sentences."""
    is_the_conversions = (comparison.conversion_error or 0) > max(LIMIT, comparison.backend_error or 0)
    faults = [node for node in comparison.nodes if node.verdict != "imprecise"]
    if comparison.verdict in ("fails", "differs") and any(node.replaces for node in faults):
        return "The conversion has broken the model."
    if comparison.verdict == "differs" and is_the_conversions:
        return "The backend computes a node wrongly, but most of the error comes from the conversion."
    if comparison.verdict == "agrees" and comparison.caveats:
        return " ".join(comparison.caveats)
    if _is_loose(comparison):
        return (
            "No node is at fault, but the error is large. This model is so sensitive to rounding that opconform allows "
            "four times what rounding alone can cause. Pass --max-error to set a limit of your own."
        )
    return _MEANINGS.get(comparison.verdict, "")


def measures(comparison: ModelComparison) -> str:
    """How far the outputs are from the reference, in words."""
    if comparison.error is None:
        return "it gave no outputs" if comparison.verdict == "fails" else "its error cannot be measured"
    if min(comparison.error, comparison.noise or 0) >= 1e9:
        return "rounding alone can change an output's shape or make it infinite, so its error cannot be measured"
    if comparison.error >= 1e9:
        return "an output has another shape or type than the reference, or a NaN or an infinity"
    if not comparison.scored_output:
        return f"error {size_text(comparison.error)} (rounding alone can cause {size_text(comparison.noise)})"
    figures = [f"error {size_text(comparison.error)} against the original"]
    if comparison.cosine is not None:
        figures.append(f"cosine {comparison.cosine:.6f}")
    if comparison.top_choice is not None:
        figures.append(
            f"the same top choice in {100 * comparison.top_choice:.4g}% of the rows of `{comparison.scored_output}`"
        )
    return ", ".join(figures)


def _shares(comparison: ModelComparison) -> str:
    """How much of the error is the conversion's, and how much the backend's."""
    if comparison.conversion_error is None:
        return ""
    lost = f"The conversion alone gives an error of {size_text(comparison.conversion_error)}."
    if comparison.conversion_error >= 1e9:
        return "The conversion alone gives an output another shape, a NaN or an infinity."
    if comparison.backend_error is None:
        return lost
    return f"{lost} Against the converted model, the backend's own error is {size_text(comparison.backend_error)}."


def advised(run: Run, comparison: ModelComparison) -> list[Exclusion]:
    """The nodes to leave unconverted.

    They are the fewest that should halve the error and bring it within the limit, or only halve it, or else a dozen.
    """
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


def how_to_exclude(comparison: ModelComparison) -> str:
    """What to do with the list of nodes to leave unconverted."""
    words = (
        "Give that list to your quantizer as nodes_to_exclude, or to the float16 converter as node_block_list, "
        "besides any nodes that you exclude already. Then compare again."
    )
    if ops := dict.fromkeys(node.op for node in comparison.nodes if node.replaces and node.verdict == "mismatch"):
        words += f" If an optimiser made the model, turn off or adjust its fusion to {' and '.join(ops)} instead."
    return words


def exclusion_line(exclusions: Sequence[Exclusion]) -> str:
    """The quantizer's argument as Python to paste. Its escapes keep every name whole and harmless."""
    names = [name for one in exclusions for name in (one.name, one.alias) if name]
    return f"nodes_to_exclude={names!a}"


def next_step(run: Run, comparison: ModelComparison) -> str:
    """What to do where no setting and no list of nodes is advised."""
    if comparison.verdict == "agrees" or comparison.remedies or advised(run, comparison):
        return ""
    if comparison.verdict == "inconclusive":
        return "Give real inputs with --inputs if you have not, and see the notes for what kept it from being judged."
    if run.is_audit:
        return "`opconform compare` on this model tries settings that may avoid this."
    if any(node.replaces for node in comparison.nodes):
        return "Convert the model again without the nodes that are named, or report them to the converter's makers."
    steps = []
    if right := [one.backend for one in run.comparisons if verdict_text(one) == "agrees"]:
        steps.append(f"use {' or '.join(right)}, on which the model is right")
    if comparison.verdict == "imprecise":
        steps.append("set a higher --max-error if you can accept this error")
    elif any(node.case for node in comparison.nodes):
        steps.append("report the fault to the runtime's makers, with the report.md and repro.py in the node's case")
    else:
        steps.append("try another backend or release with --backend")
    return f"opconform found no setting that helps. You can {', or '.join(steps)}."


def replay_command(run: Run, comparison: ModelComparison, node: BlamedNode, folder: Path) -> str:
    return command_line(["opconform", "replay", str(folder / node.case), "--backend", run.spec_of(comparison.backend)])


def _furthest(comparison: ModelComparison) -> str:
    output = next((one.name for one in comparison.outputs if one.error == comparison.error), "")
    return f"The largest error is in `{output}`, on {comparison.worst_input}." if output and comparison.error else ""


def _coverage(comparison: ModelComparison) -> str:
    counts = comparison.judged_by
    if not (total := sum(counts.values())):
        return ""
    words = {"reference": "checked less sharply against the reference", "loose bound": "passed only loosely"}
    others = ", ".join(f"{counts[judge]} {how}" for judge, how in words.items() if counts.get(judge))
    checked = f"{counts.get('oracle', 0)} of {counted(total, 'node')} could be checked element by element"
    return f"{checked} ({others})." if others else f"{checked}."


def others_of(node: BlamedNode) -> str:
    """Names the other nodes that this node's fault needs."""
    ops = node.fused_ops or [""] * len(node.fused_with)
    return ", ".join(f"{name} ({op})" if op else name for name, op in zip(node.fused_with, ops))


def said_once(nodes: Sequence[BlamedNode]) -> list[tuple[BlamedNode, int]]:
    """The nodes to list, each with how many it stands for. Nodes of one op that stop in the same way are one."""
    groups: dict[object, list[BlamedNode]] = {}
    for number, node in enumerate(nodes):
        stops = node.verdict in ("unsupported", "error", "crash", "timeout")
        groups.setdefault((node.op, node.case or node.cause) if stops else number, []).append(node)
    return [(group[0], len(group)) for group in groups.values()]


def _tokens(comparison: ModelComparison) -> str:
    """Says whether a decoder picks the reference's tokens."""
    for number, step in enumerate(comparison.steps):
        if step.got != step.expected:
            tie = "a near tie" if step.near_tie else "no near tie"
            choice = f"{step.got} in place of {step.expected}, whose logit is {step.margin:.2g} higher"
            return f"For token {number + 1} it picks {choice}. That is {tie}."
    return f"It picks the same {len(comparison.steps)} tokens as the reference." if comparison.steps else ""


def remarks(comparison: ModelComparison) -> list[str]:
    """The comparison's notes, and its other facts as sentences."""
    readings = f"Some nodes are right only with: {'; '.join(comparison.readings)}." if comparison.readings else ""
    # The message with which a model has stopped is said with the nodes that give it.
    messages = {node.cause.partition(": ")[2] for node in comparison.nodes} if comparison.verdict == "fails" else set()
    notes = [note for note in comparison.notes if note.partition(": ")[2] not in messages - {""}]
    if len(notes) < len(comparison.notes) and comparison.worst_input:
        notes.append(f"It stops on {comparison.worst_input}.")
    if comparison.verdict == "agrees":  # `meaning` has said its caveats
        notes = [note for note in notes if note not in comparison.caveats]
    facts = _shares(comparison), _furthest(comparison), _coverage(comparison), readings, _tokens(comparison)
    return [text for text in (*notes, *facts) if text]


def headline(run: Run) -> str:
    return "; ".join(f"{verdict_text(one)} on {one.backend}" for one in run.comparisons)


def describe_comparisons(run: Run, folder: Path) -> str:
    """What `opconform compare` prints. Its replay commands name the cases within `folder`."""
    lines = []
    for comparison in run.comparisons:
        lines.append(one_line(f"{comparison.backend}: {verdict_text(comparison)}; {measures(comparison)}"))
        lines += [f"  {one_line(text)}" for text in filter(None, [meaning(comparison), *remarks(comparison)])]
        cases = set()
        for node, count in (nodes := said_once(comparison.nodes))[:_MOST_NODES]:
            who = f"{node.name} ({node.op})" if count == 1 else f"{count} {node.op} nodes, such as {node.name}"
            effect = "" if node.effect is None else f", which alone causes an error of {size_text(node.effect)}"
            lines.append("  " + one_line(f"{who}{effect}: {node.cause}"))
            finding = next((one for one in run.findings if one.case == node.case), None)
            rows = {
                "together with": others_of(node),
                "worst element": finding and finding.worst,
                "optimiser": finding and finding.fusion,
                "known fault": node.known,
                "resembles": ", ".join(node.resembles),
                "replay": replay_command(run, comparison, node, folder),
            }
            shown = rows if node.case and node.case not in cases else {"together with": others_of(node)}
            if node.replaces:
                shown["replaces"] = f"the original's {listed_nodes(node.replaces)}"
            shown["shows on"] = node.worst_input
            lines += [f"    {label}: {one_line(text)}" for label, text in shown.items() if text]
            cases.add(node.case)
        if more := sum(count for _, count in nodes[_MOST_NODES:]):
            lines.append(f"  and {counted(more, 'more node')}; the report lists all")
        if some := advised(run, comparison):
            lines += [f"  {advice(some)}", f"    {exclusion_line(some)}"]
            lines.append(f"  {one_line(how_to_exclude(comparison))}")
        for remedy in comparison.remedies:
            lines += [f"  With this setting, the error is {size_text(remedy.error)}:", f"    {one_line(remedy.text)}"]
        if step := next_step(run, comparison):
            lines.append(f"  {one_line(step)}")
    return "\n".join(lines)


def height(size: float) -> float:
    """Where an error lies in a plot that is 100 high, on a logarithmic scale."""
    return round(100 * min(max(-math.log10(size), 0), _DECADES) / _DECADES if size else 100, 1)


def line(depths: Sequence[Depth], field: str) -> str:
    """The SVG path of one field of the inner values, by their depth."""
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
    """The plot of the error by the number of unconverted nodes. One without a size, as of a NaN, is at the top."""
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
