"""Judges case folders, without the known findings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.kinds import BackendSpec
from backends.oracle.core.evaluation import remembering
from backends.oracle.core.expected import OracleError
from backends.process import Backend, Outcome
from backends.worker_process import Request
from conformance.case_folders import case_folder, valid_cases
from conformance.check.isolate import check_after, check_alone, has_failed, isolated
from conformance.check.verdict import Checker, CheckResult
from generators.case import Case
from generators.dtypes import Array
from generators.errors import InputError
from generators.folder import op_in, read_earlier, read_outputs

RECORDED = "recorded"
RECORDED_SPEC = BackendSpec(RECORDED, RECORDED, Path())


@dataclass
class Recorded:
    """The backend that answers any inputs with the outputs that are stored in one data set."""

    outputs: list[Array]
    spec: BackendSpec = RECORDED_SPEC
    trades: Mapping[str, Sequence[str]] = field(default_factory=dict)
    history = ()

    def restart(self) -> None:
        """It has no process."""

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf, **how: Any
    ) -> Outcome:
        return Outcome("ran", [self.outputs for _ in input_sets], "run")


@dataclass(frozen=True)
class Replayed:
    name: str  # as the user gave it
    op: str = ""
    cases: Sequence[Case] = ()
    results: dict[str, CheckResult] = field(default_factory=dict)  # by backend
    problem: InputError | None = None  # why it did not run


def _check(folder: Path, cases: Sequence[Case], backend: Backend | BackendSpec) -> CheckResult:
    if isinstance(backend, BackendSpec):
        results = [
            check_alone([case], Recorded(outputs, backend))
            for case, outputs in zip(cases, read_outputs(folder) or [[]])
        ]
        return max(results, key=lambda result: (bool(result.causes), result.verdict == "inconclusive", result.use or 0))
    if earlier := [Request(sets[0].model or b"", [case.feeds() for case in sets]) for sets in read_earlier(folder)]:
        result = check_after(Checker(backend, thorough=True), earlier, cases)
        return isolated(Checker(backend, thorough=True), cases, result, has_failed)
    return check_alone(cases, backend)


def _replayed(name: Path, backends: Mapping[str, Backend | BackendSpec]) -> Replayed:
    op = ""
    try:
        with case_folder(name) as folder:
            op, cases = op_in(folder), valid_cases(folder)
            return Replayed(str(name), op, cases, {one: _check(folder, cases, backends[one]) for one in backends})
    except InputError as error:
        return Replayed(str(name), op, problem=error)
    except OracleError as error:
        return Replayed(str(name), op, problem=InputError(f"{name}: the oracle failed: {error}"))


def replay(names: Sequence[Path], specs: Mapping[str, BackendSpec], timeout: float) -> Iterator[Replayed]:
    """A bad folder costs only itself."""
    with ExitStack() as stack:
        backends = {
            name: spec if name == RECORDED else stack.enter_context(Backend(spec, timeout))
            for name, spec in specs.items()
        }
        for backend in (one for one in backends.values() if isinstance(one, Backend)):
            backend.version  # noqa: B018 (raises if it does not start)
        for name in names:
            with remembering():
                yield _replayed(name, backends)
