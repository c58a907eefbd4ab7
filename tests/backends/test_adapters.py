"""The adapters of ONNX Runtime and OpenVINO, on the real runtimes."""

import importlib.metadata

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto as T

from backends.adapters._ort_messages import translated
from backends.cpu import KERNEL_FEATURES, parse_cpuinfo, parse_sysctl, processor
from backends.process import Backend
from backends.specs import resolve
from tests.backends.support import assert_reads_packed_inputs, model_of


@pytest.fixture(scope="module")
def backends():
    with Backend(resolve("ort"), 120) as ort, Backend(resolve("openvino"), 120) as openvino:
        yield {"ort": ort, "openvino": openvino}


@pytest.fixture(params=["ort", "openvino"])
def backend(request, backends):
    return backends[request.param]


def test_the_version_is_the_wheels(backends):
    assert backends["ort"].version == importlib.metadata.version("onnxruntime")
    assert backends["openvino"].version == importlib.metadata.version("openvino")


def test_one_model_takes_inputs_of_several_sizes(backend):
    model = model_of("Gelu", {"x": (T.FLOAT, ["n"])}, {"y": T.FLOAT})
    outcome = backend.run(model, [{"x": np.float32(values)} for values in ([1, -1], [], [2])])
    for [output], expected in zip(outcome.outputs, [[0.8413447, -0.1586553], [], [1.9544997]], strict=True):
        np.testing.assert_allclose(output, np.float32(expected), atol=1e-6, strict=True)


@pytest.mark.parametrize(
    ("onnx_type", "bits"), [(T.BFLOAT16, np.uint16([0x3F80, 0xC000])), (T.FLOAT8E4M3FN, np.uint8([0x38, 0xC0]))]
)
def test_types_that_numpy_lacks_travel_as_bits(backend, onnx_type, bits):
    widen = model_of("Cast", {"x": (onnx_type, [2])}, {"y": T.FLOAT}, domain="", to=T.FLOAT)
    narrow = model_of("Cast", {"x": (T.FLOAT, [2])}, {"y": onnx_type}, domain="", to=onnx_type)
    assert backend.run(widen, [{"x": bits}]).outputs[0][0].tolist() == [1, -2]
    np.testing.assert_array_equal(backend.run(narrow, [{"x": np.float32([1, -2])}]).outputs[0][0], bits, strict=True)


@pytest.mark.parametrize(
    ("onnx_type", "dtype", "values"),
    [(T.INT4, ml_dtypes.int4, np.int8([1, -8, 7])), (T.UINT4, ml_dtypes.uint4, np.uint8([1, 15, 9]))],
)
def test_a_4_bit_output_is_unpacked(backend, onnx_type, dtype, values):
    constants = {"scale": np.array(1, np.float32), "zero": np.array(0, dtype)}
    inputs = {"x": (T.FLOAT, [3]), "scale": None, "zero": None}
    model = model_of("QuantizeLinear", inputs, {"y": onnx_type}, constants=constants)
    np.testing.assert_array_equal(backend.run(model, [{"x": np.float32(values)}]).outputs[0][0], values, strict=True)


@pytest.mark.parametrize(
    ("name", "type_name"),
    [
        *(("ort", one) for one in ("int4", "uint4", "int2", "uint2")),
        *(("openvino", one) for one in ("int4", "uint4", "float4_e2m1fn")),
    ],
)
def test_an_input_of_4_or_2_bits_is_packed(backends, name, type_name):
    assert_reads_packed_inputs(backends[name], type_name)


def test_an_input_that_passes_straight_through_survives_reuse(backend):
    model = model_of("Cast", {"x": (T.UINT8, ["n"])}, {"y": T.UINT8}, domain="", to=T.UINT8)
    sets = [{"x": np.arange(size, dtype=np.uint8)} for size in (17, 40, 3, 17, 17)]
    assert [outputs[0].tolist() for outputs in backend.run(model, sets).outputs] == [s["x"].tolist() for s in sets]


