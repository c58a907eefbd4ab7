"""The standard ops in the forms that real models have, each as a graph of one node."""

import math
import tracemalloc
from itertools import product

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

import opconform as api
from backends.oracle.core import functions
from backends.oracle.core.context import Context, evaluating
from backends.oracle.driver.evaluation import evaluate, remembering
from conformance.check.compare import compare, compare_output
from conformance.check.verdict import Checker
from generators.case import Case, Input
from generators.dtypes import is_float
from generators.errors import InputError
from generators.graphs.case import GraphCase

f32, f16, i64 = np.float32, np.float16, np.int64
BIG = 2**53 + 1  # the first integer that float64 cannot hold
NAN, INF = np.nan, np.inf


def node(op, *inputs, opset=21, outputs=1, inexact=False, **attributes):
    names = ["" if value is None else f"x{n}" for n, value in enumerate(inputs)]
    fed = tuple(Input(name, np.asarray(value), inexact=inexact) for name, value in zip(names, inputs) if name)
    results = [f"y{n}" for n in range(outputs)]
    declared = [
        helper.make_tensor_value_info(one.name, helper.np_dtype_to_tensor_dtype(one.value.dtype), one.value.shape)
        for one in fed
    ]
    undeclared = [onnx.ValueInfoProto(name=name) for name in results]
    graph = helper.make_graph([helper.make_node(op, names, results, **attributes)], op, declared, undeclared)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10)
    return GraphCase("graph", {}, fed, tuple(results), model.SerializeToString())


def graph(body, inexact=False, **inputs):
    model = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": 21]> g {body}')
    fed = tuple(Input(name, np.asarray(value), inexact=inexact) for name, value in inputs.items())
    return GraphCase("graph", {}, fed, tuple(one.name for one in model.graph.output), model.SerializeToString())


def only(case, **options):
    return evaluate(case, **options).outputs[0]


def is_open(expected):
    return np.zeros(expected.value.shape, bool).tolist() if expected.open is None else expected.open.tolist()


