"""Elementwise activations."""

from generators.node import Node
from generators.ops import generator


@generator
def Gelu(node: Node) -> None:
    node.floats("X", node.shape("X", ranks=(1, 0, 2, 3, 4)), scale=2)


@generator
def BiasGelu(node: Node) -> None:
    shape = node.shape("A")
    node.floats("A", shape, scale=2)
    node.floats("B", shape[-1:], weight=True)
