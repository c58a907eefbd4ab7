"""The processor's name, and those of its features by which runtimes pick kernels."""

import contextlib
import ctypes
import functools
import platform
import re
import subprocess
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from backends.worker import features_seen_by_numpy

# Spelled as Linux spells them.
KERNEL_FEATURES = frozenset(
    {"sse4_1", "sse4_2", "avx", "avx2", "fma", "f16c", "avx_vnni", "avx_vnni_int8", "avx_ne_convert"}
    | {"avx512f", "avx512bw", "avx512vl", "avx512_vnni", "avx512_bf16", "avx512_fp16"}
    | {"amx_int8", "amx_bf16", "amx_fp16"}
    | {"asimd", "asimdhp", "asimddp", "i8mm", "bf16", "sve", "sve2", "sme", "sme2"}
)
# What a known finding can name besides those, each with a feature that all such processors have.
FAMILIES = {"arm64": "asimd", "x86": "sse4_1"}
MACOS_SPELLINGS = {
    "avx1_0": "avx",
    "avx2_0": "avx2",
    "avx512vnni": "avx512_vnni",
    "neon": "asimd",
    "feat_fp16": "asimdhp",
    "feat_dotprod": "asimddp",
}
# Arguments of IsProcessorFeaturePresent. It does not tell of VNNI or AMX.
WINDOWS_FEATURES = {"sse4_1": 37, "sse4_2": 38, "avx": 39, "avx2": 40, "avx512f": 41} | {
    "asimd": 19, "asimddp": 43, "sve": 46, "sve2": 47, "i8mm": 66, "asimdhp": 67, "bf16": 68, "sme": 70, "sme2": 71
}  # fmt: skip


@functools.cache
def processor() -> tuple[str, frozenset[str]]:
    name, features = "", set[str]()
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        if sys.platform == "win32":
            name, features = _ask_windows()
        elif sys.platform == "darwin":
            command = ["/usr/sbin/sysctl", "machdep.cpu", "hw.optional"]
            name, features = parse_sysctl(subprocess.run(command, capture_output=True, encoding="utf-8").stdout)
        else:
            name, features = parse_cpuinfo(Path("/proc/cpuinfo").read_text(encoding="utf-8", errors="replace"))
    return " ".join(name.split()) or platform.machine() or "unknown", KERNEL_FEATURES & features


def _respelled(seen_by_numpy: Mapping[str, bool]) -> dict[str, bool]:
    spellings = {name: "FMA3" if name == "fma" else name.replace("_", "").upper() for name in KERNEL_FEATURES}
    return {name: seen_by_numpy[spelling] for name, spelling in spellings.items() if spelling in seen_by_numpy}


def features_of_worker(seen_by_numpy: Mapping[str, bool], of_arm: Collection[str] = ()) -> frozenset[str]:
    """This processor's, unless the worker is on another or under an emulator. Then only those that it can tell."""
    if of_arm:
        return KERNEL_FEATURES.intersection(of_arm)
    theirs, ours = _respelled(seen_by_numpy), _respelled(features_seen_by_numpy())
    if all(ours.get(name, present) == present for name, present in theirs.items()):
        return processor()[1]
    return frozenset(name for name, present in theirs.items() if present)


def _fields(text: str) -> dict[str, str]:
    return {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in text.splitlines())}


def parse_cpuinfo(text: str) -> tuple[str, set[str]]:
    fields = _fields(text)
    name = fields.get("model name", "")
    if not name and "CPU part" in fields:
        name = f"Arm, implementer {fields.get('CPU implementer')}, part {fields['CPU part']}"
    return name, set(fields.get("flags", fields.get("Features", "")).split())


def parse_sysctl(text: str) -> tuple[str, set[str]]:
    fields = _fields(text)
    present = [key.rpartition(".")[2].lower() for key, value in fields.items() if "optional" in key and value == "1"]
    features = {MACOS_SPELLINGS.get(word, re.sub("^feat_", "", word)) for word in present}
    return fields.get("machdep.cpu.brand_string", ""), features


if sys.platform == "win32":
    import winreg

    def _ask_windows() -> tuple[str, set[str]]:
        with winreg.OpenKey(winreg.HKEY_LOCAL_MACHINE, r"HARDWARE\DESCRIPTION\System\CentralProcessor\0") as key:
            name = str(winreg.QueryValueEx(key, "ProcessorNameString")[0])
        is_present = ctypes.windll.kernel32.IsProcessorFeaturePresent
        features = {feature for feature, number in WINDOWS_FEATURES.items() if is_present(number)}
        return name, features | {each for each, present in _respelled(features_seen_by_numpy()).items() if present}
