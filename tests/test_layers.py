"""The bound of normalization against float32 kernels that take the variance in each of the usual ways."""

import numpy as np
import pytest

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Context, evaluating
from backends.oracle.core.layers import standardized

EPSILON = np.float32(1e-5)


def mean_of(x):
    return np.cumsum(x, axis=-1, dtype=np.float32)[:, -1:] / np.float32(x.shape[-1])


def one_pass(x):
    return mean_of(x), mean_of(x * x) - mean_of(x) ** 2


def two_passes(x):
    return mean_of(x), mean_of((x - mean_of(x)) ** 2)


def running(x):
    mean, squares = np.zeros((2, len(x)), np.float32)
    for count, column in enumerate(x.T, 1):
        step = column - mean
        mean = mean + step / np.float32(count)
        squares = squares + step * (column - mean)
    return mean[:, None], squares[:, None] / np.float32(x.shape[-1])


def within_bound(statistics, size, mean, epsilon=EPSILON, scale=1.0):
    """For each of 300 rows, whether the kernel is within the bound."""
    x = (mean + scale * np.random.default_rng(size).standard_normal((300, size))).astype(np.float32)
    with evaluating(Context()):
        expected = standardized(Bounded(x), float(EPSILON)).values
        centre, variance = statistics(x)
        got = (x - centre) / np.sqrt(variance + epsilon)
    return (np.abs(got - expected.value) <= expected.radius).all(axis=-1)


@pytest.mark.parametrize("size", [1, 2, 3, 8, 65, 768])
@pytest.mark.parametrize("statistics", [one_pass, two_passes, running])
def test_every_kernel_passes_on_ordinary_rows(statistics, size):
    assert all(within_bound(statistics, size, mean).all() for mean in (0, 1, -5))


@pytest.mark.parametrize("size", [2, 3, 8, 65, 768])
@pytest.mark.parametrize("statistics", [two_passes, running])
def test_stable_kernels_pass_under_a_large_mean(statistics, size):
    assert all(within_bound(statistics, size, mean).all() for mean in (100, 1e3, -1e4))


@pytest.mark.parametrize("size", [8, 65])
@pytest.mark.parametrize("mean", [1e3, 1e4])
def test_cancellation_under_a_large_mean_is_caught(size, mean):
    assert within_bound(one_pass, size, mean).mean() < 0.25


def test_a_wrong_epsilon_is_caught_on_small_values():
    assert not within_bound(two_passes, 64, 0, epsilon=np.float32(1.01e-5), scale=1e-3).any()
