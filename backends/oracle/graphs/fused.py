"""How a fusion may round otherwise than the nodes that it replaces. None of it needs to know a pattern.

Every graph is allowed to add terms in another order, to take a variance in one pass, and to fold a scale into weights.
Larger departures are by design too, but each is a reading or an envelope, which a pass names where it needs it: int8
activations in a fused MatMulNBits, a float bias or float weights that get quantized, two quantizations in a row that
are merged, and OpenVINO's quantized convolution that is not rounded before a sum.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import ml_dtypes
import numpy as np

from backends.oracle.block_quantized import maybe_in_int8
from backends.oracle.convolution import convolve_integers
from backends.oracle.core.bounded import Bounded, summation_error
from backends.oracle.core.context import Envelope, current, defect, envelope
from backends.oracle.core.layers import ORDINARY_MEAN
from backends.oracle.core.quantization import (
    INT16_SATURATION,
    INT16_WRAPAROUND,
    integer_matmul,
    maybe_in_groups,
)
from backends.oracle.graphs.standard import EXACT, value_of
from generators.dtypes import Array, DType, is_float

QUANTIZED_BIAS = Envelope("a float bias is rounded to the steps of its quantized product")
QUANTIZED_WEIGHTS = Envelope("float weights are rounded to 8 bits where their input is quantized")
UNROUNDED_RESIDUAL = Envelope("a quantized convolution is not rounded before a sum")
MERGED_QUANTIZATIONS = Envelope("two quantizations in a row are merged into one")
MOVERS = {
    "Identity",
    "Constant",
    "Transpose",
    "Reshape",
    "Flatten",
    "Unsqueeze",
    "Squeeze",
    "Expand",
    "Gather",
    "Slice",
}
_LINEAR = MOVERS | {"Add", "Sub", "Sum", "Mul", "Div", "Cast", "BatchNormalization"}
_MOST_COUNTED = 128  # bfloat16 holds each sum of two such numbers
_BLOCK = 32  # of the activations, where the weights have no blocks


@dataclass(frozen=True)
class Held:
    """A tensor, with what a later node must know of its making."""

    values: Bounded | Array
    dtype: DType
    terms: int = 0  # of the sum of products that it comes from
    block: int = 0  # of the quantized weights that it comes from
    step: float = 0.0  # the largest scale of the codes that it comes from
    mean: float = 0.0  # the size of the mean that it is, or that has been taken off it
    is_convolved: bool = False  # it is a convolution's result, or that quantized, or dequantized again
    is_counted: bool = False  # it holds small whole numbers that were cast from integers, as a mask does
    is_requantized: bool = False  # it is a float that was quantized, or that dequantized again
    earlier_step: float = 0.0  # the largest scale of a quantization right before its own
    made_of: Sequence["Held"] = ()  # the codes, scale and zero point that it is dequantized from
    open: Array | None = None  # true where an element cannot be judged
    spare_from: tuple[int, int] | None = None
    spoils: bool = False  # it has open elements or a new infinity, so what is computed from it cannot be judged


def _largest(values: Any) -> float:
    return float(np.abs(values.value).max(initial=0))


def _refolded(weights: Held) -> Bounded | Array:
    """A scale that follows may be folded into the weights, which are then stored in their type again."""
    if not isinstance(weights.values, Bounded) or not is_float(weights.dtype) or current().values_only:
        return weights.values
    return weights.values.widened(float(ml_dtypes.finfo(weights.dtype).eps) * np.abs(weights.values.value))


def _unrounded(term: Held) -> float:
    return term.step / 2 if term.is_convolved and term.step and envelope(UNROUNDED_RESIDUAL) else 0.0


def before(op: str, inputs: Sequence[Held | None]) -> list[Bounded | Array | None]:
    """The operands of a node."""
    operands = [one.values if one else None for one in inputs]
    first, weights = operands[0] if operands else None, inputs[1] if len(inputs) > 1 else None
    if op in ("Add", "Sub", "Sum") and inputs[0] and is_float(inputs[0].dtype) and not current().values_only:
        # Terms may be added in another order, and a sum of products may start from one of them.
        terms = max(one.terms for one in inputs if one)
        share = current().arithmetic.unit + (sum(summation_error(terms)) if terms else 0)
        floats = [(one.values, _unrounded(one)) for one in inputs if one and isinstance(one.values, Bounded)]
        return [values.widened(share * np.abs(values.value) + unrounded) for values, unrounded in floats]
    if op in ("MatMul", "Gemm", "Conv", "ConvTranspose", "BatchNormalization"):
        operands[1:] = [_refolded(one) if one else None for one in inputs[1:]]
    if op in ("Gemm", "Conv", "ConvTranspose") and inputs[0] and inputs[0].step and weights:
        weight_step = weights.step
        if not weight_step and isinstance(operands[1], Bounded) and envelope(QUANTIZED_WEIGHTS):
            weight_step = float(np.ptp(np.append(operands[1].value, 0))) / 255
            operands[1] = operands[1].widened(weight_step / 2)
        bias = inputs[2] if len(inputs) > 2 else None
        is_float_bias = bias and not bias.step and weight_step
        if is_float_bias and isinstance(operands[2], Bounded) and envelope(QUANTIZED_BIAS):
            operands[2] = operands[2].widened(inputs[0].step * weight_step / 2)
    if op in ("MatMul", "Gemm") and weights and weights.block and isinstance(first, Bounded) and first.size:
        used = maybe_in_int8(first, weights.block)
        return [maybe_in_groups(first) if used is first else used, *operands[1:]]
    return operands


def _as_codes(operand: Held | None) -> tuple[Array, Array, Array] | None:
    """Its 8-bit codes, scale and zero point."""
    parts: list[Any] = [one.values for one in operand.made_of] if operand else []
    if not parts or not isinstance(parts[0], np.ndarray) or parts[0].dtype not in (np.int8, np.uint8):
        return None
    codes, scale, zero, *_ = *parts, 0
    return codes, scale.value.ravel(), np.ravel(getattr(zero, "value", zero))


def saturated(op: str, attributes: Mapping[str, Any], inputs: Sequence[Held | None], result: Any) -> Any:
    """A product of dequantized codes is fused to a product of the codes, and so can have that kernel's defect."""
    pair = [_as_codes(one) for one in inputs[:2]] if op in ("Conv", "MatMul", "Gemm") else [None]
    if not (pair[0] and pair[1]) or pair[1][0].dtype != np.int8:
        return result
    (a, a_scale, a_zero), (b, b_scale, b_zero) = pair[0], pair[1]
    if not (defect(INT16_SATURATION) or (np.any(b == -128) and defect(INT16_WRAPAROUND))):
        return result
    shift = 128.0 * (a.dtype == np.int8)  # the optimiser makes the activations unsigned
    a, a_zero = a + shift, a_zero.item() + np.array(shift)
    if op == "Conv":
        sums = [convolve_integers(a, a_zero, one, b_zero, **attributes).value for one in (b, b.astype(np.int16))]
        return result + np.moveaxis((sums[0] - sums[1]) * a_scale * b_scale, -1, 1)
    a, b = a.T if attributes.get("transA") else a, b.T if attributes.get("transB") else b
    sums = [integer_matmul(Bounded(a - a_zero), a_zero, one, b_zero).value for one in (b, b.astype(np.int16))]
    return result + (sums[0] - sums[1]) * a_scale * b_scale * attributes.get("alpha", 1)


