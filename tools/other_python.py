"""Runs this clone in a Python for Windows, under Wine, or in one for Arm, under QEMU. It needs Linux on x86-64.

    python tools/other_python.py windows -m pytest conformance -n 2
    python tools/other_python.py arm -m opconform run --op Gelu

Each Python is fetched once, with opconform's requirements and both runtimes.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from dataclasses import dataclass, replace
from pathlib import Path
from subprocess import PIPE, STDOUT

from backends import emulated_arm, installs
from backends.installs import Install, ToolFailed

ROOT = Path(__file__).resolve().parents[1]
# Or Wine would offer to install .NET and a browser, start a debugger at each crash, and use its own C runtime.
_DLL_OVERRIDES = "mscoree=;mshtml=;winedbg.exe=;ucrtbase,msvcp140,vcruntime140,vcruntime140_1=n,b"


@dataclass(frozen=True)
class OtherPython:
    install: Install
    command: tuple[str, ...]
    variables: dict[str, str]

    @property
    def environment(self) -> dict[str, str]:
        """Its cache is its own, since the environments in ours are for this system. Compiling at each start is slow."""
        own = {"OPCONFORM_CACHE": str(self.install.folder / "cache"), "PYTHONDONTWRITEBYTECODE": ""}
        return os.environ | own | self.variables


def _requirements() -> list[str]:
    """Those of opconform and its runtimes, and the releases of `constraints.txt`."""
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    return [*project["dependencies"], *project["optional-dependencies"]["runtimes"], *_pinned()]


def _pinned() -> list[str]:
    pins = (ROOT / "constraints.txt").read_text(encoding="utf-8").split()
    return [pin for pin in pins if pin.partition("==")[0] in ("hypothesis", "numpy", "onnx", "pytest", "pytest-xdist")]


def windows() -> OtherPython:
    requirements = _requirements()
    folder = installs.folder_for("windows", ["python", *requirements])
    variables = {"WINEPREFIX": str(folder / "wine"), "WINEDEBUG": "-all", "WINEDLLOVERRIDES": _DLL_OVERRIDES}

    def fill(folder: Path) -> None:
        if not shutil.which("wine"):
            raise ToolFailed("wine is not on PATH; Debian has it as the packages wine and wine64")
        installs.conda_create(folder / "python", f"python={installs.OLDEST_PYTHON}", platform="win-64")
        shutil.rmtree(folder / "python/lib", ignore_errors=True)  # Linux keeps it apart from Lib, and Wine cannot
        installs.wheels_for("x86_64-pc-windows-msvc", folder / "python/Lib/site-packages", requirements)
        subprocess.run(["wine", "wineboot"], env=os.environ | variables, capture_output=True, check=True)

    install = Install("Python for Windows", folder, fill)
    return OtherPython(install, ("wine", str(folder / "python/python.exe")), variables | {"PYTHONPATH": f"Z:{ROOT}"})


def arm() -> OtherPython:
    install, qemu = emulated_arm.environment(["onnxruntime", *_requirements()]), emulated_arm.fetched_qemu()
    program, processor = str(qemu.folder / qemu.needs), emulated_arm.DEFAULT_PROCESSOR
    variables = {"QEMU_EXECVE": program, "QEMU_LD_PREFIX": str(emulated_arm.system_root()), "QEMU_CPU": processor}
    variables["PYTHONPATH"] = str(ROOT)
    command = program, str(install.folder / install.needs)
    return OtherPython(replace(install, after=(*install.after, qemu)), command, variables)


SYSTEMS = {"windows": windows, "arm": arm}


def main(system: str, *arguments: str) -> int:
    python = SYSTEMS[system]()
    python.install.ensure()
    # Under Wine, Python takes pipes as its standard streams, but not files.
    command, environment = [*python.command, *arguments], python.environment
    with subprocess.Popen(command, env=environment, bufsize=0, stdin=PIPE, stdout=PIPE, stderr=STDOUT) as process:
        assert process.stdout
        while output := process.stdout.read(4096):
            os.write(1, output)
    return process.returncode


if __name__ == "__main__":
    if len(sys.argv) < 2 or sys.argv[1] not in SYSTEMS:
        sys.exit(__doc__)
    sys.exit(main(*sys.argv[1:]))
