"""Dropout, with a bias and a residual fused in or with its mask packed into bits."""

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.values import MODERATE


def _dropout(node: NodeBuilder) -> list[int]:
    shape = node.shape("data", (2, 1, 3), last=513)
    node.floats("data", shape, values=MODERATE)
    node.attribute("seed", node.one_of("seed", None, 0, 42))
    if node.has("ratio", p=0.7):
        node.input("ratio", node.one_of("ratio", 0.1, 0.25, 0.5, 0.75, 0.0), weight=True)
    if node.has("training_mode", p=0.8):
        node.input("training_mode", not node.sometimes("training is off", p=0.2), weight=True)
    node.wants("mask", p=0.6)
    return shape


@generator
def BitmaskDropout(node: NodeBuilder) -> None:
    _dropout(node)


@generator
def BiasDropout(node: NodeBuilder) -> None:
    shape = _dropout(node)
    node.floats("bias", node.usually("bias shape", shape[-1:], shape, p=0.3), weight=True, values=MODERATE)
    if node.has("residual", p=0.5):
        node.floats("residual", shape, values=MODERATE)


@generator
def BitmaskBiasDropout(node: NodeBuilder) -> None:
    BiasDropout(node)
