"""A model on its way to a verdict: built beside its expected outputs, and then run."""

from collections.abc import Sequence
from typing import Protocol

from backends.oracle.core.evaluation import Evaluation, evaluate
from backends.process import Outcome
from backends.specs import BackendSpec
from generators.case import Case
from generators.dtypes import Array
from generators.model import to_model

# Outputs beyond this are dropped, since triage holds those of hundreds of runs at once.
_SPARE_BYTES, _TIMES_EXPECTED = 4 << 20, 4


class Runner(Protocol):
    spec: BackendSpec

    def run(self, model: bytes, input_sets: Sequence[dict[str, Array]]) -> Outcome: ...


def model_of(case: Case, spec: Evaluation) -> bytes:
    return to_model(case, [(output.dtype, output.value.ndim) for output in spec.outputs])


class Trial:
    """The input sets of one model. The first runs again at the end."""

    outcome: Outcome

    def __init__(self, cases: Sequence[Case], backend: Runner) -> None:
        self.cases, self._backend = cases, backend
        self.specs = [evaluate(cases[0], precision=backend.spec.precision)]  # under the spec's own reading
        self.model = model_of(cases[0], self.specs[0])

    def run(self) -> "Trial":
        feeds = [case.feeds() for case in self.cases]
        self.outcome = self._backend.run(self.model, [*feeds, self.cases[0].feeds()])
        for number, outputs in enumerate(self.outcome.outputs):
            size = sum(output.nbytes for output in outputs)
            if size > _SPARE_BYTES and size > _TIMES_EXPECTED * self._expected_bytes(number % len(self.cases)):
                message = f"the outputs take {size >> 20} MB, which is far more than they should"
                kept = self.outcome.outputs[:number]
                self.outcome = Outcome("error", kept, "run", message, over_limit=True)
                break
        return self

    def spec(self, number: int) -> Evaluation:
        """Later input sets are evaluated only if the backend gets that far."""
        for case in self.cases[len(self.specs) : number + 1]:
            self.specs.append(evaluate(case, precision=self._backend.spec.precision))
        return self.specs[number]

    def _expected_bytes(self, number: int) -> int:
        return sum(8 * output.value.size for output in self.spec(number).outputs)
