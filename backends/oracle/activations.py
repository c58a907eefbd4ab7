"""Activations, with the sums and gates that are fused into them."""

import math
from collections.abc import Callable

import ml_dtypes
import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import current, defect, dtype_of
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import stored
from backends.oracle.core.infinities import where_defined
from backends.oracle.core.nonlinear import fast_gelu, gelu, scaled_tanh
from backends.oracle.core.validity import Validity, validity_of


def _maybe_stepwise(activation: Callable[[Bounded], Bounded], x: Bounded) -> Output:
    """An expansion that truncates each step gets the factor of `x`, which is at most 1, wrong by a step of that."""
    if current().storage == ml_dtypes.bfloat16 and defect(f.TRUNCATES_TO_BFLOAT16):
        return where_defined(stored(activation(stored(x)).widened(2.0**-7 * np.abs(x.value))))
    return where_defined(activation(x))


@validity_of("Gelu", "QuickGelu", "ParametricSoftplus", "ScaledTanh")
def _elementwise(node: Validity) -> None:
    """Any shape will do."""


@formula
def Gelu(X: Bounded) -> Output:
    return _maybe_stepwise(gelu, X)


@validity_of("BiasGelu")
def _bias_gelu(node: Validity) -> None:
    node.shape("A", "..., hidden")
    node.shape("B", "hidden")


@formula
def BiasGelu(A: Bounded, B: Bounded) -> Output:
    return _maybe_stepwise(gelu, stored(A + B))


@validity_of("FastGelu")
def _fast_gelu(node: Validity) -> None:
    """The schema gives `bias` no shape. Runtimes take that of the last axis, and some that of `X`."""
    node.let(last_axis=node["X"].shape[-1:], all_axes=node["X"].shape)
    node.shape("bias", "*last_axis", "*all_axes")


@formula
def FastGelu(X: Bounded, bias: Bounded | None) -> Output:
    return _maybe_stepwise(fast_gelu, X if bias is None else stored(X + bias))


@formula
def QuickGelu(X: Bounded, *, alpha: float = 1.7020000219345093) -> Output:
    return _maybe_stepwise(lambda x: x * stored(f.sigmoid(stored(alpha * x))), X)


@validity_of("ScaledSiLU")
def _scaled_silu(node: Validity) -> None:
    node.scalar("scale")


@formula
def ScaledSiLU(X: Bounded, scale: Bounded | None, *, alpha: float = 1.0) -> Output:
    z = f.round_trip(X * (alpha if scale is None else scale.reshape()), dtype_of("X"))
    return where_defined(z * f.round_trip(f.sigmoid(z), dtype_of("X")))


@formula
def ParametricSoftplus(X: Bounded, *, alpha: float = 1.0, beta: float = 1.0) -> Output:
    return where_defined(alpha * f.softplus(beta * X))


@formula
def ScaledTanh(input: Bounded, *, alpha: float = 1.0, beta: float = 1.0) -> Output:
    return where_defined(scaled_tanh(input, alpha, beta))


@validity_of("BiasSplitGelu")
def _bias_split_gelu(node: Validity) -> None:
    node.shape("X", "batch, pixels, hidden")
    node.shape("bias", "hidden")
    node.require("hidden % 2 == 0")


@formula
def BiasSplitGelu(X: Bounded, bias: Bounded) -> Output:
    left, right = f.split(stored(X + bias), 2)
    gate = stored(gelu(right))
    return where_defined(left * gate, left, gate)


@validity_of("SwiGLU")
def _swiglu(node: Validity) -> None:
    if node.has("up"):
        node.shape("gate", "*gate_shape")
        node.shape("up", "*gate_shape")
    else:
        node.shape("gate", "..., both_halves")
        node.require("both_halves % 2 == 0")


@formula
def SwiGLU(
    gate: Bounded,
    up: Bounded | None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
) -> Output:
    if up is None:
        gate, up = f.split(gate, 2)
    if limit > 0:
        gate, up = f.minimum(gate, limit), f.clip(up, -limit, limit)
    activated = gate * f.sigmoid(activation_alpha * gate)
    if round_activation:
        activated = f.round_trip(activated, dtype_of("gate"))
    up = up + activation_beta
    return where_defined(activated * up, activated, up)


@validity_of("BiasSoftmax")
def _bias_softmax(node: Validity) -> None:
    """Of the axes before `axis`, the bias has size 1 in a run at their end (inner) or at their start."""
    data, bias = node["data"].shape, node["bias"].shape
    axis = node.axis("axis", len(data))
    if node.is_inner_broadcast:
        forms = [data[:split] + (1,) * (axis - split) + data[axis:] for split in range(axis + 1)]
    else:
        forms = [(1,) * split + data[split:] for split in range(axis + 1)]
    wanted = " or ".join(str(list(form)) for form in dict.fromkeys(forms))
    node.check(
        (1,) * (len(data) - len(bias)) + bias in forms,
        f"`bias` must have the shape {wanted}, not {list(bias)}, with is_inner_broadcast={node.is_inner_broadcast}",
    )


@formula
def BiasSoftmax(data: Bounded, bias: Bounded, *, is_inner_broadcast: int, axis: int = 1) -> Output:
    if not data.size:
        return Output(data)
    width = math.prod(data.shape[axis:])
    bias_rows = bias.size // width
    if is_inner_broadcast:
        scores = data.reshape(bias_rows, -1, width) + bias.reshape(bias_rows, 1, width)
    else:
        scores = data.reshape(-1, bias_rows, width) + bias.reshape(bias_rows, width)
    return where_defined(f.softmax(stored(scores)).reshape(*data.shape))
