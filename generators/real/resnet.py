"""ResNet after the fusions of a session, in floats or after ONNX Runtime's `quantize_static`."""

from typing import NamedTuple

import numpy as np

from generators.choices import Free
from generators.real import Architecture, form
from generators.real_builder import RealBuilder

_CODES = 32  # in a deviation of the values of a calibrated tensor, whose range so is about 8 deviations
_BOTTLENECK = 4  # how much narrower a block is inside


class _Convolution(NamedTuple):
    inputs: int
    outputs: int
    side: int  # of the input
    kernel: int = 1
    stride: int = 1


def _convolutions(model: Architecture, before_relu: bool) -> list[_Convolution]:
    """Those that a Relu follows, or all."""
    layers, before = [_Convolution(3, model.stem, model.image, 7, 2)], model.stem
    for width, side in model.stages:
        inner, stride = width // _BOTTLENECK, 1 if before == model.stem else 2
        layers += [_Convolution(before, inner, side * stride), _Convolution(width, inner, side)]
        layers += [_Convolution(inner, inner, side * stride, 3, stride), _Convolution(inner, inner, side, 3)]
        if not before_relu:
            layers += [_Convolution(inner, width, side), _Convolution(before, width, side * stride, 1, stride)]
        before = width
    return list(dict.fromkeys(layers))


def _sides(node: RealBuilder, side: int) -> list[int]:
    return [node.extent("height", side), node.extent("width", side)]


def _convolution(node: RealBuilder, layers: list[_Convolution]) -> tuple[list[int], list[int]]:
    """Sets the attributes. Returns the sides of the input, and the shape of the weights."""
    inputs, outputs, side, kernel, stride = node.layer(*layers)
    node.attributes(kernel_shape=[kernel] * 2, strides=[stride] * 2, pads=[kernel // 2] * 4)
    node.attributes(dilations=[1, 1], group=1, auto_pad="NOTSET")
    channels = node.extent("output channels", outputs), node.extent("input channels", inputs)
    return _sides(node, side), [*channels, kernel, kernel]


def _calibrated(node: RealBuilder, name: str, deviation: float, rectified: bool) -> tuple[float, int]:
    """Gives a tensor's scale and zero point, and returns them."""
    rng = node.rng(f"{name} range")
    scale = deviation / _CODES * rng.uniform(0.8, 1.2) / (1 + rectified)
    zero_point = 0 if rectified else int(rng.integers(112, 144))
    node.input(f"{name}_scale", scale, weight=True, dtype=np.float32)
    node.input(f"{name}_zero_point", zero_point, weight=True, dtype=np.uint8)
    return scale, zero_point


def _codes(node: RealBuilder, name: str, prefix: str, shape: list[int], rectified: bool = True) -> float:
    """Normal values with a deviation of 1, quantized. Returns their scale."""
    scale, zero_point = _calibrated(node, prefix, 1.0, rectified)
    codes = np.rint(node.rng(name).standard_normal(shape, np.float32) / np.float32(scale)) + zero_point
    node.input(name, np.clip(codes, 0, 255), shape, dtype=np.uint8)
    return scale


def _product(node: RealBuilder, name: str, prefix: str, shape: list[int], bias: str, rectified: bool) -> None:
    """Weights whose first axis holds the outputs, with their bias and the range of the result."""
    channels = shape[:1] if node.one_of("per channel", False, True) else []
    scales = node.int8_weights(name, f"{prefix}_scale", f"{prefix}_zero_point", shape, channels)
    node.input(bias, node.rng(bias).normal(0, 10_000, shape[0]), weight=True, dtype=np.int32)
    deviation = scales.mean() * 37 * np.sqrt(np.prod(shape[1:]))  # 37 is that of codes from -64 to 63
    _calibrated(node, "y", deviation, rectified)


@form("FusedConv", "resnet")
def rectified_convolution(node: RealBuilder, model: Architecture) -> None:
    sides, weights = _convolution(node, _convolutions(model, before_relu=True))
    node.attribute("activation", "Relu")
    node.dtype("X", np.float32)
    node.can_be_exact = True
    node.activations("X", [Free(1), weights[1], *sides], axis=1)
    node.weights("W", weights)
    node.weights("B", weights[:1], 0.1)


@form("QLinearConv", "resnet")
def quantized_convolution(node: RealBuilder, model: Architecture) -> None:
    sides, weights = _convolution(node, _convolutions(model, before_relu=False))
    node.attribute("channels_last", 1)
    _codes(node, "x", "x", [Free(1), *sides, weights[1]])
    _product(node, "w", "w", weights, "B", node.one_of("a Relu is folded into the range", False, True))


@form("QGemm", "resnet")
def classifier(node: RealBuilder, model: Architecture) -> None:
    features, classes = node.extent("features", model.stages[-1][0]), node.extent("classes", model.classes)
    node.attributes(alpha=1.0, transB=1)
    _codes(node, "A", "a", [Free(node.size_of("batch", 1, 8)), features])
    _product(node, "B", "b", [classes, features], "C", rectified=False)


def _stage(node: RealBuilder, width: int, side: int) -> tuple[list[int], bool]:
    """The shape of its output, and whether a session has put the channels last."""
    batch, channels, sides = Free(node.size_of("batch", 1, 2)), node.extent("channels", width), _sides(node, side)
    last = node.one_of("channels last", False, True)
    return [batch, *sides, channels] if last else [batch, channels, *sides], last


@form("QLinearAdd", "resnet")
def residual(node: RealBuilder, model: Architecture) -> None:
    shape, _ = _stage(node, *node.layer(*model.stages))
    _codes(node, "A", "A", shape, rectified=False)
    _codes(node, "B", "B", shape)
    _calibrated(node, "C", 1.3, rectified=True)


@form("QLinearGlobalAveragePool", "resnet")
def average(node: RealBuilder, model: Architecture) -> None:
    shape, channels_last = _stage(node, *model.stages[-1])
    node.attribute("channels_last", channels_last)
    _codes(node, "X", "x", shape)
    _calibrated(node, "y", 0.25, rectified=True)


@form("NhwcMaxPool", "resnet")
def stem_pool(node: RealBuilder, model: Architecture) -> None:
    node.attributes(kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4, dilations=[1, 1], ceil_mode=0, auto_pad="NOTSET")
    shape = [Free(1), *_sides(node, model.image // 2), node.extent("channels", model.stem)]
    node.quantized("x", shape, dtype=np.uint8)
