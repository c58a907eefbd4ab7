import time

import numpy as np

from conformance.run.cell import CellJudge
from conformance.run.fuzz import Novelty, explore, fuzz
from generators.conditions import from_text
from generators.drawing import draw_named, fingerprint
from generators.traits import traits
from reports.store import read_run
from tests.command import adapter, opconform
from tests.planted import Planted, right, scaled


def test_it_judges_new_cases_of_its_subset_in_both_kinds_of_round():
    seen = []

    def judged(drawn):
        seen.append(drawn)
        return drawn[1]["X"].size

    explore("QuickGelu", [(from_text("dtype=float32"),)], 0, judged, lambda: len(seen) == 700)
    assert len({fingerprint(case) for _, case in seen}) == 700
    assert {traits(case)["dtype"] for _, case in seen} == {"float32"}
    assert all(
        fingerprint(draw_named("QuickGelu", 0, recipe.name)[1]) == fingerprint(case) for recipe, case in seen[::9]
    )


def test_only_untried_pairs_are_new():
    novelty = Novelty()
    assert [novelty.of(one) for one in ({"a": "1", "b": "1"}, {"a": "1", "b": "1"}, {"a": "2", "b": "2"})] == [1, 0, 1]


def test_a_failure_is_tried_first_next_time_until_it_is_mended(tmp_path):
    def wrong(case):
        is_rare = case["X"].ndim == 4 and case["X"].dtype == "float64"
        return scaled(right(case), 2 if is_rare else 1)

    def once(compute, seed):
        judge = CellJudge("Gelu", Planted(compute))
        fuzz(judge, [()], seed, time.time(), tmp_path, "planted")
        cell = judge.result(shrink=False).cell
        return cell.verdicts[0] if cell.failures else sum(cell.counts.values())

    assert once(wrong, 0) == 1
    assert any(once(wrong, seed) == "m" for seed in range(300))
    assert once(wrong, 0) == "m"
    assert once(right, 0) == 1
    assert once(wrong, 0) == 1


def test_without_any_time_it_still_goes_on_to_a_case_that_can_fail(tmp_path):
    judge = CellJudge("Gelu", Planted(lambda case: [np.full_like(case["X"], -7)]))
    subsets = [(from_text("dtype=float32"), from_text("empty=no"))]
    fuzz(judge, subsets, 93, time.time(), tmp_path, "planted")  # that seed begins with a single -inf
    assert judge.result(shrink=False).cell.verdicts == "im"


def test_the_command_writes_a_run_and_nothing_else(tmp_path):
    backend = adapter(tmp_path, "gelu", "y[...] = -7")  # on a busy machine, the time may allow only one case
    options = (
        "--op=Gelu",
        "--backend",
        backend,
        "--where=dtype=float32",
        "--where=empty=no",
        "--minutes=0.01",
        "--seed=0",
        "--out=out",
    )
    assert opconform("fuzz", *options, cwd=tmp_path).returncode == 1
    assert [finding.cause for finding in read_run(tmp_path / "out").findings] == ["wrong values in `Y`"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["gelu.py", "out"]
    assert any((tmp_path / "out/examples").iterdir())
