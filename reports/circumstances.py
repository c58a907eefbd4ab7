"""What differs between two runs apart from their results: versions, settings, adapters and the processor."""

from collections.abc import Mapping
from typing import Any

from reports.lineage import pair_backends
from reports.records import Run, processor_text

_MOST_LISTED = 8  # items that a list has gained or lost


def _facts(run: Run, names: Mapping[str, str]) -> dict[str, Any]:
    """All that could explain another result. `names` has the run's name of each backend, by the label to give it."""
    facts: dict[str, Any] = {}
    for label, name in names.items():
        backend = run.backends[name]
        facts |= {label: backend.version, f"{label} precision": backend.precision}
        facts |= {f"{label} setting {key}": value for key, value in backend.settings.items()}
        facts |= {f"{label} variable {key}": value for key, value in backend.environment.items()}
        facts[f"{label} grants"] = sorted({one for cell in run.cells if cell.backend == name for one in cell.grants})
    facts |= {"opconform's code" if key == "suite" else key: version for key, version in run.versions.items()}
    cells = [cell for cell in run.cells if cell.backend in names.values()]
    processors = {cell.processor or processor_text(run.processor) for cell in cells} or {processor_text(run.processor)}
    facts["processor"] = " / ".join(sorted(processors))
    return facts | {"seed": run.seed, **run.settings, "shard": run.shard and "{}/{}".format(*run.shard)}


def _change(before: Any, after: Any) -> str:
    if isinstance(before, list) and isinstance(after, list):
        moves = [f"+{one}" for one in after if one not in before] + [f"-{one}" for one in before if one not in after]
        if len(moves) > _MOST_LISTED:
            moves[_MOST_LISTED:] = ["..."]
        return ", ".join(moves) or "another order"
    return " -> ".join("none" if value in (None, "") else str(value) for value in (before, after))


def differences(old: Run, new: Run, backend: str = "") -> list[str]:
    """A line for each difference. Given one of the new run's backends, what concerns only the others is left out."""
    pairs = {name: was for name, was in pair_backends(old.backends, new.backends).items() if backend in ("", name)}
    lines = [f"backend: {was} -> {name}" for name, was in pairs.items() if was != name]
    for name, was in pairs.items():
        digests = old.backends[was].adapter_digest, new.backends[name].adapter_digest
        if all(digests) and digests[0] != digests[1]:
            lines.append(f"the adapter file of {name} was edited")
    before, after = _facts(old, pairs), _facts(new, {name: name for name in pairs})
    changed = (key for key in before | after if before.get(key) != after.get(key))
    lines += [f"{key}: {_change(before.get(key), after.get(key))}" for key in changed]
    if before.get("bounds") != after.get("bounds"):
        lines.append("the tolerances are derived in another way, so errors and readings are not compared")
    for which, run in (("old", old), ("new", new)):
        lines += [f"in the {which} run, nothing was judged on {name}" for name in run.unjudged if backend in ("", name)]
        if not run.complete:
            lines.append(f"the {which} run was cut short, so the ops that it lacks are not compared")
    return lines
