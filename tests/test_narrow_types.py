"""A backend that holds values in too narrow a type gets that one diagnosis, and no unexplained mismatch beside it."""

import ml_dtypes
import numpy as np

from backends.oracle.core.requantization import SATURATES_UNSIGNED
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from conformance.replay.replay import Recorded
from generators.case import Case, Input


def causes(case, *outputs):
    return [str(cause) for cause in Checker(Recorded(list(outputs))).check([case]).causes]


def gathered(data, constant=False):
    return Case("GatherND", {}, (Input("data", data, constant), Input("indices", np.array([[0], [1]]))), ("y",))


def test_float64_narrowed_with_saturation():
    got = np.array([np.finfo(np.float32).max, 0.1], np.float32).astype(np.float64)
    assert causes(gathered(np.array([np.inf, 0.1])), got) == ["float64 narrowed to 32 bits"]


def test_a_uint32_initializer_clamped_to_int32():
    case = gathered(np.array([2**31 + 5, 7], np.uint32), constant=True)
    assert causes(case, np.array([2**31 - 1, 7], np.uint32)) == ["uint32 narrowed to int32"]


def test_statistics_in_the_bits_of_bfloat16_are_still_judged():
    def bits(*values):
        return np.array(values, ml_dtypes.bfloat16).view(np.uint16)

    inputs = Input("X", np.array([2, -2], ml_dtypes.bfloat16)), Input("scale", np.ones(2, ml_dtypes.bfloat16))
    case = Case("SimplifiedLayerNormalization", {}, inputs, ("Y", "inv_std_var"))
    assert causes(case, bits(1, -1), bits(0.5)) == ["wrong dtype of `inv_std_var`"]
    assert "wrong values in `inv_std_var`" in causes(case, bits(1, -1), bits(0.6))


def test_int8_codes_without_a_zero_point_that_went_through_uint8():
    one, zero_point = np.array(1, np.float32), np.array(-100, np.int8)
    inputs = Input("X", np.int8([-110, 0, 100])), Input("X_scale", one), Input("X_zero_point", zero_point)
    case = Case("QLinearLeakyRelu", {"alpha": 0.5}, (*inputs, Input("Y_scale", one)), ("Y",))
    assert causes(case, np.int8([-5, 100, 127])) == []
    likely = Checker(Recorded([np.int8([0, 100, 127])]), lambda _: Hints([SATURATES_UNSIGNED])).check([case])
    assert [str(cause) for cause in likely.causes] == [SATURATES_UNSIGNED.text]


def test_a_code_beyond_4_bits_is_a_wrong_value_in_the_adapters_own_dtype():
    scale, zero_point = np.array(1, np.float32), np.array(1, ml_dtypes.uint4)
    inputs = Input("x", np.float32([2, 19])), Input("y_scale", scale), Input("y_zero_point", zero_point)
    case = Case("QuantizeLinear", {}, inputs, ("y",))
    assert causes(case, np.uint8([3, 15])) == []
    assert causes(case, np.uint8([3, 20])) == ["saturates at 8 bits instead of 4"]
    assert causes(case, np.uint8([3, 16])) == ["wrong values in `y`"]
    assert causes(case, np.int32([3, 15])) == ["wrong dtype of `y`"]
