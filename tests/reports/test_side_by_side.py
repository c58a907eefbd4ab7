"""Many backends in one report: their ops, their forms and their architectures, and the night that runs them."""

import sys
import time
from dataclasses import replace

import pytest

from backends.kinds import KINDS, TOOLS, VARIANTS
from conformance.cli import _parser
from conformance.nightly.runtimes import RuntimeRuns, chosen_runtimes
from generators.drawing import draw_profile
from generators.real import architecture_of, nodes_by_architecture
from reports.architectures import standings
from reports.forms import forms_of
from reports.impact import ranked
from reports.records import CUT_DOWN
from reports.side_by_side import Overview, joined, overview
from reports.store import read_run
from tests.reports.support import GELU_ADAPTER, HOSTILE, cell, command, finding, opconform, run, stored
from tools.runtime_matrix import page

NODES = {"Net": {"Gelu": 1, "Attention": 2}}


def standing_with(attention, *findings, nodes=NODES, **fields):
    cells = [cell(architectures={"Net": {"pass": 1}}), cell(op="Attention", architectures={"Net": attention}, **fields)]
    whole = run(*cells, *findings, architectures=nodes)
    return standings(whole, ranked(whole.findings))["Net"]["ort"]


def test_an_architecture_is_right_if_all_its_nodes_pass():
    assert standing_with({"pass": 2}).is_right


@pytest.mark.parametrize(
    ("attention", "obstacle"),
    [
        ({"pass": 1}, "not run"),
        ({"pass": 1, CUT_DOWN: 1}, "too slow"),
        ({"pass": 1, "loose": 1}, "loose"),
        ({"pass": 1, "inconclusive": 1}, "inconclusive"),
        ({"pass": 1, "known": 1}, "fails"),
        ({"unsupported": 1}, "refused"),
    ],
)
def test_anything_else_stops_it(attention, obstacle):
    standing = standing_with(attention)
    assert (standing.is_right, standing.obstacles) == (False, {obstacle: ["Attention"]})


def test_so_do_a_known_fault_an_unconfirmed_oracle_and_results_that_do_not_list_its_nodes():
    of_its_op, of_another = (finding(known="a", op=op, architectures=["Net"]) for op in ("Gelu", "QGemm"))
    assert standing_with({"pass": 2}, of_its_op).obstacles == {"wrong result": ["Gelu"]}
    assert standing_with({"pass": 2}, of_another).obstacles == {"wrong result": []}
    assert standing_with({"pass": 2}, status="unconfirmed").obstacles == {"unconfirmed": ["Attention"]}
    assert not standing_with({"pass": 2}, nodes={}).is_right


def test_the_full_profile_draws_each_node_of_each_architecture():
    op = "SkipLayerNormalization"
    drawn = [architecture_of(recipe) for recipe, _ in draw_profile("full", op, 0, 2)]
    wanted = [name for name, nodes in nodes_by_architecture().items() for _ in range(nodes.get(op, 0))]
    assert sorted(drawn) == ["", "", *sorted(wanted)] and len(wanted) > 3


def test_a_form_passes_only_by_a_tight_pass():
    coverage = {
        "bias=present": {"known": 2, "unsupported": 1},
        "bias=absent": {"pass": 1, "mismatch": 1},
        "T=float32": {"pass": 1},
        "T=float16": {"loose": 3},
        "T=bfloat16": {"unsupported": 1},
        "T=float64": {},
        "U=int64": {"pass": 1},
    }
    forms = forms_of(cell(coverage=coverage))
    assert (forms.passing, forms.types, forms.untried) == (
        ["bias=absent", "T=float32", "U=int64"],
        ["f32"],
        ["T=float64"],
    )
    assert (forms.failing, forms.unproven, forms.refused) == (["bias=present"], ["T=float16"], ["T=bfloat16"])
    assert forms_of(cell(coverage=coverage, status="unconfirmed")).passing == []


def test_each_op_counts_once_in_the_overview():
    verdicts = {"A": "ppu", "B": "pk", "C": "mu", "D": "uu", "E": "ii", "F": "pp"}
    cells = [cell(letters, op=op) for op, letters in verdicts.items()]
    whole = run(*cells, cell(op="G", loose=4), finding(op="F", count=0))
    assert overview(whole, "ort") == Overview(right=1, partly_right=2, failing=1, unproven=2, refused=1, models=13)


@pytest.fixture
def five_runs(tmp_path):
    passing = cell(architectures={"Net": {"pass": 1}}, coverage={"T=float32": {"pass": 4}, "T=float16": {"known": 1}})
    cells = [replace(passing, backend=name) for name in ("a", "b", "c")]
    cells.append(cell("uu", backend="d", architectures={"Net": {"unsupported": 1}}))
    nodes = {"Net": {"Gelu": 1}}
    places = [stored(tmp_path / one.backend, one, architectures=nodes) for one in cells]
    return [*places, stored(tmp_path / "e", complete=False, problems={"e": f"It did not run: {HOSTILE}"})]


