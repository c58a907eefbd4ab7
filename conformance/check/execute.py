"""Builds a model beside its expected outputs, and runs its input sets."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Protocol, Self

from backends.claims import as_stated
from backends.kinds import BackendSpec
from backends.oracle.core.context import Context, Switch
from backends.oracle.core.expected import Expected
from backends.oracle.core.narrowing import BFLOAT16_STORAGE, FLOAT16_ARITHMETIC, FLOAT16_STEPS
from backends.oracle.driver.catalog import named
from backends.oracle.driver.evaluation import Evaluation, evaluate
from backends.process import Outcome
from backends.worker_process import Request
from conformance.check.compare import identical
from conformance.check.rewrites import RewriteJudge
from conformance.rules import rule_of
from generators.case import Case
from generators.dtypes import Array, name_of
from generators.graphs.case import GRAPH, GraphCase
from generators.model import to_model
from generators.schema import is_named

# Outputs that exceed both this size and this multiple of their expected size are dropped and count as an error, since
# triage holds the outputs of hundreds of runs at once.
_SPARE_BYTES, _TIMES_EXPECTED = 4 << 20, 4
# By a model's dtype, the relaxed tolerances for a runtime that also computes in that dtype.
_IN_ITS_OWN = {"float16": (FLOAT16_STEPS, FLOAT16_ARITHMETIC), "bfloat16": (BFLOAT16_STORAGE,)}


class Runner(Protocol):
    spec: BackendSpec

    @property
    def history(self) -> Sequence[Request]: ...

    @property
    def trades(self) -> Mapping[str, Sequence[str]]: ...

    def restart(self) -> None: ...

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = ..., **how: Any
    ) -> Outcome: ...


def granted(grants: Mapping[str, Sequence[str]], op: str) -> list[str]:
    """The names of the readings that `grants` gives to an op."""
    return [name for ops, names in grants.items() if is_named(op, ops) for name in names]


def stated_readings(backend: Runner, case: Case) -> set[Switch]:
    """The readings that the op's rule accepts, that the user grants, or that a built-in backend states."""
    ops = [GRAPH, *(node.op_type for node in case.nodes if node.domain)] if isinstance(case, GraphCase) else [case.op]
    stated = [
        name for op in {case.op, *ops} for table in (backend.spec.grants, backend.trades) for name in granted(table, op)
    ]
    standard = {node.op_type for node in case.nodes if not node.domain} if isinstance(case, GraphCase) else ()
    stated += [name for op in standard for name in granted(backend.trades, f"{op} in a graph")]
    return {*(reading for op in ops for reading in rule_of(op).accepts), *named(stated)}


def accepted_readings(backend: Runner, case: Case) -> set[Switch]:
    """The stated readings, and for a new runtime also arithmetic in the 16-bit dtypes of the case's inputs."""
    readings = stated_readings(backend, case)
    if getattr(backend, "presumes_trades", False):
        for dtype in {name_of(given.value.dtype) for given in case.inputs if given}:
            readings.update(_IN_ITS_OWN.get(dtype, ()))
    return readings


def _settled_sizes(same_output: Sequence[Expected]) -> list[int | None]:
    """An output's size on each axis, or None where it differs between input sets or has spare room of any length."""
    first = same_output[0]
    if any(output.value.ndim != first.value.ndim for output in same_output):
        return [None] * first.value.ndim
    spare_axes = {output.spare_from[0] for output in same_output if output.spare_from}
    return [
        size if axis not in spare_axes and all(output.value.shape[axis] == size for output in same_output) else None
        for axis, size in enumerate(first.value.shape)
    ]


def _leaves_sizes_open(asked: Context) -> bool:
    return asked.has_other_answers or any(option.changes_shapes for options in asked.readings for option in options)


def model_of(case: Case, expected: Evaluation, *of_later_sets: Evaluation) -> bytes:
    """The serialised model of a case, with the types and shapes of its outputs declared.

    Static inputs get static outputs, as exporters write them and as a compiler needs them ahead of time. An output's
    size then stays symbolic only if it differs between the input sets, or if the spec leaves it open.
    """
    evaluations = expected, *of_later_sets
    if not case.has_static_inputs or any(_leaves_sizes_open(one.asked) for one in evaluations):
        return to_model(case, [(output.dtype, [None] * output.value.ndim) for output in expected.outputs])
    by_output = zip(*(one.outputs for one in evaluations))
    return to_model(case, [(same_output[0].dtype, _settled_sizes(same_output)) for same_output in by_output])


