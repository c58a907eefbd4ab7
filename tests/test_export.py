"""Exported tests compile, pass on a right runtime and fail on a wrong one."""

import importlib.util
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from backends.oracle.driver.evaluation import evaluate
from conformance.case_folders import plain_case
from conformance.check.verdict import Checker
from conformance.cli import main
from generators.case import Case, Input
from generators.conditions import from_text
from generators.drawing import draw_cases, draw_profile
from generators.folder import read_cases
from generators.recipes import input_sets
from reports.store import write_files
from tests.command import adapter
from tests.planted import right
from tests.reports.support import command

HARNESSES = Path(__file__).with_name("harnesses")
ODD = 'a"b\\\n*/ ${HOME} @X@ ??/ é %s {{x}}\\'
needs_compiler = pytest.mark.skipif(sys.platform != "linux" or not shutil.which("g++"), reason="needs g++ on Linux")


def drawn(op, *where):
    conditions = tuple(map(from_text, (*where, "empty=no", "consumer=no")))
    return draw_profile("small", op, 0, 60, [conditions])


def passing(backend, op, *where, needs=lambda outputs: True):
    """The input sets of a case that the backend passes tightly."""
    for recipe, case in drawn(op, *where):
        outputs = evaluate(case).outputs
        if 3 < outputs[0].value.size < 500 and outputs[0].value.astype(float).std() > 0.1 and needs(outputs):
            result = Checker(backend).check(sets := input_sets(recipe, case))
            if result.verdict == "pass" and not result.loose:
                return sets
    raise AssertionError(f"no case of {op}")


def saved(folder, sets):
    write_files(folder, plain_case(sets, [evaluate(case) for case in sets]))
    return folder


def with_odd_names(case):
    inputs = tuple(given and replace(given, name=f"{ODD}{n}") for n, given in enumerate(case.inputs))
    return replace(case, inputs=inputs, outputs=tuple(name and ODD + name for name in case.outputs))


def has_open(outputs):
    return any(output.open is not None for output in outputs)


def has_ties(outputs):
    return outputs[0].allowance.any()


def results_of(sources, folder, *flags):
    """By test, what the program made of it. CMake puts the backend's name in."""
    text = "".join(path.read_text("ascii") for path in sources)
    assert set(re.findall(r"\$\{\w+\}|@\w+@", text)) <= {"${BACKEND_NAME}", "${MANIFEST}"}
    statics = re.findall(r"^static .*\n", text, re.MULTILINE)[:2]  # once in a file
    for line in statics:
        head, _, rest = text.partition(line)
        text = head + line + rest.replace(line, "")
    (folder / "all.cpp").write_text(text.replace("${BACKEND_NAME}", "IE_CPU"))
    compiler = ["g++", "-std=c++17", "-trigraphs", "-pedantic-errors", f"-I{HARNESSES}", "all.cpp", "-o", "all", *flags]
    subprocess.run(compiler, cwd=folder, check=True)

    def run():
        printed = subprocess.check_output([folder / "all"], cwd=folder, text=True)
        return dict(line.split(": ", 1) for line in printed.splitlines() if ": " in line)

    return run


def on_openvino(out):
    home = Path(importlib.util.find_spec("openvino").origin).parent
    (out / "com.microsoft").mkdir()
    for path in out.glob("*.prototxt"):
        onnx.save(onnx.load(path), out / "com.microsoft" / f"{path.stem}.onnx")
    library = next(home.glob("libs/libopenvino.so*"))
    return results_of(
        sorted(out.glob("*.cpp")), out, "-isystem", home / "include", library, f"-Wl,-rpath,{library.parent}"
    )


