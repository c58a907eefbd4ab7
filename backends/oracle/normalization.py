"""Layer, RMS and group normalization."""

import math

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, defect, dtype_of, the_case, wanted
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import maybe_truncated, stored
from backends.oracle.core.layers import inverse_rms, residual_sum, rms_normalized, standardized
from backends.oracle.core.nonlinear import silu
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.hyper_connections import check_streams
from generators.dtypes import DType

_ONNX_FLOAT, _ONNX_DOUBLE = 1, 11
_LARGEST_FLOAT16 = 65504.0
_EPSILON = float(np.float32(1e-5))  # attributes are float32, which shows in a float64 model
LARGE_EPSILON = Diagnosis("`epsilon` defaults to 1e-5")
EPSILON_UNDERFLOWS = Diagnosis("`epsilon` becomes 0 in float16")
SQUARES_SATURATE = Diagnosis("the mean square saturates in float16")
NARROW_STATISTICS = Diagnosis("computes `inv_std_var` in the input's dtype")
LATE_BIAS = Diagnosis("`bias` is added after normalizing")
SMALL_EPSILON = Diagnosis("`epsilon` defaults to 1e-12")
ONE_AXIS_ONLY = Diagnosis("normalizes along `axis` alone")
RETURNS_MEAN_SQUARE = Diagnosis("`inv_std_var` holds the mean square")
RETURNS_MEAN = Diagnosis("`inv_std_var` holds the mean")
RESHAPES = Diagnosis("reshapes `X` instead of transposing it")


def _skip_epsilon(epsilon: float) -> float:
    if "epsilon" not in the_case().attributes and defect(LARGE_EPSILON):
        return _EPSILON
    underflows = dtype_of("input") == np.float16 and not np.float16(epsilon)
    return 0.0 if underflows and defect(EPSILON_UNDERFLOWS) else epsilon


def _saturates(mean_square: Bounded, dtype: DType) -> bool:
    overflows = dtype == np.float16 and (mean_square.value > _LARGEST_FLOAT16).any()
    return bool(overflows) and defect(SQUARES_SATURATE)


def _has_narrow_statistics() -> bool:
    return dtype_of("input").itemsize == 2 and defect(NARROW_STATISTICS)


def _stored_inverse_rms(x: Bounded, epsilon: float) -> Bounded:
    return stored(1 / stored(f.sqrt(stored(stored(stored(f.square(x)).mean(-1, keepdims=True)) + epsilon))))


def check_skip(node: Validity, input: str) -> None:
    """A batch of sequences may share one `skip`."""
    node.let(input_shape=node[input].shape)
    if node[input].ndim == 3:
        node.shape(input, "batch, sequence, hidden")
        node.shape("skip", "batch | 1, sequence, hidden", "sequence, hidden")
    else:
        node.shape("skip", "*input_shape")


