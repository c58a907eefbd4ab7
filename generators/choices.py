"""The named choices from which a case is built.

Option 0 of each choice is its simplest. So a case is described by a seed and the few choices that are not 0,
and any of these can be reset without disturbing the others. Shrinking relies on that.
"""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import accumulate
from typing import Any, TypeAlias, TypeVar

import numpy as np
from numpy.random.bit_generator import ISeedSequence

Option = TypeVar("Option")
# From a choice's name and the running sums of its options' weights, to the option's number.
Picker: TypeAlias = Callable[[str, Sequence[float]], int]

SMALL_SIZES = (1, 2, 3, 4, 5, 6, 7, 8)
# Kernels change paths at the widths of vectors and blocks, and get their tails wrong just past them.
WIDE_SIZES = (9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 127, 128, 129, 255, 256, 257, 511, 512, 513)
# Any axis can be tiled, but a case with several long ones is slow. So one size may pass a tile if the rest are small.
TILE = 128
_LONG_SHARE = 0.045
_LEAST_STRETCHED_TILE = 8  # a lower one is a batch's, which multiplies the whole case
_LONG_VOLUME = 40 * TILE  # about the most that the sizes of such a case multiply to


@dataclass(frozen=True)
class Cut:
    """How a case stands to the larger one that a backend was too slow for."""

    share: float  # of the larger one's elements
    seconds: float  # that the larger one would take, as an estimate


@dataclass(frozen=True)
class Recipe:
    """All that is needed to build a case again."""

    op: str
    seed: int  # of the tensors' values
    picks: Mapping[str, int]  # the choices that are not at their simplest
    # How many options each choice had, long sizes aside, once the recipe has been built.
    offered: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    degrees: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # of sizes, types and values
    lengths: tuple[str, ...] = field(default=(), compare=False, repr=False)  # the choices that are Free sizes
    # The choices that are sizes, each with whether its last two options are past a tile, if the case has room.
    stretches: Mapping[str, bool] = field(default_factory=dict, compare=False, repr=False)
    resizes: bool = True  # its second input set has other lengths, if the model takes them
    sequence: tuple[int, ...] = field(default=(), compare=False, repr=False)  # all picks, in the order of their making
    graph: bool = False  # of a pattern, where the others are of a generator
    real: bool = False  # a node of a published architecture
    extents: Mapping[str, range] = field(default_factory=dict, compare=False, repr=False)  # of a real node's sizes
    steps: int = field(default=1, compare=False, repr=False)  # of decoding, which are its input sets
    name: str = field(default="", compare=False)  # the N of OP:SEED:N, if a seed drew it
    cut: Cut | None = field(default=None, compare=False, repr=False)

    @property
    def features(self) -> frozenset[str]:
        """The picks that change what the node does, rather than its sizes, types or values."""
        return frozenset(f"{name}={pick}" for name, pick in self.picks.items() if name not in self.degrees)


class Free(int):
    """A size that real models leave symbolic, such as a batch or a sequence length. Sums and products stay so."""

    def __add__(self, other: int) -> "Free":
        return Free(int(self) + other) if isinstance(other, int) else NotImplemented

    def __mul__(self, other: int) -> "Free":
        return Free(int(self) * other) if isinstance(other, int) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__


class _HashedSeed(ISeedSequence):
    """NumPy's own mixing of a seed takes longer than filling a small tensor."""

    def __init__(self, text: str) -> None:
        self._text = text

    def generate_state(self, n_words: int, dtype: Any = np.uint32) -> Any:
        dtype = np.dtype(dtype)
        return np.frombuffer(hashlib.shake_128(self._text.encode()).digest(n_words * dtype.itemsize), dtype)


@cache
def _skewed(count: int, odds: float) -> tuple[float, ...]:
    """For an ordinary option, and `count` others that share `odds`."""
    return tuple(accumulate([1.0, *(odds / count for _ in range(count))]))


@cache
def _sizes(low: int, high: int, tile: int, share: float) -> tuple[tuple[int, ...], tuple[float, ...], int]:
    """The sizes, the running sums of their weights, and how many are not long."""
    small = [n for n in SMALL_SIZES if low <= n <= high] or [low]
    wide = [n for n in WIDE_SIZES if small[-1] < n <= high]
    weights = [2 / len(small)] * len(small) + [1 / len(wide) for _ in wide]
    # A whole tile; a tail that is shorter than any vector; and one that takes each narrower vector in turn.
    long = {tile: 0.15, tile + 3: 0.45, tile + min(tile - 1, 15): 0.4} if tile else {}
    long = {size: sum(weights) * weight * share / (1 - share) for size, weight in long.items() if size > high}
    if _LEAST_STRETCHED_TILE <= tile < TILE:  # too costly to come by chance, so only a stretched case takes them
        long |= {size: 0.0 for size in (TILE + 3, TILE + 15) if size > high}
    return (*small, *wide, *long), tuple(accumulate([*weights, *long.values()])), len(weights)


def _tile_beyond(high: int) -> int:
    return max(TILE, 2 * (high - 1))


