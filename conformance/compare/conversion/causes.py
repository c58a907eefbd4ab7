"""Names the node of a region that is to blame, and says in words what it does otherwise than the original."""

from collections.abc import Sequence

import ml_dtypes
import numpy as np
import onnx

from backends.oracle.graphs.fused import MOVERS
from conformance.compare.conversion.coarseness import holds_codes
from conformance.compare.conversion.pairing import Pairing
from conformance.compare.conversion.regions import Region
from conformance.compare.distance import magnitude
from conformance.compare.layout import Stretch
from conformance.compare.pieces import blamed
from conformance.compare.reference import Log
from conformance.models.nodes import WRAPPERS, main_node, name_of_node
from generators.dtypes import integer_range, is_float, name_of
from generators.model import attributes_of
from reports.comparisons import size_text
from reports.records import BlamedNode

_PREPARING = WRAPPERS | {"DynamicQuantizeLinear"}


def _form(node: onnx.NodeProto) -> tuple[str, int, str]:
    return node.op_type, len(list(filter(None, node.input))), repr(sorted(attributes_of(node).items()))


def _suspect(pairing: Pairing, stretch: Stretch, replaced: Stretch) -> onnx.NodeProto:
    """The first node that the tool has changed and that computes on activations, as opposed to masks and shapes."""
    dtypes, codings = pairing.model.right.dtypes, pairing.model.codings

    def has_numbers(names: Sequence[str]) -> bool:
        return any(name in codings or (name in dtypes and is_float(dtypes[name])) for name in names)

    kept = {_form(node) for node in replaced.nodes}
    # A node can be in the region only for a further output, such as a mask, while its main result has been judged.
    *before, last = stretch.varying_nodes
    nodes = [
        *(node for node in before if node.output[0] not in pairing.pairs or node.output[0] in pairing.misnamed),
        last,
    ]
    computing = [node for node in nodes if node.op_type not in _PREPARING]
    changed = [node for node in nodes if _form(node) not in kept]
    if any(node in changed for node in computing) or any(node.op_type in MOVERS for node in changed):
        computing = [node for node in computing if node in changed]
    else:  # the nodes have their old form, so the tool has changed a weight or a scale
        changed = nodes
    on_activations = [node for node in computing if has_numbers(node.output) or "Integer" in node.op_type]
    with_weights = [node for node in on_activations if _has_weights(stretch, node)]
    return next(iter(with_weights or on_activations), None) or main_node(changed)


def _has_weights(stretch: Stretch, node: onnx.NodeProto) -> bool:
    weights = stretch.layout.weights
    return any(name in stretch.layout.constants and (name not in weights or weights[name].dims) for name in node.input)


def named(pairing: Pairing, region: Region, cause: str, verdict: str, node: onnx.NodeProto | None = None) -> BlamedNode:
    """The node to blame for a region, with this cause and verdict, and with the original's nodes that it replaces."""
    stretch = region.stretch
    # The node that makes a misnamed operand may have lost a part of its work, such as a bias, so it is a suspect too.
    if not node and not pairing.misnamed.isdisjoint(stretch.fed):
        is_given = (pairing.pairs.keys() - pairing.misnamed).__contains__
        stretch = stretch.layout.stretch(stretch.numbers, is_given, stretch.leaving)
    found = blamed(stretch, cause, verdict, node or _suspect(pairing, stretch, region.replaced))
    found.replaces = [name_of_node(one) for one in region.replaced.varying_nodes]
    return found


def _breakdown(pairing: Pairing, region: Region) -> BlamedNode | None:
    model, stretch, log = pairing.model, region.stretch, Log()
    fed = {name: model.values.get(name) for name in stretch.fed}
    model.right.reference.run(fed, stretch.leaving, stretch.graph, log=log)
    if not (origin := log.origins.get(region.name) or next(iter(log.origins.values()), None)):
        return None
    if not origin.is_overflow:
        return named(pairing, region, f"{origin.words}, which the original does not do", "mismatch", origin.node)
    dtype = model.right.dtypes[origin.node.output[0]]
    cause = f"{name_of(dtype)} overflow: its result is beyond {float(ml_dtypes.finfo(dtype).max):g}"
    if region.name in origin.node.output:
        size = magnitude(pairing.results(region).expected)
        cause += f", since the original's `{region.original_name}` reaches {size:.3g}"
    return named(pairing, region, cause, "mismatch", origin.node)


