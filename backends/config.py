"""The backends that a user names in opconform.toml."""

import codecs
import json
import os
import sys
import tomllib
from dataclasses import replace
from pathlib import Path
from typing import Any

from backends import installs
from backends.kinds import KINDS, BackendSpec, built_in
from generators.errors import InputError, nearest

FILE_NAME = "opconform.toml"
FORMAT = 1
# A key's type, or a tuple of its choices. A list holds strings, and one string may stand for it.
COMMON_KEYS: dict[str, Any] = {
    "kind": str,
    "adapter": Path,
    "python": str,
    "command": list,
    "packages": list,
    "env": dict,
    "precision": ("float32", "float16", "bfloat16"),
    "known": list,
    "grants": dict,
    "memory_limit_mb": int,
}
TYPE_NAMES = {
    str: "a string",
    Path: "a path",
    list: "a list of strings",
    dict: "a table",
    int: "a positive whole number",
    bool: "true or false",
}


def find_config() -> Path | None:
    """The file that OPCONFORM_CONFIG names, or the nearest in the working directory or above it."""
    if named := os.environ.get("OPCONFORM_CONFIG"):
        return Path(named).absolute()
    here = Path.cwd()
    return next((folder / FILE_NAME for folder in (here, *here.parents) if (folder / FILE_NAME).is_file()), None)


def read_config(path: Path) -> dict[str, BackendSpec]:
    try:
        data = path.read_bytes()
        utf16 = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))  # what Windows PowerShell writes
        document = tomllib.loads(data.decode("utf-16" if utf16 else "utf-8-sig"))
        document = _checked(document, {"format": (FORMAT,), "backends": dict}, "", path.parent)
        return {name: _backend(name, table, path.parent) for name, table in document.get("backends", {}).items()}
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}: line {line} is not UTF-8; save the file as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        backslash = "hex value" in str(error) or "Unescaped" in str(error)
        raise InputError(f"{path}: {error}" + "; put a path with backslashes in 'single quotes'" * backslash) from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _checked(table: dict[str, Any], keys: dict[str, Any], prefix: str, folder: Path) -> dict[str, Any]:
    for key in table:
        if key not in keys:
            raise InputError(f"unknown key {prefix}{key}" + (nearest(key, keys) or f"; valid: {', '.join(keys)}"))
    return {key: _value(value, keys[key], prefix + key, folder) for key, value in table.items()}


def _value(value: Any, wanted: Any, key: str, folder: Path) -> Any:
    if isinstance(wanted, tuple):
        if value not in wanted:
            raise InputError(f"{key} must be {' or '.join(map(repr, wanted))}, not {value!r}")
        return value
    if wanted is list and isinstance(value, str):
        value = [value]
    if (
        type(value) is not (str if wanted is Path else wanted)
        or (wanted is list and not all(isinstance(each, str) and each for each in value))
        or (type(value) is int and value < 1)
        or value == ""
    ):
        raise InputError(f"{key} must be {TYPE_NAMES[wanted]}, not {value!r}")
    return str(_path(value, folder)) if wanted is Path else value


def _expanded(text: str) -> str:
    return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _path(text: str, folder: Path) -> Path:
    return folder / _expanded(text)  # not resolved: a virtual environment's python is a link


def _program(text: str, folder: Path) -> str:
    """A bare name is left for PATH to find."""
    return str(_path(text, folder)) if os.sep in _expanded(text) or "/" in text else text


