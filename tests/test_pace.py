"""A slow backend gets smaller cases, a hang is a finding, and a quick backend notices nothing."""

import math
from dataclasses import replace
from pathlib import Path

import onnx
import pytest

from backends.process import Outcome
from conformance.case_folders import named_case
from conformance.replay import replay as replaying
from conformance.run.cell import CellJudge
from conformance.run.progress import RunProgress
from generators.cutting import cut_down, most_cuts
from generators.drawing import draw_cases, draw_real, fingerprint
from generators.errors import InputError
from generators.ops import GENERATORS
from generators.real import architecture_of
from reports.records import CUT_DOWN, BackendInfo, Run
from reports.site import write_run_report
from reports.text import totals
from tests.planted import Planted, right, scaled


class Timed(Planted):
    """It takes no real time, but says that it took `seconds(n)` for a model whose inputs have n elements."""

    timeout = 30.0

    def __init__(self, seconds, compute=right):
        super().__init__(compute)
        self._seconds, self.spent, self.timeouts = seconds, 0.0, 0

    def run(self, model, input_sets, timeout=math.inf, **how):
        weights = sum(math.prod(tensor.dims) for tensor in onnx.load_model_from_string(model).graph.initializer)
        seconds = self._seconds(weights + sum(value.size for value in input_sets[0].values()))
        limit = min(timeout, self.timeout)
        self.spent += min(seconds, limit)
        if seconds > limit:
            self.timeouts += 1
            return Outcome("timeout", [], "run", f"no answer in {limit:g} s", over_limit=True, seconds=limit)
        return replace(super().run(model, input_sets), seconds=seconds)


@pytest.fixture(scope="module")
def prompts():
    """Real nodes of several hundred thousand elements."""
    drawn = [draw_real("BiasAdd", 0, number) for number in range(2)]
    assert all(case["X"].size > 300_000 for _, case in drawn)
    return drawn


def judged(backend, drawn, **more):
    judge = CellJudge(drawn[0][0].op, backend, **more)
    judge.judge(drawn)
    return judge.result(shrink=False)


SLOW = {
    "linear": lambda n: 1e-4 * n,
    "very slow": lambda n: 0.05 * n,
    "quadratic": lambda n: (n / 20_000) ** 2,
    "with a compiler": lambda n: 8 + 1e-4 * n,
}


@pytest.mark.parametrize("kind", SLOW)
def test_a_slow_backend_gets_smaller_nodes_that_are_no_pass_of_their_architecture(kind, prompts):
    backend = Timed(SLOW[kind])
    result = judged(backend, prompts)
    cell = result.cell
    assert (result.findings, cell.passes) == ([], 2)
    assert cell.architectures == {architecture_of(prompts[0][0]): {CUT_DOWN: 2}}
    assert [cut.name for cut in cell.cut_down] == cell.names
    assert all(cut.share < 0.5 and cut.seconds > 10 for cut in cell.cut_down)
    assert backend.timeouts == 1  # the second node starts small
    assert cell.shortfall


def test_sizing_a_node_costs_a_small_part_of_the_time_limit(prompts):
    backend = Timed(SLOW["linear"])
    judged(backend, prompts[:1])
    backend.spent = 0
    judged(backend, prompts[1:])
    assert 0 < backend.spent < backend.timeout / 3


HANGS = {
    "always": lambda n: math.inf,
    "from a large size": lambda n: math.inf if n > 200_000 else 0.001 + 1e-8 * n,
    "behind a compiler": lambda n: math.inf if n > 200_000 else 6,
    "on a backend that would need half the limit": lambda n: math.inf if n > 500_000 else 7e-6 * n,
}


@pytest.mark.parametrize("kind", HANGS)
def test_a_hang_is_a_finding(kind, prompts):
    result = judged(Timed(HANGS[kind]), prompts[:1])
    assert [finding.verdict for finding in result.findings] == ["timeout"]
    assert (result.cell.cut_down, result.cell.names) == ([], ["real0"])


def test_minimising_a_hang_does_not_wait_the_whole_limit_each_time(prompts):
    backend = Timed(lambda n: math.inf if n > 5000 else 0.001)
    judge = CellJudge("BiasAdd", backend)
    judge.judge([*(one for one in draw_cases("BiasAdd", 0, 3) if one[1]["X"].size < 2000), prompts[0]])
    (finding,) = judge.result().findings
    assert finding.cause.endswith("no answer in 30 s") and "it does not show at" in finding.onset
    assert backend.spent < backend.timeouts * backend.timeout * 2 / 3


def test_a_hang_is_found_on_a_backend_that_was_slow_on_another_op(prompts):
    backend = Timed(SLOW["linear"])
    judged(backend, prompts[:1])
    backend._seconds = HANGS["from a large size"]
    assert [finding.verdict for finding in judged(backend, prompts[1:]).findings] == ["timeout"]