RIGHT = [
    (node("Div", [BIG * 3, -7, 7, -(2**63)], [3, 2, -2, 2]), [BIG, -3, -3, -(2**62)]),
    (node("Mod", [BIG, -7], [2, 3]), [1, 2]),
    (node("Pow", [3, -2], [39, 3]), [3**39, -8]),
    (node("Pow", [2], f32([3])), [8]),
    (node("Clip", [BIG, 0], None, i64(BIG + 2)), [BIG, 0]),
    (node("Clip", f32([-2, 2]), min=-1.0, opset=7), f32([-1, 2])),
    (node("Max", [BIG], [BIG - 1]), [BIG]),
    (node("Equal", [BIG], [BIG - 1]), [False]),
    (node("Relu", np.int8([-3, 3])), np.int8([0, 3])),
    (node("Pad", [BIG], [1, 0], i64(BIG + 2)), [BIG + 2, BIG]),
    (node("Pad", [True], [1, 0]), [False, True]),
    (node("Pad", np.array(["a"], object), [1, 0]), np.array(["", "a"], object)),
    (node("Pad", f32([1, 2]), pads=[1, -1], value=5.0, opset=7), f32([5, 1])),
    (node("ReduceMean", [BIG, BIG + 3], keepdims=0), i64(BIG + 1)),
    (node("ReduceMean", np.int32([-3, -4])), np.int32([-3])),
    (node("ReduceSum", np.int32([[1, 2]]), axes=[1], opset=11), np.int32([[3]])),
    (node("ReduceProd", [3**20, 3**19], keepdims=0), i64(3**39)),
    (node("ReduceMax", f32(3)), f32(3)),
    (node("CumSum", [BIG, 2], i64(0)), [BIG, BIG + 2]),
    (node("CumSum", f32([1, 2, 3]), i64(-1), exclusive=1, reverse=1), f32([5, 3, 0])),
    (node("Cast", [BIG], to=TensorProto.UINT64), np.uint64([BIG])),
    (node("Cast", f32([-1.9, 2**40]), to=TensorProto.INT64), [-1, 2**40]),
    (node("Cast", [True, False], to=TensorProto.INT32), np.int32([1, 0])),
    (node("Range", i64(BIG), i64(BIG + 3), i64(2)), [BIG, BIG + 2]),
    (node("Range", i64(3), i64(3), i64(1)), np.zeros(0, i64)),
    (node("MatMul", [BIG, 1], [1, 1]), i64(BIG + 1)),
    (node("Einsum", [[BIG, 1]], [1, 1], equation="ij,j"), [BIG + 1]),
    (node("ArgMin", [-(2**63), 0, -(2**63)], select_last_index=1), [2]),
    (node("TopK", [BIG - 1, BIG, 0], [2], outputs=2), [BIG, BIG - 1]),
    (node("TopK", f32([1, 3, 2]), k=2, opset=9, outputs=2), f32([3, 2])),
    (node("Slice", [1, 2, 3], [-9], [-9], [0], [-1]), [1]),
    (node("Slice", [1, 2, 3], [-1], [-(2**63)], [0], [-1]), [3, 2, 1]),
    (node("Slice", [1, 2, 3], starts=[1], ends=[9], opset=9), [2, 3]),
    (node("Split", [1, 2, 3], split=[1, 2], opset=11, outputs=2), [1]),
    (node("Gather", np.array(["a", "b"], object), i64(-1)), np.array("b", object)),
    (node("Squeeze", [[1]], i64(0)), [1]),
    (node("Softmax", np.zeros((0, 3), f32), opset=11), np.zeros((0, 3), f32)),
    (node("Conv", np.zeros((0, 1, 3), f32), np.ones((2, 1, 2), f32)), np.zeros((0, 2, 2), f32)),
    (node("MatMul", np.zeros((2, 0), f32), np.zeros((0, 1), f32)), f32([[0], [0]])),
    (node("ScatterND", f32([1]), np.zeros((0, 1), i64), f32([])), f32([1])),
    (node("GatherND", np.zeros((0, 2), f32), np.zeros((0, 1), i64)), np.zeros((0, 2), f32)),
    (node("Upsample", f32([[1, 2]]), scales=[1.0, 3.0], opset=7), f32([[1, 1, 1, 2, 2, 2]])),
    (node("Resize", [[BIG, 2]], f32([1, 2]), opset=10), [[BIG, BIG, 2, 2]]),
    (node("Resize", f32([1, 2]), f32([]), f32([]), [4], opset=11), f32([1, 1, 2, 2])),
    (node("Dropout", f32([1, 2]), ratio=0.9, opset=7), f32([1, 2])),
    (node("Log", f32([0])), f32([-INF])),
    (node("Div", f32([-1]), f32([0])), f32([-INF])),
    (node("Add", f32([-INF]), f32([1])), f32([-INF])),
    (node("QuantizeLinear", f32([-9, 1, 9]), f32(1), ml_dtypes.int2(0), opset=25), np.array([-2, 1, 1], "int2")),
    (node("PRelu", -np.ones((1, 2, 2), f32), f32([1, 2]), opset=6), f32([[[-1, -1], [-2, -2]]])),
    (node("Col2Im", [[[BIG, 1], [2, 3]]], [1, 3], [1, 2]), [[[[BIG, 3, 3]]]]),
    (node("MaxUnpool", f32([[[1, 2]]]), [[[0, 2]]], kernel_shape=[3], strides=[2], pads=[1, 1]), f32([[[1, 0, 2]]])),
    (node("RoiAlign", np.ones((1, 1, 2, 2), f32), np.zeros((0, 4), f32), i64([])), np.zeros((0, 1, 1, 1), f32)),
    (node("NonMaxSuppression", np.zeros((1, 0, 4), f32), np.zeros((1, 2, 0), f32), [5]), np.zeros((0, 3), i64)),
    (node("NonMaxSuppression", f32([[[0, 0, 1, 1]]]), f32([[[1]]])), np.zeros((0, 3), i64)),
]


@pytest.mark.parametrize(("case", "right"), RIGHT, ids=[case.nodes[0].op_type for case, _ in RIGHT])
def test_a_form_has_its_exact_value(case, right):
    right = np.asarray(right)
    for expected in only(case), only(case, values_only=True):
        assert (expected.rounded().dtype, expected.rounded().shape) == (right.dtype, right.shape)
        assert expected.rounded().tolist() == right.tolist() and expected.open is None
        assert expected.allowance is None or (expected.allowance <= 1e-6 * np.abs(expected.value)).all()


