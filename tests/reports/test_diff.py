import json
from random import Random

import pytest

from backends.oracle.core.quantization import FLOAT_ACTIVATIONS
from conformance.run.cell import judge_cell
from reports.diff import diff
from reports.drift import drift
from reports.records import BackendInfo, RuleInfo
from tests.planted import Planted, right, scaled
from tests.reports.support import HOSTILE, cell, command, finding, run, stored


def changes(old, new):
    return {change.change: change.regression for change in diff(old, new).changes}


def judged(compute=right, op="Gelu", seed=0):
    result = judge_cell(op, Planted(compute), seed=seed, examples=12)
    return run(result.cell, *result.findings, seed=seed)


def off_by(factor):
    return lambda case: scaled(right(case), factor) if case["X"].dtype == "float32" else right(case)


def test_a_repeat_shows_no_change_and_other_cases_are_not_compared():
    assert diff(judged(), judged()).changes == []
    other = diff(judged(), judged(off_by(1 + 3e-7), seed=1))
    assert [(change.change, change.regression) for change in other.changes] == [("other cases", False)]
    assert other.differences == ["seed: 0 -> 1", "1 op got other cases, so the errors there are not compared"]


def test_a_failure_that_its_known_finding_no_longer_excuses_is_a_regression():
    old, new = run(cell("ppkk"), finding(known="a")), [cell("ppmm"), finding()]
    assert changes(old, run(*new))["new finding"]
    assert not any(changes(old, run(*new, settings={"no_known": True})).values())


def test_error_that_grows_while_passing_is_a_regression_with_its_case():
    old, new = judged(), judged(off_by(1 + 3e-7))
    assert (new.cells[0].passes, new.cells[0].inconclusive) == (11, 1)  # one is of a single -inf
    (change,) = diff(old, new).changes
    assert (change.change, change.regression) == ("tolerance regression", True)
    number = int(change.numbered.removeprefix("Gelu:0:"))
    assert new.cells[0].uses[number] > 3 * old.cells[0].uses[number]
    assert changes(new, old) == {"drift": False}


def test_a_backend_that_stops_quantizing_activations_has_changed_its_reading():
    op = "DynamicQuantizeLSTM"
    found = diff(judged(op=op), judged(lambda case: right(case, FLOAT_ACTIVATIONS), op=op)).regressions
    assert [change.change for change in found] == ["reading changed"]
    assert FLOAT_ACTIVATIONS.text in found[0].detail


def test_a_backend_that_lacks_the_op_now_has_lost_support():
    def lacks(case):
        refusal = NotImplementedError("no such op")
        refusal.lacks_op = True
        raise refusal

    assert changes(judged(), judged(lacks)) == {"support lost": True}
    assert changes(judged(), judged(lacks, seed=1)) == {"support lost": True}
    assert changes(judged(lacks), judged()) == {"support gained": False}


KNOWN = finding(known="ort-alpha")
MANY = {"verdicts": "p" * 20}


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ([cell()], [cell("pppm"), finding()], {"new finding": True}),
        ([cell("pppm"), finding()], [cell()], {"fixed": False}),
        ([cell("pppm"), finding()], [cell("pppm"), finding()], {}),
        ([cell("pppm"), finding()], [cell("pppm"), finding("wraps")], {"finding renamed": False}),
        # One finding is not another that spoils other cases, and a second with the same symptom is new too.
        ([cell("pppm"), finding()], [cell("ppmm"), finding("wraps")], {"new finding": True, "finding not seen": False}),
        ([cell("ppmm"), finding()], [cell("ppmm"), finding(), finding(trigger={"a": "1"})], {"new finding": True}),
        (
            [cell("pppe"), finding("error at load: node 7 [1,2]", verdict="error")],
            [cell("pppe"), finding("error at load: node 12 [3]", verdict="error", trigger={"a": "1"})],
            {},
        ),
        # Listing a finding as known changes nothing; a known fault that comes back does.
        ([cell("pppm"), finding()], [cell("pppk"), KNOWN], {}),
        ([cell()], [cell("pppk"), KNOWN], {"known finding appeared": True}),
        (
            [cell()],
            [cell("pppk"), finding(known="witness-only", count=0)],
            {"known finding appeared": False, "passes lost": True},
        ),
        ([cell()], [cell(), KNOWN], {"known finding appeared": False}),
        ([cell(), KNOWN], [cell(fixed=["ort-alpha"])], {"fixed": False}),
        ([cell("pppk"), KNOWN], [cell("ppkk"), KNOWN], {"passes lost": True}),
        ([cell("ppkk"), KNOWN], [cell("pppk"), KNOWN], {"passes gained": False}),
        ([cell()], [cell("pppk"), finding(known="garbage", intermittent=True)], {}),
        ([cell("pppm"), finding()], [cell(digest="other")], {"finding not seen": False, "other cases": False}),
        ([cell()], [cell("pppu")], {"support lost": True}),
        ([cell("pppu")], [cell("uppp")], {"support lost": True, "support gained": False}),
        ([cell()], [cell("pppu", digest="other")], {"other cases": False}),
        ([cell(), cell(op="Pad")], [cell()], {"cell vanished": True}),
        ([cell()], [cell(), cell(op="Pad")], {"cell added": False}),
        ([cell()], [cell(uses=[0.1, 0.1, 0.1, 0.13])], {"drift": False}),
        ([cell()], [cell(uses=[0.4] * 4)], {"tolerance regression": True}),
        ([cell(uses=[0.9, 0.01, 0.1, 0.1])], [cell(uses=[0.9, 0.6, 0.1, 0.1])], {"tolerance regression": True}),
        ([cell()], [cell(worst_use=0.8)], {"tolerance regression": True}),
        ([cell()], [cell(readings={"float": 4})], {"reading changed": True}),
        (
            [cell(**MANY)],
            [cell(**MANY, readings={"a": 20}, digest="b")],
            {"reading changed": True, "other cases": False},
        ),
        ([cell(backend="ort@1.26.0")], [cell()], {}),
        ([cell(backend="openvino")], [cell()], {"cell vanished": True, "cell added": False}),
    ],
)
def test_each_change_and_whether_it_is_a_regression(old, new, expected):
    assert changes(run(*old), run(*new)) == expected


