"""Judges case folders, without the known findings."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.kinds import BackendSpec
from backends.oracle.core.expected import OracleError
from backends.oracle.driver.evaluation import remembering
from backends.process import Backend, Outcome
from backends.worker_process import Request
from conformance.case_folders import case_folder, named_case, valid_cases
from conformance.check.execute import Execution
from conformance.check.isolate import check_after, check_alone, has_failed, isolated
from conformance.check.pace import Pace
from conformance.check.verdict import Checker, CheckResult
from conformance.replay.regression import read_regression
from generators.case import Case
from generators.choices import Recipe
from generators.dtypes import Array
from generators.errors import InputError
from generators.folder import op_in, read_earlier, read_outputs
from generators.real import architecture_of
from reports.records import CutDown
from reports.slowness import cut_text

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
        """Do nothing, since this backend has no process."""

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
    remark: str = ""  # why this case ran in place of the one that was named
    max_use: float | None = None  # of a tolerance regression: the share of the tolerance that a pass may use

    def has_regressed(self, result: CheckResult) -> bool:
        """Whether the backend passes, but with an error that is over `max_use`."""
        return self.max_use is not None and not result.causes and (result.use or 0) > self.max_use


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


def _check_drawn(recipe: Recipe, cases: Sequence[Case], backend: Backend) -> tuple[Recipe, CheckResult]:
    """Judge a case that was given by name. As in a run, a backend that is too slow for it gets a smaller version."""
    recipe, execution = Pace().run(backend, recipe, Execution(cases, backend), Execution.run)
    checker = Checker(backend, thorough=True)
    return recipe, isolated(checker, execution.cases if recipe.cut else cases, checker.result_of(execution), has_failed)


def _cut_down(name: Path, backend: str, recipe: Recipe, result: CheckResult) -> Replayed:
    assert recipe.cut
    cut = CutDown(recipe.name, recipe.cut.share, recipe.cut.seconds, architecture_of(recipe))
    smaller = f"{str(name).rpartition(':')[0]}:{recipe.name}"
    remark = f"{backend} is too slow for {name}. {cut_text(cut)} A higher --case-timeout runs the case itself."
    return Replayed(smaller, recipe.op, result.execution.cases, {backend: result}, remark=remark)


def _on_each_backend(name: Path, folder: Path, backends: Mapping[str, Backend | BackendSpec]) -> list[Replayed]:
    regression, smaller = read_regression(folder), []
    max_use = regression.max_use if regression else None
    whole = Replayed(str(name), op_in(folder), valid_cases(folder), max_use=max_use)
    drawn = named_case(name)
    for backend_name, backend in backends.items():
        if drawn is None or isinstance(backend, BackendSpec):
            whole.results[backend_name] = _check(folder, whole.cases, backend)
            continue
        recipe, result = _check_drawn(drawn[0], whole.cases, backend)
        if recipe.cut:
            smaller.append(_cut_down(name, backend_name, recipe, result))
        else:
            whole.results[backend_name] = result
    return [whole, *smaller] if whole.results else smaller


def _replayed(name: Path, backends: Mapping[str, Backend | BackendSpec]) -> list[Replayed]:
    op = ""
    try:
        with case_folder(name) as folder:
            op = op_in(folder)
            return _on_each_backend(name, folder, backends)
    except InputError as error:
        return [Replayed(str(name), op, problem=error)]
    except OracleError as error:
        return [Replayed(str(name), op, problem=InputError(f"{name}: the oracle failed: {error}"))]


def replay(names: Sequence[Path], specs: Mapping[str, BackendSpec], timeout: float) -> Iterator[Replayed]:
    """Judge each case on each backend. A case that cannot be read is reported, and the others still run."""
    with ExitStack() as stack:
        backends = {
            name: spec if name == RECORDED else stack.enter_context(Backend(spec, timeout))
            for name, spec in specs.items()
        }
        for backend in (one for one in backends.values() if isinstance(one, Backend)):
            backend.version  # noqa: B018 (raises if it does not start)
        for name in names:
            with remembering():
                yield from _replayed(name, backends)
