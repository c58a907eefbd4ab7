"""Rules of validity that the ops with a carried state share."""

import numpy as np

from backends.oracle.core.validity import Validity

MOST_STEPS = 8  # of a window of states, or of a captured prefix


def check_requests(node: Validity, offsets: str, tokens: int, shortest: int) -> int:
    """The input `offsets` cuts the packed tokens into requests. Names `batch`, and returns the longest's length."""
    node.shape(offsets, "bounds")
    node.check(node.bounds >= 2, f"`{offsets}` must hold the start and the end of at least one request")
    node.let(batch=node.bounds - 1)
    first, last, lengths = node[offsets][0], node[offsets][-1], np.diff(node[offsets].astype(np.int64))
    node.check(first == 0 and last == tokens, f"`{offsets}` must run from 0 to {tokens}, not from {first} to {last}")
    rule = f"`{offsets}` must give each request a length of at least {shortest}, not {lengths.min()}"
    node.check(lengths.min() >= shortest, rule)
    return int(lengths.max())


def check_capture(node: Validity) -> None:
    """The counts themselves are clamped, so any is valid."""
    node.require(f"0 <= state_update_capacity <= {MOST_STEPS}")
    rule = "`capture_count` must be given exactly when `state_update_capacity` is positive"
    node.check(node.has("capture_count") == (node.state_update_capacity > 0), rule)
    node.shape("capture_count", "batch")


def read_metadata(node: Validity, fields: str) -> None:
    """Names the elements of a replay op's `metadata`, none of which may be negative."""
    names = fields.split()
    node.shape("metadata", str(len(names)))
    node.let(**dict(zip(names, node["metadata"].tolist())))
    node.require(*(f"{name} >= 0" for name in names))
