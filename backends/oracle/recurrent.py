"""Recurrent ops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import observed, reading
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.nonlinear import BY_NAME
from backends.oracle.core.quantization import dynamic_quantized_matmul
from generators.dtypes import Array

CLIPS_GATES = "clips the gates' inputs"
CLIPS_CELL_TOO = "clips the cell state before its activation, too"

Activation = Callable[[Bounded], Bounded]


def named_activations(names: Sequence[str], alphas: Sequence[float], betas: Sequence[float]) -> list[Activation]:
    """Each activation consumes the next alpha and beta, if it takes them and any are left."""
    supplies = iter(alphas), iter(betas)
    table = {name.lower(): entry for name, entry in BY_NAME.items()}

    def bound(name: str) -> Activation:
        function, count = table[name.lower()]
        taken = {key: value for key, supply in zip(("alpha", "beta")[:count], supplies) for value in islice(supply, 1)}
        return lambda x: function(x, **taken)

    return [bound(name) for name in names]


@dataclass(frozen=True)
class LstmCell:
    activations: Sequence[Activation]
    peepholes: Bounded | None
    clip: float | None
    input_forget: int

    def step(self, gates: Bounded, cell: Bounded) -> tuple[Bounded, Bounded]:
        """The next hidden and cell state, from the gates' summed inputs in the order i, o, f, c."""
        of_gates, of_candidate, of_cell = self.activations

        def activated(function: Activation, x: Bounded, peephole: int | None = None) -> Bounded:
            if self.peepholes is not None and peephole is not None:
                x = x + f.split(self.peepholes, 3)[peephole] * cell
            return function(x if self.clip is None else f.clip(x, -self.clip, self.clip))

        to_input, to_output, to_forget, to_candidate = f.split(gates, 4)
        input_gate = activated(of_gates, to_input, peephole=0)
        forget_gate = 1 - input_gate if self.input_forget else activated(of_gates, to_forget, peephole=2)
        cell = forget_gate * cell + input_gate * activated(of_candidate, to_candidate)
        clips_cell = self.clip is not None and reading(CLIPS_GATES, CLIPS_CELL_TOO) == CLIPS_CELL_TOO
        shown = activated(of_cell, cell) if clips_cell else of_cell(cell)
        return activated(of_gates, to_output, peephole=1) * shown, cell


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
    *,
    hidden_size: int | None = None,
    direction: str = "forward",
    activations: Sequence[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    clip: float | None = None,
    input_forget: int = 0,
) -> tuple[Bounded, Output, Output]:
    (steps, batch, _), directions, hidden = X.shape, len(W), hidden_size or R.shape[1]
    lengths = np.full(batch, steps) if sequence_lens is None else sequence_lens
    names = activations or ["Sigmoid", "Tanh", "Tanh"] * directions
    functions = named_activations(names, activation_alpha, activation_beta)
    Y = f.zeros(steps, directions, batch, hidden)
    Y_h = f.zeros(directions, batch, hidden) if initial_h is None else initial_h
    Y_c = f.zeros(directions, batch, hidden) if initial_c is None else initial_c
    backend_Y = observed("Y", Y.shape)

    for d in range(directions):
        lstm = LstmCell(functions[3 * d : 3 * d + 3], None if P is None else P[d], clip, input_forget)
        # All steps are quantized together, up to the longest sequence.
        from_input = dynamic_quantized_matmul(X[: lengths.max(initial=0)], W[d], W_scale[d], W_zero_point[d])
        if B is not None:
            from_input = from_input + (B[d, : 4 * hidden] + B[d, 4 * hidden :])
        rows, h = np.arange(batch), Y_h[d].copy()
        for step in range(lengths.max(initial=0)):
            running = step < lengths
            t = np.where(running, lengths - 1 - step if direction == "reverse" or d else step, 0)
            gates = from_input[t, rows] + dynamic_quantized_matmul(h, R[d], R_scale[d], R_zero_point[d])
            new_h, new_c = lstm.step(gates, Y_c[d])
            here = t[running], d, rows[running]
            Y[here] = Y_h[d, running] = new_h[running]
            Y_c[d, running] = new_c[running]
            # Restarting from the backend's own state keeps the radius from growing with each step.
            h = f.zeros(batch, hidden)
            h[running] = new_h[running] if backend_Y is None else Bounded(backend_Y[here])
    never_ran = (lengths == 0)[:, None]
    return Y, Output(Y_h, open=never_ran), Output(Y_c, open=never_ran)
