"""The distributions that fill tensors. The first of each table is the ordinary one."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.random import Generator
from numpy.typing import ArrayLike

from generators.dtypes import Array

Shape: TypeAlias = Sequence[int]


def _dominant(rng: Generator, shape: Shape) -> Array:
    values = rng.standard_normal(shape)
    if values.size:
        values.flat[rng.integers(values.size)] = rng.choice([-30.0, 30.0])
    return values


def exact(rng: Generator, shape: Shape) -> Array:
    """-1, 1 and mostly 0. Rows differ in how full they are: from a single term up to about 16."""
    width = max(shape[-1], 1) if len(shape) else 1
    terms = 2.0 ** rng.integers(0, 5, (*shape[:-1], 1) if len(shape) else ())
    return np.asarray(rng.choice([-1.0, 1.0], shape) * (rng.random(shape) < np.minimum(terms / width, 0.6)))


def at_ties(rng: Generator, shape: Shape) -> Array:
    """Whole and half steps of 1/32, in a range of 255 steps whose zero point is even."""
    values = rng.integers(-256, 255, shape) / 64
    if values.size > 1:
        values.flat[rng.choice(values.size, 2, replace=False)] = -128 / 32, 127 / 32
    return values


def sprinkled(rng: Generator, values: Array, among: Sequence[float]) -> Array:
    """`values`, with one element and about a fifth of the others replaced by some of `among`."""
    chosen = np.asarray(rng.random(values.shape) < 0.2)
    if values.size:
        chosen.flat[rng.integers(values.size)] = True
    return np.where(chosen, np.asarray(rng.choice(among, values.shape), values.dtype), values)


def power_of_two(values: ArrayLike) -> Array:
    """The nearest to each of these positive values."""
    return np.asarray(np.exp2(np.round(np.log2(values))))


FLOATS: dict[str, Callable[[Generator, Shape], Array]] = {
    "normal": lambda rng, shape: rng.standard_normal(shape),
    "positive": lambda rng, shape: rng.uniform(0.1, 2, shape),
    "negative": lambda rng, shape: rng.uniform(-2, -0.1, shape),
    "ties": lambda rng, shape: rng.integers(-5, 6, shape) / 2,
    "sparse": lambda rng, shape: rng.standard_normal(shape) * (rng.random(shape) < 0.3),
    "constant": lambda rng, shape: np.full(shape, rng.standard_normal()),
    "zeros": lambda rng, shape: np.zeros(shape),
    "small": lambda rng, shape: 1e-3 * rng.standard_normal(shape),
    "tiny variance": lambda rng, shape: 0.1 + 1e-3 * rng.standard_normal(shape),
    "dominant": _dominant,
    "saturating": lambda rng, shape: 10 * rng.standard_normal(shape),
    "large mean": lambda rng, shape: rng.choice([-30, 100, 1000]) + rng.standard_normal(shape),
}
ANY = tuple(FLOATS)
# For tensors whose products feed an exponential: there, large values make every correct result ill-conditioned.
MODERATE = tuple(name for name in FLOATS if name not in ("saturating", "large mean"))


def _holding(low: int) -> type[np.integer[Any]]:
    return np.uint64 if low >= 0 else np.int64


def _between(rng: Generator, shape: Shape, low: int, high: int) -> Array:
    return rng.integers(low, high, shape, _holding(low), endpoint=True)


INTEGERS: dict[str, Callable[[Generator, Shape, int, int], Array]] = {
    "uniform": _between,
    "extremes": lambda rng, shape, low, high: rng.choice(np.array([low, high], _holding(low)), shape),
    "constant": lambda rng, shape, low, high: np.full(shape, _between(rng, (), low, high)),
}
