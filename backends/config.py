"""The backends that a user names in opconform.toml."""

import json
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal

from backends import emulated_arm
from backends.adapters._common import ON_ARM, is_library_path
from backends.kinds import ARM64, KINDS, PLUGIN_LIBRARIES, REPLACEABLE, VARIANTS, BackendSpec, built_in
from generators.conditions import Conditions, Tables, from_table
from generators.documents import (
    FilledText,
    Flag,
    PathText,
    Positive,
    Table,
    Texts,
    checked,
    checked_value,
    listed,
    read_toml,
)
from generators.errors import InputError, nearest

FILE_NAME = "opconform.toml"
PRECISIONS = "float32", "float16", "bfloat16", "float16-storage", "bfloat16-storage"
_Dtype = Literal["float32", "float16", "bfloat16"]
COMMON_KEYS: dict[str, Any] = {
    "kind": FilledText,
    "adapter": PathText,
    "python": PathText,
    "emulate": FilledText,
    **dict.fromkeys(("command", "packages", "known", "refusals"), Texts),
    **dict.fromkeys(("env", "grants", "claims"), Table),
    "precision": Annotated[str | dict[str, Any], "a dtype or a table"],
    "memory_limit_mb": Positive,
    "use_listed_release": Flag,
}
_PLUGIN_KINDS = {kind.modules[0]: name for name, kind in KINDS.items() if kind.is_plugin}  # by their modules


def find_config() -> Path | None:
    """The file that OPCONFORM_CONFIG names, or the nearest in the working directory or above it."""
    if named := os.environ.get("OPCONFORM_CONFIG"):
        return Path(named).absolute()
    here = Path.cwd()
    path = next((folder / FILE_NAME for folder in (here, *here.parents) if (folder / FILE_NAME).is_file()), None)
    if path and not _is_own(path):
        cure = "if you trust it, name it in OPCONFORM_CONFIG"
        raise InputError(f"{path} belongs to another user, and such a file can start programs; {cure}")
    return path


def _is_own(path: Path) -> bool:
    """Under sudo, the files of the user who called it count as well."""
    if sys.platform == "win32":
        return True
    users = {str(os.geteuid()), *[os.environ.get("SUDO_UID")] * (os.geteuid() == 0)}
    return {str(path.lstat().st_uid), str(path.stat().st_uid)} <= users


def read_config(path: Path) -> dict[str, BackendSpec]:
    document = read_toml(path)
    try:
        checked(document, {"format": Literal[1], "backends": Table}, "{}")
        return {name: _backend(name, table, path.parent) for name, table in document.get("backends", {}).items()}
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _expanded(text: str) -> str:
    return os.path.expanduser(os.path.expandvars(text))  # noqa: PTH111 (Path.expanduser raises on an unknown user)


def _path(text: str, folder: Path) -> Path:
    return folder / _expanded(text)  # not resolved: a virtual environment's python is a link


def _program(text: str, folder: Path) -> str:
    """A bare name is left for PATH to find."""
    return str(_path(text, folder)) if os.sep in _expanded(text) or "/" in text else text


def _backend(name: str, table: Any, folder: Path) -> BackendSpec:
    at = f"backends.{name}"
    if (name in KINDS and name not in REPLACEABLE) or name == "recorded" or "@" in name or name.endswith(".py"):
        reserved = "Built-in backends, `recorded`, and names that have an @ or end in .py are reserved"
        raise InputError(f"{at}: the name {name} already has a meaning. {reserved}, so give the table another name")
    names_a_kind = "kind" in checked_value(table, Table, at)
    if "plugin" in table and "adapter" not in table:
        plugin = _plugin(checked_value(table["plugin"], FilledText, f"{at}.plugin"), folder)
        table = {"kind": _PLUGIN_KINDS.get(plugin, "ort"), **table, "plugin": plugin}
    table = _with_arm_spelt_out(table)
    spec, own_keys = _base(name, table, folder)
    checked(table, COMMON_KEYS | own_keys, at + ".{}")
    own = {key: table[key] for key in own_keys if key in table}
    own |= {key: str(_path(own[key], folder)) for key in own if own_keys[key] == PathText}
    if "custom_ops" in own:
        own["custom_ops"] = [str(_path(each, folder)) for each in listed(own["custom_ops"])]
    spec = _launched(replace(spec, name=name), table, folder)
    settings = spec.settings | own.get("settings", own)
    if "plugin_device" in own and "plugin" not in settings:
        cure = "Set `plugin` too. For a provider that is built into ONNX Runtime, name the device in `provider_options`"
        raise InputError(f"{at}.plugin_device needs a plugin. {cure}")
    if "plugin" in own:
        settings = _with_a_users_plugin(spec.kind, settings, own, names_a_kind, at)
    if "session_options" in spec.settings:
        settings["session_options"] = spec.settings["session_options"] | own.get("session_options", {})
    # CUDA multiplies float32 in TF32 by default. Only `ort-default` keeps that, and states it as an envelope.
    if spec.kind != "ort-default" and own.get("provider", "").lower().startswith("cuda"):
        settings["provider_options"] = {"use_tf32": 0} | settings.get("provider_options", {})
    precision = _precision(table.get("precision", "float32"), f"{at}.precision")
    if precision and "properties" in own_keys:
        hint = {"INFERENCE_PRECISION_HINT": {"float16": "f16", "bfloat16": "bf16"}[precision.split()[0]]}
        settings["properties"] = hint | settings.get("properties", {})
    try:
        json.dumps(settings)
    except TypeError:
        raise InputError(f"{at}: put dates and times in quotes, since an adapter can get them only as text") from None
    spec = replace(spec, kind=_kind_for_findings(spec.kind, own), settings=settings)
    if spec.is_built_in and spec.kind == "ort-openvino" and "plugin" in settings and "command" not in table:
        spec = spec.on_an_intel_processor()
    if "emulate" in table:
        spec = _emulated(spec, table, at)
    return replace(
        spec,
        precision=precision,
        known=tuple(_path(each, folder) for each in listed(table.get("known", ()))),
        grants={
            op: listed(checked_value(one, Texts, f"{at}.grants.{op}")) for op, one in table.get("grants", {}).items()
        },
        claims=claims_from(table, f"{at}."),
        refusals=refusals_from(table, f"{at}."),
        memory_limit_mb=table.get("memory_limit_mb", spec.memory_limit_mb),
        uses_listed_release=table.get("use_listed_release", True),
    )