OPEN = [
    (node("Log", f32([1, -1])), [False, True]),
    (node("Exp", f32([1, 100, 1000])), [False, True, True]),
    (node("Mul", f16([2, 300]), f16(300)), [False, True]),
    (node("Add", np.int8([1, 100]), np.int8(100)), [False, True]),
    (node("Div", [1, 1], [1, 0]), [False, True]),
    (node("Cast", f32([1, 300, NAN]), to=TensorProto.UINT8), [False, True, True]),
    (node("ScatterND", f32([0, 0]), [[0], [0], [1], [1]], f32([1, 1, 2, 3])), [False, True]),
    (node("ArgMax", f32([[1, 2], [1, NAN]]), axis=1, keepdims=0), [False, True]),
    (node("Less", f16([1, 2]), f16(2), inexact=True), [False, True]),
    (node("Cast", f16([1, 0]), to=TensorProto.BOOL, inexact=True), [False, True]),
    (node("ArgMax", f16([[1, 2], [2, 2]]), axis=1, keepdims=0, inexact=True), [False, True]),
    (node("Reciprocal", f16([1, 0]), inexact=True), [False, True]),
    (node("Mul", f16([1, 65504, -INF]), f16(1e-3), inexact=True), [False, True, True]),
    (node("Softmax", f16([1, 2, -65504, -INF]), inexact=True), [False] * 4),
    (node("GridSample", np.ones((1, 1, 2), f32), f32([[[0], [NAN], [INF]]])), [[[False, True, True]]]),
    (node("MaxUnpool", f32([[[1, 2]]]), [[[1, 1]]], kernel_shape=[2]), [[[False, True, False]]]),
    (
        node("RoiAlign", f32([[[[1]]]]), f32([[0, 0, 1, 1], [0, 0, 1, INF]]), [0, 0]),
        [[[[False]]], [[[True]]]],
    ),
]


@pytest.mark.parametrize(("case", "mask"), OPEN, ids=[case.nodes[0].op_type for case, _ in OPEN])
def test_only_the_elements_that_cannot_be_judged_are_open(case, mask):
    evaluation = evaluate(case)
    assert (is_open(evaluation.outputs[0]), evaluation.asked.undefined) == (mask, False)


@pytest.mark.parametrize(
    "case",
    [
        node("Log", f32([-1])),
        node("DynamicQuantizeLinear", f32([0, 0]), outputs=3),
        graph("(float[2] x) => (float[2] y) { z = Log(x) y = Neg(z) }", x=f32([1, -1])),
        graph("(float[2] x) => (float[2] y) { z = Log(x) y = Neg(z) }", x=f32([1, 0])),
        graph("(float16[2] x) => (float16[2] y) { i = Cast<to=7>(x) y = Gather(x, i) }", True, x=f16([1, 0.5])),
    ],
)
def test_a_graph_is_undefined_if_all_is_open_or_a_node_reads_what_is_open(case):
    assert evaluate(case).asked.undefined


def test_values_alone_keep_nan_and_overflow_and_are_not_remembered():
    case = graph("(float16[3] x) => (float16[3] y) { z = Sqrt(x) y = Mul(z, x) }", x=f16([4, -1, 60000]))
    with remembering():
        alone, full = evaluate(case, values_only=True), evaluate(case)
        assert evaluate(case, values_only=True) is not full
    np.testing.assert_array_equal(alone.outputs[0].rounded(), f16([8, NAN, INF]))
    assert (alone.outputs[0].open, alone.asked.undefined, full.asked.undefined) == (None, False, True)


def test_an_inexact_input_stands_for_all_numbers_that_round_to_it():
    unrounded = f16([2**-11 * 0.99])  # 1 + this is stored as 1
    for inexact in (False, True):
        inputs = Input("a", f16([1]), inexact=inexact), Input("b", f16([-1]))
        for case in Case("Add", {}, inputs, ("y",)), node("Add", f16([1]), f16([-1]), inexact=inexact):
            assert bool(compare_output(only(case), unrounded).mismatch) != inexact
            assert compare_output(only(case), 4 * unrounded).mismatch


