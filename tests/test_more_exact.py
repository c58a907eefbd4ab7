"""Where an op only permits a lower precision, a kernel that is more exact is right, and a coarser one is not."""

from dataclasses import replace
from functools import cache, partial
from itertools import islice

import numpy as np
import pytest

from backends.oracle import block_quantized, experts, integer_matmul, recurrent
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.quantization import ANY_QUANTIZATION, FINE_QUANTIZATION, FLOAT_ACTIVATIONS, dequantize
from backends.oracle.permitted import WITHIN_BFLOAT16, WITHIN_FLOAT16
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from generators.case import Case, Input
from generators.drawing import draw_cases
from tests.planted import Planted, right, scaled

BANDS = {2: WITHIN_FLOAT16.text, 3: WITHIN_BFLOAT16.text, 4: ANY_QUANTIZATION.text}


def by_blocks(x, size, quantize):
    size = size or max(x.shape[-1], 1)
    return np.concatenate([quantize(block) for block in np.split(x, range(size, x.shape[-1], size), -1)], -1)


def symmetric(x, bits=8, size=0, rounding=np.rint, scale_dtype=np.float64):
    def quantize(block):
        step = np.abs(block).max(-1, keepdims=True, initial=0) / (2 ** (bits - 1) - 1)
        return rounding(block / np.where(step, step, 1)) * step.astype(scale_dtype)

    return by_blocks(x, size, quantize)


def with_zero_points(x, size=0):
    def quantize(block):
        low, high = block.min(-1, keepdims=True, initial=0), block.max(-1, keepdims=True, initial=0)
        step = np.where(high > low, (high - low) / 255, 1)
        zero = np.rint(-low / step)
        return (np.clip(np.rint(block / step) + zero, 0, 255) - zero) * step

    return by_blocks(x, size, quantize)


def with_mantissa(x, bits):
    fraction, exponent = np.frexp(x)
    return np.ldexp(np.rint(fraction * 2**bits) / 2**bits, exponent)


# Each way to hold the activations, from them and the block's size, with the strictest level that permits it.
MORE_EXACT = {
    "int16 in blocks": (2, lambda x, size: symmetric(x, 16, size)),
    "int16 in rows": (2, lambda x, size: symmetric(x, 16)),
    "13 bits of mantissa": (2, lambda x, size: with_mantissa(x, 13)),
    "10 bits of mantissa": (3, lambda x, size: with_mantissa(x, 10)),
    "int8 in shorter blocks": (4, lambda x, size: symmetric(x, 8, 8)),
    "uint8 with zero points": (4, with_zero_points),
    "int8 with scales in float16": (4, lambda x, size: symmetric(x, 8, size, scale_dtype=np.float16)),
}
# And with the most lenient level that must catch it.
COARSER = {
    "9 bits of mantissa": (2, lambda x, size: with_mantissa(x, 9)),
    "int8": (3, lambda x, size: symmetric(x, 8, size)),
    "int6": (4, lambda x, size: symmetric(x, 6, size)),
}


@cache
def cases_of(op, level=None, count=12):
    """Small ones with float32 activations, on which each way differs."""
    drawn = (case for _, case in draw_cases(op, 0, 200))
    usable = (one for one in drawn if one.inputs[0].value.dtype == np.float32 and 8 < one.inputs[0].value.size < 3000)
    leveled = {} if level is None else {"accuracy_level": level}
    return [replace(one, attributes=one.attributes | leveled, consumer=False) for one in islice(usable, count)]


def kernel(monkeypatch, *patches, switches=()):
    """The oracle's formula, with one step replaced while the kernel runs and not while it is judged."""

    def compute(case):
        with monkeypatch.context() as patched:
            for module, name, step in patches:
                patched.setattr(module, name, step)
            return right(case, *switches)

    return Planted(compute)


def holding(monkeypatch, hold):
    def at_level(A, level, size):
        return Bounded(hold(A.value, size)) if level else A

    return kernel(monkeypatch, (block_quantized, "at_accuracy_level", at_level))


def results(backend, cases):
    """Without diagnoses, which take long where none fits."""
    return [Checker(backend, lambda _: Hints(evaluations=0)).check([case]) for case in cases]


def assert_right(found, band):
    assert not [one.why for one in found if one.causes]
    assert any(band in one.reading and one.verdict == "pass" and not one.loose for one in found)


