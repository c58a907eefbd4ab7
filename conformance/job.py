"""What a run has to do, and the backends of one judging process."""

import argparse
import platform
from dataclasses import replace
from datetime import UTC, datetime
from importlib import metadata
from pathlib import Path

from backends.kinds import SAME_KERNELS
from backends.process import Backend
from backends.processor import processor
from backends.specs import resolve
from conformance.cell import CellResult, judge_cell
from conformance.known_findings import KnownFinding, load_known
from conformance.options import DEFAULT_BACKENDS
from conformance.selection import select_ops
from generators.errors import InputError
from generators.folder import read_cases
from reports.records import BackendInfo, Run


def _version(distribution: str) -> str:
    try:
        return metadata.version(distribution)
    except metadata.PackageNotFoundError:
        return "not installed"


class Job:
    def __init__(self, options: argparse.Namespace) -> None:
        self._options = options
        self.ops = select_ops(options.op)
        specs = [resolve(name) for name in dict.fromkeys(options.backend or DEFAULT_BACKENDS)]
        self.backends = {spec.name: Backend(spec, options.case_timeout) for spec in specs}
        self._own_known = [*map(Path, options.known or []), *(path for spec in specs for path in spec.known)]
        self._known = [] if options.no_known else load_known(self._own_known)

    def begin(self) -> Run:
        """Check all that could stop the run later, and describe it."""
        for entry in self._known:
            if self._own_known and (op := read_cases(entry.witness)[0].op) != entry.op[0]:
                raise InputError(f"known finding {entry.id} is about {entry.op[0]}, but its witness is a case of {op}")
        name, features = processor()
        options = self._options
        return Run(
            started=datetime.now(UTC).isoformat(timespec="seconds"),
            seed=options.seed,
            settings={
                "ops": self.ops,
                "examples": options.examples,
                "case_timeout": options.case_timeout,
                "no_known": options.no_known,
                "known": [str(path) for path in self._own_known],
            },
            versions={"python": platform.python_version()}
            | {package: _version(package) for package in ("opconform", "numpy", "hypothesis", "onnx")},
            processor={
                "name": name,
                "platform": f"{platform.system()} {platform.machine()}",
                "features": sorted(features),
            },
            backends={
                name: BackendInfo(backend.spec.kind, backend.version, backend.spec.settings, backend.spec.precision)
                for name, backend in self.backends.items()
            },
        )

    def known_for(self, backend: Backend) -> list[KnownFinding]:
        names, features = (backend.spec.kind, backend.spec.name), processor()[1]
        own = [entry for entry in self._known if entry.backend in names and entry.applies_to(backend.version, features)]
        lender = SAME_KERNELS.get(backend.spec.kind)
        return own + [replace(each, borrowed=True) for each in self._known if each.backend == lender and not each.cpu]

    def judge(self, op: str, backend_name: str) -> CellResult:
        backend = self.backends[backend_name]
        return judge_cell(
            op,
            backend,
            seed=self._options.seed,
            examples=self._options.examples,
            known=self.known_for(backend),
            others=[other for other in self.backends.values() if other is not backend],
        )

    def close(self) -> None:
        for backend in self.backends.values():
            backend.close()
