"""Dropout. Which elements are dropped is the backend's choice, and all else follows from that."""

import math

import numpy as np

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import observed, other_answers_if, wanted
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import stored, where
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array

# A fair draw is called unfair less often than this.
FALSE_ALARM_RATE = 1e-12
_WORD_BITS = 32


def _is_plausible(kept: Array, ratio: float) -> bool:
    """By Hoeffding's inequality."""
    deviation = abs(np.count_nonzero(kept) - (1 - ratio) * kept.size)
    return bool(deviation <= math.sqrt(kept.size * math.log(2 / FALSE_ALARM_RATE) / 2))


def _choice(if_kept: Bounded, if_dropped: Bounded, ratio: float, mask: Array | None) -> Array:
    """Which elements are kept: as the backend's mask or output shows, if that is plausible, else by a draw of ours."""
    telling = np.ones(if_kept.shape, bool)
    if mask is None and (output := observed("output", if_kept.shape)) is not None and output.dtype.kind != "O":
        numbers = output.astype(np.float64)
        mask = np.abs(numbers - if_kept.value) <= np.abs(numbers - if_dropped.value)
        telling = np.abs(if_kept.value - if_dropped.value) > 2 * stored(if_kept.widened(if_kept.radius)).radius
    if mask is not None and _is_plausible(mask[telling], ratio):
        return mask
    return np.random.default_rng(0).random(if_kept.shape) >= ratio


def _dropout(
    x: Bounded, residual: Bounded | None, ratio: Bounded | None, training_mode: Array | None, mask: Array | None
) -> tuple[Bounded, Array]:
    """`mask` is the backend's."""
    if_dropped = Bounded(np.zeros(x.shape)) if residual is None else residual
    ratio = bounded(0.5) if ratio is None else ratio.reshape()
    if training_mode is None or not training_mode.item() or ratio.value == 0:
        return x + if_dropped, np.ones(x.shape, bool)
    # Kernels hold the ratio as a float32, whatever its type.
    if_kept = stored(x * stored(stored(1 / (1 - stored(ratio, np.float32)), np.float32))) + if_dropped
    other_answers_if(x.size)
    kept = _choice(if_kept, if_dropped, float(ratio.value), mask)
    return where(kept, if_kept, if_dropped), kept


def _bitmask_dropout(
    x: Bounded, residual: Bounded | None, ratio: Bounded | None, training_mode: Array | None
) -> tuple[Bounded, Array]:
    """Element n has bit n % 32 of word n // 32. The spare bits of the last word are the backend's."""
    shifts, word_count = np.arange(_WORD_BITS), -(-x.size // _WORD_BITS)
    words = observed("mask", (word_count,))
    other_answers_if(wanted("mask") and x.size % _WORD_BITS)
    bits = np.zeros(word_count * _WORD_BITS, np.int64)
    if words is not None:
        bits = (words.astype(np.int64)[:, None] >> shifts).ravel() & 1
    mask = None if words is None else bits[: x.size].reshape(x.shape) == 1
    output, kept = _dropout(x, residual, ratio, training_mode, mask)
    bits[: x.size] = kept.ravel()
    return output, (bits.reshape(word_count, _WORD_BITS) << shifts).sum(-1).astype(np.uint32)


@validity_of("BitmaskDropout")
def _check_dropout(node: Validity) -> None:
    node.scalar("ratio", "training_mode")
    if node.has("ratio"):
        node.let(ratio=float(node["ratio"].item()))
        node.require("0 <= ratio < 1")


@validity_of("BiasDropout", "BitmaskBiasDropout")
def _check_bias_dropout(node: Validity) -> None:
    _check_dropout(node)
    node.shape("data", "*data_shape")
    node.shape("bias", "*data_shape", *["data_shape[-1]"] * bool(node.data_shape))
    node.shape("residual", "*data_shape")


@formula
def BiasDropout(
    data: Bounded,
    bias: Bounded,
    residual: Bounded | None,
    ratio: Bounded | None,
    training_mode: Array | None,
    *,
    seed: int | None = None,
) -> tuple[Bounded, Array]:
    mask = observed("mask", data.shape)
    return _dropout(stored(data + bias), residual, ratio, training_mode, None if mask is None else mask != 0)


@formula
def BitmaskDropout(
    data: Bounded, ratio: Bounded | None, training_mode: Array | None, *, seed: int | None = None
) -> tuple[Bounded, Array]:
    return _bitmask_dropout(data, None, ratio, training_mode)


@formula
def BitmaskBiasDropout(
    data: Bounded,
    bias: Bounded,
    residual: Bounded | None,
    ratio: Bounded | None,
    training_mode: Array | None,
    *,
    seed: int | None = None,
) -> tuple[Bounded, Array]:
    return _bitmask_dropout(stored(data + bias), residual, ratio, training_mode)
