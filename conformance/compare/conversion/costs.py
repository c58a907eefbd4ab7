"""Ranks the original's nodes by what their conversion costs at the outputs, as a list for `nodes_to_exclude`.

The nodes of faults come first. For the others, each region's error is added alone to the original's values, to see how
far it moves the output. The error that is left after excluding some nodes is an estimate, since a quantizer that runs
again may choose other scales.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from conformance.check.compare import BEYOND
from conformance.compare.conversion.faults import Fault
from conformance.compare.conversion.losses import losses_of, to_leave_unconverted
from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.probe import Probe
from conformance.compare.conversion.regions import Region
from reports.records import Exclusion

_MOST_LOSSES = 256  # the effects of this many of the largest losses are measured one by one
_MOST_NODES = 48  # the list ends after about this many nodes
_ALL_COUNTS = 16  # the error that is left is measured after each of this many nodes, and then after every fourth
_MOST_ON_THE_REFERENCE = 16  # the limit on losses and on nodes, where ONNX Runtime cannot run the original


@dataclass(frozen=True)
class Cost:
    region: Region
    nodes: tuple[str, ...]  # of the original. The region's error goes once they all stay unconverted
    effect: float


def _most_helpful_first(costs: Sequence[Cost], first: Sequence[str], most: int) -> list[str]:
    """The nodes in the order in which to exclude them, starting with `first`, until there are `most`.

    Independent errors add in squares. Each step takes the nodes that remove most of that sum, per node.
    """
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
    losses, most = losses_of(pairing), _MOST_NODES
    alone = [[number] for number in range(len(losses))]
    measure = (probe := Probe(pairing, losses, output)).effects
    if (effects := measure(alone[:_MOST_LOSSES])) is None:
        measure, most = probe.effects_on_the_reference, _MOST_ON_THE_REFERENCE
        effects = measure(alone[:most])
    costs = [Cost(loss.region, loss.nodes, effect) for loss, effect in zip(losses, effects or ())]
    of_faults = [Cost(one.region, to_leave_unconverted(pairing, one.region), one.effect or 0) for one in faults]
    names = _most_helpful_first(costs, [name for one in of_faults for name in one.nodes], most)

    def remains(needed: Sequence[str], count: int) -> bool:
        return not needed or not set(needed) <= set(names[:count])

    counts = [n for n in range(1, min(len(names), most) + 1) if n <= _ALL_COUNTS or n % 4 == 0 or n == len(names)]
    subsets = {count: tuple(n for n, loss in enumerate(losses) if remains(loss.nodes, count)) for count in counts}
    distinct = [one for one in dict.fromkeys(subsets.values()) if one]
    left = dict(zip(distinct, measure(distinct) or [BEYOND] * len(distinct)))
    # `quantize_dynamic` first splits a Gemm into a MatMul and an Add, and then looks for that MatMul in the list.
    own_names = {node.name for node in pairing.model.layout.nodes}
    exclusions, regions = [], {loss.region for loss in losses}
    for count, name in enumerate(names, 1):
        # A fault in an integer or in a shape cannot be added to the original's values, but its effect is known.
        unprobed = [one.effect for one in of_faults if one.region not in regions and remains(one.nodes, count)]
        error = max([left.get(subsets[count], 0.0), *unprobed]) if count in counts else None
        effect = max(one.effect for one in (*costs, *of_faults) if name in one.nodes)
        exclusions.append(
            Exclusion(name, effect, error, f"{name}_MatMul" if f"{name}_MatMul_quant" in own_names else "")
        )
    guilty = {one.region for one in faults}
    by_region = {one.region: one for one in sorted(costs, key=lambda one: one.effect) if one.region not in guilty}
    return sorted(by_region.values(), key=lambda one: -one.effect), exclusions
