"""Audits of small models that have what real ones have."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from conformance.cli import main
from conformance.model_file import open_model
from conformance.models.segments import segment_backend
from conformance.models.walk import Value, Walk
from generators.folder import read_cases
from reports.store import read_run
from tests.compositions import onnxruntime

ROOT = Path(__file__).parents[1]
HEAD = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1, "local" : 1, "unused.domain" : 3]>\n'
ODD_NAME = "../<b>[red]\x1b[2J ü"

ENCODER = """
g (int64[batch, sequence] input_ids) => (float[batch, sequence, 32] out) {
    embedded = Gather(table, input_ids)
    [first] activated = com.microsoft.BiasGelu(embedded, bias)
    [projection] projected = com.microsoft.DynamicQuantizeMatMul(activated, codes, scale)
    axes = Constant<value = int64[1] {1}>()
    image = Unsqueeze(projected, axes)
    [norm] normed = com.microsoft.GroupNorm<groups = 4, activation = 0>(image, bias, bias)
    flat = Squeeze(normed, axes)
    [second] out = com.microsoft.BiasGelu(flat, bias)
}
"""

NESTED = """
g (float[3, 4] x) => (float[3, 4] out) {
    [called] a = local.Twice(x)
    yes = Constant<value = bool {1}>()
    [choice] b = If(yes) <
        then_branch = t () => (float[3, 4] y) { [taken] y = com.microsoft.Gelu(a) },
        else_branch = e () => (float[3, 4] n) { [untaken] n = com.microsoft.FastGelu(a) }>
    two = Constant<value = int64 {2}>()
    c = Loop(two, yes, b) <body = l (int64 i, bool go, float[3, 4] state) => (bool on, float[3, 4] next) {
        on = Identity(go)
        [looped] step = com.microsoft.QuickGelu(state)
        next = Add(step, x)
    }>
    d = Scan<num_scan_inputs = 1, scan_output_directions = [1], body = s (float[4] row) => (float[4] done) {
        [scanned] done = com.microsoft.FastGelu(row)
    }>(c)
    parts = SplitToSequence(d)
    joined = ConcatFromSequence<axis = 0>(parts)
    [last] out = com.microsoft.Gelu(joined)
}
<domain: "local", opset_import: ["" : 17, "com.microsoft" : 1]>
Twice (p) => (q) { h = com.microsoft.Gelu(p)  q = Add(h, h) }
"""


def save(folder, text, external=False):
    model, rng = parser.parse_model(HEAD + text), np.random.default_rng(0)
    weights = {
        "table": rng.standard_normal((50, 32), np.float32),
        "bias": rng.standard_normal(32, np.float32),
        "codes": rng.integers(-64, 64, (32, 32), np.int8),
        "scale": np.array(0.01, np.float32),
        "blocks": rng.integers(0, 256, (24, 6, 8), np.uint8),
        "steps": rng.random((24, 6), np.float32),
        "kernel": rng.standard_normal((32, 3, 3, 4), np.float32),
    }
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items() if name in text)
    for node in model.graph.node:
        node.name = ODD_NAME if node.name == "second" else node.name
    folder.mkdir(exist_ok=True)
    onnx.save_model(model, folder / "model.onnx", save_as_external_data=external, location="w.data", size_threshold=0)
    return folder / "model.onnx"


def audit(model, *arguments, backend="ort"):
    out = model.parent / "out"
    status = main(["audit", str(model), "--backend", str(backend), "--out", str(out), *map(str, arguments)])
    return status, read_run(out) if status < 2 else None


def verdicts(run):
    return {node.name: node.skipped or next(iter(node.verdicts.values())).verdict for node in run.nodes}


def test_a_planted_defect_is_found_in_just_its_nodes(tmp_path, capsys):
    """The node after GroupNorm, which ORT has no kernel for, runs on the oracle's output."""
    source = (ROOT / "backends/adapters/ort.py").read_text(encoding="utf-8")
    defect = "lambda x: [y * np.float32(1.001 if b'BiasGelu' in model else 1) for y in load(model)(x)]"
    (tmp_path / "off.py").write_text(f"{source}\nload = lambda model, load=load: {defect}", encoding="utf-8")
    status, run = audit(save(tmp_path, ENCODER, external=True), backend=tmp_path / "off.py")

    assert status == 1
    assert verdicts(run) == {"first": "mismatch", "projection": "pass", "norm": "unsupported", ODD_NAME: "mismatch"}
    assert [node.name for node in run.nodes if node.noise] == ["projection"]
    assert [(finding.op, finding.count) for finding in run.findings] == [("BiasGelu", 2)]
    assert main(["report", str(tmp_path / "out"), "--out", str(tmp_path / "site")]) == 0
    for node in (run.nodes[0], run.nodes[3]):
        case = tmp_path / "site" / next(iter(node.verdicts.values())).case
        assert read_cases(case)[0]["A"].size <= 2
        assert main(["replay", str(case), "--backend", str(tmp_path / "off.py")]) == 1
    assert "\x1b" not in capsys.readouterr().out
    assert "&lt;b&gt;[red]" in (tmp_path / "out/index.html").read_text(encoding="utf-8")


