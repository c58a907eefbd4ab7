"""Regressions through a history of nights."""

import json
from dataclasses import replace

import numpy as np
import pytest

from conformance.replay.regression import Regression, read_regression
from generators.errors import InputError
from generators.folder import read_tensor
from reports.history import read_history
from reports.records import BackendInfo
from reports.regressions import Acceptance, follow, read_acceptances
from reports.store import ResultsError
from tests.reports.support import GELU_ADAPTER, ROOT, cell, command, finding, opconform, stored


def followed(folder, nights, acceptances=()):
    """For each night, whether it raises the alarm; and the last night's history."""
    alarms, places = [], []
    for day, night in enumerate(nights, 1):
        parts, fields = night if isinstance(night, tuple) else (night, {})
        facts = {"started": f"2026-03-{day:02}T02:00:00", "backends": {"ort": BackendInfo("ort", f"1.{day}")}}
        places.append(stored(folder / f"{day:02}/fixed", *parts, **facts | fields))
        follow(history := read_history(places), acceptances)
        history.raise_alarms()
        alarms.append(int(bool(history.diff.regressions)))
    return alarms, history


def using(use):
    return [cell(uses=[use] * 4)]


def test_an_error_that_creeps_raises_the_alarm_as_it_comes_and_grows(tmp_path):
    alarms, history = followed(tmp_path, map(using, [0.05, 0.1, 0.2, 0.2, 0.4, 0.4]))
    assert alarms == [0, 0, 1, 0, 1, 0]
    (regression,) = history.open
    assert regression.origin.startswith("since 2026-03-03 02:00 UTC, with 1.3, against 2026-03-01")


def test_thirty_unchanged_nights_raise_none(tmp_path):
    alarms, history = followed(tmp_path, [[cell("ppku"), finding(known="a")]] * 30)
    assert (alarms, history.open) == ([0] * 30, [])


def test_a_regression_is_open_until_it_is_mended_or_accepted(tmp_path):
    assert followed(tmp_path / "mended", map(using, [0.1, 0.5, 0.5, 0.1]))[1].open == []
    nights = list(map(using, [0.05, 0.2, 0.2, 0.4, 0.95]))
    assert followed(tmp_path / "accepted", nights, [Acceptance("02", ["Gelu"], "a faster erf")])[0] == [0, 0, 0, 0, 1]
    assert followed(tmp_path / "other", nights[:3], [Acceptance("02", ["Pad"], "no matter")])[1].open


def test_a_fault_that_was_mended_and_comes_back_stays_open(tmp_path):
    broken = [cell("ppkk"), finding(known="a")]
    alarms, history = followed(tmp_path, [broken, [cell()], broken, broken])
    assert (alarms, len(history.open)) == ([0, 0, 1, 0], 1)


def test_another_label_is_no_regression(tmp_path):
    fault = finding("wrong values in `Y`", known="a")
    labels = [fault, replace(fault, known="b"), replace(fault, known="c", cause="`alpha` is ignored")]
    assert followed(tmp_path, [[cell("ppkk"), one] for one in labels])[0] == [0, 0, 0]


def test_each_processor_has_its_own_baseline(tmp_path):
    def on(name, use):
        return using(use), {"processor": {"name": name}, "backends": {"ort": BackendInfo("ort", "1")}}

    alarms, _ = followed(tmp_path, [on("A", 0.1), on("B", 0.5), on("A", 0.1), on("B", 0.5), on("A", 0.5)])
    assert alarms == [0, 0, 0, 0, 1]


def on_processor(name, *parts):
    return list(parts), {"processor": {"name": name}, "backends": {"ort": BackendInfo("ort", "1")}}


RIGHT_ON_A, RIGHT_ON_B = on_processor("A", cell()), on_processor("B", cell())
WRONG_ON_A, WRONG_ON_B = (on_processor(name, cell("ppmm"), finding()) for name in "AB")


def test_a_finding_of_one_processor_raises_one_alarm_and_stays_open_on_the_others_nights(tmp_path):
    nights = [RIGHT_ON_A, WRONG_ON_B, RIGHT_ON_A, WRONG_ON_B, RIGHT_ON_A]
    alarms, history = followed(tmp_path / "open", nights)
    assert (alarms, len(history.open)) == ([0, 1, 0, 0, 0], 1)
    assert followed(tmp_path / "mended", [*nights, RIGHT_ON_B])[1].open == []


