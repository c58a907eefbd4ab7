"""Holds one set of a backend's outputs against each reading that the op's rule accepts."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from backends.oracle.core.evaluation import Evaluation, evaluate
from backends.oracle.core.expected import OracleError
from conformance.comparison import BEYOND, OutputComparison, compare
from generators.case import Case
from generators.dtypes import Array

SPEC_READING = "spec"


@dataclass(frozen=True, eq=False)
class Attempt:
    """The outputs against the oracle under one choice of readings and defects."""

    evaluation: Evaluation
    outputs: list[OutputComparison]

    @property
    def switches(self) -> frozenset[str]:
        return self.evaluation.asked.switches

    @property
    def faults(self) -> list[OutputComparison]:
        return [output for output in self.outputs if output.fault]

    @property
    def use(self) -> float:
        return max(BEYOND if output.wrong_dtype else output.use for output in self.outputs)

    @property
    def loose(self) -> bool:
        return any(output.loose for output in self.outputs)

    @property
    def envelopes(self) -> list[str]:
        return [name for name, is_on in self.evaluation.asked.envelopes.items() if is_on]


class Readings:
    def __init__(
        self,
        case: Case,
        got: Sequence[Array],
        spec: Evaluation,
        accepted: Collection[str],
        precision: str | None = None,
    ) -> None:
        """`spec` is the case's evaluation under the spec's own reading, made before the backend ran."""
        self.case, self.got, self.spec = case, got, spec
        self.accepted = accepted
        self.precision = precision
        self._attempts: dict[frozenset[str], Attempt] = {}

    def attempt(self, switches: frozenset[str]) -> Attempt:
        if switches not in self._attempts:
            evaluation = self.spec
            if switches or self.spec.asked.observes:
                by_position = dict(zip(self.case.output_positions, self.got))
                evaluation = evaluate(self.case, switches, by_position, self.precision)
            self._attempts[switches] = Attempt(evaluation, compare(evaluation.outputs, self.got))
        return self._attempts[switches]

    def _alternatives(self, evaluation: Evaluation) -> list[str]:
        """The accepted readings of questions that are still answered the spec's way."""
        open_questions = (options for options, chosen in evaluation.asked.readings.items() if chosen == options[0])
        return [option for options in open_questions for option in options[1:] if option in self.accepted]

    def tight(self, preferred: frozenset[str] = frozenset()) -> Iterator[Attempt]:
        """Under each combination of accepted readings. `preferred` comes first, as far as it applies."""
        queue = list(dict.fromkeys([preferred & set(self._alternatives(self.spec)), frozenset()]))
        for switches in queue:
            attempt = self.attempt(switches)
            yield attempt
            further = (switches | {option} for option in self._alternatives(attempt.evaluation))
            queue += [combination for combination in further if combination not in queue]

    def wide(self) -> Iterator[Attempt]:
        """Under the accepted envelopes: each alone, then all together."""
        names = [name for name in self.spec.asked.envelopes if name in self.accepted]
        for group in dict.fromkeys([*(frozenset([name]) for name in names), frozenset(names)] if names else []):
            for attempt in self.tight():
                try:
                    wide = self.attempt(attempt.switches | group)
                except OracleError:  # its bound has overflowed, so it vouches for nothing
                    continue
                yield wide

    def name(self, attempt: Attempt) -> str:
        """Only questions with several accepted answers are worth naming."""
        readings = attempt.evaluation.asked.readings
        chosen = [one for options, one in readings.items() if any(option in self.accepted for option in options[1:])]
        return "; ".join(dict.fromkeys([*chosen, *attempt.envelopes])) or SPEC_READING

    def noise(self) -> tuple[float, float] | None:
        """The activation-quantization noise: the largest distance between readings of "... activations".

        Absolute, and relative to the largest magnitude of its output.
        """
        distances = []
        for option in self._alternatives(self.spec):
            if "activations" in option:
                other = evaluate(self.case, frozenset([option]), precision=self.precision)
                for first, second in zip(self.spec.outputs, other.outputs):
                    if first.allowance is not None:
                        judged = np.isfinite(first.value) & np.isfinite(second.value)
                        judged &= True if first.open is None else ~first.open
                        distance = float(np.max(np.abs(first.value[judged] - second.value[judged]), initial=0))
                        largest = float(np.max(np.abs(first.value[judged]), initial=0))
                        distances.append((distance, distance / largest if largest else 0.0))
        return max(distances, default=None)
