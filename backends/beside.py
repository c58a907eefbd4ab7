"""What a worker can import in opconform's own Python."""

import os
import subprocess
import sys
from functools import cache
from pathlib import Path

# A mere folder of that name is no module, and has no origin.
_FIND = "import sys, importlib.util as u; print(all(getattr(u.find_spec(m), 'origin', None) for m in sys.argv[1:]))"


def inherited_python_path() -> str:
    """Without our own packages, nor the working directory, which pytest-xdist may have put there."""
    unwanted = {Path.cwd().resolve(), Path(__file__).resolve().parents[1]}
    entries = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    return os.pathsep.join(entry for entry in entries if Path(entry).resolve() not in unwanted)


@cache
def can_import(modules: tuple[str, ...], python_path: str) -> bool:
    """Whichever distribution or build they come from. A new process looks for them, since ours has another path."""
    command, environment = [sys.executable, "-P", "-c", _FIND, *modules], os.environ | {"PYTHONPATH": python_path}
    answer = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    return not answer.stdout.rstrip().endswith(b"False")  # if Python does not start, the worker will say why
