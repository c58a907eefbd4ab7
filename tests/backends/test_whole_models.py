"""What users' whole models need of the adapters: many outputs, shared caches, custom ops, and a CPU for some nodes."""

import io
import tracemalloc
from dataclasses import replace

import numpy as np
import onnx
import onnx.parser
import pytest

from backends import worker
from backends.adapters._ort_caches import nodes_of, shared_buffers
from backends.adapters._ort_log import placements
from backends.listed import listed_build
from backends.process import Backend
from backends.specs import resolve
from generators.errors import InputError
from tests.backends.support import installed, started
from tests.backends.test_devices import adapter_of  # noqa: F401

X = np.float32([1, -2, 0])
BFLOAT16_BITS = (X.view(np.uint32) >> 16).astype(np.uint16)


def parsed(text, more_outputs=(), opset=21):
    header = f'<ir_version: 10, opset_import: ["": {opset}, "com.microsoft": 1, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in more_outputs)
    return model.SerializeToString()


@pytest.fixture(scope="module")
def backends():
    with Backend(resolve("ort-default"), 60) as ort, Backend(resolve("openvino-default"), 60) as openvino:
        yield {"ort": ort, "openvino": openvino}


def described(arrays):
    return [(array.dtype, array.shape, array.tolist()) for array in arrays]


@pytest.mark.parametrize("runtime", ["ort", "openvino"])
def test_each_inner_value_comes_back_in_the_graphs_order(backends, runtime, tmp_path):
    nodes = """same = Identity(x)  n = Neg(x)  twin = Neg(x)  alias = Identity(n)  half = Cast<to=10>(x)
        brain = Cast<to=16>(x)  truth = Cast<to=9>(x)  whole = Cast<to=7>(x)  size = Size(x)
        zero = Constant<value_ints=[0]>()  none = Slice(x, zero, zero)  no_brain = Cast<to=16>(none)
        y = Add(n, twin)"""
    expected = [
        *[("twin", -X), ("n", -X), ("alias", -X), ("n", -X), ("same", X), ("x", X), ("half", X.astype(np.float16))],
        *[("brain", BFLOAT16_BITS), ("truth", X != 0), ("whole", X.astype(np.int64)), ("size", np.array(3, np.int64))],
        *[("none", X[:0]), ("no_brain", BFLOAT16_BITS[:0]), ("zero", np.zeros(1, np.int64))],
    ]
    path = tmp_path / "model.onnx"
    path.write_bytes(parsed(f"g (float[n] x) => (float[n] y) {{ {nodes} }}", [name for name, _ in expected]))
    outcome = backends[runtime].run(b"", [{"x": X}] * 2, file=str(path), whole=True)
    assert (outcome.status, outcome.message, outcome.on_cpu) == ("ran", "", ())
    assert [*map(described, outcome.outputs)] == [described([-2 * X, *(value for _, value in expected)])] * 2


@pytest.mark.parametrize(
    ("runtime", "to", "expected"), [("ort", 26, np.int8([1, -2, 0])), ("openvino", 23, np.uint8([0b0010, 0b1100, 0]))]
)
def test_int2_and_float4_come_back_one_to_a_byte(backends, runtime, to, expected):
    model = parsed(f"g (float[n] x) => (float[n] y) {{ narrow = Cast<to={to}>(x)  y = Neg(x) }}", ["narrow"], opset=25)
    outcome = backends[runtime].run(model, [{"x": X}], whole=True)
    assert described(outcome.outputs[0]) == described([-X, expected])


def test_openvino_does_not_ignore_an_overridden_initializer_of_a_file(backends, tmp_path):
    path = tmp_path / "model.onnx"
    path.write_bytes(parsed("g (float[3] x, float[3] w = {1, 1, 1}) => (float[3] y) { y = Add(x, w) }"))
    outcome = backends["openvino"].run(b"", [{"x": X, "w": X}], file=str(path), whole=True)
    assert (outcome.status, "overridden" in outcome.message) == ("unsupported", True)