def _clipped_bias(pairing: Pairing, stretch: Stretch) -> str:
    """Words that name a clipped int32 bias in the stretch, or "" if it has none.

    A quantizer gives a bias the product of two small scales, and clips what int32 then cannot hold.
    """
    model, weights = pairing.model.right.reference.model, stretch.layout.weights
    for node in stretch.nodes:
        for position, name in enumerate(node.input):
            if name in weights and model.dtype(weights[name]) == np.int32:
                codes = model.array(weights[name])
                is_at_the_limit = np.abs(codes.astype(np.int64)) >= 0.999 * integer_range(codes.dtype)[1]
                if holds_codes(node, position, codes) and is_at_the_limit.any():
                    return f"its bias `{name}` is clipped, since int32 cannot hold it at its scale"
    return ""


def _other_attributes(node: onnx.NodeProto, replaced: Stretch) -> str:
    """Words for each attribute in which the node differs from the one node of the same op that it replaced."""
    twins = [one for one in replaced.nodes if one.op_type == node.op_type]
    own, theirs = attributes_of(node), attributes_of(twins[0]) if len(twins) == 1 else attributes_of(node)

    def text(value: object) -> str:
        return "not set" if value is None else f"{value:.6g}" if isinstance(value, float) else str(value)

    plain = (name for name in own | theirs if isinstance(own.get(name, theirs.get(name)), int | float | str | list))
    return "".join(
        f"; its `{name}` is {text(own.get(name))}, and the original's is {text(theirs.get(name))}"
        for name in plain
        if own.get(name) != theirs.get(name)
    )


def _saturation(pairing: Pairing, region: Region) -> BlamedNode:
    expected, (low, high) = pairing.results(region).expected.astype(np.float64), pairing.judge.limits(region.name)
    share = size_text(float(np.mean((expected < low) | (expected > high))))
    cause = (
        f"its quantization saturates: the original's `{region.original_name}` goes from {np.nanmin(expected):.3g} to "
        f"{np.nanmax(expected):.3g}, and its codes hold only {low:.3g} to {high:.3g}, "
        f"so {share} of the elements are clipped"
    )
    quantizing = [node for node in region.stretch.varying_nodes if node.output[0] in pairing.model.codings]
    return named(pairing, region, cause, "mismatch", quantizing[-1] if quantizing else None)


def fault_of(pairing: Pairing, region: Region) -> BlamedNode:
    """The node to blame for a region that is wrong or saturated, with the cause in words."""
    if not region.is_wrong:
        return _saturation(pairing, region)
    if breakdown := _breakdown(pairing, region):
        return breakdown
    results, theirs = pairing.results(region), f"the original's `{region.original_name}`"
    if results.got.shape != results.expected.shape:
        cause = f"its result has the shape {list(results.got.shape)}, and {theirs} has {list(results.expected.shape)}"
    elif region.found.relative > region.allowed.relative:
        off, allowed = size_text(region.found.relative), size_text(region.allowed.relative)
        cause = f"on the same inputs, its result is {off} off {theirs}, and rounding explains {allowed}"
    elif region.is_enlarged:
        cause = f"on the same inputs, its result is {1 + region.gain:.2f} times {theirs}, as with a wrong scale"
    else:
        off, allowed = f"{region.found.largest:.3g}", f"{region.allowed.largest:.3g}"
        cause = f"on the same inputs, an element is {off} off {theirs}, and rounding explains {allowed}"
    cause = f"{_clipped_bias(pairing, region.stretch) or 'it computes something else'}: {cause}"
    node = _suspect(pairing, region.stretch, region.replaced)
    return named(pairing, region, cause + _other_attributes(node, region.replaced), "mismatch")
