import json
import os
import re
import subprocess
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from backends.adapters._common import ON_ARM
from backends.kinds import KINDS
from backends.oracle.driver.catalog import FORMULAS
from backends.oracle.driver.evaluation import evaluate
from benchmarks.corpus import Stored, is_close
from benchmarks.defects import AT_A_REAL_SIZE, defects_of
from benchmarks.sharp import DERIVED, plant
from conformance.case_folders import allowance_around_stored, allowances_of
from conformance.corpus import write
from conformance.corpus.case import CorpusCase, Unfit
from conformance.corpus.chosen import read_chosen
from conformance.known.load import load_known
from conformance.ops import select_ops
from generators.case import Case, Input
from generators.drawing import draw_cases, draw_profile
from generators.dtypes import from_adapter, is_float
from generators.folder import read_cases, read_outputs, read_tensor
from generators.ops import GENERATORS
from generators.traits import traits
from tests.command import OPCONFORM
from tests.reports.support import ROOT, command

PAGE = (ROOT / "docs/corpus.md").read_text(encoding="utf-8")
LOOP, FOR_THE_RUNNER = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


def written(capsys, out, *ops):
    assert command(capsys, "generate", "--corpus", "--out", out, *(["--op", *ops] if ops else []))[0] == 0
    return json.loads((out / "manifest.json").read_bytes())["cases"]


def script(text, *arguments):
    return subprocess.run([sys.executable, "-c", text, *arguments], capture_output=True, text=True)


def check_format(folder):
    model, (case,) = onnx.load(folder / "model.onnx"), read_cases(folder)
    for info in (*model.graph.input, *model.graph.output):
        assert all(axis.HasField("dim_value") for axis in getattr(info.type, info.type.WhichOneof("value")).shape.dim)
    evaluation, tolerance = evaluate(case), json.loads((folder / "data.json").read_bytes())
    assert set(tolerance) == {"atol", "rtol"}
    for stored, allowance in zip(read_outputs(folder)[0], allowances_of(evaluation), strict=True):
        flat = (
            tolerance["atol"] + tolerance["rtol"] * np.abs(np.nan_to_num(stored.astype(float)))
            if is_float(stored.dtype)
            else 0
        )
        assert np.all(allowance <= flat * (1 + 1e-9)), folder.name


def result_on(backend, folder):
    """As a harness with `allclose` sees it."""
    stored = Stored(folder)
    outcome = backend.run(stored.case.model, [stored.case.feeds()], 20)
    if outcome.status != "ran":
        return "refused" if outcome.status == "unsupported" else "failed"
    got = [from_adapter(one, right.dtype) for one, right in zip(outcome.outputs[0], stored.spec.outputs)]
    is_typed = [one.dtype for one in got] == [right.dtype for right in stored.spec.outputs]
    return "passed" if is_typed and stored.accepts(got) else "failed"


def test_the_whole_corpus(tmp_path, capsys, runtimes):
    """In one test, so that it is written once."""
    cases = written(capsys, corpus := tmp_path / "corpus")
    assert [case["id"] for case in cases] == [one.id for one in read_chosen()], "run python -m tools.choose_corpus"
    assert len({case["id"] for case in cases}) == len(cases)
    assert {case["op"] for case in cases} == set(GENERATORS) & set(FORMULAS) == set(select_ops(None))
    files = [path for path in corpus.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) <= 25_000_000
    assert max(len(str(path.relative_to(corpus))) for path in files) < 200  # Windows takes 260 in all
    assert sum(case["traits"]["form"] == "common" for case in cases) > len(cases) / 2
    for case in cases:
        check_format(corpus / case["path"])

    for name, backend in runtimes.items():
        unmarked = [case for case in cases if name not in case["failed_by"] + case["refused_by"]]
        results = {case["id"]: result_on(backend, corpus / case["path"]) for case in unmarked}
        assert [one for one, result in results.items() if result == "failed"] == []
        assert Counter(results.values())["passed"] > 0.98 * len(results) > 300  # a processor may lack a kernel

    done = script(LOOP, corpus)
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(done.stdout.split()[0]) > len(cases) / 3


