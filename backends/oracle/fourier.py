"""Fourier transforms and complex products. A complex number is a last axis of two."""

import math

import numpy as np

from backends.oracle.core.bounded import Bounded, summation_error
from backends.oracle.core.context import current
from backends.oracle.core.evaluation import formula
from backends.oracle.core.functions import FUNCTION_UNITS, stack, stored
from generators.dtypes import Array
from generators.errors import InputError


def _product(a: Bounded, b: Bounded, c: Bounded, d: Bounded) -> Bounded:
    """(a + bi)(c + di)"""
    return stack([stored(a * c) - stored(b * d), stored(a * d) + stored(b * c)], -1)


@formula
def ComplexMul(A: Bounded, B: Bounded) -> Bounded:
    return _product(A[..., 0], A[..., 1], B[..., 0], B[..., 1])


@formula
def ComplexMulConj(A: Bounded, B: Bounded) -> Bounded:
    return _product(A[..., 0], A[..., 1], B[..., 0], -B[..., 1])


def _signal_axes(signal_ndim: int, normalized: int, onesided: int) -> tuple[int, ...]:
    if normalized or not onesided:
        raise InputError("`normalized` must be 0 and `onesided` must be 1")
    return tuple(range(-signal_ndim, 0))


def _transform_error(magnitudes: Array, radii: Array, axes: tuple[int, ...], terms: int) -> Array:
    """Each output sums all inputs, turned by rounded twiddle factors. A fast transform does so in log2(n) stages."""
    stages = math.log2(max(terms, 2))
    relative = sum(summation_error(terms)) + stages * FUNCTION_UNITS * current().arithmetic.unit
    return np.asarray(np.sum(radii + relative * magnitudes, axes, keepdims=True))


@formula
def Rfft(X: Bounded, *, signal_ndim: int = 1, normalized: int = 0, onesided: int = 1) -> Bounded:
    axes = _signal_axes(signal_ndim, normalized, onesided)
    spectrum = np.fft.rfftn(X.value, axes=axes)
    radius = _transform_error(np.abs(X.value), X.radius, axes, math.prod(X.shape[-signal_ndim:]))
    return Bounded(np.stack([spectrum.real, spectrum.imag], -1), radius[..., None])


@formula
def Irfft(X: Bounded, *, signal_ndim: int, normalized: int = 0, onesided: int = 1) -> Bounded:
    axes = _signal_axes(signal_ndim, normalized, onesided)
    spectrum = X.value[..., 0] + 1j * X.value[..., 1]
    signal = np.fft.irfftn(spectrum, axes=axes)
    terms = math.prod(signal.shape[-signal_ndim:])
    # Each bin counts for its mirror image too.
    return Bounded(signal, 2 / terms * _transform_error(np.abs(spectrum), X.radius.sum(-1), axes, terms))
