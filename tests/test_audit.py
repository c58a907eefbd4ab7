"""Audits of small models that have what real ones have."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper, parser

from conformance.audit.cutting import cut_down
from conformance.audit.inputs import model_inputs
from conformance.audit.model_file import open_model
from conformance.audit.walk import Value, Walk
from conformance.cli import main
from generators.case import Case, Input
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
    for node in (run.nodes[0], run.nodes[3]):
        case = tmp_path / "out" / next(iter(node.verdicts.values())).case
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


def test_a_walk_computes_what_onnx_runtime_does(tmp_path):
    path, x = save(tmp_path, NESTED), np.random.default_rng(1).standard_normal((3, 4), np.float32)
    model = open_model(path)
    (walked,) = Walk(model, model.proto.graph, {"x": Value(x)}, lambda node, values: None).run(["out"])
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


def test_listing_a_folder(tmp_path, capsys):
    save(tmp_path / "a", ENCODER), save(tmp_path / "b", NESTED)
    (tmp_path / "broken.onnx").write_text("no model")
    assert main(["audit", str(tmp_path), "--list"]) == 2
    printed = capsys.readouterr()
    rows = {words[0]: words[1:3] for line in printed.out.splitlines() if (words := line.split())}
    assert (rows["Gelu"][0], rows["BiasGelu"], rows["GroupNorm"]) == ("3", ["2", "passes"], ["1", "unsupported"])
    assert "broken.onnx is not an ONNX model" in printed.err


DECODER = """g (int64[batch_size, sequence_length] input_ids, int64[batch_size, total_sequence_length] attention_mask,
    int64[batch_size, sequence_length] position_ids, float[batch_size, 3, past_sequence_length, 8] past_key)
    => (float[batch_size, sequence_length, 32] y) { y = Gather(table, input_ids) }"""


@pytest.mark.parametrize("past", [0, 5])
def test_made_up_inputs_of_a_decoder(past, tmp_path):
    dims = {"sequence_length": 4} | ({"past_sequence_length": past} if past else {})
    inputs = model_inputs(open_model(save(tmp_path, DECODER)).proto.graph, None, dims, 0)
    assert inputs["input_ids"].shape == (1, 4)
    assert inputs["input_ids"].max() < 50
    assert inputs["attention_mask"].tolist() == [[1] * (past + 4)]
    assert inputs["position_ids"].tolist() == [list(range(past, past + 4))]
    assert inputs["past_key"].shape == (1, 3, past, 8)


def test_the_attention_tells_a_symbolic_head_size(tmp_path):
    text = """g (float[1, 2, 96] qkv, float[1, 1, past_length, dim] past_key, int32[1] seqlens_k, int32 total)
    => (float y) {
        y = com.microsoft.GroupQueryAttention<num_heads = 1, kv_num_heads = 1>(
            qkv, , , past_key, past_key, seqlens_k, total)
    }"""
    assert model_inputs(open_model(save(tmp_path, text)).proto.graph, None, {}, 0)["past_key"].shape == (1, 1, 0, 32)


def test_given_inputs_set_the_sizes_of_the_rest(tmp_path):
    np.savez(tmp_path / "in.npz", input_ids=np.array([[1, 2], [3, 4]], np.int32))
    inputs = model_inputs(open_model(save(tmp_path, DECODER)).proto.graph, tmp_path / "in.npz", {}, 0)
    assert (inputs["input_ids"].dtype, inputs["attention_mask"].shape) == (np.int64, (2, 2))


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


def test_cutting_keeps_features_and_their_blocks_in_step():
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((5, 64), np.float32), rng.integers(0, 256, (64, 4, 8), np.uint8), np.ones((64, 4), "f")
    inputs = tuple(Input(name, value, name != "A") for name, value in zip(("A", "B", "scales"), arrays))
    case = Case("MatMulNBits", {"K": 64, "N": 64, "block_size": 16}, inputs, ("Y",))

    def is_valid(case):
        k, n = case.attributes["K"], case.attributes["N"]
        return (case["A"].shape[-1], case["B"].shape, case["scales"].shape) == (
            k,
            (n, -(-k // 16), 8),
            (n, -(-k // 16)),
        )

    smallest = cut_down(case, is_valid, 150)
    assert smallest["A"].shape[0] == smallest.attributes["N"] == 1
    assert smallest.attributes["K"] <= 16
