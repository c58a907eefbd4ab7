"""Builds the distributions, and installs them into fresh virtual environments as a user would."""

import os
import shutil
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

from backends.installs import INTERPRETER, ToolFailed, uv
from tests.backends.support import ROOT, unavailable

PINNED = f"--constraints={ROOT / 'constraints.txt'}"


def build(source, target, out):
    command = [sys.executable, "-m", "hatchling", "build", "-t", target, "-d", out]
    subprocess.run(command, cwd=source, check=True)
    (built,) = Path(out).iterdir()
    return built


def working_files():
    """Those that a commit of everything would hold."""
    command = ["git", "ls-files", "-z", "--cached", "--others", "--exclude-standard"]
    names = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout.split("\0")
    return [name for name in names if (ROOT / name).is_file()]


def git_url(folder):
    """Of a new repository with the working tree's content."""
    for name in working_files():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(ROOT / name, folder / name)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    for arguments in (["init"], ["add", "--all"], ["commit", "-m", "The working tree"]):
        subprocess.run([*git, *arguments], cwd=folder, check=True, capture_output=True)
    return f"git+{folder.as_uri()}"


def need_the_index():
    try:
        uv("pip", "compile", "-", "--no-deps", "--refresh", feed="iniconfig")
    except ToolFailed as complaint:
        unavailable(f"the package index cannot be reached: {complaint}")


@dataclass
class Project:
    """A user's folder with its virtual environment. Nothing of the checkout is on its path."""

    folder: Path
    variables: dict = field(default_factory=dict)

    def __post_init__(self):
        need_the_index()
        self.python = self.folder / ".venv" / INTERPRETER
        uv("venv", "--no-project", "--python", sys.executable, str(self.folder / ".venv"))

    def install(self, *arguments):
        uv("pip", "install", "--python", str(self.python), *map(str, arguments))

    def packages(self):
        return set(uv("pip", "freeze", "--python", str(self.python)).splitlines())

    def call(self, program, *arguments, status=0):
        inherited = {key: value for key, value in os.environ.items() if not key.startswith(("PYTEST_", "PYTHON"))}
        command, environment = [self.python.with_name(program), *map(str, arguments)], inherited | self.variables
        done = subprocess.run(command, cwd=self.folder, env=environment, capture_output=True, text=True)
        assert done.returncode == status, done.stdout[-3000:] + done.stderr[-3000:]
        return done