@pytest.mark.parametrize("night", ["02", "03"], ids=["on its own night", "on the other's night"])
def test_an_accepted_finding_does_not_come_back_with_its_processor(night, tmp_path):
    nights = [RIGHT_ON_A, WRONG_ON_B, RIGHT_ON_A, WRONG_ON_B, RIGHT_ON_A, WRONG_ON_B]
    alarms, history = followed(tmp_path, nights, [Acceptance(night, [], "it is reported")])
    assert (alarms[3:], history.open) == ([0, 0, 0], [])


@pytest.mark.parametrize(
    "later",
    [[RIGHT_ON_A, WRONG_ON_A], [RIGHT_ON_B, WRONG_ON_B], [on_processor("B", cell("pmmm"), finding(count=3))]],
    ids=["it reaches another processor", "it was mended", "it spreads"],
)
def test_an_acceptance_does_not_cover_what_gets_worse(later, tmp_path):
    alarms, history = followed(tmp_path, [RIGHT_ON_A, WRONG_ON_B, *later], [Acceptance("02", [], "it is reported")])
    assert (alarms[-1], len(history.open)) == (1, 1)


def test_the_file_of_acceptances(tmp_path):
    sample = (ROOT / "tests/samples/accepted-format-1.json").read_bytes()
    (tmp_path / "accepted.json").write_bytes(b"\xef\xbb\xbf" + sample)
    assert read_acceptances(tmp_path) == [Acceptance("2026-03-02", ["Gelu"], "a faster erf")]
    (tmp_path / "accepted.json").write_text(json.dumps(json.loads(sample) | {"format": 2}))
    with pytest.raises(ResultsError, match="newer opconform"):
        read_acceptances(tmp_path)


def test_the_file_that_states_a_tolerance_regression(tmp_path):
    sample = (ROOT / "tests/samples/regression-format-1.json").read_bytes()
    (tmp_path / "regression.json").write_bytes(b"\xef\xbb\xbf" + sample)
    assert read_regression(tmp_path) == Regression(1, use_before=0.0345, use_after=0.291, max_use=0.102)
    (tmp_path / "regression.json").write_text(json.dumps(json.loads(sample) | {"format": 2}))
    with pytest.raises(InputError, match="newer opconform"):
        read_regression(tmp_path)


def test_a_creep_from_the_alarm_to_its_acceptance(tmp_path, capsys):
    (tmp_path / "gelu.py").write_text(GELU_ADAPTER, encoding="utf-8")
    folder = tmp_path / "the nights"

    def night(day, error):
        options = "--no-upgrade", "-n=0", "--op=Gelu", "--backend=gelu.py", "--examples=12", f"--date=2026-03-0{day}"
        return opconform(
            "nightly", folder, *options, cwd=tmp_path, PLANTED=str(1 + error), RELEASE=f"{day}.0"
        ).returncode

    assert [night(1, 0), night(2, 4e-7), night(3, 4e-7)] == [0, 1, 1]
    summary = (folder / "summary.md").read_text(encoding="utf-8")
    assert "1 regression still open" in summary and "with 2.0" in summary
    case = summary.partition("opconform replay ")[2].split()[0]
    assert opconform("replay", case, "--backend", tmp_path / "gelu.py", cwd=folder).returncode == 0
    assert str(tmp_path / "gelu.py") in summary
    before, after = (read_tensor(folder / case / f"test_data_set_0/{stem}_0.pb") for stem in ("before", "after"))
    assert 0 < np.abs(after - before).max() < 1e-6 * np.abs(before).max()

    assert command(capsys, "nightly", folder, "--accept", "Gelu")[0] == 2
    assert "did you mean Gelu" in command(capsys, "nightly", folder, "--accept", "Gelo", "--why", "x")[1]
    assert command(capsys, "nightly", folder, "--accept", "gelu", "--why", "a faster erf")[0] == 0
    for name in ("summary.md", "site/index.html"):
        text = (folder / name).read_text(encoding="utf-8")
        assert "a faster erf" in text and "Open regressions" not in text
    assert night(4, 4e-7) == 0
