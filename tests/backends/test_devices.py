"""Devices other than the CPU. The real runtimes run behind stand-ins that play a GPU's or an NPU's part."""

import sys
from dataclasses import replace
from types import SimpleNamespace

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import TensorProto as T

from backends.config import read_config
from backends.process import Backend
from backends.worker import import_adapter
from conformance.check.verdict import Checker
from generators.case import Case, Input
from generators.errors import InputError
from tests.backends.support import installed, model_of, started
from tests.planted import Planted

CUDA = 'provider = "CUDAExecutionProvider"'
TF32 = "float32 products in TF32"
GELU = model_of("Gelu", {"x": (T.FLOAT, [2])}, {"y": T.FLOAT})


@pytest.fixture
def spec_of(tmp_path):
    def spec_of(kind, *lines):
        path = tmp_path / "opconform.toml"
        path.write_text("\n".join(["[backends.mine]", f'kind = "{kind}"', *lines]), encoding="utf-8")
        return read_config(path)["mine"]

    return spec_of


@pytest.fixture
def adapter_of(monkeypatch):
    """A fresh copy of a backend's adapter, in this process, with a stand-in for a part of its runtime."""

    def adapter_of(spec, **replaced):
        for name in ("CI", "ORT_DISABLE_TELEMETRY", "OPENVINO_TELEMETRY_OPTOUT"):  # which importing sets for good
            monkeypatch.setenv(name, "1")
        adapter = import_adapter(str(spec.adapter), {})
        vars(adapter).update(replaced)
        adapter.configure(spec.settings)
        return adapter

    yield adapter_of
    for name in [name for name in sys.modules if name.startswith("opconform_adapters")]:
        del sys.modules[name]