@needs_compiler
def test_tests_for_openvino_hold_on_the_real_runtime(tmp_path, runtimes, capsys):
    openvino, out = runtimes["openvino"], tmp_path / "out"
    cases = {
        "float16": passing(openvino, "BiasGelu", "dtype=float16", "shapes=all symbolic"),
        "integers": passing(openvino, "QuantizeLinear", "dtype=float32", needs=has_ties),
        "two outputs": passing(openvino, "EmbedLayerNormalization", "output mask_index=present"),
        "open": passing(openvino, "GroupQueryAttention", "dtype=float32", needs=has_open),
        "odd": [*map(with_odd_names, passing(openvino, "Gelu", "dtype=float32"))],
        "wrong": read_cases(Path(__file__).with_name("cases") / "Attention-scale-ignored"),
    }
    folders = [
        saved(tmp_path / (ODD.replace("/", "") if name == "odd" else name), sets) for name, sets in cases.items()
    ]
    status, printed = command(capsys, "export", *folders, "--format=openvino", "--out", out)
    assert (status, printed.count("does not pass it today")) == (0, 1)
    results = on_openvino(out)()
    assert (results.pop("onnx_wrong"), [*results.values()]) == ("not close", ["passes"] * 5)
    # Whatever the processor's defaults are: bfloat16, activations in groups of 32, a cache of 8 bits.
    assert [path.read_text().split() for path in out.glob("*.properties")] == [["f32", "0", "f32"]] * 6


@needs_compiler
def test_a_test_for_openvino_fails_on_a_nan_and_on_a_wrong_integer(tmp_path, capsys):
    gelu = Case("Gelu", {}, (Input("X", np.float32([1.5, -2])),), ("Y",))
    ends = {"start": 2, "limit": 9, "delta": 3}
    counting = Case("Range", {}, tuple(Input(name, np.array(n, np.int64)) for name, n in ends.items()), ("Y",))
    folders = saved(tmp_path / "gelu", [gelu]), saved(tmp_path / "range", [counting])
    assert command(capsys, "export", *folders, "--format=openvino", "--out", tmp_path)[0] == 0
    for name, right_input, wrong_input in ("gelu", "{1.5f,", '{std::nanf(""),'), ("range", "{2})", "{1})"):
        text = (tmp_path / f"{name}.cpp").read_text().replace(f"onnx_{name}", f"wrong_{name}")
        (tmp_path / f"wrong_{name}.cpp").write_text(text.replace(right_input, wrong_input))
    passes, fails = dict.fromkeys(["onnx_gelu", "onnx_range"], "passes"), ["wrong_gelu", "wrong_range"]
    assert on_openvino(tmp_path)() == passes | dict.fromkeys(fails, "not close")


def test_a_test_for_openvino_leaves_on_what_its_tolerance_allows(tmp_path, capsys):
    arguments = "export", "Gelu:0:0", "--format=openvino", "--reading=bfloat16 storage", "--out", tmp_path
    assert command(capsys, *arguments)[0] == 0
    assert '{"INFERENCE_PRECISION_HINT", "bf16"}' in next(tmp_path.glob("*.cpp")).read_text()


@needs_compiler
def test_the_lstm_of_the_port_gets_a_tolerance_that_shows_a_wrong_zero_point(tmp_path, shared, capsys):
    vector = shared / "vectors/DynamicQuantizeLSTM-forward"
    assert command(capsys, "export", vector, "--format=openvino", "--backend=openvino", "--out", tmp_path)[0] == 0
    text = (tmp_path / "dynamic_quantize_lstm_forward.cpp").read_text()
    assert max(map(float, re.findall(r"\}, (\S+)f\);", text))) < 1e-5
    for name, zero_point in ("w", 1), ("r", -2):
        wrong = text.replace(f"<int8_t>{{{zero_point}}})", f"<int8_t>{{{zero_point + 1}}})")
        (tmp_path / f"{name}.cpp").write_text(wrong.replace("onnx_dynamic_quantize_lstm_forward", name))
    assert on_openvino(tmp_path)() == {
        "onnx_dynamic_quantize_lstm_forward": "passes",
        "w": "not close",
        "r": "not close",
    }


