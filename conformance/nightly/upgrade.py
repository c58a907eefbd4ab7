"""The environment in which a night runs: this one, with the newest runtimes and offline optimisers in front of it."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from backends.installs import INTERPRETER, ToolFailed, uv
from backends.kinds import KINDS, TOOLS
from generators.errors import InputError

RUNTIMES = {"onnxruntime": "ort", "openvino": "openvino"}  # each with its kind
_OF_THE_TOOLS = sorted({package for packages in TOOLS.values() for package in packages} - set(RUNTIMES))


def _pins() -> list[str]:
    """Our own packages in their present versions. A runtime must not upgrade NumPy, or a seed gives other cases."""
    ours = (Requirement(text) for text in metadata.requires("opconform") or ())
    names = {one.name for one in ours if not one.marker} | {"protobuf"}  # which onnx shares with ONNX Runtime
    return [f"{name}=={metadata.version(name)}" for name in sorted(names)]


def _newest_runtimes(venv: Path) -> list[str]:
    """The newest releases as pins. Without those, uv silently takes an older one if the newest does not fit."""
    built = [name for name, kind in RUNTIMES.items() if not KINDS[kind].build(KINDS[kind].listed).no_wheel]
    options = "--python", str(venv), "--upgrade", "--no-deps", "--no-header", "--no-annotate", "--only-binary", ":all:"
    return uv("pip", "compile", "-", *options, feed="\n".join(built)).split()


def upgraded_python(folder: Path, with_tools: bool) -> Path:
    venv = folder.absolute() / "runtimes"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv), "platbase": str(venv)}))
    try:
        uv("venv", "--clear", "--no-project", "--python", sys.executable, str(venv))
        if runtimes := _newest_runtimes(venv):
            tools = _OF_THE_TOOLS if with_tools else []
            options = "--python", str(venv), "--upgrade", "--only-binary", ":all:", "--constraints", "-"
            uv("pip", "install", *options, *runtimes, *tools, feed="\n".join(_pins()))
        own = sysconfig.get_path("purelib")
        (packages / "opconform.pth").write_text(f"import site; site.addsitedir({own!a})\n", encoding="ascii")
    except (OSError, ToolFailed) as error:
        raise InputError(f"cannot install the newest runtimes into {venv}: {error}") from None
    return venv / INTERPRETER
