"""Backends for tests: the oracle, in this process, with defects planted in it."""

from pathlib import Path

import numpy as np
import onnx

from backends.kinds import BackendSpec
from backends.oracle.driver.catalog import switches_by_text
from backends.oracle.driver.evaluation import evaluate
from backends.process import Outcome
from backends.worker_process import Request
from generators.dtypes import to_adapter
from generators.model import from_model


class Crash(Exception):
    pass


def right(case, *defects):
    """The oracle's outputs, with the named defects or readings on."""
    return [
        output.rounded()
        for output in evaluate(case, frozenset(switches_by_text().get(one, one) for one in defects)).outputs
    ]


def scaled(outputs, factor):
    return [(outputs[0].astype(np.float64) * factor).astype(outputs[0].dtype), *outputs[1:]]


def with_input(case, name, change):
    return case.with_value(name, change(case[name]))


class Planted:
    """`compute(case)` gives the outputs. `models` counts those that the present process has run."""

    version, timeout, trades = "1.0", 5, {}

    def __init__(self, compute=right, name="planted", **spec):
        self.spec = BackendSpec(name, name, Path(__file__), **spec)
        self._compute = compute
        self.history, self.runs, self.starts = [], 0, 1

    @property
    def models(self):
        return len(self.history)

    def restart(self):
        self.history = []

    def close(self):
        self.history, self.starts = [], self.starts + 1

    def run(self, model, input_sets, timeout=None, **how):
        self.history.append(Request(model, input_sets))
        self.runs += 1
        proto, outputs = onnx.load_model_from_string(model), []
        if proto.graph.name == "consumer":
            return Outcome("ran", [list(feeds.values()) for feeds in input_sets], "run")
        try:
            for feeds in input_sets:
                outputs.append([to_adapter(output) for output in self._compute(from_model(proto, feeds))])
        except NotImplementedError as refusal:
            return Outcome("unsupported", outputs, "run", str(refusal), getattr(refusal, "lacks_op", False))
        except RuntimeError as error:
            return Outcome("error", outputs, "run", str(error))
        except Crash:
            self.restart()
            return Outcome("crash", outputs, "run", "SIGSEGV")
        return Outcome("ran", outputs, "run")
