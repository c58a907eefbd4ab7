"""What a distance between whole outputs lets through, and `compare` must not."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

from backends.cpu import processor
from conformance.cli import main
from tests.test_compare import FLOAT_LAYER, QUANTIZED_LAYER, model_file, spoiler, stack

# ONNX Runtime, after which `change` may alter the outputs `ys`, by name, of the `call`-th run on the inputs `xs`.
CHANGER = """
import itertools, numpy as np, onnx, onnxruntime

def load(model):
    session, calls = onnxruntime.InferenceSession(model), itertools.count()
    graph = onnx.load_model_from_string(model).graph
    def run(xs):
        ys, call = dict(zip([one.name for one in graph.output], session.run(None, xs))), next(calls)
        {}
        return list(ys.values())
    return run
"""
SHARED = Path(os.environ.get("OPCONFORM_SHARED", "none")) / "cases/models"
QUESTIONS = [
    pytest.param(
        about.parent,
        ask,
        id=f"{about.parent.name} on {ask['backend']}{' with its original' if ask.get('original') else ''}",
    )
    for about in sorted(SHARED.glob("*/about.json"))
    for ask in json.loads(about.read_text(encoding="utf-8"))["ask"]
    if "@" not in ask["backend"]
]


def changer(folder, change):
    (folder / "changer.py").write_text(CHANGER.format(change))
    return folder / "changer.py"


def given(folder, name="in", **inputs):
    np.savez(folder / f"{name}.npz", **inputs)
    return ["--inputs", folder / f"{name}.npz"]


def said(row):
    return row["verdict"], [node["name"] for node in row["nodes"]]


@pytest.mark.parametrize(("folder", "ask"), QUESTIONS)
def test_the_answers_for_models_from_bug_reports(folder, ask, compare):
    if "race" in folder.name and (os.cpu_count() or 1) < 2:
        pytest.skip("the race needs two processors")
    if ask.get("needs") and ask["needs"] not in processor()[1]:
        pytest.skip(f"it needs {ask['needs']}")
    original = ["--original", folder / "original.onnx"] if ask.get("original") else []
    (row,) = compare(folder / "model.onnx", ask["backend"], more=["--inputs", folder, *original])
    assert row["verdict"] in ask["verdict"]
    assert "node" not in ask or row["nodes"][0]["name"] in ask["node"]


@pytest.mark.parametrize(
    ("signature", "node", "change"),
    [
        ("(float[1000, 1000] x) => (float[1000, 1000] y)", "Neg(x)", "ys['y'].flat[-1] *= 1.001"),
        ("(float[1000, 1000] x) => (bool[1000, 1000] y)", "Greater(x, step)", "ys['y'].flat[-1] ^= True"),
        ("(int64[8] x) => (int64[8] y)", "Mul(x, x)", "ys['y'][0] += 1"),
    ],
)
def test_one_wrong_element(signature, node, change, tmp_path, compare):
    model = model_file(tmp_path, f"g {signature} {{ [it] y = {node} }}")
    assert list(map(said, compare(model, changer(tmp_path, change), "ort"))) == [("differs", ["it"]), ("agrees", [])]


@pytest.mark.parametrize(
    ("masked", "change"),
    [(-np.inf, "ys['y'][np.isinf(ys['y'])] = -0.5"), (-1e9, "ys['y'][ys['y'] > -1e8] = 7")],
)
def test_scores_beside_a_mask(masked, change, tmp_path, compare):
    model = model_file(tmp_path, "g (float[4] x, float[4] mask) => (float[4] y) { [masking] y = Add(x, mask) }")
    inputs = given(tmp_path, x=[0.1, 0.2, 0.3, 0.4], mask=[0, 0, masked, masked])
    wrong, right = compare(model, changer(tmp_path, change), "ort", more=inputs)
    assert (said(wrong), wrong["error"] > 1, said(right)) == (("differs", ["masking"]), True, ("agrees", []))


def test_an_error_within_a_kernels_absolute_tolerance_can_be_too_large_for_the_model(tmp_path, compare):
    model = model_file(tmp_path, "g (float[3] x) => (float[3] y) { [tanh] y = Tanh(x) }")
    (row,) = compare(model, changer(tmp_path, "ys['y'] *= 2"), more=given(tmp_path, x=[1e-20, 2e-20, 3e-20]))
    assert (said(row), row["error"]) == (("imprecise", ["tanh"]), pytest.approx(1, rel=1e-3))


def test_an_output_that_is_sensitive_to_rounding_excuses_no_other(tmp_path, compare):
    text = """g (float[64] x) => (float[64] y, float[1] rest) {
        [tanh] y = Tanh(x)  mean = ReduceMean(x)  centered = Sub(x, mean)  rest = ReduceMean(centered) }"""
    wrong, right = compare(model_file(tmp_path, text), spoiler(tmp_path, "return node.name == 'tanh' and 2"), "ort")
    assert (said(wrong), said(right)) == (("differs", ["tanh"]), ("agrees", []))
    assert [(one["name"], one["noise"] < 1e-5) for one in wrong["outputs"]] == [("y", True), ("rest", False)]


ROTARY = """g (int64[1, 16] position_ids) => (float[1, 16, 128] y) {
    axes = Constant<value = int64[1] {2}>()  column = Unsqueeze(position_ids, axes)  [to_float] p = Cast<to = 1>(column)
    speeds = Constant<value = float[1, 128] {SPEEDS}>()  [angles] a = MatMul(p, speeds)  c = Cos(a)  y = MatMul(c, w0)
}""".replace("SPEEDS", ",".join(f"{1e4 ** (-n / 128):.7f}" for n in range(128)))
# It rounds the result of each node of some kinds to bfloat16, and says that it computes in that type.
IN_BFLOAT16 = """
import onnx, onnxruntime
from onnx import helper

