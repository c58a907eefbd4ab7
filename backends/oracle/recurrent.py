"""Recurrent ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import ml_dtypes
import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import (
    Diagnosis,
    Envelope,
    Reading,
    current,
    defect,
    envelope,
    observed,
    reading,
    wanted,
)
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.nonlinear import BY_NAME
from backends.oracle.core.quantization import (
    ANY_QUANTIZATION,
    FINE_QUANTIZATION,
    FLOAT_ACTIVATIONS,
    QUANTIZED_ACTIVATIONS,
    dequantize,
    dynamic_quantized_matmul,
    most_lost_in_int16,
    overflows_in_int16,
)
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array
from generators.errors import InputError

CLIPS_GATES = Reading("clips the gates' inputs")
CLIPS_CELL_TOO = Reading("clips the cell state before its activation, too")
RANGE_OF_RUNNING = Reading("quantizes the running sequences' states together")
RANGE_OF_ALL = Reading("quantizes the finished sequences' states with the others")
RANGE_OF_X = Reading("one range for `X`")
RANGE_OF_EACH_STEP = Reading("a range for each step of `X`")
RANGE_OF_EACH_ROW = Reading("a range for each row of `X` and of the state")
RANGE_OF_EACH_THREAD = Envelope("each thread quantizes its part of the batch")
THRESHOLD_OF_0 = Diagnosis("ThresholdedRelu's `alpha` defaults to 0")
FORWARD_ACTIVATIONS_TWICE = Diagnosis("uses the forward activations in both directions")

Activation = Callable[[Bounded], Bounded]


def named_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each activation consumes the next alpha and beta, if it takes them and any are left."""
    supplies = iter(alphas), iter(betas)
    table = {name.lower(): entry for name, entry in BY_NAME.items()}

    def bound(name: str) -> Activation:
        function, count = table[name.lower()]
        taken = {key: value for key, supply in zip(("alpha", "beta")[:count], supplies) for value in islice(supply, 1)}
        if name.lower() == "thresholdedrelu" and not taken and defect(THRESHOLD_OF_0):
            taken = {"alpha": 0.0}
        return lambda x: function(x, **taken)

    return [bound(name) for name in names]


@dataclass(frozen=True)
class LstmCell:
    activations: Sequence[Activation]
    peepholes: Bounded | None
    clip: float | None
    input_forget: int

    def _activated(self, function: Activation, x: Bounded) -> Bounded:
        return function(x if self.clip is None else f.clip(x, -self.clip, self.clip))

    def step(self, gates: Bounded, cell: Bounded) -> tuple[Bounded, Bounded]:
        """The next hidden and cell state, from the gates' summed inputs (batch, gate, hidden) in the order iofc."""
        of_gates, of_candidate, of_cell = self.activations
        peeping = gates[:, :3] if self.peepholes is None else gates[:, :3] + self.peepholes * cell[:, None]
        input_gate, output_gate, forget_gate = self._activated(of_gates, peeping).swapaxes(0, 1)
        if self.input_forget:
            forget_gate = 1 - input_gate
        cell = forget_gate * cell + input_gate * self._activated(of_candidate, gates[:, 3])
        if self.peepholes is not None:  # the output gate sees the new cell state
            output_gate = self._activated(of_gates, gates[:, 1] + self.peepholes[1] * cell)
        clips_cell = self.clip is not None and reading(CLIPS_GATES, CLIPS_CELL_TOO) == CLIPS_CELL_TOO
        return output_gate * (self._activated(of_cell, cell) if clips_cell else of_cell(cell)), cell


