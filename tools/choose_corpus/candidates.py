"""The cases among which the corpus of an op is chosen. Their costly properties are computed only when needed."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from random import Random

import numpy as np
from msgspec import structs

from conformance.case_folders import allowance_around_stored
from conformance.check.readings import SPEC_READING
from conformance.corpus.case import CorpusCase, Unfit
from conformance.corpus.chosen import Chosen
from conformance.known.entries import KnownFinding
from generators.case import Case
from generators.choices import Recipe
from generators.drawing import draw_further, draw_profile, draw_real
from generators.dtypes import DType, is_float, name_of
from generators.real import forms_of
from generators.recipes import build
from generators.traits import Traits, traits
from tools.choose_corpus.runtimes import BACKENDS, Trial, runtime

SEED = 1000  # no benchmark or default run uses it
_DRAWS, _REAL_DRAWS, _CUTS = 1200, 12, 15
_MOST_BYTES, _MOST_REAL_BYTES = 120_000, 700_000  # of the inputs
# The flat tolerance of a sharp case is at most this many times a typical element's own allowance.
_BLUNTEST = 4
_WIDEST = 0.05  # no case's tolerance is a larger share of a typical element
_ORDINARY_TYPES = {"float32", "float16", "int8", "uint8", "int32", "int64", "bool", "string"}


def _usual_types(allowed: Sequence[DType], is_first: bool) -> set[str]:
    """The ordinary ones of an input's `allowed` types.

    The first input decides the type of a kernel. All runtimes have float32, so beside it float16 is not usual there.
    """
    names = set(map(name_of, allowed))
    usual = names & _ORDINARY_TYPES - ({"float16"} if is_first and "float32" in names else set())
    return usual or names


class Candidate:
    def __init__(self, chosen: Chosen, case: Case, recipe: Recipe | None = None) -> None:
        self.chosen, self.drawn, self._recipe = chosen, case, recipe
        features = recipe.features if recipe else ()
        self.features = frozenset(one for one in features if not one.startswith(("consumer=", "shapes=")))
        # Each size that the generator chose, from 0 for its least to 1 for its largest ordinary one.
        self.sizes = {
            name: recipe.picks.get(name, 0) / (recipe.offered[name] - 1)
            for name in (recipe.stretches if recipe else ())
            if recipe and recipe.offered[name] > 1
        }
        self.input_bytes = sum(given.value.nbytes for given in case.inputs if given)
        self._trials: dict[str, Trial] = {}

    @cached_property
    def traits(self) -> Traits:
        return traits(self.drawn)

    @cached_property
    def fit(self) -> CorpusCase | None:
        try:
            return CorpusCase(self.drawn)
        except Unfit:
            return None

    @property
    def corpus_case(self) -> CorpusCase:
        assert self.fit
        return self.fit

    @cached_property
    def bytes(self) -> int:
        return sum(map(len, self.corpus_case.files.values()))

    @cached_property
    def has_ordinary_form(self) -> bool:
        """Whether the case has nothing that a young implementation may well refuse, such as a rare type."""
        found, schema = self.traits, self.drawn.schema
        has_rare_type = any(
            name_of(given.value.dtype) not in _usual_types(schema.input_slot(position).dtypes, is_first=not position)
            for position, given in enumerate(self.drawn.inputs)
            if given
        )
        is_extreme = found["empty"] == "yes" or bool({"not finite", "beyond int32"} & set(found.values()))
        ends_in_empty_names = self.drawn.inputs[-1] is None or not self.drawn.outputs[-1]
        return not (has_rare_type or is_extreme or ends_in_empty_names or self.drawn.consumer)

    @cached_property
    def _tolerances(self) -> list[tuple[float, float]]:
        """For each float output, its mean flat tolerance over the mean derived one, and over its mean magnitude."""
        found = []
        for answer in self.corpus_case.answers.values():
            for output, stored in zip(answer.evaluation.outputs, answer.outputs):
                if is_float(output.dtype) and np.isfinite(output.value).any():
                    finite = np.isfinite(output.value)
                    size, own = np.abs(stored.astype(float))[finite], allowance_around_stored(output)[finite]
                    flat = float(np.mean(answer.flat.atol + answer.flat.rtol * size))
                    found.append((flat / own.mean() if own.any() else 0, flat / size.mean() if size.any() else flat))
        return found

    @property
    def is_tight(self) -> bool:
        return all(share <= _WIDEST for _, share in self._tolerances)

    @property
    def is_sharp(self) -> bool:
        return self.is_tight and all(times <= _BLUNTEST for times, _ in self._tolerances)

    @cached_property
    def is_telling(self) -> bool:
        """Whether the first output is more than one value over and over, which many a wrong kernel would give too."""
        first = self.corpus_case.spec.outputs[0]
        return bool(first.any() if first.size == 1 else (first != first.flat[0]).any() if first.size else False)

    def trial(self, backend: str) -> Trial:
        if backend not in self._trials:
            self._trials[backend] = runtime(backend).trial(self.corpus_case)
        return self._trials[backend]

    def passes_on(self, backend: str) -> bool:
        """Whether the backend passes the case for certain, or does not have the op at all."""
        trial = self.trial(backend)
        return trial.lacks_op or bool(trial.reading and not trial.may_show and not trial.unexplained)

    def quantizes_on(self, backend: str) -> bool:
        """Whether the backend passes it only by a reading of the activations that is not the spec's."""
        answers = self.fit.answers if self.fit else {}
        names = [name for name, one in answers.items() if any(s.of_activations for s in one.evaluation.asked.switches)]
        return bool(names) and self.trial(backend).reading in names

    @property
    def is_explained(self) -> bool:
        """Whether each runtime passes or refuses the case, or fails it by a known finding."""
        return not any(self.trial(backend).unexplained for backend in BACKENDS)

    @property
    def is_harmless(self) -> bool:
        return self.is_explained and not any(self.trial(backend).kills for backend in BACKENDS)

    @property
    def is_common(self) -> bool:
        """Whether any implementation should take the case.

        OpenVINO's refusal makes it rare, but its known fault does not.
        """
        is_filled = self.is_telling and all(output.size for output in self.corpus_case.spec.outputs)
        if not (self.has_ordinary_form and is_filled and self.passes_on("ort") and self.passes_on("ort-default")):
            return False
        trial = self.trial("openvino")
        return self.is_harmless and (trial.lacks_op or not trial.refused)

    def smaller_ones(self) -> list["Candidate"]:
        """Copies of the case with one choice reduced, smallest first.

        Sizes stay above 1, so that strides still matter.
        """
        recipe, found = self._recipe, []
        assert recipe
        for name, pick in recipe.picks.items():
            for lower in {1, pick // 2, pick - 2} & {*range(1, pick)}:
                found.append(of_recipe(*build(replace(recipe, picks={**recipe.picks, name: lower}))))
        return sorted(
            (one for one in found if one.input_bytes < 0.8 * self.input_bytes), key=lambda one: one.input_bytes
        )

    def unexplained(self) -> list[str]:
        return [f"on {name}, {trial.unexplained}" for name, trial in self._trials.items() if trial.unexplained]

    def recorded(self) -> Chosen:
        trials = [(name, self.trial(backend)) for backend, name in BACKENDS.items()]
        return structs.replace(
            self.chosen,
            id=self.corpus_case.id,
            common=self.is_common,
            known=sorted({fault for trial in self._trials.values() for fault in trial.shows | trial.may_show}),
            refused_by=sorted({name for name, trial in trials if trial.refused}),
            readings={name: trial.reading for name, trial in trials if trial.reading not in (None, SPEC_READING)},
        )


def of_recipe(recipe: Recipe, case: Case) -> Candidate:
    picks = {name: pick for name, pick in recipe.picks.items() if name != "consumer"}
    chosen = Chosen(recipe.op, seed=recipe.seed, picks=picks, real=recipe.real)
    return Candidate(chosen, replace(case, consumer=False), recipe)


def chosen_before(chosen: Chosen, known: Mapping[str, KnownFinding]) -> Candidate:
    if chosen.witness:
        return Candidate(chosen, chosen.case(known))
    return of_recipe(*build(Recipe(chosen.op, chosen.seed, chosen.picks, real=chosen.real)))


def small_ones(op: str) -> list[Candidate]:
    drawn = (of_recipe(*one) for one in draw_profile("small", op, SEED, _DRAWS))
    return [one for one in drawn if one.input_bytes <= _MOST_BYTES]


def within_trigger(entry: KnownFinding, count: int) -> Iterator[Candidate]:
    subsets = [tuple({**table, "shapes": ("static",)}.items()) for table in entry.traits]
    return (of_recipe(*one) for one in draw_further(entry.op[0], SEED, count, subsets))


def _cut(recipe: Recipe, random: Random) -> Recipe:
    """A real node's recipe with each size made small, or just past 1,024, where kernels begin to split an axis."""
    picks = dict(recipe.picks)
    for name, sizes in recipe.extents.items():
        least = 1024 if random.random() < 0.3 else 2 ** random.uniform(0, 9)
        picks[name] = next((pick for pick, size in enumerate(sizes) if size > least), len(sizes) - 1)
    return replace(recipe, picks=picks)


def real_ones(op: str) -> list[Candidate]:
    """Nodes of published architectures, cut down so that they fit, from the smallest on."""
    found = {}
    for number in range(_REAL_DRAWS if forms_of(op) else 0):
        recipe, random = draw_real(op, SEED, number)[0], Random(f"{op} {number}")
        for cut in {repr(one): one for one in (_cut(recipe, random) for _ in range(_CUTS))}.values():
            candidate = of_recipe(*build(cut))
            if candidate.input_bytes <= _MOST_REAL_BYTES:
                found[repr(candidate.chosen)] = candidate
    return sorted(found.values(), key=lambda one: one.input_bytes)
