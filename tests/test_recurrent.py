"""Recurrences on several threads, in chunks, and where their state overflows."""

import numpy as np
import pytest

from backends.oracle.core.quantization import INT16_SATURATION
from backends.oracle.driver.evaluation import evaluate
from backends.oracle.recurrent import RANGE_OF_EACH_THREAD
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from generators.case import Case, Input
from tests.planted import Planted, right

RNG = np.random.default_rng(0)


def lstm(X, R, bias=0.0, **attributes):
    hidden = R.shape[1]
    weights = {"W": RNG.integers(-60, 60, (1, X.shape[2], 4 * hidden), np.int8), "R": R.astype(np.int8)}
    weights["B"] = np.full((1, 8 * hidden), bias, np.float32)
    scale, zero = np.full(1, 0.01, np.float32), np.zeros(1, np.int8)
    parameters = {"W_scale": scale, "W_zero_point": zero, "R_scale": scale, "R_zero_point": zero}
    first, last = ([Input(name, value, True) for name, value in one.items()] for one in (weights, parameters))
    inputs = (Input("X", X.astype(np.float32)), *first, None, None, None, None, *last)
    return Case("DynamicQuantizeLSTM", {"hidden_size": hidden, **attributes}, inputs, ("Y",))


def by_rows(case, *defects):
    """As on two threads. Both rows of `X` have the same range, so only the states are quantized otherwise."""
    rows = [right(case.with_value("X", case["X"][:, [row]]), *defects)[0] for row in range(2)]
    return [np.concatenate(rows, axis=2)]


def two_rows(R):
    X = RNG.uniform(-1, 1, (4, 2, 8)) * [[1], [0.1]]
    X[0, :, :2] = -1, 1
    return lstm(X, R)


@pytest.mark.parametrize(("trades", "verdict"), [([], "mismatch"), ([RANGE_OF_EACH_THREAD.text], "pass")])
def test_a_range_for_each_thread_passes_only_where_it_is_stated(trades, verdict):
    backend = Planted(by_rows)
    backend.trades = {"*": trades}
    assert Checker(backend).check([two_rows(RNG.integers(-60, 60, (1, 6, 24)))]).verdict == verdict


def test_saturation_is_named_on_several_threads_too():
    backend = Planted(lambda case: by_rows(case, INT16_SATURATION.text))
    backend.trades = {"*": [RANGE_OF_EACH_THREAD.text]}
    result = Checker(backend, lambda _: Hints([INT16_SATURATION])).check([two_rows(np.full((1, 6, 24), 127))])
    assert [*map(str, result.causes)] == [INT16_SATURATION.text]


def test_steps_are_open_from_the_one_whose_cell_state_overflows():
    # Each gate is 100, so the cell state is about 100 ** step.
    case = lstm(np.zeros((30, 1, 1)), np.zeros((1, 1, 4)), bias=50, activations=["Softplus", "Tanh", "Softsign"])
    assert evaluate(case).outputs[0].open.ravel().tolist() == [False] * 19 + [True] * 11


def test_a_chunk_of_updates_may_be_added_up_first():
    rng = np.random.default_rng(0)
    value, state = (rng.standard_normal((1, rows, 4096), np.float32) for rows in (5, 1))
    ones, attributes = np.ones((1, 5, 1), np.float32), {"q_num_heads": 1, "kv_num_heads": 1, "update_rule": "linear"}
    inputs = map(Input, ("query", "key", "value", "past_state"), (ones, ones, value, state[None]))
    final = evaluate(Case("LinearAttention", attributes, tuple(inputs), ("output", "present_state"))).outputs[1]
    assert np.all(np.abs(state + value.cumsum(1)[:, -1] - final.value) <= final.allowance)
