"""What the form of a real node writes to."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import accumulate
from typing import Any

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import Free, Picker, Recipe
from generators.dtypes import Array
from generators.schema import Schema, Slot
from generators.values import Shape

_OUTLIERS, _OUTLIER_FACTOR = 0.002, 40.0  # the share of channels, and how much larger they are
_EXACT_TERMS = 48  # that are not 0 in a row, so that even a folded zero point of 8 keeps sums below 2048
_WIDE, _WIDE_SHARE = 1024, 0.9  # small cases stay below this size, so most real ones must pass it
VOCABULARY_ROWS = 5000  # A vocabulary is cut to this many rows, to keep a case within seconds.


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
        self._written_inputs = 0
        self.cuts: dict[int, int] = {}  # the published size behind each that was cut

    def extent(self, name: str, real: int, unit: int = 1, least: int | None = None) -> int:
        """A size that is `real` when it is drawn. Shrinking lowers it by `unit`s, down to `least` or one `unit`."""
        sizes = range(real, min(real, unit if least is None else least) - 1, -unit)[::-1]
        self._extents[name] = sizes
        return self._pick(self._degree(name), sizes, _only_the_last(len(sizes)))

    def cut(self, name: str, published: int, most: int) -> int:
        """An extent that the model declares, and that would cost too much in full."""
        self.cuts[min(published, most)] = published
        return self.extent(name, min(published, most))

    def vocabulary(self, published: int) -> int:
        return self.cut("vocabulary", published, VOCABULARY_ROWS)

    def layer(self, *layers: Sequence[int]) -> Sequence[int]:
        """The sizes of one of an architecture's layers. Those with a wide one come most often."""
        wide = [max(sizes) > _WIDE for sizes in layers]
        weights = [(_WIDE_SHARE if one else 1 - _WIDE_SHARE) / wide.count(one) for one in wide]
        return self._pick("layer", layers, list(accumulate(weights)))

    def size_of(self, name: str, *sizes: int) -> int:
        """One of a few sizes that are too small to be extents."""
        return self.one_of(self._degree(name), *sizes)

    def sequences(self, tokens: int, longest: int | None = None) -> tuple[Free, Free]:
        """A batch and its length, which together have at most `tokens`. The length is odd, to leave a tail."""
        batch = self.size_of("batch", 1, 1, 2)
        length = max(min(tokens // batch, longest or tokens), 3)
        return Free(batch), Free(self.extent("tokens", (length - 1) | 1))

    def prompt_or_token(self, tokens: int) -> tuple[Free, Free]:
        return self.sequences(tokens) if self.size_of("is a prompt", 0, 1, 1) else (Free(1), Free(1))

    def precision(self, name: str) -> None:
        """Models ship as float32 for processors, and as float16 for the rest."""
        self.dtype(name, np.float32, np.float16, p=0.4)

    def attributes(self, **values: Any) -> None:
        for name, value in values.items():
            self.attribute(name, value)

    def writes_inputs(self, count: int) -> None:
        """The exporter writes empty names for the absent ones of this many inputs, even at the end."""
        self._written_inputs = count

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

    def activations(self, name: str, shape: Shape, scale: float = 1.0, *, axis: int = -1) -> Array:
        """Fed floats, whose `axis` holds the channels. The same few of those are outliers in every token."""
        rng, channels = self._values_rng(name, False), shape[axis]
        if self.values == "exact":
            signs = rng.choice(np.array([-1, 1], np.float32), shape)
            values = np.where(rng.random(shape, np.float32) < _EXACT_TERMS / channels, signs, np.float32(0))
            values.swapaxes(axis, -1)[..., -1] = 1  # where tails go wrong
            return self.input(name, values, shape)
        values = rng.standard_normal(shape, np.float32) * np.float32(scale)
        if self.values == "outliers":
            values.swapaxes(axis, -1)[..., self.rng(f"{name} outliers").random(channels) < _OUTLIERS] *= _OUTLIER_FACTOR
        return self.input(name, values, shape)

    def cache(self, name: str, shape: Shape, scale: float = 1.0) -> None:
        """A past, which each later step takes from the one before."""
        if self._input_set:
            self.input(name, np.zeros(shape, self.dtype(name)), shape)
        else:
            self.activations(name, shape, scale)

    def packed(self, name: str, shape: Shape) -> None:
        """Weights of any number of bits."""
        self.input(name, self.rng(name).integers(0, 256, shape, np.uint8), weight=True, dtype=np.uint8)

    def block_scales(self, name: str, shape: Shape, bits: int, *, signed: bool) -> None:
        """For weights near 0.02. Symmetric quantizers give a block's scale the sign of its largest weight."""
        rng = self.rng(name)
        spread = rng.random(shape, np.float32) + np.float32(0.5)
        scales = (np.ceil(spread) / 16 if self.values == "exact" else spread * 0.07) / 2**bits
        self.input(name, np.where(rng.random(shape, np.float32) < 0.5 * signed, -scales, scales), weight=True)

    def norm(self, width: int, gamma: str = "gamma", beta: str | None = "beta") -> None:
        self.weights(gamma, [width], 0.3, mean=1.0)
        if beta:
            self.weights(beta, [width], 0.1)

    def int8_weights(self, name: str, scale: str, zero_point: str, shape: Shape, channels: Shape) -> Array:
        """Symmetric, and near 0.02. `channels` is the shape of the scales, which are returned."""
        self.quantized(name, shape, weight=True, dtype=np.int8)
        self.input(zero_point, np.zeros(channels, np.int8), weight=True, dtype=np.int8)
        return self.input(scale, self.rng(scale).uniform(0.5, 1.5, channels) / 2048, weight=True, dtype=np.float32)

    def weights(self, name: str, shape: Shape, scale: float = 0.02, mean: float = 0.0) -> Array:
        if self.values == "exact":
            return self.input(name, self.rng(name).integers(-1, 2, shape, np.int8), weight=True)
        values = self.rng(name).standard_normal(shape, np.float32) * np.float32(scale) + np.float32(mean)
        return self.input(name, values, weight=True)

    def wants(self, name: str, p: float = 0.4) -> bool:
        return self._outputs.setdefault(name, False)

    def _spells_out(self, name: str) -> bool:
        return True

    def _empty_names(self, kind: str, slots: Sequence[Slot]) -> int:
        return max(0, self._written_inputs - len(self.schema.inputs) + len(slots)) if kind == "inputs" else 0

    def recipe(self, op: str) -> Recipe:
        return replace(super().recipe(op), real=True, extents=self._extents, steps=self._steps)

    def finish(self) -> Case:
        case, names = super().finish(), [slot.name for slot in self.schema.outputs]
        positions = {
            past: case.output_positions.index(names.index(present)) for past, present in self._fed_back.items()
        }
        return replace(case, fed_back=positions if self._input_set else {})
