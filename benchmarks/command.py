"""Runs `opconform` and measures it."""

import contextlib
import subprocess
import sys
import time

import psutil

OPCONFORM = [sys.executable, "-P", "-c", "import sys; from conformance.cli import main; sys.exit(main())"]


def measured(*arguments: object) -> tuple[float, list[float]]:
    """The command's seconds, and samples of the megabytes of all its processes."""
    began, megabytes = time.perf_counter(), []
    with psutil.Popen([*OPCONFORM, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while True:
            with contextlib.suppress(psutil.Error):
                tree = process, *process.children(recursive=True)
                megabytes.append(sum(one.memory_info().rss for one in tree) / 2**20)
            with contextlib.suppress(psutil.TimeoutExpired):
                process.wait(0.1)
                return time.perf_counter() - began, megabytes
