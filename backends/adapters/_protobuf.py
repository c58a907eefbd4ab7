"""Reads a model without the onnx package, which is slow to import and may be absent beside a user's build."""

from collections import defaultdict
from typing import Any


def fields(message: Any) -> defaultdict[int, list[Any]]:
    """A message's integers and memoryviews, by field number."""
    found: defaultdict[int, list[Any]] = defaultdict(list)
    data, position = memoryview(message), 0
    while position < len(data):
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


def _varint(data: memoryview, position: int) -> tuple[int, int]:
    value = shift = 0
    while (byte := data[position]) & 0x80:
        value, shift, position = value | (byte & 0x7F) << shift, shift + 7, position + 1
    return value | byte << shift, position + 1
