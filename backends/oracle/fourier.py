"""Fourier transforms and complex products. A complex number is a last axis of two."""

import math

import numpy as np

from backends.oracle.core.bounded import Bounded, summation_error
from backends.oracle.core.context import current
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import FUNCTION_UNITS, stack, stored
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array


def _product(a: Bounded, b: Bounded, c: Bounded, d: Bounded) -> Bounded:
    """(a + bi)(c + di)"""
    return stack([stored(a * c) - stored(b * d), stored(a * d) + stored(b * c)], -1)


@validity_of("ComplexMul", "ComplexMulConj")
def _complex_mul(node: Validity) -> None:
    node.shape("A", "..., 2")
    node.shape("B", "..., 2")
    node.computes(*node.broadcast("`A` and `B`", node["A"].shape, node["B"].shape))


@formula
def ComplexMul(A: Bounded, B: Bounded) -> Bounded:
    return _product(A[..., 0], A[..., 1], B[..., 0], B[..., 1])


@formula
def ComplexMulConj(A: Bounded, B: Bounded) -> Bounded:
    return _product(A[..., 0], A[..., 1], B[..., 0], -B[..., 1])


def _check_signal(node: Validity) -> None:
    """`sizes` are those of `X`, without the axis of a complex number's parts."""
    node.one_of("normalized", 0)
    node.one_of("onesided", 1)
    node.require("1 <= signal_ndim <= len(sizes)")
    node.check(all(node.sizes[-node.signal_ndim :]), "the signal axes of `X` must not be empty")


def transform_error(magnitudes: Array, radii: Array, axes: tuple[int, ...], terms: int) -> Array:
    """Each output sums all inputs, turned by rounded twiddle factors. A fast transform does so in log2(n) stages."""
    stages = math.log2(max(terms, 2))
    relative = sum(summation_error(terms)) + stages * FUNCTION_UNITS * current().arithmetic.unit
    return np.asarray(np.sum(radii + relative * magnitudes, axes, keepdims=True))


@validity_of("Rfft")
def _rfft(node: Validity) -> None:
    node.shape("X", "*sizes")
    _check_signal(node)
    node.check(node.sizes[-1] % 2 == 0, f"the last axis of `X` must have an even size, not {node.sizes[-1]}")


@formula
def Rfft(X: Bounded, *, signal_ndim: int = 1, normalized: int = 0, onesided: int = 1) -> Bounded:
    axes = tuple(range(-signal_ndim, 0))
    spectrum = np.fft.rfftn(X.value, axes=axes)
    radius = transform_error(np.abs(X.value), X.radius, axes, math.prod(X.shape[-signal_ndim:]))
    return Bounded(np.stack([spectrum.real, spectrum.imag], -1), radius[..., None])


@validity_of("Irfft")
def _irfft(node: Validity) -> None:
    node.shape("X", "*sizes, 2")
    _check_signal(node)
    node.check(node.sizes[-1] > 1, "`X` must have at least 2 bins, since one stands for an empty signal")


@formula
def Irfft(X: Bounded, *, signal_ndim: int, normalized: int = 0, onesided: int = 1) -> Bounded:
    axes = tuple(range(-signal_ndim, 0))
    spectrum = X.value[..., 0] + 1j * X.value[..., 1]
    signal = np.fft.irfftn(spectrum, axes=axes)
    terms = math.prod(signal.shape[-signal_ndim:])
    # Each bin counts for its mirror image too.
    return Bounded(signal, 2 / terms * transform_error(np.abs(spectrum), X.radius.sum(-1), axes, terms))
