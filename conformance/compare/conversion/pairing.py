"""Pairs a converted model's inner values with its original's, and judges the region that ends at each pair.

The model runs on the reference. Wherever it reaches a value that the original has too, it goes on with the original's.
So each region gets the right inputs, its error is its own, and a renamed value is still near enough to be recognised.

Quantized codes count as the numbers that they stand for. Values in another layout, such as channels last, get no pair,
and neither do those within a Loop or a Scan. Their region is larger then, and its tolerance wider.
"""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from conformance.compare.conversion.codes import recast
from conformance.compare.conversion.guesses import Guesser
from conformance.compare.conversion.regions import Judged, Region, RegionJudge, Results
from conformance.compare.conversion.sides import Original, Side
from conformance.compare.distance import NO_GAP
from conformance.compare.shelf import Shelf
from conformance.models.nodes import WRAPPERS
from generators.dtypes import Array, is_float

_FURTHEST_PAIR = 0.5  # a value is paired by its elements only below this relative distance
_EXACT = 1e-4  # the relative distance up to which two values count as the same
_LEAST_ELEMENTS = 8  # a smaller tensor is paired by its elements only if they are the same
_MOST_UNPAIRED = 5  # computing nodes in a row. After more, the model has probably parted from its original


class Pairing:
    def __init__(
        self, model: Side, original: Original, inputs: Mapping[str, str], outputs: Mapping[str, str], banned: set[str]
    ) -> None:
        """Runs the model and pairs its values. `inputs` and `outputs` are paired from the start, `banned` never."""
        self.model, self.original, self.outputs, self._banned = model, original, outputs, banned
        self.pairs = {own: theirs for own, theirs in inputs.items() if own in model.right.inputs}
        self.judge = RegionJudge(model, original, self.pairs)
        self.regions: list[Region] = []  # in the order in which they ran
        self.misnamed: set[str] = set()  # values that are not what the original has under their name
        self.guessed: set[str] = set()  # values that neither a name nor their elements have paired
        self._results = Shelf(model.right.reference.model.path.parent)
        self._names: Counter[str] = Counter()  # how often a name has been "kept" for the same value, or "reused"
        self._unpaired: dict[str, int] = {}  # by each value so far, the computing nodes since the last pair
        for name, value in model.right.inputs.items():
            model.values.put(name, value)
        model.right.reference.run(model.right.inputs, model.layout.outputs, model.layout.whole().graph, self._reached)

    def results(self, region: Region) -> Results:
        """The results of a region and of the original's nodes. They are kept only for a region with an error."""
        return Results(*(self._results.get(f"{part} {region.name}") for part in ("expected", "got")))

    def close(self) -> None:
        self._results.clear()
        self.model.values.clear()

    @property
    def _names_are_kept(self) -> bool:
        """Whether a name still means the same value. A tool that numbers its values anew gives old names to others."""
        return self._names["reused"] <= 3 + 2 * self._names["kept"]

    def _is_still_to_come(self, original_name: str) -> bool:
        return (
            self._names_are_kept and original_name in self.model.layout.makers and original_name not in self._unpaired
        )

    def _is_dequantized_at_once(self, name: str) -> bool:
        """Whether a QuantizeLinear makes the value and only DequantizeLinear reads it. The two are then one region."""
        layout = self.model.layout
        readers = {layout.nodes[number].op_type for number in layout.readers.get(name, ())}
        return layout.nodes[layout.makers[name]].op_type == "QuantizeLinear" and readers == {"DequantizeLinear"}

    def _by_name(self, name: str, value: Array) -> Judged | None:
        theirs = self.original.values.get(name)
        if theirs is None or theirs.ndim != value.ndim:
            return None
        are_numbers = is_float(value.dtype) or name in self.model.codings
        if are_numbers != (is_float(theirs.dtype) or name in self.original.codings) or value.dtype.kind == "O":
            return None
        judged = self.judge.judge(name, name, self.pairs.__contains__, value)
        # Rounding can change a size, as that of a NonZero. Otherwise another shape is another layout, and no pair.
        return judged if judged and (theirs.shape == value.shape or not judged[0].is_wrong) else None

    def _candidates(self, name: str, value: Array) -> list[tuple[str, float]]:
        """The original's values that this value could be, the nearest first, with their distances."""
        coding = self.model.codings.get(name)
        if not coding and not is_float(value.dtype):
            return []
        numbers = coding.decoded(value) if coding else value
        ranking = self.original.most_like(numbers, self.judge.limits(name), set(self.pairs.values()))
        # A product without its bias is near the one with it, which the next node then gives under its old name.
        if ranking and _EXACT < ranking[0][1] < _FURTHEST_PAIR and self._is_still_to_come(ranking[0][0]):
            return []
        return [(one, distance) for one, distance in ranking if distance <= _EXACT or not self._is_still_to_come(one)]

    def _by_value(self, name: str, value: Array, candidates: Sequence[tuple[str, float]]) -> Judged | None:
        nearest, distance = candidates[0] if candidates else ("", math.inf)
        if nearest == name or distance >= _FURTHEST_PAIR:
            return None
        # A tensor of zeros or ones is like any other, and a small one can be near another by chance.
        if (value == value.flat[0]).all() or (distance > _EXACT and value.size < _LEAST_ELEMENTS):
            return None
        judged = self.judge.judge(name, nearest, self.pairs.__contains__, value)
        return judged if judged and not judged[0].is_wrong else None

    def _guessed(self, name: str, value: Array, candidates: Sequence[tuple[str, float]]) -> Judged | None:
        is_lost = self._unpaired[name] > _MOST_UNPAIRED
        if not (guess := Guesser(self.model, self.original, self.pairs, self.judge).guess(name, candidates, is_lost)):
            return None
        self.guessed.add(name)
        return self.judge.judge(name, guess, self.pairs.__contains__, value)

    def _paired(self, name: str, value: Array) -> Judged | None:
        if self.outputs.get(name, "") in self.original.values:
            return self.judge.judge(name, self.outputs[name], self.pairs.__contains__, value)
        if name in self._banned or self._is_dequantized_at_once(name):
            return None
        by_name = self._by_name(name, value)
        if by_name and not by_name[0].is_wrong:
            self._names["kept"] += 1
            return by_name
        candidates = self._candidates(name, value)
        if by_value := self._by_value(name, value, candidates):
            if by_name:
                self._names["reused"] += 1
                self.misnamed.add(name)
            return by_value
        return by_name if by_name and self._names_are_kept else self._guessed(name, value, candidates)

    def _reached(self, name: str, value: Any) -> Any:
        """Pairs and judges a value that the model has just computed, and returns the value with which it goes on."""
        model, original = self.model, self.original
        if not model.is_inner(name, value):
            return value
        maker = model.layout.makers[name]
        self._unpaired[name] = max((self._unpaired.get(one, 0) for one in model.layout.reads[maker]), default=0)
        if model.layout.nodes[maker].op_type not in WRAPPERS and is_float(value.dtype):
            self._unpaired[name] += 1
        if not (judged := self._paired(name, value)):
            return value
        region, results = judged
        if region.found != NO_GAP or region.clipped != NO_GAP:
            self._results.put(f"expected {name}", results.expected)
            self._results.put(f"got {name}", results.got)
        if (theirs := original.values.get(region.original_name)).shape == value.shape or not region.is_wrong:
            held = recast(theirs, original.codings.get(region.original_name), value.dtype, model.codings.get(name))
            # What the model's type cannot hold stays as the model has it, be that a mask or an overflow.
            value = (
                np.where(np.isfinite(held), held, value)
                if is_float(value.dtype) and held.shape == value.shape
                else held
            )
        self.regions.append(region)
        self.pairs[name], self._unpaired[name] = region.original_name, 0
        model.values.put(name, value)
        return value
