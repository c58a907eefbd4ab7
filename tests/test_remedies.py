"""Remedies: they mend real faults through the adapters, and their lines do the same in a user's own script."""

from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import numpy_helper

from backends.process import Backend
from backends.specs import resolve
from conformance.compare.remedies import remedies
from conformance.model_file import open_model

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "local": 1]>'
RNG = np.random.default_rng(0)
# Two large channels, whose weights are zero, set the step of int8 activations and drown all the others.
OUTLIERS = RNG.standard_normal((4, 64), np.float32)
OUTLIERS[:, ::32] = 400
CODES = RNG.integers(-7, 8, (64, 16))
CODES[::32] = 0
PRODUCT = OUTLIERS @ CODES
NBITS = "com.microsoft.MatMulNBits<K=64, N=16, bits=4, block_size=32, accuracy_level=4>(x, w, s)"
NIBBLES = (CODES.T + 8).astype(np.uint8).reshape(16, 2, 32)
NBITS_WEIGHTS = {"w": NIBBLES[..., ::2] | NIBBLES[..., 1::2] << 4, "s": np.ones(32, np.float32)}
PRODUCT_GRAPH = "g (float[4,64] x) => (float[4,16] y)"
PLAIN_ADAPTER = """
import onnxruntime
def load(model):
    session = onnxruntime.InferenceSession(model)
    return lambda inputs: session.run(None, inputs)
"""


@pytest.fixture(autouse=True)
def _no_telemetry(monkeypatch):
    for name in ("CI", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):
        monkeypatch.setenv(name, "1")


@pytest.fixture
def saved(tmp_path):
    """A user's file, and a copy of it whose functions are inlined and whose weights are external data."""

    def saved(text, weights=None):
        proto = onnx.parser.parse_model(HEADER + text)
        proto.graph.initializer.extend(numpy_helper.from_array(one, name) for name, one in (weights or {}).items())
        path, copy = tmp_path / "model.onnx", tmp_path / "copy" / "model.onnx"
        copy.parent.mkdir()
        onnx.save(proto, path)
        onnx.save(open_model(path).proto, copy, save_as_external_data=True, size_threshold=256)
        return path, open_model(copy)

    return saved


def distance(outputs, expected):
    return max(float(np.linalg.norm(got[0] - one) / np.linalg.norm(one)) for got, one in zip(outputs, expected))


def mending(spec, path, model, input_sets, expected):
    """The remedies after which a model that is wrong on this backend is right."""

    def error_on(backend, file):
        outcome = backend.run(b"", input_sets, file=str(file), whole=True)
        if outcome.status == "ran" and distance(outcome.outputs, expected) < 1e-4:
            return distance(outcome.outputs, expected)
        return None

    with Backend(spec, 60) as backend:
        if error_on(backend, path) is not None:
            pytest.skip("the runtime computes this model exactly on this processor")
        return remedies(backend, path, model, [], error_on)


def pasted_into_ort(line, path, optimized=""):
    import onnxruntime

    script = {"onnxruntime": onnxruntime, "options": onnxruntime.SessionOptions(), "model": onnx.load(path)}
    script["options"].log_severity_level = 4
    script["options"].optimized_model_filepath = str(optimized)
    exec(line, script)
    return onnxruntime.InferenceSession(script["model"].SerializeToString(), script["options"])


def assert_line_mends(remedy, path, input_sets, expected):
    session = pasted_into_ort(remedy.text, path)
    assert "\n" not in remedy.text
    assert distance([session.run(None, inputs) for inputs in input_sets], expected) < 1e-4


def test_no_memory_reuse_mends_a_symbol_that_stands_for_two_sizes(saved):
    path, model = saved("""g (float[n] x, float[p] past) => (float[m] y) <float[n] a, float[n] b, float[n] c> {
        a = Sin(x)  s = ReduceSum(a)  b = Concat<axis=0>(past, x)  t = Mul(s, s)  c = Add(b, t)  y = Neg(c)
    }""")
    x = np.float32([1, 2])
    input_sets = [{"x": x, "past": np.ones(size, np.float32)} for size in (0, 3)]
    expected = [-(np.concatenate([one["past"], x]) + np.sin(x).sum() ** 2) for one in input_sets]
    [remedy] = mending(resolve("ort-default"), path, model, input_sets, expected)
    assert remedy.text.endswith("# no memory reuse")
    assert_line_mends(remedy, path, input_sets, expected)


