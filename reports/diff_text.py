"""What `opconform diff` prints."""

from pathlib import Path

from reports.changes import Change, Diff
from reports.text import counted, one_line, printable


def sections(diff: Diff) -> dict[str, list[Change]]:
    """The changes under their headings. Those with other cases are summed up among the differences."""
    rest = [change for change in diff.changes if not change.regression and change.change != "other cases"]
    return {
        "Regressions": diff.regressions,
        "Fixed or gained": [change for change in rest if change.gain],
        "Other changes": [change for change in rest if not change.gain],
    }


def verdict_line(diff: Diff) -> str:
    regressions, gains, others = (len(changes) for changes in sections(diff).values())
    if not diff.changes:
        return "No change"
    parts = [f"{gains} fixed or gained"] * bool(gains) + [counted(others, "other change")] * bool(others)
    return ", ".join([counted(regressions, "regression") if regressions else "No regression", *parts])


def describe_diff(diff: Diff, folder: Path) -> str:
    """`folder` is the new run's."""
    lines = []
    if diff.differences:
        lines += ["What differs between the runs", *(f"  {one_line(text)}" for text in diff.differences), ""]
    for heading, changes in sections(diff).items():
        if changes:
            lines.append(heading)
            for change in changes:
                lines.append("  " + one_line(f"{change.op} on {change.backend}: {change.change}: {change.detail}"))
                if change.regression and (command := change.replay(folder)):
                    lines.append("    " + printable(command).replace("\n", "\\n"))
            lines.append("")
    return "\n".join([*lines, verdict_line(diff)])
