"""The report's files. test_browser.py has its pages."""

import csv
import re

from markdown_it import MarkdownIt

from reports.history import read_history
from reports.plots import histogram, trend
from reports.site import write_run_report
from tests.reports.support import HOSTILE, cell, command, finding, run, stored


def test_other_peoples_files_stay_and_stale_pages_go(tmp_path, capsys):
    site = tmp_path / "site"
    write_run_report(run(cell(), cell(op="Pad")), site)
    theirs = {site / "pages/kept.html": (site / "pages/op-Pad.html").read_bytes(), site / "index.html": b"mine"}
    theirs |= {site / "matrix.csv": b"op,family\n", site / "notes.txt": b"mine"}
    for path, content in theirs.items():
        path.write_bytes(content)
    notes = write_run_report(run(cell()), site)
    assert notes == [
        f"{site / name} was not written by opconform, so it stays as it is" for name in ("index.html", "matrix.csv")
    ]
    assert sorted(path.name for path in (site / "pages").iterdir()) == ["kept.html", "op-Gelu.html"]
    status, printed = command(capsys, "report", stored(tmp_path / "run", cell()), "--out", site)
    assert status == 2 and "index.html was not written by opconform" in printed
    assert {path: path.read_bytes() for path in theirs} == theirs


def test_a_report_elsewhere_gets_the_cases(tmp_path, capsys):
    folder = stored(tmp_path / "run", cell("pm"), finding())
    (folder / "cases/Gelu-1").mkdir(parents=True)
    (folder / "cases/Gelu-1/model.onnx").write_bytes(b"model")
    assert command(capsys, "report", folder, "--out", tmp_path / "site")[0] == 0
    assert (tmp_path / "site/cases/Gelu-1/model.onnx").read_bytes() == b"model"


def test_the_csv_has_every_cell_and_no_formula(tmp_path):
    write_run_report(run(cell("ppku", loose=1), cell(op=HOSTILE, backend="@b", readings={"-1": 4})), tmp_path)
    with (tmp_path / "matrix.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["state"] for row in rows] == ["not run", "pass", "known", "not run"]
    assert [rows[2][key] for key in ("op", "pass", "mismatch", "known", "unsupported", "loose")] == ["Gelu", *"21111"]
    assert (rows[1]["op"][:5], rows[1]["backend"], rows[1]["readings"]) == ("'=1+1", "'@b", "'-1")


def test_a_grant_shows_on_the_first_page_and_in_the_summary(tmp_path):
    write_run_report(run(cell(grants=["half a step per activation"]), cell(backend="other")), tmp_path)
    assert "a relaxed tolerance that you granted" in (tmp_path / "index.html").read_text(encoding="utf-8")
    summary = (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert re.findall(".* grants.*", summary) == ["ort is judged with grants: half a step per activation"]


def test_text_stays_text_in_markdown(tmp_path):
    words = {"op": HOSTILE, "backend": "`a` ``|<b>"}
    write_run_report(run(cell("pm", **words), finding(HOSTILE, case="cases/`<i>", **words)), tmp_path)
    source = (tmp_path / "summary.md").read_text(encoding="utf-8").partition("\n")[2]
    html = MarkdownIt("commonmark").enable("table").render(source)
    ours = {"h2", "h3", "p", "ul", "li", "strong", "code", "table", "thead", "tbody", "tr", "th", "td"}
    assert set(re.findall(r"<(\w+)", html)) == ours
    assert "[a](http://b.invalid) \\x1b[2J # *x*" in html
    assert re.findall(r"<td[^>]*>(.*)</td>", html)[1:] == [*"10000000"]


def test_the_summary_of_a_very_bad_run_fits_a_pull_request(tmp_path):
    write_run_report(run(cell("m"), *(finding("x" * 2000, case=f"cases/{n}") for n in range(100))), tmp_path)
    summary = (tmp_path / "summary.md").read_text(encoding="utf-8")
    assert "100 new findings" in summary and "and 80 more" in summary and len(summary) < 20_000


def test_a_history_is_ordered_by_time_and_knows_when_a_finding_came(tmp_path):
    def night(day, *parts, **fields):
        return stored(tmp_path / str(9 - day), *parts, started=f"2026-03-0{day}T02:00:00+00:00", **fields)

    folders = [
        night(1, cell(backend="ort@1.26.0", uses=[0.01] * 4)),
        night(2, cell("pppm"), finding()),
        night(3, cell(op="Pad"), complete=False),
        night(4, cell("pppm"), finding(), seed=7),
        night(5, cell("ppkm"), finding(known="ort-alpha"), finding("wraps")),
    ]
    history = read_history(sorted(folders) * 2)
    assert history.baseline.label == "2026-03-02 02:00 UTC"
    assert [[one.label[9] for one in nights] for nights in history.sightings().values()] == [[*"245"], ["5"]]
    drawn = trend(history.nights, "Gelu", "ort")
    assert [(one.state, one.runs) for one in drawn.stretches] == [("pass", 1), ("new", 1), ("not run", 1), ("new", 2)]
    assert drawn.line == "M0.00 66.7H20.00V33.3H40.00M60.00 33.3H100.00"


def test_the_plot_of_uses_counts_each_pass_once():
    bars = histogram(cell("pppppu", uses=[0, 0.01, 0.011, 0.9, 1, None]))
    assert {bar.label: bar.count for bar in bars if bar.count} == {"exact": 1, "≤ 1%": 1, "≤ 3%": 1, "≤ 100%": 2}