def test_an_uncertain_condition_allows_either_branch():
    body = "(float16[2] a, float16[2] b) => (float16[2] y) { c = Less(a, b) n = Neg(a) y = Where(c, a, n) }"
    expected = only(graph(body, True, a=f16([1, 2]), b=f16([2, 2])))
    assert [bool(compare_output(expected, f16(got)).mismatch) for got in ([1, 2], [1, -2], [-1, 2])] == [0, 0, 1]


def test_the_number_of_nonzero_elements_can_be_open():
    assert not compare_output(only(node("NonZero", f16([0, 1]), inexact=True)), i64([[0, 1]])).mismatch
    assert compare_output(only(node("NonZero", f16([0, 1]))), i64([[0, 1]])).mismatch


def test_an_unsorted_top_k_may_come_in_any_order():
    case = node("TopK", f32([5, 1, 9, 7]), [3], sorted=0, outputs=2)
    for indices, is_right in ([3, 0, 2], True), ([2, 3, 0], True), ([2, 3, 1], False), ([2, 2, 3], False):
        got = [f32([5, 1, 9, 7])[indices], i64(indices)]
        expected = evaluate(case, backend_outputs=dict(enumerate(got))).outputs
        assert (not any(one.mismatch for one in compare(expected, got))) == is_right


def _accepts(case, got):
    return not compare_output(only(case, backend_outputs={0: got}), got).mismatch


APART = [[0, 0, 1, 1], [0, 2, 1, 3], [0, 4, 1, 5]]
CHAINED = [[0, 0, 1, 2], [0, 1, 1, 3], [0, 2, 1, 4]]  # each overlaps the next by a third of their union


@pytest.mark.parametrize(
    ("boxes", "scores", "settings", "right"),
    [
        (APART, [1, 3, 2], (3, 0.5, 0), {(1, 2, 0)}),
        (APART, [3, 2, 2], (2, 0.5, 0), {(0, 1), (0, 2)}),
        (APART, [3, 2, 1], (3, 0.5, 2), {(0,), (0, 1)}),
        (CHAINED, [3, 2, 1], (3, 0.33, 0), {(0, 2)}),
        (CHAINED, [3, 2, 1], (3, 0.34, 0), {(0, 1, 2)}),
        (CHAINED, [3, 2, 1], (3, 1 / 3, 0), {(0, 2), (0, 1), (0, 1, 2)}),
        (CHAINED, [2, 2, 1], (3, 0.2, 0), {(0, 2), (1,)}),
        ([[0, 0, 1, 2], [1, 1, 0, 0], [0, 0, 0, 0]], [3, 2, 1], (3, 0.5, 0), {(0, 1, 2)}),  # an overlap of just 0.5
    ],
)
def test_each_right_selection_of_boxes_passes_and_no_other(boxes, scores, settings, right):
    limit, overlap, least = settings
    case = node("NonMaxSuppression", f32([boxes]), f32([[scores]]), [limit], f32([overlap]), f32([least]))
    answers = {
        one: i64([[0, 0, box] for box in one]).reshape(-1, 3) for n in range(4) for one in product(range(3), repeat=n)
    }
    assert {one for one, rows in answers.items() if _accepts(case, rows)} == right
    unguided = only(case)
    assert (unguided.spare_from is None) == (len(right) == 1)
    assert not any(compare_output(unguided, answers[one]).mismatch for one in right)


@pytest.mark.parametrize("center_point_box", [0, 1])
def test_the_boxes_that_onnx_runtime_selects_among_tied_scores_pass(runtimes, center_point_box):
    rng = np.random.default_rng(0)
    boxes, scores = f32(rng.integers(0, 20, (2, 80, 4))), f32(rng.integers(0, 10, (2, 3, 80)))
    case = node(
        "NonMaxSuppression", boxes, scores, [2**63 - 1], f32([0.2]), f32([3]), center_point_box=center_point_box
    )
    result = Checker(runtimes["ort"]).check([case])
    assert (result.verdict, result.loose) == ("pass", False)
    [got] = result.outcome.outputs[0]
    assert not _accepts(case, got[1:]) and not _accepts(case, got[::-1])