@pytest.mark.parametrize(
    ("way", "level"), [(way, n) for way, (least, _) in MORE_EXACT.items() for n in range(least, 5)]
)
def test_a_more_exact_kernel_passes_under_the_name_of_its_level(monkeypatch, way, level):
    assert_right(results(holding(monkeypatch, MORE_EXACT[way][1]), cases_of("MatMulNBits", level)), BANDS[level])


@pytest.mark.parametrize(("way", "level"), [(way, n) for way, (most, _) in COARSER.items() for n in range(1, most + 1)])
def test_a_coarser_kernel_is_caught(monkeypatch, way, level):
    found = results(holding(monkeypatch, COARSER[way][1]), cases_of("MatMulNBits", level))
    assert any(one.verdict == "mismatch" for one in found)


def test_level_1_permits_nothing(monkeypatch):
    found = results(holding(monkeypatch, MORE_EXACT["13 bits of mantissa"][1]), cases_of("MatMulNBits", 1))
    assert any(one.verdict == "mismatch" for one in found)


@pytest.mark.parametrize("level", BANDS)
def test_a_tight_reading_is_still_preferred(level):
    assert {one.reading for one in results(Planted(), cases_of("MatMulNBits", level))} == {FLOAT_ACTIVATIONS.text}


@pytest.mark.parametrize("op", ["MatMulNBitsMlp", "MatMulNBitsQkv", "MatMulNBitsQLoRA"])
@pytest.mark.parametrize(("way", "level"), [("int16 in blocks", 3), ("int8 in shorter blocks", 4)])
def test_the_fusions_of_matmul_nbits_accept_the_same(monkeypatch, op, way, level):
    assert_right(results(holding(monkeypatch, MORE_EXACT[way][1]), cases_of(op, level)), BANDS[level])


