"""Layer, RMS and group normalization."""

import math

import ml_dtypes
import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import defect, dtype_of, the_case
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.functions import stored
from backends.oracle.core.layers import inverse_rms, residual_sum, rms_normalized, standardized
from backends.oracle.core.nonlinear import silu

_ONNX_FLOAT, _ONNX_DOUBLE = 1, 11
_EPSILON = float(np.float32(1e-5))  # attributes are float32, which shows in a float64 model


def _sum_output(total: Bounded) -> Bounded:
    """A last cast that truncates can cost a whole step."""
    return stored(total) if dtype_of("input") == ml_dtypes.bfloat16 and defect(f.TRUNCATES_TO_BFLOAT16) else total


def _has_narrow_statistics() -> bool:
    return dtype_of("input").itemsize == 2 and defect("computes `inv_std_var` in the input's dtype")


def _stored_inverse_rms(x: Bounded, epsilon: float) -> Bounded:
    return stored(1 / stored(f.sqrt(stored(stored(stored(f.square(x)).mean(-1, keepdims=True)) + epsilon))))


@formula
def SkipLayerNormalization(
    input: Bounded,
    skip: Bounded,
    gamma: Bounded,
    beta: Bounded | None,
    bias: Bounded | None,
    *,
    epsilon: float = 1e-12,
) -> tuple[Bounded, Bounded, Bounded, Bounded]:
    total = residual_sum(input, skip, bias)
    normalized, mean, inv_std_var = standardized(stored(total), epsilon)
    if _has_narrow_statistics():
        inv_std_var = _stored_inverse_rms(stored(stored(total) - stored(mean)), epsilon)
    output = stored(normalized) * gamma
    return output if beta is None else stored(output) + beta, mean, inv_std_var, _sum_output(total)


@formula
def SkipSimplifiedLayerNormalization(
    input: Bounded, skip: Bounded, gamma: Bounded, bias: Bounded | None, *, epsilon: float = 1e-12
) -> tuple[Bounded, Output, Bounded, Bounded]:
    total = residual_sum(input, skip, bias)
    x = stored(total)
    inv_std_var = _stored_inverse_rms(x, epsilon) if _has_narrow_statistics() else inverse_rms(x, epsilon)
    # The schema names no type for the steps in between, and a runtime that decomposes the op stores each of them.
    rms = stored(f.sqrt(stored(stored(f.square(x).mean(-1, keepdims=True)) + epsilon)))
    mean = Output(f.zeros(*inv_std_var.shape), open=True)
    return stored(x * stored(1 / rms)) * gamma, mean, inv_std_var, _sum_output(total)


@formula
def SimplifiedLayerNormalization(
    X: Bounded, scale: Bounded, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = _ONNX_FLOAT
) -> tuple[Bounded, Output]:
    axes = tuple(range(axis % X.ndim, X.ndim))
    if scale.ndim == 1 and scale.size == math.prod(X.shape[axis:]):  # flattened
        scale = scale.reshape(*X.shape[axis:])
    if "epsilon" not in the_case().attributes and defect("`epsilon` defaults to 1e-12"):
        epsilon = 1e-12
    inv_std_var = inverse_rms(X, epsilon, axes)
    normalized = stored(stored(X * inv_std_var), dtype_of("scale"))
    stash_dtype = np.float64 if stash_type == _ONNX_DOUBLE else np.float32
    return normalized * scale, Output(inv_std_var, open=not X.size, dtype=stash_dtype)


@formula
def GatedRMSNorm(
    X: Bounded, scale: Bounded, gate: Bounded, *, activation: str = "silu", epsilon: float = 1e-5
) -> Bounded:
    heads = X.reshape(X.size // scale.size, scale.size)
    gated = f.sigmoid(gate) if activation == "sigmoid" else silu(gate)
    return (rms_normalized(heads, epsilon) * scale).reshape(*X.shape) * gated


@formula
def BranchwiseRMSNorm(X: Bounded, scale: Bounded | None, *, num_branches: int = 0, epsilon: float = 1e-5) -> Bounded:
    grouped = X.reshape(*X.shape[:-1], num_branches, X.shape[-1] // num_branches) if num_branches else X
    Y = rms_normalized(grouped, epsilon)
    if scale is not None:
        Y = Y * scale.reshape(-1, grouped.shape[-1])
    return Y.reshape(*X.shape)


@formula
def GroupNorm(
    X: Bounded,
    gamma: Bounded,
    beta: Bounded,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> Bounded:
    x = X.moveaxis(-1, 1) if channels_last else X
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    normalized = standardized(grouped, epsilon).values.reshape(*x.shape).moveaxis(1, -1)
    y = stored(stored(normalized) * gamma.reshape(-1)) + beta.reshape(-1)
    y = silu(stored(y)) if activation else y
    return y if channels_last else y.moveaxis(-1, 1)


@formula
def SkipGroupNorm(
    X: Bounded,
    gamma: Bounded,
    beta: Bounded,
    skip: Bounded,
    bias: Bounded | None,
    *,
    groups: int,
    activation: int,
    channels_last: int = 1,
    epsilon: float = 1e-5,
) -> tuple[Bounded, Bounded]:
    per_channel = (1, 1, len(gamma)) if channels_last else (len(gamma), 1, 1)
    skip = skip if skip.shape == X.shape else skip.reshape(len(X), *per_channel)
    S = residual_sum(X, skip, None if bias is None else bias.reshape(*per_channel))
    Y = GroupNorm(
        stored(S), gamma, beta, groups=groups, activation=activation, channels_last=channels_last, epsilon=epsilon
    )
    return Y, S