@needs_compiler
def test_tests_for_optester_take_the_real_outputs_and_no_others(tmp_path, runtimes, capsys):
    ort, out = runtimes["ort"], tmp_path / "out"
    cases = {
        "Half": passing(ort, "SkipLayerNormalization", "dtype=float16", "shapes=symbolic", "output mean=absent"),
        "Ties": passing(ort, "QLinearAdd", "dtype=uint8", needs=has_ties),
        "Open": passing(ort, "GroupQueryAttention", "dtype=float32", needs=has_open),
        "Nibbles": passing(ort, "GatherBlockQuantized", "dtype=int4"),
        "Quantized": passing(ort, "DynamicQuantizeMatMul", "B.dtype=uint8"),
        "Odd": [*map(with_odd_names, passing(ort, "FusedConv", "dtype=float32"))],
    }
    folders = [saved(tmp_path / name, sets[:1]) for name, sets in cases.items()]
    assert command(capsys, "export", *folders, "--format=optester", "--out", out)[0] == 0
    run = results_of(sorted(out.glob("*.cpp")), out)
    cpu, gpu = "CPUExecutionProvider", "CUDAExecutionProvider"
    # Where the CPU has no kernel for the types, OpTester runs nothing on it, and another provider must not stand in.
    for shift, providers, verdict in (
        (0, cpu, "passes"),
        (1, cpu, "not close"),
        (0, "", "not close"),
        (0, gpu, "not close"),
    ):
        for name, (case, *_) in cases.items():
            (out / f"{name}.providers").write_text(providers)
            for n, got in enumerate(Checker(ort).check([case]).readings.got):
                error = shift * (0.02 * np.abs(got).max(initial=0) if got.dtype.kind == "f" else -np.sign(got))
                (out / f"{name}.{n}.got").write_text(" ".join(map(repr, (got.astype(float) + error).ravel().tolist())))
        assert run() == dict.fromkeys(cases, verdict)
    for name, (case, *_) in cases.items():
        fields = (out / f"{name}.given").read_bytes().decode().split("\0")
        for given, text, numbers in zip(filter(None, case.inputs), fields[:-1:2], fields[1::2], strict=True):
            constant, *values = map(float, numbers.split())
            assert (text, constant) == (given.name, given.constant)
            assert values[: given.value.size] == given.value.astype(float).ravel().tolist()


def test_a_case_that_needs_bound_buffers_is_not_exported_for_optester(tmp_path, capsys):
    status, printed = command(capsys, "export", "SparseAttention:0:1", "--format=optester", "--out", tmp_path)
    assert (status, "OpTester binds no buffers" in printed, [*tmp_path.iterdir()]) == (2, True, [])


def outcomes(folder):
    """Without anything of ours, nor onnx."""
    blocked = "backends", "conformance", "generators", "onnx", "ml_dtypes", "hypothesis"
    script = f"import sys, pytest; sys.modules.update(dict.fromkeys({blocked})); pytest.main()"
    arguments = ["-rA", "--disable-plugin-autoload", "-p", "no:cacheprovider"]
    printed = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=folder, text=True)
    return {name: word for word, name in re.findall(r"^(PASSED|FAILED) \S+::test_(\w+)", printed, re.MULTILINE)}


def test_python_tests_need_only_numpy_and_the_runtime(tmp_path, runtimes, capsys):
    ort, openvino = runtimes.values()
    wrong = adapter(tmp_path, "wrong", "y *= np.float32(1.0001)")
    cases = {
        "plain": ("ort", [*map(with_odd_names, passing(ort, "GroupQueryAttention", needs=has_open))]),
        "strings": ("ort", [next(case for _, case in drawn("Tokenizer") if Checker(ort).check([case]).reading)]),
        "settings": ("ort-default", passing(ort, "QLinearAdd", needs=has_ties)),
        "bound": ("ort", passing(ort, "SparseAttention", "dtype=float32")),
        "bits": ("openvino", passing(openvino, "Gelu", "dtype=bfloat16")),
        "lstm": ("openvino", passing(openvino, "DynamicQuantizeLSTM")),
        "own": (adapter(tmp_path, "own"), passing(ort, "Gelu", "dtype=float32")),
        "wrong": (wrong, passing(ort, "Gelu", "dtype=float32")),
    }
    for name, (backend, sets) in cases.items():
        arguments = saved(tmp_path / name, sets), "--format=pytest", "--backend", backend, "--out", tmp_path / "out"
        assert command(capsys, "export", *arguments)[0] == 0
    assert outcomes(tmp_path / "out") == dict.fromkeys(cases, "PASSED") | {"wrong": "FAILED"}


