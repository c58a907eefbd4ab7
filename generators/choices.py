"""The named choices from which a case is built.

Option 0 of each choice is its simplest. So a case is described by a seed and the few choices that are not 0,
and any of these can be reset without disturbing the others. Shrinking relies on that.
"""

import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias, TypeVar

import numpy as np

Option = TypeVar("Option")
Picker: TypeAlias = Callable[[str, Sequence[float]], int]

SMALL_SIZES = (1, 2, 3, 4, 5, 6, 7, 8)
# Kernels change paths at the widths of vectors and blocks, and get their tails wrong just past them.
WIDE_SIZES = (9, 12, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 100, 127, 128, 129, 255, 256, 257, 511, 512, 513)


@dataclass(frozen=True)
class Recipe:
    """All that is needed to build a case again."""

    op: str
    seed: int  # of the tensors' values
    picks: Mapping[str, int]  # the choices that are not at their simplest
    # How many options each choice had, once the recipe has been built.
    offered: Mapping[str, int] = field(default_factory=dict, compare=False, repr=False)
    degrees: frozenset[str] = field(default=frozenset(), compare=False, repr=False)  # of sizes, types and values
    lengths: tuple[str, ...] = field(default=(), compare=False, repr=False)  # the choices that are Free sizes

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


class Choices:
    def __init__(self, picker: Picker, seed: int, boldness: float = 1.0) -> None:
        """`boldness` scales the odds of each unusual choice in this case."""
        self._picker = picker
        self._boldness = boldness
        self.seed = seed
        self._picks: dict[str, int] = {}
        self._offered: dict[str, int] = {}
        self._degrees: set[str] = set()
        self._lengths: list[str] = []

    def recipe(self, op: str) -> Recipe:
        picks = {name: pick for name, pick in self._picks.items() if pick}
        return Recipe(op, self.seed, picks, self._offered, frozenset(self._degrees), tuple(self._lengths))

    def _pick(self, name: str, options: Sequence[Option], weights: Sequence[float]) -> Option:
        if name in self._picks:
            raise ValueError(f"two choices are called {name!r}")
        self._picks[name] = self._picker(name, weights) if len(options) > 1 else 0
        self._offered[name] = len(options)
        return options[self._picks[name]]

    def _degree(self, name: str) -> str:
        """Mark a choice as one of size, type or values."""
        self._degrees.add(name)
        return name

    def one_of(self, name: str, *options: Option) -> Option:
        """Options that are all ordinary and equally likely, simplest first."""
        return self._pick(name, options, [1.0] * len(options))

    def usually(self, name: str, ordinary: Option, *unusual: Option, p: float = 0.2) -> Option:
        """`p` is about the share of cases that take one of the unusual options."""
        odds = self._boldness * p / (1 - p)
        return self._pick(name, (ordinary, *unusual), [1.0, *(odds / len(unusual) for _ in unusual)])

    def sometimes(self, name: str, p: float = 0.2) -> bool:
        return self.usually(name, False, True, p=p)

    def size(self, name: str, high: int = 8, *, low: int = 1, empty: bool = False) -> int:
        """Small two times in three, else around a vector width up to `high`; rarely 0 if `empty` allows it."""
        small = [n for n in SMALL_SIZES if low <= n <= high] or [low]
        wide = [n for n in WIDE_SIZES if small[-1] < n <= high]
        weights = [2 / len(small)] * len(small) + [1 / len(wide) for _ in wide]
        size = self._pick(self._degree(name), small + wide, weights)
        return 0 if empty and self.sometimes(f"{name} is 0", p=0.02) else size

    def length(self, name: str, high: int = 8, *, low: int = 1, empty: bool = False) -> Free:
        """A size that is symbolic when the model's shapes are."""
        self._lengths.append(name)
        return Free(self.size(name, high, low=low, empty=empty))

    def batch(self, high: int = 3, *, empty: bool = True) -> Free:
        return self.length("batch", high, empty=empty)

    def shape(
        self, name: str, ranks: Sequence[int] = (1, 2, 3, 4), last: int = 129, *, empty: bool = True
    ) -> list[int]:
        """A shape with a last axis of up to `last`, and short free axes before it."""
        rank = self.one_of(self._degree(f"{name} rank"), *ranks)
        shape: list[int] = [self.length(f"{name} axis {-axis}", 4) for axis in range(rank, 1, -1)]
        shape += [self.size(f"{name} axis -1", last)] if rank else []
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
        return np.random.default_rng([self.seed, zlib.crc32(name.encode())])
