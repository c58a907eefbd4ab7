"""Whole models against the reference, with faults planted in nodes by their names."""

import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from backends.process import Backend
from backends.specs import resolve
from conformance.cli import main
from conformance.compare.distance import FLOAT32_STEP, gap, precision_of
from tests.test_audit import ENCODER, HEAD, MERGED, audit, save

# ONNX Runtime, on a model in which `spoil(node)` may have named a factor for a node's output, or raised.
SPOILER = """
import numpy as np, onnx, onnxruntime
from onnx import helper, numpy_helper

def spoil(node):
    {}

def load(model):
    model = onnx.load_model_from_string(model)
    for position, node in reversed(list(enumerate(model.graph.node))):
        if factor := spoil(node):
            name, node.output[0] = node.output[0], f"raw{{position}}"
            model.graph.initializer.append(numpy_helper.from_array(np.float32(factor), f"factor{{position}}"))
            scaled = helper.make_node("Mul", [node.output[0], f"factor{{position}}"], [name])
            model.graph.node.insert(position + 1, scaled)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda inputs: session.run(None, inputs)
"""
FLOAT_LAYER = """[product{n}] p{n} = MatMul(x{n}, w{n})  [softmax{n}] s{n} = Softmax(p{n})  [sine{n}] t{n} = Sin(p{n})
    [gelu{n}] g{n} = com.microsoft.Gelu(t{n})  x{m} = Sum(x{n}, s{n}, g{n})"""
QUANTIZED_LAYER = """q{n}, k{n}, z{n} = DynamicQuantizeLinear(x{n})  i{n} = MatMulInteger(q{n}, c{n}, z{n})
    f{n} = Cast<to = 1>(i{n})  b{n} = Mul(k{n}, step)  p{n} = Mul(f{n}, b{n})
    [softmax{n}] s{n} = Softmax(p{n})  x{m} = Sum(x{n}, s{n}, p{n})"""
DECODER = """g (int64[batch, sequence] input_ids, float[batch, past_length, 128] past_key_values_0)
    => (float[batch, sequence, 128] logits, float[batch, total, 128] present_0) {
    new = Gather(w0, input_ids)
    [cache] present_0 = Concat<axis = 1>(past_key_values_0, new)
    mean = ReduceMean<axes = [1]>(present_0)
    mixed = Add(new, mean)
    [head] logits = MatMul(mixed, w1)
}"""


def model_file(folder, text, external=False):
    model, rng = parser.parse_model(HEAD + text), np.random.default_rng(0)
    weights = {f"w{n}": rng.standard_normal((128, 128), np.float32) / 11 for n in range(30)}
    weights |= {f"c{n}": rng.integers(-64, 64, (128, 128), np.int8) for n in range(30)}
    weights |= {"step": np.float32(0.002), "loud": np.full((128, 8), 127, np.int8), "gamma": np.float32([1, 2, 3, 4])}
    used = {name for node in model.graph.node for name in node.input}
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in weights.items() if k in used)
    onnx.save_model(model, folder / "model.onnx", save_as_external_data=external, location="w.data")
    return folder / "model.onnx"


def stack(folder, layer, count, **how):
    layers = "\n".join(layer.format(n=n, m=n + 1) for n in range(count))
    return model_file(
        folder, f"g (float[batch, rows, 128] x0) => (float[batch, rows, 128] x{count}) {{{layers}}}", **how
    )


def spoiler(folder, body):
    (folder / "spoiler.py").write_text(SPOILER.format(body))
    return folder / "spoiler.py"


@pytest.mark.parametrize(("layer", "least", "most"), [(FLOAT_LAYER, 1e-7, 1e-4), (QUANTIZED_LAYER, 1e-4, 0.3)])
def test_a_right_model_agrees_within_its_sensitivity_to_rounding(layer, least, most, tmp_path, compare):
    rows = compare(stack(tmp_path, layer, 6, external=True), more=["--dim", "rows=200"])
    assert [row["backend"] for row in rows] == ["ort-default", "openvino-default"]
    assert rows[0]["verdict"] == "agrees"
    with Backend(resolve("openvino-default"), 60) as openvino:
        infers_in_16_bits = precision_of(openvino) > FLOAT32_STEP  # which depends on the processor
    assert rows[1]["verdict"] in (("agrees", "imprecise") if infers_in_16_bits else ("agrees",))
    assert least < rows[0]["noise"] < most
    assert "The error of inner values" in (tmp_path / "out/index.html").read_text(encoding="utf-8")


