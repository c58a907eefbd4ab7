"""Runs a runtime's wheel for 64-bit Arm under QEMU, with a Python and a C library from conda-forge."""

import re
import shutil
import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path

from backends import installs
from backends.installs import Install, ToolFailed

# QEMU's names. A runtime picks its kernels by the features that each one adds to those before it.
PROCESSORS = {
    "cortex-a53": "no dot products and no float16 arithmetic, as in older phones and the Raspberry Pi 3 and 4",
    "neoverse-n1": "dot products and float16, as in most phones, Apple's M1 and Graviton 2",
    "neoverse-v1": "also i8mm, bfloat16 and SVE of 256 bits, as in Graviton 3",
    "neoverse-n2": "i8mm, bfloat16 and SVE2 of 128 bits, as in recent phones, Cobalt 100 and Graviton 4",
    "max": "all that QEMU has, with SME, which Apple's M4 has too",
}
DEFAULT_PROCESSOR = "neoverse-n1"
OLDEST_QEMU = 10  # 7.2 crashes while ONNX Runtime is imported
_GLIBC = "2.39"  # OpenVINO's wheel needs 2.35
_SYSTEM_ROOT = "aarch64-conda-linux-gnu/sysroot"
_FETCHED_QEMU = "bin/qemu-execve-aarch64"


@cache
def _users_qemu() -> str:
    """The first on PATH that is new enough, or nothing."""
    for program in filter(None, map(shutil.which, ("qemu-aarch64", "qemu-aarch64-static", "qemu-execve-aarch64"))):
        try:
            major = re.search(r"version (\d+)", installs.run_tool(program, "--version"))
        except (OSError, ToolFailed):
            continue
        if major and int(major[1]) >= OLDEST_QEMU:
            return program
    return ""


def fetched_qemu() -> Install:
    """Its `needs` is the program. With QEMU_EXECVE set to that, it also runs the programs that its guest starts."""

    def fill(folder: Path) -> None:
        installs.conda_create(folder, f"qemu-execve-aarch64>={OLDEST_QEMU}")
        shutil.rmtree(folder / _SYSTEM_ROOT, ignore_errors=True)  # half a gigabyte, and too old for OpenVINO

    return Install("QEMU", installs.cache_folder() / "conda-qemu-aarch64", fill, _FETCHED_QEMU)


def _python() -> Install:
    def fill(folder: Path) -> None:
        packages = f"python={installs.OLDEST_PYTHON}", f"sysroot_linux-aarch64={_GLIBC}", "libstdcxx"
        installs.conda_create(folder, *packages, platform="linux-aarch64")
        shutil.rmtree(folder / _SYSTEM_ROOT / "lib64/locale", ignore_errors=True)
        for library in ("libstdc++.so.6", "libgcc_s.so.1"):  # a wheel expects them among the system's libraries
            (folder / _SYSTEM_ROOT / "lib64" / library).symlink_to(folder / "lib" / library)

    return Install("Python for Arm", installs.cache_folder() / "conda-python-aarch64", fill, "bin/python")


def system_root() -> Path:
    """It has the C library and the loader."""
    return _python().folder / _SYSTEM_ROOT


def emulator(processor: str) -> tuple[str, ...]:
    """What to put before the path of a Python for Arm."""
    qemu = _users_qemu() or str(fetched_qemu().folder / _FETCHED_QEMU)
    return qemu, "-L", str(system_root()), "-cpu", processor


def system() -> Install:
    """What `emulator` names."""
    if sys.platform != "linux":
        cure = "use WSL on Windows, or a Linux container on macOS"
        return replace(_python(), no_wheel=f"QEMU can run Arm's wheels only on Linux, so {cure}")
    return replace(_python(), after=() if _users_qemu() else (fetched_qemu(),))


def environment(requirements: Sequence[str]) -> Install:
    """A virtual environment with Arm's wheels of NumPy and these packages. Its interpreter is `folder / needs`."""
    base = system()

    def fill(folder: Path) -> None:
        # Written here, since making one the usual way would have to run that Python.
        (folder / "bin").mkdir()
        (folder / "bin/python").symlink_to(base.folder / base.needs)
        (folder / "pyvenv.cfg").write_text(f"home = {base.folder / 'bin'}\n", encoding="utf-8")
        site_packages = folder / f"lib/python{installs.OLDEST_PYTHON}/site-packages"
        installs.wheels_for(f"aarch64-manylinux_{_GLIBC.replace('.', '_')}", site_packages, ["numpy", *requirements])

    what, folder = f"{requirements[0]} for Arm", installs.folder_for("arm64", requirements)
    return Install(what, folder, fill, "bin/python", no_wheel=base.no_wheel, after=(base,))
