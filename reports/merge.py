"""Joins the shards of one run."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from reports.records import Run, processor_text
from reports.store import ResultsError, copy_cases, folder_of, read_run, write_run


def disagreement(first: Mapping[str, Any], second: Mapping[str, Any]) -> str:
    """What keeps two parts from being one run. The cases do not depend on the version of Python or of Hypothesis."""
    keys = [
        key for key in {**first, **second} if key not in ("python", "hypothesis") and first.get(key) != second.get(key)
    ]
    return "; ".join(
        f"{key} is {_short(first.get(key), second.get(key))} against {_short(second.get(key), first.get(key))}"
        for key in keys
    )


def _short(value: Any, other: Any) -> str:
    if isinstance(value, list) and isinstance(other, list) and len(value) > 6:
        own = [str(one) for one in value if one not in other]
        return f"a list of {len(value)}" + (f" with {', '.join(own[:3])}" if own else "")
    return "absent" if value is None else str(value)


def _identity(run: Run) -> dict[str, Any]:
    """The facts in which the shards of one run are equal."""
    facts = {"seed": run.seed, **run.settings, **run.versions, "the list of backends": sorted(run.backends)}
    # Each platform has its own mathematical library, with which a seed gives a few values another last bit.
    facts["the platform"] = run.processor.get("platform")
    facts.pop("known", None)  # paths, which may differ between machines
    for name, backend in run.backends.items():
        # The variables of `env` are often paths too.
        facts |= {f"{name} {key}": value for key, value in asdict(backend).items() if key != "environment"}
    return facts


def _check_shards(parts: Sequence[tuple[Path, Run]]) -> None:
    owners: dict[tuple[str, str], Path] = {}
    numbered: dict[int, Path] = {}
    first_place, first = parts[0]
    for place, run in parts:
        if run.shard is None:
            raise ResultsError(f"{place} is not a shard: it was run without --shard")
        assert first.shard
        index, count = run.shard
        other = disagreement(
            {"the number of shards": first.shard[1], **_identity(first)},
            {"the number of shards": count, **_identity(run)},
        )
        if other:
            raise ResultsError(f"{first_place} and {place} are shards of different runs: {other}")
        if not 1 <= index <= count:
            raise ResultsError(f"{place} claims to be shard {index}/{count}")
        if index in numbered:
            raise ResultsError(f"shard {index}/{count} is repeated: in {numbered[index]} and {place}")
        numbered[index] = place
        for cell in run.cells:
            if (owner := owners.setdefault((cell.op, cell.backend), place)) != place:
                raise ResultsError(f"{cell.op} on {cell.backend} is repeated: in {owner} and {place}")
    if absent := count - len(numbered):
        missing = [f"{n}/{count}" for n in range(1, min(count, len(numbered) + 10) + 1) if n not in numbered]
        names = ", ".join(missing) + (", ..." if absent > len(missing) else "")
        raise ResultsError(f"shard {names} is missing" if absent == 1 else f"shards {names} are missing")


def merge(places: Sequence[Path], out: Path) -> Run:
    """Write the whole run, with its cases. Nothing is written unless the shards fit together."""
    parts = [(place, read_run(place)) for place in places]
    _check_shards(parts)
    runs = sorted((run for _, run in parts), key=lambda run: run.shard or (0, 0))
    whole = replace(
        runs[0],
        started=min(run.started for run in runs),
        seconds=round(sum(run.seconds for run in runs), 1),
        complete=all(run.complete for run in runs),
        shard=None,
        rules={op: rule for run in runs for op, rule in run.rules.items()},
        cells=[],
        findings=[finding for run in runs for finding in run.findings],
    )
    for run in runs:
        elsewhere = processor_text(run.processor) if run.processor != whole.processor else ""
        whole.cells += [replace(cell, processor=cell.processor or elsewhere) for cell in run.cells]
    whole.sort()
    for place, run in parts:
        copy_cases(run, folder_of(place), out)
    write_run(out, whole)
    return whole
