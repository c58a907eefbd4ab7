"""Pieces of neural networks that several families use."""

from typing import NamedTuple

import numpy as np

from backends.oracle.core.bounded import Axes, Bounded, summation_error
from backends.oracle.core.functions import maximum, sqrt, square, stored

# A variance taken in one pass, as mean(x²) - mean(x)², loses digits to cancellation. That is allowed for as long as
# the mean is ordinary: up to this size, or to this many standard deviations. Real activations go far beyond, and
# there a kernel must be as good as one that subtracts the mean first.
ORDINARY_MEAN = 8.0


def residual_sum(a: Bounded, b: Bounded, c: Bounded | None) -> Bounded:
    """a + b + c in any order, where the first sum may be stored."""
    if c is None:
        return a + b
    orders = [stored(a + b) + c, stored(a + c) + b, stored(b + c) + a]
    return Bounded(orders[0].value, np.maximum.reduce([order.radius for order in orders]))


class Standardized(NamedTuple):
    values: Bounded
    mean: Bounded
    inverse_deviation: Bounded


def standardized(x: Bounded, epsilon: float, axis: Axes = -1) -> Standardized:
    """(x - mean) / sqrt(variance + epsilon), and its statistics with the axes kept."""
    mean = x.mean(axis, keepdims=True)
    centered = x - mean
    # An error of the mean enters the variance in first order, as it does where a kernel updates a running mean.
    variance = square(centered).mean(axis, keepdims=True)
    ordinary = Bounded(np.minimum(np.abs(mean.value), ORDINARY_MEAN * np.sqrt(np.maximum(variance.value, 1))))
    means = ordinary.rearranged(lambda array: np.broadcast_to(array, x.shape))
    cancellation = square(means).mean(axis, keepdims=True) - square(means.mean(axis, keepdims=True))
    inverse_deviation = 1 / sqrt(variance.widened(cancellation.radius) + epsilon)
    return Standardized(centered * inverse_deviation, mean, inverse_deviation)


def layer_normalized(x: Bounded, gamma: Bounded, beta: Bounded | None, epsilon: float, axis: Axes = -1) -> Bounded:
    scaled = standardized(x, epsilon, axis).values * gamma
    return scaled if beta is None else scaled + beta


def inverse_rms(x: Bounded, epsilon: float, axis: Axes = -1) -> Bounded:
    """1 / sqrt(mean(x²) + epsilon), with the axes kept."""
    return 1 / sqrt(maximum(square(x).mean(axis, keepdims=True), 0) + epsilon)


def rms_normalized(x: Bounded, epsilon: float, axis: Axes = -1) -> Bounded:
    return x * inverse_rms(x, epsilon, axis)


def biased(product: Bounded, bias: Bounded | None, terms: int) -> Bounded:
    """product + bias. A kernel may start its sum from the bias, and then rounds at that magnitude with each term."""
    if bias is None:
        return product
    wandering, alike = summation_error(terms)
    if product.random_error is None:
        return stored(product) + bias.widened((wandering + alike) * np.abs(bias.value))
    # The terms of a long sum are no more alike beside a bias than they are without it.
    alike_here = np.fmin((product.radius - product.random_error) / np.abs(product.value), alike)
    random_error = np.broadcast_to(wandering * np.abs(bias.value), product.shape)
    radius = product.radius + random_error + alike_here * np.abs(bias.value)
    started = Bounded(product.value, radius, product.random_error + random_error)
    return stored(started) + bias


def split_heads(x: Bounded, heads: int) -> Bounded:
    """(batch, sequence, heads * size) to (batch, heads, sequence, size)"""
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def merge_heads(x: Bounded) -> Bounded:
    """(batch, heads, sequence, size) to (batch, sequence, heads * size)"""
    *batch, heads, sequence, size = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, sequence, heads * size)
