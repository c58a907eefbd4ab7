"""Elementwise sums, scalings and tests."""

from collections.abc import Sequence

import numpy as np

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import dtype_of
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import maybe_truncated, round_trip, sigmoid
from backends.oracle.core.infinities import indeterminate, where_defined
from backends.oracle.core.layers import residual_sum
from backends.oracle.core.nonlinear import affine
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array


@validity_of("BiasAdd")
def _bias_add(node: Validity) -> None:
    node.shape("X", "batch, pixels, channels")
    node.shape("bias", "channels")
    node.shape("skip", "batch, pixels, channels")


@formula
def BiasAdd(X: Bounded, bias: Bounded, skip: Bounded) -> Output:
    return where_defined(maybe_truncated(residual_sum(X, bias, skip)))


@validity_of("GatedAdd")
def _gated_add(node: Validity) -> None:
    node.shape("X", "*rows, channels")
    node.shape("Y", "*rows, channels")
    node.shape("gate", "*rows, K" if node.has("gate_weight") else "*rows, 1")
    node.shape("gate_weight", "K, 1")


@formula
def GatedAdd(X: Bounded, Y: Bounded, gate: Bounded, gate_weight: Bounded | None) -> Output:
    dtype = dtype_of("X")
    if gate_weight is not None:
        gate = round_trip(sigmoid(round_trip(gate @ gate_weight, dtype)), dtype)
    gated = Y * gate
    y = X + round_trip(gated, dtype)
    return Output(y, open=indeterminate(y) | indeterminate(gated, gate))


@validity_of("Affine", "Scale")
def _elementwise(node: Validity) -> None:
    """Any shape will do."""


@formula
def Affine(X: Bounded, *, alpha: float = 1.0, beta: float = 0.0) -> Output:
    return where_defined(affine(X, alpha, beta))


@formula
def Scale(input: Bounded, *, scale: float = 1.0) -> Output:
    return where_defined(scale * input)


@validity_of("ImageScaler")
def _image_scaler(node: Validity) -> None:
    node.shape("input", "batch, channels, height, width")
    if "bias" in node.case.attributes:
        node.require("len(bias) == channels")


@formula
def ImageScaler(input: Bounded, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Output:
    factor, offset = maybe_truncated(bounded(scale)), maybe_truncated(bounded(np.reshape(bias, (-1, 1, 1))))
    return where_defined(maybe_truncated(maybe_truncated(factor * input) + offset))


@validity_of("IsAllFinite")
def _is_all_finite(node: Validity) -> None:
    node.check(not (node.isinf_only and node.isnan_only), "`isinf_only` and `isnan_only` exclude each other")
    node.check(all(node.case.inputs), "no tensor of `input` may have an empty name")
    dtypes = {given.value.dtype for given in node.case.inputs if given}
    node.check(len(dtypes) == 1, "the tensors of `input` must have one type")


@formula
def IsAllFinite(*input: Bounded, isinf_only: int = 0, isnan_only: int = 0) -> Array:
    values = np.concatenate([tensor.value.ravel() for tensor in input])
    offending = np.isinf(values) if isinf_only else np.isnan(values) if isnan_only else ~np.isfinite(values)
    return np.array(not offending.any())
