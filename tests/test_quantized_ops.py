"""Values of the quantized ops that runtimes get wrong, worked out on paper, and the allowance that they get."""

from pathlib import Path

import numpy as np
import pytest

from backends.oracle.core.quantization import INT16_SATURATION
from backends.oracle.driver.evaluation import evaluate
from conformance.check.compare import compare
from conformance.check.verdict import Checker
from generators.case import Case, Input
from generators.folder import read_cases, read_outputs
from generators.schema import schemas


def u8(*values):
    return np.array(values, np.uint8).squeeze()


def expected(op, *inputs, **attributes):
    arrays = [np.asarray(value, np.float32 if isinstance(value, float) else None) for value in inputs]
    given = tuple(Input(schemas()[op].input_name(position), array) for position, array in enumerate(arrays))
    return evaluate(Case(op, attributes, given, ("out",))).outputs[0]


@pytest.mark.parametrize(
    ("op", "inputs", "attributes", "codes"),
    [
        # Ties go to even before the odd zero point is added.
        ("QuantizeLinear", [np.float32([0.25, 0.75, -0.25, 1e12]), 0.5, u8(3)], {}, [3, 5, 3, 255]),
        ("QLinearAdd", [u8(3, 255), 0.25, u8(0), u8(0, 255), 1.0, u8(0), 1.0, u8(0)], {}, [1, 255]),
        # The first result fits only once the zero point is added.
        ("QLinearLeakyRelu", [u8(90, 110), 1.0, u8(100), 1.0, u8(128)], {"alpha": 1.5}, [113, 138]),
        ("QLinearSoftmax", [u8(0, 200), 1.0, u8(0), 1 / 255, u8(0)], {"opset": 13}, [0, 255]),
        # The last window holds two elements, and no padding.
        (
            "QLinearAveragePool",
            [u8(3, 6, 9, 21)[None, None], 1.0, u8(0), 1.0, u8(0)],
            {"kernel_shape": [3], "strides": [2], "ceil_mode": 1, "count_include_pad": 1},
            [6, 15],
        ),
    ],
)
def test_the_codes_are_exact(op, inputs, attributes, codes):
    output = expected(op, *inputs, **attributes)
    assert output.value.ravel().tolist() == codes
    assert not output.allowance.any()


def test_a_near_tie_may_go_either_way():
    output = expected("QuantizeLinear", np.float32([0.25, 0.26]), 0.1, u8(0))
    assert output.allowance.tolist() == [1, 0]


def test_same_padding_counts_the_dilation():
    output = expected(
        "NhwcMaxPool", u8(1, 2, 9, 4)[None, :, None], kernel_shape=[2], dilations=[2], auto_pad="SAME_UPPER"
    )
    assert output.value.ravel().tolist() == [2, 9, 4, 9]


def test_each_channel_has_its_own_mask():
    X, M = np.float32([[[1, 2], [3, 4]]]), np.int32([[[1, 1], [1, 0]]])
    assert expected("MaxpoolWithMask", X, M, kernel_shape=[2]).value.ravel().tolist() == [2, 3]


def test_a_difference_that_overflows_int32_is_open():
    y = expected("DequantizeLinear", np.int32([-(2**31) + 1, -(2**31) + 1000, 1003]), 0.5, np.int32(1000))
    assert (y.open.tolist(), y.value[1:].tolist()) == ([True, False, False], [-(2**30), 1.5])


def test_int16_saturation_explains_an_lstm_whose_states_are_not_returned():
    folder = Path(__file__).with_name("samples") / "lstm-saturated-by-ort"  # its output is ORT's, without VNNI
    (case,), (got,) = read_cases(folder), read_outputs(folder)
    (right,), (saturated,) = (compare(evaluate(case, frozenset(on)).outputs, got) for on in ([], [INT16_SATURATION]))
    assert saturated.use <= 1 < right.use


def test_experts_in_int8_may_take_the_zero_points_share_off_at_the_end(runtimes):
    """On an input that is all alike, that share is far larger than the sum."""
    rng, k = np.random.default_rng(0), 8192

    def layer(n, k):
        codes = rng.integers(0, 256, (1, n, k), np.uint8)
        return codes, np.float32(rng.uniform(1, 3, (1, n, k // 16)) / 170 / k**0.5), None

    values = np.full((1, k), -2.16, np.float32), np.zeros((1, 1), np.float32), *layer(32, k), *layer(k, 16)
    name = schemas()["QMoE"].input_name
    inputs = tuple(None if one is None else Input(name(n), one, n > 1) for n, one in enumerate(values))
    attributes = {"activation_type": "swiglu", "swiglu_fusion": 1, "block_size": 16, "expert_weight_bits": 8, "k": 1}
    assert Checker(runtimes["ort"]).check([Case("QMoE", attributes, inputs, ("output",))]).verdict == "pass"