def test_roi_align_may_take_the_largest_sample_or_its_largest_term_but_not_both():
    case = node("RoiAlign", f32([[[[4, 8]], [[4, 8]]]]), f32([[0, 0, 2, 1]]), [0], mode="max", sampling_ratio=1)
    answers = [6, 6], [4, 4], [6, 4], [5, 5]
    assert [_accepts(case, f32(one).reshape(1, 2, 1, 1)) for one in answers] == [True, True, False, False]


def test_an_attention_mask_of_one_key_broadcasts_only_before_opset_24():
    inputs = np.zeros((1, 1, 1, 1), f32), np.zeros((1, 1, 2, 1), f32), f32([[[[2], [4]]]]), f32([[0]])
    assert [only(node("Attention", *inputs, opset=opset)).value.item() for opset in (23, 24)] == [3, 2]


def test_an_integer_is_not_rounded_to_float32_on_its_way_to_float64():
    case = node("Cast", [2**24 + 1], to=TensorProto.DOUBLE)
    assert _accepts(case, np.float64([2**24 + 1])) and not _accepts(case, np.float64([2**24]))


@pytest.mark.parametrize(
    ("case", "words"),
    [
        (node("Relu", f32([1]), slope=1.0), "no attribute `slope`"),
        (node("Add", f32([[1]]), f32([1]), broadcast=1, opset=6), "Add with the attribute `broadcast`"),
        (node("Gemm", [[1]], [[1]]), "Gemm with int64"),
        (node("Dropout", f32([1]), f32(0.5), True), "training mode"),
        (node("Cast", f32([1]), to=TensorProto.STRING), "float32 to string"),
        (node("Gather", f32([1]), [1]), "within its axis"),
        (node("Relu", f32([1]), outputs=2), "2 outputs"),
        (node("Relu", f32([1]), opset=999), "opset 999"),
        (node("Resize", np.ones(10, f32), None, f32([0.7])), "depends on a rounding"),
        (node("Resize", np.ones(10, f32), None, f32([1.05])), "keeps the length"),
        (node("MatMul", f32([1, 2]), f32([1])), "no sense"),
        (
            graph("(float16[1] x) => (float[n] y) { n = Cast<to=7>(x) y = ConstantOfShape(n) }", True, x=f16([3])),
            "depends on an earlier rounding",
        ),
    ],
)
def test_a_form_without_a_formula_is_refused(case, words):
    with pytest.raises(InputError, match=words):
        evaluate(case)


