"""Fourier transforms and complex products. A complex number is a last axis of two."""

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator, generator_except
from generators.values import MODERATE

_FIXED = {
    "normalized=other": "the schema says that it must be 0",
    "onesided=other": "the schema says that it must be 1",
}


@generator
def ComplexMul(node: NodeBuilder) -> None:
    shape = node.shape("C", (1, 0, 2, 3), last=65)
    shapes = [shape, node.broadcast_from("an operand", shape)]
    for name, operand in zip(node.one_of("which broadcasts", "AB", "BA"), shapes):
        node.floats(name, [*operand, 2], values=MODERATE)


@generator
def ComplexMulConj(node: NodeBuilder) -> None:
    ComplexMul(node)


def _signal(node: NodeBuilder) -> tuple[list[int], int]:
    """The shape of a real signal, and how many of its last axes are transformed."""
    node.option("normalized")
    node.option("onesided")
    signal_ndim = node.usually("signal_ndim", 1, 2, 3, p=0.35)
    node.attribute("signal_ndim", signal_ndim)
    batch = [node.batch(), node.length("frames", 3, tile=8)][: node.one_of("batch axes", 1, 0, 2)]
    leading = [node.size(f"signal axis {-axis}", 5) for axis in range(signal_ndim, 1, -1)]
    return [*batch, *leading, 2 * node.size("half length", 129 if signal_ndim == 1 else 17, tile=0)], signal_ndim


@generator_except(_FIXED)
def Rfft(node: NodeBuilder) -> None:
    node.floats("X", _signal(node)[0], values=MODERATE)


@generator_except(_FIXED)
def Irfft(node: NodeBuilder) -> None:
    shape, signal_ndim = _signal(node)
    signal = node.floats("X", shape, values=MODERATE).astype(np.float64)
    # Only the spectrum of a real signal has an inverse.
    spectrum = np.fft.rfftn(signal, axes=range(-signal_ndim, 0))
    node.input("X", np.stack([spectrum.real, spectrum.imag], -1), shape)