def _lstm(
    X: Bounded,
    B: Bounded | None,
    sequence_lens: Array | None,
    initial_h: Bounded | None,
    initial_c: Bounded | None,
    P: Bounded | None,
    from_input: Callable[[int, Bounded], Bounded],
    from_state: Callable[[int, int, Bounded, Array], Bounded],
    *,
    hidden_size: int,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[Output, Output, Output]:
    """ONNX's LSTM, given its products: `from_input(direction, X)` and `from_state(direction, step, h, ended)`."""
    (steps, batch, _), directions, hidden = X.shape, 2 if direction == "bidirectional" else 1, hidden_size
    lengths = np.full(batch, steps) if sequence_lens is None else sequence_lens
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * directions
    functions = named_activations(names, activation_alpha, activation_beta)
    if activations and directions == 2 and defect(FORWARD_ACTIVATIONS_TWICE):
        functions = functions[:3] * 2
    Y = f.zeros(steps, directions, batch, hidden)
    Y_h = f.zeros(directions, batch, hidden) if initial_h is None else initial_h
    Y_c = f.zeros(directions, batch, hidden) if initial_c is None else initial_c
    backend_Y = observed("Y", Y.shape) if wanted("Y") and steps > 1 else None
    rows, longest = np.arange(batch), lengths.max(initial=0)
    # A forget gate above 1 lets the cell state grow past the type's range. What follows an infinity is not defined.
    largest = float(ml_dtypes.finfo(current().arithmetic.dtype).max)
    overflowed, undefined = np.zeros((directions, 1, 1), bool), np.zeros((steps, directions, batch, 1), bool)

    for d in range(directions):
        lstm = LstmCell(functions[3 * d : 3 * d + 3], None if P is None else P[d].reshape(3, -1), clip, input_forget)
        inputs = from_input(d, X[:longest])
        if B is not None:
            inputs = inputs + (B[d, : 4 * hidden] + B[d, 4 * hidden :])
        h = Y_h[d].copy()
        for step in range(longest):
            running = step < lengths
            t = np.where(running, lengths - 1 - step if direction == "reverse" or d else step, 0)
            gates = inputs[t, rows]
            if step or initial_h is not None:
                gates = gates + from_state(d, step, h, step > lengths)
            new_h, new_c = lstm.step(gates.reshape(batch, 4, hidden), Y_c[d])
            here, new_h = (t[running], d, rows[running]), new_h[running]
            overflowed[d] |= (np.abs(new_c.value[running]) > largest).any()
            Y[here] = Y_h[d, running] = new_h
            undefined[here] = overflowed[d]
            Y_c[d, running] = new_c[running]
            # Restarting from the backend's own state keeps the radius from growing with each step.
            h[running] = new_h if backend_Y is None else Bounded(backend_Y[here])
    no_state = (lengths == 0)[:, None] | overflowed
    return Output(Y, open=undefined), Output(Y_h, open=no_state), Output(Y_c, open=no_state)


def _check_lstm(node: Validity, recurrence: str, *more_activations: str) -> None:
    """All but `W`. `recurrence` is the shape of `R` in one direction."""
    node.one_of("direction", "forward", "reverse", "bidirectional")
    node.one_of("input_forget", 0, 1)
    node.at_least(0, "clip")
    node.let(directions=2 if node.direction == "bidirectional" else 1)
    names, known = node.activations or (), [*BY_NAME, *more_activations]
    node.check(len(names) in (0, 3 * node.directions), "`activations` must name 3 functions for each direction")
    for name in names:
        node.check(name.lower() in map(str.lower, known), f"`activations` must be among {known}, and has {name!r}")
    node.shape("X", "steps, batch, input_size")
    node.shape("R", f"directions, {recurrence}")
    node.at_least(1, "hidden_size")
    node.shape("B", "directions, 8 * hidden_size")
    node.shape("P", "directions, 3 * hidden_size")
    node.shape("sequence_lens", "batch")
    node.within("sequence_lens", 0, node.steps)
    for name in ("initial_h", "initial_c"):
        node.shape(name, "directions, batch, hidden_size")
    node.computes(node.steps + 1, node.batch, 4 * node.hidden_size)


@validity_of("DynamicQuantizeLSTM")
def _dynamic_quantize_lstm(node: Validity) -> None:
    _check_lstm(node, "hidden_size, 4 * hidden_size")
    node.shape("W", "directions, input_size, 4 * hidden_size")
    for name in ("W_scale", "W_zero_point", "R_scale", "R_zero_point"):
        node.shape(name, "directions", "directions, 4 * hidden_size")


@formula
def DynamicQuantizeLSTM(
    X: Bounded,
    W: Array,
    R: Array,
    B: Bounded | None,
    sequence_lens: Array | None,
    initial_h: Bounded | None,
    initial_c: Bounded | None,
    P: Bounded | None,
    W_scale: Bounded,
    W_zero_point: Array,
    R_scale: Bounded,
    R_zero_point: Array,
    **attributes: Any,
) -> tuple[Output, Output, Output]:
    in_a_band = envelope(ANY_QUANTIZATION) or envelope(FINE_QUANTIZATION)  # which holds for any choice of ranges
    quantizes = not in_a_band and reading(QUANTIZED_ACTIVATIONS, FLOAT_ACTIVATIONS) == QUANTIZED_ACTIVATIONS
    has_parts = quantizes and X.shape[0] * X.shape[1] > 1
    ranges = reading(RANGE_OF_X, RANGE_OF_EACH_STEP, RANGE_OF_EACH_ROW) if has_parts else RANGE_OF_X
    by_rows = -1 if ranges == RANGE_OF_EACH_ROW else None

    def from_input(d: int, X: Bounded) -> Bounded:
        together = (1, 2) if ranges == RANGE_OF_EACH_STEP else by_rows
        return dynamic_quantized_matmul(X, W[d], W_scale[d], W_zero_point[d], together)

    def from_state(d: int, step: int, h: Bounded, ended: Array) -> Bounded:
        if ended.any() and not by_rows and reading(RANGE_OF_RUNNING, RANGE_OF_ALL) == RANGE_OF_RUNNING:
            h = f.where(ended[:, None], 0, h)
        step_size = 2 * np.max(np.abs(h.value) + h.radius, initial=0) / 255
        overflows = overflows_in_int16(R[d])
        in_parts = quantizes and len(h) > 1 and envelope(RANGE_OF_EACH_THREAD)
        if in_parts or (quantizes and not overflows and h.radius.max(initial=0) > step_size / 4):
            # Too uncertain to tell the codes, but quantizing moves a state by less than a step.
            lost = most_lost_in_int16(R[d]) * step_size * np.abs(R_scale[d].value) if overflows else 0
            return (h.widened(step_size) @ dequantize(R[d], R_scale[d], R_zero_point[d])).widened(lost)
        return dynamic_quantized_matmul(h, R[d], R_scale[d], R_zero_point[d], by_rows)

    attributes.setdefault("hidden_size", R.shape[1])
    return _lstm(X, B, sequence_lens, initial_h, initial_c, P, from_input, from_state, **attributes)


@validity_of("AttnLSTM")
def _attention_lstm(node: Validity) -> None:
    _check_lstm(node, "4 * hidden_size, hidden_size", "Softmax")
    for name in ("QW", "MW", "V", "M"):
        node.check(node.has(name), f"the attention is not defined without `{name}`")
    node.shape("M", "batch, memories, depth")
    node.require("memories > 0")
    node.shape("memory_seq_lens", "batch")
    node.within("memory_seq_lens", 1, node.memories)
    node.shape("QW", "directions, hidden_size, key_size")
    node.shape("MW", "directions, depth, key_size")
    node.shape("V", "directions, key_size")
    node.shape("AW", "directions, depth + hidden_size, attention_size")
    node.shape("W", f"directions, 4 * hidden_size, input_size + {'attention_size' if node.has('AW') else 'depth'}")
    node.computes(node.directions, node.batch, node.memories, node.key_size)


@formula
def AttnLSTM(
    X: Bounded,
    W: Bounded,
    R: Bounded,
    B: Bounded | None,
    sequence_lens: Array | None,
    initial_h: Bounded | None,
    initial_c: Bounded | None,
    P: Bounded | None,
    QW: Bounded | None,
    MW: Bounded | None,
    V: Bounded | None,
    M: Bounded | None,
    memory_seq_lens: Array | None,
    AW: Bounded | None,
    **attributes: Any,
) -> tuple[Output, Output, Output]:
    assert QW is not None and MW is not None and V is not None and M is not None
    if "softmax" in map(str.lower, attributes.get("activations", ())):
        raise InputError("the schema lists Softmax among the activations, but does not say over which axis")
    keys = M @ MW[:, None]
    remembered = True if memory_seq_lens is None else np.arange(M.shape[1]) < memory_seq_lens[:, None]
    of_input, of_attention = f.split(W.swapaxes(1, 2), [X.shape[2]], axis=1)

    def from_state(d: int, step: int, h: Bounded, ended: Array) -> Bounded:
        if not step:  # the attention state starts at zero
            return h @ R[d].transpose()
        energies = f.tanh(keys[d] + (h @ QW[d])[:, None]) @ V[d]
        context = f.einsum("bm,bmd->bd", f.softmax(f.where(remembered, energies, -np.inf)), M)
        attention = context if AW is None else f.concatenate([h, context], -1) @ AW[d]
        return h @ R[d].transpose() + attention @ of_attention[d]

    attributes.setdefault("hidden_size", R.shape[2])
    return _lstm(X, B, sequence_lens, initial_h, initial_c, P, lambda d, X: X @ of_input[d], from_state, **attributes)
