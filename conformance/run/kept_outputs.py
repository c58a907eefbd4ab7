"""Some outputs of a cell's passes, kept so that a later night can show what a tolerance regression has changed."""

import hashlib
import io
import zipfile
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from conformance.check.verdict import CheckResult
from generators.dtypes import Array

FOLDER = "outputs"
_OF_A_CASE, _OF_A_CELL = 16 << 10, 64 << 10  # bytes


def file_name(op: str, backend: str) -> str:
    return f"{op}-{hashlib.sha256(ascii(backend).encode()).hexdigest()[:8]}"


class KeptOutputs:
    def __init__(self) -> None:
        self._arrays: dict[str, Any] = {}
        self._size = 0

    def add(self, name: str, result: CheckResult) -> None:
        runs = result.outcome.outputs[: len(result.execution.cases)]
        arrays = {f"{name}/{number}/{n}": one for number, run in enumerate(runs) for n, one in enumerate(run)}
        size = sum(one.nbytes + 200 for one in arrays.values())
        if size <= min(_OF_A_CASE, _OF_A_CELL - self._size) and all(one.dtype.kind != "O" for one in arrays.values()):
            self._arrays |= arrays
            self._size += size

    def files(self, op: str, backend: str) -> dict[str, bytes]:
        archive = io.BytesIO()
        np.savez_compressed(archive, **self._arrays)
        return {f"{FOLDER}/{file_name(op, backend)}.npz": archive.getvalue()} if self._arrays else {}


def read_kept(folder: Path, op: str, backend: str) -> dict[str, dict[tuple[int, int], Array]]:
    """The outputs that a run has kept, by the name of a case, and then by input set and output.

    Empty if it kept none.
    """
    found: dict[str, dict[tuple[int, int], Array]] = {}
    path = folder / FOLDER / f"{file_name(op, backend)}.npz"
    with suppress(OSError, ValueError, zipfile.BadZipFile), np.load(path) as archive:
        for key in archive.files:
            name, number, n = key.split("/")
            found.setdefault(name, {})[int(number), int(n)] = archive[key]
    return found
