"""What is told about one case: by `replay`, and in a finding's picture."""

import json

import numpy as np
import pytest

from backends.oracle.driver.evaluation import evaluate
from conformance.check.verdict import Checker
from conformance.findings.error_map import error_map
from conformance.replay.atol_rtol import flat_tolerance
from conformance.run.cell import judge_cell
from conformance.run.cross_backend import difference
from generators.case import Case, Input
from generators.drawing import draw_cases
from tests.planted import Planted, right, scaled
from tests.reports.support import GELU_ADAPTER, command


def test_a_numbered_case_is_the_very_case_of_the_run(tmp_path, capsys):
    from backends.process import Backend
    from backends.specs import resolve

    adapter = tmp_path / "gelu.py"
    adapter.write_text(GELU_ADAPTER, encoding="utf-8")
    with Backend(resolve(str(adapter)), 30) as backend:
        cell = judge_cell("Gelu", backend, seed=-3, examples=10).cell
    name = f"Gelu:-3:{cell.worst_case}"
    status, printed = command(capsys, "replay", name, "--backend", adapter, "--json")
    (row,) = json.loads(printed)
    assert (status, row["case"], row["use"], row["readings"]) == (0, name, cell.worst_use, {"spec": cell.worst_use})
    assert row["error"] > 0
    assert "did you mean Gelu?" in command(capsys, "replay", "Gelo:0:1")[1]


@pytest.mark.parametrize("op", ["Gelu", "MatMulNBits", "DynamicQuantizeLSTM"])
def test_the_flat_tolerance_admits_the_whole_allowance_and_little_more(op):
    for _, case in draw_cases(op, 0, 15):
        spec = evaluate(case)
        flat, tightness = flat_tolerance([(spec.outputs, spec.outputs)]), []
        for output in spec.outputs:
            stored = output.rounded().astype(float)
            judged = np.isfinite(stored) & (True if output.open is None else ~output.open)
            need = (np.abs(output.value - stored) + output.allowance)[judged]
            tightness += list(need / np.maximum(flat.atol + flat.rtol * np.abs(stored[judged]), 1e-300))
        assert max(tightness, default=0) <= 1 + 1e-9
        assert max(tightness, default=1) > 0.35 or flat.atol <= 1e-30


def test_the_flat_tolerance_of_another_reading_covers_the_quantization_noise(shared, capsys):
    case = shared / "vectors/DynamicQuantizeLSTM-forward"
    ort, openvino = json.loads(command(capsys, "replay", case, "--json")[1])
    assert ort["atol"] + ort["rtol"] < 1e-5 and 1.4e-3 < openvino["atol"] + openvino["rtol"] < 2e-3
    uses = openvino["readings"]
    assert uses["float activations"] < 1 < uses["quantized activations; one range for `X`"]


def test_replay_shows_the_diagnosis_and_the_flat_tolerance(tmp_path, capsys, monkeypatch):
    (tmp_path / "gelu.py").write_text(GELU_ADAPTER, encoding="utf-8")
    monkeypatch.setenv("PLANTED", "1.01")
    number = next(
        n for n, (_, c) in enumerate(draw_cases("Gelu", 0, 20)) if c["X"].dtype == "f4" and (c["X"] > 0.1).any()
    )
    status, printed = command(capsys, "replay", f"Gelu:0:{number}", "--backend", tmp_path / "gelu.py")
    assert status == 1 and "mismatch, wrong values in `Y`" in printed and "too coarse" not in printed
    labels = [line.split(":")[0].strip() for line in printed.splitlines()[3:]]
    assert labels == ["worst element", "largest error", "tolerance for a test"]


def test_the_picture_shows_where_the_errors_lie():
    def spoilt(case):
        (y,) = right(case)
        y[0, 0, 1] *= 1.0001
        y[1, 15, 95] = np.nan
        return [y]

    case = Case("Gelu", {}, (Input("X", np.ones((2, 16, 96), np.float32)),), ("Y",))
    picture = error_map(Checker(Planted(spoilt)).check([case]))
    assert picture.rows == ["2" + "0" * 47, *["0" * 48] * 14, "0" * 47 + "3"]
    assert [(one.index, one.got[:6]) for one in picture.elements] == [([1, 15, 95], "nan"), ([0, 0, 1], "0.8414")]
    assert error_map(Checker(Planted()).check([case])) is None


def test_the_difference_between_two_backends():
    def nearly(case):
        return scaled(right(case), 1 + 2.4e-7) if case["X"].dtype == "float32" else right(case)

    first, second = (judge_cell("Gelu", Planted(compute), seed=0, examples=8).sample for compute in (right, nearly))
    assert difference(first, first).absolute == 0
    assert difference(first, second).relative == pytest.approx(2.4e-7, rel=0.3)
