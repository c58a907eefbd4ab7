"""A cache may be longer or shorter than the oracle's, as long as it holds its tokens."""

import numpy as np
import pytest

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.expected import Output, expectation
from conformance.check.compare import compare_output

ROWS = np.arange(1, 17, dtype=np.float32).reshape(8, 2)
CACHE = Output(Bounded(ROWS[:5]), open=(np.arange(5) >= 3)[:, None], spare_from=(0, 3))


@pytest.mark.parametrize(
    ("got", "fault"),
    [
        (ROWS[:3], ""),
        (ROWS[:5], ""),
        (ROWS, ""),
        (ROWS[:2], "wrong_shape"),
        (ROWS[:, :1], "wrong_shape"),
        (ROWS.ravel(), "wrong_shape"),
        (ROWS[1:], "wrong_values"),
    ],
)
def test_only_the_spare_length_is_open(got, fault):
    assert compare_output(expectation("present", ROWS.dtype, CACHE), got).mismatch == fault
