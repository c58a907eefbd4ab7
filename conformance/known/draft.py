"""Turns the findings that fail a run into entries of a known-findings file, with their witnesses beside it."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import tomli_w

from backends.emulated_arm import PROCESSORS
from backends.kinds import KINDS
from backends.listed import release_of
from backends.oracle.driver.catalog import named
from conformance.check.causes import UNSTABLE
from conformance.known.entries import DRAFT_MARK
from conformance.known.load import FORMAT, read_known, read_limits
from conformance.known.stated_limits import StatedLimits
from generators.documents import listed
from generators.errors import InputError
from generators.graphs.case import GRAPH
from reports.records import Finding, Run
from reports.store import case_content, folder_of, read_run, write_atomically, write_files
from reports.text import counted

_WITNESS = re.compile(r"model\.onnx|test_data_set_\w+/\w+\.pb")


def _with_both_faces_of_garbage(symptom: dict[str, Any]) -> dict[str, Any]:
    """A drafted symptom, widened to the other ways in which garbage from memory can show.

    Memory that a kernel does not own can hold the same wrong values twice in one run, and others in the next. So a
    draft for undiagnosed wrong values also takes "differs from run to run", and the other way round. Such memory can
    also hold zeros, which read as an ignored input. That diagnosis names no output, so then any output may be wrong.
    """
    diagnoses = listed(symptom.get("diagnosis", []))
    if UNSTABLE.text in diagnoses:
        return symptom | {"wrong_values": ["*"]}
    if "wrong_values" not in symptom:
        return symptom
    if any(switch.ignores_a_part for switch in named(diagnoses)):
        symptom = symptom | {"wrong_values": ["*"]}
    return symptom | {"diagnosis": [*diagnoses, UNSTABLE.text] if diagnoses else UNSTABLE.text}


def _entry(finding: Finding, run: Run) -> dict[str, Any]:
    """The keys of a finding's drafted entry, all but its traits."""
    backend = run.backends[finding.backend]
    # `apart` makes the id differ from that of an entry with the same symptom and trigger. A regression can have both in
    # common with an entry that does not excuse it.
    apart = [backend.version] if finding.regression else []
    is_users_graph = finding.symptom.get("suite") == "fusions" and "model" in run.settings
    apart += [finding.node] if is_users_graph else []
    # An emulated backend has the same kind as this machine's own runtime, which has other kernels.
    is_of_emulated_arm = backend.version.rpartition(" ")[2] in PROCESSORS
    apart += ["arm64"] if is_of_emulated_arm else []
    digest = hashlib.sha256(repr((finding.symptom, finding.trigger, *apart)).encode()).hexdigest()[:6]
    name = re.sub(r"[^\w-]+", "-", f"{backend.kind}-{finding.op}-{digest}", flags=re.ASCII)
    release = release_of(backend.version)
    is_new_runtime = backend.kind not in KINDS or bool(backend.lacks)  # only new runtimes are probed
    return {
        "id": name,
        "backend": backend.kind,
        **({"versions": f">={release}"} if release else {}),
        **({"cpu": "arm64"} if is_of_emulated_arm else {}),
        "op": GRAPH if is_users_graph else finding.op,
        **(_with_both_faces_of_garbage(finding.symptom) if is_new_runtime else finding.symptom),
        **({"intermittent": True} if finding.recurrence else {}),
        "reason": f"{DRAFT_MARK}: {finding.reason or finding.cause}",
        "witness": f"witnesses/{name}",
        **({"passed": finding.passed} if finding.passed else {}),
    }


def _triggers(finding: Finding, entry: dict[str, Any]) -> list[dict[str, Any]]:
    """The `traits` tables of a drafted entry.

    Where a user's model meets a built-in known finding, they are that finding's traits, as the results have them.
    """
    if entry["op"] == GRAPH:
        return [{}]
    if not finding.known:
        return finding.all_triggers
    return [{key: values.split(" or ") for key, values in trigger.items()} for trigger in finding.all_triggers]


def _inline(conditions: Mapping[str, Any]) -> str:
    text = ", ".join(_pair(key, value) for key, value in conditions.items())
    return f"{{ {text} }}" if text else "{}"


