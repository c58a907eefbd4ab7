"""Runtimes installed into the user's cache, once each, however many processes ask at the same time."""

import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from generators.errors import InputError

OLDEST_PYTHON = "3.11"  # old releases have no wheels for newer ones
INTERPRETER = "Scripts/python.exe" if sys.platform == "win32" else "bin/python"  # within a virtual environment
MIGRAPHX_PACKAGES = "migraphx-tools libmigraphx-c3 libc6 libgcc-s1 libstdc++6 libprotobuf32t64 libsqlite3-0 zlib1g"


class ToolFailed(InputError):
    """A package manager gave up. The message is its complaint, on one line."""


def cache_folder() -> Path:
    return Path(os.environ.get("OPCONFORM_CACHE") or platformdirs.user_cache_path("opconform", False)).absolute()


@dataclass(frozen=True)
class Install:
    """A folder in the cache, and how to fill it."""

    what: str
    folder: Path
    fill: Callable[[Path], None]
    needs: str = "."  # in the folder. An environment's link to its Python breaks when that Python is removed.
    why: str = ""  # it is needed, where the user has not asked for it
    no_wheel: str = ""  # says that it was not built for this platform
    after: tuple["Install", ...] = ()  # those that it needs

    @property
    def done(self) -> bool:
        is_filled = (self.folder / ".installed").exists() and (self.folder / self.needs).exists()
        return is_filled and all(one.done for one in self.after)

    def ensure(self) -> None:
        if self.done:
            return
        if self.no_wheel:
            raise InputError(self.no_wheel)
        from filelock import FileLock  # slow to import

        for one in self.after:
            one.ensure()
        try:
            self.folder.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{self.folder}.lock"):
                if not self.done:
                    self._fill_afresh()
        except (OSError, ToolFailed) as error:
            raise InputError(f"cannot install {self.what}: {error}") from None

    def _fill_afresh(self) -> None:
        news = f"opconform: fetching {self.what} into {self.folder}, for this and later runs"
        print(", since ".join(filter(None, [news, self.why])), file=sys.stderr, flush=True)
        shutil.rmtree(self.folder, ignore_errors=True)  # what an interrupted attempt left
        self.folder.mkdir()
        try:
            self.fill(self.folder)
        except BaseException:
            shutil.rmtree(self.folder, ignore_errors=True)
            raise
        (self.folder / ".installed").touch()


def python_environment(requirements: Sequence[str]) -> Install:
    """A virtual environment with NumPy and these packages. Its interpreter is `folder / needs`."""

    def fill(folder: Path) -> None:
        pythons = [sys.executable] if sys.version.startswith(OLDEST_PYTHON) else [sys.executable, OLDEST_PYTHON]
        complaints = []
        for python in pythons:
            try:
                uv("venv", "--clear", "--no-project", "--python", python, str(folder))
                # A worker that may write no bytecode would take seconds to compile SymPy each time that it starts.
                options = "--python", str(folder), "--only-binary", ":all:", "--compile-bytecode"
                uv("pip", "install", *options, "--", "numpy", *requirements)
                return
            except ToolFailed as complaint:
                complaints.append(complaint)
        raise complaints[0]

    return Install(" ".join(requirements), folder_for("python", requirements), fill, INTERPRETER)


def node_modules(packages: Sequence[str]) -> Install:
    def fill(folder: Path) -> None:
        _npm("install", "--prefix", str(folder), "--ignore-scripts", "--no-audit", "--no-fund", *packages)

    return Install(" ".join(packages), folder_for("npm", packages), fill)


