"""Rewrite docs/runtimes.md from runs on the optional runtimes: `python tools/runtime_matrix.py DIR...`."""

import sys
from pathlib import Path

from conformance.ops import status_of
from reports.records import Cell, Run
from reports.store import read_run

PAGE = Path(__file__).parents[1] / "docs" / "runtimes.md"
INTRODUCTION = """\
<!-- Written by tools/runtime_matrix.py. -->
# What the optional runtimes do

Each of the [optional runtimes](backends.md#optional-runtimes) ran over all ops, on a machine without a GPU: WebGPU on
Mesa's lavapipe, WebNN on the CPU backend of Chromium 147, and MIGraphX on `ref`. [faults.md](faults.md) has the known
causes of the failures. To repeat it for one of them:

```sh
opconform run --backend migraphx --examples 50 --case-timeout 200 --out migraphx
```
"""
LEGEND = """\
A cell gives the models that passed / failed / were refused. A dash means that all were refused, and an op that all four
refused has no row. A star marks passes that prove little: all are loose, or the op's oracle is unconfirmed.
"""


def _table(*rows: list[str]) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def _counts(cell: Cell | None) -> str:
    if cell is None:
        return "not run"
    if cell.state == "unsupported":
        return "-"
    weak = cell.passes and (cell.loose == cell.passes or status_of(cell.op).status != "confirmed")
    return f"{cell.passes}{'*' if weak else ''} / {cell.failures} / {cell.unsupported}"


def _summary(name: str, run: Run) -> list[str]:
    cells = [cell for cell in run.cells if cell.backend == name]
    totals = [sum(getattr(cell, count) for cell in cells) for count in ("passes", "loose", "failures", "unsupported")]
    passing = f"{sum(cell.passes > 0 for cell in cells)} of {len(cells)}"
    return [name, run.backends[name].version, str(run.settings["examples"]), passing, *map(str, totals)]


def _migraphx(cells: list[Cell]) -> str:
    groups: dict[str, list[str]] = {}
    for cell in cells:
        if any("Unknown operator" in refusal for refusal in cell.refusals):
            group = "Absent: the parser does not know the op"
        elif not cell.failures:
            group = "Parses, and no model of this run failed" if cell.passes else "Refuses every model"
        else:
            group = "Parses, and is right on some models only" if cell.passes else "Parses, but no model passed"
        groups.setdefault(group, []).append(cell.op)
    return "".join(f"- **{group}** ({len(ops)}): {', '.join(ops)}.\n" for group, ops in sorted(groups.items())[::-1])


def page(runs: list[Run]) -> str:
    cells = {(cell.op, cell.backend): cell for run in runs for cell in run.cells}
    by_backend = {name: run for run in runs for name in run.backends}
    heads = ["Backend", "Version", "Models per op", "Ops with a pass", "Pass", "Loose", "Failed", "Refused"]
    ops = sorted({op for (op, _), cell in cells.items() if cell.state != "unsupported"})
    rows = [[op, *(_counts(cells.get((op, name))) for name in by_backend)] for op in ops]
    sections = [
        INTRODUCTION,
        f"Processor: {runs[0].processor['name']}, {runs[0].processor['platform']}.\n",
        _table(heads, *(_summary(name, run) for name, run in by_backend.items())),
        "## MIGraphX\n",
        _migraphx([cell for (_, name), cell in sorted(cells.items()) if name == "migraphx"]),
        "## Matrix\n",
        LEGEND,
        _table(["Op", *by_backend], *rows),
    ]
    return "\n".join(sections)


if __name__ == "__main__":
    PAGE.write_text(page([read_run(Path(folder)) for folder in sys.argv[1:]]), encoding="utf-8", newline="\n")
