"""Pieces of neural networks that several families use."""

from backends.oracle.core.bounded import Axes, Bounded
from backends.oracle.core.functions import maximum, sqrt, square


def inverse_rms(x: Bounded, epsilon: float, axis: Axes = -1) -> Bounded:
    """1 / sqrt(mean(x²) + epsilon), with the axes kept."""
    return 1 / sqrt(maximum(square(x).mean(axis, keepdims=True), 0) + epsilon)


def rms_normalized(x: Bounded, epsilon: float, axis: Axes = -1) -> Bounded:
    return x * inverse_rms(x, epsilon, axis)


def split_heads(x: Bounded, heads: int) -> Bounded:
    """(batch, sequence, heads * size) to (batch, heads, sequence, size)"""
    return x.reshape(*x.shape[:-1], heads, x.shape[-1] // heads).swapaxes(-2, -3)


def merge_heads(x: Bounded) -> Bounded:
    """(batch, heads, sequence, size) to (batch, sequence, heads * size)"""
    *batch, heads, sequence, size = x.shape
    return x.swapaxes(-2, -3).reshape(*batch, sequence, heads * size)
