"""Quantizing, dequantizing and integer products, with the ways in which runtimes get them wrong."""

from collections.abc import Callable

import numpy as np
from numpy.typing import DTypeLike

from backends.oracle.core.bounded import Axes, Bounded, Operand, bounded, is_moderate, rounded
from backends.oracle.core.context import Diagnosis, Envelope, Reading, arithmetic_of, current, defect, envelope, reading
from backends.oracle.core.functions import clip, monotone, stored, where
from generators.dtypes import Array, integer_range

QUANTIZED_ACTIVATIONS = Reading("quantized activations", of_activations=True)
FLOAT_ACTIVATIONS = Reading("float activations", of_activations=True)
# Each activation may be off by half a step of the 8-bit quantization that its op permits.
ANY_QUANTIZATION = Envelope("half a step per activation")
# This is enough for integers of 12 bits or more. DynamicQuantizeLSTM accepts it in place of half a step, which would
# grow along the sequence until it hid a scale that is 0.4% off.
FINE_QUANTIZATION = Envelope("a sixteenth of a step per activation", is_finer=True)
GROUPED_ACTIVATIONS = Envelope("activations quantized to 8 bits in groups")
_GROUP = 32
_MANY_WEIGHTS = 1 << 13
ROUNDS_BEFORE_ZERO_POINT = Reading("rounds before adding the zero point")
ROUNDS_AFTER_ZERO_POINT = Reading("rounds after adding the zero point")
INT16_SATURATION = Diagnosis("int16 saturation")
INT16_WRAPAROUND = Diagnosis("int16 wraparound")
ROUNDS_TIES_AWAY = Diagnosis("rounds ties away from zero")
TRUNCATES = Diagnosis("truncates instead of rounding")
WRAPS = Diagnosis("wraps instead of saturating")
_WRAPS_ABOVE = WRAPS.in_another_form()  # a conversion to an unsigned type takes negative numbers to 0 first

_WRONG_ROUNDINGS: dict[Diagnosis, Callable[[Array], Array]] = {
    ROUNDS_TIES_AWAY: lambda v: np.trunc(v + np.copysign(0.5, v)),
    Diagnosis("rounds ties up"): lambda v: np.floor(v + 0.5),
    TRUNCATES: np.trunc,
    Diagnosis("rounds down instead of to nearest"): np.floor,
}


def round_to_even(x: Operand) -> Bounded:
    """Exact away from a tie, and either neighbour near one."""
    wrong = [function for way, function in _WRONG_ROUNDINGS.items() if defect(way)]
    return monotone(wrong[0] if wrong else np.rint, x)


def saturate(x: Bounded, dtype: DTypeLike) -> Bounded:
    low, high = integer_range(np.dtype(dtype))
    if low == 0 and defect(_WRAPS_ABOVE):
        return monotone(lambda v: np.maximum(v, 0) % (high + 1), x)
    if defect(WRAPS):
        return monotone(lambda v: (v - low) % (high - low + 1) + low, x)
    return monotone(lambda v: np.clip(v, low, high), x)


def _with_room_for_a_shift(steps: Bounded, dtype: DTypeLike) -> Bounded:
    """Kernels may scale and shift in one multiply-add, whose constants and result round at the size of the range.

    An exact half step survives that, so that the rounding of ties can be tested.

    Any other value that comes within that rounding of a tie may go to either neighbour.
    """
    exact = (steps.radius == 0) & (2 * steps.value % 1 == 0)
    low, high = integer_range(np.dtype(dtype))
    room, inner = 8 * arithmetic_of("float32").unit * (high - low), current().arithmetic.inner
    if inner.dtype == np.float16 and high - low < 256:  # a quarter of a step. Wider codes do not fit that type at all
        room = 2 * inner.unit * (high - low)
    return steps.widened(np.where(exact, 0, room))


def quantize(x: Operand, scale: Operand, zero_point: Array | None, dtype: DTypeLike) -> Bounded:
    """saturate(round(x / scale) + zero_point)"""
    steps = _with_room_for_a_shift(bounded(x) / scale, dtype)
    offset = np.zeros(()) if zero_point is None else zero_point.astype(np.float64)
    if reading(ROUNDS_BEFORE_ZERO_POINT, ROUNDS_AFTER_ZERO_POINT) == ROUNDS_AFTER_ZERO_POINT:
        return saturate(round_to_even(steps + offset), dtype)
    whole = round_to_even(steps)
    return saturate(Bounded(whole.value + offset, whole.radius), dtype)


