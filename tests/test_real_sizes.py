"""Faults that need a real size, several steps of a decoding, or a consumer of the output."""

from functools import partial

import numpy as np
import pytest

from backends.process import Backend, Outcome
from backends.specs import resolve
from conformance.check.verdict import Checker
from conformance.run.cell import judge_cell
from generators.drawing import draw_cases, draw_profile
from generators.real import forms_of
from generators.recipes import input_sets
from reports.store import read_run
from tests.command import adapter, opconform
from tests.planted import Planted, right
from tests.test_real_forms import OPS, _lowered

PAST_1024 = "y[..., 1024:] = 0"


def zeros_past_1024(case):
    (y,) = right(case)
    np.atleast_1d(y)[..., 1024:] = 0
    return [y]


def test_the_default_run_has_three_real_cases_of_each_op_that_has_any():
    for op in "BiasGelu", "Pad":
        names = [recipe.name for recipe, _ in draw_profile("mixed", op, 0, 50)]
        assert [name for name in names if "real" in name] == ["real0", "real1", "real2"] * (op in OPS)
        assert [recipe.name for recipe, _ in draw_profile("small", op, 0, 50)] == [*map(str, range(50))]


def test_a_real_finding_names_the_size_at_which_it_starts():
    judge = partial(judge_cell, "QuickGelu", Planted(zeros_past_1024), seed=0, examples=16)
    assert not judge(draw=partial(draw_profile, "small")).findings
    (finding,) = judge(draw=partial(draw_profile, "mixed")).findings
    assert finding.onset.endswith("from hidden = 1025 (it does not show at 1024)")
    assert (finding.trigger, ",1025]" in finding.node) == ({"sizes": "large"}, True)


def test_the_command_finds_it_unshrunk_and_replays_it_by_name(tmp_path):
    backend = f"--backend={adapter(tmp_path, 'narrow', PAST_1024)}"
    done = opconform(
        "run",
        "--op=Gelu",
        "--op=Pad",
        "--profile=real",
        "--examples=1",
        "--no-shrink",
        "--out=out",
        backend,
        cwd=tmp_path,
    )
    results = read_run(tmp_path / "out")
    (cell,), (finding,) = results.cells, results.findings
    assert (done.returncode, cell.op, finding.onset, finding.trigger) == (1, "Gelu", "", {})
    assert opconform("replay", results.case_name(cell, 0), backend, cwd=tmp_path).returncode == 1


def test_the_real_profile_names_its_ops_where_none_is_selected(tmp_path):
    done = opconform("run", "--op=Pad", "--profile=real", cwd=tmp_path)
    assert (done.returncode, "GroupQueryAttention" in done.stdout + done.stderr) == (2, True)


def decodings(op="GroupQueryAttention"):
    drawn = (_lowered(op, number, seed) for number in range(len(forms_of(op))) for seed in range(12))
    return [input_sets(recipe, case) for recipe, case in drawn if recipe.steps > 1]


@pytest.mark.parametrize("op", ["GroupQueryAttention", "MultiHeadAttention"])
def test_a_runtime_decodes_on_its_own_caches(op, runtimes):
    results = [Checker(runtimes["ort"]).check(steps) for steps in decodings(op)]
    passes = [result for result in results if result.verdict == "pass"]
    assert len(passes) >= 0.85 * len(results) > 0
    assert {result.verdict for result in results} <= {"pass", "unsupported"}
    for result in passes:
        first, second, *_ = result.outcome.outputs
        assert np.array_equal(result.execution.cases[1]["past_value"], first[2])
        assert np.array_equal(result.execution.cases[2]["past_value"], second[2])


# It skips a past that is the very array that it gave out, as a runtime does that trusts a pointer.
FORGETFUL = """
from backends.adapters import ort

def load(model):
    inner, given = ort.load(model), []
    def run(inputs):
        if any(inputs["past_value"] is one for one in given):
            inputs["past_value"] = inputs["past_value"] * 0
        given[:] = outputs = inner(inputs)
        return outputs
    return run
"""


def test_a_fault_in_a_cache_that_is_fed_back_is_caught(tmp_path, runtimes):
    (tmp_path / "forgetful.py").write_text(FORGETFUL)
    steps = next(one for one in decodings() if Checker(runtimes["ort"]).check(one).verdict == "pass")
    with Backend(resolve(str(tmp_path / "forgetful.py")), 60) as backend:
        assert Checker(backend).check(steps[:1]).verdict == "pass"
        assert Checker(backend).check(steps).verdict == "mismatch"


class Inferring(Planted):
    """It fails where the op has a consumer, and perhaps on the consumer alone."""

    has_consumer = True

    def run(self, model, input_sets, timeout=None):
        if b"Reshape" in model and (b"Gelu" in model or not self.has_consumer):
            return Outcome("error", [], "run", "cannot reshape")
        return super().run(model, input_sets, timeout)


def test_a_consumer_shows_a_wrong_shape_unless_the_backend_lacks_it():
    backend = Inferring()
    assert any(case.consumer for _, case in draw_cases("Gelu", 0, 60))
    (finding,) = judge_cell("Gelu", backend, seed=0, examples=60).findings
    assert (finding.verdict, finding.trigger) == ("error", {"consumer": "yes"})
    backend.has_consumer = False
    cell = judge_cell("Gelu", backend, seed=0, examples=60).cell
    assert (cell.passes, cell.inconclusive) == (58, 2)  # two are of a single -inf


def test_a_users_backend_keeps_a_name_that_is_built_in_too(tmp_path, monkeypatch):
    (tmp_path / "opconform.toml").write_text('format = 1\n[backends.ort-default]\nkind = "ort"\nthreads = 3\n')
    assert resolve("ort-default").settings["threads"] == 0
    monkeypatch.setenv("OPCONFORM_CONFIG", str(tmp_path / "opconform.toml"))
    assert resolve("ort-default").settings == {"threads": 3}