def debian_migraphx() -> Install:
    """Debian sid's MIGraphX with the C library that it needs, unpacked without touching the system's packages."""

    def fill(folder: Path) -> None:
        if not shutil.which("apt-get"):
            raise ToolFailed(
                "it can be fetched only on Debian, with apt-get; on other systems, install ROCm's MIGraphX"
            )
        mirrors = run_tool("apt-get", "indextargets", "--no-release-info", "--format", "$(REPO_URI)").split()
        mirror = next((each for each in mirrors if each.rstrip("/").endswith("/debian")), None)
        if mirror is None:
            raise ToolFailed(
                "apt's sources have no Debian mirror to fetch it from; add one, or install ROCm's MIGraphX"
            )
        apt = folder / "apt"
        (apt / "lists/partial").mkdir(parents=True)
        keyring = "/usr/share/keyrings/debian-archive-keyring.gpg"
        (apt / "sources.list").write_text(f"deb [signed-by={keyring}] {mirror} sid main\n", encoding="utf-8")
        (apt / "apt.conf").write_text(
            f'Dir::Etc::sourcelist "{apt}/sources.list"; Dir::Etc::sourceparts "-"; Dir::Cache "{apt}";\n'
            f'Dir::State::lists "{apt}/lists"; Dir::State::status "/dev/null"; Acquire::Languages "none";\n'
            'APT::Update::Error-Mode "any";\n#clear APT::Update::Post-Invoke-Success;\n',
            encoding="utf-8",
        )
        run_tool("apt-get", "-c", "apt.conf", "update", folder=apt)
        run_tool("apt-get", "-c", "apt.conf", "download", *MIGRAPHX_PACKAGES.split(), folder=apt)
        for package in apt.glob("*.deb"):
            run_tool("dpkg-deb", "-x", str(package), str(folder))
        shutil.rmtree(apt)

    return Install("MIGraphX", cache_folder() / "debian-migraphx", fill)


def python_releases(package: str, oldest: str, newest: str) -> list[str]:
    """The releases strictly between two, oldest first. Asking uv honours the user's index and skips yanked ones."""
    releases = [newest]
    while True:
        options = ("--no-deps", "--no-header", "--only-binary", ":all:", "--python-version", OLDEST_PYTHON)
        try:
            pinned = uv("pip", "compile", "-", *options, feed=f"{package}>{oldest},<{releases[0]}")
        except ToolFailed as complaint:
            if "No solution found" in str(complaint):
                return releases[:-1]
            raise InputError(f"cannot list the releases of {package}: {complaint}") from None
        releases.insert(0, pinned.strip().partition("==")[2].split()[0])


def npm_releases(package: str, oldest: str, newest: str) -> list[str]:
    from packaging.version import Version

    listed = json.loads(_npm("view", package, "versions", "--json"))
    final = sorted(Version(each) for each in listed if re.fullmatch(r"[\d.]+", each))
    return [str(each) for each in final if Version(oldest) < each < Version(newest)]


def folder_for(tool: str, packages: Sequence[str]) -> Path:
    digest = hashlib.sha256("\n".join(packages).encode()).hexdigest()[:8]
    return cache_folder() / "-".join([tool, re.sub(r"[^\w.]+", "-", packages[0])[:40], digest])


def uv(*arguments: str, feed: str = "") -> str:
    from uv import find_uv_bin

    return run_tool(find_uv_bin(), "--color", "never", *arguments, feed=feed)


def wheels_for(platform: str, site_packages: Path, requirements: Sequence[str]) -> None:
    """Unpacks them for a Python that does not run here, of the oldest version. `platform` is uv's name for it."""
    target = "--python-platform", platform, "--python-version", OLDEST_PYTHON, "--target", str(site_packages)
    uv("pip", "install", "--python", sys.executable, *target, "--only-binary", ":all:", "--", *requirements)


def conda_create(folder: Path, *packages: str, platform: str = "") -> None:
    """A conda environment, from conda-forge. With a `platform`, its programs are for that one."""
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda is None:
        raise ToolFailed("it comes from conda-forge, and none of micromamba, mamba and conda is on PATH; install one")
    shutil.rmtree(folder, ignore_errors=True)  # they refuse one that is there
    options = ["--prefix", str(folder), "--override-channels", "--channel", "conda-forge"]
    run_tool(conda, "create", "--quiet", "--yes", *options, *["--platform", platform] * bool(platform), *packages)


def _npm(*arguments: str) -> str:
    npm = shutil.which("npm")
    if npm is None:
        raise ToolFailed("npm is not on PATH; install Node.js 20 or newer")
    return run_tool(npm, "--loglevel", "error", *arguments)


def run_tool(*command: str, folder: Path | None = None, feed: str = "") -> str:
    # Not in the working directory, whose project files would configure the tool.
    folder = folder or Path(Path.cwd().anchor)
    result = subprocess.run(command, cwd=folder, input=feed, capture_output=True, encoding="utf-8", errors="replace")
    if result.returncode:
        lines = [line for line in result.stderr.splitlines() if not line.startswith(("Using Python", "W: "))]
        complaint = " ".join(re.sub(r"[^\x20-\x7e]|npm error", " ", " ".join(lines)).split())
        raise ToolFailed(complaint[:300] or f"{Path(command[0]).name} ended with exit code {result.returncode}")
    return result.stdout
