"""What the mutations make of a pattern, and the bugs that only they show."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

import opconform as api
from backends.process import Backend
from backends.specs import resolve
from conformance.check.verdict import Checker
from generators.graphs.mutations import KINDS, applied
from generators.graphs.walk import forms_of
from generators.graphs.writing import case_of


@pytest.fixture(scope="module")
def deployed():
    with Backend(resolve("ort-default"), 60) as backend:
        yield backend


def mutated(sketch, kind, where, how=""):
    (change,) = (one for one in KINDS[kind].changes(sketch) if one[:2] == (where, how))
    return applied(sketch, kind, change)


def form_of(op, labels=None):
    return next(sketch for _, _, sketch in forms_of(op) if (labels or {}).items() <= sketch.labels.items())


@pytest.mark.parametrize(
    ("op", "where", "name"), [("Gelu", "Div.1", "div_c1"), ("NeutralSlice", "Slice.1", "slice_c1")]
)
def test_an_overridden_initializer_keeps_the_value_that_a_fusion_looks_for(op, where, name):
    case = case_of(mutated(sketch := form_of(op), "source", where, "initializer that is overridden"), op)
    (default,) = (numpy_helper.to_array(one) for one in case.proto.graph.initializer if one.name == name)
    (fed,) = (one.value for one in case.inputs if one.name == name and not one.constant)
    assert default == sketch.leaves[name].value != fed


def test_a_default_changes_its_type_with_its_input():
    overridden = mutated(form_of("Gelu"), "source", "Div.1", "initializer that is overridden")
    case = case_of(mutated(overridden, "type", "all floats", "float64"), "Gelu")
    onnx.checker.check_model(case.proto, full_check=True)
    assert {one.data_type for one in case.proto.graph.initializer} == {onnx.TensorProto.DOUBLE}


def test_an_inner_axis_is_emptied_in_both_factors_of_a_product():
    sketch = mutated(form_of("BatchMovedMatMul"), "emptied", "b", "axis 1")
    assert (sketch.leaves["a"].value.shape, sketch.leaves["b"].value.shape) == ((3, 3, 0), (3, 0, 3))


def test_no_contrib_node_takes_integers_that_another_has_rounded():
    assert mutated(form_of("TransposedQLinear"), "chain", "its result", "as Transpose") is None
    assert mutated(form_of("FusedMatMulNeighbours"), "chain", "its result", "as Transpose")


def test_two_mutations_never_give_one_name_twice():
    passed_on = mutated(form_of("DivMul"), "second use", "b", "an Identity")
    changes = {one[:2]: one for one in KINDS["source"].changes(form_of("DivMul"))}
    assert applied(passed_on, "source", changes["b", "a node"]) is None
    labels = [node.label for node in applied(passed_on, "source", changes["a", "a node"]).nodes]
    assert len(set(labels)) == len(labels) == len(passed_on.nodes) + 1


def test_an_empty_axis_is_not_padded_with_its_edge():
    with_its_edge = mutated(form_of("PaddedCast"), "attribute", "Pad.mode", "edge")
    assert with_its_edge and mutated(form_of("PaddedCast"), "emptied", "x", "axis 2")
    assert mutated(with_its_edge, "emptied", "x", "axis 2") is None


def test_a_quantizer_with_two_float_types_stays_a_standard_one():
    of_microsoft = mutated(form_of("QLinearSigmoid"), "encoding", "quantizers of com.microsoft")
    case = case_of(mutated(of_microsoft, "type", "QuantizeLinear.1", "float16 alone"), "QLinearSigmoid")
    domains = {node.op_type: node.domain for node in case.nodes}
    assert (domains["DequantizeLinear"], domains["QuantizeLinear"]) == ("com.microsoft", "")


def test_a_zero_point_in_float8_stays_0():
    in_float8 = mutated(form_of("ClippedConv"), "integer type", "activations", "float8_e4m3fn")
    assert not mutated(in_float8, "scales", "QuantizeLinear", "axis 1").leaves["y_zero"].value.any()
    assert mutated(in_float8, "constant", "QuantizeLinear.2", "plus 1") is None


@pytest.mark.parametrize(
    ("op", "labels", "change", "by"),
    [
        ("DivMul", {}, ("second use", "b", "an Identity"), "DivMulFusion"),
        ("PaddedWindow", {"the Conv states its pads": "yes"}, ("other input", "Conv.1"), "Pad_Fusion"),
        ("FastGelu", {}, ("overlap", "Mul#3", "as x"), "FastGeluFusion"),
        ("NeutralOperand", {"node": "Mul"}, ("type", "Mul.1 finer than float32", "float64"), "NoopElimination"),
        ("QLinearAdd", {}, ("type", "QuantizeLinear.1", "float16 alone"), "QDQSelectorActionTransformer"),
        ("QuantizedAgain", {"per channel": "yes"}, ("scales", "QuantizeLinear", "axis 0"), "TransposeOptimizer"),
    ],
)
def test_a_mutation_shows_a_bug_that_the_pattern_itself_does_not(op, labels, change, by, deployed):
    sketch = form_of(op, labels)
    assert Checker(deployed).check([case_of(sketch, op)]).verdict == "pass"
    assert [cause.by for cause in Checker(deployed).check([case_of(mutated(sketch, *change), op)]).causes] == [by]


@pytest.mark.parametrize(
    ("constant", "node", "words"),
    [
        ("float[2] c = {1, 0}", 'Resize(x, "", c)', "above 0"),
        ("int64[2] c = {0, 1}", "GatherElements(x, c)", "rank"),
        ("int64[1, 3] c = {0, 1, 0}", "GatherElements(x, c)", "fit into the data"),
        ("int64[1, 2] c = {0, 2}", "GatherElements(x, c)", "within the axis"),
    ],
)
def test_a_node_that_breaks_its_spec_is_invalid(constant, node, words):
    body = f"g (float[2, 2] x) => (float[?, ?] y) <{constant}> {{ made = {node} y = Neg(made) }}"
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {body}')
    with pytest.raises(ValueError, match=words):
        api.expected(model, {"x": np.ones((2, 2), np.float32)})
