"""The rules of validity of the ops on plain and quantized tensors: each names what is broken, and no valid form."""

from dataclasses import replace

import numpy as np
import pytest

from backends.oracle.driver.validation import checked_evaluation, validate
from generators.case import Case, Input
from generators.choices import Recipe
from generators.errors import InputError, Invalid
from generators.recipes import build


def ones(*shape, dtype=np.float32):
    return np.ones(shape, dtype)


def codes(*shape):
    return np.ones(shape, np.uint8)


def ints(*values):
    return np.array(values, np.int32)


def longs(*values):
    return np.array(values, np.int64)


def changed(op, changes):
    """The op's simplest generated case, with other inputs and attributes. None leaves one out."""
    case = build(Recipe(op, 0, {}))[1]
    validate(case)
    attributes, inputs = dict(case.attributes), dict(enumerate(case.inputs))
    for name, value in changes.items():
        if name in case.schema.attributes:
            attributes[name] = value
        else:
            inputs[case.schema.input_position(name)] = None if value is None else Input(name, np.asarray(value))
    attributes = {name: value for name, value in attributes.items() if value is not None}
    return replace(case, attributes=attributes, inputs=tuple(map(inputs.get, range(max(inputs) + 1))))


ZERO, CODE, HUGE = np.float32(0), np.uint8(0), 2**30
IMAGE, CONV = ones(1, 2, 4, 4), {"X": ones(1, 2, 4, 4), "W": ones(2, 2, 3, 3)}
CROPS = {"X": IMAGE, "rois": ones(1, 4), "batch_indices": ints(0)}
WORDS = {"Sequence": ints([1, 2]), "W": ones(3, 1, 2, 4), "B": ones(3), "C": ones(5, 4)}
PRODUCT, CODES = {"A": ones(2, 3), "B": ones(3, 4)}, {"A": codes(2, 3), "B": codes(3, 4)}
SLICE = {"data": ones(2, 3), "starts": ints(0, 0), "ends": ints(1, 1)}