def _as_toml(entry: dict[str, Any], triggers: list[dict[str, Any]]) -> str:
    lines = [_pair(key, value) for key, value in entry.items()]
    tables = [_inline(trigger) for trigger in triggers]
    traits = tables[0] if len(tables) == 1 else f"[{', '.join(tables)}]"
    lines.insert(list(entry).index("op") + 1, f"traits = {traits}")
    return "\n".join(["", "[[finding]]", *lines, ""])


def _pair(key: str, value: Any) -> str:
    """`key = value` on one line."""
    return " ".join(line.strip() for line in tomli_w.dumps({key: value}).splitlines())


def _on_lines(key: str, items: Sequence[str]) -> list[str]:
    if len(items) == 1:
        return [f"{key} = [{items[0]}]"]
    return [f"{key} = [", *(f"    {item}," for item in items), "]"] if items else []


def _quoted(text: str) -> str:
    return _pair("text", text).removeprefix("text = ")


def _limits_table(run: Run, name: str, stated: Sequence[StatedLimits]) -> tuple[str, str]:
    """A `[[limits]]` table with what the file does not yet state of a backend, and a summary. Both empty if nothing."""
    kind, cells = run.backends[name].kind, [cell for cell in run.cells if cell.backend == name]
    backend = kind if sum(other.kind == kind for other in run.backends.values()) == 1 else name
    own = [table for table in stated if table.backend in (kind, name)]
    there = {text for table in own for text in (*table.lacks, *table.trades, *table.refusals, *table.claims)}
    limits = [limit for cell in cells for limit in cell.new_limits]
    lacked = (lack.feature for lack in run.backends[name].lacks if lack.verdict != "unsupported" and not lack.is_fault)
    lacks = [feature for feature in lacked if feature not in there]
    refusals = sorted({limit.pattern for limit in limits if limit.pattern} - there)
    trades = sorted({limit.trade for limit in limits if limit.trade} - there)
    claimed = [cell for cell in cells if cell.claims and cell.op not in there]
    lists = {"lacks": lacks, "trades": trades, "refusals": refusals}
    lines = [line for key, texts in lists.items() for line in _on_lines(key, [*map(_quoted, texts)])]
    for cell in claimed:
        shortened = ({key: some[0] if len(some) == 1 else some for key, some in one.items()} for one in cell.claims)
        lines += _on_lines(f"claims.{cell.op}", [*map(_inline, shortened)])
    if not lines:
        return "", ""
    nouns = {"lacks": "missing feature", "trades": "relaxed tolerance", "refusals": "refusal"}
    counts = [counted(len(texts), nouns[key]) for key, texts in lists.items() if texts]
    words = f"the limits of {name}: " + ", ".join([*counts, f"claims for {counted(len(claimed), 'op')}"])
    return "\n".join(["", "[[limits]]", _pair("backend", backend), *lines, ""]), words


def draft_known(run_folder: Path, path: Path) -> list[str]:
    """Appends a run's drafts to the file, so that the user's entries and comments stay. Returns the drafts' names."""
    run, run_folder = read_run(run_folder), folder_of(run_folder)
    taken = {entry.id for entry in read_known(path)} if path.exists() else set()
    content = path.read_bytes() if path.exists() else f"format = {FORMAT}\n".encode()
    added = []
    for finding in run.failing_findings:
        entry = _entry(finding, run)
        if entry["id"] in taken:
            continue
        files = {
            name: data for name, data in case_content(run_folder, finding.case).items() if _WITNESS.fullmatch(name)
        }
        if "model.onnx" not in files:
            raise InputError(
                f"the case {run_folder / finding.case} is gone, and a known finding needs it as its witness"
            )
        write_files(path.parent / entry["witness"], files)
        content += _as_toml(entry, _triggers(finding, entry)).encode()
        taken.add(entry["id"])
        added.append(entry["id"])
    stated = read_limits(path) if path.exists() else []
    for table, words in (_limits_table(run, name, stated) for name in run.backends):
        content += table.encode()
        added += [words] if words else []
    if added or not path.exists():  # a CI job names the file, whether or not there was anything to accept
        write_atomically(path, content)
    return added
