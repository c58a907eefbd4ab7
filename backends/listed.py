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

from backends.beside import can_import
from backends.kinds import KINDS, BackendSpec, Kind

# These can put other code in the place of an installed wheel's.
_SHADOWING = ("PYTHONPATH", "LD_PRELOAD", "DYLD_LIBRARY_PATH", "DYLD_INSERT_LIBRARIES", "OPENVINO_LIB_PATHS")
_LOCATING = ("node_modules", "wasm", "library", "plugin")  # settings that say where a runtime's files are
_PYTHON_ADAPTERS = {  # and the wheels that they import
    "ort.py": "onnxruntime",
    "openvino.py": "openvino",
    "ort_transformers.py": "onnxruntime",
    "onnxscript_fusions.py": "onnxscript",
}


def release_of(version: str) -> Version | None:
    """The release in a runtime's version, such as 2026.5.1 in "2026.5.1-23000-abcdef"."""
    numbers = re.search(r"\d+(\.\d+)*", version)
    return Version(numbers[0]) if numbers else None


@cache
def _installed_release(package: str) -> Version | None:
    """The release of a wheel beside opconform, if it came from a package index and none of its files was replaced."""
    try:
        wheel = metadata.distribution(package)
        files = [file for file in wheel.files or () if file.parts[0] == package and file.size is not None]
        is_intact = bool(files) and all(Path(file.locate()).stat().st_size == file.size for file in files)
    except (metadata.PackageNotFoundError, OSError):
        return None
    is_from_an_index = wheel.read_text("direct_url.json") is None
    return Version(wheel.version) if is_intact and is_from_an_index else None


def _published(kind: Kind, release: Version) -> list[BackendSpec]:
    """The ways to start a published release. The first needs the least to be fetched."""
    default = kind.build("")
    if not kind.package:
        return [default]
    package = _PYTHON_ADAPTERS.get(default.adapter.name)
    is_at_hand = package is not None and _installed_release(package) == release and can_import(kind.modules, "")
    return [default, kind.build(str(release))] if is_at_hand else [kind.build(str(release))]


def _location(spec: BackendSpec) -> dict[str, object]:
    return {key: spec.settings[key] for key in _LOCATING if key in spec.settings}


def _has_a_list(spec: BackendSpec) -> bool:
    return spec.is_built_in and spec.kind in KINDS and spec.uses_listed_release


def is_listed(spec: BackendSpec, version: str, environment: Mapping[str, str]) -> bool:
    """Whether a worker with this version and environment runs the listed release, or an older published one."""
    release = release_of(version)
    if not (_has_a_list(spec) and release and release <= Version(KINDS[spec.kind].listed)):
        return False
    if spec.adapter.name in _PYTHON_ADAPTERS and any(environment.get(name) for name in _SHADOWING):
        return False
    ways = _published(KINDS[spec.kind], release)
    return any((spec.command, _location(spec)) == (way.command, _location(way)) for way in ways)


def listed_build(spec: BackendSpec) -> BackendSpec | None:
    """The listed release with the settings of `spec`. None if there is none to be had."""
    if not (_has_a_list(spec) and (kind := KINDS[spec.kind]).can_fetch_listed):
        return None
    listed = _published(kind, Version(kind.listed))[0]
    settings = {key: value for key, value in spec.settings.items() if key not in _LOCATING}
    settings.pop("custom_ops", None)  # A library is built for one release, and may not load in another.
    return replace(
        spec,
        name=f"{spec.kind}@{kind.listed}" if kind.package else spec.kind,
        settings=settings | _location(listed),
        command=listed.command,
        environment=spec.environment | dict.fromkeys(_SHADOWING, "") | listed.environment,
        install=listed.install,
        optional=False,
    )
