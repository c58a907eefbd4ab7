"""Arithmetic in 16 bits must be stated, and a bound that zeros would meet is no pass."""

import json
from dataclasses import replace

import numpy as np
import pytest

from backends.config import read_config
from backends.oracle.driver.evaluation import evaluate
from conformance.case_folders import plain_case
from conformance.check.execute import model_of
from conformance.check.verdict import Checker
from conformance.run.cell import judge_cell
from generators.case import Case, Input
from generators.choices import Recipe
from generators.errors import InputError
from reports.diff import diff
from reports.store import read_run, write_files
from tests.planted import Planted, right, scaled
from tests.reports.support import cell, command, run


def product(a, b):
    return Case("FusedMatMul", {}, (Input("A", a.astype("float16")), Input("B", b.astype("float16"), True)), ("Y",))


RNG = np.random.default_rng(0)
LONG = product(RNG.standard_normal((2, 4096)), 0.02 * RNG.standard_normal((4096, 256)))
CANCELLING = product(np.array([[100, 100]]), np.array([[10], [-9.99]]))  # 0.78, with terms of 1000


def summed_in_float16(case):
    return [np.cumsum(case["A"][:, :, None] * case["B"], 1, dtype=np.float16)[:, -1]]


def zeros(case):
    return [np.zeros_like(output) for output in right(case)]


def verdict(case, compute, **spec):
    return Checker(Planted(compute, **spec)).check([case]).verdict


@pytest.mark.parametrize(
    ("precision", "expected"), [(None, "mismatch"), ("float16 storage", "mismatch"), ("float16", "pass")]
)
def test_sums_in_float16_pass_only_where_they_are_stated(precision, expected):
    assert verdict(LONG, summed_in_float16, precision=precision) == expected


@pytest.mark.parametrize("precision", [None, "float16 storage", "float16"])
def test_no_precision_excuses_zeros_or_a_wrong_scale(precision):
    assert verdict(LONG, zeros, precision=precision) == "mismatch"
    assert verdict(LONG, lambda case: scaled(right(case), 1.05), precision=precision) == "mismatch"


def test_a_bound_that_zeros_meet_is_inconclusive_for_the_right_outputs_too():
    assert [verdict(CANCELLING, compute, precision="float16") for compute in (zeros, right)] == ["inconclusive"] * 2
    assert [verdict(CANCELLING, compute) for compute in (zeros, right)] == ["mismatch", "pass"]


def test_an_output_that_is_near_zero_passes():
    assert verdict(product(np.array([[100, 100]]), np.array([[10], [-10]])), right, precision="float16") == "pass"


def judged(backend, *cases):
    drawn = [(Recipe(case.op, 0, {}, name=str(number)), case) for number, case in enumerate(cases)]
    return judge_cell(cases[0].op, backend, seed=0, examples=len(cases), draw=lambda *_: drawn).cell


def test_a_cell_counts_inconclusive_cases_apart():
    found = judged(Planted(precision="float16"), CANCELLING)
    assert (found.counts["inconclusive"], found.passes, found.failures, found.state) == (1, 0, 0, "inconclusive")
    assert found.shortfall == "1 of 1 models were inconclusive"


def test_a_trade_is_named_and_measured_only_where_it_is_needed():
    sloppy, exact = Planted(summed_in_float16), Planted()
    sloppy.trades = exact.trades = {"*": ["float16 arithmetic"]}
    found = judged(sloppy, LONG)
    error = np.abs(summed_in_float16(LONG)[0] - evaluate(LONG).outputs[0].value).max() / np.abs(right(LONG)[0]).max()
    assert (found.readings, found.traded) == (
        {"float16 arithmetic": 1},
        {"float16 arithmetic": pytest.approx(error, 0.01)},
    )
    found = judged(exact, LONG)
    assert (found.readings, found.traded) == ({"spec": 1}, {})


def test_a_trade_is_not_measured_against_an_output_of_zero():
    def off_a_little(case):
        return [np.array([[0.25]], np.float16)]

    sloppy = Planted(off_a_little)
    sloppy.trades = {"*": ["float16 arithmetic"]}
    found = judged(sloppy, product(np.array([[100.1, 100.1]]), np.array([[10], [-10]])))
    assert (found.passes, found.traded) == (1, {"float16 arithmetic": 0})


