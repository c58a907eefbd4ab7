"""The activation functions that several families apply."""

import math
from collections.abc import Callable

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, defect
from backends.oracle.core.functions import (
    clip,
    either,
    erf,
    exp,
    maximum,
    minimum,
    monotone,
    sigmoid,
    softplus,
    tanh,
    where,
)

GELU_APPROXIMATED = Diagnosis("uses the tanh approximation of Gelu")
GELU_NOT_APPROXIMATED = Diagnosis("uses the exact Gelu for the tanh approximation")


def _gelu_by_erf(x: Bounded) -> Bounded:
    return 0.5 * x * (1 + erf(x * math.sqrt(0.5)))


def _gelu_by_tanh(x: Bounded) -> Bounded:
    """Kernels have the constants in full, or to the six digits that FastGelu's schema prints."""
    cube = x * x * x
    argument = either(math.sqrt(2 / math.pi) * (x + 0.044715 * cube), 0.797885 * x + 0.035677 * cube)
    # Near |x| = 1 those two agree. Constants of float32 are nearer than six digits, and so are right there too.
    argument = argument.widened(np.maximum(2.0**-23 * np.abs(argument.value) - argument.radius, 0))
    return 0.5 * x * (1 + tanh(argument))


def gelu(x: Bounded) -> Bounded:
    return _gelu_by_tanh(x) if defect(GELU_APPROXIMATED) else _gelu_by_erf(x)


def fast_gelu(x: Bounded) -> Bounded:
    return _gelu_by_erf(x) if defect(GELU_NOT_APPROXIMATED) else _gelu_by_tanh(x)


def silu(x: Bounded) -> Bounded:
    return x * sigmoid(x)


def swiglu(gate: Bounded, up: Bounded, alpha: float, beta: float, limit: float | None) -> Bounded:
    if limit is not None:
        gate, up = minimum(gate, limit), clip(up, -limit, limit)
    return gate * sigmoid(alpha * gate) * (up + beta)


def relu(x: Bounded) -> Bounded:
    return maximum(x, 0)


def leaky_relu(x: Bounded, alpha: float = 0.01) -> Bounded:
    return maximum(x, 0) + alpha * minimum(x, 0)


def thresholded_relu(x: Bounded, alpha: float = 1.0) -> Bounded:
    above = x.value > alpha
    return either(where(above, x, 0), where(above, 0, x), where=np.abs(x.value - alpha) < x.radius)


def elu(x: Bounded, alpha: float = 1.0) -> Bounded:
    return maximum(x, 0) + alpha * (exp(minimum(x, 0)) - 1)


def hard_sigmoid(x: Bounded, alpha: float = 0.2, beta: float = 0.5) -> Bounded:
    return clip(alpha * x + beta, 0, 1)


def softsign(x: Bounded) -> Bounded:
    return monotone(lambda v: v / (1 + np.abs(v)), x, relative=3)


def scaled_tanh(x: Bounded, alpha: float = 1.0, beta: float = 1.0) -> Bounded:
    return alpha * tanh(beta * x)


def affine(x: Bounded, alpha: float = 1.0, beta: float = 0.0) -> Bounded:
    return alpha * x + beta


# By ONNX name, each with the number of parameters (alpha, beta) that it takes.
BY_NAME: dict[str, tuple[Callable[..., Bounded], int]] = {
    "Affine": (affine, 2),
    "Elu": (elu, 1),
    "HardSigmoid": (hard_sigmoid, 2),
    "LeakyRelu": (leaky_relu, 1),
    "Relu": (relu, 0),
    "ScaledTanh": (scaled_tanh, 2),
    "Sigmoid": (sigmoid, 0),
    "Softplus": (softplus, 0),
    "Softsign": (softsign, 0),
    "Tanh": (tanh, 0),
    "ThresholdedRelu": (thresholded_relu, 1),
}