@pytest.mark.parametrize(
    "body",
    [
        f"{{ y = {NBITS} }}",
        f"""<bool yes = {{1}}> {{ y = If(yes) <then_branch = t () => (float[4,16] a) {{ a = {NBITS} }},
            else_branch = e () => (float[4,16] b) {{ b = {NBITS} }}> }}""",
        f"""{{ y = local.Head(x, w, s) }}
            <domain: "local", opset_import: ["com.microsoft": 1]> Head (x, w, s) => (y) {{ y = {NBITS} }}""",
    ],
    ids=["in the graph", "in a branch", "in a function"],
)
def test_another_accuracy_level_mends_outliers(saved, body):
    path, model = saved(PRODUCT_GRAPH + body, NBITS_WEIGHTS)
    before = model.proto.SerializeToString(), sorted(model.path.parent.iterdir())
    [remedy] = mending(resolve("ort"), path, model, [{"x": OUTLIERS}], [PRODUCT])
    assert "accuracy_level" in remedy.text
    assert_line_mends(remedy, path, [{"x": OUTLIERS}], [PRODUCT])
    assert (model.proto.SerializeToString(), sorted(model.path.parent.iterdir())) == before


def test_an_adapter_file_gets_the_edited_model_with_its_weights(saved, tmp_path):
    (tmp_path / "mine.py").write_text(PLAIN_ADAPTER, encoding="utf-8")
    path, model = saved(f"{PRODUCT_GRAPH} {{ y = {NBITS} }}", NBITS_WEIGHTS)
    assert model.proto.graph.initializer[0].external_data
    [remedy] = mending(resolve(str(tmp_path / "mine.py")), path, model, [{"x": OUTLIERS}], [PRODUCT])
    assert "accuracy_level" in remedy.text


DEQUANTIZED = "d = DequantizeLinear<axis=0, block_size=32>(codes, steps)  q = MatMul(x, d)"
DEQUANTIZED_WEIGHTS = {"codes": CODES.astype(ml_dtypes.int4), "steps": np.ones((2, 16), np.float32)}


def test_the_mildest_setting_comes_first_for_weights_that_the_optimiser_fuses(saved):
    path, model = saved(f"{PRODUCT_GRAPH} {{ {DEQUANTIZED}  y = Neg(q) }}", DEQUANTIZED_WEIGHTS)
    found = mending(resolve("ort-default"), path, model, [{"x": OUTLIERS}], [-PRODUCT])
    assert ["qdq_matmulnbits" in found[0].text, "ORT_ENABLE_BASIC" in found[1].text, len(found)] == [True, True, 2]
    for remedy in found:
        assert_line_mends(remedy, path, [{"x": OUTLIERS}], [-PRODUCT])


def test_two_causes_need_a_combination(saved):
    text = f"{PRODUCT_GRAPH} {{ {DEQUANTIZED}  p = {NBITS}  n = Neg(q)  y = Sub(p, n) }}"
    path, model = saved(text, DEQUANTIZED_WEIGHTS | NBITS_WEIGHTS)
    [remedy] = mending(resolve("ort-default"), path, model, [{"x": OUTLIERS}], [2 * PRODUCT])
    assert remedy.text.endswith("# no dynamic quantization of activations, accuracy_level 1 (float32) on MatMulNBits")
    assert_line_mends(remedy, path, [{"x": OUTLIERS}], [2 * PRODUCT])


def test_unsigned_weights_mend_saturation(saved):
    text = "g (uint8[4,64] x) => (int32[4,16] y) { y = MatMulInteger(x, w) }"
    path, model = saved(text, {"w": np.full((64, 16), 127, np.int8)})
    input_sets, expected = [{"x": np.full((4, 64), 255, np.uint8)}], [np.full((4, 16), 64 * 255 * 127)]
    [remedy] = mending(resolve("ort"), path, model, input_sets, expected)
    assert "x64quantprecision" in remedy.text
    assert_line_mends(remedy, path, input_sets, expected)


def offered(spec, path, model, passes=(), observe=lambda backend: None):
    """By its comment, each remedy that is tried if all of them help, with what `observe` saw of its backend."""
    seen = []

    def error_on(changed, file):
        seen.append(observe(changed))
        return 0.0

    with Backend(spec, 60) as backend:
        found = remedies(backend, path, model, passes, error_on)
    return {remedy.text.partition("  # ")[2]: (remedy.text, one) for remedy, one in zip(found, seen, strict=True)}


def test_blamed_passes_are_turned_off_in_ort(saved, tmp_path):
    text = "g (float[2,2] x) => (float[2,2] y) { a = MatMul(x, w)  b = Add(a, w)  c = Identity(b)  y = Abs(c) }"
    path, model = saved(text, {"w": np.eye(2, dtype=np.float32)})

    def ops(backend):
        return backend.run(b"", [], file=str(path), observed=True).execution

    found = offered(resolve("ort-default"), path, model, ["EliminateIdentity", "MatMulAddFusion"], ops)
    line, ran = found["without EliminateIdentity and MatMulAddFusion"]
    pasted_into_ort(line, path, tmp_path / "optimized.onnx")
    written = ", ".join(node.op_type for node in onnx.load(tmp_path / "optimized.onnx").graph.node)
    assert ran == written == "MatMul, Add, Identity, Abs"
    assert list(found)[1:] == ["no memory reuse", "one thread"]
    assert found["one thread"][1] == "Gemm, Abs"
    assert pasted_into_ort(found["one thread"][0], path).get_session_options().intra_op_num_threads == 1