@validity_of("SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
def _skip_layer_normalization(node: Validity) -> None:
    node.at_least(0, "epsilon")
    node.shape("input", "batch, sequence, hidden", "tokens, hidden")
    check_skip(node, "input")
    for name in filter(node.case.schema.has_input, ("gamma", "beta", "bias")):
        node.shape(name, "hidden")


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
    total, epsilon = residual_sum(input, skip, bias), _skip_epsilon(epsilon)
    normalized, mean, inv_std_var = standardized(stored(total), epsilon)
    if _has_narrow_statistics():
        inv_std_var = _stored_inverse_rms(stored(stored(total) - stored(mean)), epsilon)
    output = stored(normalized) * gamma
    output = output if beta is None else stored(output) + beta
    return maybe_truncated(output), maybe_truncated(mean), maybe_truncated(inv_std_var), maybe_truncated(total)


@formula
def SkipSimplifiedLayerNormalization(
    input: Bounded, skip: Bounded, gamma: Bounded, bias: Bounded | None, *, epsilon: float = 1e-12
) -> tuple[Bounded, Output, Bounded, Bounded]:
    total, epsilon = residual_sum(input, skip, bias), _skip_epsilon(epsilon)
    late_bias = bias if bias is not None and defect(LATE_BIAS) else None
    x = stored(total if late_bias is None else input + skip)
    inv_std_var = _stored_inverse_rms(x, epsilon) if _has_narrow_statistics() else inverse_rms(x, epsilon)
    # The schema names no type for the steps in between, and a runtime that decomposes the op stores each of them.
    mean_square = f.square(x).mean(-1, keepdims=True)
    if _saturates(mean_square, dtype_of("input")):
        mean_square = f.minimum(mean_square, _LARGEST_FLOAT16)
        inv_std_var = 1 / f.sqrt(stored(mean_square) + epsilon)
    rms = stored(f.sqrt(stored(stored(mean_square) + epsilon)))
    output = stored(x * stored(1 / rms)) * gamma
    output = output if late_bias is None else stored(output) + late_bias
    mean = Output(f.zeros(*inv_std_var.shape), open=True)
    return maybe_truncated(output), mean, maybe_truncated(inv_std_var), maybe_truncated(total)


@validity_of("SimplifiedLayerNormalization")
def _simplified_layer_normalization(node: Validity) -> None:
    node.at_least(0, "epsilon")
    shape = node["X"].shape
    flattened = (math.prod(shape[node.axis("axis", len(shape)) :]),)
    if node["scale"].shape != flattened:
        node.broadcasts("scale", shape)
    if node.wants("inv_std_var"):  # which has that type
        node.one_of("stash_type", _ONNX_FLOAT, _ONNX_DOUBLE)


@formula
def SimplifiedLayerNormalization(
    X: Bounded, scale: Bounded, *, axis: int = -1, epsilon: float = _EPSILON, stash_type: int = _ONNX_FLOAT
) -> tuple[Bounded, Output]:
    axes = tuple(range(axis % X.ndim, X.ndim))
    if scale.ndim == 1 and scale.size == math.prod(X.shape[axis:]):  # flattened
        scale = scale.reshape(*X.shape[axis:])
    if "epsilon" not in the_case().attributes and defect(SMALL_EPSILON):
        epsilon = 1e-12
    if len(axes) > 1 and defect(ONE_AXIS_ONLY):
        axes = axes[:1]
    inv_std_var, mean_square = inverse_rms(X, epsilon, axes), f.square(X).mean(axes, keepdims=True)
    if _saturates(mean_square, dtype_of("X")):
        mean_square = f.minimum(mean_square, _LARGEST_FLOAT16)
        inv_std_var = 1 / f.sqrt(stored(mean_square) + epsilon)
    factor = maybe_truncated(maybe_truncated(inv_std_var))  # before the root, and after it
    normalized = stored(stored(X * factor), dtype_of("scale"))
    if wanted("inv_std_var") and defect(RETURNS_MEAN_SQUARE):
        inv_std_var = maybe_truncated(mean_square)
    elif wanted("inv_std_var") and defect(RETURNS_MEAN):
        inv_std_var = X.mean(axes, keepdims=True)
    stash_dtype = np.float64 if stash_type == _ONNX_DOUBLE else np.float32
    return maybe_truncated(normalized * scale), Output(inv_std_var, open=not X.size, dtype=stash_dtype)


@validity_of("GatedRMSNorm")
def _gated_rms_norm(node: Validity) -> None:
    node.one_of("activation", "silu", "swish", "sigmoid")
    node.at_least(0, "epsilon")
    node.shape("X", "*rows, width")
    node.shape("gate", "*rows, width")
    node.shape("scale", "head_size")
    node.require("head_size > 0", "width % head_size == 0")


@formula
def GatedRMSNorm(
    X: Bounded, scale: Bounded, gate: Bounded, *, activation: str = "silu", epsilon: float = 1e-5
) -> Bounded:
    heads = X.reshape(X.size // scale.size, scale.size)
    gated = f.sigmoid(gate) if activation == "sigmoid" else silu(gate)
    return (rms_normalized(heads, epsilon) * scale).reshape(*X.shape) * gated


@validity_of("BranchwiseRMSNorm")
def _branchwise_rms_norm(node: Validity) -> None:
    node.at_least(0, "epsilon")
    check_streams(node, "X")
    node.shape("scale", "branches * width", "branches, width", "width")


@formula
def BranchwiseRMSNorm(X: Bounded, scale: Bounded | None, *, num_branches: int = 0, epsilon: float = 1e-5) -> Bounded:
    grouped = X.reshape(*X.shape[:-1], num_branches, X.shape[-1] // num_branches) if num_branches else X
    Y = rms_normalized(grouped, epsilon)
    if scale is not None:
        Y = Y * scale.reshape(-1, grouped.shape[-1])
    return Y.reshape(*X.shape)


@validity_of("GroupNorm")
def _group_norm(node: Validity) -> None:
    node.one_of("activation", 0, 1)
    node.one_of("channels_last", 0, 1)
    node.at_least(0, "epsilon")
    # The schema speaks of images, but models also have other numbers of spatial axes.
    node.shape("X", "batch, ..., channels" if node.channels_last else "batch, channels, ...")
    node.require("groups > 0", "channels % groups == 0")
    node.shape("gamma", "channels")
    node.shape("beta", "channels")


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
    if channels_last and defect(RESHAPES):
        x = X.reshape(*x.shape)
    grouped = x.reshape(len(x), groups, math.prod(x.shape[1:]) // groups)
    normalized = standardized(grouped, epsilon).values.reshape(*x.shape).moveaxis(1, -1)
    y = stored(stored(normalized) * gamma.reshape(-1)) + beta.reshape(-1)
    y = silu(stored(y)) if activation else y
    return y if channels_last else y.moveaxis(-1, 1)


@validity_of("SkipGroupNorm")
def _skip_group_norm(node: Validity) -> None:
    _group_norm(node)
    channels_first = [] if node.channels_last else ["batch, channels, 1, 1"]
    whole = "batch, height, width, channels" if node.channels_last else "batch, channels, height, width"
    node.shape("X", whole)
    node.shape("skip", whole, "batch, 1, 1, channels", *channels_first, "batch, channels")
    node.shape("bias", "channels")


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