BROKEN = [
    ("Add", {"A": longs(1, 2), "B": longs(1, 2, 3)}, "`A` and `B` must broadcast together"),
    ("Cast", {"to": 0}, "`to` must be the number of a data type"),
    ("Cast", {"to": 14}, "`to` must not be a complex type"),
    ("Gather", {"data": longs(1, 2), "indices": longs(2)}, "`indices` must lie from -2 to 1, and holds 2"),
    ("Gather", {"axis": 9}, "`axis` must be one of"),
    ("BiasAdd", {"X": ones(2, 3, 4), "bias": ones(4), "skip": ones(1, 3, 4)}, "`skip` must have the shape"),
    ("GatedAdd", {"X": ones(2, 3), "Y": ones(2, 3), "gate": ones(2, 3)}, "`gate` must have the shape [*rows, 1]"),
    ("ImageScaler", {"input": IMAGE, "bias": [1.0]}, "len(bias) == channels"),
    ("IsAllFinite", {"isinf_only": 1, "isnan_only": 1}, "exclude each other"),
    ("IsAllFinite", {"input[1]": ones(2, dtype=np.float16)}, "must have one type"),
    ("BiasGelu", {"A": ones(3), "B": ones(1)}, "`B` must have the shape [hidden]"),
    ("FastGelu", {"X": ones(2, 3), "bias": ones(1)}, "`bias` must have the shape"),
    ("ScaledSiLU", {"scale": ones(2)}, "`scale` must have the shape [] or [1]"),
    ("BiasSplitGelu", {"X": ones(1, 2, 3), "bias": ones(3)}, "hidden % 2 == 0"),
    ("SwiGLU", {"gate": ones(2, 3), "up": None}, "both_halves % 2 == 0"),
    ("SwiGLU", {"gate": ones(2, 3), "up": ones(3)}, "`up` must have the shape"),
    ("BiasSoftmax", {"data": ones(2, 2, 3), "bias": ones(2, 1, 3), "axis": 2}, "not [2, 1, 3], with is_inner_broad"),
    ("CDist", {"metric": "taxicab"}, "`metric` must be one of"),
    ("CDist", PRODUCT, "`B` must have the shape [K, N]"),
    ("Inverse", {"X": ones(2, 3)}, "[..., side, side]"),
    ("Inverse", {"X": ones(2, 2)}, "must be invertible"),
    ("ComplexMul", {"A": ones(3)}, "`A` must have the shape [..., 2]"),
    ("ComplexMulConj", {"A": ones(3, 2), "B": ones(4, 2)}, "must broadcast together"),
    ("Rfft", {"X": ones(3)}, "must have an even size"),
    ("Rfft", {"normalized": 1}, "`normalized` must be one of [0]"),
    ("Irfft", {"X": ones(3, 2), "signal_ndim": 2}, "1 <= signal_ndim <= len(sizes)"),
    ("FusedConv", CONV | {"Z": ones(1, 2, 1, 1)}, "`Z` must have the shape"),
    ("FusedConv", CONV | {"dilations": [1, 2]}, "spans [3, 5], must fit into the padded image of [4, 4]"),
    ("FusedConv", CONV | {"kernel_shape": [2, 2]}, "`kernel_shape` must be that of the weights"),
    ("FusedConv", {"activation": "Clip", "activation_params": [0.0]}, "`activation_params` of Clip must be 2 long"),
    ("FusedConv", {"auto_pad": "VALID", "pads": [1, 1, 1, 1]}, "`pads` and `auto_pad` exclude each other"),
    ("NhwcFusedConv", {"strides": [1, 0]}, "`strides` must be at least 1"),
    ("NhwcConv", {"group": 0}, "group >= 1"),
    ("NhwcConv", {"strides": []}, "len(strides) == spatial_axes"),
    ("QLinearConv", {"w_scale": ones(99)}, "`w_scale` must have the shape"),
    ("ConvTransposeWithDynamicPads", {"Pads": longs(0, 0, 0, -1)}, "`Pads` must lie from 0"),
    ("ConvTransposeWithDynamicPads", CONV | {"Pads": longs(3, 0, 3, 0)}, "`Pads` must leave some of the output"),
    ("ConvTransposeWithDynamicPads", {"Pads": longs(1, 0, 0, 0), "auto_pad": "VALID"}, "`Pads` must be 0"),
    ("ConvTransposeWithDynamicPads", {"output_padding": [0, 1]}, "`output_padding` must be less than"),
    ("WordConvEmbedding", WORDS | {"Sequence": ints([1, 5])}, "`Sequence` must lie from 0 to 4"),
    ("WordConvEmbedding", WORDS | {"embedding_size": 4}, "embedding_size=4"),
    ("GatherND", {"data": ones(5, 2), "indices": longs([4, 2])}, "`indices` must lie from -2 to 1, and holds 2"),
    ("Pad", {"data": ones(3), "pads": longs(-2, -2)}, "must not remove more than the 3 elements"),
    ("Pad", {"data": ones(0), "pads": longs(1, 0), "mode": "edge"}, "needs an element to copy"),
    ("Pad", {"mode": "wrap"}, "`mode` must be one of"),
    ("Range", {"delta": ZERO}, "`delta` must not be 0"),
    ("Range", {"limit": np.float32("nan")}, "`limit` must be finite"),
    ("Trilu", {"X": ones(3)}, "[..., rows, columns]"),
    ("Crop", {"input": IMAGE, "border": [0, 3, 0, 2]}, "top + bottom <= height"),
    ("Crop", {"input": IMAGE, "border": [2, 0, 0, 0], "scale": [1, 3]}, "left + scale[1] <= width"),
    ("DynamicSlice", SLICE | {"axes": ints(0, 2)}, "`axes` must lie from -2 to 1"),
    ("DynamicSlice", SLICE | {"axes": ints(1, -1)}, "`axes` must differ"),
    ("ExpandDims", {"X": ones(3), "axis": np.int32(2)}, "`axis` must lie from -2 to 1"),
    ("UnfoldTensor", {"input": ones(3), "size": 4}, "size <= size_of_dim"),
    ("Unique", {"x": ones(2, 2)}, "`x` must have the shape [size]"),
    ("GridSample", {"X": codes(1, 1, 2, 2), "Grid": codes(1, 1, 1, 2)}, "`X` must be a float"),
    ("GridSample", {"padding_mode": "wrap"}, "`padding_mode` must be one of"),
    ("CropAndResize", CROPS | {"batch_indices": ints(-1)}, "`batch_indices` must lie from 0 to 0"),
    ("CropAndResize", {"crop_size": ints(2, 0)}, "`crop_size` must lie from 1"),
    ("QuantizeLinear", {"y_scale": ZERO}, "`y_scale` must not be 0"),
    ("DequantizeLinear", {"x": codes(2, 3), "x_scale": ones(3), "axis": 0}, "`x_scale` must have the shape [size_of"),
    ("QLinearAdd", {"B_scale": ones(2)}, "`B_scale` must have the shape [] or [1]"),
    ("QLinearMul", CODES, "must broadcast together"),
    ("MulInteger", {"A_zero_point": codes(2)}, "`A_zero_point` must have the shape"),
    ("QLinearSigmoid", {"Y_scale": ZERO}, "`Y_scale` must not be 0"),
    ("QLinearLeakyRelu", {"X_zero_point": codes(1, 1)}, "`X_zero_point` must have the shape"),
    ("QLinearSoftmax", {"X": codes(3), "axis": 1}, "`axis` must be one of 1 axes"),
    ("QLinearWhere", {"X": codes(2), "Y": codes(3)}, "`condition`, `X` and `Y` must broadcast"),
    ("QLinearConcat", {"inputs[6]": codes(1)}, "`inputs` must be triples"),
    ("QLinearConcat", {"inputs[1]": CODE}, "`inputs[1]` must be float32, not uint8"),
    ("QLinearConcat", {"inputs[0]": codes(2, 3), "inputs[3]": codes(2, 4), "axis": 0}, "shape [_, 3], not [2, 4]"),
    ("QLinearReduceMean", {"data": codes(2, 3), "axes": [0, -2]}, "`axes` must differ"),
    ("ReduceSumInteger", {"data": codes(2, 3), "axes": [2]}, "`axes` must be among 2 axes"),
    ("DynamicQuantizeMatMul", {"A": ones(2, 3), "B": codes(3, 4), "bias": ones(1)}, "`bias` must have the shape [N]"),
    ("MatMulIntegerToFloat", CODES | {"a_zero_point": codes(2)}, "`a_zero_point` must have the shape"),
    ("MatMulIntegerToFloat", CODES | {"b_scale": ones(3, 4)}, "`b_scale` must broadcast to [1, 4]"),
    ("QGemm", {"y_scale": ones(), "y_zero_point": None}, "must be given together"),
    ("MatMulInteger16", {"A": ones(2, dtype=np.int16), "B": ones(3, dtype=np.int16)}, "one inner size"),
    ("FusedMatMul", PRODUCT | {"transBatchA": 1}, "`transBatchA` needs a batch axis"),
    ("TransposeMatMul", PRODUCT | {"transB": 1}, "one inner size, and have 3 and 4"),
    ("FusedMatMulActivation", {"activation": "Softmax", "activation_axis": 2}, "`activation_axis` must be one of"),
    ("FusedGemm", PRODUCT | {"C": ones(3, 2, 4)}, "`C` must broadcast to [2, 4]"),
    ("SparseToDenseMatMul", PRODUCT | {"B": ones(3, 4, dtype=np.float64)}, "must have one type"),
    ("GemmFastGelu", {"X": ones(2, 3), "W": ones(3, 4), "bias": ones(1)}, "`bias` must have the shape"),
    ("GemmFloat8", {"dtype": 7}, "`dtype` must be one of"),
    ("QLinearAveragePool", {"pads": [0, 0, 0, -1]}, "`pads` must be at least 0"),
    ("QLinearGlobalAveragePool", {"X": codes(2, 3)}, "`X` must have at least 3 axes"),
    ("NhwcMaxPool", {"auto_pad": "SAME"}, "`auto_pad` must be one of"),
    ("MaxpoolWithMask", {"kernel_shape": None}, "`kernel_shape` must be given"),
    ("MaxpoolWithMask", {"X": IMAGE, "M": ones(1, 1, 2, 8, dtype=np.int32)}, "`M` must have the shape"),
    ("Tokenizer", {"separators": [" "], "tokenexp": "."}, "exactly one of `separators` and `tokenexp`"),
    ("MurmurHash3", {"seed": 2**32}, "0 <= seed < 2**32"),
]

