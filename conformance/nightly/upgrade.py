"""The environment in which a night runs: this one, with the newest runtimes and offline optimisers in front of it."""

import sys
import sysconfig
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from backends.installs import INTERPRETER, ToolFailed, uv
from backends.kinds import TOOLS
from generators.errors import InputError

RUNTIMES = ("onnxruntime", "openvino")
_OF_THE_TOOLS = sorted({package for packages in TOOLS.values() for package in packages} - set(RUNTIMES))


def _pins() -> list[str]:
    """A runtime needs NumPy, for one. It must get the version that we have, or a seed would give other cases."""
    ours = (Requirement(text) for text in metadata.requires("opconform") or ())
    names = {one.name for one in ours if not one.marker} | {"protobuf"}  # which onnx shares with ONNX Runtime
    return [f"{name}=={metadata.version(name)}" for name in sorted(names - set(RUNTIMES))]


def upgraded_python(folder: Path, with_tools: bool) -> Path:
    venv = folder.absolute() / "runtimes"
    packages = Path(sysconfig.get_path("purelib", "venv", {"base": str(venv), "platbase": str(venv)}))
    tools = _OF_THE_TOOLS if with_tools else []
    try:
        uv("venv", "--clear", "--no-project", "--python", sys.executable, str(venv))
        newest = "--upgrade", "--only-binary", ":all:", "--constraints", "-", *RUNTIMES
        uv("pip", "install", "--python", str(venv), *newest, *tools, feed="\n".join(_pins()))
        own = sysconfig.get_path("purelib")
        (packages / "opconform.pth").write_text(f"import site; site.addsitedir({own!a})\n", encoding="ascii")
    except (OSError, ToolFailed) as error:
        raise InputError(f"cannot install the newest runtimes into {venv}: {error}") from None
    return venv / INTERPRETER
