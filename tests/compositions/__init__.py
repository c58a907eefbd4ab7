"""Contrib ops composed from other ops, which ONNX Runtime's CPU kernels run. They check the oracle.

A composition is named after its op. It takes the inputs by position as arrays, with floats of under 32 bits
widened to float32, and the attributes by keyword. All arithmetic goes through `ort` (standard ops) or `contrib`;
NumPy may only rearrange, and build masks and indices. It shares no code with the oracle. It raises
NotImplementedError for a case that it does not cover.
"""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnx
import onnxruntime
from onnx import helper

from backends.kinds import BackendSpec
from backends.oracle.driver.evaluation import evaluate
from backends.process import Outcome
from conformance.check.verdict import Checker
from generators.drawing import draw_cases, draw_profile
from generators.dtypes import is_float, to_adapter
from generators.registry import Registry

COMPOSITIONS = Registry(__name__)


def composition(function):
    COMPOSITIONS.add(function.__name__, function)
    return function


class _Eager:
    """`ort.Add(a, b)` runs one node. `outputs=2` asks for two outputs. Python floats become float32."""

    def __init__(self, domain):
        self._domain = domain

    def __getattr__(self, op):
        def run(*inputs, outputs=1, **attributes):
            names = ["" if value is None else f"in{n}" for n, value in enumerate(inputs)]
            feeds = {
                name: np.array(value, np.float32 if type(value) is float else None, order="C")
                for name, value in zip(names, inputs)
                if name
            }
            results = [f"out{n}" for n in range(outputs)]
            graph = helper.make_graph(
                [helper.make_node(op, names, results, domain=self._domain, **attributes)],
                op,
                [
                    helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(value.dtype), value.shape)
                    for name, value in feeds.items()
                ],
                [onnx.ValueInfoProto(name=name) for name in results],
            )
            opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
            model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
            options = onnxruntime.SessionOptions()
            options.intra_op_num_threads, options.log_severity_level = 1, 4
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            values = onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
            return values[0] if outputs == 1 else values

        return run


ort, contrib = _Eager(""), _Eager("com.microsoft")


class _Composed:
    """A backend for one case."""

    spec = BackendSpec("composition", "composition", None)
    history, trades = (), {}

    def __init__(self, case):
        self._case = case

    def run(self, model, input_sets, timeout):
        case = self._case
        values = [given and given.value for given in case.inputs]
        values += [None] * (len(case.schema.inputs) - len(values))
        narrow = [value is not None and is_float(value.dtype) and value.itemsize < 4 for value in values]
        values = [value.astype(np.float32) if widen else value for value, widen in zip(values, narrow)]
        try:
            results = COMPOSITIONS[case.op](*values, **case.attributes)
        except NotImplementedError as refusal:
            return Outcome("unsupported", [], "run", str(refusal))
        results = results if isinstance(results, tuple) else (results,)
        with np.errstate(over="ignore"):
            outputs = [
                to_adapter(np.asarray(results[position]).astype(expected.dtype))
                for position, expected in zip(case.output_positions, evaluate(case).outputs)
            ]
        return Outcome("ran", [outputs for _ in input_sets], "run")


def judge_composition(op, examples, seed=0, where=()):
    """The results of generated cases. Empty ones are left out: they test the standard ops, not the oracle."""
    cases = (
        case
        for _, case in (draw_profile("small", op, seed, examples, [where]) if where else draw_cases(op, seed, examples))
    )
    return [
        Checker(_Composed(case)).check([case])
        for case in cases
        if all(given.value.size for given in case.inputs if given)
    ]