SPARSE = """com.microsoft.SparseAttention<num_heads=1, kv_num_heads=1, sparse_block_size=16>
    (q, k, k, {0}, {1}, rows, columns, length, length)"""
TOKEN, CACHE = np.ones((1, 1, 16), np.float32), np.full((1, 1, 16, 16), 3, np.float32)


def test_every_layer_of_a_graph_updates_its_cache_in_place(backends):
    """SparseAttention fails unless past and present are one buffer. The second layer is in a local function."""
    caches = {name: ", ".join(f"float[1,1,16,16] {name}{n}" for n in range(4)) for name in ("past", "present")}
    model = parsed(f"""g (float[1,1,16] k, {caches["past"]}) => (float[1,1,16] y, {caches["present"]})
        <int32[1,2] rows = {{0, 1}}, int32[1,1] columns = {{0}}, int32[1] length = {{2}}> {{
            q = Sub(k, k)
            h, present0, present1 = {SPARSE.format("past0", "past1")}
            y, present2, present3 = local.Layer(q, h, past2, past3, rows, columns, length)
        }}
        <domain: "local", opset_import: ["com.microsoft": 1]> Layer (q, k, a, b, rows, columns, length) => (o, c, d) {{
            o, c, d = {SPARSE.format("a", "b")}
        }}""")
    outcome = backends["ort"].run(model, [{"k": TOKEN} | {f"past{n}": CACHE for n in range(4)}], whole=True)
    assert outcome.status == "ran", outcome.message
    y, *presents = outcome.outputs[0]
    np.testing.assert_allclose(y, 2.5, rtol=1e-5)  # A query of zeros takes the mean of the cache and the new token.
    np.testing.assert_allclose([one[0, 0, :3, 0] for one in presents], [[3, 1, 3]] * 2 + [[3, 2, 3]] * 2, rtol=1e-5)


def test_a_cache_that_is_an_inner_value_is_left_to_the_runtime(backends):
    model = parsed("""g (float[1,1,16] k, float[1,1,16,16] past) => (float[1,1,16] y, float[1,1,16,16] present)
        <int32[1] length = {1}> {
            q = Sub(k, k)  keys = Neg(past)  values = Abs(past)
            y, unused, inner = com.microsoft.DecoderMaskedMultiHeadAttention<num_heads=1, past_present_share_buffer=1>
                (q, k, k, , , keys, values, length)
            present = Neg(inner)
        }""")
    outcome = backends["ort"].run(model, [{"k": TOKEN, "past": CACHE}], whole=True)
    assert outcome.status == "ran", outcome.message
    np.testing.assert_allclose(outcome.outputs[0][0], 2, rtol=1e-5)


@pytest.mark.parametrize(("share", "expected"), [(1, {"present": "past"}), (0, {})])
def test_a_functions_attribute_can_ask_for_a_shared_buffer(share, expected):
    model = parsed(f"""g (float x, float past) => (float present) {{ present = local.Layer<share={share}>(x, past) }}
        <domain: "local", opset_import: ["com.microsoft": 1]> Layer <share> (x, a) => (b) {{
            y, b = com.microsoft.Attention<past_present_share_buffer: int = @share>(x, x, x, , a)
        }}""")
    assert shared_buffers(nodes_of(model)) == expected


@pytest.mark.parametrize("name", ["ort-webgpu", "ort-webnn"])
def test_a_whole_model_may_leave_some_nodes_to_the_cpu(name):
    graph, feeds = "g (float[n,2] x) => (float[n,2] y)", [{"x": np.float32([[1, -2], [0, 4]])}]
    mixed = parsed(graph + '{ r = Relu(x)  ["größe (1)"] d = Det(x)  y = Mul(r, d) }')
    with started(installed(name)) as backend:
        assert backend.run(mixed, feeds).status == "unsupported"
        outcome = backend.run(mixed, feeds * 2, whole=True)
        assert (outcome.status, outcome.on_cpu) == ("ran", ("größe (1) (Det)",))
        np.testing.assert_allclose(outcome.outputs[1][0], [[4, 0], [0, 16]], rtol=1e-5)
        outcome = backend.run(parsed("g (float[n,2] x) => (float y) { y = Det(x) }"), feeds, whole=True)
        assert (outcome.status, outcome.message) == ("unsupported", "the provider takes no node of this model")