def _with_arm_spelt_out(table: dict[str, Any]) -> dict[str, Any]:
    """`ort-arm64` is `ort` with `emulate`, which an Arm machine does not need."""
    kind, at, release = str(table.get("kind")).partition("@")
    if kind not in ARM64:
        return table
    emulate = {} if ON_ARM else {"emulate": emulated_arm.DEFAULT_PROCESSOR}
    return {**emulate, **table, "kind": ARM64[kind] + at + release}


def _emulated(spec: BackendSpec, table: dict[str, Any], at: str) -> BackendSpec:
    processor, known = table["emulate"].strip().lower(), emulated_arm.PROCESSORS
    if processor not in known:
        hint = nearest(processor, known) or f"; choose from {', '.join(known)}"
        raise InputError(f"{at}.emulate: unknown processor {table['emulate']}{hint}")
    if not spec.is_built_in or VARIANTS.get(spec.kind, spec.kind) not in ARM64.values():
        raise InputError(f"{at}.emulate is for ONNX Runtime and OpenVINO on the CPU, and not for {spec.kind}")
    if table.get("command"):
        cure = "Remove `command`, and set `python` to a Python that is built for Arm"
        raise InputError(f"{at}: emulate and command both say how Python starts. {cure}")
    if not (table.get("python") or table.get("packages") or "@" in table["kind"]):
        spec = spec.with_packages(*KINDS[spec.kind].build(KINDS[spec.kind].listed).packages)
    return replace(spec.on_arm(processor), optional="@" not in table["kind"])


def _plugin(text: str, folder: Path) -> str:
    """The path of a library, or the name of a module. That of its package, which has hyphens, will do too."""
    return str(_path(text, folder)) if is_library_path(text) else text.replace("-", "_")


def _with_a_users_plugin(
    kind: str, settings: dict[str, Any], own: dict[str, Any], names_a_kind: bool, at: str
) -> dict[str, Any]:
    """An empty `provider` is found by the worker. A missing one would stand for the CPU's."""
    if own.get("provider") == "CPUExecutionProvider":
        cure = "Leave `provider` out, or set it to the name of the plugin's provider"
        raise InputError(f"{at}.provider names ONNX Runtime's own CPU provider, which is not in the plugin. {cure}")
    if not names_a_kind:  # The choices of the built-in backend with this plugin are not the user's.
        settings = {key: value for key, value in settings.items() if key in own}
    defaults = {"plugin_defaults": True} if kind == "ort-default" else {}
    return {"provider": "", **settings, **defaults}


def claims_from(table: dict[str, Any], at: str) -> dict[str, list[Conditions]]:
    return {op: _claims(one, f"{at}claims.{op}") for op, one in table.get("claims", {}).items()}


def refusals_from(table: dict[str, Any], at: str) -> tuple[str, ...]:
    return tuple(_pattern(text, f"{at}refusals") for text in listed(table.get("refusals", ())))


def _claims(tables: Any, key: str) -> list[Conditions]:
    alternatives = listed(checked_value(tables, Tables, key))
    try:
        return [tuple(from_table(one)) for one in alternatives]
    except InputError as error:
        raise InputError(f"{key}: {error}") from None


