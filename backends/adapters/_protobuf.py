"""Reads a model without the onnx package, which is slow to import and may be absent beside a user's build."""

from collections import defaultdict
from typing import Any


def fields(message: Any) -> defaultdict[int, list[Any]]:
    """A message's integers and memoryviews, by field number."""
    found: defaultdict[int, list[Any]] = defaultdict(list)
    data, position = memoryview(message), 0
    end = len(data)
    while position < end:
        key, position = _varint(data, position)
        if key & 7 in (1, 5):
            position += 8 if key & 7 == 1 else 4
            continue
        number, position = _varint(data, position)
        found[key >> 3].append(data[position : position + number] if key & 7 == 2 else number)
        position += number if key & 7 == 2 else 0
    return found


def find(message: Any, number: int, *deeper: int) -> list[Any]:
    """The values at a path of field numbers."""
    values = fields(message)[number]
    return [inner for value in values for inner in find(value, *deeper)] if deeper else values


def op_names(graph: Any) -> list[str]:
    """Of a graph's nodes and those of its subgraphs. The blocked layout has ops of its own with the standard names."""
    names = []
    for node in map(fields, find(graph, 1)):
        is_blocked = any(bytes(domain).endswith(b"nchwc") for domain in node[7])
        names.append("blocked " * is_blocked + str(node[4][0], "utf-8"))
        names += [name for attribute in node[5] for inner in find(attribute, 6) for name in op_names(inner)]
    return names


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    if data[position] < 0x80:  # as nearly all are
        return data[position], position + 1
    value = shift = 0
    while (byte := data[position]) & 0x80:
        value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1