TOO_LARGE = [
    ("Add", {"A": ones(2**16, 1, dtype=np.int8), "B": ones(2**16, dtype=np.int8)}),
    ("Gather", {"data": codes(1, 2**16), "indices": np.zeros(2**16, np.int64)}),
    ("Pad", {"data": ones(3), "pads": longs(0, 2**63 - 1)}),
    ("Range", {"start": np.float64(-1e308), "limit": np.float64(1e308)}),
    ("UnfoldTensor", {"input": codes(2**17), "size": 2**16}),
    ("CDist", {"A": ones(2**11, 2**8), "B": ones(2**11, 2**8)}),
    ("FusedMatMul", {"A": ones(2**16, 1), "B": ones(1, 2**16)}),
    ("FusedConv", CONV | {"pads": [0, 0, 0, HUGE]}),
    ("ConvTransposeWithDynamicPads", CONV | {"strides": [1, HUGE]}),
    ("NhwcMaxPool", {"kernel_shape": [1, HUGE], "auto_pad": "SAME_UPPER"}),
    ("CropAndResize", {"crop_size": ints(HUGE, HUGE)}),
]

UNIT_SCALES = {"a_scale": ones(), "b_scale": ones()}
ONE_PIXEL = {"X": ones(1, 1, 1), "W": ones(1, 1, 3)}
UNSIGNED = {"A": ones(2, 3, dtype=np.uint32), "B": ones(3, dtype=np.uint32)}
# Forms that no generator draws, each with its output.
UNUSUAL = [
    ("MatMulIntegerToFloat", CODES | UNIT_SCALES | {"a_scale": np.float32([1, 2, 3, 4])}, [[3, 6, 9, 12]] * 2),
    ("MatMulIntegerToFloat", CODES | UNIT_SCALES | {"a_scale": np.float32([[1], [2]])}, [[3] * 4, [6] * 4]),
    ("MatMulIntegerToFloat", UNIT_SCALES | {"A": codes(3), "B": codes(3), "bias": ones(1)}, 4),
    ("SparseToDenseMatMul", UNSIGNED | {"transB": 1}, [3, 3]),
    ("Pad", {"data": ones(), "pads": longs()}, 1),
    ("FusedConv", {"X": ones(1, 1, 0), "W": ones(1, 1, 1), "B": ones(1), "pads": [1, 1]}, [[[1, 1]]]),
    ("ConvTransposeWithDynamicPads", ONE_PIXEL | {"Pads": longs(1, 0), "auto_pad": ""}, [[[1, 1]]]),
    ("NhwcMaxPool", {"x": codes(1, 2, 1), "kernel_shape": [3], "strides": [2], "ceil_mode": 1}, [[[1]]]),
]


