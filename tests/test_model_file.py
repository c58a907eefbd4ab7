"""`open_model` on the forms in which models are saved: with functions, and with packed, sparse or external weights."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from onnx import TensorProto, helper, numpy_helper

from conformance.model_file import nodes_within, open_model, tensors_within
from generators.errors import InputError

X = np.random.default_rng(0).standard_normal((2, 4, 3)).astype(np.float16).astype(np.float32)  # exact in both


def parsed(opset, graph, *functions):
    """Each function is its opset and its text."""
    header = '<domain: "pkg", opset_import: ["": {}, "pkg": 1, "com.microsoft": 1]> {}'
    texts = [header.format(*function) for function in functions]
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}, "pkg": 1]> {graph} {" ".join(texts)}')


def opened(folder, proto):
    (folder / "model.onnx").write_bytes(proto.SerializeToString())
    return open_model(folder / "model.onnx")


def run(proto, **inputs):
    options = ort.SessionOptions()
    options.log_severity_level = 4
    return ort.InferenceSession(proto.SerializeToString(), options).run(None, inputs)


def leaky(x, alpha):
    return np.where(x < 0, np.float32(alpha) * x, x)


def test_nested_functions_of_other_opsets_keep_their_defaults_and_names(tmp_path):
    graph = """g (float[2, 4, 3] x, bool c) => (float[2, 4, 3] y) {
        [first] a = pkg.Outer(x)
        y = If(c) <then_branch = t () => (float[2, 4, 3] u) { [second] u = pkg.Outer<slope = 0.5>(a) },
                   else_branch = e () => (float[2, 4, 3] v) { v = pkg.Inner(a) }> }"""
    outer = "Outer <slope: float = 0.25> (x) => (y) { [inner] a = pkg.Inner<k: float = @slope>(x) y = Identity(a) }"
    inner = "Inner <k: float = 0.75> (x) => (y) { [leaky] y = LeakyRelu<alpha: float = @k>(x) }"
    model = opened(tmp_path, parsed(18, graph, (17, outer), (15, inner)))
    onnx.checker.check_model(model.proto, full_check=True)
    assert not model.is_as_saved and not model.proto.functions
    names = [node.name for node in nodes_within(model.proto.graph) if node.op_type == "LeakyRelu"]
    assert names == ["first/inner/leaky", "second/inner/leaky", "Inner/leaky"]
    for condition, alpha in ((True, 0.5), (False, 0.75)):
        np.testing.assert_allclose(run(model.proto, x=X, c=np.array(condition))[0], leaky(leaky(X, 0.25), alpha))


def test_a_function_with_a_subgraph_an_absent_input_and_an_input_as_output(tmp_path):
    graph = "g (float[2, 4, 3] x) => (float[2, 4, 3] y, float[2, 4, 3] z) { t, z = pkg.F(x) y = pkg.F(t) }"
    function = """F <unset> (a, low) => (b, a) {
        n = Constant<value_int = 2>() t = Clip(a, low) u = LeakyRelu<alpha: float = @unset>(t)
        b = Loop(n, , u) <body = g (int64 i, bool c, float[2, 4, 3] x) => (bool d, float[2, 4, 3] y) {
            d = Identity(c) y = Add(x, t) }> }"""
    proto = opened(tmp_path, parsed(18, graph, (13, function))).proto
    onnx.checker.check_model(proto, full_check=True)
    once = leaky(X, 0.01) + 2 * X
    np.testing.assert_allclose(run(proto, x=X), [leaky(once, 0.01) + 2 * once, X], rtol=1e-6)


@pytest.mark.parametrize(
    ("inner", "outer", "body"),
    [
        (17, 18, "y = ReduceMean<axes = [1]>(x)"),
        (11, 18, "y = Softmax(x)"),
        (11, 18, "y = Hardmax<axis = 1>(x)"),
        (11, 13, "y = Unsqueeze<axes = [0]>(x)"),
        (13, 21, "z, y = Split<axis = 1>(x)"),
        (10, 18, "h = Cast<to = 10>(x) c = Clip<max = 0.5>(h) y = Cast<to = 1>(c)"),
        (10, 18, "d = Cast<to = 11>(x) p = Pad<pads = [0, 0, 1, 0, 0, 0], value = 2.0>(d) y = Cast<to = 1>(p)"),
        (13, 18, "s = Constant<value_floats = [1.0, 2.0, 3.0]>() y = LayerNormalization(x, s)"),
        (17, 18, "y = com.microsoft.Gelu(x)"),
        (20, 13, "y = Gelu(x)"),
        (18, 13, "a = Constant<value_ints = [1]>() y = ReduceMax(x, a)"),
    ],
)
def test_an_op_keeps_the_meaning_that_it_has_in_its_functions_opset(inner, outer, body, tmp_path):
    alone = parsed(inner, f"g (float[2, 4, 3] x) => (y) {{ {body} }}")
    alone.opset_import.add(domain="com.microsoft", version=1)
    own = "ReduceMin<axes = [0]>(t)" if outer < 18 else "ReduceMin(t, axes)"
    graph = f"g (float[2, 4, 3] x) => (y, w) <int64[1] axes = {{0}}> {{ y = pkg.F(x) t = pkg.F(x) w = {own} }}"
    proto = opened(tmp_path, parsed(outer, graph, (inner, f"F (x) => (y) {{ {body} }}"))).proto
    (expected,), (y, w) = run(alone, x=X), run(proto, x=X)
    np.testing.assert_allclose(y, expected, rtol=1e-6)
    np.testing.assert_allclose(w, expected.min(0, keepdims=True), rtol=1e-6)


def test_a_hardmax_that_an_older_onnx_leaves_unconverted_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("onnx.version_converter.convert_version", lambda model, opset: model)
    model = parsed(18, "g (float[2, 4, 3] x) => (y) { y = pkg.F(x) }", (11, "F (x) => (y) { y = Hardmax(x) }"))
    with pytest.raises(InputError, match=r"needs onnx 1\.24"):
        opened(tmp_path, model)


DOUBLING = [(18, f"F{n or ''} (x) => (y) {{ t = pkg.F{n + 1}(x) y = pkg.F{n + 1}(t) }}") for n in range(40)]


@pytest.mark.parametrize(
    ("functions", "message"),
    [
        ([(18, "F (x) => (y) { y = GroupNormalization<num_groups = 2>(x, x, x) }")], "from opset 18 to 21: its scale"),
        ([(6, "F (x) => (y) { [sum] y = Add<broadcast = 1>(x, x) }")], r"'F/sum' \(Add\) cannot be converted"),
        ([(18, "F (x) => (y) { y = pkg.F(x) }")], "the function F calls itself"),
        ([(18, "F () => (y) { y = Constant<value_int = 1>() }")], "has more inputs or outputs than the function F"),
        (DOUBLING, "limit of 1,000,000 nodes"),
    ],
)
def test_functions_that_cannot_be_inlined_are_refused(functions, message, tmp_path):
    with pytest.raises(InputError, match=f"model.onnx: its functions cannot be inlined: .*{message}"):
        opened(tmp_path, parsed(21, "g (float[2] x) => (y) { y = pkg.F(x) }", *functions))


def with_weights(*tensors):
    proto = parsed(21, "g () => (y) { y = Identity(w) }")
    proto.graph.initializer.extend(tensors)
    return proto


def stored_in(path, tensor, **facts):
    path.write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": path.name, **facts}.items():
        tensor.external_data.add(key=key, value=str(value))


@pytest.mark.parametrize("is_external", [False, True])
@pytest.mark.parametrize("name", ["INT2", "UINT2", "INT4", "UINT4", "FLOAT4E2M1", "FLOAT6E2M3", "FLOAT8E5M2", "BOOL"])
def test_packed_weights_are_read_whole(name, is_external, tmp_path):
    weights = (np.arange(21).reshape(3, 7) % 2).astype(helper.tensor_dtype_to_np_dtype(getattr(TensorProto, name)))
    tensor = numpy_helper.from_array(weights, "w")
    packed = tensor.raw_data
    if is_external:
        stored_in(tmp_path / "weights", tensor)
    model = opened(tmp_path, with_weights(tensor))
    model.check_external_data()
    assert model.is_as_saved and b"".join(model.chunks(tensor)) == packed
    np.testing.assert_array_equal(model.array(tensor).astype(int), weights.astype(int))


@pytest.mark.parametrize("facts", [{"length": 0}, {"offset": 4096}, {"location": "absent"}])
def test_an_empty_external_tensor_needs_no_bytes(facts, tmp_path):
    tensor = numpy_helper.from_array(np.zeros((0, 3), np.float32), "w")
    stored_in(tmp_path / "weights", tensor, **facts)
    model = opened(tmp_path, with_weights(tensor))
    model.check_external_data()
    assert model.array(tensor).shape == run(model.self_contained(model.proto))[0].shape == (0, 3)


def test_external_data_that_is_stated_too_short_is_refused(tmp_path):
    tensor = numpy_helper.from_array(X, "w")
    stored_in(tmp_path / "weights", tensor, length=8)
    with pytest.raises(InputError, match="has the length 8, but its shape and type need 96 bytes"):
        opened(tmp_path, with_weights(tensor)).check_external_data()


def sparse(name, indices, dims=(2, 2)):
    values = numpy_helper.from_array(np.float32([3, 5]), name)
    return helper.make_sparse_tensor(values, numpy_helper.from_array(np.int64(indices)), dims)


def test_sparse_tensors_become_dense_wherever_they_are(tmp_path):
    graph = """g (bool c, sparse_tensor(float[2, 2]) w) => (float[2, 2] y) {
        y = If(c) <then_branch = t () => (float[2, 2] u) { u = Add(w, inner) },
                   else_branch = e () => (float[2, 2] v) { k = Constant() v = Add(w, k) }> }"""
    proto = parsed(18, graph)
    then_branch, else_branch = (attribute.g for attribute in proto.graph.node[0].attribute)
    proto.graph.sparse_initializer.append(sparse("w", [0, 3]))
    stored_in(tmp_path / "values", proto.graph.sparse_initializer[0].values)
    then_branch.sparse_initializer.append(sparse("inner", [[0, 1], [1, 1]]))
    else_branch.node[0].attribute.append(helper.make_attribute("sparse_value", sparse("", [1, 2])))
    model = opened(tmp_path, proto)
    onnx.checker.check_model(model.proto, full_check=True)
    assert not model.is_as_saved and len(list(tensors_within(model.proto.graph))) == 3
    assert run(model.proto, c=np.array(True))[0].tolist() == [[3, 3], [0, 10]]
    assert run(model.proto, c=np.array(False))[0].tolist() == [[3, 3], [5, 5]]


@pytest.mark.parametrize(
    ("tensor", "message"),
    [
        (sparse("w", [0, 4]), "'w' is damaged"),
        (sparse("w", [-1, 0]), "negative index"),
        (sparse("w", [0]), "2 values, and indices for 1"),
        (sparse("w", [0, 1], (1 << 20, 1 << 20)), "the limit is 1,024 MB"),
    ],
)
def test_a_damaged_or_huge_sparse_tensor_is_refused(tensor, message, tmp_path):
    proto = with_weights()
    proto.graph.sparse_initializer.append(tensor)
    with pytest.raises(InputError, match=message):
        opened(tmp_path, proto)
