"""A result that was wrong once was wrong, and a model that only ran after a fault is not to blame."""

import subprocess
import sys
from itertools import count
from pathlib import Path

import numpy as np
import pytest
from packaging.specifiers import SpecifierSet

from backends.oracle.driver.evaluation import evaluate
from backends.oracle.search.greedy import STOPS_WRITING
from conformance.check.causes import FLAKY
from conformance.check.verdict import Checker
from conformance.cli import main
from conformance.findings.recurrence import recurrence
from conformance.known.draft import draft_known
from conformance.known.entries import KnownFinding
from conformance.known.load import load_known, read_known
from conformance.triage.classify import Classifier
from generators.drawing import draw_cases
from generators.folder import read_cases, read_tensor
from reports.records import BackendInfo, Run
from reports.store import read_run, write_files, write_run
from tests.command import GELU, opconform
from tests.planted import Crash, Planted, right, scaled
from tests.test_triage import judge

COUNTING = """
models = []

def load(model, load=load):
    models.append(model)
    return load(model)
"""


def drafted(result, folder):
    write_files(folder, result.files)
    write_run(folder, Run(backends={"planted": BackendInfo("planted", "1.0")}, findings=result.findings))
    draft_known(folder, folder / "known.toml")
    return read_known(folder / "known.toml")


def repro(case):
    return subprocess.run([sys.executable, "-I", case / "repro.py"], capture_output=True).returncode


@pytest.mark.parametrize(
    ("defect", "verdict"),
    [("y = y + np.float32(len(models) > 4)", "mismatch"), ("len(models) > 4 and os.abort()", "crash")],
)
def test_a_fault_that_needs_earlier_models_is_saved_with_them(defect, verdict, tmp_path):
    (tmp_path / "ageing.py").write_text(GELU.format(defect) + COUNTING)
    done = opconform("run", "--op=Gelu", "--examples=9", "--backend=ageing.py", "--out=.", cwd=tmp_path)
    (finding,) = read_run(tmp_path).findings
    assert (done.returncode, finding.verdict) == (1, verdict)
    assert finding.recurrence.endswith("each time after the 4 models in `earlier`")
    assert finding.recurrence in done.stdout
    case = tmp_path / finding.case
    assert repro(case) != 0
    assert main(["replay", str(case), "--backend", str(tmp_path / "ageing.py")]) == 1
    (case / "adapter.py").write_text(GELU.format("pass"))
    assert repro(case) == 0


def test_the_one_earlier_model_that_matters_is_found():
    def compute(case):
        stale = any(next(iter(one.input_sets[0].values())).ndim == 4 for one in backend.history[:-1])
        return scaled(right(case), 2 if stale else 1)

    backend = Planted(compute)
    (finding,) = judge(backend, "Gelu", examples=20).findings
    assert "after the 1 model in" in finding.recurrence


def test_a_case_that_fails_alone_is_not_said_to_need_earlier_models():
    backend = Planted(lambda case: scaled(right(case), 2))
    *_, result = (Checker(backend).check([case]) for _, case in draw_cases("BiasAdd", 0, 3))
    assert result.causes and result.execution.earlier
    assert recurrence(result, backend) is None


@pytest.mark.parametrize("is_known", [True, False])
def test_an_unwritten_output_that_is_right_once_by_luck_is_laid_to_its_known_fault(is_known):
    """As on Windows and macOS, where fresh memory holds zeros."""
    (entry,) = (one for one in load_known() if one.id == "ort-GreedySearch-unwritten-tail")
    case, runs = read_cases(entry.witness)[0], count()

    def compute(case):
        (sequences,) = evaluate(case, frozenset([STOPS_WRITING])).outputs
        return [np.where(sequences.open & (next(runs) % 2 == 1), 12345, right(case)[0])]

    found = Classifier(Planted(compute), [entry] * is_known).classify([case])
    assert [*map(str, found.result.causes)] == [STOPS_WRITING.text if is_known else "differs from run to run"]


def test_a_result_that_is_wrong_once_keeps_its_output_and_its_tries(tmp_path):
    def compute(case):
        return [np.full_like(right(case)[0], 7)] if backend.runs == 6 else right(case)

    backend = Planted(compute)
    result = judge(backend, "Gelu", examples=10)
    (finding,) = result.findings
    assert (result.cell.new, finding.recurrence) == (1, "wrong values in `Y`, in 1 of 100 tries")
    known = drafted(result, tmp_path)
    assert set(read_tensor(tmp_path / finding.case / "test_data_set_0/got_0.pb").flat) == {7}
    backend.runs = 0
    assert [one.known for one in judge(backend, "Gelu", examples=10, known=known).findings] == [known[0].id]


def spoilt_by_rank_4(fail):
    def compute(case):
        if case["X"].ndim == 4 or any(next(iter(one.input_sets[0].values())).ndim == 4 for one in backend.history):
            return fail(case)
        return right(case)

    backend = Planted(compute)
    return backend


def illegal_access(case):
    raise RuntimeError("an illegal access")


@pytest.mark.parametrize("fail", [illegal_access, lambda case: [right(case)[0][None]]])
def test_only_the_models_that_spoil_the_process_are_blamed(fail, tmp_path):
    guilty = sum(case["X"].ndim == 4 for _, case in draw_cases("QuickGelu", 0, 60))
    result = judge(spoilt_by_rank_4(fail), "QuickGelu")
    assert [(one.count, one.trigger) for one in result.findings] == [(guilty, {"X.rank": "4"})]
    assert result.cell.passes == 60 - guilty

    known = drafted(result, tmp_path)
    result = judge(spoilt_by_rank_4(fail), "QuickGelu", known=known)
    assert (result.cell.known, result.cell.passes, result.cell.new) == (guilty, 60 - guilty, 0)
    assert list(result.cell.corrupted_by) == [known[0].id]


def test_a_flaky_crash_is_not_laid_to_a_known_finding_that_is_innocent(tmp_path):
    def compute(case):
        if backend.models == ageing:
            raise Crash
        return illegal_access(case) if case["X"].ndim == 4 else right(case)

    backend, ageing = Planted(compute), None
    known, ageing = drafted(judge(backend, "Gelu"), tmp_path), 12
    assert [one.verdict for one in judge(backend, "Gelu", known=known).findings if not one.known] == ["crash"]


def test_a_known_crash_in_a_fresh_process_does_not_excuse_wrong_values_in_a_warm_one():
    calls = iter(range(3))  # both input sets, and the first again

    def compute(case):
        if next(calls, None) is None:
            raise Crash
        return scaled(right(case), 2)

    entry = KnownFinding(
        "heap", "planted", ("Gelu",), "It corrupts the heap.", Path(), SpecifierSet(), [{}], crash=True
    )
    found = Classifier(Planted(compute), [entry]).classify([next(draw_cases("Gelu", 0, 1, start=1))[1]], confirm=True)
    assert (found.result.verdict, found.known, [cause.diagnosis for cause in found.new]) == ("mismatch", {}, [FLAKY])