def centered(codes: Array, zero_point: Array | None) -> Array:
    """codes - zero_point, exactly."""
    return codes.astype(np.float64) - (0 if zero_point is None else zero_point.astype(np.float64))


def dequantize(codes: Array, scale: Operand, zero_point: Array | None) -> Bounded:
    return bounded(centered(codes, zero_point)) * scale


def dequantized_weights(codes: Array, zero: Bounded, scale: Bounded) -> Bounded:
    """(codes - zero) * scale. Kernels may also scale the two apart, and subtract the products."""
    context = current()
    if context.values_only:
        return Bounded((codes - zero.value) * scale.value)
    unit, size = context.arithmetic.unit, np.abs(scale.value)
    is_plain = codes.size >= _MANY_WEIGHTS and scale.is_exact and zero.is_exact and not np.any(zero.value % 1)
    if not (
        is_plain and is_moderate(scale.value) and np.abs(zero.value).max() <= 256 and context.storage != "bfloat16"
    ):
        apart = context.arithmetic.inner.unit * (np.abs(codes) + np.abs(zero.value)) * size
        return (stored(Bounded(codes) - zero) * scale).widened(2 * apart)
    # The same in a third of the passes: the difference is exact, and so is its product with a power of two.
    rounds = np.frexp(size)[0] != 0.5
    apart_unit = np.where(rounds, context.arithmetic.inner.unit, min(unit, arithmetic_of("float32").unit))
    apart, tiny = 2 * apart_unit * size, context.arithmetic.tiny
    weights = (codes - zero.value) * scale.value
    radius = np.abs(codes) * apart + (np.abs(zero.value) * apart + tiny * (size < tiny))
    radius += np.abs(weights) * (unit * rounds)
    return Bounded(weights, radius)


def maybe_in_groups(a: Bounded) -> Bounded:
    """The activations of a product with quantized weights, for a backend that quantizes them unasked."""
    return moved_by_rounding(a, half_int8_steps(a, _GROUP)) if envelope(GROUPED_ACTIVATIONS) and a.size else a


def moved_by_rounding(a: Bounded, error: Array) -> Bounded:
    """Every format has a zero, so rounding moves no element by more than its own size."""
    return a.widened(np.fmin(error, np.abs(a.value) + a.radius))


def half_int8_steps(A: Bounded, block_size: int) -> Array:
    """For each activation, the most that quantizing its block to int8 can move it."""
    steps = int8_steps(Bounded(np.abs(A.value) + A.radius), block_size)
    return np.asarray((steps.value + steps.radius) / 2)


