"""Compares a run of the converted model with the reference outputs of its original."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from conformance.compare.baseline import Baseline
from conformance.compare.conversion.codes import recast
from conformance.compare.conversion.interface import Interface
from conformance.compare.exposure import Call
from conformance.compare.right_outputs import RightOutputs
from conformance.compare.whole_run import WholeRun


@dataclass(frozen=True)
class Yardstick:
    model: Baseline
    original: Baseline  # it has a trial of the same name for each of the model's
    interface: Interface

    def _right(self, trial: str, own: RightOutputs) -> RightOutputs:
        """The original's reference outputs in this trial, with the readings and the random draws that `own` has."""
        right, draws = next(one.right for one in self.original.trials if one.name == trial), own.reference.draws
        names = zip(self.model.draws, self.original.draws) if len(self.model.draws) == len(self.original.draws) else ()
        if set(self.original.draws) <= set(self.model.draws):
            names = zip(self.original.draws, self.original.draws)
        taken = {theirs: draws[mine].astype(right.dtypes[theirs]) for mine, theirs in names if mine in draws}
        right = right.choosing(own.reference.readings, taken)
        positions = {self.interface.outputs.get(name): n for n, name in enumerate(own.names)}
        for n, name in enumerate(right.names):
            if name not in positions or not right.is_known[n]:
                right.is_known[n] = False
                continue
            # A fused op may leave the elements at padding open, which the nodes that it replaced did not.
            if (is_open := own.open[positions[name]]) is not None and is_open.shape == right.values[n].shape:
                right.leave_open(n, is_open)
        return right

    def _call(self, position: int, call: Call) -> Call:
        right, outputs = (
            self._right(self.model.trials[position].name, call.right),
            dict[str, Any](dict.fromkeys(self.original.trials[0].right.names)),
        )
        for own, value in zip(call.right.names, call.outputs):
            name = self.interface.outputs.get(own, "")
            if isinstance(value, np.ndarray) and name in right.dtypes and value.dtype == call.right.dtypes.get(own):
                coding, theirs = self.interface.codings.get(own), self.interface.original_codings.get(name)
                value = recast(value, coding, right.dtypes[name], theirs)
            outputs[name] = value
        return Call(call.name, right.inputs, right, [outputs[name] for name in right.names], call.step)

    def applied_to(self, ran: WholeRun) -> WholeRun:
        """The same run, with its outputs in the original's order and types."""
        calls = [self._call(position, call) for position, call in enumerate(ran.calls)]
        return WholeRun(ran.outcome, calls, [self._call(0, call) for call in ran.repeats])
