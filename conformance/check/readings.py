"""Compares one set of a backend's outputs with each reading that the op's rule accepts.

A reading is one of several right ways to compute an op. Where there are several, the formula asks a question, whose
first answer is the spec's own. An envelope is a reading that relaxes the tolerance.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import combinations

import numpy as np

from backends.oracle.core.context import Envelope, Reading, Switch
from backends.oracle.core.expected import OracleError
from backends.oracle.driver.evaluation import Evaluation, evaluate
from conformance.check.compare import BEYOND, OutputComparison, compare
from generators.case import Case
from generators.dtypes import Array

SPEC_READING = "spec"


@dataclass(frozen=True, eq=False)
class Comparison:
    """The outputs against the oracle under one choice of readings and defects."""

    evaluation: Evaluation
    outputs: list[OutputComparison]

    @property
    def switches(self) -> frozenset[Switch]:
        return self.evaluation.asked.switches

    @property
    def mismatches(self) -> list[OutputComparison]:
        return [output for output in self.outputs if output.mismatch]

    @property
    def wrong_elements(self) -> int:
        return sum(int(np.count_nonzero(output.uses > 1)) for output in self.mismatches if output.uses is not None)

    @property
    def use(self) -> float:
        return max(BEYOND if output.wrong_dtype else output.use for output in self.outputs)

    @property
    def loose(self) -> bool:
        return self.evaluation.asked.undefined or any(output.loose for output in self.outputs)

    @property
    def inconclusive(self) -> bool:
        return self.evaluation.judges_nothing or any(output.inconclusive for output in self.outputs)

    @property
    def envelopes(self) -> list[Envelope]:
        return [name for name, is_on in self.evaluation.asked.envelopes.items() if is_on]


@dataclass(eq=False)
class Readings:
    """One run's outputs, with their comparisons under the `accepted` readings."""

    case: Case
    got: Sequence[Array]
    expected: Evaluation  # the oracle's outputs under the spec's own reading, made before the backend ran
    accepted: Collection[Switch]
    precision: str | None = None
    _cache: dict[frozenset[Switch], Comparison] = field(default_factory=dict)

    def comparison(self, switches: frozenset[Switch]) -> Comparison:
        if switches in self._cache:
            return self._cache[switches]
        evaluation = self.expected
        if switches or self.expected.asked.observes:
            evaluation = evaluate(self.case, switches, dict(zip(self.case.output_positions, self.got)), self.precision)
        comparison = Comparison(evaluation, compare(evaluation.outputs, self.got))
        if all(switch in self.accepted for switch in switches):  # a diagnosis tries too many others to keep them
            self._cache[switches] = comparison
        return comparison

    def _alternatives(self, evaluation: Evaluation) -> list[Reading]:
        """The accepted readings of questions that are still answered the spec's way."""
        open_questions = (options for options, chosen in evaluation.asked.readings.items() if chosen == options[0])
        return [option for options in open_questions for option in options[1:] if option in self.accepted]

    def tight(self) -> Iterator[Comparison]:
        """The comparisons under each combination of accepted readings without an envelope, the spec's own first."""
        queue: list[frozenset[Switch]] = [frozenset()]
        for switches in queue:
            comparison = self.comparison(switches)
            yield comparison
            further = (switches | {option} for option in self._alternatives(comparison.evaluation))
            queue += [combination for combination in further if combination not in queue]

    def _envelopes(self) -> list[Envelope]:
        asked = (name for comparison in self.tight() for name in comparison.evaluation.asked.envelopes)
        return [name for name in dict.fromkeys(asked) if name in self.accepted]

    def _under(self, envelopes: Collection[Envelope]) -> Iterator[Comparison]:
        """The comparisons with all these envelopes, under each combination of the accepted readings that remain.

        An envelope can cover all the answers to a question, which the formula then no longer asks.
        """
        queue: list[frozenset[Switch]] = [frozenset()] if envelopes else []
        for switches in queue:
            try:
                comparison = self.comparison(switches.union(envelopes))
            except OracleError:  # the relaxed tolerance has overflowed, so it proves nothing
                comparison = self.comparison(switches)
            else:
                yield comparison
            further = (switches | {option} for option in self._alternatives(comparison.evaluation))
            queue += [combination for combination in further if combination not in queue]

    def wide(self) -> Iterator[Comparison]:
        """The comparisons under the accepted envelopes: each alone, and then in combinations."""
        names = self._envelopes()
        for group in (some for count in range(len(names)) for some in combinations(names, count + 1)):
            yield from self._under(group)

    def widest(self) -> Iterator[Comparison]:
        """The comparisons under all accepted envelopes at once.

        An envelope that `is_finer` leaves out the spec's own rounding, so the others are also tried without it.
        """
        names = self._envelopes()
        yield from self._under(names)
        if any(name.is_finer for name in names):
            yield from self._under([name for name in names if not name.is_finer])

    def name(self, comparison: Comparison) -> str:
        """The name of a comparison's reading.

        It mentions only envelopes, and questions with several accepted answers.
        """
        readings = comparison.evaluation.asked.readings
        chosen = [one for options, one in readings.items() if any(option in self.accepted for option in options[1:])]
        return "; ".join(dict.fromkeys(one.text for one in (*chosen, *comparison.envelopes))) or SPEC_READING

    def noise(self) -> tuple[float, float] | None:
        """The activation-quantization noise: the largest distance between readings of the activations.

        Returns the absolute distance and its share of the output's largest magnitude, or None if there is no such
        reading.
        """
        distances = []
        for option in self._alternatives(self.expected):
            if option.of_activations:
                tried = None if self.expected.asked.observes else self._cache.get(frozenset([option]))
                other = (
                    tried.evaluation if tried else evaluate(self.case, frozenset([option]), precision=self.precision)
                )
                for first, second in zip(self.expected.outputs, other.outputs):
                    if first.allowance is not None:
                        judged = np.isfinite(first.value) & np.isfinite(second.value)
                        judged &= True if first.open is None else ~first.open
                        distance = float(np.max(np.abs(first.value[judged] - second.value[judged]), initial=0))
                        largest = float(np.max(np.abs(first.value[judged]), initial=0))
                        distances.append((distance, distance / largest if largest else 0.0))
        return max(distances, default=None)
