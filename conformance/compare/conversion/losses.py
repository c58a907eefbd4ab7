"""The errors that a conversion brings, each with the original's nodes that must stay unconverted for it to go."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import ml_dtypes
import numpy as np
import onnx

from conformance.compare.conversion.codes import KEEP_THEIR_SCALE, Coding, quantizes
from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.regions import NO_LIMITS, Region
from conformance.compare.distance import FLOAT32_STEP, floor_of, magnitude
from conformance.compare.layout import is_product
from conformance.models.nodes import WRAPPERS, name_of_node
from generators.dtypes import Array, is_float

# A quantizer converts these only if their neighbours are converted, so they need no place in the list.
_FOLLOWING = KEEP_THEIR_SCALE | {"Relu", "Clip"}
_MASK = -1e30  # a narrower type makes another very negative number of anything below this


@dataclass(frozen=True, eq=False)
class Loss:
    region: Region
    nodes: tuple[str, ...]
    error: Callable[[], Array]  # to add to the original's value. All of them together need not fit into the memory


def _names(nodes: Iterable[onnx.NodeProto]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(map(name_of_node, nodes)))


def _readers(pairing: Pairing, name: str, goes_on: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
    """The original's nodes that read a value, and the readers of those for which it `goes_on`."""
    layout, found, waiting = pairing.original.layout, set[int](), [name]
    while waiting:
        for number in layout.readers.get(waiting.pop(), set()) - found:
            found.add(number)
            waiting += layout.nodes[number].output if goes_on(layout.nodes[number]) else ()
    return [layout.nodes[number] for number in sorted(found) if layout.nodes[number].op_type not in ("Shape", "Size")]


def _neighbours(pairing: Pairing, name: str) -> list[onnx.NodeProto]:
    """The original's node that computes a value, and those that compute with it."""
    layout, source = pairing.original.layout, name
    while source in layout.makers and layout.nodes[layout.makers[source]].op_type in _FOLLOWING:
        source = layout.nodes[layout.makers[source]].input[0]
    makers = [layout.nodes[layout.makers[source]]] if source in layout.makers else []
    readers = _readers(pairing, name, lambda node: node.op_type in _FOLLOWING)
    return [*makers, *(node for node in readers if node.op_type not in _FOLLOWING)]


def _replaced(region: Region) -> list[onnx.NodeProto]:
    """The original's nodes that a region's error comes from.

    A region that only rounds does so in its products, if it has any. A wrong region can owe its fault to any node.
    """
    nodes = region.replaced.varying_nodes
    computing = [node for node in nodes if node.op_type not in WRAPPERS | _FOLLOWING]
    products = [node for node in computing if is_product(node)]
    return [*products, *computing] if region.is_wrong else products or computing


def _overflowing(pairing: Pairing, region: Region) -> list[onnx.NodeProto]:
    """The original's nodes that read the region's value, if that is too large for the model's type.

    They must stay unconverted too, or the value would overflow again on its way into them.
    """
    dtype = pairing.model.right.dtypes[region.name]

    def is_too_large(name: str) -> bool:
        value = pairing.original.values.get(name)
        return value is not None and is_float(value.dtype) and magnitude(value) > float(ml_dtypes.finfo(dtype).max)

    if not is_float(dtype) or not is_too_large(region.original_name):
        return []
    return _readers(pairing, region.original_name, lambda node: any(map(is_too_large, node.output)))


def to_leave_unconverted(pairing: Pairing, region: Region) -> tuple[str, ...]:
    if any(map(quantizes, region.stretch.varying_nodes)) and pairing.judge.limits(region.name) != NO_LIMITS:
        # A tensor is quantized while any of its neighbours is.
        return _names([*_replaced(region), *_neighbours(pairing, region.original_name)])
    nodes = _replaced(region) or region.replaced.varying_nodes or _neighbours(pairing, region.original_name)[:1]
    return _names([*nodes, *_overflowing(pairing, region)])


def _difference(value: Array, expected: Array) -> Array:
    """The error `value - expected`. It is 0 where `expected` is NaN or a mask value, or both have the same infinity."""
    with np.errstate(all="ignore"):
        is_the_same = np.isnan(expected) | (value == expected) | (expected.astype(np.float64) < _MASK)
        return np.where(is_the_same, 0, value.astype(np.float64) - expected.astype(np.float64)).astype(expected.dtype)


def _whole_error(pairing: Pairing, region: Region) -> Array:
    results = pairing.results(region)
    return _difference(results.got, results.expected)


def _error_of_its_result(pairing: Pairing, region: Region, coding: Coding) -> Array:
    expected = pairing.results(region).expected
    return _difference(coding.decoded(coding.encoded(expected)), expected)


def _error_of_its_weights(pairing: Pairing, region: Region, coding: Coding) -> Array:
    return np.asarray(_whole_error(pairing, region) - _error_of_its_result(pairing, region, coding))


def _losses(pairing: Pairing, region: Region) -> list[Loss]:
    """The region's losses. A node such as QLinearConv has two: that of its weights and that of its result.

    Excluding the node removes the first, even while its result is still quantized.
    """
    nodes, coding = to_leave_unconverted(pairing, region), pairing.model.codings.get(region.name)
    if not coding or not any(map(is_product, region.replaced.nodes)):
        return [Loss(region, nodes, partial(_whole_error, pairing, region))]
    return [
        Loss(region, _names(_replaced(region)), partial(_error_of_its_weights, pairing, region, coding)),
        Loss(region, nodes, partial(_error_of_its_result, pairing, region, coding)),
    ]


def losses_of(pairing: Pairing) -> list[Loss]:
    """The losses of all regions, the largest first. A tensor that is quantized for several readers counts once."""
    regions = {}
    for region in pairing.regions:
        size = math.hypot(region.found.relative, region.clipped.relative)
        dtype = pairing.original.right.dtypes[region.original_name]
        if is_float(dtype) and size > floor_of(dtype, FLOAT32_STEP) / 4:
            results = pairing.results(region)
            if results.got.shape == results.expected.shape == pairing.original.values.get(region.original_name).shape:
                regions[size, region.original_name] = region
    return [loss for key in sorted(regions, reverse=True) for loss in _losses(pairing, regions[key])]
