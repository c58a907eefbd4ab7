"""Turns a run's new findings into entries of a known-findings file, with their witnesses beside it."""

import hashlib
import re
from pathlib import Path
from typing import Any

import tomli_w

from conformance.known.entries import DRAFT_MARK, release_of
from conformance.known.load import FORMAT, read_known
from generators.errors import InputError
from reports.records import BackendInfo, Finding
from reports.store import case_content, folder_of, read_run, write_atomically, write_files

_WITNESS = re.compile(r"model\.onnx|test_data_set_\w+/\w+\.pb")


def _entry(finding: Finding, backend: BackendInfo) -> dict[str, Any]:
    digest = hashlib.sha256(repr((finding.symptom, finding.trigger)).encode()).hexdigest()[:6]
    name = re.sub(r"[^\w-]+", "-", f"{backend.kind}-{finding.op}-{digest}", flags=re.ASCII)
    release = release_of(backend.version)
    return {
        "id": name,
        "backend": backend.kind,
        **({"versions": f">={release}"} if release else {}),
        "op": finding.op,
        **finding.symptom,
        **({"intermittent": True} if finding.recurrence else {}),
        "reason": f"{DRAFT_MARK}: {finding.cause}",
        "witness": f"witnesses/{name}",
    }


def _as_toml(entry: dict[str, Any], trigger: dict[str, str]) -> str:
    lines = [_pair(key, value) for key, value in entry.items()]
    traits = ", ".join(_pair(key, value) for key, value in trigger.items())
    lines.insert(list(entry).index("op") + 1, f"traits = {{ {traits} }}" if traits else "traits = {}")
    return "\n".join(["", "[[finding]]", *lines, ""])


def _pair(key: str, value: Any) -> str:
    """`key = value` on one line."""
    return " ".join(line.strip() for line in tomli_w.dumps({key: value}).splitlines())


def draft_known(run_folder: Path, path: Path) -> list[str]:
    """Append to the file, so that the user's entries and comments stay as they are. Returns the new ids."""
    run, run_folder = read_run(run_folder), folder_of(run_folder)
    taken = {entry.id for entry in read_known(path)} if path.exists() else set()
    content = path.read_bytes() if path.exists() else f"format = {FORMAT}\n".encode()
    added = []
    for finding in run.findings:
        entry = _entry(finding, run.backends[finding.backend])
        if finding.known or entry["id"] in taken:
            continue
        files = {
            name: data for name, data in case_content(run_folder, finding.case).items() if _WITNESS.fullmatch(name)
        }
        if "model.onnx" not in files:
            raise InputError(
                f"the case {run_folder / finding.case} is gone, and a known finding needs it as its witness"
            )
        write_files(path.parent / entry["witness"], files)
        content += _as_toml(entry, finding.trigger).encode()
        taken.add(entry["id"])
        added.append(entry["id"])
    if added:
        write_atomically(path, content)
    return added