def test_openvino_takes_each_line_as_its_adapter_takes_the_setting(saved):
    import openvino

    text = f"""{PRODUCT_GRAPH} <float step = {{4}}, uint8 zero = {{0}}> {{
        a = QuantizeLinear(x, step, zero)  b = DequantizeLinear(a, step, zero)  d = DequantizeLinear(w, step)
        c = MatMul(b, d)  e = Erf(c)  f = Mul(e, c)  g = Exp(f)  y = Add(g, e)
    }}"""
    path, model = saved(text, {"w": CODES.astype(np.int8)})
    spec = resolve("openvino-default")
    given = {"INFERENCE_PRECISION_HINT": "f32", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"}

    def observe(backend):
        return backend.trades["*"], backend.run(b"", [], file=str(path), observed=True).execution, backend.features

    def compiled(comment):
        script = {"config": {}}
        exec(found[comment][0] if comment else "", script)
        return openvino.Core().compile_model(path, "CPU", given | script["config"])

    def layers(comment):
        facts = [op.get_rt_info() for op in compiled(comment).get_runtime_model().get_ordered_ops()]
        return {(one["layerType"].astype(str), one["runtimePrecision"].astype(str)) for one in facts}

    found = offered(replace(spec, settings=spec.settings | {"properties": given}), path, model, observe=observe)
    assert "activations quantized to 8 bits in groups" not in found["no dynamic quantization"][1][0]
    assert compiled("no dynamic quantization").get_property("DYNAMIC_QUANTIZATION_GROUP_SIZE") == 0
    # Without a stream it starts no thread of its own, and computes on the caller's.
    assert compiled("one thread").get_property("INFERENCE_NUM_THREADS") == 0 < compiled("").get_property("NUM_STREAMS")
    assert "Subgraph" not in found["without Snippets"][1][1]
    assert "Subgraph" not in dict(layers("without Snippets"))
    assert ("FullyConnected", "u8") not in layers("without LowPrecision")
    if "avx2" in found["one thread"][1][2]:  # Other processors may not use these passes on this graph.
        assert "Subgraph" in found["one thread"][1][1]
        assert ("FullyConnected", "u8") in layers("")


def test_float32_inference_replaces_a_narrower_precision(saved, monkeypatch):
    """Without bfloat16 in the processor, OpenVINO computes in float32 anyway. So the backend is made to state it."""
    import openvino

    path, model = saved("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    spec = replace(resolve("openvino"), settings={"properties": {"INFERENCE_PRECISION_HINT": "bf16"}})
    monkeypatch.setattr(Backend, "trades", {"*": ["bfloat16 storage"]})
    found = offered(replace(spec, precision="bfloat16"), path, model, observe=lambda backend: backend.spec)
    line, changed = found["float32 inference"]
    script = {}
    exec(line, script)
    assert script["config"] == changed.settings["properties"] == {"INFERENCE_PRECISION_HINT": "f32"}
    assert changed.precision is None
    compiled = openvino.Core().compile_model(path, "CPU", script["config"])
    assert compiled.get_property("INFERENCE_PRECISION_HINT") == openvino.Type.f32


def test_nothing_is_tried_that_cannot_change_anything(saved):
    path, model = saved("g (float[2] x) => (float[2] y) { y = Neg(x) }")
    assert list(offered(resolve("ort"), path, model)) == ["no memory reuse"]
    assert list(offered(resolve("openvino"), path, model)) == ["without Snippets"]


def test_tf32_is_turned_off_and_a_combination_keeps_only_what_it_needs(saved, monkeypatch):
    """A stand-in plays a CUDA backend whose model is right only without TF32 and on one thread."""

    class Unstarted(Backend):
        opens_files = True

    def error_on(changed, file):
        settings = changed.spec.settings
        return 0.5 if (settings["threads"], settings["provider_options"].get("use_tf32")) == (1, 0) else None

    monkeypatch.setattr("conformance.compare.remedies.Backend", Unstarted)
    spec = resolve("ort-default")
    cuda = {"provider": "CUDAExecutionProvider", "provider_options": {"device_id": 1}}
    backend = SimpleNamespace(
        spec=replace(spec, settings=spec.settings | cuda),
        trades={"*": ["float32 products in TF32"]},
        features=frozenset(),
        timeout=1,
    )
    [remedy] = remedies(backend, *saved("g (float[2] x) => (float[2] y) { y = Neg(x) }"), [], error_on)
    script = {"options": SimpleNamespace()}
    exec(remedy.text, script)
    assert script["providers"] == [("CUDAExecutionProvider", {"device_id": 1, "use_tf32": 0})]
    assert (vars(script["options"]), remedy.error) == ({"intra_op_num_threads": 1}, 0.5)