def load(model):
    model = onnx.load_model_from_string(model)
    for n, node in reversed(list(enumerate(model.graph.node))):
        if node.op_type in ("Cast", "Softmax", "Sin"):
            name, node.output[0] = node.output[0], f"wide{n}"
            model.graph.node.insert(n + 1, helper.make_node("Cast", [f"wide{n}"], [f"narrow{n}"], to=16))
            model.graph.node.insert(n + 2, helper.make_node("Cast", [f"narrow{n}"], [name], to=1))
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    return lambda inputs: session.run(None, inputs)
"""


@pytest.mark.parametrize(("first", "answer"), [(3000, ("imprecise", ["to_float"])), (0, ("agrees", []))])
def test_sixteen_bits_excuse_each_step_but_not_their_sum(first, answer, tmp_path, compare, monkeypatch):
    (tmp_path / "narrow.py").write_text(IN_BFLOAT16)
    (tmp_path / "opconform.toml").write_text(
        '[backends.narrow]\nadapter = "narrow.py"\nprecision = { storage = "bfloat16" }'
    )
    monkeypatch.chdir(tmp_path)
    inputs = given(tmp_path, position_ids=first + np.arange(16)[None])
    assert said(compare(model_file(tmp_path, ROTARY), "narrow", more=inputs)[0]) == answer


def test_an_overflow_is_inconclusive_and_named_where_it_begins(tmp_path, compare):
    text = """g (float16[4] x) => (float16[4] y) {
        [first] a = Mul(x, x)  [second] b = Mul(a, a)  [third] c = Add(b, b)  y = Sub(c, b) }"""
    (row,) = compare(model_file(tmp_path, text), "ort", more=given(tmp_path, x=[1.0, 2, 3, 100]))
    assert said(row) == ("inconclusive", ["second"])


def test_empty_outputs_are_inconclusive(tmp_path, compare):
    model = model_file(tmp_path, "g (float[4] x) => (int64[1, n] y) { y = NonZero(x) }")
    verdicts = [compare(model, "ort", more=given(tmp_path, x=x))[0]["verdict"] for x in ([0.0] * 4, [1.0] * 4)]
    assert verdicts == ["inconclusive", "agrees"]


RANDOM = """g (float[200] x, float[1] scale) => (float[200] y) {
    draws = RandomNormalLike(x)  noise = Mul(draws, scale)  noisy = Add(x, noise)  [last] y = Tanh(noisy) }"""


@pytest.mark.parametrize("scale", [0.0, 0.5])
def test_a_model_that_draws_random_numbers(scale, tmp_path, compare):
    model, inputs = model_file(tmp_path, RANDOM), given(tmp_path, scale=[scale])
    only_as_shipped = changer(tmp_path, "if graph.name == 'g' and len(ys) == 1: ys['y'][:] = np.nan")
    scaled = spoiler(tmp_path, "return node.name == 'last' and 1.01")
    right, all_nan, off = compare(model, "ort-default", only_as_shipped, scaled, more=inputs)
    assert (right["verdict"], all_nan["verdict"], said(off)) == ("agrees", "differs", ("differs", ["last"]))
    assert (right["error"] < 1e-6, off["error"]) == (True, pytest.approx(0.01, rel=0.01))


PADDED = """g (float[2, 3, 128] x, int32[2, 3] mask) => (float[2, 3, 128] y) {
    [attention] a = com.microsoft.MultiHeadAttention<num_heads = 4>(x, x, x, , mask)  y = MatMul(a, w0) }"""


def test_a_row_of_padding_leaves_the_other_rows_checked(tmp_path, compare):
    inputs = given(tmp_path, mask=[[1, 1, 0], [0, 0, 0]])
    adapter = spoiler(tmp_path, "return node.name == 'attention' and 1.01")
    right, wrong = compare(model_file(tmp_path, PADDED), "ort-default", adapter, more=inputs)
    assert (said(right), said(wrong)) == (("agrees", []), ("differs", ["attention"]))
    assert wrong["error"] == pytest.approx(0.01, rel=0.01)


def test_made_up_inputs_have_padding_and_are_said_to_be_made_up(tmp_path, compare):
    (row,) = compare(model_file(tmp_path, PADDED), changer(tmp_path, "pass"))
    assert (row["verdict"], "made up" in row["notes"][0]) == ("agrees", True)
    loses_it = changer(tmp_path, "pass")
    loses_it.write_text(
        loses_it.read_text().replace("None, xs)", "None, {k: v | 1 if k == 'mask' else v for k, v in xs.items()})")
    )
    (row,) = compare(model_file(tmp_path, PADDED), loses_it)
    assert (said(row), "padded" in row["worst_input"]) == (("differs", ["attention"]), True)


@pytest.mark.parametrize(("spoilt", "nodes"), [("'x25'", ["x25"]), ("len(ys) == 1 and 'x25'", [])])
def test_a_fault_from_the_second_run_on(spoilt, nodes, tmp_path, compare):
    model, inputs = stack(tmp_path, FLOAT_LAYER, 25), given(tmp_path, x0=np.ones((1, 2, 128)))
    adapter = changer(tmp_path, f"if call and graph.name == 'g' and (name := {spoilt}): ys[name] *= 1.01")
    (row,) = compare(model, adapter, more=inputs)
    assert (said(row), "run again" in row["worst_input"]) == (("differs", nodes), True)
    assert any("Two runs on the same inputs" in note for note in row["notes"])


def test_every_input_set_runs_and_the_worst_is_named(tmp_path, compare):
    model, rng = (
        model_file(tmp_path, "g (float[n, 4] x) => (float[n, 4] y) { [it] y = Neg(x) }"),
        np.random.default_rng(0),
    )
    (folder := tmp_path / "sets").mkdir()
    for number in range(30):
        given(folder, f"set{number}", x=rng.random((3, 4)) + 100 * np.eye(3, 4, -2) * (number == 17))
    more = ["--inputs", folder, *given(tmp_path, x=np.ones((1, 4)))]
    (row,) = compare(model, changer(tmp_path, "ys['y'] = ys['y'].clip(-50)"), more=more)
    assert (said(row), row["worst_input"]) == (("differs", ["it"]), f"{folder / 'set17.npz'}, row 2")


def test_a_fault_that_a_further_output_hides_is_laid_to_that_node(tmp_path, compare):
    """As a fusion does that needs the whole graph."""
    adapter = spoiler(tmp_path, "return node.name == 'softmax2' and 1.1")
    hidden = "model.graph.name == 'g' and not {'s2', 'x3'} & {one.name for one in model.graph.output}"
    adapter.write_text(adapter.read_text().replace(":= spoil(node)", f":= {hidden} and spoil(node)"))
    (row,) = compare(stack(tmp_path, FLOAT_LAYER, 25), adapter)
    assert said(row) == ("differs", ["softmax2"])


def test_a_fault_that_only_a_further_output_brings_is_not_the_models(tmp_path, compare):
    adapter = changer(tmp_path, "if len(ys) > 1 and 'p3' in ys: ys['p3'] *= 2")
    (row,) = compare(stack(tmp_path, FLOAT_LAYER, 5), adapter)
    assert said(row) == ("agrees", [])
    assert any("product3 (MatMul)" in note for note in row["notes"])


def test_a_fault_that_only_a_further_output_brings_hides_no_other(tmp_path, compare):
    change = "if len(graph.node) > 99: ys['x25'] *= 1.001 if len(ys) == 1 else 2"
    (row,) = compare(stack(tmp_path, FLOAT_LAYER, 25), changer(tmp_path, change))
    assert row["verdict"] == "differs"


@pytest.mark.parametrize(("output", "verdict"), [("", "agrees"), (", int64[1] end", "differs")])
def test_an_endless_slice_may_end_at_the_largest_int32(output, verdict, tmp_path, compare):
    """OpenVINO computes int64 in 32 bits."""
    text = f"""g (float[n] x, int64[1] start) => (float[m] y{output}) {{
        endless = Constant<value = int64 {{{2**63 - 1}}}>()  axes = Constant<value = int64[1] {{0}}>()
        end = Unsqueeze(endless, axes)  y = Slice(x, start, end) }}"""
    (row,) = compare(model_file(tmp_path, text), "openvino", more=given(tmp_path, x=np.ones(5), start=[2]))
    assert row["verdict"] == verdict


@pytest.mark.parametrize("factor", [0.9, 1.1, 1.000004])
def test_a_large_float_is_not_taken_for_an_endless_one(factor, tmp_path, compare):
    model = model_file(tmp_path, "g (float[2] x) => (float[2] z) { [it] y = Neg(x)  z = Sign(y) }")
    adapter = spoiler(tmp_path, f"return node.op_type == 'Neg' and {factor}")
    assert said(compare(model, adapter, more=given(tmp_path, x=[1e9, -1e9]))[0]) == ("differs", ["it"])


@pytest.mark.parametrize("then", ["Identity", "Sign"])
def test_a_large_integer_is_not_taken_for_an_endless_one(then, tmp_path, compare):
    """OpenVINO divides integers in float32, which moves this quotient by parts in 10^8."""
    model = model_file(tmp_path, f"g (int64[1] a, int64[1] b) => (int64[1] z) {{ [it] y = Div(a, b)  z = {then}(y) }}")
    (row,) = compare(model, "openvino", more=given(tmp_path, a=[1700000001], b=[3]))
    assert said(row) == ("differs", ["it"])


def test_a_fault_of_dequantized_weights_is_laid_to_their_node(tmp_path, compare):
    text = "g (float[2, 128] x) => (float[2, 128] y) { [weights] w = DequantizeLinear(c0, step)  y = MatMul(x, w) }"
    (row,) = compare(model_file(tmp_path, text), spoiler(tmp_path, "return node.name == 'weights' and 1.05"))
    assert said(row) == ("differs", ["weights"])


def test_a_refusal_is_said_once_with_its_count(tmp_path, capsys):
    adapter = spoiler(tmp_path, "if node.op_type == 'Sin': raise NotImplementedError('no sine')")
    assert main(["compare", str(stack(tmp_path, FLOAT_LAYER, 5)), f"--backend={adapter}", f"--out={tmp_path}/out"]) == 1
    printed = capsys.readouterr().out
    assert (printed.count("no sine"), "5 Sin nodes, such as sine0" in printed) == (1, True)


# A runtime with an op of its own, which doubles its input.
WITH_A_SECRET = """
import onnx, onnxruntime

