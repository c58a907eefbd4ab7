"""Finds the nodes of a model that update a cache in place, for which ONNX Runtime needs one buffer for two values."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from ._protobuf import fields, find

# op -> (the slot of a past -> the slot of its present)
CACHE_SLOTS = {
    "Attention": {4: 1},
    "DecoderMaskedMultiHeadAttention": {5: 1, 6: 2},
    "DecoderMaskedSelfAttention": {4: 1},
    "GroupQueryAttention": {3: 1, 4: 2},
    "MultiHeadAttention": {6: 1, 7: 2},
    "PagedAttention": {3: 1, 4: 2},
    "QAttention": {8: 1},
    "SparseAttention": {3: 1, 4: 2},
    "SparsePagedAttention": {3: 1, 4: 2},
}
# These write into a part of an input. Only WebGPU has them, and it demands a buffer of its own.
REPLAY_SLOTS = {"ConvStateReplay": {2: 0}, "GatedDeltaNetStateReplay": {2: 0}}


class Node(NamedTuple):
    op: str
    inputs: list[str]
    outputs: list[str]
    integers: dict[str, int]  # its integer attributes, where they can matter


def nodes_of(model: bytes) -> list[Node]:
    """The nodes of the main graph. A call of a local function is replaced by the function's nodes."""
    parts = fields(model)
    functions = {
        (_text(function[10]), _text(function[1]), _text(function[13])): function for function in map(fields, parts[25])
    }
    nodes = [node for graph in parts[7] for node in find(graph, 1)]
    return list(_inlined(nodes, functions, {}))


def _text(values: list[Any]) -> str:
    return str(values[0], "utf-8") if values else ""


def _inlined(messages: list[Any], functions: dict[Any, Any], given: dict[str, int]) -> Iterator[Node]:
    """`given` holds the integer attributes of the function call that these nodes are in."""
    for node in map(fields, messages):
        op, inputs, outputs = _text(node[4]), *([str(name, "utf-8") for name in node[number]] for number in (1, 2))
        key = _text(node[7]), op, _text(node[8])
        if key not in functions:
            # Reading attributes is slow, and those of other ops do not matter.
            yield Node(op, inputs, outputs, _integers(node[5], given) if op in CACHE_SLOTS else {})
            continue
        function, others = functions[key], {other: one for other, one in functions.items() if other != key}
        outer = {str(name, "utf-8"): value for name, value in (*zip(function[4], inputs), *zip(function[5], outputs))}
        omitted = {str(name, "utf-8"): "" for name in (*function[4], *function[5], b"")}
        names = {**omitted, **outer}
        attributes = {**_integers(function[11], {}), **_integers(node[5], given)}
        for inner in _inlined(function[7], others, attributes):
            # A function's own values get names that cannot be taken for those of the graph.
            renamed = [[names.get(name, f"\0{name}") for name in some] for some in (inner.inputs, inner.outputs)]
            yield inner._replace(inputs=renamed[0], outputs=renamed[1])


def _integers(attributes: list[Any], given: dict[str, int]) -> dict[str, int]:
    integers = {}
    for attribute in map(fields, attributes):
        if attribute[3]:
            integers[_text(attribute[1])] = attribute[3][0]
        elif _text(attribute[21]) in given:  # it refers to an attribute of the call
            integers[_text(attribute[1])] = given[_text(attribute[21])]
    return integers


def _updates_in_place(node: Node) -> bool:
    if node.op in ("SparseAttention", "PagedAttention", "SparsePagedAttention", *REPLAY_SLOTS):
        return True
    has_past_sequence_length = node.op == "MultiHeadAttention" and any(node.inputs[8:9])
    is_asked_for = node.integers.get("past_present_share_buffer") or node.integers.get("sliding_window_cache")
    return bool(has_past_sequence_length or is_asked_for)


def shared_buffers(nodes: list[Node]) -> dict[str, str]:
    """For each present that is meant to be the very buffer of its past, the name of that past."""
    shared = {}
    for node in filter(_updates_in_place, nodes):
        inputs, outputs = dict(enumerate(node.inputs)), dict(enumerate(node.outputs))
        for past, present in {**CACHE_SLOTS, **REPLAY_SLOTS}[node.op].items():
            if inputs.get(past) and outputs.get(present):
                shared[outputs[present]] = inputs[past]
    return shared
