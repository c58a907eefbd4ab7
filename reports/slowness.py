"""What a slow backend did not get to run, in words."""

from collections.abc import Sequence

from reports.records import Cell, CutDown, Run

_MOST_NAMED = 3  # ops in the line for the terminal


def _duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.2g} s"
    return f"{seconds / 60:.0f} minutes" if seconds < 6000 else f"{seconds / 3600:.0f} hours"


def cut_text(cut: CutDown) -> str:
    """Says why one case did not run at its full size."""
    whole = f"The node of {cut.architecture}" if cut.architecture else "The case"
    too_long = f"{whole} would take about {_duration(cut.seconds)} or more at its full size"
    if cut.left_out:
        return f"{too_long}. It was left out, since a smaller version is outside the chosen subset."
    return f"{too_long}, so it was cut down to {100 * cut.share:.2g}% of its elements."


def _of_a_backend(name: str, cells: Sequence[Cell]) -> str:
    cuts = [cut for cell in cells for cut in cell.cut_down]
    left_out = sum(cut.left_out for cut in cuts)
    counts = {"cut down": len(cuts) - left_out, "left out": left_out}
    fates = " and ".join(f"{count} {fate}" for fate, count in counts.items() if count)
    ops = ", ".join(cell.op for cell in cells)
    if len(cells) > _MOST_NAMED + 1:
        ops = f"{', '.join(cell.op for cell in cells[:_MOST_NAMED])} and {len(cells) - _MOST_NAMED} more ops"
    return f"{name} ({fates}, of {ops})"


def slowness_text(run: Run) -> str:
    """One line for the whole run. Empty if every case ran at its size."""
    slow = {name: [cell for cell in run.cells if cell.backend == name and cell.cut_down] for name in run.backends}
    backends = [_of_a_backend(name, cells) for name, cells in slow.items() if cells]
    if not backends:
        return ""
    return (
        f"Some large cases are too slow on {' and '.join(backends)}. They do not count as passes of their "
        "architectures; a higher --case-timeout runs them at full size."
    )