def test_every_faulty_node_is_named_and_the_worst_first(tmp_path, compare):
    """Two standard ops and a contrib op."""
    adapter = spoiler(tmp_path, "return {'softmax1': 1.002, 'sine12': 1.01, 'gelu24': 1.3}.get(node.name)")
    (row,) = compare(stack(tmp_path, FLOAT_LAYER, 25, external=True), adapter)
    assert (row["verdict"], [node["name"] for node in row["nodes"]]) == ("differs", ["gelu24", "sine12", "softmax1"])
    assert row["nodes"][0]["effect"] == pytest.approx(row["error"], rel=0.2)
    assert max(one["error"] for one in row["depths"][:1]) < 1e-5 < row["depths"][-1]["error"]
    for node in row["nodes"]:
        case = tmp_path / "out" / node["case"]
        assert subprocess.run([sys.executable, case / "repro.py"], capture_output=True).returncode == 1
        assert [main(["replay", str(case), "--backend", str(one)]) for one in (adapter, "ort")] == [1, 0]


def test_a_fault_below_the_sensitivity_is_found_node_by_node(tmp_path, compare):
    adapter = spoiler(tmp_path, "return node.name == 'softmax2' and 1.002")
    (row,) = compare(stack(tmp_path, QUANTIZED_LAYER, 6), adapter, more=["--dim", "rows=200"])
    assert row["error"] < 4 * row["noise"]
    assert (row["verdict"], [node["name"] for node in row["nodes"]]) == ("differs", ["softmax2"])


@pytest.mark.parametrize("stop", ["raise NotImplementedError('no sine')", "__import__('os').abort()"])
def test_a_model_that_does_not_load_fails_with_each_node(stop, tmp_path, compare):
    (row,) = compare(stack(tmp_path, FLOAT_LAYER, 2), spoiler(tmp_path, f"if node.op_type == 'Sin': {stop}"))
    assert (row["verdict"], row["error"], [node["name"] for node in row["nodes"]]) == (
        "fails",
        None,
        ["sine0", "sine1"],
    )


def test_a_fault_that_needs_the_whole_graph_is_laid_to_its_node(tmp_path, compare):
    adapter = spoiler(tmp_path, "return node.name == 'softmax0' and 1.1")
    adapter.write_text(adapter.read_text().replace(":= spoil(node)", ":= model.graph.name == 'g' and spoil(node)"))
    (row,) = compare(stack(tmp_path, QUANTIZED_LAYER, 16), adapter)
    assert (row["verdict"], [node["name"] for node in row["nodes"]]) == ("differs", ["softmax0"])
    assert "not when it is cut out" in row["nodes"][0]["cause"]


def test_the_users_own_limit(tmp_path, compare):
    model = stack(tmp_path, FLOAT_LAYER, 2)
    verdicts = [compare(model, "openvino", more=["--max-error", limit])[0]["verdict"] for limit in ("1e-12", "1e-2")]
    assert verdicts == ["imprecise", "agrees"]


WRONG_AXIS = """g (float[2, 3, 4] x, float[2, 3, 4] skip) => (float[2, 3, 4] y) {
    a = Neg(x)  [sum] s = Add(a, skip)  [norm] n = LayerNormalization<axis = 1>(s, gamma, gamma)  y = Neg(n)
}"""


def test_a_fusion_is_blamed_with_its_pass(tmp_path, compare):
    fused, plain = compare(model_file(tmp_path, WRONG_AXIS), "ort-default", "ort")
    (node,) = fused["nodes"]
    assert (node["name"], node["fused_with"], node["by"]) == ("norm", ["sum"], "SkipLayerNormFusion")
    assert "ort-fusion-SkipLayerNorm-axis" in node["resembles"]
    assert plain["verdict"] == "agrees"


def test_an_audit_holds_a_fusion_against_what_it_replaced(tmp_path, capsys):
    status, run = audit(model_file(tmp_path, WRONG_AXIS), "--optimize")
    assert (status, [finding.cause for finding in run.findings]) == (1, ["wrong values in `n`, by SkipLayerNormFusion"])
    assert "the fusions are those of ONNX Runtime 1." in capsys.readouterr().out


def test_an_audit_finds_a_fusion_that_does_not_load(tmp_path):
    text = """g (float16[2, 1, 4] x, float[4, 4] w) => (float[1, 2, 4] y) {
        t = Transpose<perm = [1, 0, 2]>(x)  u = Cast<to = 1>(t)  y = MatMul(u, w)
    }"""
    status, run = audit(model_file(tmp_path, text), "--optimize")
    assert (status, [finding.verdict for finding in run.findings]) == (1, ["crash"])


def test_the_reference_does_not_saturate(tmp_path, compare):
    """Without VNNI, ONNX Runtime does. A backend that computes in wide integers must agree on any processor."""
    model = model_file(tmp_path, "g (uint8[2, 128] x) => (int32[2, 8] y) { y = MatMulInteger(x, loud) }")
    np.savez(tmp_path / "in.npz", x=np.full((2, 128), 255))
    (tmp_path / "exact.py").write_text(
        "import numpy as np\nload = lambda model: lambda x: [x['x'].astype('i4') @ np.full((128, 8), 127, 'i4')]"
    )
    (row,) = compare(model, tmp_path / "exact.py", more=["--inputs", tmp_path / "in.npz"])
    assert (row["verdict"], row["error"]) == ("agrees", 0)


