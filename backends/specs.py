"""Turns a backend SPEC into all that is needed to start its worker. Imports no runtime."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from generators.errors import InputError, nearest

ADAPTERS = Path(__file__).with_name("adapters")


@dataclass(frozen=True)
class BackendSpec:
    name: str  # the SPEC as given
    kind: str  # what known findings name: "ort", "openvino", ..., or an adapter file's stem
    adapter: Path
    settings: dict[str, Any] = field(default_factory=dict)  # for the adapter's configure()
    precision: str | None = None  # "float16" or "bfloat16", if the backend computes in less than float32
    known: tuple[Path, ...] = ()  # the backend's own known-findings files
    grants: dict[str, tuple[str, ...]] = field(default_factory=dict)  # op or glob -> extra readings and envelopes
    command: tuple[str, ...] = (sys.executable,)  # starts a Python; the worker's path is appended
    environment: dict[str, str] = field(default_factory=dict)
    memory_limit_mb: int = 4096
    recycle_after: int | None = None  # models per worker, for a runtime that leaks
    install: Callable[[], None] | None = field(default=None, compare=False)  # called before each worker starts
    cure: str = ""  # what to do if the worker does not start


BUILT_IN = {
    "ort": BackendSpec("ort", "ort", ADAPTERS / "ort.py"),
    "openvino": BackendSpec("openvino", "openvino", ADAPTERS / "openvino.py", recycle_after=1000),
}


def resolve(spec: str) -> BackendSpec:
    if spec in BUILT_IN:
        return BUILT_IN[spec]
    if spec.endswith(".py"):
        path = Path(spec).expanduser().absolute()
        if not path.is_file():
            raise InputError(f"the adapter file {spec} does not exist")
        return BackendSpec(spec, path.stem, path)
    raise InputError(f"unknown backend {spec}{nearest(spec, BUILT_IN)}")