def test_one_delay_does_not_pass_a_hang_off_as_slowness(prompts):
    delays = [0, 0, 5]
    backend = Timed(lambda n: HANGS["from a large size"](n) + (delays.pop(0) if delays else 0))
    assert [finding.verdict for finding in judged(backend, prompts[:1]).findings] == ["timeout"]


@pytest.mark.parametrize("seconds", [lambda n: 0.01, lambda n: 0.5 + 4e-6 * n, lambda n: 20])
def test_a_backend_that_answers_in_good_time_runs_each_case_once(seconds, prompts):
    backend, drawn = Timed(seconds), [*draw_cases("BiasAdd", 0, 3), *prompts]
    cell = judged(backend, drawn).cell
    assert (backend.runs, cell.passes, cell.cut_down) == (5, 5, [])


@pytest.mark.parametrize(("load", "cut_down"), [(1, 1), (10, 0)])
def test_a_late_answer_makes_the_next_node_smaller_unless_the_machine_is_busy(load, cut_down, prompts, monkeypatch):
    monkeypatch.setattr("conformance.check.pace.machine_load", lambda: load)
    backend = Timed(lambda n: min(4e-5 * n, 25))
    cell = judged(backend, [*draw_cases("BiasAdd", 0, 1), *prompts]).cell
    assert (backend.timeouts, cell.passes, len(cell.cut_down)) == (0, 3, cut_down)


def test_a_small_case_is_cut_down_too():
    drawn = [one for one in draw_cases("Gelu", 0, 60) if one[1]["X"].size > 600]
    result = judged(Timed(lambda n: 0.06 * n), drawn)
    assert result.findings == [] and len(result.cell.cut_down) == len(drawn) > 0


def test_a_smaller_node_that_is_wrong_is_a_finding(prompts):
    result = judged(Timed(SLOW["linear"], lambda case: scaled(right(case), 2)), prompts[:1])
    assert [finding.verdict for finding in result.findings] == ["mismatch"]
    assert list(result.cell.architectures.values()) == [{"new": 1}]


def test_a_smaller_node_outside_the_subset_is_left_out(prompts):
    cell = judged(Timed(SLOW["very slow"]), prompts[:1], subsets=[(("sizes", ("large",)),)]).cell
    assert (sum(cell.counts.values()), cell.cut_down[0].left_out) == (0, True)
    assert list(cell.architectures.values()) == [{CUT_DOWN: 1}]


def test_the_terminal_and_the_pages_say_what_was_cut_down(prompts, tmp_path):
    cell = judged(Timed(SLOW["linear"]), prompts).cell
    run = Run(cells=[cell], backends={"planted": BackendInfo("planted", "1")})
    assert sum("too slow on planted (2 cut down, of BiasAdd)" in line for line in totals(run)) == 1
    write_run_report(run, tmp_path)
    for name in ("index.html", "summary.md", "pages/op-BiasAdd.html"):
        assert "too slow" in (tmp_path / name).read_text(encoding="utf-8")


def test_replay_agrees_with_the_run(prompts):
    cell = judged(Timed(SLOW["linear"]), prompts[:1]).cell
    backends = {"slow": Timed(SLOW["linear"]), "quick": Timed(lambda n: 0.1), "hung": Timed(HANGS["always"])}
    whole, smaller = replaying._replayed(Path("BiasAdd:0:real0"), backends)
    assert {name: result.verdict for name, result in whole.results.items()} == {"quick": "pass", "hung": "timeout"}
    assert (smaller.name, smaller.results["slow"].verdict) == (f"BiasAdd:0:{cell.names[0]}", "pass")
    assert "slow is too slow for BiasAdd:0:real0" in smaller.remark
    assert fingerprint(named_case(Path(smaller.name))[1]) == fingerprint(smaller.cases[0])
    with pytest.raises(InputError, match="can be cut"):
        named_case(Path("BiasAdd:0:real0~99"))


def test_every_small_case_can_be_cut_down_to_its_smallest():
    for op in GENERATORS:
        for recipe, _ in draw_cases(op, 0, 1):
            if cuts := most_cuts(recipe):
                assert cut_down(recipe, cuts)[0].name == f"{recipe.name}~{cuts}"


def test_a_log_hears_only_of_long_cells_and_once_a_minute():
    now, lines = [0], []
    progress = RunProgress(cells=9, examples=20, clock=lambda: now[0])
    for second in range(0, 100, 10):
        now[0] = second
        progress.begin("Gelu", "ort")
        lines.append(progress.line_if_due())
        progress.end("Gelu", "ort")
    progress.begin("NhwcConv", "slow")
    progress.advance("NhwcConv", "slow", 15, findings=1)
    for second in range(91, 200):
        now[0] = second
        lines.append(progress.line_if_due())
    assert list(filter(None, lines)) == [
        f"progress: NhwcConv on slow: 15 of 20 cases, after {seconds} s; 0 of 9 done" for seconds in (20, 80)
    ]
    assert progress.description() == "NhwcConv on slow: 15 of 20 cases; 1 new finding"
