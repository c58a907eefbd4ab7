"""Offline optimisers as backends: an adapter's `rewrite`, the two built-in tools, and whose fault a failure is."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import onnx
import pytest

from backends.kinds import TOOLS
from backends.oracle.driver.catalog import named
from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend, Outcome
from backends.specs import resolve
from backends.worker_process import Optimiser
from conformance.check.blame import blame
from conformance.check.diagnose import Hints
from conformance.check.verdict import Checker
from conformance.findings.build import build_finding
from conformance.known.load import load_known
from generators.errors import InputError
from generators.folder import read_cases
from generators.model import graph_case
from reports.store import write_files
from tests.backends.support import ROOT, installed
from tests.command import opconform, results

# A tool that writes the model which the original's doc string spells out, or runs that text if it is no model.
AS_TOLD = """
import onnx

def rewrite(model):
    text = onnx.load_model_from_string(model).doc_string
    return onnx.parser.parse_model(text).SerializeToString() if text.startswith("<") else eval(text)
"""
# It takes any graph with an Erf for a Gelu, and so is wrong on near misses.
CARELESS = """
import onnx

def rewrite(model):
    model = onnx.load_model_from_string(model)
    graph = model.graph
    if any(node.op_type == "Erf" for node in graph.node) and len(graph.output) == len(graph.input) == 1:
        del graph.node[:]
        graph.node.append(onnx.helper.make_node("Gelu", ["x"], [graph.output[0].name], domain="com.microsoft"))
        model.opset_import.add(domain="com.microsoft", version=1)
    return model.SerializeToString()