def test_runs_of_different_backends_become_one_report(five_runs, tmp_path, capsys):
    assert command(capsys, "report", "--side-by-side", *five_runs, "--out", tmp_path / "site")[0] == 0
    index, summary = ((tmp_path / "site" / name).read_text(encoding="utf-8") for name in ("index.html", "summary.md"))
    assert "4 runtimes side by side; 1 did not run" in index and HOSTILE not in index
    assert index.count("f32; 1/2&nbsp;forms") == 3
    assert "| a 1.0 | 1 | 0 | 0 | 0 | 0 | 1 of 1: Net |" in summary
    assert "| d 1.0 | 0 | 0 | 0 | 0 | 1 | 0 of 1 |" in summary and "**e**: It did not run" in summary


def test_the_page_in_the_docs_has_the_same_answers(five_runs):
    text = page(joined([(place, read_run(place)) for place in five_runs]))
    assert "| Net | **right** | **right** | **right** | refused: Gelu |" in text
    assert "| Gelu | 4 / 0 / 0 f32 | 4 / 0 / 0 f32 | 4 / 0 / 0 f32 | - |" in text


@pytest.mark.parametrize(("backend", "seed", "words"), [("a", 0, "both have the backend a"), ("z", 7, "seed is 0")])
def test_runs_that_do_not_fit_together_are_refused(backend, seed, words, five_runs, tmp_path, capsys):
    other = stored(tmp_path / "other", cell(backend=backend), seed=seed)
    status, printed = command(capsys, "report", "--side-by-side", five_runs[0], other, "--out", tmp_path / "site")
    assert (status, words in printed) == (2, True)


def test_a_night_takes_every_runtime_unless_its_options_ask_for_something_else():
    def chosen(*options, is_narrowed=False):
        return chosen_runtimes(_parser().parse_args(["nightly", "folder", *options]), is_narrowed)

    assert set(chosen()) == {name for name in KINDS.keys() - TOOLS.keys() - VARIANTS.keys() if "arm64" not in name}
    assert chosen("--minutes=0") == chosen(is_narrowed=True) == []
    assert chosen("--runtime=mine.py", is_narrowed=True) == ["mine.py"]


def test_a_runtime_that_is_missing_or_broken_costs_the_night_nothing(tmp_path):
    (tmp_path / "gelu.py").write_text(GELU_ADAPTER, encoding="utf-8")
    (tmp_path / "broken.py").write_text("import a_runtime_that_is_not_there", encoding="utf-8")
    options = "--no-upgrade", "-n0", "--op=Gelu", "--examples=3", "--backend=gelu.py", "--date=2026-03-01"
    runtimes = "--runtime=broken.py", "--runtime=ort-wasm", "--runtime=gelu.py"
    done = opconform("nightly", "nights", *options, *runtimes, cwd=tmp_path, OPCONFORM_CACHE=str(tmp_path / "cache"))
    assert done.returncode == 0, done.stdout + done.stderr
    summary = (tmp_path / "nights/summary.md").read_text(encoding="utf-8")
    assert "## Fixed seed" in summary and "## 1 runtime side by side; 2 did not run" in summary
    assert "No module named" in summary and "not set up" in summary and "not run yet" not in summary
    assert 'href="runtimes/index.html"' in (tmp_path / "nights/site/index.html").read_text(encoding="utf-8")
    assert (tmp_path / "nights/site/runtimes/pages/op-Gelu.html").is_file()

    assert opconform("nightly", "nights", "--accept", "--why=a test", cwd=tmp_path).returncode == 0
    assert "## 1 runtime side by side" in (tmp_path / "nights/summary.md").read_text(encoding="utf-8")


def test_a_runtime_gets_only_its_share_of_the_time(tmp_path):
    never_ends = [sys.executable, "-c", "import time; time.sleep(600)"]
    RuntimeRuns(never_ends, [], installs=False).run_all({"slow": tmp_path / "slow"}, time.monotonic() + 0.3)
    assert "the night's time" in read_run(tmp_path / "slow").problems["slow"]


def test_a_runtime_that_cannot_be_set_up_says_why(tmp_path):
    fails = [sys.executable, "-c", "raise SystemExit('opconform: backend new: npm is not installed')"]
    RuntimeRuns(fails, [], installs=True).run_all({"new": tmp_path}, time.monotonic() + 600)
    assert read_run(tmp_path).problems == {"new": "It could not be set up: npm is not installed"}