@pytest.mark.parametrize("name", ["ort", "openvino"])
def test_the_marked_faults_are_shown(tmp_path, capsys, runtimes, name):
    cases = written(
        capsys, tmp_path, "FusedGemm", "QLinearSoftmax", "SkipLayerNormalization", "RotaryEmbedding", "QMoE"
    )
    here = (), ("arm64" if ON_ARM else "x86",)
    certain = {one.id for one in load_known() if one.backend == name and one.cpu in here and not one.intermittent}
    marked = {fault for case in cases for fault in case["known"]} & certain
    failed = [
        case
        for case in cases
        if marked & {*case["known"]} and result_on(runtimes[name], tmp_path / case["path"]) == "failed"
    ]
    assert marked and marked <= {fault for case in failed for fault in case["known"]}


def test_each_known_fault_has_a_case_unless_the_format_cannot_show_it():
    marked = {fault for one in read_chosen() for fault in one.known}
    known = {entry.id: entry for entry in load_known() if entry.suite == "ops"}
    assert marked <= known.keys()
    for entry in (known[name] for name in known.keys() - marked if known[name].backend in ("ort", "openvino")):
        if not (entry.cpu or entry.applies_to(KINDS[entry.backend].listed_version, ())):
            continue
        cases = read_cases(entry.witness)
        spec = evaluate(cases[0])
        has_other_shapes = any(option.changes_shapes for options in spec.asked.readings for option in options)
        is_exact = all(np.isfinite(one).all() for one in allowances_of(spec)) and not has_other_shapes
        assert len(cases) > 1 or traits(cases[0])["shapes"] != "static" or not is_exact, entry.id


def test_the_loop_of_the_page_is_short_and_can_fail(tmp_path, capsys):
    assert len([line for line in LOOP.splitlines() if line]) <= 20
    cases = written(capsys, tmp_path, "Gelu")
    spoilt = next(case for case in cases if case["traits"]["form"] == "common")
    file = tmp_path / spoilt["path"] / "test_data_set_0/output_0.pb"
    tensor = onnx.load_tensor(file)
    onnx.save_tensor(
        numpy_helper.from_array(np.asarray(numpy_helper.to_array(tensor) * np.float32(1.001)), tensor.name), file
    )
    done = script(LOOP, tmp_path)
    assert (done.returncode, done.stdout.split()[-1]) == (1, spoilt["id"])


def test_the_cases_for_onnx_test_runner(tmp_path, capsys, runtimes):
    """It takes each subfolder for a data set, and splits the lines of config.txt at their colon."""
    cases = written(capsys, tmp_path / "corpus", "DynamicQuantizeMatMul", "MatMulNBits", "QuickGelu")
    assert script(FOR_THE_RUNNER, tmp_path / "corpus", tmp_path / "cases").returncode == 0
    copied = [case for case in cases if (tmp_path / "cases" / case["id"]).exists()]
    assert any(case["readings"].get("ort") for case in copied)
    for folder in (tmp_path / "cases" / case["id"] for case in copied):
        assert [path.name for path in folder.iterdir() if path.is_dir()] == ["test_data_set_0"]
        config = dict(line.split(":") for line in (folder / "config.txt").read_text().splitlines())
        tolerance = {
            "atol": float(config["per_sample_tolerance"]),
            "rtol": float(config["relative_per_sample_tolerance"]),
        }
        assert tolerance == json.loads((folder / "data.json").read_bytes())
        (case,) = read_cases(folder)
        (got,) = runtimes["ort"].run(case.model, [case.feeds()]).outputs
        assert all(is_close(*pair, tolerance) for pair in zip(got, read_outputs(folder)[0], strict=True)), folder.name