class Choices:
    def __init__(self, picker: Picker, seed: int, feature_rate: float = 1.0) -> None:
        """`feature_rate` scales the odds of each unusual choice in this case."""
        self._picker = picker
        self._feature_rate, self._degree_rate = feature_rate, min(feature_rate, 1)
        self.seed = seed
        self._picks: dict[str, int] = {}
        self._sequence: list[int] = []
        self._offered: dict[str, int] = {}
        self._degrees: set[str] = set()
        self._lengths: list[str] = []
        self._stretches: dict[str, bool] = {}
        self._volume = 1  # the product of the sizes so far
        self._has_long_size = False

    def recipe(self, op: str) -> Recipe:
        kinds = frozenset(self._degrees), tuple(self._lengths), self._stretches
        return Recipe(op, self.seed, self._picks, self._offered, *kinds, sequence=tuple(self._sequence))

    def _pick(self, name: str, options: Sequence[Option], edges: Sequence[float]) -> Option:
        if name in self._offered:
            raise ValueError(f"two choices are called {name!r}")
        count = self._offered[name] = len(options)
        if count == 1:
            return options[0]
        self._sequence.append(pick := self._picker(name, edges))
        if pick:
            self._picks[name] = pick
        return options[pick]

    def _degree(self, name: str) -> str:
        """Mark a choice as one of size, type or values."""
        self._degrees.add(name)
        return name

    def _odds(self, name: str, p: float) -> float:
        """A high rate gives more features, but no more types that runtimes lack or values that loosen a bound."""
        return (self._degree_rate if name in self._degrees else self._feature_rate) * p / (1 - p)

    def one_of(self, name: str, *options: Option) -> Option:
        """Options that are all ordinary and equally likely, simplest first."""
        return self._pick(name, options, range(1, len(options) + 1))

    def usually(self, name: str, ordinary: Option, *unusual: Option, p: float = 0.2) -> Option:
        """`p` is about the share of cases that take one of the unusual options."""
        return self._pick(name, (ordinary, *unusual), _skewed(len(unusual), self._odds(name, p)))

    def sometimes(self, name: str, p: float = 0.2) -> bool:
        return self._pick(name, (False, True), (1.0, 1.0 + self._odds(name, p)))

    def size(
        self,
        name: str,
        high: int = 8,
        *,
        low: int = 1,
        empty: bool = False,
        tile: int | None = None,
        p: float = _LONG_SHARE,
    ) -> int:
        """Small two times in three, else around a vector width up to `high`; rarely 0 if `empty` allows it.

        In a share `p` of the cases that are small so far, it is long instead: at or just past `tile`, whatever `high`.
        A `tile` of 0 keeps to `high`. That is the default for a count, which is a size whose `high` is below 16.
        """
        if tile is None:
            tile = _tile_beyond(high) if high >= 16 else 0
        self._stretches[name] = tile >= _LEAST_STRETCHED_TILE
        if self._has_long_size:
            high, tile = min(high, 4, max(_LONG_VOLUME // self._volume, 2)), 0
        if self._volume * max(tile, TILE // 2) > _LONG_VOLUME:
            tile = 0
        sizes, edges, ordinary = _sizes(low, high, tile, p)
        size = self._pick(self._degree(name), sizes, edges)
        self._offered[name] = ordinary
        self._volume *= size
        self._has_long_size |= size > sizes[ordinary - 1]
        return 0 if empty and self.sometimes(f"{name} is 0", p=0.03) else size

    def or_long(self, name: str, ordinary: int, tile: int = 32) -> int:
        """A size that was chosen in another way, or rarely a long one."""
        long = self.size(f"long {name}", 1, tile=tile, p=0.015)
        return long if long > 1 else ordinary

    def weigh(self, factor: int) -> None:
        """Count a factor of the case's size that `size` did not draw, so that a large case gets no long size too."""
        self._volume *= factor

    def length(
        self, name: str, high: int = 8, *, low: int = 1, empty: bool = False, tile: int = TILE, p: float = _LONG_SHARE
    ) -> Free:
        """A size that is symbolic when the model's shapes are."""
        self._lengths.append(name)
        return Free(self.size(name, high, low=low, empty=empty, tile=tile, p=p))

    def batch(self, high: int = 3, *, empty: bool = True, tile: int = 4) -> Free:
        return self.length("batch", high, empty=empty, tile=tile, p=0.03)

    def shape(
        self,
        name: str,
        ranks: Sequence[int] = (1, 2, 3, 4),
        last: int = 129,
        *,
        empty: bool = True,
        tile: int | None = None,
    ) -> list[int]:
        """A shape with a last axis of up to `last`, and short free axes before it. Any one of them may be long."""
        rank = self.one_of(self._degree(f"{name} rank"), *ranks)
        shape: list[int] = [self.length(f"{name} axis {-axis}", 4, p=0.03) for axis in range(rank, 1, -1)]
        shape += [self.size(f"{name} axis -1", last, tile=tile or _tile_beyond(last))] if rank else []
        if rank and empty and self.sometimes(f"{name} is empty", p=0.03):
            axis = self.one_of(f"{name} empty axis", *range(rank))
            shape[axis] = type(shape[axis])(0)
        return shape

    def broadcast_from(self, name: str, shape: Sequence[int]) -> list[int]:
        """Usually `shape` itself; else a shape that broadcasts to it, with axes of 1 or leading axes dropped."""
        if not self.sometimes(f"{name} broadcasts", p=0.4):
            return list(shape)
        kept = shape[self.one_of(f"{name} dropped axes", *range(len(shape) + 1)) :]
        return [self.one_of(f"{name} broadcast axis {axis - len(kept)}", size, 1) for axis, size in enumerate(kept)]

    def axis(self, name: str, rank: int) -> int:
        """Any axis, counted from the front or from the back."""
        axes: list[int] = [*range(-1, -rank - 1, -1), *range(rank)]
        return self.one_of(name, *axes)

    def rng(self, name: str) -> np.random.Generator:
        """For a tensor's values, which stay the same while other choices shrink."""
        return np.random.Generator(np.random.PCG64(_HashedSeed(f"{self.seed} {name}")))  # type: ignore[arg-type]
