"""Elementwise sums, scalings and tests."""

import ml_dtypes
import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.ops import generator
from generators.ops.activations import ANY_RANK
from generators.traits import op_traits
from generators.values import MODERATE


@generator
def BiasAdd(node: NodeBuilder) -> None:
    # GPU kernels exist for the widths of Stable Diffusion alone.
    channels = node.usually("diffusion width", 0, 320, 640, 1280, p=0.4) or node.size("channels", 129)
    shape = [node.batch(), node.length("pixels", 4, empty=True, tile=16), channels]
    node.floats("X", shape)
    node.floats("bias", [channels], weight=True)
    node.floats("skip", shape)
    node.may_be_infinite("X", "skip")


@generator
def GatedAdd(node: NodeBuilder) -> None:
    *rows, channels = node.shape("X")
    gate_size = 1
    if node.has("gate_weight", p=0.15):
        node.dtype("X", ml_dtypes.bfloat16)  # the only type for which this form is defined
        gate_size = node.size("gate size", 129)
        node.floats("gate_weight", [gate_size, 1], gate_size**-0.5, weight=True, values=MODERATE)
    node.dtype("X", p=0.25)
    node.floats("X", [*rows, channels])
    node.floats("Y", [*rows, channels], values=MODERATE)
    node.floats("gate", [*rows, gate_size], values=MODERATE)
    node.may_be_infinite("X", "Y")


@generator
def Affine(node: NodeBuilder) -> None:
    node.option("alpha", 2.0, 0.3, -1.5, 0.0, p=0.7)
    node.option("beta", 1.0, -0.7, p=0.6)
    node.floats("X", node.shape("X", ANY_RANK))
    node.may_be_infinite("X")


@generator
def Scale(node: NodeBuilder) -> None:
    node.option("scale", 2.0, 0.3, -1.5, 1 / 255, p=0.75)
    node.floats("input", node.shape("input", ANY_RANK))
    node.may_be_infinite("input")


@generator
def ImageScaler(node: NodeBuilder) -> None:
    channels = node.one_of("channels", 3, 1, 2, 4, 9)
    node.option("scale", 2.0, 1 / 255, -1.5, p=0.7)
    if not node.sometimes("lacks bias", p=0.1):
        node.attribute("bias", node.rng("bias").standard_normal(channels))
    node.floats("input", [node.batch(), channels, node.length("height", 5), node.length("width", 33)])
    node.may_be_infinite("input")


@generator
def IsAllFinite(node: NodeBuilder) -> None:
    only = node.one_of("looks for", "", "isinf_only", "isnan_only")
    for name in ("isinf_only", "isnan_only"):
        node.attribute(name, int(name == only))
    count = node.size("tensors", 4)
    largest = float(ml_dtypes.finfo(node.dtype("input[0]")).max)
    odd_value = node.one_of("odd value", None, np.nan, np.inf, -np.inf, largest)
    odd_tensor = node.one_of("odd tensor", *range(count))
    for number in range(count):
        name = f"input[{number}]"
        shape = node.shape(name, (1, 0, 2, 3), last=513)
        values = node.floats(name, shape).astype(np.float64)
        if odd_value and number == odd_tensor and values.size:
            values.flat[node.one_of("odd element", -1, 0, int(node.rng("odd").integers(values.size)))] = odd_value
            node.input(name, values, shape)


@op_traits("ImageScaler", "QuantizeLinear")
def _infinity_traits(case: Case) -> dict[str, bool]:
    return {"infinite input": any(np.isinf(given.value).any() for given in case.inputs[:1] if given)}