def test_nodes_in_functions_and_subgraphs(tmp_path):
    status, run = audit(save(tmp_path, NESTED))
    assert status == 0
    assert (
        list(verdicts(run).values())
        == ["pass", "pass", "the If node 'choice' does not get to it on these inputs"] + ["pass"] * 3
    )


@pytest.mark.parametrize(("dtype", "number"), [("float", 1), ("float16", 10)])
def test_an_optimised_diffusion_model(dtype, number, tmp_path):
    text = f"""g ({dtype}[batch, num_channels, height, width] sample, int64[steps] timestep) => ({dtype} out) {{
        image = Transpose<perm = [0, 2, 3, 1]>(sample)
        w = Cast<to = {number}>(kernel)
        [conv] features = com.microsoft.NhwcConv<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(image, w)
        time = Cast<to = {number}>(timestep)
        timed = Add(features, time)
        [norm] normed = com.microsoft.GroupNorm<groups = 8, activation = 1>(timed, bias, bias)
        [last] out = com.microsoft.QuickGelu(normed)
    }}"""
    status, run = audit(save(tmp_path, text))
    assert (status, verdicts(run)) == (0, {"conv": "unsupported", "norm": "unsupported", "last": "pass"})
    assert run.settings["inputs"] == {"sample": [1, 4, 32, 32], "timestep": [1]}


MERGED = """g (int64[batch, sequence] input_ids, float[batch, past_sequence_length, 32] past_key,
    float[batch, encoder_sequence_length, 32] past_encoder_key, bool[1] use_cache_branch) => (float out) {
    [merged] out = If(use_cache_branch) <
        then_branch = t () => (float y) {
            new = Gather(table, input_ids)
            all = Concat<axis = 1>(past_key, new)
            [cached] y = com.microsoft.BiasGelu(all, bias)
        },
        else_branch = e () => (float n) { first = Gather(table, input_ids)  [fresh] n = com.microsoft.Gelu(first) }>
}"""


@pytest.mark.parametrize(("past", "judged"), [(0, "fresh"), (3, "cached")])
def test_a_merged_decoder_takes_the_branch_that_its_cache_calls_for(past, judged, tmp_path):
    _, run = audit(save(tmp_path, MERGED, external=True), *["--dim", "past_sequence_length=3"] * bool(past))
    assert [name for name, verdict in verdicts(run).items() if verdict == "pass"] == [judged]
    assert (run.settings["inputs"]["past_key"][1], run.settings["inputs"]["past_encoder_key"][1]) == (past, 16)


def test_a_branch_on_an_unknown_condition_has_the_true_reason(tmp_path):
    text = MERGED.replace("[merged] out = If(use_cache_branch)", "c = local.Secret(input_ids)  [merged] out = If(c)")
    audit(save(tmp_path, text))
    assert all("the Secret node" in reason for reason in verdicts(read_run(tmp_path / "out")).values())


def test_a_walk_computes_what_onnx_runtime_does(tmp_path):
    path, x = save(tmp_path, NESTED), np.random.default_rng(1).standard_normal((3, 4), np.float32)
    model = open_model(path)
    with segment_backend() as ort:
        (walked,) = Walk(model, model.proto.graph, {"x": Value(x)}, lambda node, values: None, ort).run(["out"])
    np.testing.assert_allclose(walked, onnxruntime.InferenceSession(path).run(None, {"x": x})[0], rtol=1e-5, atol=1e-6)


def test_a_node_that_cannot_be_judged_is_listed_with_the_reason(tmp_path):
    text = """g (float[2] x) => (float[2] a, float[2] b, float[2] c) {
        [mine] y = local.Secret(x)
        [after] a = com.microsoft.Gelu(y)
        [novel] b = com.microsoft.Novelty(x)
        z = Relu(x)
        [beside] c = com.microsoft.Gelu(z)
    }"""
    said = verdicts(audit(save(tmp_path, text))[1])
    assert "the Secret node 'mine' did not run" in said["after"]
    assert "no op Novelty" in said["novel"]
    assert said["beside"] == "pass"


FUSABLE = """g (float[2, 32] x) => (float[2, 32] y) {
    q, s, z = DynamicQuantizeLinear(x)
    product = MatMulInteger(q, codes, z)
    wide = Cast<to = 1>(product)
    both = Mul(s, scale)
    y = Mul(wide, both)
}"""


def test_fusion_brings_contrib_nodes(tmp_path):
    model = save(tmp_path, FUSABLE)
    assert audit(model)[1].nodes == []
    assert [node.op for node in audit(model, "--optimize")[1].nodes] == ["DynamicQuantizeMatMul"]