@pytest.mark.parametrize("op", ["FusedMatMul", "QLinearAdd", "SkipLayerNormalization", "RotaryEmbedding"])
def test_it_catches_what_the_suite_catches(tmp_path, capsys, op):
    stored = [Stored(tmp_path / case["path"]) for case in written(capsys, tmp_path, op)]
    drawn = list(draw_cases(op, 5, 60))
    defects = [one for one in defects_of(op, [evaluate(case) for _, case in drawn], 5) if one.kind != AT_A_REAL_SIZE]
    plantings = plant(defects, ((True, *one) for one in drawn), {DERIVED})
    caught = [defect for defect, planting in plantings.items() if DERIVED in planting.caught_by]
    assert len(caught) > 8
    assert [defect.name for defect in caught if not any(one.catches(defect) for one in stored)] == []


def test_ids_do_not_depend_on_the_processor(tmp_path):
    """These ops' inputs go through BLAS or through NumPy's vectorised functions."""
    ops = ["Inverse", "RotaryEmbedding", "GroupQueryAttention", "LinearAttention"]
    dispatched = " ".join(np.show_config(mode="dicts")["SIMD Extensions"].get("found", ()))
    plainest = os.environ | {"NPY_DISABLE_CPU_FEATURES": dispatched, "OPENBLAS_CORETYPE": "Nehalem"}
    subprocess.run([*OPCONFORM, "generate", "--corpus", "--out", tmp_path, "--op", *ops], env=plainest, check=True)
    ids = [case["id"] for case in json.loads((tmp_path / "manifest.json").read_bytes())["cases"]]
    assert ids == [one.id for one in read_chosen() if one.op in ops]


def test_a_case_that_comes_out_otherwise_is_named(tmp_path, capsys, monkeypatch):
    chosen = next(one for one in read_chosen() if one.op == "Gelu" and one.common and not one.witness)
    chosen.seed += 1
    monkeypatch.setattr(write, "read_chosen", lambda: [chosen])
    status, printed = command(capsys, "generate", "--corpus", "--op=Gelu", "--out", tmp_path)
    assert status == 0 and chosen.id in printed and "warning" in printed
    assert not (tmp_path / "Gelu" / chosen.id).exists()


def test_nothing_is_written_over(tmp_path, capsys):
    cases = written(capsys, tmp_path, "Gelu")
    assert written(capsys, tmp_path, "gelu") == cases
    status, printed = command(capsys, "generate", "--corpus", "--op=Affine", "--out", tmp_path)
    assert status == 2 and "manifest.json exists with other content" in printed and not (tmp_path / "Affine").exists()
    (edited := tmp_path / cases[-1]["path"] / "data.json").write_text("{}")
    assert command(capsys, "generate", "--corpus", "--op=Gelu", "--out", tmp_path)[0] == 2
    assert edited.read_text() == "{}"


@pytest.mark.parametrize("option", ["--seed=0", "--examples=50", "--where=dtype=float32", "--reading=spec"])
def test_the_options_of_drawn_cases_are_refused(tmp_path, capsys, option):
    status, printed = command(capsys, "generate", "--corpus", option, "--out", tmp_path / "out")
    assert status == 2 and "does not go with --corpus" in printed and not (tmp_path / "out").exists()


def test_generate_needs_ops_or_the_corpus(tmp_path, capsys):
    status, printed = command(capsys, "generate", "--out", tmp_path)
    assert status == 2 and "--op" in printed and "--corpus" in printed


def node(op, outputs=("output",), **inputs):
    return Case(
        op,
        {},
        tuple(None if value is None else Input(name, np.asarray(value)) for name, value in inputs.items()),
        outputs,
    )


ONES, HALF = np.ones((4, 8), np.float32), np.float32(0.5)


