"""Turns a backend SPEC into all that is needed to start its worker. Imports no runtime."""

import os
from collections.abc import Sequence
from pathlib import Path

from backends.config import find_config, read_config
from backends.kinds import KINDS, BackendSpec, built_in
from generators.errors import InputError, nearest


def configured() -> dict[str, BackendSpec]:
    """The backends of the user's opconform.toml."""
    path = find_config()
    return read_config(path) if path else {}


def resolve(spec: str) -> BackendSpec:
    own = configured()
    if spec in own:
        libraries = own[spec].settings.get("custom_ops", ()) if own[spec].is_built_in else ()
        for path in (own[spec].adapter, *own[spec].known, *map(Path, libraries)):
            if not path.is_file():
                raise InputError(f"{find_config()}: backends.{spec} names {path}, which is not a file")
        if own[spec].claims:
            from backends.claims import check_claims  # slow to import

            check_claims(own[spec].claims, f"backends.{spec}.")
        return own[spec]
    if spec.endswith(".py") or os.sep in spec or "/" in spec:
        path = Path(spec).absolute()
        if not path.is_file():
            raise InputError(f"the adapter file {spec} does not exist")
        return BackendSpec(spec, path.stem, path)
    if "@" in spec or spec in KINDS:
        return built_in(spec)
    names = [*KINDS, *own]
    hint = "; did you mean ort?" if spec.lower() == "onnxruntime" else nearest(spec, names)
    raise InputError(f"unknown backend {spec}" + (hint or f"; choose from {', '.join(names)}, or give an adapter file"))


def chosen_or_default(named: Sequence[str] | None, defaults: Sequence[str]) -> tuple[list[str], list[str]]:
    """The backends to run, and a sentence on each default that is left out for want of a wheel for this platform."""
    if named:
        return list(dict.fromkeys(named)), []
    problems = {name: resolve(name).no_wheel for name in defaults}
    left_out = [f"{name} is left out, since {problem}" for name, problem in problems.items() if problem]
    if len(left_out) == len(defaults):
        cure = "Install a release that has one, as with `pip install onnxruntime`, or name a backend with --backend"
        raise InputError(f"no backend is left to run: {'; '.join(left_out)}. {cure}")
    return [name for name, problem in problems.items() if not problem], left_out
