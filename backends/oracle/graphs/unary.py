"""The standard ops that apply a function to each element: mathematics and activations."""

from collections.abc import Callable

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core import nonlinear
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import current
from backends.oracle.core.expected import Output
from backends.oracle.core.functions import FUNCTION_UNITS
from backends.oracle.graphs.arithmetic import larger
from backends.oracle.graphs.standard import Values, exact, in_integers, numbers, require, standard, undefined_where
from generators.dtypes import Array


def _by_logarithms(function: Callable[[Array], Array], x: Bounded) -> Bounded:
    """A monotone function that kernels may build from exp or log, whose terms cancel near 0."""
    return f.monotone(function, f.range_reduced(x), FUNCTION_UNITS, FUNCTION_UNITS)


def _at_a_pole(x: Bounded, y: Bounded) -> Bounded:
    """An infinity is right only if the argument is exactly the pole."""
    return undefined_where(np.isinf(y.value) & (x.radius > 0), y)


def _growing(x: Bounded, y: Bounded) -> Bounded:
    """A result that overflows even float64 is an overflow all the same, and no exact infinity."""
    return undefined_where(np.isinf(y.value) & np.isfinite(x.value), y)


@standard
def Exp(x: Bounded) -> Bounded:
    return _growing(x, f.exp(x))


@standard
def Expm1(x: Bounded) -> Bounded:
    return _growing(x, f.monotone(np.expm1, f.range_reduced(x), FUNCTION_UNITS))


@standard
def Log(x: Bounded) -> Bounded:
    return _at_a_pole(x, f.monotone(np.log, x, FUNCTION_UNITS, 1))


@standard
def Log1p(x: Bounded) -> Bounded:
    return _at_a_pole(x, f.monotone(np.log1p, x, FUNCTION_UNITS))


@standard
def Sqrt(x: Bounded) -> Bounded:
    return f.monotone(np.sqrt, x, 2)


@standard
def Erf(x: Bounded) -> Bounded:
    return f.erf(x)


@standard
def Sin(x: Bounded) -> Bounded:
    return f.sin(x)


@standard
def Cos(x: Bounded) -> Bounded:
    return f.cos(x)


@standard
def Tan(x: Bounded) -> Bounded:
    return f.sin(x) / f.cos(x)


@standard
def Asin(x: Bounded) -> Bounded:
    return f.monotone(np.arcsin, x, FUNCTION_UNITS, 1)


@standard
def Acos(x: Bounded) -> Bounded:
    return f.monotone(np.arccos, x, FUNCTION_UNITS, FUNCTION_UNITS)


@standard
def Atan(x: Bounded) -> Bounded:
    return f.monotone(np.arctan, x, FUNCTION_UNITS, 1)


@standard
def Sinh(x: Bounded) -> Bounded:
    return _growing(x, _by_logarithms(np.sinh, x))


@standard
def Cosh(x: Bounded) -> Bounded:
    return _growing(x, _by_logarithms(lambda size: np.cosh(np.maximum(size, 0)), abs(x)))


@standard
def Tanh(x: Bounded) -> Bounded:
    return f.tanh(x)


@standard
def Asinh(x: Bounded) -> Bounded:
    return _by_logarithms(np.arcsinh, x)


@standard
def Acosh(x: Bounded) -> Bounded:
    y = _by_logarithms(lambda v: np.arccosh(np.maximum(v, 1)), x)
    return Bounded(np.where(x.value - x.radius < 1, np.nan, y.value), y.radius)


@standard
def Atanh(x: Bounded) -> Bounded:
    return _at_a_pole(x, _by_logarithms(np.arctanh, x))


@exact
def Floor(x: Bounded) -> Bounded:
    return f.monotone(np.floor, x)


@exact
def Ceil(x: Bounded) -> Bounded:
    return f.monotone(np.ceil, x)


@exact
def Round(x: Bounded) -> Bounded:
    return f.monotone(np.rint, x)


@exact
def Sign(x: Values) -> Values:
    return f.monotone(np.sign, x) if isinstance(x, Bounded) else np.sign(x)


@exact
def Relu(x: Values) -> Values:
    return larger(x, np.zeros((), np.uint8))


