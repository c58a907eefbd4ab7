"""Runs a user's file on a backend: every trial on one loaded model, and then the first again.

The first trial is repeated because some faults show only from the second run on.
"""

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

from backends.oracle.core.context import Switch
from backends.process import Backend, Outcome
from conformance.check.compare import BEYOND, identical
from conformance.compare.baseline import Baseline
from conformance.compare.decoding import Decoder
from conformance.compare.distance import gap, magnitude
from conformance.compare.exposure import Call
from conformance.compare.sensitivity import TIMES_SENSITIVITY
from conformance.model_file import nodes_within, open_model, tensors_within
from generators.case import Feeds
from generators.dtypes import from_adapter, is_float, to_adapter
from generators.model import attributes_of
from reports.comparisons import LIMIT
from reports.records import Step
from reports.text import counted

# A race spoils only some runs, so a model that is cheap to run is repeated more often.
# Threads collide where several updates go into one element, but on a busy machine in as few as one run in ten.
_REPEATS_IF_CHEAP, _REPEATS_OF_A_SCATTER, _CHEAP_ELEMENTS = 6, 96, 2 * 10**7
# Calls are judged node by node while their weights and inner values come to no more elements than this.
_INSPECTED_ELEMENTS, _MOST_INSPECTED = 5 * 10**7, 16


class Offset(NamedTuple):
    """How far one output of one call is from the reference."""

    call: Call
    output: int
    error: float

    def is_past(self, max_error: float | None) -> bool:
        return self.error > max_error if max_error else self.call.right.is_past_the_limit(self.output, self.error)

    def place(self) -> str:
        """The input set, and the row of its batch that is furthest off."""
        if not 0 < self.error < BEYOND:
            return self.call.name
        right, got = self.call.right.values[self.output], self.call.outputs[self.output]
        is_batch = right.ndim > 0 and any(value.shape[:1] == right.shape[:1] for value in self.call.inputs.values())
        if not is_batch or len(right) < 2:
            return self.call.name
        is_open = self.call.right.open[self.output]
        rows = [slice(row, row + 1) for row in range(len(right))]
        errors = [gap(right[row], got[row], None if is_open is None else is_open[row]).relative for row in rows]
        return f"{self.call.name}, row {np.argmax(errors)}"


def _worst_element(call: Call) -> float:
    """The relative error of the call's worst element, which the L2 error of a whole output can hide."""
    sizes = (magnitude(one) if isinstance(one, np.ndarray) and is_float(one.dtype) else 1.0 for one in call.outputs)
    return max((one.largest / (size or 1) for one, size in zip(call.right.gaps(call.outputs), sizes)), default=0.0)