def test_strings(backends):
    model = model_of("GatherND", {"x": (T.STRING, [2]), "at": (T.INT64, [1, 1])}, {"y": T.STRING})
    outcome = backends["ort"].run(model, [{"x": np.array(["a", "né"], object), "at": np.array([[1]])}])
    assert outcome.outputs[0][0].tolist() == ["né"]


def test_a_missing_op_is_told_from_a_refused_option(backend):
    for op in ("NoSuchOp", "BiasSplitGelu"):
        model = model_of(op, {"x": (T.FLOAT, [1, 1, 2]), "bias": (T.FLOAT, [2])}, {"y": T.FLOAT})
        outcome = backend.run(model, [])
        assert (outcome.status, outcome.stage, outcome.lacks_op) == ("unsupported", "load", True)
    constants = {"b": np.ones((1, 1, 6), np.uint8), "scales": np.float32([1])}
    inputs = {"a": (T.FLOAT, [1, 16]), "b": None, "scales": None}
    model = model_of("MatMulNBits", inputs, {"y": T.FLOAT}, constants=constants, K=16, N=1, bits=3, block_size=16)
    outcome = backend.run(model, [])
    assert (outcome.status, outcome.lacks_op) == ("unsupported", False)
    assert outcome.message.startswith({"ort": "Only 2b, 4b and 8b", "openvino": "Unsupported bits"}[backend.spec.kind])


def test_any_other_failure_is_an_error_cut_to_its_point(backend):
    model = model_of("BiasGelu", {"x": (T.FLOAT, [2]), "bias": (T.FLOAT, [3])}, {"y": T.FLOAT})
    outcome = backend.run(model, [{"x": np.ones(2, np.float32), "bias": np.ones(3, np.float32)}])
    assert (outcome.status, outcome.stage, outcome.message) == {
        "ort": ("error", "run", "Input 1 dimension 0 should have same length as the last dimension of input 0"),
        "openvino": ("error", "load", "Add: Argument shapes are inconsistent."),
    }[backend.spec.kind]


@pytest.mark.parametrize(
    ("op", "slots", "onnx_type", "execution"),
    [("Gelu", "x", T.FLOAT, "kernel"), ("Gelu", "x", T.FLOAT16, "expansion"), ("BiasGelu", "xb", T.FLOAT16, "cast")],
)
def test_ort_tells_whether_the_ops_own_kernel_runs(backends, op, slots, onnx_type, execution):
    model = model_of(op, dict.fromkeys(slots, (onnx_type, [2])), {"y": onnx_type})
    assert backends["ort"].run(model, []).execution == execution


def test_ort_updates_a_shared_cache_in_place(backends):
    """One new token after one old one, with equal scores: the output is the mean of their values."""
    token, cache = np.ones((1, 1, 8), np.float32), np.full((1, 1, 16, 8), 3, np.float32)
    feeds = {"query": 0 * token, "key": token, "value": token, "past_key": cache, "past_value": cache}
    feeds |= {"rows": np.int32([[0, 1]]), "columns": np.int32([[0]]), "total": np.int32([2]), "each": np.int32([2])}
    inputs = {name: (T.FLOAT if array.dtype.kind == "f" else T.INT32, array.shape) for name, array in feeds.items()}
    outputs = dict.fromkeys(["output", "present_key", "present_value"], T.FLOAT)
    model = model_of("SparseAttention", inputs, outputs, num_heads=1, kv_num_heads=1, sparse_block_size=16)
    outcome = backends["ort"].run(model, [feeds, feeds])
    assert outcome.status == "ran", outcome.message
    for output, _, present_value in outcome.outputs:
        assert output.tolist() == [[[2] * 8]]
        assert present_value[0, 0, :3, 0].tolist() == [3, 1, 3]