def _drawn_nodes(dtype):
    rng = np.random.default_rng(0)

    def x(*shape, scale=1.0):
        return (scale * rng.standard_normal(shape)).astype(dtype)

    image, lengths = x(2, 6, 17, 13), np.int32([40, 7, 23])
    for op in "Sin", "Cos", "Tan", "Atan", "Sinh", "Cosh", "Asinh", "Erf", "Round", "Sign":
        yield node(op, x(7, 300, scale=2))
    for op in "Mish", "Celu", "Selu", "Gelu", "Softplus", "LogSoftmax", "Shrink":
        yield node(op, x(7, 300, scale=2))
    for op in ["Asin", "Acos", "Atanh"]:
        yield node(op, np.tanh(x(2000)))
    for op in ["Log", "Sqrt", "Acosh", "ReduceLogSum"]:
        yield node(op, 1 + np.abs(x(2000)))
    for op in ["ReduceSum", "ReduceMean", "ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSumExp", "ReduceMax"]:
        yield node(op, x(5, 3000), [1])
    yield node("ReduceProd", x(50, 6), [1])
    yield node("Mean", x(50), x(3, 50), x(1))
    yield node("Mod", x(500, scale=9), x(500), fmod=1)
    yield node("Pow", np.abs(x(500)), x(500))
    yield node("PRelu", image, x(6, 1, 1))
    yield node("CumSum", np.abs(x(2, 20000)), i64(1))
    yield node("MatMul", x(300), x(300))
    yield node("MatMul", x(2, 5, 300), x(300))
    yield node("Einsum", x(2, 5, 200), x(2, 7, 200), equation="...id,...jd->...ij")
    yield node("Einsum", x(5, 6), x(6, 7), x(7, 3), equation="ij,jk,kl")
    yield node("Conv", x(1, 32, 9000), x(8, 16, 5), x(8), group=2, dilations=[3], pads=[6, 6])
    yield node("ConvTranspose", x(1, 32, 50), x(32, 4, 16), x(4), strides=[8], pads=[4, 4])
    yield node("ConvTranspose", image, x(6, 2, 3, 3), x(4), group=2, strides=[2, 2], auto_pad="SAME_LOWER")
    yield node("ConvTranspose", image, x(6, 2, 3, 2), strides=[2, 3], output_shape=[34, 39])
    yield node("MaxPool", image, kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1, storage_order=1, outputs=2)
    yield node("AveragePool", image, kernel_shape=[3, 2], pads=[1, 1, 1, 0])
    yield node("LpPool", image, kernel_shape=[2, 2], p=3)
    yield node("GlobalAveragePool", image)
    yield node("GlobalLpPool", image)
    yield node("InstanceNormalization", image + 3, x(6), x(6))
    yield node("GroupNormalization", image, x(6), x(6), num_groups=3)
    yield node("RMSNormalization", x(4, 768), x(768), opset=23)
    yield node("LpNormalization", x(4, 384))
    yield node("LRN", image * 9, size=5, alpha=0.1)
    for transformation in "half_pixel", "asymmetric", "align_corners", "pytorch_half_pixel", "half_pixel_symmetric":
        for mode in "nearest", "linear", "cubic":
            how = {"mode": mode, "coordinate_transformation_mode": transformation}
            yield node("Resize", image, None, None, [2, 6, 40, 9], **how)
            yield node("Resize", image, None, f32([1, 1, 0.6, 3]), **how)
    yield node("Resize", image, None, None, [2, 6, 5, 6], mode="linear", antialias=1)
    yield node("Resize", image, f32([1, 1, 0.6, 1.5]), opset=10)
    yield node("Upsample", image, f32([1, 1, 2, 1.5]), mode="linear", opset=9)
    yield node("GridSample", x(1, 2, 4, 5, 6), x(1, 3, 3, 3, 3, scale=0.7), padding_mode="reflection")
    yield node("ScatterElements", x(9, 4), rng.integers(-9, 9, (400, 4)), x(400, 4), reduction="add")
    yield node("ScatterND", x(9, 4), rng.integers(0, 9, (30, 1)), x(30, 4), reduction="mul")
    yield node("TopK", x(4, 500), [20], outputs=2)
    yield node("TopK", x(4, 500), [20], sorted=0, largest=0, outputs=2)
    for op, gates, more in ("RNN", 1, {}), ("GRU", 3, {}), ("GRU", 3, {"linear_before_reset": 1}), ("LSTM", 4, {}):
        weights = x(2, gates * 16, 8, scale=0.4), x(2, gates * 16, 16, scale=0.4), x(2, gates * 32)
        how = {"hidden_size": 16, "direction": "bidirectional", **more}
        yield node(op, x(40, 3, 8), *weights, lengths, x(2, 3, 16), outputs=2 + (op == "LSTM"), **how)
    yield node("Attention", x(1, 4, 9, 64), x(1, 2, 150, 64), x(1, 2, 150, 64), x(9, 150), opset=23)
    yield node("RotaryEmbedding", x(1, 2, 3, 8), x(9, 4), x(9, 4), [[8, 0, 3]], opset=23)
    yield node("DFT", x(2, 400, 1), onesided=1)
    yield node("DFT", x(2, 64, 2), inverse=1)
    yield node("STFT", x(1, 2000, 1), i64(160), x(400))
    yield node("Range", dtype(0.3), dtype(20), dtype(0.7))
    corners = rng.uniform(-6, 24, (9, 2))
    rois = np.hstack([corners, corners + rng.uniform(0, 20, (9, 2))]).astype(dtype), rng.integers(0, 2, 9)
    for opset, how in (10, {}), (16, {}), (16, {"sampling_ratio": 2}), (16, {"mode": "max"}):
        yield node("RoiAlign", image, *rois, output_height=3, output_width=2, spatial_scale=0.5, opset=opset, **how)
    geometry = {"strides": [2, 1], "pads": [1, 0, 1, 1], "dilations": [1, 2]}
    yield node("Col2Im", x(2, 12, 20), [7, 6], [3, 2], **geometry)
    offsets, mask = x(2, 24, 4, 5, scale=2), x(2, 12, 4, 5)
    yield node("DeformConv", x(2, 4, 7, 6), x(6, 2, 3, 2), offsets, x(6), mask, group=2, offset_group=2, **geometry)
    yield node("AffineGrid", x(2, 2, 3), [2, 1, 150, 47], align_corners=1)
    yield node("AffineGrid", x(2, 3, 4), [2, 1, 3, 5, 7])
    yield node("MelWeightMatrix", i64(80), i64(400), i64(16000), dtype(0), dtype(8000))


