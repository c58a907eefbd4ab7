"""Elementwise activations."""

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.evaluation import formula
from backends.oracle.core.functions import stored
from backends.oracle.core.nonlinear import gelu


@formula
def Gelu(X: Bounded) -> Bounded:
    return gelu(X)


@formula
def BiasGelu(A: Bounded, B: Bounded) -> Bounded:
    return gelu(stored(A + B))
