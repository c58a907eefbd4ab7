"""Runs `opconform compare --json`, and measures all the processes that it starts. It needs Linux."""

import contextlib
import ctypes
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from benchmarks.command import OPCONFORM

Row = dict[str, Any]

_PR_SET_CHILD_SUBREAPER = 36
_SAMPLE_SECONDS = 0.1


@dataclass(frozen=True)
class Compared:
    rows: list[Row]  # one for each backend, in their order
    processor_seconds: float
    judge_megabytes: float
    all_megabytes: float  # a page that several processes share counts in each


def _children_seconds() -> float:
    times = os.times()
    return times.children_user + times.children_system


def _megabytes(process: psutil.Process) -> float:
    try:
        return float(process.memory_info().rss / 2**20)
    except psutil.Error:  # it has just ended
        return 0


def _rows(printed: str, backends: Sequence[str], complaint: str) -> list[Row]:
    """A backend that got no row has the verdict "no answer", so that it still counts."""
    try:
        rows = {row["backend"]: row for row in json.loads(printed)}
    except json.JSONDecodeError:
        rows = {}
    return [rows.get(backend, {"verdict": "no answer", "notes": [complaint]}) for backend in backends]


def compared(model: Path, backends: Sequence[str], seed: int, original: Path | None = None) -> Compared:
    # A worker that outlives its parent then becomes a child of this process, and its time is counted too.
    if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
        raise OSError("this process cannot adopt orphans, so their processor time would be lost")
    before, judge, together = _children_seconds(), 0.0, 0.0
    with tempfile.TemporaryDirectory() as folder:
        printed, complaints = Path(folder, "stdout"), Path(folder, "stderr")
        command = [*OPCONFORM, "compare", str(model), "--json", f"--seed={seed}", f"--out={Path(folder, 'out')}"]
        command += [f"--backend={backend}" for backend in backends]
        command += [f"--original={original}"] if original else []
        with printed.open("w") as out, complaints.open("w") as err:
            process = subprocess.Popen(command, stdout=out, stderr=err)
        with process:
            watched = psutil.Process(process.pid)
            while process.returncode is None:
                judge = max(judge, _megabytes(watched))
                together = max(together, sum(map(_megabytes, psutil.Process().children(recursive=True))))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_SAMPLE_SECONDS)
        psutil.wait_procs(psutil.Process().children(), timeout=10)
        complaint = " ".join([f"exit status {process.returncode}.", *complaints.read_text().splitlines()[-1:]])
        return Compared(_rows(printed.read_text(), backends, complaint), _children_seconds() - before, judge, together)


def oracle_share(rows: Sequence[Row]) -> str:
    counts = [row.get("judged_by", {}) for row in rows]
    nodes = sum(sum(one.values()) for one in counts)
    return f"{sum(one.get('oracle', 0) for one in counts) / nodes:.1%}" if nodes else "unknown"


def described(row: Row) -> str:
    """The verdict with its first node and that node's cause, or else with its notes."""
    if nodes := row.get("nodes"):
        reason = f"first {nodes[0]['name']} ({nodes[0]['op']}): {nodes[0]['cause']}"
    else:
        reason = "; ".join(["no node is named", *row.get("notes", [])])
    return " ".join(f"{row['verdict']}, {reason}".split())