def test_inputs_that_are_truncated_to_bfloat16_are_named():
    def truncating(case):
        a, b = ((case[name].view(np.uint32) & 0xFFFF0000).view(np.float32) for name in "AB")
        return [a @ b]

    just_below_a_step = np.float32([[1 + 0.99 * 2**-7]])
    case = Case("FusedMatMul", {}, (Input("A", just_below_a_step), Input("B", just_below_a_step)), ("Y",))
    result = Checker(Planted(truncating, precision="bfloat16 storage")).check([case])
    assert [cause.text for cause in result.causes] == ["truncates to bfloat16"]


def recorded(folder, case, outputs):
    expected = evaluate(case)
    given = [replace(one, value=output) for one, output in zip(expected.outputs, outputs)]
    write_files(folder, plain_case([case], [replace(expected, outputs=given)]))
    return folder


def test_replay_takes_the_precision_of_recorded_outputs(tmp_path, capsys):
    def replay(*more):
        return command(capsys, "replay", "--backend=recorded", *more)

    long = recorded(tmp_path / "long", LONG, summed_in_float16(LONG))
    assert [replay(long, *more)[0] for more in ([], ["--precision=float16-storage"], ["--precision=float16"])] == [
        1,
        1,
        0,
    ]
    cancelling = recorded(tmp_path / "cancelling", CANCELLING, zeros(CANCELLING))
    status, printed = replay(cancelling, "--precision=float16")
    assert (status, "every case was inconclusive" in printed) == (2, True)
    status, printed = replay(cancelling, long, "--precision=float16", "--json")
    assert (status, [row["verdict"] for row in json.loads(printed)]) == (0, ["inconclusive", "pass"])
    assert replay(cancelling, long, "--precision=float16", "--strict")[0] == 1


def test_an_audit_with_only_inconclusive_nodes_exits_2(tmp_path, monkeypatch, capsys):
    (tmp_path / "model.onnx").write_bytes(model_of(CANCELLING, evaluate(CANCELLING)))
    np.savez(tmp_path / "inputs.npz", A=CANCELLING["A"])
    (tmp_path / "zeros.py").write_text("import numpy\ndef load(model): return lambda _: [numpy.zeros((1, 1), 'f2')]")
    (tmp_path / "opconform.toml").write_text("[backends.half]\nadapter = 'zeros.py'\nprecision = 'float16'")
    monkeypatch.chdir(tmp_path)
    audit = "audit", "model.onnx", "--inputs=inputs.npz", "--out=out"
    assert command(capsys, *audit, "--backend=zeros.py")[0] == 1
    assert command(capsys, *audit, "--backend=half")[0] == 2
    assert read_run(tmp_path / "out").nodes[0].verdicts["half"].verdict == "inconclusive"


def precision_of(tmp_path, value):
    (tmp_path / "opconform.toml").write_text(f"[backends.mine]\nkind = 'ort'\nprecision = {value}")
    return read_config(tmp_path / "opconform.toml")["mine"].precision


@pytest.mark.parametrize(
    ("value", "precision"),
    [
        ("'float16'", "float16"),
        ("{ storage = 'bfloat16' }", "bfloat16 storage"),
        ("{ storage = 'float16', accumulation = 'float16' }", "float16"),
        ("{ storage = 'float32' }", None),
    ],
)
def test_precision_tells_storage_from_accumulation(tmp_path, value, precision):
    assert precision_of(tmp_path, value) == precision


@pytest.mark.parametrize(
    ("value", "words"), [("{ storge = 'float16' }", "storage"), ("{ storage = 'half' }", "float16")]
)
def test_a_misspelt_precision_is_refused_with_the_right_word(tmp_path, value, words):
    with pytest.raises(InputError, match=words):
        precision_of(tmp_path, value)


@pytest.mark.parametrize(("loose", "bounds", "regressed"), [(1, "2", False), (0, "2", True), (1, None, False)])
def test_only_a_tight_pass_that_became_inconclusive_is_a_regression(loose, bounds, regressed):
    old = run(cell("pppp", loose=loose), versions={"bounds": bounds} if bounds else {})
    new = run(cell("pppi"), versions={"bounds": "2"})
    assert any(change.regression for change in diff(old, new).changes) == regressed


def test_a_defect_is_diagnosed_on_top_of_what_the_backend_trades():
    backend = Planted(summed_in_float16)
    backend.trades = {"*": ["float16 arithmetic"]}
    short = product(LONG["A"][:, :256], LONG["B"][:256])
    result = Checker(backend).check([replace(short, attributes={"alpha": 2.0})])
    assert [*map(str, result.causes)] == ["`alpha` is ignored"]
    assert [one.text for one in result.comparison.envelopes] == ["float16 arithmetic"]  # or a fix would not mend it
