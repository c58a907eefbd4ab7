"""Judges case folders, without the known findings."""

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from backends.kinds import BackendSpec
from backends.process import Backend, Outcome
from backends.specs import resolve
from conformance.case_folders import case_folders, valid_cases
from conformance.check.isolate import check_alone
from conformance.check.verdict import CheckResult
from generators.case import Case
from generators.dtypes import Array
from generators.folder import read_cases, read_outputs

RECORDED = "recorded"


@dataclass
class Recorded:
    """The backend that answers any inputs with the outputs that are stored in one data set."""

    outputs: list[Array]
    spec = BackendSpec(RECORDED, RECORDED, Path())
    fresh = True

    def restart(self) -> None:
        """It has no process."""

    def run(self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf) -> Outcome:
        return Outcome("ran", [self.outputs for _ in input_sets], "run")


@dataclass(frozen=True)
class Replayed:
    name: str  # as the user gave it
    cases: Sequence[Case]
    results: dict[str, CheckResult]  # by backend


def _check(folder: Path, cases: Sequence[Case], backend: Backend | None) -> CheckResult:
    if backend:
        return check_alone(cases, backend)
    results = [check_alone([case], Recorded(outputs)) for case, outputs in zip(cases, read_outputs(folder) or [[]])]
    return max(results, key=lambda result: result.use or 0)


def replay(names: Sequence[Path], backend_names: Sequence[str], timeout: float) -> Iterator[Replayed]:
    """All input is checked before anything runs."""
    specs = {name: resolve(name) for name in backend_names if name != RECORDED}
    with case_folders(names) as folders, ExitStack() as stack:
        for folder in folders:
            valid_cases(folder)
            if RECORDED in backend_names:
                read_outputs(folder)
        backends = {name: stack.enter_context(Backend(spec, timeout)) for name, spec in specs.items()}
        for backend in backends.values():
            backend.version  # noqa: B018 (raises if it does not start)
        for name, folder in zip(names, folders):
            cases = read_cases(folder)
            results = {one: _check(folder, cases, backends.get(one)) for one in dict.fromkeys(backend_names)}
            yield Replayed(str(name), cases, results)
