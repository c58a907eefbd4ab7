"""Judges case folders, without the known findings."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from backends.oracle.core.evaluation import Evaluation, evaluate
from backends.oracle.core.expected import OracleError
from backends.process import Backend
from backends.specs import resolve
from conformance.judge import Judge, Judgement
from conformance.recorded import RECORDED, Recorded
from generators.case import Case
from generators.errors import InputError
from generators.folder import read_cases, read_outputs


@dataclass(frozen=True)
class Replayed:
    folder: Path
    backend: str
    judgement: Judgement

    def as_json(self) -> dict[str, Any]:
        judgement = self.judgement
        refusal = judgement.outcome.message if judgement.verdict == "unsupported" else None
        noise = judgement.readings.noise() if judgement.readings else None
        return {
            "case": str(self.folder),
            "op": judgement.case.op,
            "backend": self.backend,
            "verdict": judgement.verdict,
            "use": judgement.use,
            "loose": judgement.loose,
            "reading": judgement.reading,
            "cause": "; ".join(map(str, judgement.causes)) or refusal,
            "noise": noise[0] if noise else None,
        }


def checked_evaluation(case: Case) -> Evaluation:
    """Of a case from elsewhere, which may be invalid."""
    try:
        return evaluate(case)
    except (InputError, OracleError):
        raise
    except MemoryError:
        raise InputError("the oracle ran out of memory") from None
    except Exception as error:  # a formula takes its inputs for valid, and stumbles in its own way if they are not
        raise InputError(f"the inputs and attributes do not fit {case.op}: {error}") from None


def valid_cases(folder: Path) -> list[Case]:
    """A folder's cases, once the oracle is seen to make sense of them."""
    cases = read_cases(folder)
    try:
        for case in cases:
            checked_evaluation(case)
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    return cases


def examine_alone(cases: Sequence[Case], backend: Backend) -> Judgement:
    """A failure counts only in a process that no other model has touched."""
    judge = Judge(cases[0].op, backend, thorough=True)
    was_fresh = backend.fresh
    judgement = judge.examine(cases)
    if judgement.causes and not was_fresh:
        backend.restart()
        return judge.examine(cases)
    return judgement


def _examine_recorded(cases: Sequence[Case], stored: Sequence[Sequence[Any]]) -> Judgement:
    judgements = [
        Judge(c.op, Recorded(outputs), thorough=True).examine([c]) for c, outputs in zip(cases, stored or [[]])
    ]
    return max(judgements, key=lambda judgement: judgement.use or 0)


def replay(folders: Sequence[Path], backend_names: Sequence[str], timeout: float) -> Iterator[list[Replayed]]:
    """For each folder, its judgement on each backend. All input is checked before anything runs."""
    specs = {name: resolve(name) for name in backend_names if name != RECORDED}
    for folder in folders:
        valid_cases(folder)
        if RECORDED in backend_names:
            read_outputs(folder)
    with ExitStack() as stack:
        backends = {name: stack.enter_context(Backend(spec, timeout)) for name, spec in specs.items()}
        for backend in backends.values():
            backend.version  # noqa: B018 (raises if it does not start)
        for folder in folders:
            cases = read_cases(folder)
            yield [
                Replayed(
                    folder,
                    name,
                    _examine_recorded(cases, read_outputs(folder))
                    if name == RECORDED
                    else examine_alone(cases, backends[name]),
                )
                for name in dict.fromkeys(backend_names)
            ]
