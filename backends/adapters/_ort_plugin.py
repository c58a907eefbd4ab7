"""Registers a plugin provider with ONNX Runtime, and finds the provider's name, its device and its version."""

from __future__ import annotations

import contextlib
import importlib
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

import onnxruntime as ort

from ._common import is_library_path
from ._ort_messages import translated


@dataclass(frozen=True)
class Choice:
    """One provider on one device."""

    provider: str
    device_name: str  # as `plugin_device` takes it: "gpu" is the provider's first GPU, and "gpu.1" its second
    ep_device: Any

    def __str__(self) -> str:
        details = {**self.ep_device.device.metadata, **self.ep_device.ep_metadata}
        hardware = details.get("FULL_DEVICE_NAME") or details.get("Description") or self.ep_device.device.vendor
        return f'provider = "{self.provider}", plugin_device = "{self.device_name}" ({hardware or "unnamed"})'


def register(plugin: str, provider: str, device_name: str) -> tuple[Choice, str]:
    """The one choice that the settings leave, and the plugin's version. Empty settings leave all choices."""
    if not hasattr(ort, "register_execution_provider_library"):
        raise RuntimeError(f"plugin: ONNX Runtime {ort.__version__} takes no plugins; they need 1.23 or later")
    module = None if is_library_path(plugin) else _imported(plugin)
    stated_provider = getattr(module, "get_ep_name", str)()
    library = str(module.get_library_path()) if module else plugin
    # Some plugins name their provider after the registration.
    offered = _registered(library, provider or stated_provider or "PluginExecutionProvider")
    if not offered:
        hardware = ", ".join(sorted({f"{one.device.vendor} {one.device.type.name}" for one in ort.get_ep_devices()}))
        is_intels = "openvino" in Path(library).name
        hint = ". It takes only Intel's devices; on Linux, install qemu-user to emulate one" if is_intels else ""
        raise RuntimeError(f"the plugin {Path(plugin).name} finds no device; ONNX Runtime sees: {hardware}{hint}")
    choice = _chosen(offered, provider, device_name.lower().removesuffix(".0"), stated_provider)
    return choice, choice.ep_device.ep_metadata.get("version") or _version_of_package(module)


def _imported(name: str) -> ModuleType:
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        cure = "install it there, or name its `packages`, another `python` or the library's path"
        raise RuntimeError(f"plugin: the backend's Python has no module {name}; {cure}") from None
    if not hasattr(module, "get_library_path"):
        raise RuntimeError(f"plugin: the module {name} has no get_library_path(); give the library's path")
    return module


def _registered(library: str, registration: str) -> list[Choice]:
    if not Path(library).is_file():
        raise RuntimeError(f"plugin: {library} is not a file")
    before = ort.get_ep_devices()  # by identity, since the build may have a provider of the same name
    try:
        ort.register_execution_provider_library(registration, library)
    except Exception as error:
        cause = str(translated(str(error), is_refusal=False, on_cpu=False)).replace(library, Path(library).name)
        raise RuntimeError(f"plugin: ONNX Runtime cannot load {Path(library).name}: {cause}") from None
    choices: list[Choice] = []
    seen: Counter[tuple[str, str]] = Counter()
    for ep_device in ort.get_ep_devices():
        if not any(ep_device is old for old in before):
            kind = ep_device.device.type.name.lower()
            number = seen[ep_device.ep_name, kind]
            choices.append(Choice(ep_device.ep_name, f"{kind}.{number}" if number else kind, ep_device))
            seen[ep_device.ep_name, kind] += 1
    return choices


def _chosen(offered: list[Choice], provider: str, device_name: str, stated_provider: str) -> Choice:
    names = {one.provider for one in offered}
    if provider:
        wanted = {provider}
    elif stated_provider in names:
        wanted = {stated_provider}
    else:  # "OpenVINOExecutionProvider.AUTO" is a mode of another provider, and is used only if it is named.
        wanted = {name for name in names if "." not in name or name.partition(".")[0] not in names}
    left = [one for one in offered if one.provider in wanted and device_name in ("", one.device_name)]
    if len(left) == 1 or (left and provider):  # A provider that is named runs on its first device.
        return left[0]
    if left:
        raise RuntimeError(f"the plugin offers several choices; set one of these: {'; '.join(map(str, left))}")
    asked = " on ".join(filter(None, [provider or "provider", device_name]))
    raise RuntimeError(f"the plugin offers no {asked}, only: {'; '.join(map(str, offered))}")


def _version_of_package(module: ModuleType | None) -> str:
    from importlib import metadata  # slow to import

    if module is None:
        return ""
    with contextlib.suppress(metadata.PackageNotFoundError):
        return metadata.version(module.__name__)
    return str(getattr(module, "__version__", ""))
