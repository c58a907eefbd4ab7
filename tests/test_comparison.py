import math

import numpy as np
import pytest

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output, expectation
from conformance.check.compare import compare_output


def judged(value, radius, got, dtype="float32", open=None):
    expected = expectation("Y", np.dtype(dtype), Output(Bounded(value, radius), open))
    return compare_output(expected, np.array(got, dtype))


@pytest.mark.parametrize(
    ("value", "radius", "got", "passes"),
    [
        (1.0, 1e-3, 1.0009, True),
        (1.0, 1e-3, 1.0011, False),
        (1.0, 0, 1.0000001, False),
        (1.0, 1e30, math.nan, False),
        (1.0, 1e30, math.inf, False),
        (math.nan, 0, math.nan, True),
        (math.nan, 0, 0, False),
        (math.inf, 0, math.inf, True),
        (math.inf, 0, -math.inf, False),
        (math.inf, 0, 3e38, False),
    ],
)
def test_an_element(value, radius, got, passes):
    comparison = judged([value], radius, [got])
    assert (comparison.mismatch == "") == (comparison.use <= 1) == passes
    assert math.isfinite(comparison.use)


def test_a_result_beyond_the_dtype_overflows_to_its_infinity():
    assert not judged([7e4], 0.1, [math.inf], "float16").mismatch
    assert judged([7e4], 0.1, [-math.inf], "float16").mismatch
    assert judged([6e4], 0.1, [math.inf], "float16").mismatch


def test_int64_is_compared_exactly_beyond_float64():
    expected = expectation("Y", np.dtype(np.int64), Output(np.array([2**60])))
    assert compare_output(expected, np.array([2**60 + 1])).mismatch == "wrong_values"


def test_open_elements_alone_go_unjudged():
    mask = np.array([False, True])
    assert not judged([1, 2], 0, [1, math.nan], open=mask).mismatch
    assert judged([1, 2], 0, [0, 2], open=mask).mismatch


def test_a_shape_that_would_broadcast_is_still_wrong():
    assert judged([1.0, 1.0], 0, [[1.0, 1.0]]).mismatch == "wrong_shape"


def test_a_wide_bound_makes_a_pass_loose():
    assert judged([1, 2], 0.3, [1, 2]).loose
    assert not judged([1, 2], 0.1, [1, 2]).loose
    assert judged([1, math.inf, math.nan], [0.3, 0, 0], [1, math.inf, math.nan]).loose
    assert not judged([1, 2], [0, 9], [1, 2], open=np.array([False, True])).loose
