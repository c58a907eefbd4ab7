"""The one rule for a rerun: a bad model can corrupt a worker, so a result in doubt must hold in a fresh process."""

from collections.abc import Sequence

from conformance.check.execute import Runner
from conformance.check.verdict import Checker, CheckResult
from generators.case import Case


def isolated(checker: Checker, cases: Sequence[Case], result: CheckResult, in_doubt: bool) -> CheckResult:
    if result.execution.fresh or not in_doubt:
        return result
    checker.backend.restart()
    return checker.check(cases)


def check_alone(cases: Sequence[Case], backend: Runner, thorough: bool = True) -> CheckResult:
    """Without known findings, every failure is in doubt."""
    checker = Checker(backend, thorough=thorough)
    result = checker.check(cases)
    return isolated(checker, cases, result, in_doubt=bool(result.causes))
