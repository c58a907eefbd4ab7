"""Reads and writes a run's folder."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path

from reports.records import FORMAT, BackendInfo, Cell, Finding, Run

RESULTS = "results.json"


class ResultsError(Exception):
    """Results cannot be read or written. The message names the cause."""


def write_atomically(path: Path, content: bytes) -> None:
    """Whenever the process dies, the file has either its old content or the new."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ResultsError(f"cannot write {path}: {error.strerror}") from None


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        write_atomically(folder / name, content)


def write_run(folder: Path, run: Run) -> None:
    document = {"format": FORMAT, **asdict(run)}
    write_atomically(folder / RESULTS, json.dumps(document, allow_nan=False).encode() + b"\n")


def read_run(folder: Path) -> Run:
    path = folder if folder.is_file() else folder / RESULTS
    try:
        document = json.loads(path.read_text(encoding="utf-8-sig"))
    except OSError as error:
        raise ResultsError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise ResultsError(f"{path} is truncated or is not JSON: {error}") from None
    version = document.pop("format", None) if isinstance(document, dict) else None
    if isinstance(version, int) and version > FORMAT:
        raise ResultsError(f"{path} has format {version}, which needs a newer opconform")
    try:
        if version != FORMAT:
            raise KeyError("format")
        document["backends"] = {name: BackendInfo(**info) for name, info in document.get("backends", {}).items()}
        document["cells"] = [Cell(**cell) for cell in document["cells"]]
        document["findings"] = [Finding(**finding) for finding in document["findings"]]
        return Run(**document)
    except (KeyError, TypeError, AttributeError):
        raise ResultsError(f"{path} does not hold results of opconform") from None
