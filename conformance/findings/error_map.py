"""Where a mismatch's errors lie, small enough to record with its finding."""

import numpy as np

from conformance.check.describe import describe_element
from conformance.check.verdict import CheckResult
from reports.records import Picture

_MOST_ROWS, _MOST_COLUMNS, _MOST_ELEMENTS = 16, 48, 5


def error_map(result: CheckResult) -> Picture | None:
    """A picture of the output with the worst values. None if no output has the right shape and wrong elements."""
    outputs = result.comparison.mismatches if result.comparison else []
    output = max((one for one in outputs if one.mismatch == "wrong_values"), key=lambda one: one.use, default=None)
    if output is None or output.uses is None or output.got is None or output.as_a_whole:
        return None
    expected, uses = output.expected, output.uses
    levels = np.digitize(uses, [1, 10, 1000], right=True)
    if expected.open is not None:
        levels = np.where(expected.open, -1, levels)
    grid = np.reshape(levels, (-1, uses.shape[-1] if uses.ndim else 1))
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):  # a block shows its worst element
        step = -(-grid.shape[axis] // most)
        grid = np.maximum.reduceat(grid, np.arange(0, grid.shape[axis], step), axis)
    wrong = int(np.count_nonzero(uses > 1))
    worst = np.argsort(-uses.ravel(), kind="stable")[: min(wrong, _MOST_ELEMENTS)]
    elements = [describe_element(expected, output.got, flat_index) for flat_index in worst]
    rows = ["".join(".0123"[level + 1] for level in row) for row in grid]
    return Picture(expected.name, list(uses.shape), wrong, rows, elements)
