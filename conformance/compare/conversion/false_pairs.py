"""Finds the values that were paired although they mean something else in the model than in its original.

A tool may keep a name and change its meaning, as when it moves a scale from one product into the next, or leaves a Relu
to the quantization that follows. The region that ends there looks wrong, and the model is right.
"""

from collections.abc import Collection, Sequence

import numpy as np

from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.regions import Region
from conformance.compare.distance import FLOAT32_STEP, are_near
from conformance.models.nodes import WRAPPERS
from generators.dtypes import is_float

_MOST_NODES = 200  # in a widened region, except at the last chance to find that the model is right


def _following(pairing: Pairing, names: Collection[str]) -> set[str]:
    """These values, and all that are computed from them."""
    layout, following = pairing.model.layout, set(names)
    for node, reads in zip(layout.nodes, layout.reads):
        if not following.isdisjoint(reads):
            following.update(node.output)
    return following


def _right_without(pairing: Pairing, region: Region, unpaired: set[str], below: float, most_nodes: int) -> set[str]:
    """Widens the region back past the values `unpaired`, and returns those of them that it then contains.

    The set is empty unless the wider region is right and its error is less than `below`.
    """

    def is_given(name: str) -> bool:
        return name in pairing.pairs and name not in unpaired

    layout = pairing.model.layout
    wider = layout.stretch([layout.makers[region.name]], is_given, [region.name])
    if wider.numbers == region.stretch.numbers or len(wider.numbers) > most_nodes:
        return set()
    judged = pairing.judge.judge(region.name, region.original_name, is_given, below=below)
    if not judged or judged[0].is_wrong:
        return set()
    return {name for node in wider.nodes for name in node.output if name in unpaired and name != region.name}


def _taken_for_a_neighbour(pairing: Pairing, region: Region) -> set[str]:
    """The region's operands that were paired with a neighbour of their true counterpart in the original.

    A quantized product can be nearer to the original's sum with a small bias than its own error tells.
    """
    own, theirs = (
        sorted(node.op_type for node in one.varying_nodes if node.op_type not in WRAPPERS)
        for one in (region.stretch, region.replaced)
    )
    if own == theirs:  # after a false pair, one side would have a node too many
        return set()

    def is_doubtful(earlier: Region) -> bool:
        is_renamed = earlier.name != earlier.original_name
        is_only_near = bool(earlier.found.relative) and not earlier.is_wrong
        is_codes = earlier.name in pairing.model.codings
        computes = any(node.op_type not in WRAPPERS for node in earlier.stretch.varying_nodes)
        return is_renamed and is_only_near and computes and not is_codes

    doubtful = {one.name for one in pairing.regions if one.name in region.stretch.fed and is_doubtful(one)}
    return _right_without(pairing, region, doubtful, np.inf, _MOST_NODES)


def _made_up_for(pairing: Pairing, region: Region, earlier: Sequence[Region], is_last: bool) -> set[str]:
    """The false pairs before a region that undoes what `earlier` ones have changed, so that together they are right."""
    for count in sorted({min(2**power, len(earlier)) for power in range(len(earlier).bit_length() + 1)} - {0}):
        unpaired = _following(pairing, [one.name for one in earlier[-count:]])
        most_nodes = len(pairing.model.layout.nodes) if is_last and count == len(earlier) else _MOST_NODES
        if names := _right_without(pairing, region, unpaired, region.found.relative / 2, most_nodes):
            return names
    return set()


def _changes_nothing(pairing: Pairing, region: Region) -> bool:
    """Whether the next regions give the same with the model's own value as with the original's."""
    model = pairing.model
    own = model.result(region.stretch, {name: model.values.get(name) for name in region.stretch.fed})
    if region.name in pairing.outputs or (is_float(own.dtype) and not np.isfinite(own).all()):
        return False
    for reader in (one for one in pairing.regions if region.name in one.stretch.fed):
        fed = {name: model.values.get(name) for name in reader.stretch.fed}
        results = [{"": model.result(reader.stretch, values)} for values in (fed, fed | {region.name: own})]
        if not are_near(results[0], results[1], FLOAT32_STEP):
            return False
    return True


def _is_a_bad_guess(pairing: Pairing, region: Region) -> bool:
    """Whether the next regions are no further off with the model's own value than with the guessed one."""
    readers = [one for one in pairing.regions if region.name in one.stretch.fed]
    if region.name not in pairing.guessed or not all(one.found.relative for one in readers):
        return False
    return all(_right_without(pairing, one, {region.name}, one.found.relative, _MOST_NODES) for one in readers)


def false_pairs(pairing: Pairing) -> set[str]:
    wrong, found = [one for one in pairing.regions if one.is_wrong], set[str]()
    for number, region in enumerate(wrong):
        is_last = region is wrong[-1] or region.name in pairing.outputs
        found |= _taken_for_a_neighbour(pairing, region) or _made_up_for(pairing, region, wrong[:number], is_last)
    for region in wrong:
        if region.name not in found and (_changes_nothing(pairing, region) or _is_a_bad_guess(pairing, region)):
            found.add(region.name)
    return found - pairing.outputs.keys()
