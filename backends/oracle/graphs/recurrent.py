"""The standard recurrent ops.

Each step restarts from the backend's own state where `Y` is among the graph's outputs. Without that the radius grows
with each step, and a long sequence cannot be judged.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import values_only
from backends.oracle.core.expected import Output
from backends.oracle.core.layers import biased
from backends.oracle.graphs.standard import Observed, require, standard
from backends.oracle.recurrent import Activation, LstmCell, named_activations
from generators.dtypes import Array, DType

# From the direction, the input's share of the gates, R transposed, its bias and the states, the next states.
Step: TypeAlias = Callable[[int, Bounded, Bounded, Bounded, list[Bounded]], list[Bounded]]


def _unrolled(
    step: Step,
    x: Bounded,
    w: Bounded,
    r: Bounded,
    b: Bounded | None,
    lengths: Array | None,
    initial: Sequence[Bounded | None],
    *,
    direction: str = "forward",
    hidden_size: int = 0,
    layout: int = 0,
    dtypes: Sequence[DType],
    observed: Observed,
) -> tuple[Output, ...]:
    """`Y`, and then each last state. Those of an empty sequence are open."""
    x = x.swapaxes(0, 1) if layout else x
    (steps, batch, features), (directions, gates, hidden) = x.shape, r.shape
    require(hidden_size in (0, hidden), "a recurrence whose `hidden_size` is not that of R")
    lengths, rows = np.full(batch, steps) if lengths is None else lengths, np.arange(batch)
    b = f.zeros(directions, 2 * gates) if b is None else b
    y = f.zeros(steps, directions, batch, hidden)
    last = [
        f.zeros(directions, batch, hidden) if one is None else (one.swapaxes(0, 1) if layout else one).copy()
        for one in initial
    ]
    theirs = observed(0) if steps > 1 and not values_only() else None
    if theirs is not None and layout and theirs.ndim == 4:
        theirs = theirs.transpose(1, 2, 0, 3)
    for d in range(directions):
        inputs = f.stored(biased(x @ w[d].transpose(), b[d, :gates], features))
        states, recurrence = [one[d].copy() for one in last], r[d].transpose()
        for count in range(lengths.max(initial=0)):
            running = count < lengths
            t = np.where(running, lengths - 1 - count if direction == "reverse" or d else count, 0)
            new = step(d, inputs[t, rows], recurrence, b[d, gates:], states)
            for final, state, one in zip(last, states, new):
                final[d, running] = state[running] = f.stored(one[running])
            here = t[running], d, rows[running]
            y[here] = states[0][running]
            if theirs is not None and theirs.shape == y.shape:
                states[0][running] = f.taken_in(theirs[here], inexact=theirs.itemsize == 2)
    is_empty = (lengths == 0)[:, None]
    if layout:
        y, last, is_empty = y.transpose(2, 0, 1, 3), [one.swapaxes(0, 1) for one in last], is_empty[..., None]
    return Output(y, dtype=dtypes[0]), *(Output(one, is_empty, dtypes[0]) for one in last)


def _activations(defaults: Sequence[str], attributes: dict[str, Any]) -> list[Sequence[Activation]]:
    """Those of each direction. Their attributes are taken out of `attributes`."""
    names = attributes.pop("activations", None) or [*defaults] * 2
    functions = named_activations(names, attributes.pop("activation_alpha", ()), attributes.pop("activation_beta", ()))
    return [functions[: len(defaults)], functions[len(defaults) :]]


def _activated(function: Activation, x: Bounded, clip: float | None) -> Bounded:
    return f.stored(function(f.stored(x if clip is None else f.clip(x, -clip, clip))))


def _gates(inputs: Bounded, state: Bounded, recurrence: Bounded, bias: Bounded) -> Bounded:
    """A kernel may start the sum of the state's products from the input's share."""
    return biased(state @ recurrence, f.stored(inputs + bias), state.shape[-1])


@standard
def RNN(
    x: Bounded,
    w: Bounded,
    r: Bounded,
    b: Bounded | None = None,
    lengths: Array | None = None,
    initial_h: Bounded | None = None,
    *,
    clip: float | None = None,
    dtypes: Sequence[DType],
    observed: Observed,
    **attributes: Any,
) -> tuple[Output, ...]:
    activations = _activations(["Tanh"], attributes)

    def step(d: int, inputs: Bounded, recurrence: Bounded, bias: Bounded, states: list[Bounded]) -> list[Bounded]:
        return [_activated(activations[d][0], _gates(inputs, states[0], recurrence, bias), clip)]

    return _unrolled(step, x, w, r, b, lengths, [initial_h], dtypes=dtypes, observed=observed, **attributes)


@standard
def GRU(
    x: Bounded,
    w: Bounded,
    r: Bounded,
    b: Bounded | None = None,
    lengths: Array | None = None,
    initial_h: Bounded | None = None,
    *,
    clip: float | None = None,
    linear_before_reset: int = 0,
    dtypes: Sequence[DType],
    observed: Observed,
    **attributes: Any,
) -> tuple[Output, ...]:
    activations, hidden = _activations(["Sigmoid", "Tanh"], attributes), r.shape[-1]
    of_gates, of_candidate = slice(2 * hidden), slice(2 * hidden, None)

    def step(d: int, inputs: Bounded, recurrence: Bounded, bias: Bounded, states: list[Bounded]) -> list[Bounded]:
        (h,), (gate_function, candidate_function) = states, activations[d]
        sums = _gates(inputs[:, of_gates], h, recurrence[:, of_gates], bias[of_gates])
        update, reset = f.split(_activated(gate_function, sums, clip), 2)
        inputs, recurrence, bias = inputs[:, of_candidate], recurrence[:, of_candidate], bias[of_candidate]
        if linear_before_reset:
            sums = inputs + reset * f.stored(biased(h @ recurrence, bias, hidden))
        else:
            sums = _gates(inputs, f.stored(reset * h), recurrence, bias)
        candidate = _activated(candidate_function, sums, clip)
        return [f.either((1 - update) * candidate + update * h, candidate + update * (h - candidate))]

    return _unrolled(step, x, w, r, b, lengths, [initial_h], dtypes=dtypes, observed=observed, **attributes)


@standard
def LSTM(
    x: Bounded,
    w: Bounded,
    r: Bounded,
    b: Bounded | None = None,
    lengths: Array | None = None,
    initial_h: Bounded | None = None,
    initial_c: Bounded | None = None,
    peepholes: Bounded | None = None,
    *,
    clip: float | None = None,
    input_forget: int = 0,
    dtypes: Sequence[DType],
    observed: Observed,
    **attributes: Any,
) -> tuple[Output, ...]:
    activations, hidden = _activations(["Sigmoid", "Tanh", "Tanh"], attributes), r.shape[-1]

    def step(d: int, inputs: Bounded, recurrence: Bounded, bias: Bounded, states: list[Bounded]) -> list[Bounded]:
        cell = LstmCell(activations[d], None if peepholes is None else peepholes[d].reshape(3, -1), clip, input_forget)
        sums = f.stored(_gates(inputs, states[0], recurrence, bias))
        return [*cell.step(sums.reshape(len(sums), 4, hidden), states[1])]

    return _unrolled(step, x, w, r, b, lengths, [initial_h, initial_c], dtypes=dtypes, observed=observed, **attributes)
