"""Shows that long work goes on: as a bar on a terminal, and else as a line now and then."""

import time
from typing import Self

import rich.progress
from rich.console import Console

from reports.text import one_line

_PLAIN_SECONDS = 15


class Progress:
    def __init__(self) -> None:
        self._console, self._shown = Console(stderr=True, markup=False), time.monotonic()
        columns = rich.progress.TimeElapsedColumn(), rich.progress.BarColumn(20)
        self._bar = rich.progress.Progress(
            *columns,
            rich.progress.TextColumn("{task.description}", markup=False),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._task = self._bar.add_task("", total=None)

    def show(self, work: str, done: int = 0, total: int = 0) -> None:
        text = one_line(f"{work}: {done} of {total}" if total else work)
        self._bar.update(self._task, description=text, completed=done, total=total or 1)
        if not self._console.is_terminal and time.monotonic() - self._shown > _PLAIN_SECONDS:
            self._shown = time.monotonic()
            self._console.print(text, soft_wrap=True)

    def __enter__(self) -> Self:
        self._bar.start()
        return self

    def __exit__(self, *exception: object) -> None:
        if self._console.is_terminal:  # elsewhere, stopping the bar prints an empty line
            self._bar.stop()