def _backend(name: str, table: Any, folder: Path) -> BackendSpec:
    at = f"backends.{name}"
    if name in (*KINDS, "recorded") or "@" in name or name.endswith(".py"):
        raise InputError(f"{at}: the name {name} already has a meaning; choose another")
    table = _value(table, dict, at, folder)
    spec, own_keys = _base(name, table, folder)
    table = _checked(table, COMMON_KEYS | own_keys, f"{at}.", folder)
    own = {key: table[key] for key in own_keys if key in table}
    spec = _launched(replace(spec, name=name), table, folder)
    settings = spec.settings | own.get("settings", own)
    precision = table["precision"] if table.get("precision", "float32") != "float32" else None
    if precision and "properties" in own_keys:
        hint = {"INFERENCE_PRECISION_HINT": {"float16": "f16", "bfloat16": "bf16"}[precision]}
        settings["properties"] = hint | settings.get("properties", {})
    try:
        json.dumps(settings)
    except TypeError:
        raise InputError(f"{at}: put dates and times in quotes") from None
    return replace(
        spec,
        kind=_kind_for_findings(spec.kind, own),
        settings=settings,
        precision=precision,
        known=tuple(_path(each, folder) for each in table.get("known", ())),
        grants={
            op: tuple(_value(names, list, f"{at}.grants.{op}", folder)) for op, names in table.get("grants", {}).items()
        },
        memory_limit_mb=table.get("memory_limit_mb", spec.memory_limit_mb),
    )


def _base(name: str, table: dict[str, Any], folder: Path) -> tuple[BackendSpec, dict[str, Any]]:
    """The backend that the table starts from, and the keys that only it takes."""
    at = f"backends.{name}"
    if ("kind" in table) == ("adapter" in table):
        any_key = {key: wanted for kind in KINDS.values() for key, wanted in kind.settings.items()}
        _checked(table, COMMON_KEYS | any_key | {"settings": dict}, f"{at}.", folder)  # a misspelling, most likely
        raise InputError(f"{at} needs either kind or adapter")
    if "adapter" in table:
        adapter = Path(_value(table["adapter"], Path, f"{at}.adapter", folder))
        return BackendSpec(name, adapter.stem, adapter), {"settings": dict}
    kind = _value(table["kind"], str, f"{at}.kind", folder)
    try:
        spec = built_in(kind)
    except InputError as error:
        raise InputError(f"{at}.kind: {error}") from None
    return spec, KINDS[spec.kind].settings


def _launched(spec: BackendSpec, table: dict[str, Any], folder: Path) -> BackendSpec:
    """With the interpreter and the environment that the table asks for."""
    at = f"backends.{spec.name}"
    in_node = "node_modules" in spec.settings
    chosen = [key for key in ("python", "command", "packages") if table.get(key)]
    if len(chosen) > 1 or (chosen and "@" in table.get("kind", "") and not in_node):
        other = chosen[1] if len(chosen) > 1 else "the release in kind"
        raise InputError(f"{at}: {chosen[0]} and {other} both choose the interpreter; keep one")
    if "kind" in table and (table.keys() & {"node_modules", "library"} or (chosen and not in_node)):
        # The user's own build: nothing of the default's is installed or started.
        environment = {key: value for key, value in spec.environment.items() if key != "PYTHONPATH"}
        settings = {key: value for key, value in spec.settings.items() if key != "target"}
        spec = replace(spec, install=None, optional=False, command=(sys.executable,))
        spec = replace(spec, environment=environment, settings=settings)
    if chosen == ["packages"]:
        if in_node:
            raise InputError(f"{at}.packages names Python packages; {spec.kind} takes node_modules")
        spec = spec.inside(installs.python_environment(table["packages"]))
    elif chosen:
        program, *arguments = table.get("command") or [table["python"]]
        spec = replace(spec, command=(_program(program, folder), *arguments))
    for key, value in table.get("env", {}).items():
        if type(value) not in (str, int) or not key or "=" in key or "\0" in f"{key}{value}":
            raise InputError(f"{at}.env.{key} must be a variable's name with a string, not {value!r}")
    given = {key: _expanded(str(value)) for key, value in table.get("env", {}).items()}
    return replace(spec, environment=spec.environment | given)


def _kind_for_findings(kind: str, settings: dict[str, Any]) -> str:
    """Another provider or device runs other kernels, to which the CPU's known findings do not apply."""
    where = {"ort": settings.get("provider"), "openvino": settings.get("device")}.get(kind) or "CPU"
    where = where.removesuffix("ExecutionProvider").partition(".")[0].lower()
    return kind if where == "cpu" else f"{kind}-{where}"
