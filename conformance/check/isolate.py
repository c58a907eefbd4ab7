"""Confirms a failure. A bad model can corrupt a worker, so a result in doubt runs again in a fresh process.

If the case fails there too, it is the cause. If it fails only after an earlier model that failed itself, that model is
the cause. Otherwise the case is flaky, and still a failure: stale caches, races and a damaged heap look just like that.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeAlias

from backends.worker_process import Request
from conformance.check.causes import FLAKY, diagnosed
from conformance.check.execute import Runner
from conformance.check.verdict import Checker, CheckResult
from generators.case import Case

InDoubt: TypeAlias = Callable[[CheckResult], bool]

_MOST_CULPRITS = 4  # kinds of earlier failures that are tried as the cause
_TRIES = 5  # for the listed release to be corrupted too, which takes some luck


def has_failed(result: CheckResult) -> bool:
    return bool(result.causes)


def check_after(checker: Checker, earlier: Iterable[Request], cases: Sequence[Case]) -> CheckResult:
    """Checks the `cases` in a fresh process that has run only the `earlier` models."""
    checker.backend.restart()
    for request in earlier:
        checker.backend.run(request.model, request.input_sets)
    return checker.check(cases)


def _spoils_the_listed_release(checker: Checker, earlier: Request, cases: Sequence[Case]) -> bool:
    """Whether the `earlier` model makes the `cases` fail on the listed release too.

    On a later release or a user's own build, a known fault may have begun to corrupt the process, which is a new
    finding. True also where there is nothing to compare: no listed release, or an earlier failure that is not known.
    """
    listed = getattr(checker.backend, "listed", None)
    if listed is None or not earlier.is_known:
        return True
    try:
        return any(has_failed(check_after(Checker(listed), [earlier], cases)) for _ in range(_TRIES))
    finally:
        listed.restart()


def isolated(checker: Checker, cases: Sequence[Case], first: CheckResult, in_doubt: InDoubt) -> CheckResult:
    """The `first` result, confirmed or corrected in a fresh process if it is `in_doubt`.

    After a result in doubt, the next model gets a fresh process too.
    """
    if not in_doubt(first):
        return first
    try:
        if first.execution.earlier:
            checker.backend.restart()
        if first.execution.repeats(checker.timeout):  # an identical outcome needs no second diagnosis
            return first
        again = check_after(checker, [], cases)
        if not first.causes or (in_doubt(again) and again.causes):
            return again
        culprits = {request.failure: request for request in first.execution.earlier if request.failure}
        for failure, request in list(culprits.items())[: -_MOST_CULPRITS - 1 : -1]:
            if in_doubt(check_after(checker, [request], cases)) and _spoils_the_listed_release(checker, request, cases):
                return replace(again, corrupted_by=failure)
        return replace(first, causes=[diagnosed(FLAKY)], symptom=first.why)
    finally:
        checker.backend.restart()


def check_alone(cases: Sequence[Case], backend: Runner, thorough: bool = True) -> CheckResult:
    """Checks one model without known findings, so that every failure is confirmed in a fresh process."""
    checker = Checker(backend, thorough=thorough)
    return isolated(checker, cases, checker.check(cases), has_failed)
