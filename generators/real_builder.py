"""What the form of a real node writes to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
from numpy.typing import DTypeLike

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import Picker, Recipe
from generators.dtypes import Array
from generators.schema import Schema, Slot
from generators.values import Shape

_OUTLIERS, _OUTLIER_FACTOR = 0.002, 40.0  # the share of channels, and how much larger they are
_EXACT_TERMS = 48  # that are not 0 in a row, so that even a folded zero point of 8 keeps sums below 2048


@cache
def _only_the_last(count: int) -> tuple[float, ...]:
    return (*[0.0] * (count - 1), 1.0)


class RealBuilder(NodeBuilder):
    """Weights are initializers, each attribute that is set is written, and no output comes unasked."""

    can_be_exact = False  # set it first, in a form whose weights then are whole multiples of a power of two

    def __init__(self, schema: Schema, picker: Picker, seed: int, input_set: int = 0) -> None:
        super().__init__(schema, picker, seed, 1.0, input_set)
        self._sources, self._shapes, self._unusual_values = "ordinary", "symbolic", False
        self._schema_revision = max(schema.waves.values(), default=0)
        self._extents: dict[str, range] = {}
        self._steps = 1
        self._fed_back: dict[str, str] = {}

    def extent(self, name: str, real: int, unit: int = 1, least: int | None = None) -> int:
        """A size that is `real` when it is drawn. Shrinking lowers it by `unit`s, down to `least` or one `unit`."""
        self._extents[name] = sizes = range(real, (unit if least is None else least) - 1, -unit)[::-1] or range(
            real, real + 1
        )
        return self._pick(self._degree(name), sizes, _only_the_last(len(sizes)))

    def step(self, steps: int, **fed_back: str) -> int:
        """Decode this many steps in one session, and return which one is being built.

        From the second on, each named input takes the named output of the step before. Give it zeros of that shape.
        """
        self._steps, self._fed_back = steps, fed_back
        return self._input_set

    @cached_property
    def values(self) -> str:
        """`exact` ones are -1, 1 and mostly 0. Their sums with whole weights are exact in any order and precision."""
        return self.one_of(self._degree("values"), "normal", "outliers", "outliers", *["exact"] * self.can_be_exact)

    def activations(self, name: str, shape: Shape, scale: float = 1.0, *, dtype: DTypeLike | None = None) -> Array:
        """Fed floats, whose last axis holds the channels. The same few of those are outliers in every token."""
        rng, channels = self._values_rng(name, False), shape[-1]
        if self.values == "exact":
            values = rng.choice(np.array([-1, 1], np.float32), shape) * (
                rng.random(shape, np.float32) < _EXACT_TERMS / channels
            )
            values[..., -1] = 1  # where tails go wrong
            return self.input(name, values, shape, dtype=dtype)
        values = rng.standard_normal(shape, np.float32) * np.float32(scale)
        if self.values == "outliers":
            values[..., self.rng(f"{name} outliers").random(channels) < _OUTLIERS] *= _OUTLIER_FACTOR
        return self.input(name, values, shape, dtype=dtype)

    def weights(
        self, name: str, shape: Shape, scale: float, mean: float = 0.0, *, dtype: DTypeLike | None = None
    ) -> Array:
        if self.values == "exact":
            return self.input(name, self.rng(name).integers(-1, 2, shape, np.int8), weight=True, dtype=dtype)
        values = self.rng(name).standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean)
        return self.input(name, values, weight=True, dtype=dtype)

    def wants(self, name: str, p: float = 0.4) -> bool:
        return self._outputs.setdefault(name, False)

    def _spells_out(self, name: str) -> bool:
        return True

    def _empty_names(self, kind: str, slots: Sequence[Slot]) -> int:
        return 0

    def recipe(self, op: str) -> Recipe:
        return replace(super().recipe(op), real=True, extents=self._extents, steps=self._steps)

    def finish(self) -> Case:
        case, names = super().finish(), [slot.name for slot in self.schema.outputs]
        positions = {
            past: case.output_positions.index(names.index(present)) for past, present in self._fed_back.items()
        }
        return replace(case, fed_back=positions if self._input_set else {})
