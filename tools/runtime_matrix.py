"""Rewrite docs/reference/runtimes.md from runs of different backends: `python -m tools.runtime_matrix DIR...`."""

import sys
from pathlib import Path

from reports.architectures import Standing, standings
from reports.forms import forms_of
from reports.impact import ranked
from reports.records import Cell, Run
from reports.side_by_side import joined
from reports.store import ResultsError, read_run
from reports.summary import grid, inline_markdown, overview_table

PAGE = Path(__file__).parents[1] / "docs" / "reference" / "runtimes.md"
INTRODUCTION = """\
<!-- Written by tools/runtime_matrix.py. -->
# The runtimes side by side

Each [runtime](../backends.md#optional-runtimes) below ran on a machine without a GPU.
[faults.md](faults.md) has the known causes of the failures.
The [nightly job](../nightly.md#all-runtimes-side-by-side) makes the same tables as a site, with a
page for each op. To repeat one column:
"""
OVERVIEW = """\
An op is right if some models pass and none fails, though some forms may be refused. It is partly right if some pass and
some fail, and failing if none passes. It is unproven if no model fails and none has a pass that proves much.
"""
ARCHITECTURES = """\
A runtime is right on an [architecture](architectures.md) if each of its contrib nodes passes at its real size, and no
known fault touches one. Otherwise the cell names the gravest obstacle, and counts the others.
"""
OPS = """\
A cell gives the models that passed / failed / were refused, and then the op's main types that pass. A dash means that
all were refused, and an op that every runtime refused has no row. A star marks passes that prove little: all are loose,
or the op's oracle is unconfirmed.
"""


def _table(*rows: list[str]) -> str:
    head, *body = rows
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *body))


def _of_an_op(cell: Cell) -> str:
    if cell.state == "not run":
        return "not run"
    if cell.state == "unsupported":
        return "-"
    star = "\\*" if cell.passes and "pass" not in cell.states else ""
    words = [f"{cell.passes}{star} / {cell.failures} / {cell.unsupported}", *forms_of(cell).types]
    if cell.witnessed and not cell.failures:
        words.append("(has a known fault)")
    if cell.cut_short:
        words.append("(cut short)")
    return " ".join(words)


def _of_an_architecture(standing: Standing) -> str:
    if standing.is_right:
        return "**right**"
    if not standing.obstacles:
        return "not run in full"
    kind, ops = next(iter(standing.obstacles.items()))
    gravest = f"{kind}: {ops[0]}" if ops else kind
    return f"{gravest} +{standing.obstacle_count - 1}" if standing.obstacle_count > 1 else gravest


def _command(run: Run) -> str:
    """With the settings that all the runs share."""
    options = [f"--{key} {run.settings[key]}" for key in ("profile", "examples") if key in run.settings]
    if run.settings.get("no_shrink"):
        options.append("--no-shrink")
    return f"```sh\n{' '.join(['opconform run --backend', list(run.backends)[-1], *options])}\n```\n"


def page(run: Run) -> str:
    names = [inline_markdown(name) for name in run.backends]
    by_architecture = standings(run, ranked(run.findings))
    architectures = [[name, *map(_of_an_architecture, row.values())] for name, row in by_architecture.items()]
    ops = [[op, *map(_of_an_op, cells)] for op, cells in grid(run).items()]
    sections = [
        INTRODUCTION,
        _command(run),
        f"Processor: {run.processor.get('name')}, {run.processor.get('platform')}.\n",
        "\n".join(overview_table(run)) + "\n",
        OVERVIEW,
        "## Architectures\n",
        ARCHITECTURES,
        _table(["Architecture", *names], *architectures),
        "## Ops\n",
        OPS,
        _table(["Op", *names], *(row for row in ops if set(row[1:]) != {"-"})),
    ]
    return "\n".join(sections)


def main(folders: list[str]) -> None:
    try:
        run = joined([(Path(folder), read_run(Path(folder))) for folder in folders])
    except ResultsError as error:
        sys.exit(str(error))
    if not run.cells:
        sys.exit(f"There are no results to show. {__doc__}")
    PAGE.write_text(page(run), encoding="utf-8", newline="\n")


if __name__ == "__main__":
    main(sys.argv[1:])
