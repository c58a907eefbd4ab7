"""Ranks the original's nodes by what their conversion costs at the outputs, as a list for `nodes_to_exclude`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import ml_dtypes
import onnx

from conformance.check.compare import BEYOND
from conformance.compare.conversion.codes import KEEP_THEIR_SCALE
from conformance.compare.conversion.faults import Fault
from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.probe import Probe
from conformance.compare.conversion.regions import NO_LIMITS, Region
from conformance.compare.distance import FLOAT32_STEP, floor_of, magnitude
from conformance.compare.layout import is_product
from conformance.models.nodes import WRAPPERS, name_of_node
from generators.dtypes import is_float
from reports.records import Exclusion

_MOST_REGIONS = 256  # those with the largest errors of their own are measured
_MOST_NODES = 48  # beyond these the list ends
_ALL_COUNTS = 16  # beyond these, the error that is left is measured after every fourth node
_MOST_ON_THE_REFERENCE = 16  # of regions and of nodes, where ONNX Runtime cannot run the original
# A quantizer converts these only if their neighbours are converted, so they need no place in the list.
_FOLLOWING = KEEP_THEIR_SCALE | {"Relu", "Clip"}


@dataclass(frozen=True)
class Cost:
    region: Region
    nodes: tuple[str, ...]  # of the original. The region's error goes once they all stay unconverted
    effect: float


def _readers(pairing: Pairing, name: str, goes_on: Callable[[onnx.NodeProto], bool]) -> list[onnx.NodeProto]:
    """The original's nodes that read a value, and the readers of those for which it `goes_on`."""
    layout, found, waiting = pairing.original.layout, set[int](), [name]
    while waiting:
        for number in layout.readers.get(waiting.pop(), set()) - found:
            found.add(number)
            waiting += layout.nodes[number].output if goes_on(layout.nodes[number]) else ()
    return [layout.nodes[number] for number in sorted(found) if layout.nodes[number].op_type not in ("Shape", "Size")]


def _makers(pairing: Pairing, name: str) -> list[onnx.NodeProto]:
    layout = pairing.original.layout
    while name in layout.makers and layout.nodes[layout.makers[name]].op_type in _FOLLOWING:
        name = layout.nodes[layout.makers[name]].input[0]
    return [layout.nodes[layout.makers[name]]] if name in layout.makers else []


def _to_leave_unconverted(pairing: Pairing, region: Region) -> tuple[str, ...]:
    replaced, original = region.replaced.varying_nodes, pairing.original
    computing = [node for node in replaced if node.op_type not in WRAPPERS | _FOLLOWING]
    products = [node for node in computing if is_product(node)]
    nodes = products or computing
    quantizes = any(
        node.op_type.startswith(("QuantizeLinear", "QLinear", "QGemm")) for node in region.stretch.varying_nodes
    )
    if quantizes and pairing.judge.limits(region.name) != NO_LIMITS:  # a tensor is quantized while any neighbour is
        readers = _readers(pairing, region.original_name, lambda node: node.op_type in _FOLLOWING)
        nodes = [*(nodes or _makers(pairing, region.original_name))]
        nodes += [node for node in readers if node.op_type not in _FOLLOWING]
    elif is_float(dtype := pairing.model.right.dtypes[region.name]):

        def is_too_large(name: str) -> bool:
            value = original.values.get(name)
            return value is not None and is_float(value.dtype) and magnitude(value) > float(ml_dtypes.finfo(dtype).max)

        if is_too_large(region.original_name):  # it would overflow again on its way into the next node
            nodes = [
                *replaced,
                *_readers(pairing, region.original_name, lambda one: any(map(is_too_large, one.output))),
            ]
    if region.is_wrong:
        nodes = [*nodes, *computing]
    if not (nodes := nodes or replaced):  # the region is a Cast
        nodes = _makers(pairing, region.original_name) or _readers(pairing, region.original_name, lambda _: False)
    return tuple(dict.fromkeys(map(name_of_node, nodes)))


def _lossy_regions(pairing: Pairing) -> list[Region]:
    """The largest error first. A tensor that is quantized alike for several readers counts once."""
    found = {}
    for region in pairing.regions:
        size, dtype = math.hypot(region.found.relative, region.clipped.relative), pairing.original.right.dtypes
        if is_float(dtype[region.original_name]) and size > floor_of(dtype[region.original_name], FLOAT32_STEP) / 4:
            results = pairing.results(region)
            if results.got.shape == results.expected.shape:
                found[size, region.original_name] = region
    return [found[key] for key in sorted(found, reverse=True)]


def _most_helpful_first(costs: Sequence[Cost], first: Sequence[str], most: int) -> list[str]:
    """Independent errors add in squares. Each step takes the nodes that remove most of that sum, per node."""
    chosen = dict.fromkeys(first)
    while len(chosen) < most:
        gains: dict[tuple[str, ...], float] = {}
        for cost in costs:
            lacking = tuple(name for name in cost.nodes if name not in chosen)
            gains[lacking] = gains.get(lacking, 0) + cost.effect**2
        if not (choices := [nodes for nodes, gain in gains.items() if nodes and gain]):
            break
        per_node = {
            nodes: sum(gains[other] for other in choices if set(other) <= set(nodes)) / len(nodes) for nodes in choices
        }
        chosen |= dict.fromkeys(max(choices, key=per_node.__getitem__))
    return list(chosen)


def ranked(pairing: Pairing, faults: Sequence[Fault], output: int) -> tuple[list[Cost], list[Exclusion]]:
    """The regions without a fault, the costliest first, and the nodes to leave unconverted, those of faults first."""
    regions, most = _lossy_regions(pairing), _MOST_NODES
    nodes = [_to_leave_unconverted(pairing, one) for one in regions]
    effects: list[float] | None = []
    if regions:
        measure = (probe := Probe(pairing, regions, output)).effects
        if (effects := measure([[n] for n in range(len(regions))][:_MOST_REGIONS])) is None:
            measure, most = probe.effects_on_the_reference, _MOST_ON_THE_REFERENCE
            effects = measure([[n] for n in range(len(regions))][:most])
    costs = [Cost(*parts) for parts in zip(regions, nodes, effects or ())]
    of_faults = [Cost(one.region, _to_leave_unconverted(pairing, one.region), one.effect or 0) for one in faults]
    names = _most_helpful_first(costs, [name for one in of_faults for name in one.nodes], most)

    def remains(needed: Sequence[str], count: int) -> bool:
        return not needed or not set(needed) <= set(names[:count])

    counts = [n for n in range(1, min(len(names), most) + 1) if n <= _ALL_COUNTS or n % 4 == 0 or n == len(names)]
    subsets = {count: tuple(n for n, needed in enumerate(nodes) if remains(needed, count)) for count in counts}
    distinct = [one for one in dict.fromkeys(subsets.values()) if one]
    left = dict(zip(distinct, measure(distinct) or [BEYOND] * len(distinct))) if distinct else {}
    exclusions = []
    for count, name in enumerate(names, 1):
        # A fault in an integer or in a shape cannot be added to the original's values, but its effect is known.
        unprobed = [one.effect for one in of_faults if one.region not in regions and remains(one.nodes, count)]
        error = max([left.get(subsets[count], 0.0), *unprobed]) if count in counts else None
        effect = max(one.effect for one in (*costs, *of_faults) if name in one.nodes)
        exclusions.append(Exclusion(name, effect, error))
    guilty = {one.region for one in faults}
    return sorted((one for one in costs if one.region not in guilty), key=lambda one: -one.effect), exclusions
