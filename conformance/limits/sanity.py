"""Stops a run on a backend that fails on everything in one way, as a runtime does whose compiler is missing."""

from collections.abc import Iterator, Sequence

from backends.claims import as_stated
from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend, Outcome
from conformance.check.execute import model_of
from conformance.check.messages import gist, states_a_limit
from conformance.limits.lacks import Prober
from conformance.limits.probes import PLAIN_OPS, plain
from generators.choices import Recipe
from generators.errors import InputError
from generators.ops import GENERATORS
from generators.recipes import build
from reports.text import counted, one_line

_ENOUGH = 12  # ops that fail alike, after which no more are tried; one is enough if it exceeds a time or memory limit
_FEWEST = 5  # ops that must fail alike where a plain Add runs. Fewer are more likely to share a bug.
_SPARED = 3  # ops that may run even so, since they only move data and need no kernel


def _simplest_runs(backend: Backend, ops: Sequence[str]) -> Iterator[tuple[Outcome, tuple[str, list[str]]]]:
    """How the simplest case of each op ends, with its status and gist. Refusals and limits are left out."""
    for op in (op for op in ops if op in GENERATORS):
        _, case = build(Recipe(op, 0, {}))
        outcome = as_stated(backend.run(model_of(case, evaluate(case)), [case.feeds()]), backend.spec, case)
        is_a_limit = outcome.status == "error" and states_a_limit(outcome.message, outcome.stage, op)
        if outcome.status != "unsupported" and not is_a_limit and not outcome.stated_refusal:
            yield outcome, (outcome.status, [gist(outcome.message, case)])


def check_sanity(backend: Backend, prober: Prober, ops: Sequence[str]) -> None:
    """Raises InputError if the backend fails on everything in one way.

    That is so if a plain Add, a plain Relu and the simplest cases of the ops fail alike, or if Add runs but `_FEWEST`
    ops or more all fail alike. A failing Add alone is not enough, since an adapter may be written for one op.
    """
    failures = [prober.failure(plain(op)) for op in PLAIN_OPS]
    ways = [(one.verdict, one.gists) for one in failures if one and one.verdict not in ("unsupported", "mismatch")]
    fails_plain_ops = len(ways) == len(PLAIN_OPS)
    alike, others = list[Outcome](), 0
    for outcome, way in _simplest_runs(backend, ops):
        if outcome.status != "ran" and not fails_plain_ops and not alike:
            ways = [way]
        if way in ways:
            alike.append(outcome)
        else:
            others += 1
        if others > (_SPARED if fails_plain_ops else 0):
            return
        if len(alike) == _ENOUGH or (outcome.over_limit and fails_plain_ops and way in ways):
            break
    if len(alike) <= others or not (fails_plain_ops or len(alike) >= _FEWEST):
        return
    first, tried = alike[0], f"the simplest case of {counted(len(alike), 'op')}"
    what = f"a plain Add, a plain Relu and {tried}" if fails_plain_ops else tried
    raise InputError(
        f"backend {backend.spec.name} fails on {what} in the same way, so the run has stopped. Check its installation "
        f"and its adapter. Each model ends in {first.status} at {first.stage}: {one_line(first.message)}"
    )