@pytest.mark.parametrize("partial", [{"complete": False}, {"shard": (1, 2)}])
def test_what_a_partial_run_did_not_reach_is_not_lost(partial):
    found = diff(run(cell(), cell("pppm", op="Pad"), finding(op="Pad")), run(cell(), **partial))
    assert found.changes == []
    assert "cut short" in found.differences[0] or "shard" in found.differences[0]
    assert changes(run(cell(), cell(op="Pad")), run(cell("uuuu"), **partial)) == {"support lost": True}


def test_a_random_op_has_no_drift():
    assert changes(run(cell()), run(cell(uses=[0.4] * 4), rules={"Gelu": RuleInfo("", random=True)})) == {}


def test_errors_that_move_both_ways_are_drift_and_a_fourfold_growth_is_marked():
    random = Random(0)
    for _ in range(50):
        before = [random.uniform(0.02, 0.2) for _ in range(50)]
        swapped = before[::-1]
        assert not drift(dict(enumerate(zip(before, swapped)))).marked
        assert drift({n: (use, 4 * use) for n, use in enumerate(before)}).marked


def test_the_command_for_lost_support_fails_while_the_case_is_refused(tmp_path, capsys):
    (refuser := tmp_path / "refuser.py").write_text("def load(model):\n    raise NotImplementedError('no more')\n")
    (change,) = diff(run(cell(backend=str(refuser))), run(cell("uuuu", backend=str(refuser)))).regressions
    assert command(capsys, "replay", change.numbered, "--backend", refuser, *change.options)[0] == 1
    assert change.replay(tmp_path).endswith(" --strict")


def test_the_command_says_what_differs_and_how_to_replay(tmp_path, capsys):
    old = stored(tmp_path / "old", cell(), versions={"suite": "a"}, processor={"name": "Zen"}, settings={"examples": 4})
    new = stored(
        tmp_path / "new",
        cell("pppm", uses=[0.3, 0.9, 0.4, None]),
        finding(HOSTILE),
        backends={"ort": BackendInfo("ort", "2.0", {"threads": 2})},
        versions={"suite": "b"},
        processor={"name": "Xeon"},
        settings={"examples": 4, "no_known": True},
    )
    status, printed = command(capsys, "diff", old, new)
    assert status == 1
    lines = [line.strip() for line in printed.splitlines()]
    assert {"ort: 1.0 -> 2.0", "opconform's code: a -> b", "processor: Zen -> Xeon", "no_known: none -> True"} < {
        *lines
    }
    assert {
        "ort setting threads: none -> 2",
        "opconform replay Gelu:0:1 --backend ort --max-use 0.297",
        "2 regressions",
    } < {*lines}
    assert "\x1b" not in printed and not any(line.startswith("#") for line in lines)
    rows = json.loads(command(capsys, "diff", old, new, "--json")[1])
    assert [(row["op"], row["backend"], row["change"], row["regression"], row["case"]) for row in rows] == [
        ("Gelu", "ort", "new finding", True, str(new / "cases/Gelu-1")),
        ("Gelu", "ort", "tolerance regression", True, "Gelu:0:1"),
    ]
    assert command(capsys, "diff", new, old)[0] == 0
    assert command(capsys, "diff", new, new) == (0, "No change\n")