def test_processor_features_are_spelled_alike_on_every_system():
    name, features = processor()
    assert name and features <= KERNEL_FEATURES
    assert parse_cpuinfo("model name\t: Xeon: 6\nflags\t\t: avx2 amx_int8\n") == ("Xeon: 6", {"avx2", "amx_int8"})
    graviton = "Features\t: asimd asimddp\nCPU implementer\t: 0x41\nCPU part\t: 0xd40\n"
    assert parse_cpuinfo(graviton) == ("Arm, implementer 0x41, part 0xd40", {"asimd", "asimddp"})
    apple = "machdep.cpu.brand_string: Apple M2\nhw.optional.arm.FEAT_DotProd: 1\nhw.optional.arm.FEAT_I8MM: 1\n"
    assert parse_sysctl(apple + "hw.optional.arm.FEAT_SME: 0\n") == ("Apple M2", {"asimddp", "i8mm"})


def test_every_build_of_ort_reads_a_message_alike():
    internal = "Can't create a session. ERROR_CODE: 9, ERROR_MESSAGE: Unsupported OrtValue type."
    assert type(translated(internal, is_refusal=True, on_cpu=False)) is RuntimeError
    assert type(translated("bits must be 4: 3 is not supported", is_refusal=False, on_cpu=False)) is NotImplementedError


@pytest.mark.parametrize(
    "place",
    [
        "/src/core/lstm_base.h:24 onnxruntime::Lstm<T>::Lstm(const onnxruntime::Info&) [with T = float]",
        r"N:\_work\1\s\onnxruntime\core\lstm_base.h:24 onnxruntime::Lstm::Lstm",
        r"N:\_work\1\s\include\core/lstm_base.h:24 onnxruntime::Lstm<struct Pair<float,struct Half> >::Lstm",
        r"N:\_work\1\s\onnxruntime\core\lstm_base.h:24 onnxruntime::Lstm::Run::<lambda_1>::operator ()",
    ],
)
def test_a_message_is_the_same_from_each_compiler(place):
    check = 'info.GetAttr("hidden_size", &size).IsOK() && size > 0 was false.'
    assert str(translated(f"Exception during initialization: {place} {check}", is_refusal=False, on_cpu=True)) == check


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        ("Unsupported tensor type: 32767", RuntimeError),
        ("Unsupported tensor type: -1", RuntimeError),
        ("Unsupported data type 0", RuntimeError),
        ("Unsupported tensor type: 16", NotImplementedError),  # bfloat16
        ("Unsupported type: 64-bit integers", NotImplementedError),
    ],
)
def test_a_type_that_onnx_does_not_have_is_an_internal_error(message, kind):
    assert type(translated(message, is_refusal=False, on_cpu=True)) is kind


def test_a_limit_that_openvino_states_is_a_refusal_but_a_slip_in_the_same_words_is_not(backends):
    of_any_depth = model_of("GatherND", {"x": (T.FLOAT, ["a", "b"]), "i": (T.INT32, ["c", "d"])}, {"y": T.FLOAT})
    skipped_bias = model_of("FastGelu", {"x": (T.FLOAT, [2]), "": None}, {"y": T.FLOAT})
    outcomes = [backends["openvino"].run(model, []) for model in (of_any_depth, skipped_bias)]
    assert all("operation with dynamic rank" in outcome.message for outcome in outcomes)
    assert [outcome.status for outcome in outcomes] == ["unsupported", "error"]


def test_openvino_refuses_scales_of_an_unknown_rank(backends):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21]>
        blocks (int8[16, 2] codes, float[2] flat, int64[n] shape) => (float[16, 2] y) {
            scales = Reshape(flat, shape)
            y = DequantizeLinear<axis = 0, block_size = 16>(codes, scales)
        }""")
    outcome = backends["openvino"].run(model.SerializeToString(), [])
    assert outcome.status == "unsupported" and "has to be known" in outcome.message


@pytest.mark.parametrize("op", ["Unsqueeze", "ReduceLogSum"])
def test_openvino_refuses_axes_that_are_fed(backends, op):
    how = {"keepdims": 0} if op == "ReduceLogSum" else {}
    model = model_of(op, {"x": (T.FLOAT, [2, 3, 4]), "axes": (T.INT64, [2])}, {"y": T.FLOAT}, domain="", **how)
    outcome = backends["openvino"].run(model, [])
    assert outcome.status == "unsupported" and "dynamic rank" in outcome.message
