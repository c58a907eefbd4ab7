"""Snapshots of a cell that has not ended yet. They show its progress, and are what a stopped run keeps of it."""

import json
import threading
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any, Self, TypeAlias

import msgspec

from backends.process import Backend
from conformance.check.causes import Cause
from conformance.findings.build import build_finding
from conformance.triage.fault import Fault
from reports.records import Cell, Finding

# A snapshot has its `cell` and `findings` as JSON, and the `files` of the findings that no earlier snapshot has had.
Snapshot: TypeAlias = dict[str, Any]

_PERIOD_SECONDS = 0.5


def _encoded(record: object) -> bytes:
    """A record as JSON.

    It falls back on `json`, since a backend's name may be a file name that msgspec cannot encode.
    """
    try:
        return msgspec.json.encode(record)
    except UnicodeEncodeError:
        return json.dumps(msgspec.to_builtins(record)).encode()


def restored(snapshot: Snapshot) -> tuple[Cell, list[Finding]]:
    cell = msgspec.convert(json.loads(snapshot["cell"]), Cell)
    return replace(cell, cut_short=True), msgspec.convert(json.loads(snapshot["findings"]), list[Finding])


class CellWatch:
    """Sends snapshots from a thread, since the judging thread may be waiting for a slow model when the run stops."""

    def __init__(self, backend: Backend, send: Callable[[Snapshot], None]) -> None:
        self._backend, self._send = backend, send
        self._findings: dict[Cause, Finding] = {}
        self._encoded_findings = b"[]"
        self._unsent: Snapshot | None = None
        self._lock, self._ended = threading.RLock(), threading.Event()
        self._thread = threading.Thread(target=self._send_now_and_then, daemon=True)

    def note(self, cell: Cell, symptoms: list[Fault]) -> None:
        """Takes a snapshot after a case.

        A new symptom is written up with its first case at once, since the run may stop before it is minimised.
        """
        files: dict[str, bytes] = {}
        for fault in symptoms:
            if fault.cause not in self._findings:
                result = replace(fault.classified.result, symptom="")  # or a flaky failure would be run again
                self._findings[fault.cause], its_files = build_finding(result, fault.cause, self._backend, ())
                files |= its_files
            self._findings[fault.cause].count = fault.count
        if symptoms:
            self._encoded_findings = _encoded(list(self._findings.values()))
        with self._lock:
            self._unsent = {"cell": _encoded(cell), "findings": self._encoded_findings, "files": files}
            if files:
                self._flush()

    def _flush(self) -> None:
        with self._lock:
            if self._unsent:
                self._send(self._unsent)
                self._unsent = None

    def _send_now_and_then(self) -> None:
        while not self._ended.wait(_PERIOD_SECONDS):
            with suppress(OSError):  # the run has been stopped, and the channel to the recorder is closed
                self._flush()

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._ended.set()
        self._thread.join()
        if kind:
            with suppress(OSError):
                self._flush()
