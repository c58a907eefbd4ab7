"""Joins runs of different backends, so that one report shows them side by side."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from reports.merge import disagreement
from reports.records import Run, processor_text
from reports.store import ResultsError

SIDE_BY_SIDE = "side_by_side"  # the setting of a joined run


def _what_names_the_cases(run: Run) -> dict[str, Any]:
    return {"seed": run.seed, "suite": run.settings.get("suite", "ops"), "opconform": run.versions.get("opconform")}


def _check(parts: Sequence[tuple[Path, Run]]) -> None:
    owners: dict[str, Path] = {}
    first_place, first = parts[0]
    for place, run in parts:
        if run.nodes or run.comparisons:
            raise ResultsError(f"{place} is about one model, so it cannot stand beside runs of ops")
        if other := disagreement(_what_names_the_cases(first), _what_names_the_cases(run)):
            raise ResultsError(f"{first_place} and {place} have other cases: {other}")
        for name in run.backends:
            if owners.setdefault(name, place) != place:
                cure = "leave one out, or join shards with `opconform merge` first"
                raise ResultsError(f"{owners[name]} and {place} both have the backend {name}; {cure}")


def _problems(run: Run) -> dict[str, str]:
    if run.complete and not run.shard:
        return run.problems
    said = "Only shard {}/{} has run.".format(*run.shard) if run.shard else "Its run was cut short."
    return dict.fromkeys(run.backends, said) | run.problems


def joined(parts: Sequence[tuple[Path, Run]]) -> Run:
    """Joins runs, each given with its folder. A run without cells stands for a backend that could not run."""
    parts = list({place.resolve(): (place, run) for place, run in parts}.values())
    problems = {name: problem for _, run in parts for name, problem in _problems(run).items()}
    with_cells = [(place, run) for place, run in parts if run.cells]
    if not with_cells:
        return Run(settings={SIDE_BY_SIDE: True}, problems=problems)
    _check(with_cells)
    runs = [run for _, run in with_cells]
    settings = runs[0].settings.items()
    common = {key: value for key, value in settings if all(run.settings.get(key) == value for run in runs)}
    whole = Run(
        started=min(run.started for run in runs),
        seconds=round(sum(run.seconds for run in runs), 1),
        complete=all(run.complete for run in runs),
        seed=runs[0].seed,
        settings=common | {SIDE_BY_SIDE: True},
        versions=runs[0].versions,
        processor=runs[0].processor,
        problems=problems,
    )
    for run in runs:
        elsewhere = processor_text(run.processor) if run.processor != whole.processor else ""
        whole.cells += [replace(cell, processor=cell.processor or elsewhere) for cell in run.cells]
        whole.findings += run.findings
        whole.backends |= run.backends
        whole.rules |= run.rules
        whole.architectures |= run.architectures
    whole.sort()
    return whole


@dataclass(frozen=True)
class Overview:
    """How many ops one backend runs how well. Each op that it was given counts once."""

    right: int  # ops with a pass that is not loose, and no failure
    partly_right: int  # ops with such a pass, and a failure
    failing: int  # ops with a failure, and no such pass
    unproven: int  # ops whose cases are loose or inconclusive, or agree with an unconfirmed oracle
    refused: int  # ops all of whose cases were refused
    models: int


def overview(run: Run, backend: str) -> Overview:
    cells = [cell for cell in run.cells if cell.backend == backend]
    with_findings = {finding.op for finding in run.findings if finding.backend == backend}
    counts = dict.fromkeys(("right", "partly_right", "failing", "unproven", "refused"), 0)
    for cell in (cell for cell in cells if cell.state != "not run"):
        has_a_pass = "pass" in cell.states
        if cell.state in ("new", "known") or cell.op in with_findings:
            counts["partly_right" if has_a_pass else "failing"] += 1
        elif cell.state == "unsupported":
            counts["refused"] += 1
        else:
            counts["right" if cell.state == "pass" else "unproven"] += 1
    return Overview(**counts, models=sum(cell.judged + cell.inconclusive for cell in cells))