def op_name(value):
    return value if isinstance(value, str) and value.isalnum() else ""


@pytest.mark.parametrize(("op", "changes", "rule"), BROKEN, ids=op_name)
def test_the_broken_rule_is_named(op, changes, rule):
    case = changed(op, changes)
    with pytest.raises(Invalid) as raised:
        validate(case)
    assert rule in str(raised.value)


@pytest.mark.parametrize(("op", "changes"), TOO_LARGE, ids=op_name)
def test_a_small_case_with_a_huge_result_is_refused(op, changes):
    with pytest.raises(InputError, match="too large to judge"):
        validate(changed(op, changes))


@pytest.mark.parametrize(("op", "changes", "output"), UNUSUAL, ids=op_name)
def test_an_unusual_form_is_valid_and_has_its_value(op, changes, output):
    assert checked_evaluation(changed(op, changes)).outputs[0].rounded().tolist() == output


@pytest.mark.parametrize(("pads", "mode"), [(longs(-5, 4), "constant"), (longs(-3, 1), "edge")])
def test_pads_that_hang_on_an_open_order_are_not_judged(pads, mode):
    with pytest.raises(InputError, match="added before others are removed") as raised:
        checked_evaluation(changed("Pad", {"data": ones(3), "pads": pads, "mode": mode}))
    assert not isinstance(raised.value, Invalid)


def test_a_hash_is_unsigned_only_if_positive_is_1():
    case = Case("MurmurHash3", {"positive": 2}, (Input("X", ints(1)),), ("Y",))
    assert checked_evaluation(case).outputs[0].dtype == np.int32
