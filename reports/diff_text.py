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


def verdict_line(diff: Diff, regressions: str = "") -> str:
    """Counts the changes. `regressions` replaces the words for those."""
    lost, gains, others = (len(changes) for changes in sections(diff).values())
    if not (diff.changes or regressions):
        return "No change"
    parts = [regressions or (counted(lost, "regression") if lost else "No regression")]
    if gains:
        parts.append(f"{gains} fixed or gained")
    if others:
        parts.append(counted(others, "other change"))
    return ", ".join(parts)


def describe_diff(diff: Diff, folder: Path) -> str:
    """The whole diff as text. Its replay commands name the cases within `folder`, which is the new run's."""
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