def test_the_log_of_the_installed_ort_tells_where_nodes_are(adapter_of):  # noqa: F811
    adapter = adapter_of(resolve("ort"))
    _, log = adapter.with_log(lambda: adapter._session(adapter.IDENTITY, log_level=0))
    assert placements(log) == {"CPUExecutionProvider": []}


def test_a_users_adapter_gets_a_whole_model_like_any_other(tmp_path):
    (tmp_path / "mine.py").write_text("def load(model): return lambda inputs: [inputs['x'] * len(model)]", "utf-8")
    with Backend(resolve(str(tmp_path / "mine.py")), 60) as backend:
        assert backend.run(b"12", [{"x": X}], whole=True).outputs[0][0].tolist() == [2, -4, 0]


@pytest.fixture
def with_library(tmp_path, monkeypatch):
    def with_library(kind):
        (tmp_path / "opconform.toml").write_text(f'[backends.mine]\nkind = "{kind}"\ncustom_ops = "ops.so"', "utf-8")
        monkeypatch.setenv("OPCONFORM_CONFIG", str(tmp_path / "opconform.toml"))
        return resolve("mine")

    (tmp_path / "ops.so").write_text("not a library", encoding="utf-8")
    return with_library


@pytest.mark.parametrize(("kind", "runtime"), [("ort-default", "ONNX Runtime"), ("openvino", "OpenVINO")])
def test_a_library_that_is_damaged_or_missing_is_named(with_library, tmp_path, kind, runtime):
    with Backend(with_library(kind), 60) as backend, pytest.raises(InputError, match=f"{runtime} cannot load ops.so: "):
        backend.run(b"", [])
    (tmp_path / "ops.so").unlink()
    with pytest.raises(InputError, match=r"ops\.so, which is not a file"):
        with_library(kind)
    assert resolve("ort").name == "ort"


@pytest.mark.parametrize("file", ["ort.py", "ort_segment.py"])
def test_each_session_of_ort_gets_the_library(with_library, adapter_of, monkeypatch, tmp_path, file):  # noqa: F811
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    registered = []
    monkeypatch.setattr(ort.SessionOptions, "register_custom_ops_library", lambda _, path: registered.append(path))
    spec = with_library("ort")
    adapter = adapter_of(replace(spec, adapter=spec.adapter.with_name(file)))
    registered.clear()
    adapter._load_graph(parsed("g (float[n] x) => (float[n] y) { y = Neg(x) }"), whole=True)
    assert registered == [str(tmp_path / "ops.so")]
    assert "custom_ops" not in listed_build(spec).settings


def test_a_frame_holds_any_layout_and_is_copied_once_each_way():
    large = np.arange(1 << 20, dtype=np.float32)
    odd = [large[:6].reshape(2, 3).T, np.array(True), np.zeros((0, 2), "f2"), np.array(["é"], object), large[:6:2]]
    assert described(worker.unpack(io.BytesIO(worker.pack({}, odd)))[1]) == described(odd)
    tracemalloc.start()
    try:
        frame = worker.pack({}, [large])
        packing = tracemalloc.get_traced_memory()[1]
        [array] = worker.unpack(io.BytesIO(frame))[1]
        both = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert (round(packing / large.nbytes), round(both / large.nbytes), array.flags.writeable) == (1, 2, True)
    with pytest.raises(EOFError):
        worker.unpack(io.BytesIO(frame[:-1]))


def test_a_damaged_frame_cannot_fill_an_array_of_objects_with_addresses():
    frame = worker.pack({}, [np.ones(1, "<u8")]).replace(b'"<u8"', b'"|O" ')
    with pytest.raises(ValueError, match="objects"):
        worker.unpack(io.BytesIO(frame))
