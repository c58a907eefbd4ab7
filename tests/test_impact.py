"""Faults by their impact, and the cases that avoid them."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

from backends.process import Backend
from backends.specs import resolve
from conformance.case_folders import case_folder
from conformance.cli import main
from conformance.known.impact import recorded_impact
from conformance.known.load import load_known
from conformance.run.cell import CellJudge
from conformance.run.impact import measure_impact
from conformance.triage.witnesses import Witnesses
from generators.drawing import draw_cases, draw_further
from generators.folder import read_cases
from generators.real import architectures
from reports.forms import forms_of
from reports.impact import ranked
from tests.planted import Planted, right, scaled
from tests.reports.support import finding
from tests.test_compare import WRONG_AXIS, model_file
from tests.test_triage import ignores_bias, known  # noqa: F401 (a fixture)


def test_the_order_of_faults():
    order = [
        finding("two models", architectures=["A", "B"]),
        finding("one model", architectures=["A"]),
        finding("a crash in three", verdict="crash", architectures=["A", "B", "C"]),
        finding("an error in one", verdict="error", architectures=["A"]),
        finding("not only empty", triggers=[{"empty": "yes"}, {"bias": "present"}]),
        finding("an error", verdict="error"),
        finding("empty", trigger={"X.dim0": "0"}),
    ]
    assert [fault.findings[0] for fault in ranked(order[::-1])] == order


def test_findings_with_one_root_cause_are_one_fault():
    (fault,) = ranked([finding(known="a", op="Pad"), finding(known="b", fault="a", architectures=["A"])])
    assert (fault.id, fault.ops, fault.architectures) == ("a", ["Gelu", "Pad"], ["A"])


def faults(capsys, *arguments):
    status = main(["faults", "--json", *map(str, arguments)])
    rows = json.loads(capsys.readouterr().out)
    assert status == int("--model" in arguments and bool(rows))
    return rows


def test_what_openvino_should_fix_first(capsys):
    rows = faults(capsys, "--backend=openvino")
    assert all(row["models"] and row["severity"] != "error" for row in rows[:5])
    assert all("empty-initializer" not in row["id"] for row in rows[: len(rows) * 2 // 3])


def test_the_recorded_impact_is_of_todays_entries_and_can_be_measured_again():
    entries = {entry.id: entry for entry in load_known()}
    for touched in recorded_impact().values():
        assert touched.keys() <= entries.keys(), "run python tools/measure_impact.py"
        assert {name for names in touched.values() for name in names} <= architectures().keys()
    name = "openvino-RotaryEmbedding-partial-rotation"
    with Backend(resolve("openvino"), 60) as backend:
        assert measure_impact(backend, [entries[name]]) == {name: recorded_impact()["openvino"][name]}


@pytest.mark.parametrize(("attribute", "count"), [("", 0), ("<scale = 2.0, num_heads = 1>", 1)])
def test_the_faults_that_touch_a_model(attribute, count, tmp_path, capsys):
    text = f"""g (float[1, 3, 4] x, float[4, 12] w, float[12] b) => (float[1, 3, 4] y) {{
        y = com.microsoft.Attention{attribute or "<num_heads = 1>"}(x, w, b) }}"""
    rows = faults(capsys, "--backend=openvino", "--model", model_file(tmp_path, text))
    assert [(row["id"], row["models"]) for row in rows] == [
        ("openvino-Attention-scale-ignored", ["model.onnx"])
    ] * count


def test_a_fusion_touches_a_model_only_where_the_optimiser_is_on(tmp_path, capsys):
    rows = faults(capsys, "--backend=ort", "--backend=ort-default", "--model", model_file(tmp_path, WRONG_AXIS))
    assert [(row["backend"], row["severity"]) for row in rows] == [("ort-default", "wrong result")]


def test_further_cases_avoid_the_known_triggers_and_can_find_a_fault(known):  # noqa: F811
    later = {case["A"].tobytes() for _, case in draw_further("MatMulNBits", 0, 48) if case["A"].size > 8}

    reviewed = [replace(entry, reason="The bias is never added.") for entry in known]

    def judged(compute, entries=reviewed):
        backend = Planted(compute)
        judge = CellJudge("MatMulNBits", backend, Witnesses(backend, entries))
        judge.judge(draw_cases("MatMulNBits", 0, 48))
        judge.judge_further(0)
        return judge.result(shrink=False).cell

    cell = judged(ignores_bias)
    assert (sum(cell.counts.values()), sum(cell.further.values())) == (48, cell.known)
    assert "known" not in cell.further and forms_of(cell).failing
    assert not judged(right).further
    assert not judged(ignores_bias, known).further  # drafts leave the run as it was
    cell = judged(lambda case: scaled(ignores_bias(case), 1.1 if case["A"].tobytes() in later else 1))
    assert (cell.new, cell.state) == (0, "new")


def test_a_further_case_has_a_name():
    recipe, case = list(draw_further("Gelu", 3, 5))[-1]
    with case_folder(Path(f"Gelu:3:{recipe.name}")) as folder:
        assert (recipe.name, read_cases(folder)[0]["X"].tobytes()) == ("further4", case["X"].tobytes())
