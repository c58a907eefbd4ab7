"""OpenVINO's plugin provider takes only Intel's processors. On another x86-64 machine, QEMU can emulate one for it.

It is about ten times slower. QEMU 7.2 gets the kernel of FastGelu wrong, so a new finding under the emulator has to be
confirmed on a real Intel processor.
"""

import platform
import shutil
import sys
from functools import cache

from backends.cpu import processor

MODEL = "Haswell"  # the first with AVX2, which is as far as QEMU goes


@cache
def emulator() -> tuple[str, ...]:
    """What to put before a Python's path. Empty on Intel's processors, and where QEMU is not installed."""
    if sys.platform != "linux" or platform.machine() != "x86_64" or "Intel" in processor()[0]:
        return ()
    program = shutil.which("qemu-x86_64") or shutil.which("qemu-x86_64-static")
    return (program, "-cpu", MODEL) if program else ()
