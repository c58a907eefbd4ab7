"""Long sums in real arithmetic, in the orders that kernels use, stay within bounds that are still sharp."""

import numpy as np
import pytest

from backends.oracle.convolution import convolve, convolve_transposed
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output, expectation
from backends.oracle.core.layers import biased
from conformance.check.compare import compare_output
from generators.values import FLOATS
from tests.test_bounded import arithmetic, assert_within, dtypes

VALUES = {
    name: FLOATS[name] for name in ("normal", "positive", "ties", "sparse", "constant", "tiny variance", "dominant")
}
VALUES |= {
    "rectified": lambda rng, shape: np.maximum(rng.standard_normal(shape), 0),
    "outliers": lambda rng, shape: rng.standard_normal(shape) * np.where(rng.random(shape) < 0.002, 100, 1),
    "peaked": lambda rng, shape: np.exp(np.minimum(4 * rng.standard_normal(shape) - 12, 0)),
    "sink": lambda rng, shape: np.where(np.indices(shape).sum(0) % max(shape), 3e-8, 1),
    "two values": lambda rng, shape: rng.choice([0.1, 0.37], shape),
    "two of either sign": lambda rng, shape: rng.choice([-1, 1] * rng.uniform(1.9, 2.1, 2), shape),
}


def in_orders(terms):
    """Sums over the last axis: in sequence, backwards, in 32 lanes and in blocks of 128."""

    def in_sequence(array):
        return np.cumsum(array, -1, dtype=array.dtype)[..., -1]

    lanes, blocks = terms.reshape(*terms.shape[:-1], -1, 32).swapaxes(-1, -2), terms.reshape(*terms.shape[:-1], -1, 128)
    return [
        in_sequence(terms),
        in_sequence(terms[..., ::-1]),
        *(in_sequence(in_sequence(one)) for one in (lanes, blocks)),
    ]


def judged(bound, got):
    return compare_output(expectation("Y", got.dtype, Output(bound)), got)


@dtypes
@pytest.mark.parametrize("first", VALUES)
def test_products_pass_by_element_and_as_a_whole(dtype, first):
    rng = np.random.default_rng(0)
    for second in VALUES:
        for terms in (128, 4096):
            a, b = VALUES[first](rng, (2, terms)).astype(dtype), (VALUES[second](rng, (48, terms)) / 16).astype(dtype)
            with arithmetic(dtype):
                bound = Bounded(a) @ Bounded(b.T)
                for got in in_orders(a[:, None] * b):
                    assert judged(bound, got).use <= 1, (second, terms)


@dtypes
@pytest.mark.parametrize("values", VALUES)
def test_sums_and_softmax_stay_within_their_radius(dtype, values):
    x = VALUES[values](np.random.default_rng(0), (16, 4096)).astype(dtype)
    with arithmetic(dtype):
        for got in in_orders(x):
            assert_within(got, Bounded(x).sum(-1))
        terms = np.exp(x - x.max(-1, keepdims=True))
        for total in in_orders(terms)[2 * (dtype == "float16") :]:  # in sequence, float16 stops counting at 2048
            assert_within(terms / total[:, None], f.softmax(Bounded(x)))


def test_a_few_values_that_cancel_still_round_one_way():
    rng = np.random.default_rng(0)
    for _ in range(200):
        a, b = (VALUES["two of either sign"](rng, (rows, 4096)).astype(np.float32) for rows in (1, 4))
        with arithmetic("float32"):
            assert_within(in_orders(a * b)[0], (Bounded(a) @ Bounded(b.T))[0])
            assert_within(in_orders(a * b)[0], Bounded(a * b).sum(-1))


def test_runs_of_terms_that_cancel_take_the_running_sum_far_beyond_its_total():
    rng = np.random.default_rng(0)
    x = rng.uniform(0.5, 1.5, (64, 4096)).astype(np.float32)
    w = (np.repeat([1, -1], 2048) * rng.uniform(0.5, 1.5, 4096)).astype(np.float32)
    with arithmetic("float32"):
        for bound in (Bounded(x) @ Bounded(w), f.einsum("nk,k->n", x, w), Bounded(x * w).sum(-1)):
            assert_within(in_orders(x * w)[0], bound)
            assert bound.radius.max() < 0.1 * 4096 * 2.0**-24 * 2048  # the worst case for such a running sum


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("by_tap", [False, True])
def test_a_convolution_may_add_tap_by_tap_or_channel_by_channel(by_tap, transposed):
    rng, one = np.random.default_rng(0), np.ones(1, int)
    signs = np.array([1, 1, -1, -1]) if by_tap else np.repeat([1, -1], 512)[:, None]
    x = rng.uniform(0.5, 1.5, (64, 1024, 4)).astype(np.float32)
    w = (signs * rng.uniform(0.5, 1.5, (1, 1024, 4))).astype(np.float32)
    got = in_orders(((x * w).swapaxes(1, 2) if by_tap else x * w).reshape(64, -1))[0]
    with arithmetic("float32"):
        if transposed:
            flipped = Bounded(w[..., ::-1].swapaxes(0, 1))
            bound = convolve_transposed(Bounded(x), flipped, None, 7 * one, np.array([[3], [3]]), 1, one, one)
        else:
            bound = convolve(Bounded(x), Bounded(w), None)
        assert_within(got, bound.reshape(64))


def operands(dtype, terms=11008, columns=1024):
    rng = np.random.default_rng(0)
    return rng.standard_normal((1, terms)).astype(dtype), (0.02 * rng.standard_normal((terms, columns))).astype(dtype)


@dtypes
def test_a_sum_may_start_from_its_bias(dtype):
    a, b = operands(dtype, 1024, 256)
    bias = np.linspace(-20, 20, 256).astype(dtype)
    with arithmetic(dtype):
        got = np.cumsum(np.concatenate([bias[:, None], a * b.T], -1), -1, dtype=dtype)[None, :, -1]
        assert judged(biased(Bounded(a) @ Bounded(b), Bounded(bias), 1024), got).use <= 1


def test_a_scale_that_each_element_could_hide_shows_in_the_whole():
    a, b = operands("float16")
    with arithmetic("float16"):
        bound = Bounded(a) @ Bounded(b)
    found = judged(bound, (bound.value * 1.05).astype(np.float16))
    assert found.uses.max() < 1 < found.use
    assert found.as_a_whole.startswith("it is scaled by 1+0.05,")


def test_too_much_random_error_shows_in_the_whole():
    a, b = operands("float16")
    with arithmetic("float16"):
        bound = Bounded(a) @ Bounded(b)
    errors = 0.5 * bound.random_error * np.random.default_rng(1).choice([-1, 1], bound.shape)
    assert "spread" in judged(bound, (bound.value + errors).astype(np.float16)).as_a_whole


def test_whole_numbers_add_up_exactly_in_float16():
    rng = np.random.default_rng(0)
    a, b = rng.integers(-1, 2, (4, 11008)) * (rng.random((4, 11008)) < 0.01), rng.integers(-8, 8, (11008, 8)) / 64
    with arithmetic("float16"):
        assert (Bounded(a) @ Bounded(b)).radius.max() < 0.1 / 64 < (Bounded(a * 1.1) @ Bounded(b)).radius.max()


def test_storage_in_16_bits_is_far_tighter_than_sums_in_them():
    a, b = operands("float16")
    radii = []
    for precision in ("float16 storage", "float16"):
        with arithmetic(precision):
            radii.append((Bounded(a) @ Bounded(b)).radius.mean())
    assert 100 * radii[0] < radii[1]