@standard
def LeakyRelu(x: Bounded, *, alpha: float) -> Bounded:
    return nonlinear.leaky_relu(x, alpha)


@standard
def PRelu(x: Values, slope: Values, *, opset: int) -> Bounded | Output:
    """Before opset 7 a slope of one axis has a value for each channel. Since then it broadcasts as in NumPy."""
    if opset < 7 and slope.ndim == 1 and x.ndim > 2:
        slope = slope.reshape(slope.size, *[1] * (x.ndim - 2))
    if not isinstance(x, Bounded) and not isinstance(slope, Bounded):
        return in_integers(lambda v, factor: np.where(v < 0, v * factor, v), x, slope)
    return f.maximum(numbers(x), 0) + numbers(slope) * f.minimum(numbers(x), 0)


@standard
def ThresholdedRelu(x: Bounded, *, alpha: float) -> Bounded:
    """The threshold may be rounded to the type of `x`."""
    above, threshold = x.value > alpha, f.stored(Bounded(alpha))
    slack = x.radius + threshold.radius
    near = (np.abs(x.value - alpha) <= slack) & (slack > 0)
    return f.either(f.where(above, x, 0), f.where(above, 0, x), near)


@standard
def Shrink(x: Bounded, *, bias: float, lambd: float) -> Bounded:
    shrunk, outside = x - Bounded(np.copysign(1, x.value)) * f.stored(Bounded(bias)), np.abs(x.value) > lambd
    slack = x.radius + f.stored(Bounded(lambd)).radius
    near = (np.abs(np.abs(x.value) - lambd) <= slack) & (slack > 0)
    y = f.either(f.where(outside, shrunk, 0), f.where(outside, 0, shrunk), near)
    return undefined_where(np.isnan(x.value) | (near & (np.abs(x.value) <= x.radius)), y)


@standard
def Elu(x: Bounded, *, alpha: float) -> Bounded:
    return nonlinear.elu(x, alpha)


@standard
def Selu(x: Bounded, *, alpha: float, gamma: float) -> Bounded:
    return gamma * nonlinear.elu(x, alpha)


@standard
def Celu(x: Bounded, *, alpha: float) -> Bounded:
    return f.maximum(x, 0) + alpha * (f.exp(f.stored(f.minimum(x, 0) / alpha)) - 1)


@standard
def Sigmoid(x: Bounded) -> Bounded:
    return f.sigmoid(x)


@standard
def HardSigmoid(x: Bounded, *, alpha: float, beta: float) -> Bounded:
    return nonlinear.hard_sigmoid(x, alpha, beta)


@standard
def HardSwish(x: Bounded) -> Bounded:
    return x * nonlinear.hard_sigmoid(x, 1 / 6, 0.5)


@standard
def Swish(x: Bounded, *, alpha: float) -> Bounded:
    return x * f.stored(f.sigmoid(f.stored(x * f.stored(Bounded(alpha)))))


@standard
def Softsign(x: Bounded) -> Bounded:
    return nonlinear.softsign(x)


@standard
def Softplus(x: Bounded) -> Bounded:
    """Kernels may take it as x + log(1 + exp(-x)), whose terms cancel where x is negative."""
    return f.softplus(x).widened(2 * current().arithmetic.unit * np.maximum(-x.value, 0))


@standard
def Mish(x: Bounded) -> Bounded:
    return x * f.stored(f.tanh(f.stored(Softplus(x))))


@standard
def Gelu(x: Bounded, *, approximate: str = "none") -> Bounded:
    """The function that defines the tanh form has its constants in float32, whatever the type of `x`."""
    require(approximate in ("none", "tanh"), f"Gelu with the approximation {approximate!r}")
    return nonlinear.gelu(x) if approximate == "none" else nonlinear.fast_gelu(x).widened(2**-26 * np.abs(x.value))


@standard
def SwiGLU(gate: Bounded, value: Bounded, *, alpha: float) -> Bounded:
    return f.stored(Swish(gate, alpha=alpha)) * value


@standard
def GeGLU(gate: Bounded, value: Bounded, *, approximate: str = "none") -> Bounded:
    return Gelu(gate, approximate=approximate) * value