@pytest.fixture
def cuda(monkeypatch):
    """Gives ONNX Runtime a CUDA provider whose memory is the host's. Its kernel adds 1 to its cache, in place."""
    monkeypatch.setenv("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime as ort

    gpu = SimpleNamespace(options=[], memory={}, error=None, bound=None)
    on_host = ort.OrtValue.ortvalue_from_numpy

    def from_numpy(array, device="cpu", number=0):
        value = on_host(array)
        if device != "cpu":
            gpu.memory[value.data_ptr()] = array, (device, number)
        return value

    class Binding:
        def __init__(self):
            self.addresses, self.types, self.outputs = {}, {}, {}

        def bind_input(self, name, device, number, element_type, shape, address):
            assert gpu.memory[address][1] == (device, number) and gpu.memory[address][0].shape == shape
            self.addresses[name], self.types[name] = address, element_type

        def bind_ortvalue_input(self, name, value):
            self.addresses[name], self.types[name] = value.data_ptr(), value.element_type()

        def bind_output(self, name, *where):
            self.outputs[name] = on_host(np.zeros(1, np.float32))
            if where:
                self.bind_input(name, *where)

        def bind_ortvalue_output(self, name, value):
            self.outputs[name] = value
            self.bind_ortvalue_input(name, value)

        def get_outputs(self):
            return list(self.outputs.values())

    class Session:
        def __init__(self, model, options=None, providers=None, **_):
            gpu.options.append(providers[0][1])
            self.graph = onnx.load_from_string(model).graph

        def _described(self, values):
            names = (T.DataType.Name(value.type.tensor_type.elem_type).lower() for value in values)
            return [SimpleNamespace(name=value.name, type=f"tensor({name})") for value, name in zip(values, names)]

        def get_inputs(self):
            return self._described(self.graph.input)

        def get_outputs(self):
            return self._described(self.graph.output)

        def run(self, *_):
            raise RuntimeError(gpu.error or "the output must be bound beforehand")

        def run_with_iobinding(self, binding):
            address = binding.addresses["past"]
            if address not in gpu.memory or binding.addresses.get("present") != address:
                raise RuntimeError("past and present must be one buffer on the device")
            gpu.bound = binding.types["past"], binding.types["present"], gpu.memory[address][1]
            gpu.memory[address][0][...] += 1

        get_providers = staticmethod(lambda: ["CUDAExecutionProvider", "CPUExecutionProvider"])
        get_overridable_initializers = disable_fallback = staticmethod(list)
        io_binding = Binding

    monkeypatch.setattr(ort, "InferenceSession", Session)
    monkeypatch.setattr(ort, "get_available_providers", Session.get_providers)
    monkeypatch.setattr(ort.OrtValue, "ortvalue_from_numpy", from_numpy)
    return gpu


@pytest.mark.parametrize(
    ("kind", "line", "option", "trades"),
    [
        ("ort", "", "0", False),
        ("ort", "provider_options.device_id = 1", "0", False),
        ("ort", "provider_options.use_tf32 = true", "1", True),
        ("ort-default", "", None, True),
        ("ort-default", "provider_options.use_tf32 = 0", "0", False),
    ],
)
def test_tf32_is_off_or_else_stated(cuda, spec_of, adapter_of, kind, line, option, trades):
    adapter = adapter_of(spec_of(kind, CUDA, line))
    adapter.load(GELU)
    assert cuda.options[-1].get("use_tf32") == option
    assert (TF32 in adapter._trades()["*"]) == trades


@pytest.mark.parametrize(("lines", "events"), [([CUDA], ["preloaded", "session"]), ([], [])])
def test_cudas_libraries_are_loaded_from_their_wheels_before_the_provider(
    cuda, spec_of, adapter_of, monkeypatch, lines, events
):
    monkeypatch.setattr("onnxruntime.preload_dlls", lambda: cuda.options.append("preloaded"))
    adapter_of(spec_of("ort", *lines))
    assert [one if one == "preloaded" else "session" for one in cuda.options] == events


def with_bits(array, bits):
    return (array.view(np.uint32) & np.uint32(2**32 - 2 ** (24 - bits))).view(np.float32)


@pytest.mark.parametrize("terms", [8, 512])
@pytest.mark.parametrize(
    ("bits", "trades", "verdict"), [(11, [], "mismatch"), (11, [TF32], "pass"), (8, [TF32], "mismatch")]
)
def test_the_envelope_of_tf32_admits_its_bits_and_no_fewer(terms, bits, trades, verdict):
    A, B = np.abs(np.random.default_rng(0).standard_normal((2, 4, terms), np.float32))
    backend = Planted(lambda case: [with_bits(case["A"], bits) @ with_bits(case["B"], bits)])
    backend.trades = {"*": trades}
    result = Checker(backend).check([Case("FusedMatMul", {}, (Input("A", A), Input("B", B.T.copy())), ("Y",))])
    assert result.verdict == verdict
    assert (result.reading == TF32) == (verdict == "pass")


@pytest.mark.parametrize(
    ("op", "slot", "onnx_type", "dtype"),
    [
        ("PagedAttention", 3, T.FLOAT16, np.float16),
        ("PagedAttention", 3, T.BFLOAT16, np.uint16),
        ("PagedAttention", 3, T.FLOAT8E4M3FN, np.uint8),
        ("ConvStateReplay", 2, T.FLOAT, np.float32),
        ("GatedDeltaNetStateReplay", 2, T.FLOAT, np.float32),
    ],
)
def test_what_is_updated_in_place_is_one_buffer_on_the_device(cuda, spec_of, adapter_of, op, slot, onnx_type, dtype):
    feeds = {f"other{n}": np.zeros(1, np.float32) for n in range(slot)} | {"past": np.array([[1, 2]], dtype)}
    inputs = {name: (T.FLOAT, [1]) for name in feeds} | {"past": (onnx_type, [1, 2])}
    model = model_of(op, inputs, {**({"output": T.FLOAT} if op == "PagedAttention" else {}), "present": onnx_type})
    run = adapter_of(spec_of("ort", CUDA, "provider_options.device_id = 1")).load(model)
    for _ in range(2):  # the caller's array is left as it was
        assert run(feeds)[-1].tolist() == [[2, 3]]
    assert cuda.bound == (onnx_type, onnx_type, ("cuda", 1))


def test_ort_takes_the_address_of_bits_for_a_type_that_numpy_lacks(adapter_of, spec_of):
    """The same calls on the real runtime, which takes any spelling of the host for a device."""
    adapter = adapter_of(spec_of("ort"))
    session = adapter._session(model_of("Identity", {"x": (T.BFLOAT16, [2])}, {"y": T.BFLOAT16}, domain=""))
    host = type("Host", (str,), {"__ne__": lambda *_: True})("cpu")
    bits = np.array([1.5, -3], ml_dtypes.bfloat16).view(np.uint16)
    [y] = adapter.run_bound(
        session, {"x": bits}, dict.fromkeys("xy", "tensor(bfloat16)"), {"y": "x"}, adapter.Device(host)
    )
    assert (y.dtype, y.tolist()) == (np.uint16, bits.tolist())


def test_webgpu_updates_a_buffer_of_its_own_in_place(tmp_path):
    """The released plugin has neither replay op, so an attention is bound as they are."""
    spec, adapter = installed("ort-webgpu"), tmp_path / "adapter.py"
    as_a_replay = 'REPLAY_SLOTS["GroupQueryAttention"] = {3: 1, 4: 2}'
    adapter.write_text(spec.adapter.read_text(encoding="utf-8") + as_a_replay, encoding="utf-8")
    token, cache = np.ones((1, 1, 8), np.float32), np.full((1, 1, 4, 8), 3, np.float32)
    feeds = {"query": 0 * token, "key": token, "value": token, "past_key": cache, "past_value": cache}
    feeds |= {"lengths": np.int32([1]), "total": np.int32([2])}
    inputs = {name: (T.FLOAT if array.dtype.kind == "f" else T.INT32, array.shape) for name, array in feeds.items()}
    outputs = dict.fromkeys(["output", "present_key", "present_value"], T.FLOAT)
    model = model_of("GroupQueryAttention", inputs, outputs, num_heads=1, kv_num_heads=1)
    with started(replace(spec, adapter=adapter)) as backend:
        outcome = backend.run(model, [feeds])
    assert outcome.status == "ran", outcome.message
    output, _, present_value = outcome.outputs[0]
    assert output.tolist() == [[[2] * 8]]
    assert present_value[0, 0, :, 0].tolist() == [3, 1, 3, 3]


@pytest.mark.parametrize(
    ("message", "is_limit"),
    [
        ("QMoE int weight-only quantization requires hidden_size to be a multiple of 64", True),
        ("rotary_embedding must be 32, 64 or 128 for rotary attention", True),
        ("GatherBlockQuantized CUDA requires quantize_axis to be the last axis.", True),
        ("MatMulPacked BF16 requires compute capability 8.0 or higher", True),
        ("CUDA failure 700: an illegal memory access was encountered", False),
        ("key_cache and key_cache_out must be the same buffer", False),  # which would be the adapter's slip
        ("Input 'query' hidden size must be a multiple of num_heads. Got 7", False),
    ],
)
def test_a_limit_that_cuda_states_is_a_refusal_there_alone(cuda, spec_of, adapter_of, message, is_limit):
    cuda.error = message
    for lines, is_refusal in (([CUDA], is_limit), ([], False)):
        with pytest.raises(RuntimeError) as raised:
            adapter_of(spec_of("ort", *lines), _execution=lambda *_: "").load(GELU)({})
        assert (isinstance(raised.value, NotImplementedError), str(raised.value)) == (is_refusal, message)


class Core:
    """OpenVINO on a machine with a GPU and an NPU. As in the real one, a device refuses what it does not list."""

    available_devices = ("CPU", "GPU", "NPU")

    def __init__(self):
        quantizing = {"INFERENCE_PRECISION_HINT": "f16", "DYNAMIC_QUANTIZATION_GROUP_SIZE": "32"}
        self.settings = {
            "CPU": {**quantizing, "KV_CACHE_PRECISION": "uint8", "NUM_STREAMS": "1"},
            "GPU": {**quantizing},
            "NPU": {"INFERENCE_PRECISION_HINT": "f16", "NPU_TURBO": "NO"},
            "AUTO": {"ENABLE_STARTUP_FALLBACK": "YES"},
            "HETERO": {},
        }

    def get_property(self, device, name):
        own = self.settings[device.partition(".")[0]]
        return {**own, "SUPPORTED_PROPERTIES": list(own), "AVAILABLE_DEVICES": ["0"]}[name]

    def set_property(self, device, properties):
        own = self.settings[device.partition(":")[0].partition(".")[0]]
        if properties.keys() - own.keys() or (device == "NPU" and "f32" in properties.values()):
            raise RuntimeError(f"{device} refuses {properties}")
        own.update(properties)

    def compile_model(self, graph, device, properties):
        self.set_property(device, properties)
        return SimpleNamespace(create_infer_request=object)

    read_model = staticmethod(bytes)


@pytest.mark.parametrize(
    ("device", "pinned", "in_float16"),
    [
        ("NPU", [], True),
        ("GPU.1", ["GPU"], False),
        ("HETERO:GPU.1,CPU", ["CPU", "GPU"], False),
        ("AUTO:NPU,CPU", ["CPU"], True),
        ("AUTO", ["CPU", "GPU"], True),
        ("AUTO:-NPU", ["CPU", "GPU"], False),
    ],
)
def test_each_device_that_may_compute_is_pinned_as_far_as_it_can_be(spec_of, adapter_of, device, pinned, in_float16):
    core = Core()
    adapter = adapter_of(spec_of("openvino", f'device = "{device}"'), core=core)
    adapter.load(GELU)
    assert [name for name, own in core.settings.items() if own.get("INFERENCE_PRECISION_HINT") == "f32"] == pinned
    assert (core.settings["AUTO"]["ENABLE_STARTUP_FALLBACK"] == "NO") == device.startswith("AUTO")
    trades = adapter._trades()["*"]
    assert ("float16 in place of float32" in trades) == in_float16
    assert not [trade for trade in trades if "8 bits" in trade]


def test_a_property_goes_to_the_devices_that_have_it(spec_of, adapter_of):
    core, properties = Core(), "properties = { NPU_TURBO = true, NUM_STREAMS = 2 }"
    adapter = adapter_of(spec_of("openvino-default", 'device = "HETERO:NPU,CPU"', properties), core=core)
    adapter.load(GELU)
    assert (core.settings["NPU"]["NPU_TURBO"], core.settings["CPU"]["NUM_STREAMS"]) == ("YES", "2")
    assert {"a cache of 8 bits", "activations quantized to 8 bits in groups"} <= set(adapter._trades()["*"])


@pytest.mark.parametrize("device", ["AUTO:CPU", "HETERO:CPU"])
def test_a_virtual_device_on_the_real_cpu_is_the_cpu(spec_of, device):
    spec = spec_of("openvino", f'device = "{device}"')
    with Backend(spec, 120) as virtual, Backend(spec_of("openvino"), 120) as plain:
        feeds = [{"x": np.float32([1, -1])}]
        outcome = virtual.run(GELU, feeds)
        assert outcome.status == "ran", outcome.message
        assert outcome.outputs[0][0].tolist() == plain.run(GELU, feeds).outputs[0][0].tolist()
        assert (spec.kind, virtual.trades) == ("openvino", plain.trades)


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        (['device = "AUTO:ABACUS"'], "ABACUS"),
        (['device = "HETERO"'], "HETERO needs its devices"),
        (['device = "HETERO:CPU"', "properties.NO_SUCH = 1"], "NO_SUCH"),
    ],
)
def test_a_virtual_device_that_cannot_run_fails_before_any_case(spec_of, lines, message):
    with pytest.raises(InputError, match=message):
        _ = Backend(spec_of("openvino", *lines), 60).version


@pytest.mark.parametrize(
    ("device", "kind"),
    [("AUTO:GPU.1,CPU", "openvino-gpu-cpu"), ("BATCH:GPU(4)", "openvino-gpu"), ("AUTO:-CPU", "openvino-auto")],
)
def test_known_findings_name_the_devices_behind_a_virtual_one(spec_of, device, kind):
    assert spec_of("openvino", f'device = "{device}"').kind == kind