@dataclass(frozen=True)
class WholeRun:
    outcome: Outcome
    calls: list[Call]  # one for each trial that has run
    repeats: list[Call]  # further runs of the first trial

    @cached_property
    def offsets(self) -> list[Offset]:
        """The error of each output in each call, the largest first. Outputs with unknown right values are left out."""
        found = (
            Offset(call, output, one.relative)
            for call in (*self.calls, *self.repeats)
            for output, one in enumerate(call.right.gaps(call.outputs))
            if call.right.is_known[output]
        )
        return sorted(found, key=lambda one: -one.error)

    def most_telling(self, elements: int) -> list[Call]:
        """The calls to judge node by node: the first, the most suspicious of each kind, and as many more as are cheap.

        They come in the order of the run. `elements` is what it costs to look into one call.
        """
        first, repeats = self.calls[0], set(self.repeats)
        by_error = dict.fromkeys([*(one.call for one in self.offsets), *self.calls])
        sets = [call for call in by_error if not call.step and call is not first and call not in repeats]
        steps = [call for call in by_error if call.step]  # decoding steps all take the same kernels, so one is enough
        unlike = [
            one for one in self.repeats if any(first.right.is_known) and not identical(one.outputs, first.outputs)
        ]
        chosen = dict.fromkeys([first, *sets[:1], *sorted(sets, key=_worst_element)[-1:], *steps[:1], *unlike[:1]])
        count = max(len(chosen), min(_INSPECTED_ELEMENTS // (elements + 1), _MOST_INSPECTED))
        inspected = set(list(chosen | dict.fromkeys(sets))[:count])
        return [call for call in (*self.calls, *self.repeats) if call in inspected]

    def notes_on_the_rest(self, inspected: Collection[Call]) -> list[str]:
        left_out = sum(not call.step and call not in inspected for call in self.calls)
        rest = counted(left_out, "input set")
        return (
            [f"On the {rest} with the smallest error, the outputs were checked but not each node."] if left_out else []
        )

    def steps(self, decoder: Decoder | None) -> dict[Call, Step]:
        """A decoder's choice of a token in each call."""
        steps: dict[Call, Step] = {}
        for call in self.calls:
            right, errors = call.right, [one.relative for one in call.right.gaps(call.outputs)]
            if decoder and right.is_known[decoder.logits] and errors[decoder.logits] < BEYOND:
                steps[call] = decoder.step(right, call.outputs, max(errors), LIMIT)
                if not steps[call].near_tie and not any(one.right.is_smooth for one in self.calls):
                    limit = max(LIMIT, TIMES_SENSITIVITY * right.sensitivity()[decoder.logits].relative)
                    steps[call] = decoder.step(right, call.outputs, max(errors), limit)
        return steps

    def past_the_limit(self, decoder: Decoder | None, max_error: float | None) -> Offset | None:
        """Of the outputs that are past their limit, the one that is furthest off.

        Without `max_error`, a decoder is past the limit only if it also picks another token where there is no near tie.
        """
        steps = self.steps(decoder)
        picks_the_right_tokens = len(steps) == len(self.calls) and all(step.near_tie for step in steps.values())
        if picks_the_right_tokens and not max_error:
            return None
        return next((one for one in self.offsets if one.is_past(max_error)), None)

    def choosing(self, readings: Collection[Switch]) -> "WholeRun":
        """The same run against a reference with these readings, so that it reads the spec as the backend does."""
        rights = {call.right: call.right.choosing(readings) for call in self.calls}
        calls, repeats = (
            [replace(one, right=rights[one.right]) for one in some] for some in (self.calls, self.repeats)
        )
        return WholeRun(self.outcome, calls, repeats)


def _loadable(path: Path, backend: Backend, folder: Path) -> Path:
    """A file of the model that the backend can load.

    An adapter that gets a model as bytes cannot find its external data, so it gets a copy with the weights inside.
    """
    if backend.opens_files:
        return path
    model = open_model(path)
    if all(tensor.data_location != onnx.TensorProto.EXTERNAL for tensor in tensors_within(model.proto.graph)):
        return path
    (folder / "whole.onnx").write_bytes(model.self_contained(model.proto).SerializeToString())
    return folder / "whole.onnx"


def _repeats(baseline: Baseline) -> int:
    if baseline.elements >= _CHEAP_ELEMENTS:
        return 1
    scatters = (node for node in nodes_within(baseline.model.proto.graph) if node.op_type.startswith("Scatter"))
    if all(attributes_of(node).get("reduction", "none") == "none" for node in scatters):
        return _REPEATS_IF_CHEAP
    elements = sum(np.size(value) for value in baseline.trials[0].right.values)  # each run's outputs are kept
    return int(np.clip(_CHEAP_ELEMENTS // (elements + 1), _REPEATS_IF_CHEAP, _REPEATS_OF_A_SCATTER))


def run_whole(baseline: Baseline, backend: Backend, path: Path, draws: Collection[str] = ()) -> WholeRun:
    """Runs the file at `path` on every trial, and then repeats the first trial.

    `draws` names the random values that the file has as further outputs. The reference then gets the same values.
    """
    trials, decoder = baseline.trials, baseline.decoder
    repeats = 0 if draws else _repeats(baseline)
    sequence, sets = [*trials, *trials[:1] * repeats], []
    # A worker takes the last set for a repeat and gives it no caches, so a repeat is sent even if none is wanted.
    sent = sequence if repeats else [*sequence, *trials[:1]]
    for trial in sent:
        sets.append(feeds := Feeds((name, to_adapter(value)) for name, value in trial.right.inputs.items()))
        feeds.fed_back = decoder.caches if decoder and trial.step else {}
    backend.restart()
    outcome = backend.run(
        b"", sets, file=str(_loadable(path, backend, baseline.model.path.parent).absolute()), whole=True
    )
    calls: list[Call] = []
    for number, (trial, raw) in enumerate(zip(sequence, outcome.outputs)):
        right, inputs = trial.right, trial.right.inputs
        outputs = [from_adapter(one, getattr(own, "dtype", one.dtype)) for one, own in zip(raw, right.values)]
        if draws:
            named = dict(zip([*right.names, *(name for name in draws if name not in right.names)], raw))
            types = {name: known[0] for name in draws if name in named and (known := right.log.types.get(name))}
            right = right.choosing(draws={name: from_adapter(named[name], dtype) for name, dtype in types.items()})
        else:
            outputs += raw[len(outputs) :]
        if decoder and trial.step and len(calls[-1].outputs) == len(right.values):
            inputs = decoder.with_own_caches(inputs, calls[-1].outputs)
        name = trial.name if number < len(trials) else f"{trial.name}, when it is run again"
        calls.append(Call(name, inputs, right, outputs, trial.step))
    return WholeRun(outcome, calls[: len(trials)], calls[len(trials) :])