def fed_back(cases: Sequence[Case], outputs: Sequence[Sequence[Array]]) -> list[Case]:
    """The steps of a decoding as they ran, each on the caches that the step before it gave."""
    return [cases[0], *(case.after(before) for case, before in zip(cases[1:], outputs)), *cases[len(outputs) + 1 :]]


def end_alike(first: Outcome, second: Outcome) -> bool:
    """Whether two runs have the same status and message, and identical outputs."""
    ends = [(outcome.status, outcome.message, len(outcome.outputs)) for outcome in (first, second)]
    return ends[0] == ends[1] and all(map(identical, first.outputs, second.outputs))


class Execution:
    """One model's run on a backend: it is loaded once, and runs each input set and then the first set again."""

    outcome: Outcome
    earlier: Sequence[Request]  # the models that had run in the process
    request: Request | None  # this model's entry in the process's history, if the process lived on

    def __init__(self, cases: Sequence[Case], backend: Runner) -> None:
        self.cases, self._backend = cases, backend
        self._expected: list[Evaluation] = []
        self._elsewhere: dict[tuple[Runner, int], Execution] = {}
        needs_sizes = cases[0].model is None and cases[0].has_static_inputs
        self.model = model_of(cases[0], *map(self.expected, range(len(cases) if needs_sizes else 1)))

    def run(self, timeout: float = math.inf) -> Self:
        self.earlier = tuple(self._backend.history)
        feeds, how = [case.feeds() for case in (*self.cases, self.cases[0])], {"observed": True}
        outcome = self._backend.run(self.model, feeds, timeout, **(how if isinstance(self.cases[0], GraphCase) else {}))
        if outcome.rewritten is not None:
            judge = RewriteJudge(self.model, partial(accepted_readings, self._backend), self._backend.spec.precision)
            outcome = judge.judged(outcome, self.cases, self.expected)
        if isinstance(self.cases[0], GraphCase):  # another graph of its pattern may do without that op
            outcome = replace(outcome, lacks_op=False)
        self.outcome = as_stated(outcome, self._backend.spec, self.cases[len(outcome.outputs) % len(self.cases)])
        if any(case.fed_back for case in self.cases[1:]):
            self.cases, self._expected = fed_back(self.cases, self.outcome.outputs), self._expected[:1]
        self.request = next(iter(self._backend.history[-1:]), None)
        for number, outputs in enumerate(self.outcome.outputs):
            size = sum(output.nbytes for output in outputs)
            if size > _SPARE_BYTES and size > _TIMES_EXPECTED * self._expected_bytes(number % len(self.cases)):
                message = f"the outputs take {size >> 20} MB, which is far more than they should"
                self.outcome = Outcome("error", self.outcome.outputs[:number], "run", message, over_limit=True)
                break
        return self

    def repeats(self, timeout: float) -> bool:
        """Runs the model again, and returns whether it ends in the very same way."""
        return self.ends_like(copy.copy(self).run(timeout))

    def ends_like(self, other: "Execution") -> bool:
        return end_alike(self.outcome, other.outcome)

    def on(self, other: Runner, attempt: int = 0) -> "Execution":
        """The execution of the same model on another build of the runtime. Each attempt but 0 gets a fresh process."""
        if (other, attempt) not in self._elsewhere:
            twin = self._elsewhere[other, attempt] = copy.copy(self)
            twin._backend, twin._elsewhere = other, {}
            if attempt:
                other.restart()
            twin.run()
        return self._elsewhere[other, attempt]

    def expected(self, number: int) -> Evaluation:
        """The oracle's outputs for input set `number`, under the spec's own reading. Evaluated only when needed."""
        for case in self.cases[len(self._expected) : number + 1]:
            self._expected.append(evaluate(case, precision=self._backend.spec.precision))
        return self._expected[number]

    def _expected_bytes(self, number: int) -> int:
        return sum(8 * output.value.size for output in self.expected(number).outputs)