@pytest.mark.parametrize(
    ("settled", "unsettled"),
    [
        (
            node("BitmaskDropout", data=ONES, ratio=HALF, training_mode=False),
            node("BitmaskDropout", data=ONES, ratio=HALF, training_mode=True),
        ),
        (
            node("BitmaskDropout", ("output", "mask"), data=ONES),
            node("BitmaskDropout", ("output", "mask"), data=ONES[:3]),
        ),
        (
            node(
                "DynamicTimeWarping",
                input=ONES - np.eye(4, 8, dtype=np.float32) + np.arange(4, dtype=np.float32)[::-1, None],
            ),
            node("DynamicTimeWarping", input=ONES),
        ),
        (
            node("Range", ("Y",), start=np.float32(0), limit=np.float32(0.35), delta=np.float32(0.1)),
            node("Range", ("Y",), start=np.float32(0), limit=np.float32(0.3), delta=np.float32(0.1)),
        ),
    ],
    ids=["a random draw", "spare bits", "paths that tie", "a last element at the limit"],
)
def test_a_case_with_other_right_answers_has_no_stored_tolerance(settled, unsettled):
    assert all(np.isfinite(one).all() for one in allowances_of(evaluate(settled))) and CorpusCase(settled).files
    assert all(np.isinf(one).all() for one in allowances_of(evaluate(unsettled)))
    with pytest.raises(Unfit, match="many right answers"):
        CorpusCase(unsettled)


def test_an_output_with_open_elements_is_not_compared():
    def has_an_open_cache(case):
        output, *caches = evaluate(case).outputs
        return output.open is None and output.value.size and caches and all(one.open is not None for one in caches)

    drawn = draw_profile("small", "GroupQueryAttention", 0, 100, [(("dtype", ("float32",)), ("consumer", ("no",)))])
    case = next(case for _, case in drawn if has_an_open_cache(case))
    graph = onnx.load_model_from_string(CorpusCase(case).files["model.onnx"]).graph
    assert [info.name for info in graph.output] == ["output"] and tuple(graph.node[0].output) == case.outputs


@pytest.mark.parametrize("op", ["DynamicQuantizeMatMul", "FastGelu", "MatMulNBits", "RotaryEmbedding"])
def test_every_right_result_is_accepted(op):
    """Each element at either end of its allowance, under each reading, even one that has got no folder."""
    for _, case in draw_cases(op, 3, 30):
        try:
            one = CorpusCase(replace(case, consumer=False))
        except Unfit:
            continue
        for switches in (frozenset(), *(frozenset([switch]) for switch in one.switches)):
            outputs = evaluate(one.case, switches).outputs
            for sign in (-1, 1):
                got = [np.asarray(out.value + sign * out.allowance / 2).astype(out.dtype) for out in outputs]
                is_right = all(
                    np.all(np.abs(a.astype(float) - b.rounded().astype(float)) <= allowance_around_stored(b))
                    for a, b in zip(got, outputs)
                )
                assert not is_right or one.reading_of(got)


def test_generate_and_export_say_that_a_case_has_other_right_answers(tmp_path, capsys):
    status, printed = command(capsys, "generate", "--op=BitmaskDropout", "--examples=10", "--out", tmp_path)
    opened = sum(np.isinf(read_tensor(file)).any() for file in tmp_path.glob("*/*/allowance_0.pb"))
    assert status == 0 and 0 < opened < 10 and f"{opened} of them have several right answers" in printed
    witness = next(entry.witness for entry in load_known() if entry.id == "ort-DynamicTimeWarping-ties")
    status, printed = command(capsys, "export", witness, "--format=pytest", "--out", tmp_path / "exported")
    assert status == 2 and "several right outputs" in printed


def test_a_published_case_keeps_its_id_its_files_and_its_keys(tmp_path, capsys):
    """The sample is of format 1, with one case."""
    sample = Path(__file__).with_name("samples") / "corpus-format-1"
    (old,) = json.loads((sample / "manifest.json").read_bytes())["cases"]
    (new,) = (case for case in written(capsys, tmp_path, old["op"]) if case["id"] == old["id"])
    assert new["path"] == old["path"] and new.keys() >= old.keys() and new["traits"].items() >= old["traits"].items()
    for file in (path.relative_to(sample) for path in (sample / old["path"]).rglob("*.*")):
        assert (tmp_path / file).is_file()
        if file.name.startswith(("model", "input")):
            assert (tmp_path / file).read_bytes() == (sample / file).read_bytes()
    assert script(LOOP, sample).stdout == "1 of 1 passed\n"