def _is_small_and_whole(operand: Held) -> bool:
    values = operand.values
    if isinstance(values, Bounded) and not values.is_exact:
        return False
    numbers = value_of(values)
    return numbers.dtype.kind in "biuf" and bool(((np.abs(numbers) <= _MOST_COUNTED) & (numbers % 1 == 0)).all())


def _with_merging(op: str, inputs: Sequence[Held], result: Held) -> Held:
    """Of a quantizer. The merged one has the range that both share, in steps of its own."""
    source = inputs[0]
    if op == "QuantizeLinear":
        follows_another = source.is_requantized and bool(source.step)
        return replace(result, is_requantized=True, earlier_step=source.step if follows_another else 0.0)
    values = result.values
    if source.earlier_step and isinstance(values, Bounded) and envelope(MERGED_QUANTIZATIONS):
        values = values.widened(source.earlier_step + _largest(inputs[1].values))
    return replace(result, values=values, is_requantized=source.is_requantized)


def after(op: str, attributes: Mapping[str, Any], inputs: Sequence[Held], result: Held) -> Held:
    if op in ("QuantizeLinear", "DequantizeLinear"):
        result = _with_merging(op, inputs, result)
    values = result.values
    if isinstance(values, Bounded) and is_float(result.dtype) and inputs:
        # `1 - mask` is exact in any order and type. A rounding there would be multiplied by a fill of -3e38.
        if op == "Cast" and not is_float(inputs[0].dtype):
            result = replace(result, is_counted=_is_small_and_whole(inputs[0]))
        elif op in MOVERS or op == "Cast":
            result = replace(result, is_counted=inputs[0].is_counted)
        elif op in ("Add", "Sub") and any(one.is_counted for one in inputs) and all(map(_is_small_and_whole, inputs)):
            return replace(result, values=Bounded(values.value), is_counted=True)
    if op in MOVERS and inputs:  # an optimiser drops such a node, or moves a quantization past it
        result = replace(result, step=inputs[0].step, is_requantized=inputs[0].is_requantized)
    if op == "Conv" or (op in ("QuantizeLinear", "DequantizeLinear") and inputs[0].is_convolved):
        result = replace(result, is_convolved=True)
    if op in _LINEAR or op == "Pow":
        terms, mean = max((one.terms for one in inputs), default=0), max((one.mean for one in inputs), default=0)
        is_weight = op in MOVERS | {"Cast"} and bool(inputs)
        result = replace(result, terms=terms, mean=mean, block=inputs[0].block if is_weight else 0)
    elif op in ("MatMul", "MatMulInteger"):
        result = replace(result, terms=inputs[0].values.shape[-1])
    elif op in ("Gemm", "Conv", "ConvTranspose"):
        result = replace(result, terms=inputs[1].values.size // max(values.shape[-1 if op == "Gemm" else 1], 1))
    elif op == "DequantizeLinear":
        result = replace(
            result, block=attributes.get("block_size") or _BLOCK, step=_largest(inputs[1].values), made_of=inputs
        )
    if not isinstance(values, Bounded) or not is_float(result.dtype) or op in EXACT or current().values_only:
        return result
    # A step that happens to be exact here need not be so in another form.
    extra = current().arithmetic.unit * np.abs(values.value)
    if op == "ReduceMean" and values.size:
        # A variance may be taken in one pass, as in the formula of a layer normalization.
        cancellation = 2 * sum(summation_error(inputs[0].values.size // values.size))
        extra = extra + cancellation * min(inputs[0].mean, ORDINARY_MEAN) ** 2
        result = replace(result, mean=_largest(values))
    return replace(result, values=values.widened(extra))
