"""A temporary folder for copies of a model, which may be gigabytes. It goes even if this process is killed."""

import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

# A script that deletes the folder once its standard input ends, which happens when this process does. It tries several
# times, since a worker may still be dying with a file open.
_JANITOR = """
import os, shutil, sys, time
sys.stdin.buffer.read()
for _ in range(20):
    shutil.rmtree(sys.argv[1], ignore_errors=True)
    if not os.path.exists(sys.argv[1]):
        break
    time.sleep(0.1)
"""


@contextmanager
def scratch_folder() -> Iterator[Path]:
    folder = tempfile.mkdtemp(prefix="opconform-")
    try:
        with subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _JANITOR, folder],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,  # so a signal to this process's group does not reach it
        ):
            yield Path(folder)
    finally:
        shutil.rmtree(folder, ignore_errors=True)
