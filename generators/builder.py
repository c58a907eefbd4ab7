"""What a generator writes to: a node in the making.

A generator says what is particular to its op: sizes, values, and which options go together. The dimensions
that every op has are drawn here: dtypes, defaults omitted or spelled out, how an absent input is written,
the subset of outputs, initializers against fed inputs, symbolic shapes, and how old a schema the case keeps to.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from itertools import accumulate
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from generators import values as distributions
from generators.case import Case, Input
from generators.choices import Choices, Free, Picker
from generators.dtypes import Array, DType, integer_range, is_float, is_sub_byte, largest_float
from generators.schema import CONTRIB_DOMAIN, Schema, Slot
from generators.values import Shape

SCHEMA_REVISION = "schema revision"  # a choice, whose first option is the newest
_FROM_SCHEMA: Any = object()


def _as_stored(value: Any, attribute_type: str) -> Any:
    """The value that a runtime reads back from the model."""
    if value is None:
        return None
    if attribute_type == "INT":
        return int(value)
    if attribute_type in ("FLOAT", "FLOATS"):
        return np.asarray(value, np.float32).tolist()
    if attribute_type == "INTS":
        return np.asarray(value, np.int64).tolist()
    return list(value) if attribute_type == "STRINGS" else value


class NodeBuilder(Choices):
    def __init__(
        self,
        schema: Schema,
        picker: Picker,
        seed: int,
        feature_rate: float = 1.0,
        input_set: int = 0,
        crowded: bool = False,
    ) -> None:
        """In a `crowded` case, each optional part of the schema and an unusual dtype are at least as likely as not."""
        super().__init__(picker, seed, feature_rate)
        self._input_set = input_set
        self._least_share = crowded / (1 + feature_rate)  # which that rate raises to a half
        self._least_dtype_share = crowded / 2
        self._exact = False
        self.schema = schema
        self._dtypes: dict[str, DType] = {}
        self._attributes: dict[str, Any] = {}
        self._inputs: dict[int, Input] = {}
        self._constant: dict[str, bool] = {}
        self._always_constant: set[int] = set()
        self._outputs: dict[str, bool] = {}
        self._infinities: dict[str, Sequence[float]] = {}

    # Attributes

    def attribute(self, name: str, value: Any, default: Any = _FROM_SCHEMA) -> None:
        """Set an attribute; None omits it. At its default it may be omitted or spelled out.

        Give `default` where only the schema's text states it.
        """
        stated = self.schema.attributes[name]
        if value is None:
            return
        value = _as_stored(value, stated.type)
        default = _as_stored(stated.default if default is _FROM_SCHEMA else default, stated.type)
        if stated.required or value != default or self._spells_out(name):
            self._attributes[name] = value

    def option(self, name: str, *others: Any, default: Any = _FROM_SCHEMA, p: float = 0.3) -> Any:
        """Draw and set an attribute that is usually at its default, and return its value."""
        default = self.schema.attributes[name].default if default is _FROM_SCHEMA else default
        value = self.usually(name, default, *others, p=self.share_using(name, p))
        self.attribute(name, value, default)
        return value

    # Types

    def dtype(self, name: str, *among: DTypeLike, p: float = 0.3) -> DType:
        """The dtype of an input, shared by all inputs of its type parameter. The first call draws it.

        float32 is ordinary and other floats are not; integer types are equally likely. With `among`, only
        those are drawn, and the first is the ordinary one.
        """
        slot = self.schema.input_slot(self.schema.input_position(name))
        if slot.type not in self._dtypes:
            options = [np.dtype(dtype) for dtype in among] or sorted(slot.dtypes, key=lambda d: d != np.float32)
            if among or is_float(options[0]):
                share = max(p, self._least_dtype_share) if p else 0.0
                self._dtypes[slot.type] = self.usually(self._degree(f"type {slot.type}"), *options, p=share)
            else:
                self._dtypes[slot.type] = self.one_of(self._degree(f"type {slot.type}"), *options)
        return self._dtypes[slot.type]

    # Inputs. A `weight` is ordinarily an initializer, and any other input is ordinarily fed.

    def has(self, name: str, p: float = 0.4) -> bool:
        """Whether to give an optional input."""
        return self.sometimes(f"has {name}", self.share_using(name, p))

    def input(
        self, name: str, value: ArrayLike, shape: Shape = (), *, weight: bool = False, dtype: DTypeLike | None = None
    ) -> Array:
        """Give an input these very values. `shape` serves only to tell which axes are `Free`."""
        array = np.asarray(value)
        dtype = self.dtype(name) if dtype is None else np.dtype(dtype)
        if is_float(dtype) and dtype.itemsize < 4 and array.dtype == np.float64:
            largest = largest_float(dtype)
            if not np.abs(array).max(initial=0) <= largest:
                array = np.where(np.isfinite(array), np.clip(array, -largest, largest), array)
            if dtype != np.float16:  # some releases of ml_dtypes round by way of float32, so let all do
                array = array.astype(np.float32)
        array = np.array(array, dtype, order="C")
        symbolic_axes: tuple[int, ...] = ()
        if self._shapes == "all symbolic":
            symbolic_axes = tuple(range(array.ndim))
        elif self._shapes == "symbolic":
            symbolic_axes = tuple(axis for axis, size in enumerate(shape) if isinstance(size, Free))
        self._inputs[self.schema.input_position(name)] = Input(
            name, array, self._is_constant(name, weight), symbolic_axes
        )
        if is_sub_byte(dtype):  # adapters cannot feed these
            self.keep_constant(name)
        return array

    def keep_constant(self, name: str) -> None:
        """For an input that the spec wants as an initializer."""
        self._always_constant.add(self.schema.input_position(name))

    def keep_fed(self, *names: str) -> None:
        """For a cache that is updated in place. Call it before giving the input."""
        self._constant |= dict.fromkeys(names, False)

    def floats(
        self,
        name: str,
        shape: Shape,
        scale: float = 1.0,
        *,
        weight: bool = False,
        values: Sequence[str] = distributions.ANY,
        dtype: DTypeLike | None = None,
    ) -> Array:
        """Random floats, ordinarily normal with deviation `scale`."""
        if self._exact and not {"sparse", "zeros"}.isdisjoint(values):
            step = scale and distributions.power_of_two(scale)
            exact = step * distributions.exact(self._values_rng(name, weight), shape)
            return self.input(name, exact, shape, weight=weight, dtype=dtype)
        fill = distributions.FLOATS[self._distribution(name, values)]
        drawn = fill(self._values_rng(name, weight), shape)
        return self.input(name, drawn if scale == 1 else scale * drawn, shape, weight=weight, dtype=dtype)

    def to_be_quantized(self, name: str, shape: Shape, values: Sequence[str] = distributions.ANY) -> Array:
        """Floats that the op quantizes to 8 bits over their own range. Chance would bring no exact ties there."""
        if self.sometimes(self._degree(f"{name} is at ties"), p=0.1):
            return self.input(name, distributions.at_ties(self._values_rng(name, False), shape), shape)
        return self.floats(name, shape, values=values)

    def may_be_infinite(self, *names: str, only_below: bool = False) -> None:
        """The op's result is defined for infinities in these inputs, so some cases get them in one of the inputs."""
        self._infinities |= dict.fromkeys(names, (-np.inf,) if only_below else (-np.inf, np.inf))

    def integers(
        self, name: str, shape: Shape, low: int, high: int, *, weight: bool = False, dtype: DTypeLike | None = None
    ) -> Array:
        """Random integers from `low` to `high`, both included."""
        fill = distributions.INTEGERS[self._distribution(name, tuple(distributions.INTEGERS))]
        values = fill(self._values_rng(name, weight), shape, int(low), int(high))
        return self.input(name, values, shape, weight=weight, dtype=dtype)

    def quantized(self, name: str, shape: Shape, *, weight: bool = False, dtype: DTypeLike | None = None) -> Array:
        """Random integers over the dtype's range."""
        dtype = self.dtype(name) if dtype is None else np.dtype(dtype)
        low, high = integer_range(dtype)
        # Without VNNI, products with full-range int8 weights saturate, which would hide every other fault.
        if weight and dtype == np.int8 and not self.sometimes(f"{name} has the full range"):
            low, high = -64, 63
        return self.integers(name, shape, low, high, weight=weight, dtype=dtype)

    def scales(self, name: str, shape: Shape, typical: float, *, dtype: DTypeLike | None = None) -> Array:
        """Quantization scales near `typical`. Powers of two make the arithmetic exact, and so bring ties."""
        scales = typical * self.rng(name).uniform(0.5, 1.5, shape)
        if self._exact or self._power_of_two_scales:
            scales = distributions.power_of_two(scales)
        return self.input(name, scales, shape, weight=True, dtype=dtype)

    def zero_points(self, name: str, shape: Shape, *, dtype: DTypeLike | None = None) -> Array:
        """Ordinarily near the middle of the dtype's range."""
        dtype = self.dtype(name) if dtype is None else np.dtype(dtype)
        low, high = integer_range(dtype)
        middle, spread = (low + high + 1) // 2, max((high - low) // 16, 2)
        ranges = (middle - spread, middle + spread), (middle, middle), (low, low), (high, high), (low, high)
        low, high = self.usually(self._degree(f"{name} range"), *ranges, p=0.3)
        return self.input(name, self.rng(name).integers(low, high + 1, shape), shape, weight=True, dtype=dtype)

    # Outputs. Optional ones that the generator does not mention are drawn.

    def output(self, name: str, wanted: bool) -> None:
        self._outputs[name] = wanted

    def wants(self, name: str, p: float = 0.4) -> bool:
        """Draw whether the node has an optional output."""
        if name not in self._outputs:
            self._outputs[name] = self.sometimes(f"wants {name}", self.share_using(name, p))
        return self._outputs[name]

    # Styles are drawn once for a case, so that an op with many inputs still has mostly ordinary cases.

    def exact_values(self, p: float = 0.2) -> bool:
        """Draw whether the floats from here on are a power of two times -1, 1 and mostly 0, with such scales too.

        Their sums are exact in any order and precision. In a 16-bit type, little else leaves a bound that is sharp.
        """
        self._exact = self.sometimes(self._degree("exact values"), p)
        return self._exact

    @cached_property
    def _sources(self) -> str:
        return self.usually("sources", "ordinary", "mixed", "all fed", "mixed", p=0.3)

    @cached_property
    def _shapes(self) -> str:
        return self.usually("shapes", "static", "symbolic", "all symbolic", "symbolic", p=0.35)

    @cached_property
    def _schema_revision(self) -> int:
        """The last wave of additions that the case may use. Older releases and ports refuse all that came after."""
        newest = max(self.schema.waves.values())
        return self.one_of(self._degree(SCHEMA_REVISION), *[newest] * (1 + newest // 3), *range(newest))

    def share_using(self, name: str, p: float) -> float:
        """`p` for a part of the schema: 0 if it is too new, and more if it is the newest and so least tested."""
        wave = self.schema.waves.get(name)
        if 0 < p < self._least_share:
            p = self._least_share
        if wave is None or wave < self._schema_revision:
            return p
        return max(p, min(2 * p, 0.6)) if wave == self._schema_revision else 0.0

    @cached_property
    def _share_spelled_out(self) -> float:
        """Some runtimes need each attribute named, and some trip over one that is."""
        return self.one_of(self._degree("share of defaults spelled out"), 0.0, 0.0, 0.0, 0.5, 0.95, 0.95)

    def _spells_out(self, name: str) -> bool:
        wave = self.schema.waves.get(name)  # an addition is spelled out only in its own revision, where it costs least
        share = self._share_spelled_out if wave is None or wave == self._schema_revision else 0.0
        return self._pick(f"{name} spelled out", (False, True), (1 - share, 1.0))

    def _empty_names(self, kind: str, slots: Sequence[Slot]) -> int:
        """How many of the absent `slots` at the end are written all the same."""
        if not slots:
            return 0
        counts = range(len(slots), 0, -1)
        weights = [self.share_using(slots[count - 1].name, 1.0) for count in counts]
        if not self.sometimes(f"trailing {kind} have empty names", p=0.1 * any(weights)):
            return 0
        return self._pick(self._degree(f"trailing {kind}"), counts, list(accumulate(weights)))

    @cached_property
    def _power_of_two_scales(self) -> bool:
        return self.sometimes("scales are powers of two", p=0.3)

    @cached_property
    def _unusual_values(self) -> bool:
        return self.sometimes(self._degree("unusual values"), p=0.45)

    @property
    def symbolic(self) -> bool:
        """Whether the model leaves its free sizes symbolic."""
        return self._shapes != "static"

    def _is_constant(self, name: str, weight: bool) -> bool:
        if name not in self._constant:
            changed = self._sources == "mixed" and self.sometimes(f"{name} changes source", p=0.35)
            self._constant[name] = (weight and self._sources != "all fed") != changed
        return self._constant[name]

    def _values_rng(self, name: str, weight: bool) -> np.random.Generator:
        """Fed inputs differ between the input sets of a model."""
        stays = self._is_constant(name, weight) or not self._input_set
        return self.rng(name if stays else f"{name} in set {self._input_set}")

    def _distribution(self, name: str, among: Sequence[str]) -> str:
        return self.usually(self._degree(f"{name} values"), *among, p=0.6) if self._unusual_values else among[0]

    def _finished_inputs(self) -> tuple[Input | None, ...]:
        inputs = dict(sorted(self._inputs.items()))
        for position in self._always_constant:
            inputs[position] = replace(inputs[position], constant=True)
        feedable = [position for position in inputs if position not in self._always_constant]
        if feedable and all(given.constant for given in inputs.values()):  # the op would be folded away
            inputs[feedable[0]] = replace(inputs[feedable[0]], constant=False)
        count = max(inputs) + 1
        count += self._empty_names("inputs", self.schema.inputs[count:])
        return tuple(inputs.get(position) for position in range(count))

    def _finished_outputs(self) -> tuple[str, ...]:
        slots = self.schema.outputs
        wanted = [not slot.optional or self.wants(slot.name) for slot in slots]
        wanted[0] |= not any(wanted)
        taken = {given.name for given in self._inputs.values()}
        names = [(f"{s.name}_out" if s.name in taken else s.name) if kept else "" for s, kept in zip(slots, wanted)]
        count = max(position for position, name in enumerate(names) if name) + 1
        return tuple(names[: count + self._empty_names("outputs", slots[count:])])

    def _with_infinities(self, inputs: tuple[Input | None, ...]) -> tuple[Input | None, ...]:
        names = [given.name for given in inputs if given and given.name in self._infinities]
        if not names or not (name := self.usually(self._degree("infinite input"), "", *names, p=0.08)):
            return inputs

        def changed(given: Input) -> Input:
            rng = self.rng(f"infinities in set {0 if given.constant else self._input_set}")
            return replace(given, value=distributions.sprinkled(rng, given.value, self._infinities[name]))

        return tuple(changed(given) if given and given.name == name else given for given in inputs)

    def finish(self) -> Case:
        inputs, outputs = self._finished_inputs(), self._finished_outputs()
        # An old opset lacks `allowzero`, so the ops of the default domain get none.
        consumer = self.schema.domain == CONTRIB_DOMAIN and bool(outputs[0]) and self.sometimes("consumer", p=0.08)
        inputs = self._with_infinities(inputs)  # the last choice, so a spelled-out name without it keeps its case
        return Case(self.schema.op, self._attributes, inputs, outputs, consumer=consumer)