def load(model):
    model = onnx.load_model_from_string(model)
    for node in model.graph.node:
        if node.op_type == "Secret":
            node.domain, node.op_type = "", "Add"
            node.input.append(node.input[0])
        node.op_type = {swapped}.get(node.op_type, node.op_type)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda inputs: session.run(None, inputs)
"""


@pytest.mark.parametrize(("swapped", "answer"), [({}, ("inconclusive", [])), ({"Sin": "Cos"}, ("differs", ["after"]))])
def test_a_model_that_onnx_runtime_cannot_run_is_judged_on_other_backends(swapped, answer, tmp_path, compare):
    model = model_file(tmp_path, "g (float[9] x) => (float[9] y) { [mine] h = local.Secret(x)  [after] y = Sin(h) }")
    (tmp_path / "own.py").write_text(WITH_A_SECRET.format(swapped=swapped))
    own, ort = compare(model, tmp_path / "own.py", "ort")
    assert (said(own), own["judged_by"]["nothing"], said(ort)) == (answer, 1, ("fails", ["mine"]))


def test_a_node_without_a_formula_is_held_against_the_reference(tmp_path, compare):
    model = model_file(tmp_path, "g (float[5, 3, 3] x) => (float[5] y) { [it] y = Det(x) }")
    right, wrong = compare(model, "ort-default", spoiler(tmp_path, "return 1.01"))
    assert (said(right), said(wrong)) == (("agrees", []), ("differs", ["it"]))
    assert right["judged_by"] == {"oracle": 0, "reference": 1, "loose bound": 0, "nothing": 0}


def test_onnx_runtime_does_not_vouch_for_itself(tmp_path, compare, monkeypatch):
    monkeypatch.setattr("conformance.compare.reference._MOST_CONFIRMED", 0)
    model = model_file(tmp_path, "g (float[5, 3, 3] x) => (float[5] y) { y = Det(x) }")
    assert [row["verdict"] for row in compare(model, "ort-default", spoiler(tmp_path, "pass"))] == [
        "inconclusive",
        "agrees",
    ]


def test_a_remedy_comes_with_the_error_that_it_leaves(tmp_path, compare):
    text = """g (float[2, 3, 4] x, float[2, 3, 4] skip) => (float[2, 3, 4] y) {
        s = Add(x, skip)  n = LayerNormalization<axis = 1>(s, gamma, gamma)  y = Neg(n) }"""
    (row,) = compare(model_file(tmp_path, text), "ort-default")
    assert ("SkipLayerNormFusion" in row["remedies"][0]["text"], row["nodes"][0]["fused_ops"]) == (True, ["Add"])
    assert row["remedies"][0]["error"] < 1e-6 < 0.05 < row["error"]


def test_a_fusion_across_a_cut_cannot_hide_in_the_rounding_of_a_quantized_model(tmp_path, compare):
    adapter = spoiler(tmp_path, "return node.name == 'softmax2' and 1.002")
    fused = (
        "any('x3' in one.input for one in model.graph.node) and not {'s2', 'x3'} & {o.name for o in model.graph.output}"
    )
    adapter.write_text(adapter.read_text().replace(":= spoil(node)", f":= {fused} and spoil(node)"))
    (row,) = compare(stack(tmp_path, QUANTIZED_LAYER, 16), adapter, more=["--dim", "rows=50"])
    assert (row["verdict"], row["error"] < 0.05) == ("differs", True)
    assert "softmax2" in [row["nodes"][0]["name"], *row["nodes"][0]["fused_with"]]


@pytest.mark.parametrize("way", ["mask = Mul(hidden, lowest)", "flat = Mul(hidden, lowest)  mask = Identity(flat)"])
def test_a_mask_at_the_limit_of_float16_does_not_excuse_its_loss(way, tmp_path, compare):
    """Only the whole model loses it, and that is too long to be judged as one case."""
    tail = " ".join(f"s{n + 1} = Neg(s{n})" for n in range(100))
    text = f"""g (float16[4] x, float16[4] hidden) => (float16[4] y) {{
        wide = Constant<value = float {{-65504}}>()  lowest = Cast<to = 10>(wide)  {way}
        [masking] scores = Add(x, mask)  s0 = Softmax(scores)  {tail}  y = Neg(s100) }}"""
    lose_it = "if node.name == 'masking' and len(model.graph.node) > 99: node.op_type = 'Identity'; del node.input[1]"
    adapter = spoiler(tmp_path, "pass")
    adapter.write_text(adapter.read_text().replace("if factor :=", f"{lose_it}\n        if factor :="))
    inputs = given(tmp_path, x=np.float16([1, 2, 3, 4]), hidden=np.float16([0, 0, 1, 1]))
    wrong, right = compare(model_file(tmp_path, text), adapter, "ort-default", more=inputs)
    assert (said(wrong), said(right)) == (("differs", ["masking"]), ("agrees", []))


def test_a_lost_variance_is_blamed_although_it_makes_garbage_of_the_outputs(tmp_path, compare):
    """Added to the reference's own variance, the backend's error can give a negative one, and so a NaN."""
    layer = """p{n} = MatMul(x{n}, w{n})  s{n} = Mul(p{n}, p{n})  [variance{n}] v{n} = ReduceMean<axes = [-1]>(s{n})
        r{n} = Sqrt(v{n})  d{n} = Add(r{n}, step)  x{m} = Div(p{n}, d{n})"""
    (row,) = compare(stack(tmp_path, layer, 20), spoiler(tmp_path, "return node.name == 'variance3' and 1e-30"))
    assert said(row) == ("differs", ["variance3"])
    assert row["nodes"][0]["effect"] < 1


def test_a_fusion_that_further_outputs_do_not_undo_is_no_fault(tmp_path, compare):
    """OpenVINO makes one HSwish of these, which has no cancellation in x + 3."""
    text = """g (float[4000] x) => (float[4000] y) {
        three = Constant<value = float {3}>()  six = Constant<value = float {6}>()  zero = Constant<value = float {0}>()
        a = Add(x, three)  c = Clip(a, zero, six)  m = Mul(x, c)  y = Div(m, six) }"""
    assert said(compare(model_file(tmp_path, text), "openvino")[0]) == ("agrees", [])


def test_an_inner_nan_does_not_excuse_a_fusion(tmp_path, compare):
    text = """g (float[50] x) => (float[50] y) {
        positive = Greater(x, step)  [root] r = Sqrt(x)  y = Where(positive, r, x) }"""
    adapter = spoiler(tmp_path, "return node.name == 'root' and 1.03")
    adapter.write_text(
        adapter.read_text().replace(
            ":= spoil(node)", ":= 'r' not in {o.name for o in model.graph.output} and spoil(node)"
        )
    )
    wrong, right = compare(model_file(tmp_path, text), adapter, "ort-default")
    assert (said(wrong), said(right)) == (("differs", ["root"]), ("agrees", []))


def test_outputs_that_the_spec_leaves_open_are_no_pass(tmp_path, compare):
    model = model_file(tmp_path, "g (uint8[2] x) => (uint8[2] y) { y = Add(x, x) }")
    rows = [compare(model, "ort", more=given(tmp_path, x=x))[0] for x in ([200, 250], [200, 2])]
    assert [(row["verdict"], "leaves elements of `y` open" in row["notes"][-1]) for row in rows] == [
        ("inconclusive", True),
        ("agrees", True),
    ]


def test_small_random_draws_do_not_excuse_a_large_error(tmp_path, compare):
    zeros = changer(tmp_path, "if graph.name == 'g' and len(ys) == 1: ys['y'][:] = 0")
    assert compare(model_file(tmp_path, RANDOM), zeros, more=given(tmp_path, scale=[1e-3]))[0]["verdict"] == "differs"


def test_made_up_inputs_give_one_shape_two_values(tmp_path, compare):
    model = model_file(tmp_path, "g (float[n, 4] x) => (float[n, 4] y) { y = Neg(x) }")
    stale = changer(tmp_path, "ys = session.__dict__.setdefault(str(xs['x'].shape), ys)")
    assert compare(model, stale)[0]["verdict"] == "differs"


def test_one_lucky_run_with_a_further_output_does_not_make_that_node_the_cause_of_a_race(tmp_path, compare):
    model = model_file(tmp_path, "g (float[9] x) => (float[9] y) {a = Abs(x) b = Sqrt(a) [racy] y = Neg(b)}")
    race = f"""luck = __import__("pathlib").Path({str(tmp_path / "luck")!r})
        if (len(graph.node), len(graph.output)) == (3, 2) and not luck.exists(): luck.touch()
        elif len(graph.node) == 3 and len(graph.output) < 3: ys['y'] = ys['y'] * (2 + call)"""
    (row,) = compare(model, changer(tmp_path, race))
    assert said(row) == ("differs", ["racy"]) and (tmp_path / "luck").exists()