def test_a_model_for_which_ort_lacks_a_kernel_fails_there(tmp_path, compare):
    (row,) = compare(save(tmp_path, ENCODER), "ort")
    assert (row["verdict"], [node["op"] for node in row["nodes"]]) == ("fails", ["GroupNorm"])


def test_a_decoder_runs_on_its_own_caches(tmp_path, compare):
    """A cache that shrinks by a tenth at each step is further off at each."""
    model = model_file(tmp_path, DECODER)
    right, decaying = compare(model, "ort-default", spoiler(tmp_path, "return node.name == 'cache' and 0.9"))
    assert [step["got"] for step in right["steps"]] == [step["expected"] for step in right["steps"]]
    errors = [step["error"] for step in decaying["steps"]]
    assert (len(errors), errors[0], errors) == (5, pytest.approx(0.1, rel=0.01), sorted(set(errors)))
    assert [node["name"] for node in decaying["nodes"]] == ["cache"]


def test_the_token_at_which_a_decoder_parts(tmp_path, capsys):
    adapter = spoiler(tmp_path, "return node.name == 'head' and -1")
    assert main(["compare", str(model_file(tmp_path, DECODER)), f"--backend={adapter}", f"--out={tmp_path}/out"]) == 1
    assert "For token 1 it picks" in (printed := capsys.readouterr().out)
    assert "no near tie" in printed


def test_the_branch_of_a_merged_decoder_is_cut_too(tmp_path, compare):
    adapter = tmp_path / "off.py"
    run = "[y * (1.01 if b'fresh' in model else 1) for y in onnxruntime.InferenceSession(model).run(None, x)]"
    adapter.write_text(f"import onnxruntime\nload = lambda model: lambda x: {run}")
    (row,) = compare(save(tmp_path, MERGED.replace("(float out)", "(float[a, b, c] out)")), adapter)
    assert (row["nodes"][0]["name"], bool(row["nodes"][0]["case"])) == ("fresh", True)


def test_an_inner_node_keeps_the_models_symbolic_axes(tmp_path, compare):
    """Like OpenVINO, this backend has a fault that needs a static size."""
    text = "g (float[n, 32] x) => (float[n, 32] y) { h = com.microsoft.Gelu(x)  y = com.microsoft.FastGelu(h) }"
    adapter = spoiler(tmp_path, "pass")
    static = "model.graph.input[0].type.tensor_type.shape.dim[0].dim_value"
    adapter.write_text(adapter.read_text().replace(":= spoil(node)", f":= {static} and 2"))
    assert audit(model_file(tmp_path, text), backend=adapter)[0] == 0
    assert audit(model_file(tmp_path, text.replace("[n,", "[3,")), backend=adapter)[0] == 1


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ("[mine] y = Add(x, gamma)", "the Add node 'mine' is invalid"),
        ("y = Add(x, z)", "nothing in it gives the value 'z'"),
    ],
)
def test_an_invalid_model_is_bad_input(nodes, message, tmp_path, capsys):
    model = model_file(tmp_path, f"g (float[2] x) => (float[2] y) {{ {nodes} }}")
    assert main(["compare", str(model), "--out", str(tmp_path / "out")]) == 2
    assert message in capsys.readouterr().err


def test_bisect_takes_a_model(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("backends.releases.releases_between", lambda *_: ["ort", "ort-default"])
    assert main(["bisect", str(model_file(tmp_path, WRONG_AXIS)), "--good", "ort", "--bad", "ort-default"]) == 0
    assert "differs is ort-default: differs, after agrees in ort" in capsys.readouterr().out


def test_distances():
    masked = np.float32([3, 4, -3e38, np.nan, np.inf])
    assert gap(masked, np.float32([3, 5, -2e38, 0, np.inf])) == pytest.approx((0.2, 1))
    assert gap(masked, np.float32([3, np.nan, -3e38, 0, np.inf])).relative == gap(masked, masked[1:]).relative == 1e9
    assert gap(np.float32([3, 4, -1e9]), np.float32([3, 5, -1e9])).relative == pytest.approx(0.2)
    assert gap(np.float32([3, 4, -np.inf]), np.float32([3, 4, -0.5])).relative == 1e9
    assert gap(np.int64([2**60, 1]), np.int64([2**60 + 1, 1])).largest == 1


def test_the_nightly_job_follows_a_model(tmp_path):
    model = stack(tmp_path, FLOAT_LAYER, 2)

    def night(day, body):
        options = "--no-upgrade", "-n=0", "--op=Gelu", "--examples=1", f"--date=2026-03-0{day}", f"--model={model}"
        main(["nightly", str(tmp_path / "nights"), *options, f"--backend={spoiler(tmp_path, body)}"])
        return (tmp_path / "nights/summary.md").read_text(encoding="utf-8").partition("## Model")[2]

    assert "agrees" in night(1, "pass")
    summary = night(2, "return node.name == 'softmax1' and 1.1")
    assert "model differs since 2026-03-02" in summary
    assert (tmp_path / "nights" / summary.partition("opconform replay ")[2].split()[0] / "repro.py").is_file()