def test_the_lines_that_a_reduced_build_lacks(tmp_path, capsys):
    model, config = save(tmp_path, FUSABLE), tmp_path / "ops.config"
    config.write_text('ai.onnx;17;DynamicQuantizeLinear,MatMulInteger\nai.onnx;14;Mul{"inputs": {"0": ["int8_t"]}}\n')
    assert main(["audit", str(model), "--ops-config", str(config)]) == 1
    lines = capsys.readouterr().out.splitlines()[1:]
    assert lines == [
        "# for the model as it is",
        "ai.onnx;13;Cast",
        'ai.onnx;14;Mul{"inputs": {"0": ["float", "int8_t"]}}',
        "# for the model after ONNX Runtime's fusions",
        "com.microsoft;1;DynamicQuantizeMatMul",
    ]
    config.write_text(config.read_text() + "\n".join(lines))
    assert main(["audit", str(model), "--ops-config", str(config)]) == 0


def test_the_converters_own_config_lacks_nothing(tmp_path, capsys):
    """Fusion removes most of this model's ops, and brings a LayerNormalization from before the standard had one."""
    text = FUSABLE.replace("float[2, 32] x)", "float[2, 32] raw)").replace(
        "q, s, z =",
        """mean = ReduceMean<axes = [-1]>(raw)  d = Sub(raw, mean)  two = Constant<value = float {2}>()  p = Pow(d, two)
        v = ReduceMean<axes = [-1]>(p)  w = Add(v, scale)  r = Sqrt(w)  n = Div(d, r)  m = Mul(n, bias)
        x = Add(m, bias)  q, s, z =""",
    )
    model = onnx.load_model(save(tmp_path, text))
    model.opset_import[0].version = 13
    onnx.save_model(model, tmp_path / "model.onnx")
    converter = [sys.executable, "-m", "onnxruntime.tools.convert_onnx_models_to_ort", "--optimization_style=Fixed"]
    subprocess.run([*converter, "--enable_type_reduction", tmp_path], check=True, capture_output=True)
    config = tmp_path / "required_operators_and_types.config"
    assert "LayerNormalization" in config.read_text()
    assert main(["audit", str(tmp_path / "model.onnx"), "--ops-config", str(config)]) == 0
    assert "without optimisation would also need Add, Cast, Div" in capsys.readouterr().out


def test_listing_a_folder(tmp_path, capsys):
    save(tmp_path / "a", ENCODER), save(tmp_path / "b", NESTED)
    (tmp_path / "broken.onnx").write_text("no model")
    assert main(["audit", str(tmp_path), "--list"]) == 2
    printed = capsys.readouterr()
    rows = {words[0]: words[1:3] for line in printed.out.splitlines() if (words := line.split())}
    assert (rows["Gelu"][0], rows["BiasGelu"], rows["GroupNorm"]) == ("3", ["2", "passes"], ["1", "unsupported"])
    assert "broken.onnx is not an ONNX model" in printed.err


def relocate(model, location):
    proto = onnx.load_model(model, load_external_data=False)
    proto.graph.initializer[0].external_data[0].value = location
    (model.parent.parent / "w.data").write_bytes((model.parent / "w.data").read_bytes())
    model.write_bytes(proto.SerializeToString())


def given(model, **arrays):
    np.savez(model.parent / "in.npz", **arrays)
    return ["--inputs", model.parent / "in.npz"]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda model: model.unlink(), "cannot read"),
        (lambda model: model.write_text("<html>"), "not an ONNX model"),
        (lambda model: model.write_text(""), "not an ONNX model"),
        (lambda model: model.write_text("version https://git-lfs.github.com/spec/v1\n"), "Git LFS pointer"),
        (lambda model: model.write_bytes(model.read_bytes()[:300]), "truncated"),
        (lambda model: (model.parent / "w.data").unlink(), "is missing"),
        (lambda model: (model.parent / "w.data").write_bytes(b"1234"), "truncated"),
        (lambda model: relocate(model, "../w.data"), "leaves the model's folder"),
        (lambda model: relocate(model, str(model.parent.parent / "w.data")), "leaves the model's folder"),
        (lambda model: given(model, input_id=np.zeros((1, 2), int)), "did you mean input_ids"),
        (lambda model: given(model, input_ids=np.zeros(2, int)), "has shape [2]"),
        (lambda model: given(model, input_ids=np.full((1, 2), 0.5)), "is float64"),
        (lambda model: ["--inputs", model], "neither a whole .npz"),
        (lambda model: ["--inputs", model.parent], "has no inputs"),
        (lambda model: ["--dim", "sequense=3"], "did you mean sequence"),
        (lambda model: ["--dim", "sequence=1000000000000"], "limit of 256 MB"),
    ],
)
def test_bad_input_is_one_line(spoil, message, tmp_path, capsys):
    model = save(tmp_path / "model", ENCODER, external=True)
    arguments = spoil(model)
    assert audit(model, *(arguments if isinstance(arguments, list) else [])) == (2, None)
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
