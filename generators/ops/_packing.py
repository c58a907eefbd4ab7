"""What the stateful ops on packed requests share."""

import numpy as np

from generators.builder import NodeBuilder
from generators.choices import Free


def packed_requests(node: NodeBuilder, name: str, longest: int = 5, shortest: int = 1) -> tuple[Free, Free]:
    """Give the input that holds the requests' offsets. Returns the number of requests and of tokens."""
    batch = node.batch(empty=False)
    most = node.length("longest request", longest, tile=16)
    lengths = node.rng(name).integers(shortest, most, batch, endpoint=True)
    lengths[0] = max(lengths[0], 1)
    node.input(name, np.cumsum([0, *lengths]), [batch + 1])
    return batch, Free(lengths.sum())


def captured_prefix(node: NodeBuilder, batch: int) -> int:
    """Draw `state_update_capacity`, with counts that also need clamping at both ends."""
    capacity: int = node.option("state_update_capacity", 1, 3, 8)
    if capacity:
        node.integers("capture_count", [batch], node.usually("lowest count", 1, -2), capacity + 1)
    node.wants("state_update", p=0.9 if capacity else 0.1)
    return capacity
