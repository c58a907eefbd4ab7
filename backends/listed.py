"""Finds a backend's listed release: the published build of its runtime for which the known findings were written.

A version number does not tell whether a backend is that build, since a user's own build can have any.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from functools import cache
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from backends import emulated_arm
from backends.beside import can_import
from backends.kinds import KINDS, ORT_RELEASE, WITH_PLUGIN, BackendSpec, Kind

# These can put other code in the place of an installed wheel's.
_SHADOWING = ("PYTHONPATH", "LD_PRELOAD", "DYLD_LIBRARY_PATH", "DYLD_INSERT_LIBRARIES", "OPENVINO_LIB_PATHS")
_LOCATING = ("node_modules", "wasm", "library", "plugin")  # settings that say where a runtime is


def release_of(version: str) -> Version | None:
    """The release in a runtime's version, such as 2026.5.1 in "2026.5.1-23000-abcdef"."""
    numbers = re.search(r"\d+(\.\d+)*", version)
    return Version(numbers[0]) if numbers else None


def release_under_test(spec: BackendSpec, version: str) -> Version | None:
    """The release that `name@release` chooses. For a plugin it is the plugin's own, and not ONNX Runtime's."""
    return release_of(version.partition(WITH_PLUGIN)[2] if KINDS[spec.kind].is_plugin else version)


@cache
def _installed_release(package: str) -> Version | None:
    """The release of a wheel beside opconform, if it came from a package index and none of its files was replaced."""
    try:
        wheel = metadata.distribution(package)
        modules = {kind.package: kind.modules[0] for kind in KINDS.values() if kind.modules}
        folder = modules.get(package, package)
        files = [file for file in wheel.files or () if file.parts[0] == folder and file.size is not None]
        is_intact = bool(files) and all(Path(file.locate()).stat().st_size == file.size for file in files)
    except (metadata.PackageNotFoundError, OSError):
        return None
    is_from_an_index = wheel.read_text("direct_url.json") is None
    return Version(wheel.version) if is_intact and is_from_an_index else None


def _is_at_hand(kind: Kind, release: Version) -> bool:
    """Whether that published release is the one that is installed beside opconform."""
    installed = _installed_release(kind.package) if kind.modules else None
    if installed is None or (kind.is_plugin and _installed_release("onnxruntime") != Version(ORT_RELEASE)):
        return False
    without_wheel_number = re.sub(r"^(\d+\.\d+\.\d+)\.\d+$", r"\1", str(installed))  # which OpenCV's wheels add
    return Version(without_wheel_number) == release and can_import(kind.modules, "")


def _published(spec: BackendSpec, release: Version) -> list[BackendSpec]:
    """The ways to start a published release on the processor of `spec`. The first needs the least to be fetched."""
    kind = KINDS[spec.kind]
    if spec.emulated in emulated_arm.PROCESSORS:
        return [kind.build(str(release)).on_arm(spec.emulated)]
    default = kind.build("")
    if not kind.package:
        return [default]
    fetched = kind.build(str(release))
    return [default, fetched] if _is_at_hand(kind, release) else [fetched]


def _location(spec: BackendSpec) -> dict[str, object]:
    return {key: spec.settings[key] for key in _LOCATING if key in spec.settings}


def has_listed_release(spec: BackendSpec) -> bool:
    """A provider that is compiled into ONNX Runtime is other code than the plugin of the same name."""
    if not spec.is_built_in or spec.kind not in KINDS:
        return False
    return "plugin" in spec.settings or not KINDS[spec.kind].is_plugin


def _has_a_list(spec: BackendSpec) -> bool:
    return has_listed_release(spec) and spec.uses_listed_release


def is_listed(spec: BackendSpec, version: str, environment: Mapping[str, str]) -> bool:
    """Whether a worker with this version and environment runs the listed release, or an older published one."""
    release = release_under_test(spec, version) if _has_a_list(spec) else None
    if not (release and release <= Version(KINDS[spec.kind].listed)):
        return False
    if KINDS[spec.kind].modules and any(environment.get(name) for name in _SHADOWING):
        return False
    ways = _published(spec, release)
    return any((spec.command, _location(spec)) == (way.command, _location(way)) for way in ways)


def listed_build(spec: BackendSpec) -> BackendSpec | None:
    """The listed release with the settings of `spec`. None if there is none to be had."""
    if not (_has_a_list(spec) and (kind := KINDS[spec.kind]).can_fetch_listed):
        return None
    listed = _published(spec, Version(kind.listed))[0]
    settings = {key: value for key, value in spec.settings.items() if key not in _LOCATING}
    settings.pop("custom_ops", None)  # A library is built for one release, and may not load in another.
    return replace(
        spec,
        name=f"{spec.kind}@{kind.listed}" if kind.package else spec.kind,
        settings=settings | _location(listed),
        command=listed.command,
        environment=spec.environment | dict.fromkeys(_SHADOWING, "") | listed.environment,
        install=listed.install,
        emulated=listed.emulated,
        optional=False,
    )
