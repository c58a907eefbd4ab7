"""Holds the formulas of the standard ops against the node tests that the onnx package generates."""

import re
import warnings

import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

from backends.oracle.driver.evaluation import evaluate
from backends.oracle.graphs.loops import CONTROL_FLOW
from backends.oracle.graphs.nodes import STANDARD
from conformance.check.compare import compare, compare_output
from generators.case import Input
from generators.dtypes import is_float, is_integer
from generators.errors import InputError
from generators.graphs.case import GraphCase
from generators.graphs.inference import domain_of

STORED_OUTPUT_IS_OFF = {
    "test_averagepool_2d_ceil_last_window_starts_on_pad": "its stored outputs have four decimals",
    "test_gridsample_bicubic": "its stored outputs have four decimals",
    "test_roialign_aligned_false": "its stored outputs have four decimals",
    "test_roialign_aligned_true": "its stored outputs have four decimals",
    "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True": "it counts taps past the padding",
    "test_mish_expanded_ver29": "its graph computes in float64, and its stored outputs were computed in float32",
}
WITHOUT_A_FORMULA = "training mode|float8_e8m0fnu|Scan with a batch axis|the trip count of Loop"
# These have no node test of their own, or none with a stored output that could be judged.
RANDOM = {"Bernoulli", "RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"}


def _arrays(side):
    tensors = [onnx.numpy_helper.to_array(one) if isinstance(one, onnx.TensorProto) else one for one in side]
    return [*map(np.asarray, tensors)] if all(isinstance(one, np.ndarray | np.generic) for one in tensors) else None


@pytest.fixture(scope="module")
def node_tests():
    """By name, the case, the stored outputs and the oracle's evaluation of each test whose ops have a formula."""
    with warnings.catch_warnings(action="ignore"):
        tests = collect_testcases("")
    found = {}
    for test in tests:
        graph, (inputs, stored) = test.model.graph, map(_arrays, test.data_sets[0])
        has_tensors = all(info.type.HasField("tensor_type") for info in (*graph.input, *graph.output))
        if inputs is None or stored is None or not has_tensors:
            continue
        fed = tuple(Input(info.name, value) for info, value in zip(graph.input, inputs))
        case = GraphCase("graph", {}, fed, tuple(info.name for info in graph.output), test.model.SerializeToString())
        if any(
            node.domain != domain_of(node.op_type) or node.op_type not in {*STANDARD, *CONTROL_FLOW}
            for node in case.nodes
        ):
            continue
        try:
            found[test.name] = case, stored, evaluate(case, backend_outputs=dict(enumerate(stored)))
        except InputError as error:
            assert re.search(WITHOUT_A_FORMULA, str(error)), test.name
    return found


def _fails(evaluation, outputs):
    return any(one.mismatch or one.wrong_dtype for one in compare(evaluation.outputs, outputs))


def test_the_stored_outputs_pass(node_tests):
    failing = {name for name, (_, stored, evaluation) in node_tests.items() if _fails(evaluation, stored)}
    assert failing == STORED_OUTPUT_IS_OFF.keys() & node_tests.keys()


def test_the_outputs_with_four_decimals_are_right_to_those(node_tests):
    for name in STORED_OUTPUT_IS_OFF.keys() & node_tests.keys():
        if "four decimals" in STORED_OUTPUT_IS_OFF[name]:
            _, [stored], evaluation = node_tests[name]
            np.testing.assert_allclose(evaluation.outputs[0].value, stored, rtol=0, atol=1e-4, err_msg=name)


def test_the_values_alone_are_the_same(node_tests):
    for name, (case, _, evaluation) in node_tests.items():
        if "expanded" not in name:
            assert not _fails(evaluation, [one.rounded() for one in evaluate(case, values_only=True).outputs]), name


def _made_wrong(right):
    """Floats scaled by 1%, or by 5% in 16 bits, and other values moved by one. None where that changes nothing."""
    if is_float(right.dtype) and right.itemsize > 1:
        sizes = np.abs(right.astype(np.float64))
        if ((sizes > 1e-3) & (sizes < 1e4)).any():
            return (right.astype(np.float64) * (1.01 if right.itemsize > 2 else 1.05)).astype(right.dtype)
    elif right.size and (is_integer(right.dtype) or right.dtype == bool):
        return (right.astype(np.int64) ^ 1).astype(right.dtype)
    return None


@pytest.mark.filterwarnings("ignore:overflow encountered")
def test_a_wrong_output_fails_for_every_op(node_tests):
    missed, caught = set(), set()
    for name, (case, stored, evaluation) in node_tests.items():
        ops = {node.op_type for node in case.proto.graph.node}
        if len(case.proto.graph.node) > 1 or ops <= RANDOM or evaluation.asked.undefined:
            continue
        for expected, right in zip(evaluation.outputs, stored):
            if (wrong := _made_wrong(right)) is not None and (expected.open is None or not expected.open.all()):
                if compare_output(expected, wrong).mismatch:
                    caught |= ops
                else:
                    missed.add((name, expected.name))
    assert missed == set()
    assert {*STANDARD, *CONTROL_FLOW} - caught == RANDOM