"""
HEADER = '<ir_version: 8, opset_import: ["": 17, "com.microsoft": 1, "local": 1]> '
SUM = "g (float[1,2,320] x, float[320] b, float[1,2,320] s) => (float[1,2,320] y)"
PLAIN_SUM = SUM + "{ t = Add(x, b) y = Add(t, s) }"
PRODUCT = "g (float[3,2] a, float[3] b) => (float[2] y)"
LOOKUP = "g ({}[2] ids, float[2] unused) => (float[2] y) <float[3] w = {{1, 2, 3}}> {{ y = Gather(w, ids) }}"


def case_of(original, rewritten=""):
    model = onnx.parser.parse_model(HEADER + original)
    model.doc_string = HEADER + rewritten if rewritten.startswith("g ") else rewritten
    rng, feeds = np.random.default_rng(0), {}
    for info in model.graph.input:
        declared = info.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(declared.elem_type)
        feeds[info.name] = rng.uniform(0, 3, [dim.dim_value for dim in declared.shape.dim]).astype(dtype)
    return graph_case(model, feeds, "Gelu")


@pytest.fixture(scope="module")
def as_told(tmp_path_factory):
    path = tmp_path_factory.mktemp("tool") / "as_told.py"
    path.write_text(AS_TOLD)
    with Backend(resolve(str(path)), 60) as backend:
        yield backend


@pytest.fixture(scope="module")
def tools():
    with Backend(installed("ort-transformers"), 60) as ort, Backend(installed("onnxscript"), 60) as script:
        yield {"ort-transformers": ort, "onnxscript": script}


def repro(folder, python=sys.executable):
    return subprocess.run([python, folder / "repro.py"], capture_output=True, text=True)


def folder_of_finding(result, backend, out):
    finding, files = build_finding(result, result.causes[0], backend, [])
    write_files(out, files)
    return out / finding.case


def test_a_right_rewrite_that_a_kernel_gets_wrong_is_not_the_tools_fault(as_told, runtimes):
    fused = PRODUCT + "{ y = com.microsoft.FusedMatMul<transA=1>(a, b) }"
    assert Checker(runtimes["ort"]).check([case_of(fused)]).verdict == "mismatch"
    result = Checker(as_told).check([case_of(PRODUCT + "{ t = Transpose(a) y = MatMul(t, b) }", fused)])
    assert (result.verdict, result.outcome.stand_in) == ("pass", "its kernels compute it wrongly")


def test_a_rewrite_is_judged_where_no_kernel_exists(as_told, tmp_path):
    fused = SUM + "{{ y = com.microsoft.BiasAdd(x, b, {}) }}"
    right, wrong = (Checker(as_told).check([case_of(PLAIN_SUM, fused.format(skip))]) for skip in "sx")
    assert right.verdict == "pass" and "no CPU kernel for BiasAdd" in right.outcome.stand_in
    assert wrong.verdict == "mismatch" and "it became BiasAdd; the oracle evaluated" in wrong.fusion

    invalid = Checker(as_told).check([case_of(PLAIN_SUM, SUM + "{ y = com.microsoft.BiasAdd(x, s, b) }")])
    assert "is invalid or computes" in repro(folder_of_finding(invalid, as_told, tmp_path)).stderr

    folder = folder_of_finding(wrong, as_told, tmp_path)
    assert "The tool still writes rewritten.onnx" in repro(folder).stderr
    (folder / "adapter.py").write_text("def rewrite(model): return model")
    assert repro(folder).returncode == 0


@pytest.mark.parametrize(
    ("rewritten", "verdict", "words"),
    [
        (SUM + "{ y = Sum(x, b, s) }", "pass", ""),
        (SUM + "{ y = Add(x, b) }", "mismatch", ""),
        # It is exact in real numbers, and ONNX Runtime computes it as it is written.
        (SUM + "{ t = Sum(x, b, s) h = Cast<to=10>(t) y = Cast<to=1>(h) }", "mismatch", ""),
        # The oracle takes nodes in any order, and local functions, as ONNX Runtime does.
        (SUM + "{ y = Identity(t) t = com.microsoft.BiasAdd(x, b, s) }", "pass", ""),
        (
            SUM + '{ y = local.f(x, b, s) } <domain: "local", opset_import: ["com.microsoft": 1]>'
            "f (p, q, r) => (o) { o = com.microsoft.BiasAdd(p, q, r) }",
            "pass",
            "",
        ),
        (SUM.replace("(float[1,2,320] y", "(float[1,2,320] t, float[1,2,320] y") + PLAIN_SUM[len(SUM) :], "pass", ""),
        (PLAIN_SUM.replace(" y", " z"), "error", "lacks the output `y`"),
        (PLAIN_SUM.replace(" b", " c"), "error", "needs an input `c`"),
        (SUM.replace(", float[1,2,320] s", "") + "{ y = Add(x, b) }", "mismatch", "it has lost the input `s`"),
        (SUM + "{ y = Add(x, gone) }", "error", "the rewritten model is invalid"),
        (SUM + "{ y = local.Unknown(x, b, s) }", "error", "the rewritten model is invalid"),
        (SUM + "{ y = com.microsoft.BiasAdd(x, s, b) }", "error", "the rewritten model is invalid"),
        (SUM + "{ y = com.microsoft.SkipLayerNormalization(x, b, s) }", "error", "that graph is invalid"),
        # A standard node after a contrib one is held to its rules too.
        (SUM + "{ t = com.microsoft.BiasAdd(x, b, s) y = Transpose<perm=[1, 0]>(t) }", "error", "is invalid"),
        (SUM + "{ t = com.microsoft.BiasAdd(x, b, s) u = PRelu(b, s) y = Identity(t) }", "error", "must broadcast"),
        (PLAIN_SUM.replace("[1,2,320]", "[1,3,320]"), "error", "that graph is invalid: input `x` has shape"),
        ("1 / 0", "error", "ZeroDivisionError"),
        ("__import__('os').abort()", "crash", ""),
        ("None", "error", "rewrite() returned None"),
        ("onnx.load_model_from_string(model)", "error", "of type ModelProto, not the bytes"),
        ("b'no model'", "error", "not an ONNX model"),
        ("model[:-3]", "error", ""),
        ("exec('raise NotImplementedError(\"too new\")')", "unsupported", "too new"),
    ],
)
def test_a_rewrite_is_judged_on_its_merits(rewritten, verdict, words, as_told):
    result = Checker(as_told).check([case_of(PLAIN_SUM, rewritten)])
    assert result.verdict == verdict, result.why
    assert words in f"{result.why} {result.fusion}"
    assert all(cause.by == "the optimiser" for cause in result.causes)


def test_an_input_may_be_retyped_or_dropped_if_the_outputs_stay_right(as_told):
    narrowed = LOOKUP.format("int32").replace(", float[2] unused", "")
    assert Checker(as_told).check([case_of(LOOKUP.format("int64"), narrowed)]).verdict == "pass"

    cast = "g ({}[1] ids) => (double[1] y) {{ y = Cast<to=11>(ids) }}"
    case = case_of(cast.format("int64"), cast.format("int32"))
    huge = replace(case, inputs=(replace(case.inputs[0], value=np.array([2**40])),))
    assert "has become int32, which cannot hold its values" in Checker(as_told).check([huge]).why


def test_a_rewrite_that_neither_a_kernel_nor_the_oracle_can_vouch_for_is_no_pass(as_told):
    infinite = SUM + "{ z = Sub(x, x) n = Div(z, z) t = Mul(x, n) y = com.microsoft.BiasAdd(t, b, s) }"
    assert Checker(as_told).check([case_of(PLAIN_SUM, infinite)]).verdict == "inconclusive"
    unknown = SUM + "{ t = com.microsoft.BiasAdd(x, b, s) q = SequenceConstruct(t) y = ConcatFromSequence<axis=0>(q) }"
    assert Checker(as_told).check([case_of(PLAIN_SUM, unknown)]).verdict == "unsupported"


def test_a_kernels_limit_is_not_laid_to_the_tool_where_the_oracle_cannot_follow(as_told):
    """The CPU rotates only heads of 16, and the length of the cache that a later node reads is open."""
    ends = "g (float[1,1,8] q, float[1,1,8] v) => (float[1,1,1,8] y)"
    constants = "<int32[1] lengths = {0}, int32 total = {1}, float[1,4] cos = {1,1,1,1}, float[1,4] sin = {0,0,0,0}>"
    attention = "com.microsoft.GroupQueryAttention<num_heads=1, kv_num_heads=1, do_rotary=1>"
    constants = constants.replace(">", ", float[1,1,0,8] past = {}>")
    fused = f"{ends} {constants} {{ o, k, c = {attention}(q, q, v, past, past, lengths, total, cos, sin) y = Neg(c) }}"
    original = ends + "<int64[1] axes = {1}> { c = Unsqueeze(v, axes) y = Neg(c) }"
    result = Checker(as_told).check([case_of(original, fused)])
    assert result.verdict == "inconclusive" and "head_size shall be a multiple of 16" in result.outcome.stand_in


def test_a_default_may_be_written_out_as_its_decimal_number(as_told):
    ends = "g (double[8] x) => (double[8] y)"
    by_hand = ends + "<double alpha = {%s}> { n = Neg(x) y = Mul(n, alpha) }"
    cases = [case_of(ends + "{ n = Neg(x) y = LeakyRelu(n) }", by_hand % alpha) for alpha in ("0.01", "0.01000001")]
    right, wrong = (Checker(as_told).check([case]) for case in cases)
    assert "the decimal number" in right.reading and wrong.verdict == "mismatch"


def test_the_layer_normalization_of_old_opsets_has_the_type_of_its_scale():
    body = "g (float[4] x, float16[4] w) => (float16[4] y) { y = LayerNormalization(x, w) }"
    model = onnx.parser.parse_model('<ir_version: 8, opset_import: ["": 10]> ' + body)
    case = graph_case(model, {"x": np.float32([1, 1, -1, -1]), "w": np.float16([2, 2, 2, 2])}, "Gelu")
    (output,) = evaluate(case).outputs
    assert output.dtype == np.float16 and output.rounded().tolist() == [2, 2, -2, -2]


def test_a_users_careless_rewrite_from_the_run_to_the_known_finding(tmp_path):
    (tmp_path / "careless.py").write_text(CARELESS)
    run = "run", "--suite=fusions", "--op=Gelu", "--backend=careless.py", "--examples=12", "--no-shrink", "-n0"
    assert opconform(*run, "--out=new", cwd=tmp_path).returncode == 1
    found = results(tmp_path / "new")
    assert found["cells"][0]["counts"]["pass"] > 0 < found["cells"][0]["fused"]
    finding = next(one for one in found["findings"] if one["verdict"] == "mismatch")
    assert "it passes without the rewrite; it became Gelu" in finding["fusion"]

    folder = tmp_path / "new" / finding["case"]
    assert [node.op_type for node in onnx.load(folder / "rewritten.onnx").graph.node] == ["Gelu"]
    assert repro(folder).returncode == 1
    export = "export", folder, "--backend=careless.py", "--out=tests"
    assert "only --format pytest" in opconform(*export, "--format=openvino", cwd=tmp_path).stderr
    assert opconform(*export, "--format=pytest", cwd=tmp_path).returncode == 0
    exported = subprocess.run([sys.executable, "-m", "pytest", "tests"], cwd=tmp_path, capture_output=True, text=True)
    assert "AssertionError" in exported.stdout
    (folder / "adapter.py").write_text("def rewrite(model): return model")
    assert repro(folder).stdout == "The outputs are right.\n"

    assert opconform("draft", "new", "--out=known.toml", cwd=tmp_path).returncode == 0
    assert opconform(*run, "--known=known.toml", cwd=tmp_path).returncode == 0


def test_single_ops_are_refused(as_told, tmp_path):
    done = opconform("run", "--op=Gelu", f"--backend={as_told.spec.name}", "-n0", cwd=tmp_path)
    assert done.returncode == 2 and "--suite fusions" in done.stderr


def test_an_adapter_with_load_keeps_a_function_named_rewrite_to_itself(tmp_path):
    (path := tmp_path / "both.py").write_text("def rewrite(model): 1 / 0\ndef load(model): return lambda inputs: []")
    with Backend(resolve(str(path)), 60) as backend:
        assert not backend.rewrites and backend.run(b"", [{}]).status == "ran"


def test_a_rewrite_needs_onnx_runtime_beside_it(tmp_path):
    (path := tmp_path / "alone.py").write_text("import sys\nsys.modules['onnxruntime'] = None\nrewrite = bytes")
    with Backend(resolve(str(path)), 60) as backend, pytest.raises(InputError, match="needs onnxruntime in its Python"):
        backend.version  # noqa: B018


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "llama"}, "model_type must be one of bart, bert"),
        ({"num_heads": 2}, "set both or neither"),
        ({"fusion_options": {"enable_gleu": False}}, "no attribute enable_gleu"),
    ],
)
def test_a_mistaken_setting_of_a_tool_is_named(settings, message):
    spec = replace(installed("ort-transformers"), settings=settings)
    with Backend(spec, 60) as backend, pytest.raises(InputError, match=message):
        backend.version  # noqa: B018


GELU = """g (float[4] x) => (float[4] y{}) <float root = {{1.4142135}}, float one = {{1}}, float half = {{0.5}}>
    {{ d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Mul(m, half) }}"""


@pytest.mark.parametrize("name", ["ort-transformers", "onnxscript"])
def test_a_built_in_tool_fuses(name, tools):
    result = Checker(tools[name]).check([case_of(GELU.format(""))])
    assert (result.verdict, result.outcome.execution, result.outcome.stand_in) == ("pass", "Gelu", "")
    assert tools[name].is_listed


def test_a_finding_names_the_fusion_of_orts_tool_and_its_option_mends_it(tools, tmp_path):
    backend, case = tools["ort-transformers"], case_of(GELU.format(", float[4] e"))
    result = Checker(backend).check([case])
    assert [cause.by for cause in result.causes] == ["FusionGelu"]
    way_around = "to work around it, turn off FusionOptions.enable_gelu"
    assert f"it became Gelu; FusionGelu causes the failure; {way_around}" in result.fusion
    failed = repro(folder_of_finding(result, backend, tmp_path), backend.spec.command[0])
    assert failed.returncode == 1 and "Graph output (e) does not exist" in failed.stderr
    with Backend(replace(backend.spec, settings={"fusion_options": {"enable_gelu": False}}), 60) as mended:
        assert Checker(mended).check([case]).verdict == "pass"


def test_a_finding_names_the_rules_of_onnxscript(tools, tmp_path):
    body = "g (int32[2,2] a) => (int32[2,2] y) <int32 two = {2}> { p = MatMul(a, a) y = Div(p, two) }"
    result = Checker(backend := tools["onnxscript"]).check([case_of(body)])
    assert [cause.by for cause in result.causes] == ["fused_matmul_rule_sets"]
    failed = repro(folder_of_finding(result, backend, tmp_path), backend.spec.command[0])
    assert failed.returncode == 1 and "of operator (FusedMatMul) is invalid" in failed.stderr


def test_a_step_that_fails_only_while_later_ones_are_off_is_not_blamed():
    def rerun(off=False, without=()):
        """`early` raises an error only if `late` is off, and `late` always does."""
        on = set() if off else {"early", "late"} - {*without}
        status, message = ("error", max(on)) if on else ("ran", "")
        return "error" if on else "pass", Outcome(status, [], "load", message)

    optimiser = Optimiser(["early", "late"], "", "without the rewrite", is_offline=True)
    assert blame(optimiser, rerun()[1], "error", rerun).by == "late"


@pytest.mark.parametrize("entry", [one for one in load_known() if one.backend in TOOLS], ids=lambda entry: entry.id)
def test_a_witness_shows_its_fault_and_no_kernel_is_under_suspicion(entry, tools):
    result = Checker(tools[entry.backend], lambda case: Hints(named(entry.diagnosis), only_likely=True)).check(
        read_cases(entry.witness)
    )
    assert any(map(entry.shows, result.causes)), result.why
    assert "a kernel may be at fault" not in result.fusion


def test_the_page_counts_the_faults():
    page = " ".join((ROOT / "docs/fusions.md").read_text(encoding="utf-8").split())
    ort, script = (len({one.fault for one in load_known() if one.backend == name}) for name in TOOLS)
    assert f"{ort} faults of ONNX Runtime's tool, and [{script} of ONNX Script]" in page
