"""If, Loop and Scan, so that a walk can go into their subgraphs."""

from collections.abc import Callable, Sequence
from itertools import count
from typing import Any, TypeAlias

import numpy as np
import onnx

from generators.model import attributes_of

RunSubgraph: TypeAlias = Callable[[onnx.GraphProto, Sequence[Any]], list[Any]]

_MOST_ITERATIONS = 10_000  # made-up inputs may never meet a loop's condition


def _if(node: onnx.NodeProto, inputs: list[Any], run: RunSubgraph) -> list[Any]:
    return run(attributes_of(node)["then_branch" if inputs[0].item() else "else_branch"], [])


def _loop(node: onnx.NodeProto, inputs: list[Any], run: RunSubgraph) -> list[Any] | None:
    trips, condition, *state = inputs
    has_condition, condition = condition is not None, np.array(True) if condition is None else condition
    steps: list[list[Any]] = []
    for iteration in count():
        has_made_all_trips = trips is not None and iteration >= trips.item()
        if has_made_all_trips or (has_condition and not condition.item()):
            break
        if iteration == _MOST_ITERATIONS:
            raise ValueError("the loop does not end")
        condition, *results = run(attributes_of(node)["body"], [np.array(iteration, np.int64), condition, *state])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    return [*state, *map(np.stack, zip(*steps))] if steps else None


def _scan(node: onnx.NodeProto, inputs: list[Any], run: RunSubgraph) -> list[Any] | None:
    attributes = attributes_of(node)

    def of(name: str, number: int) -> int:
        return int(attributes[name][number]) if name in attributes else 0

    state, scanned = inputs[: -attributes["num_scan_inputs"]], inputs[-attributes["num_scan_inputs"] :]
    scanned = [
        np.moveaxis(array, of("scan_input_axes", n), 0)[:: -1 if of("scan_input_directions", n) else 1]
        for n, array in enumerate(scanned)
    ]
    steps: list[list[Any]] = []
    for slices in zip(*scanned):
        results = run(attributes["body"], [*state, *(np.array(one) for one in slices)])
        state = results[: len(state)]
        steps.append(results[len(state) :])
    stacked = [
        np.stack(arrays[:: -1 if of("scan_output_directions", n) else 1], of("scan_output_axes", n))
        for n, arrays in enumerate(zip(*steps))
    ]
    return [*state, *stacked] if steps else None


# Each function returns the node's outputs, or None if its body never ran.
CONTROL_FLOW: dict[str, Callable[[onnx.NodeProto, list[Any], RunSubgraph], list[Any] | None]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
}