def int8_steps(A: Bounded, block_size: int) -> Bounded:
    """For each activation, the step that maps the largest of its block to 127."""
    starts = np.arange(0, A.shape[-1], block_size)
    largest = abs(A).rearranged(lambda array: np.maximum.reduceat(array, starts, axis=-1))
    return where(largest.value > 0, largest / 127, 1)[..., np.arange(A.shape[-1]) // block_size]


def unpack(packed: Array, bits: int) -> Array:
    """The codes of each byte along the last axis, low bits first."""
    codes = np.stack([(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)], axis=-1)
    return codes.reshape(*packed.shape[:-1], packed.shape[-1] * (8 // bits))


def _lost_to_int16_saturation(a: Array, b: Array) -> tuple[Array, Array]:
    """x86 without VNNI adds each pair of uint8 by int8 products in a saturating int16.

    Also returns how far that loss can move if every element of `a` is off by one.
    """
    lost, reach = np.zeros((2, *np.shape(a @ b)))
    for k in range(0, a.shape[-1] - 1, 2):
        pair = a[..., k : k + 2] @ (b[..., k : k + 2, :] if b.ndim > 1 else b[k : k + 2])
        lost += np.clip(pair, -(2**15), 2**15 - 1) - pair
        reach += 256 * (np.abs(pair) > 2**15 - 256)
    return lost, reach


def _eight_apart(marks: Array, axis: int) -> Array:
    """Along that axis, whether both of the places k and k + 8 are marked, for each such pair in a run of 16."""
    firsts = np.flatnonzero(np.arange(marks.shape[axis] - 8) % 16 < 8)
    return np.asarray(marks.take(firsts, axis) & marks.take(firsts + 8, axis), np.float32)


def _lowest_weight_pairs(b: Array) -> Array:
    return _eight_apart(b == -128, max(b.ndim - 2, 0))


def _lost_to_int16_wraparound(a: Array, a_radius: Array, b: Array) -> tuple[Array, Array]:
    """Arm without dot products makes all codes int8, and adds two products in an int16. Twice -128 * -128 wraps.

    Also returns how far that loss can move within the radius of `a`.
    """
    lowest, pairs = -128 if np.any(a < 0) else 0, _lowest_weight_pairs(b)
    fewest, most = (_eight_apart(codes < lowest + 1, -1) @ pairs for codes in (a + a_radius, a - a_radius))
    return -(2.0**16) * (most + fewest) / 2, 2.0**16 * (most - fewest) / 2


def _wraps_in_int16(b: Array) -> bool:
    return bool(_lowest_weight_pairs(b).any()) and defect(INT16_WRAPAROUND)


def overflows_in_int16(b: Array) -> bool:
    """Whether a product with these weights has either defect."""
    return b.dtype == np.int8 and (defect(INT16_SATURATION) or _wraps_in_int16(b))


def most_lost_in_int16(b: Array) -> Array:
    """For each column of a matrix that `overflows_in_int16`, whatever the uint8 codes that it is multiplied with."""
    if not defect(INT16_SATURATION):
        return np.asarray(2.0**16 * _lowest_weight_pairs(b).sum(0))
    pairs = b[: len(b) // 2 * 2].astype(np.float64).reshape(len(b) // 2, 2, b.shape[1])
    return np.asarray(np.maximum(255 * np.abs(pairs.sum(1)) - (2**15 - 1), 0).sum(0))


def integer_matmul(a: Bounded, a_zero_point: Array | None, b: Array, b_zero_point: Array | None) -> Bounded:
    """a @ (b - b_zero_point) in exact integers, then converted to float.

    `a` comes with `a_zero_point` already taken off, since a code and its zero point can be uncertain together.
    """
    weights = centered(b, b_zero_point)
    product, radius = a.value @ weights, 0.0 if a.is_exact else a.radius @ np.abs(weights)
    if overflows_in_int16(b):
        codes = a.value + (0 if a_zero_point is None else a_zero_point)
        if defect(INT16_SATURATION):
            lost, reach = _lost_to_int16_saturation(codes, b.astype(np.float64))
        else:
            lost, reach = _lost_to_int16_wraparound(codes, a.radius, b)
        product, radius = product + lost, radius + reach * a.radius.any()
    return rounded(product, radius)


def dynamic_quantized_matmul(
    a: Bounded, b: Array, b_scale: Bounded, b_zero_point: Array | None, together: Axes = None
) -> Bounded:
    """a @ dequantize(b), where `a` is first quantized to uint8 over its own range, as by DynamicQuantizeLinear.

    One range spans the axes `together`, or all of them.
    """
    low, high = (extreme(together, keepdims=together is not None, initial=0) for extreme in (a.min, a.max))
    step = where(high.value == low.value, 1, (high - low) / 255)
    if (high - low).is_exact and np.all((np.frexp(step.value)[0] == 0.5) & (step.value > current().arithmetic.tiny)):
        step = Bounded(step.value)  # 255 times its rounded reciprocal is 1 again, so ties can be tested
    share = 1 / 2 if envelope(ANY_QUANTIZATION) else 1 / 16 if envelope(FINE_QUANTIZATION) else 0  # of a step
    if share or reading(QUANTIZED_ACTIVATIONS, FLOAT_ACTIVATIONS) == FLOAT_ACTIVATIONS:
        weights = dequantized_weights(
            b.astype(np.float64), Bounded(0 if b_zero_point is None else b_zero_point), b_scale
        )
        used = moved_by_rounding(a, (step.value + step.radius) * share) if share else a
        return maybe_in_groups(used) @ weights
    zero_point = round_to_even(-low / step)
    codes = clip(round_to_even(a / step), -zero_point, 255 - zero_point)
    return integer_matmul(codes, zero_point.value, b, b_zero_point) * (step * b_scale)
