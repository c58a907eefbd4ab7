"""If, Loop and Scan, given a way to evaluate their subgraphs."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx

from backends.oracle.core.context import current
from backends.oracle.graphs.fused import Held
from backends.oracle.graphs.moves import Concat
from backends.oracle.graphs.nodes import certain
from backends.oracle.graphs.standard import moved, require

Run: TypeAlias = Callable[[onnx.GraphProto, Sequence[Held]], list[Held]]  # from a subgraph's inputs to its outputs
Inputs: TypeAlias = Sequence[Held | None]

MOST_ITERATIONS = 100_000


def _given(inputs: Inputs) -> list[Held]:
    given = [one for one in inputs if one]
    require(len(given) == len(inputs), "control flow with an absent input")
    return given


def _stacked(steps: Sequence[Held], axis: int = 0) -> Held:
    require(steps, "a scan output of no iterations, whose shape nothing tells")
    spoils = any(one.spoils for one in steps)
    current().undefined |= spoils and not current().values_only
    parts = (moved(one.values, lambda array: np.expand_dims(array, axis)) for one in steps)
    return Held(Concat(*parts, axis=axis), steps[0].dtype, spoils=spoils)


def _scalar(value: int, dtype: type) -> Held:
    return Held(np.array(value, dtype), np.dtype(dtype))


def If(run: Run, inputs: Inputs, attributes: Mapping[str, Any], opset: int) -> list[Held]:
    holds = certain(_given(inputs)[0], "the condition of If").item()
    return run(attributes["then_branch" if holds else "else_branch"], [])


def Loop(run: Run, inputs: Inputs, attributes: Mapping[str, Any], opset: int) -> list[Held]:
    (limit, condition), states, body = [*inputs, None][:2], _given(inputs[2:]), attributes["body"]
    count = certain(limit, "the trip count of Loop").item() if limit else np.inf
    goes_on = condition or _scalar(True, bool)
    scans: list[list[Held]] = [[] for _ in body.output[1 + len(states) :]]
    iteration = 0
    while iteration < count:
        if not certain(goes_on, "the condition of Loop").item():
            # The spec ignores the body's condition where the node has none, and ONNX Runtime obeys it.
            require(condition, "Loop without a condition whose body asks to stop")
            break
        require(iteration < MOST_ITERATIONS, f"Loop of more than {MOST_ITERATIONS:,} iterations")
        goes_on, *results = run(body, [_scalar(iteration, np.int64), goes_on, *states])
        states, iteration = results[: len(states)], iteration + 1
        for scan, result in zip(scans, results[len(states) :]):
            scan.append(result)
    return [*states, *map(_stacked, scans)]


def Scan(run: Run, inputs: Inputs, attributes: Mapping[str, Any], opset: int) -> list[Held]:
    require(opset >= 9, "Scan with a batch axis, as in opset 8")
    given, body, count = _given(inputs), attributes["body"], attributes["num_scan_inputs"]
    states, scanned = given[:-count], given[-count:]
    scans: list[list[Held]] = [[] for _ in body.output[len(states) :]]
    axes, backwards = (attributes.get(f"scan_input_{name}", [0] * count) for name in ("axes", "directions"))
    sequences = [
        moved(one.values, lambda array: np.moveaxis(array, axis, 0)[:: -1 if reverse else 1])  # noqa: B023
        for one, axis, reverse in zip(scanned, axes, backwards)
    ]
    for step in range(len(sequences[0])):
        elements = [Held(values[step, ...], one.dtype, spoils=one.spoils) for values, one in zip(sequences, scanned)]
        results = run(body, [*states, *elements])
        states = results[: len(states)]
        for scan, result in zip(scans, results[len(states) :]):
            scan.append(result)
    axes, backwards = (attributes.get(f"scan_output_{name}", [0] * len(scans)) for name in ("axes", "directions"))
    return [*states, *(_stacked(scan[:: -1 if back else 1], axis) for scan, axis, back in zip(scans, axes, backwards))]


CONTROL_FLOW = {formula.__name__: formula for formula in (If, Loop, Scan)}
