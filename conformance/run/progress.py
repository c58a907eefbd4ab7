"""Shows how far a run is: as a bar on a terminal, and as an occasional line in a log."""

import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import IO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

from reports.text import counted, one_line

_FIRST_LINE_SECONDS = 20.0  # a cell has to take this long before the log gets a line on its progress
_LINE_SECONDS = 60.0  # between lines
_TICK_SECONDS = 0.5


@dataclass
class _Busy:
    """A cell that has begun."""

    title: str
    began: float
    judged: int = 0
    findings: int = 0  # its new findings so far


def _copy_of(stream: IO[str]) -> IO[str]:
    """A duplicate of the stream, which stays usable while pytest captures the stream itself during a test."""
    encoding = getattr(stream, "encoding", None)
    return os.fdopen(os.dup(stream.fileno()), "w", encoding=encoding, errors="backslashreplace")


class RunProgress:
    """The state of a run in words. Several threads use it."""

    def __init__(self, cells: int, examples: int, clock: Callable[[], float] = time.monotonic) -> None:
        """`examples` is 0 where a cell has no fixed number of cases."""
        self.cells, self._examples, self._clock = cells, examples, clock
        self.ended = self.new_findings = 0
        self._busy: dict[tuple[str, str], _Busy] = {}
        self._last_line: float | None = None

    def begin(self, op: str, backend: str) -> None:
        self._busy[op, backend] = _Busy(one_line(f"{op} on {backend}"), self._clock())

    def advance(self, op: str, backend: str, judged: int, findings: int) -> None:
        if busy := self._busy.get((op, backend)):
            busy.judged, busy.findings = judged, findings

    def end(self, op: str, backend: str) -> None:
        self._busy.pop((op, backend), None)

    def _oldest(self) -> _Busy | None:
        return min(list(self._busy.values()), key=lambda busy: busy.began, default=None)

    def _within(self, busy: _Busy) -> str:
        if not self._examples:
            return f"{busy.title}: {counted(busy.judged, 'case')}"
        words = f"{busy.title}: {busy.judged} of {counted(self._examples, 'case')}"
        return f"{words}, minimising its failures" if busy.judged >= self._examples and busy.findings else words

    def description(self) -> str:
        """The text of the bar: the progress of the cell that has run longest, and the number of new findings."""
        busy = self._oldest()
        so_far = sum(one.findings for one in list(self._busy.values()))
        findings = counted(self.new_findings + so_far, "new finding")
        return f"{self._within(busy)}; {findings}" if busy else findings

    def line_if_due(self) -> str:
        """A line for the log, or "" if none is due.

        Only a slow cell gets one, since pytest shows the cells that end.
        """
        busy, now = self._oldest(), self._clock()
        if busy is None or now - busy.began < _FIRST_LINE_SECONDS:
            return ""
        if self._last_line is not None and now - self._last_line < _LINE_SECONDS:
            return ""
        self._last_line = now
        return f"progress: {self._within(busy)}, after {now - busy.began:.0f} s; {self.ended} of {self.cells} done"


class ProgressDisplay:
    """Shows the progress from a thread of its own, since nothing else happens while a slow model runs."""

    def __init__(self, progress: RunProgress, as_a_bar: bool, is_in_a_line: Callable[[], bool]) -> None:
        """`is_in_a_line` tells whether pytest has begun a line of the log."""
        self._progress, self._is_in_a_line = progress, is_in_a_line
        self._stream = _copy_of(sys.stderr)
        self.bar = self._started_bar() if as_a_bar else None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._tick, daemon=True)
        self._thread.start()

    def _started_bar(self) -> Progress:
        columns = (
            BarColumn(20),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False),
        )
        console = Console(file=self._stream)
        bar = Progress(*columns, console=console, transient=True, redirect_stdout=False, redirect_stderr=False)
        bar.add_task("starting", total=self._progress.cells)
        bar.start()
        return bar

    def _tick(self) -> None:
        while not self._stopped.wait(_TICK_SECONDS):
            if self.bar:
                (task,) = self.bar.task_ids
                self.bar.update(task, completed=self._progress.ended, description=self._progress.description())
            elif line := self._progress.line_if_due():
                with suppress(OSError):  # the log's reader has gone
                    print(f"\n{line}" if self._is_in_a_line() else line, file=self._stream, flush=True)

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        if self.bar:
            self.bar.stop()
        with suppress(OSError):
            self._stream.close()
