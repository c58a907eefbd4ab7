"""What it takes to see a failure again that does not come every time: earlier models, or luck."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from backends.process import Backend
from backends.worker_process import Request
from conformance.check.isolate import check_after
from conformance.check.verdict import Checker, CheckResult
from reports.text import counted

_MOST_TRIES = 100
_MOST_EXPERIMENTS = 60
_STEADY = 10  # fresh processes in a row in which a case fails alone
_SECONDS = 60.0  # for the experiments, and again for the tries


@dataclass(frozen=True)
class Recurrence:
    words: str
    earlier: Sequence[Request] = ()  # the models to run before it
    tries: int = 1  # that a reproducer should make


def _shortest(earlier: Sequence[Request], fails_after: Callable[[Sequence[Request]], bool]) -> Sequence[Request]:
    """The fewest earlier models that bring the failure. The latest are tried first, then ever fewer are dropped."""
    deadline, left = time.monotonic() + _SECONDS, _MOST_EXPERIMENTS
    lengths = (2**power for power in range((len(earlier) - 1).bit_length() + 1))
    kept = next((earlier[-length:] for length in lengths if fails_after(earlier[-length:])), ())
    stretch = len(kept) // 2
    while stretch:
        start = 0
        while start < len(kept) and (left := left - 1) > 0 and time.monotonic() < deadline:
            fewer = [*kept[:start], *kept[start + stretch :]]
            kept, start = (fewer, start) if fewer and fails_after(fewer) else (kept, start + stretch)
        stretch //= 2
    return kept


def recurrence(result: CheckResult, backend: Backend) -> Recurrence | None:
    """How to bring the failure about again. None if it turns out to come every time, without any earlier model."""
    checker, cases = Checker(backend), result.execution.cases
    symptom = result.symptom or result.why

    def fails_after(earlier: Sequence[Request]) -> bool:
        return check_after(checker, earlier, cases).verdict == result.verdict

    try:
        if not result.symptom and all(fails_after(()) for _ in range(_STEADY)):
            return None
        earlier = _shortest(result.execution.earlier, fails_after) if result.execution.earlier else ()
        if earlier and all(fails_after(earlier) for _ in range(2)):  # or it came by luck
            return Recurrence(f"{symptom}, each time after the {counted(len(earlier), 'model')} in `earlier`", earlier)
        backend.restart()
        deadline, failures, tries = time.monotonic() + _SECONDS, 1, 1
        while tries < _MOST_TRIES and time.monotonic() < deadline:
            failures, tries = failures + (checker.check(cases).verdict == result.verdict), tries + 1
        return Recurrence(f"{symptom}, in {failures} of {tries} tries", tries=10 * tries // failures)
    finally:
        backend.restart()
