"""Elementwise sums, scalings and tests."""

from collections.abc import Sequence

import numpy as np

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import dtype_of
from backends.oracle.core.evaluation import formula
from backends.oracle.core.functions import maybe_truncated, round_trip, sigmoid
from backends.oracle.core.layers import residual_sum
from backends.oracle.core.nonlinear import affine
from generators.dtypes import Array


@formula
def BiasAdd(X: Bounded, bias: Bounded, skip: Bounded) -> Bounded:
    return maybe_truncated(residual_sum(X, bias, skip))


@formula
def GatedAdd(X: Bounded, Y: Bounded, gate: Bounded, gate_weight: Bounded | None) -> Bounded:
    dtype = dtype_of("X")
    if gate_weight is not None:
        gate = round_trip(sigmoid(round_trip(gate @ gate_weight, dtype)), dtype)
    return X + round_trip(Y * gate, dtype)


@formula
def Affine(X: Bounded, *, alpha: float = 1.0, beta: float = 0.0) -> Bounded:
    return affine(X, alpha, beta)


@formula
def Scale(input: Bounded, *, scale: float = 1.0) -> Bounded:
    return scale * input


@formula
def ImageScaler(input: Bounded, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Bounded:
    factor, offset = maybe_truncated(bounded(scale)), maybe_truncated(bounded(np.reshape(bias, (-1, 1, 1))))
    return maybe_truncated(maybe_truncated(factor * input) + offset)


@formula
def IsAllFinite(*input: Bounded, isinf_only: int = 0, isnan_only: int = 0) -> Array:
    values = np.concatenate([tensor.value.ravel() for tensor in input])
    offending = np.isinf(values) if isinf_only else np.isnan(values) if isnan_only else ~np.isfinite(values)
    return np.array(not offending.any())