def test_a_case_that_the_backend_fails_gets_the_reading_of_its_other_cases(tmp_path, capsys):
    folder = Path(__file__).with_name("cases") / "DynamicQuantizeLSTM-input-forget-ignored"
    for options, reading in ((), "float"), (("--backend=ort",), "quantized"), (("--reading=spec",), "quantized"):
        out = tmp_path / f"{reading}{options}"
        assert command(capsys, "export", folder, "--format=openvino", *options, "--out", out)[0] == 0
        assert f"under the reading: {reading} activations" in next(out.glob("*.cpp")).read_text()


def test_a_bad_case_costs_only_itself_and_no_file_is_overwritten(tmp_path, capsys):
    arguments = "export", "BiasDropout:0:0", tmp_path / "none", "Gelu:0:0", "--format=optester", "--out", tmp_path
    assert command(capsys, *arguments, "--reading=spec")[0] == 2
    (written,) = tmp_path.iterdir()
    written.write_text("mine")
    assert command(capsys, "export", *arguments[3:], "--reading=spec")[0] == 2
    assert written.read_text() == "mine"


def test_generate_writes_the_outputs_of_a_reading(tmp_path, capsys):
    arguments = "generate", "--op=DynamicQuantizeMatMul", "--where=empty=no", "--examples=3", "--out", tmp_path
    assert command(capsys, *arguments, "--reading=float activation")[0] == 2
    assert command(capsys, *arguments, "--reading=float activations")[0] == 0
    for folder in tmp_path.iterdir():
        stored = onnx.numpy_helper.to_array(onnx.load_tensor(folder / "test_data_set_0/output_0.pb"))
        assert np.array_equal(stored, right(read_cases(folder)[0], "float activations")[0])
    assert len([*tmp_path.iterdir()]) == 3


def test_a_test_that_is_blind_says_so(tmp_path, capsys):
    def notes(case, *options):
        arguments = saved(tmp_path / case.op, [case]), "--out", tmp_path / f"{case.op}{options}".replace("/", "")[-60:]
        return command(capsys, "export", *arguments, *options)[1]

    gelu = Case("Gelu", {}, (Input("X", np.array([3000, -2.7], np.float32)),), ("Y",))
    backend = adapter(tmp_path, "off", "y[1] += 4e-4")
    assert "too coarse" in notes(gelu, "--backend", backend, "--format=openvino")
    assert "too coarse" not in notes(gelu, "--backend", backend, "--format=pytest")
    values = {"x": np.float32([0.75]), "scale": np.array(0.3, np.float32), "zero": np.array(0, np.uint8)}
    at_a_tie = Case("QuantizeLinear", {}, tuple(map(Input, values, values.values())), ("y",))
    notes(at_a_tie, "--reading=spec", "--format=openvino")
    assert "quiet_NaN" not in next(tmp_path.glob("QuantizeLinear(*/*.cpp")).read_text()


def test_a_reading_is_claimed_only_of_a_backend_that_has_shown_it(tmp_path, capsys):
    (tmp_path / "stub.py").write_text("def load(model): raise NotImplementedError")
    arguments = "export", "DynamicQuantizeMatMul:0:0", "--format=openvino", "--out", tmp_path
    assert command(capsys, *arguments, "--reading=float activations; quantized activations")[0] == 2
    assert "--reading names another" in command(capsys, *arguments, "--backend", tmp_path / "stub.py")[1]
    assert "reading of" not in next(tmp_path.glob("*.cpp")).read_text()


def test_an_exported_test_notices_a_regression_in_the_users_adapter(tmp_path):
    backend = adapter(tmp_path, "port")
    number = next(
        n for n, (_, case) in enumerate(draw_cases("Gelu", 0, 9)) if case["X"].dtype == "f4" and case["X"].size > 4
    )
    assert (
        main(["export", f"Gelu:0:{number}", "--format=pytest", "--backend", backend, "--out", str(tmp_path / "out")])
        == 0
    )

    def status():
        return subprocess.run(
            [sys.executable, "-B", "-m", "pytest", "-q", "out"], cwd=tmp_path, capture_output=True
        ).returncode

    assert status() == 0
    adapter(tmp_path, "port", "y += 1")
    assert status() == 1
    Path(backend).unlink()  # as in another repository, where the copy within the test runs
    assert status() == 0