def row_of(activations, weight, level):
    """A product of one row with K weights that are all alike."""
    K = len(activations)
    B, scales = np.full((1, K // 32, 32), 128 + weight, np.uint8), np.ones((1, K // 32), np.float32)
    inputs = Input("A", np.float32([activations])), Input("B", B), Input("scales", scales)
    return Case("MatMulNBits", {"K": K, "N": 1, "bits": 8, "block_size": 32, "accuracy_level": level}, inputs, ("Y",))


@pytest.mark.parametrize("K", [64, 1024])
def test_errors_that_all_go_one_way_are_within_the_band(monkeypatch, K):
    case = row_of(np.tile([127, *[0.49] * 31], K // 32), 3, level=4)
    backend = holding(monkeypatch, lambda x, size: 0.99 * symmetric(x, 8, size) + 0.01 * x)
    assert Checker(backend).check([case]).reading == BANDS[4]


@pytest.mark.parametrize(("rows", "columns"), [(1, 64), (64, 2)])
@pytest.mark.parametrize("way", MORE_EXACT)
def test_long_sums_of_a_language_model_are_judged_the_same(monkeypatch, way, rows, columns):
    """With an outlier in each row, and weights that lean to one side, so that the outputs share their errors."""
    (level, hold), rng, K = MORE_EXACT[way], np.random.default_rng(0), 2048
    A = rng.standard_normal((rows, K), np.float32)
    A[:, 7] *= 30
    B, scales = rng.integers(100, 200, (columns, K // 32, 32), np.uint8), np.full((columns, K // 32), 0.01, np.float32)
    attributes = {"K": K, "N": columns, "bits": 8, "block_size": 32, "accuracy_level": level}
    case = Case("MatMulNBits", attributes, (Input("A", A), Input("B", B), Input("scales", scales)), ("Y",))
    assert results(holding(monkeypatch, hold), [case])[0].verdict == "pass"
    assert results(holding(monkeypatch, lambda x, size: 1.2 * hold(x, size)), [case])[0].verdict == "mismatch"


def test_int8_that_truncates_is_beyond_the_band(monkeypatch):
    backend = holding(monkeypatch, lambda x, size: symmetric(x, 8, size, np.trunc))
    assert Checker(backend).check([row_of([127, *[1.9] * 31], 3, level=4)]).verdict == "mismatch"


def test_a_block_of_zeros_widens_nothing():
    case = row_of([1e-3] * 32 + [0] * 32, 3, level=4)
    assert Checker(Planted(lambda case: scaled(right(case), 1.01))).check([case]).verdict == "mismatch"


@pytest.mark.parametrize(
    ("level", "bits", "size", "is_right"), [(4, 16, 0, True), (4, 8, 8, True), (4, 4, 8, False), (1, 8, 8, False)]
)
def test_experts_may_be_more_exact_than_int8(monkeypatch, level, bits, size, is_right):
    def layer(weights, bias, exact_layer=experts._layer):
        project = exact_layer(weights, bias)
        return lambda x, number: project(Bounded(symmetric(x.value, bits, size)), number)

    found = results(kernel(monkeypatch, (experts, "_layer", layer)), cases_of("QMoE", level))
    if is_right:
        assert_right(found, BANDS[4])
    else:
        assert any(one.verdict == "mismatch" for one in found)


@pytest.mark.parametrize(
    ("op", "hold", "band"),
    [
        ("DynamicQuantizeMatMul", with_zero_points, BANDS[4]),
        ("DynamicQuantizeMatMul", partial(symmetric, bits=12), BANDS[4]),
        ("DynamicQuantizeMatMul", partial(symmetric, bits=5), None),
        ("DynamicQuantizeLSTM", partial(symmetric, bits=12), FINE_QUANTIZATION.text),
        ("DynamicQuantizeLSTM", partial(symmetric, bits=5), None),
    ],
)
def test_dynamic_quantization_may_be_finer_than_one_range(monkeypatch, op, hold, band):
    def product(a, b, b_scale, b_zero_point, together=None):
        return Bounded(hold(a.value)) @ dequantize(b, b_scale, b_zero_point)

    patches = [(module, "dynamic_quantized_matmul", product) for module in (integer_matmul, recurrent)]
    found = results(kernel(monkeypatch, *patches, switches=[FLOAT_ACTIVATIONS]), cases_of(op))
    if band:
        assert_right(found, band)
    else:
        assert any(one.verdict == "mismatch" for one in found)


def in_one_range(x):
    return with_zero_points(x.reshape(1, -1)).reshape(x.shape)


def by_steps(x):
    return np.reshape([in_one_range(step) for step in x], x.shape) if x.ndim == 3 else in_one_range(x)


@pytest.mark.parametrize(
    ("hold", "reading"), [(by_steps, recurrent.RANGE_OF_EACH_STEP), (with_zero_points, recurrent.RANGE_OF_EACH_ROW)]
)
@pytest.mark.parametrize("factor", [1, 1.01])
def test_an_lstm_may_quantize_each_step_or_row_apart(monkeypatch, hold, reading, factor):
    def product(a, b, b_scale, b_zero_point, together=None):
        return Bounded(factor * hold(a.value)) @ dequantize(b, b_scale, b_zero_point)

    backend = kernel(monkeypatch, (recurrent, "dynamic_quantized_matmul", product), switches=[FLOAT_ACTIVATIONS])
    found = results(backend, cases_of("DynamicQuantizeLSTM"))
    if factor == 1:
        assert_right(found, reading.text)
    else:
        assert sum(one.verdict == "mismatch" for one in found) > len(found) / 2


@pytest.mark.parametrize(
    ("op", "level", "defect"),
    [
        ("MatMulNBits", 3, "`zero_points` is ignored"),
        ("MatMulNBits", 4, "`zero_points` is ignored"),
        ("MatMulNBits", 4, "`bias` is ignored"),
        ("QMoE", 4, "returns zeros"),
        ("DynamicQuantizeMatMul", None, "int16 saturation"),
        ("DynamicQuantizeMatMul", None, "`b_zero_point` is ignored"),
    ],
)
def test_a_defect_keeps_its_diagnosis(op, level, defect):
    checker = Checker(Planted(lambda case: right(case, defect)))
    found = [checker.check([case]) for case in cases_of(op, level, count=4 if op == "QMoE" else 25)]
    assert {one.why for one in found if one.causes} == {defect}


def test_fast_gelu_may_have_constants_of_float32_in_a_float64_model():
    """They are nearer to the true ones than the six digits of the schema."""
    x = np.linspace(-3, 3, 601)
    case = Case("FastGelu", {}, (Input("X", x),), ("Y",))

    def with_constants(root, factor):
        return lambda _: [0.5 * x * (1 + np.tanh(root * (x + factor * x**3)))]

    as_float32 = with_constants(float(np.float32((2 / np.pi) ** 0.5)), float(np.float32(0.044715)))
    assert Checker(Planted(as_float32)).check([case]).verdict == "pass"
    assert Checker(Planted(with_constants(0.7979, 0.044715))).check([case]).verdict == "mismatch"
