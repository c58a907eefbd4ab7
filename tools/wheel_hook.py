"""Hatchling's build hook, which gives the wheel the one name `opconform`, with the other packages within it.

A checkout has them side by side. So they import each other only as `from backends... import`, which is rewritten
here, and take a module's name from `__name__` or `__package__`. tests/test_wheel.py holds them to that.
"""

import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

NESTED = ("backends", "conformance", "generators", "reports")
_IMPORT = re.compile(rf"^([ \t]*from )(?=({'|'.join(NESTED)})(\.\w+)* import )".encode(), re.MULTILINE)


class NestPackages(BuildHookInterface):  # type: ignore[type-arg]  # their number varies by release
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        self._staging = tempfile.TemporaryDirectory()
        if version == "editable":
            return
        package = Path(self._staging.name, "opconform")
        for name, target in {"opconform": package, **{name: package / name for name in NESTED}}.items():
            shutil.copytree(Path(self.root, name), target, ignore=shutil.ignore_patterns("__pycache__", ".*"))
        for module in package.rglob("*.py"):
            module.write_bytes(_IMPORT.sub(rb"\1opconform.", module.read_bytes()))
        build_data["force_include"][str(package)] = "opconform"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._staging.cleanup()
