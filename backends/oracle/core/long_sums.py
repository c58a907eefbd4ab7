"""The radius of a sum of 128 terms or more, for which the worst case would be too wide to prove anything.

Take a sum y of K terms t, in an arithmetic with the unit roundoff u. Each addition rounds at the size of the running
sum, whose root mean square is called its reach R. That is taken as √(y² + Σt²). Where runs of terms cancel each other,
as the taps of a trained filter do, the running sum goes further. So R is also measured, for a convolution both tap by
tap and channel by channel, and the larger value counts. The radius has two parts:

- The random error. Independent roundings add in quadrature, to a standard deviation of u·√(K/3)·R. The radius allows
  six of those, but no more than the 2(1+√K)·u·Σ|t| of a short sum. The radii of a product's factors are carried in
  quadrature too, except for the share that errors of one sign would bring, which is bias.
- The bias. Terms that are alike round the same way, as in a constant tensor, a softmax's denominator or a sum of
  squares. That adds up to at most K·u·|y|, in proportion to how far the terms agree. Terms that take only a few values
  do so even where they cancel, and then the bias is up to K·u·R/2.

Where both factors are small whole multiples of a power of two, no partial sum is rounded even in 16 bits, so such a
product is held to float32's u. Real cases draw such values, which test indexing and tails in any precision.

A sum of products keeps its random error apart, in `Bounded.random_error`. That error averages out, so the checker can
also judge such an output as a whole. Additions, multiplications, reshapes, transposes and concatenations carry it
along. Any other step counts it as bias, which is safe but less sharp.

tests/test_long_sums.py holds these rules against sums that are taken in sequence, in lanes and in blocks.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from backends.oracle.core.context import Arithmetic, arithmetic_of
from backends.oracle.core.running_sums import Order, Product, mean_square
from generators.dtypes import Array

LONG = 128  # terms, from which these rules apply
SIGMAS = 6.0  # standard deviations in a radius of random error
_SAMPLE = 64  # elements that show nearly always that a tensor does not hold whole numbers


@dataclass
class Factor:
    value: Array
    radius: Array | None  # None if it is exact

    @cached_property
    def squares(self) -> Array:
        return np.square(self.value)

    @cached_property
    def signs(self) -> Array:
        return np.sign(self.value)

    @cached_property
    def repeats(self) -> float:
        """The chance that two elements of a line are equal and not 0, along the axis where it is highest."""
        shares = [0.0]
        for axis in (axis for axis, size in enumerate(self.value.shape) if size > 1):
            lines = self.value.swapaxes(axis, -1)[(*[slice(3)] * (self.value.ndim - 1), slice(LONG))]
            equal = (lines == lines.take(_partners(lines.shape[-1]), -1)) & (lines != 0)
            shares.append(np.count_nonzero(equal) / max(equal.size, 1))
        return max(shares)


def _reach(total: Array, squares: Array, measured: Array | float) -> Array:
    """A running sum moves towards its total, and wanders about that way by the root of its terms' squares.

    Where runs of terms cancel each other it goes further, and then its `measured` mean square counts.
    """
    return np.asarray(np.sqrt(np.maximum(np.square(total) + squares, measured)))


def _bias_of_equal_terms(reach: Array, repeats: Array | float, terms: int, unit: float) -> Array:
    """Equal terms round one way, also where others cancel them and the running sum only wanders.

    Groups of equal terms err apart, and the share that `repeats` a partner is the sum of the groups' squared shares.
    """
    bias: Array = terms * unit / 2 * reach * np.minimum(2 * np.sqrt(repeats), 1)
    return bias


def _random_error_of_roundings(reach: Array, magnitude: Array, terms: int, unit: float) -> Array:
    quadrature = SIGMAS * math.sqrt(terms / 3) * reach
    random_error: Array = unit * np.minimum(quadrature, 2 * (1 + math.sqrt(terms)) * magnitude)
    return random_error


@lru_cache(maxsize=64)
def _partners(terms: int) -> Array:
    """For each position another, in no pattern that data would follow."""
    order, partners = np.random.default_rng(0).permutation(terms), np.empty(terms, np.intp)
    partners[order] = np.roll(order, 1)
    return partners


def of_terms(rows: Array, magnitude: Array, arithmetic: Arithmetic) -> Array:
    """The radius of each row's sum.

    The terms are at hand, so it can be seen which are alike: those so small that the sum may swallow them, and
    those within one rounding of a partner.
    """
    terms, unit, sizes = rows.shape[-1], arithmetic.unit, np.abs(rows)
    rounding = np.maximum(unit * magnitude[:, None], arithmetic.tiny)
    is_kept = sizes > rounding
    swallowed = np.where(is_kept, 0, sizes).sum(-1)
    pairs = np.count_nonzero((np.abs(rows - rows.take(_partners(terms), -1)) <= rounding) & is_kept, -1)
    running = rows.cumsum(-1)
    reach = _reach(rows.sum(-1), np.einsum("ij,ij->i", rows, rows), np.einsum("ij,ij->i", running, running) / terms)
    lost = np.minimum(swallowed, terms * (unit * reach + arithmetic.tiny))
    bias = _bias_of_equal_terms(reach, pairs / terms, terms, unit) + lost
    radius: Array = bias + _random_error_of_roundings(reach, magnitude, terms, unit)
    return radius


def _grain(factor: Factor) -> float:
    """The power of two of which all elements are whole multiples, or 0 if they are not as plain as that."""
    for values in (factor.value.flat[:_SAMPLE], factor.value):
        sizes = np.abs(values)
        grain = 2.0 ** np.floor(np.log2(sizes.min(where=sizes > 0, initial=2.0**60)))
        steps = values / grain
        if np.count_nonzero(np.rint(steps) != steps) or sizes.max(initial=0) > 256 * grain:
            return 0.0
    return float(grain) if factor.radius is None or factor.radius.max() < grain * 2.0**-12 else 0.0


def _carried(product: Product, inexact: Factor, other: Factor) -> tuple[Array, Array]:
    """The bias and the random error that one factor's radii bring into the sums.

    Its errors may all go one way, or each with its element's sign, and are otherwise independent of the other factor.
    """
    assert inexact.radius is not None
    radius = inexact.radius
    worst = product(radius, np.abs(other.value))
    alike = np.maximum(np.abs(product(radius, other.value)), np.abs(product(radius * inexact.signs, other.value)))
    quadrature = SIGMAS * np.sqrt(product(np.square(radius), other.squares))
    random_error = np.minimum(np.maximum(worst - alike, 0), quadrature)
    # Where there are more sums than errors, the sums share them.
    return (alike, random_error) if radius.size >= worst.size else (alike + random_error, np.zeros(worst.shape))


def of_products(
    product: Product,
    orders: Sequence[Order],
    a: Factor,
    b: Factor,
    total: Array,
    magnitude: Array,
    terms: int,
    arithmetic: Arithmetic,
) -> tuple[Array, Array]:
    """The bias and the random error of sums of products."""
    unit, tiny = arithmetic.unit, arithmetic.tiny
    single = arithmetic_of("float32")
    grain = _grain(a) if unit > single.unit else 0.0
    grain = grain and grain * _grain(b)
    if grain >= tiny and magnitude.max(initial=0) <= grain / unit:  # no partial sum is rounded, in any order
        unit, tiny = single.unit, single.tiny
    # The terms are not at hand. They can be alike only as far as their signs agree, by number and by weight.
    by_weight = np.abs(total) / np.maximum(magnitude, 1e-300)
    agreement = np.abs(product(a.signs, b.signs)) / terms
    squares = product(a.squares, b.squares)
    reach = _reach(total, squares, mean_square(orders, a.value, b.value))
    # A running sum is half its total on average, unless a few terms make it up and may come first.
    running = np.abs(total) * np.clip(2 * np.sqrt(squares) / np.maximum(magnitude, 1e-300), 0.5, 1)
    bias = terms * unit * running * agreement * np.minimum(2 * by_weight, 1)
    if repeats := a.repeats and a.repeats * b.repeats:  # or whatever their signs, if both factors have few values
        bias = np.maximum(bias, _bias_of_equal_terms(reach, repeats, terms, unit))
    random_error = _random_error_of_roundings(reach, magnitude, terms, unit)
    # A subnormal term may be flushed, which takes it towards 0.
    bias += np.minimum(terms * tiny * np.maximum(agreement, by_weight * (magnitude < terms * tiny)), magnitude)
    random_error += np.minimum(SIGMAS * math.sqrt(terms) * tiny, magnitude)
    for its_product, inexact, other in ((product, a, b), (lambda y, x: product(x, y), b, a)):
        if inexact.radius is not None:
            its_bias, its_random_error = _carried(its_product, inexact, other)
            bias, random_error = bias + its_bias, random_error + its_random_error
    if a.radius is not None and b.radius is not None:
        bias = bias + product(a.radius, b.radius)
    return bias, random_error
