"""Real float32 and float16 arithmetic must land within the radius, and the radius must stay small."""

import math

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Context, arithmetic_of, evaluating
from backends.oracle.core.expected import OracleError, Output, expectation
from backends.oracle.core.quantization import dequantized_weights, quantize
from generators.values import FLOATS

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
dtypes = pytest.mark.parametrize("dtype", ["float32", "float16"])
seeds, distributions = st.integers(0, 2**32), st.sampled_from(sorted(set(FLOATS) - {"large mean"}))


def arithmetic(dtype):
    return evaluating(Context(arithmetic=arithmetic_of(dtype)))


def assert_within(real, bound):
    finite = np.isfinite(real)  # an overflow is judged where outputs are compared
    assert np.all(np.abs(real.astype(np.float64) - bound.value)[finite] <= bound.radius[finite])


STEPS = {
    "add": (lambda a, b: a + b,) * 2,
    "subtract": (lambda a, b: b - a,) * 2,
    "multiply": (lambda a, b: a * b,) * 2,
    "divide": (lambda a, b: a / (abs(b) + 0.25),) * 2,
    "reciprocal": (lambda a, b: a * (1 / (abs(b) + 0.25)), lambda a, b: a / (abs(b) + 0.25)),
    "constant": (lambda a, b: a * 0.1 + 0.3,) * 2,
    "tanh": (lambda a, b: np.tanh(a), lambda a, b: f.tanh(a)),
    "exp": (lambda a, b: np.exp(np.minimum(a, 2)), lambda a, b: f.exp(f.minimum(a, 2))),
    "sqrt": (lambda a, b: np.sqrt(abs(a)), lambda a, b: f.sqrt(abs(a))),
    "sigmoid": (lambda a, b: 1 / (1 + np.exp(-a)), lambda a, b: f.sigmoid(a)),
    "maximum": (np.maximum, f.maximum),
    "centre": (lambda a, b: a - a.mean(-1, keepdims=True),) * 2,
}


@dtypes
@seeded
@given(seeds, distributions, st.lists(st.sampled_from(sorted(STEPS)), min_size=1, max_size=4))
def test_a_chain_of_operations_stays_within_its_radius(dtype, seed, distribution, steps):
    rng = np.random.default_rng(seed)
    real, other = (FLOATS[name](rng, (8, 16)).astype(dtype) for name in (distribution, "normal"))
    with arithmetic(dtype):
        bound = Bounded(real)
        for step in steps:
            real, bound = STEPS[step][0](real, other), STEPS[step][1](bound, Bounded(other))
            if not np.isfinite(real).all():
                break
            assert real.dtype == dtype
            assert_within(real, bound)


@dtypes
@seeded
@given(seeds, distributions, distributions, st.sampled_from([1, 2, 7, 33, 128, 500]))
def test_a_dot_product_in_any_order_stays_within_its_radius(dtype, seed, first, second, terms):
    rng = np.random.default_rng(seed)
    a, b = FLOATS[first](rng, (3, terms)).astype(dtype), FLOATS[second](rng, (terms, 4)).astype(dtype)
    with arithmetic(dtype):
        bound, products = Bounded(a) @ Bounded(b), a[:, :, None] * b
        assert_within(a @ b, bound)
        assert_within(np.cumsum(products, axis=1, dtype=dtype)[:, -1], bound)
        assert_within(np.cumsum(products[:, ::-1], axis=1, dtype=dtype)[:, -1], bound)


@dtypes
@seeded
@given(seeds, distributions, st.sampled_from([1, 2, 9, 64]))
def test_softmax_stays_within_its_radius(dtype, seed, distribution, length):
    x = FLOATS[distribution](np.random.default_rng(seed), (4, length)).astype(dtype)
    with arithmetic(dtype):
        terms = np.exp(x * 0.3 - (x * 0.3).max(-1, keepdims=True))
        assert_within(terms / terms.sum(-1, keepdims=True), f.softmax(Bounded(x) * 0.3))


def test_float32_radii_are_far_below_a_tenth_of_a_percent():
    a, b = np.random.default_rng(0).standard_normal((2, 16, 16)).astype(np.float32)
    with arithmetic("float32"):
        result = f.softmax(Bounded(a) @ Bounded(b) * 0.25) @ Bounded(b)
    assert 0 < result.radius.max() < 2e-5 * np.abs(result.value).max()


def test_an_exact_tie_rounds_to_even_with_no_slack():
    with arithmetic("float32"):
        codes = quantize(Bounded([0.25, 0.75, 1.25, 200.0]), Bounded(0.5), np.array(3), np.uint8)
    assert codes.value.tolist() == [3, 5, 5, 255]
    assert not codes.radius.any()


def test_only_a_near_tie_may_round_either_way():
    with arithmetic("float32"):
        codes = quantize(Bounded([7.5, 7.0]), Bounded(3.0), None, np.uint8)
    assert codes.radius.tolist() == [1, 0]


def test_weights_may_be_scaled_apart_from_their_zero_point():
    codes, zero, scale = np.arange(256, dtype=np.float32), np.float32(123), np.float32(0.00598791)
    with arithmetic("float32"):
        bound = dequantized_weights(codes, Bounded(zero), Bounded(scale))
    assert_within((codes - zero) * scale, bound)
    assert_within(codes * scale - zero * scale, bound)


def test_a_masked_score_weighs_nothing_and_spoils_no_radius():
    with arithmetic("float32"):
        scores = Bounded([[1.0, 2.0, 0.0]]) * 0.1 + np.array([0, 0, -math.inf])
        weights = f.softmax(scores)
    assert scores.radius[0, 2] == weights.value[0, 2] == 0
    assert weights.radius.max() < 1e-5


def test_a_divisor_that_could_be_zero_bounds_nothing_but_an_exact_zero():
    with arithmetic("float32"):
        quotient = Bounded([0.0, 1.0]) / Bounded(1e-9, 1e-8)
    assert quotient.radius[0] == 0
    assert quotient.radius[1] > 1e38


def test_a_radius_that_is_nan_is_our_fault_and_never_a_pass():
    with pytest.raises(OracleError):
        expectation("Y", np.dtype(np.float32), Output(Bounded([1.0], [math.nan])))


def test_erf_by_abramowitz_and_stegun_in_float32_is_within_the_radius():
    x = np.linspace(0, 0.3, 20_000, dtype=np.float32)
    t = 1 / (1 + 0.3275911 * x)
    polynomial = np.polyval(np.float32([1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592, 0]), t)
    with arithmetic("float32"):
        assert_within(1 - polynomial * np.exp(-x * x), f.erf(Bounded(x.astype(np.float64))))


@pytest.mark.parametrize("storage", ["float16", "bfloat16"])
@seeded
@given(seeds)
def test_storing_costs_little_beside_a_number_that_the_type_has(storage, seed):
    rng = np.random.default_rng(seed)
    values = rng.standard_normal(200).astype(storage).astype(np.float64)
    radii = np.abs(values) * 10.0 ** rng.uniform(-8, -1, 200)
    with evaluating(Context(storage=np.dtype(storage))):
        bound = f.stored(Bounded(values, radii))
    assert_within((values + radii * rng.uniform(-1, 1, 200)).astype(storage), bound)
    assert np.all(bound.radius <= 2 * radii)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_a_range_of_255_steps_gives_its_step_by_a_reciprocal_too(dtype):
    one, steps = np.array([1, 255], dtype)
    assert steps * (one / steps) == 1