def _pattern(text: str, key: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise InputError(f"{key}: {text!r} is not a regular expression: {error}") from None
    return text


def precision_named(name: str | None) -> str | None:
    """As `replay --precision` takes it."""
    if name is not None and name not in PRECISIONS:
        raise InputError(f"the precision must be one of {', '.join(PRECISIONS)}, not {name!r}")
    return None if name in (None, "float32") else str(name).replace("-", " ")


def _precision(value: Any, key: str) -> str | None:
    """A dtype is that of storage and of accumulation. A table tells them apart."""
    if isinstance(value, str):
        return None if checked_value(value, _Dtype, key) == "float32" else value
    parts = checked(value, {"storage": _Dtype, "accumulation": _Dtype}, key + ".{}")
    storage, accumulation = parts.get("storage", "float32"), parts.get("accumulation", "float32")
    if accumulation != "float32":
        return str(accumulation) if storage in ("float32", accumulation) else "bfloat16"
    return None if storage == "float32" else f"{storage} storage"


def _base(name: str, table: dict[str, Any], folder: Path) -> tuple[BackendSpec, dict[str, Any]]:
    """The backend that the table starts from, and the keys that only it takes."""
    at = f"backends.{name}"
    if ("kind" in table) == ("adapter" in table):
        any_key = {key: wanted for kind in KINDS.values() for key, wanted in kind.settings.items()}
        checked(table, COMMON_KEYS | any_key | {"settings": Table}, at + ".{}")  # a misspelling, most likely
        cure = "It has both, so remove one" if "kind" in table else 'Add one of them, such as kind = "ort"'
        raise InputError(f"{at} needs either kind or adapter, or else a plugin, to say what it runs. {cure}")
    if "adapter" in table:
        adapter = _path(checked_value(table["adapter"], PathText, f"{at}.adapter"), folder)
        return BackendSpec(name, adapter.stem, adapter), {"settings": Table}
    kind = checked_value(table["kind"], FilledText, f"{at}.kind")
    python_path = _expanded(written["PYTHONPATH"]) if "PYTHONPATH" in (written := _written_env(table, at)) else None
    try:
        spec = built_in(kind, python_path)
    except InputError as error:
        raise InputError(f"{at}.kind: {error}") from None
    return spec.without_emulator(), KINDS[spec.kind].settings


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
        spec = replace(spec, install=None, packages=(), optional=False, command=(sys.executable,))
        spec = replace(spec, environment=environment, settings=settings)
    if chosen == ["packages"]:
        if in_node:
            cure = "Set `node_modules` to the folder that has your onnxruntime-web instead"
            raise InputError(f"{at}.packages names Python packages, but {spec.kind} runs in JavaScript. {cure}")
        spec = spec.with_packages(*listed(table["packages"]))
    elif chosen:
        program, *arguments = listed(table.get("command") or table["python"])
        spec = replace(spec, command=(_program(program, folder), *arguments))
    written = _written_env(table, at)
    given = {key: _expanded(value) for key, value in written.items()}
    return replace(spec, environment=spec.environment | given, written_environment=written)


def _written_env(table: dict[str, Any], at: str) -> dict[str, str]:
    variables = checked_value(table.get("env", {}), Table, f"{at}.env")
    for key, value in variables.items():
        if not key or "=" in key or "\0" in key:
            raise InputError(f"{at}.env has the key {key!r}, which cannot be the name of an environment variable")
        if type(value) not in (str, int):
            raise InputError(f"{at}.env.{key} must be a string or a whole number, not {value!r}; put it in quotes")
        if "\0" in str(value):
            raise InputError(f"{at}.env.{key} has a NUL character, which an environment variable cannot hold")
    return {key: str(value) for key, value in variables.items()}


def _kind_by_name(plugin: str) -> str:
    library = Path(plugin).name.partition(".")[0].removeprefix("lib")
    return _PLUGIN_KINDS.get(plugin) or PLUGIN_LIBRARIES.get(library, "ort-plugin")


def _kind_of_plugin(kind: str, settings: dict[str, Any]) -> str:
    if not KINDS[kind].is_plugin:
        provider = settings.get("provider", "").partition(".")[0].removesuffix("ExecutionProvider").lower()
        kind = f"ort-{provider}" if provider else _kind_by_name(settings["plugin"])
    device = settings.get("plugin_device", "cpu").lower().partition(".")[0]
    return f"{kind}-{device}" if kind == "ort-openvino" and device != "cpu" else kind  # each has kernels of its own


def _kind_for_findings(kind: str, settings: dict[str, Any]) -> str:
    """Another provider or device runs other kernels, to which the CPU's known findings do not apply."""
    if "plugin" in settings or kind in _PLUGIN_KINDS.values():
        return _kind_of_plugin(kind, settings)
    runtime = VARIANTS.get(kind, kind)
    where = {"ort": settings.get("provider"), "openvino": settings.get("device")}.get(runtime) or "CPU"
    mode, _, listed_devices = where.removesuffix("ExecutionProvider").lower().partition(":")  # as in "AUTO:GPU.1,CPU"
    devices = re.findall(r"(?:^|,) *([a-z]\w*)", listed_devices) or [mode.partition(".")[0]]
    where = "-".join(dict.fromkeys(devices))
    return kind if where == "cpu" else f"{runtime}-{where}"