@pytest.mark.parametrize(("dtype", "scale", "least"), [(f32, 1.01, 100), (f16, 1.05, 95)])
def test_onnx_runtime_passes_and_a_wrong_scale_fails(runtimes, dtype, scale, least):
    ran, wrong, missed = 0, [], []
    for case in _drawn_nodes(dtype):
        outcome = runtimes["ort"].run(case.model, [case.feeds()])
        if outcome.status != "ran":
            continue  # it lacks a few of them in float16
        ran, got, name = ran + 1, outcome.outputs[0], onnx.printer.to_text(case.nodes[0])
        scaled = [one * dtype(scale) if is_float(one.dtype) else one for one in got]
        for outputs, found, should_fail in (got, wrong, False), (scaled, missed, True):
            expected = evaluate(case, backend_outputs=dict(enumerate(outputs))).outputs
            if any(one.mismatch for one in compare(expected, outputs)) != should_fail:
                found.append(name)
    assert (wrong, missed) == ([], [])
    assert ran >= least


@pytest.mark.parametrize(
    ("case", "beyond"),
    [
        (node("RandomNormal", shape=[9999], mean=3.0, scale=2.0), 24),
        (node("RandomNormalLike", np.zeros(9999, f32)), 11),
        (node("RandomUniform", shape=[9999], low=2.0, high=3.0), 3.01),
        (node("RandomUniformLike", np.zeros(9999, f32)), -0.01),
        (node("Bernoulli", np.full(9999, 0.5, f32)), 2),
    ],
)
def test_any_draw_passes_and_what_cannot_be_drawn_fails(runtimes, case, beyond):
    [[drawn]] = runtimes["ort"].run(case.model, [case.feeds()]).outputs
    assert not compare_output(only(case), drawn).mismatch
    assert compare_output(only(case), np.full_like(drawn, beyond)).mismatch


def test_one_lost_update_among_many_is_seen():
    indices = np.arange(200_000)[:, None] % 4
    expected = only(node("ScatterND", np.zeros(4, f32), indices, np.ones(200_000, f32), reduction="add"))
    assert not compare_output(expected, f32([50_000] * 4)).mismatch
    assert compare_output(expected, f32([50_000] * 3 + [49_999])).mismatch


def test_a_convolution_does_not_hold_its_input_once_for_each_tap():
    x = np.ones((1, 16, 50_000), f32)
    tracemalloc.start()
    try:
        y = only(node("Conv", x, np.ones((1, 16, 31), f32)), values_only=True).value
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (y == 16 * 31).all() and peak < 31 * 8 * x.size / 2


def test_erf_of_a_large_tensor_is_as_exact_as_that_of_a_small_one():
    x = np.concatenate([np.linspace(-7, 7, 30_001), np.geomspace(1e-300, 1, 1000), [NAN, INF, -INF]])
    with evaluating(Context(values_only=True)):
        np.testing.assert_allclose(functions.erf(x).value, [*map(math.erf, x)], rtol=1e-15)


def test_a_model_of_one_standard_node_is_told_from_the_contrib_op_of_its_name():
    x = f32([[1, 2], [3, 4]])
    assert api.judge(node("Neg", x).model, {"x0": x}, [-x]).verdict == "pass"
    assert api.judge(node("Neg", x).model, {"x0": x}, [x]).verdict == "mismatch"
    # The contrib Gelu has no such attribute.
    by_tanh = 0.5 * x * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    assert api.judge(node("Gelu", x, approximate="tanh").model, {"x0": x}, [by_tanh]).verdict == "pass"
    assert api.judge(node("Gelu", x).model, {"x0": x}, [by_tanh]).verdict == "mismatch"
