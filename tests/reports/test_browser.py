"""The pages, opened from files in headless Chromium."""

import shlex
import zipfile
from dataclasses import replace
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest

from reports.history import read_history
from reports.records import Difference, Element, Picture, RuleInfo
from reports.site import write_report
from reports.store import read_run, write_files, write_run
from tests.reports.support import HOSTILE, SAMPLE, cell, finding, stored

TRIGGERS = [{"dtype": "int64"}, {"dtype": "uint64"}]


def site_of(folder, *runs):
    write_report(read_history(runs), folder / "site")
    return folder / "site"


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    rest = [
        cell("kkkk", op="Pad", family="shapes"),
        finding("int64 narrowed", known="ort-pad", op="Pad", architectures=["BERT base"], triggers=TRIGGERS),
        cell(op="Crop", family="crops", witnessed=1, architectures={"BERT base": {"pass": 2}}),
        finding("SIGSEGV", known="ort-crop", op="Crop", verdict="crash", count=0),
        cell("uuuu", op="Trilu", family="shapes"),
        cell(op="Range", family="shapes", loose=4),
        cell(op="Unique", family="shapes", status="unconfirmed"),
        cell(backend="openvino", noise=0.012, differences={"ort": Difference(3, 0.0014, 0.006)}),
    ]
    picture = Picture("Y", [2, 3], 2, ["01.", "003"], [Element([1, 2], "0.5", "nan", "1e-07")])
    fault = finding(node="Gelu(X) -> Y", trigger={"alpha": "set"}, exact_trigger=True, others={"openvino": "pass"})
    coverage = {"T=float32": {"pass": 3, "mismatch": 1}, "T=float16": {}}
    old = stored(folder / "1", cell(), *rest, started="2026-03-01T02:00:00")
    new = stored(
        folder / "2",
        cell("pppm", coverage=coverage, execution={"cast": 4}),
        replace(fault, picture=picture, worst="`Y`[1, 2]"),
        *rest,
        started="2026-03-02T02:00:00",
        rules={"Gelu": RuleInfo("It follows from erf.", {"float activations": "They are more exact."})},
    )
    return site_of(folder, old, new)


def test_what_changed_comes_first_and_leads_to_the_finding(page, site):
    page.goto((site / "index.html").as_uri())
    assert page.inner_text("h1") == "1 regression"
    assert page.locator("#regressions").bounding_box()["y"] < page.locator("#matrix").bounding_box()["y"]
    page.click("#regressions >> text=is ignored")
    shown = page.inner_text("main")
    for words in ("alpha=set", "Gelu(X) -> Y", "on the same case: pass", "2026-03-02 02:00", "in 1 of 2 runs"):
        assert words in shown
    assert page.inner_text(".command") == f"opconform replay {(site / 'cases/Gelu-1').as_posix()} --backend ort"
    assert page.inner_text("#elements tbody").split() == ["[1,", "2]", "0.5", "nan", "1e-07"]
    squares = page.eval_on_selector_all("figure > svg rect", "all => all.map(one => one.getAttribute('class'))")
    assert squares == ["level0", "level1", "open", "level0", "level0", "level3"]


def test_the_page_of_an_op(page, site):
    page.goto((site / "index.html").as_uri())
    page.click("#matrix >> text=Gelu")
    shown = page.inner_text("main")
    for words in (
        "It follows from erf",
        "They are more exact",
        "the spec's formula (3)",
        "between Casts",
        "1.2%",
        "0.0014 from ort",
    ):
        assert words in shown
    assert (
        " ".join(page.inner_text("#coverage tbody").split())
        == "T=float32 ✖ 1 mismatch ✔ 3 pass T=float16 · never tried"
    )
    assert page.locator(".card").first.locator(".strip span").all_inner_texts() == ["✔ pass", "✖ new"]
    assert page.locator(".bars i").first.bounding_box()["width"] > 100


def test_search_and_filters(page, site):
    def ops():
        return page.locator("#matrix tbody tr:visible a").all_inner_texts()

    page.goto((site / "index.html").as_uri())
    page.fill("[name=search]", "NARROWED int64")
    assert ops() == ["Pad"] and page.locator("#impact li:visible").count() == 1
    page.fill("[name=search]", "")
    page.select_option("[name=family]", "shapes")
    assert ops() == ["Pad", "Range", "Trilu", "Unique"] and page.inner_text("output") == "4 of 6 ops, 1 of 3 faults"
    page.select_option("[name=family]", "")
    for verdict, expected in (("known", ["Crop", "Pad"]), ("loose", ["Range"]), ("crash", ["Crop"]), ("error", [])):
        page.select_option("[name=verdict]", verdict)
        assert ops() == expected


@pytest.mark.parametrize("width", [360, 1200])
def test_findings_are_filtered_and_sorted_by_the_address(page, site, width):
    def shown():
        return page.locator("#impact li:visible b").all_inner_texts()

    page.set_viewport_size({"width": width, "height": 700})
    page.goto((site / "index.html").as_uri())
    assert shown() == ["Pad", "Gelu", "Crop"]
    page.select_option("[name=sort]", "op")
    page.select_option("[name=severity]", "wrong result")
    page.goto(page.url)
    assert "severity=wrong+result" in page.url and shown() == ["Gelu", "Pad"]
    page.click("#architectures >> text=1 wrong result")
    assert shown() == ["Pad"]
    page.goto((site / "index.html").as_uri() + "?backend=openvino&verdict=new")
    assert shown() == [] and page.locator("#matrix tbody tr:visible").count() == 0
    assert page.evaluate("document.documentElement.scrollWidth") <= width


def test_the_first_page_shows_witnesses_hazards_and_the_heads_of_tables(page, site):
    page.set_viewport_size({"width": 1000, "height": 150})
    page.goto((site / "index.html").as_uri())
    assert "+ 1 known fault" in page.inner_text("#matrix tr:has-text('Crop')")
    assert "0.6%" in page.inner_text("#hazards") and "1.2%" in page.inner_text("#hazards")
    page.locator("#matrix tbody tr").last.scroll_into_view_if_needed()
    frame = page.locator(".scroll:has(#matrix)").bounding_box()
    assert page.locator("#matrix thead th").first.bounding_box()["y"] == pytest.approx(frame["y"], abs=2)
    page.click("#impact li a")
    assert "dtype=int64\nor dtype=uint64" in page.inner_text("dl")


def test_a_reproducer_is_two_clicks_away_and_its_command_is_copied(page, tmp_path):
    folder = stored(tmp_path / "a run", cell("m"), finding())
    write_files(folder / "cases/Gelu-1", {"model.onnx": b"", "repro.py": b"pass", "report.md": b"# The <bug>"})
    page.goto((site_of(tmp_path / "my site", folder) / "index.html").as_uri())
    page.click("#impact li a")
    with zipfile.ZipFile(
        url2pathname(urlparse(page.eval_on_selector("[download]", "one => one.href")).path)
    ) as archive:
        assert archive.read("Gelu-1/repro.py") == b"pass"
    page.click("summary")
    assert page.inner_text(".report") == "# The <bug>"
    page.click(".command[data-case] + button")
    page.evaluate("document.body.append(document.createElement('textarea'))")
    page.press("textarea", "ControlOrMeta+v")
    assert Path(shlex.split(page.input_value("textarea"))[2], "repro.py").is_file()


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_states_differ_by_sign_and_word_and_can_be_read(page, site, scheme):
    def luminance(colour):
        red, green, blue = ((float(n) / 255) ** 2.2 for n in colour.partition("(")[2].rstrip(")").split(",")[:3])
        return 0.2126 * red + 0.7152 * green + 0.0722 * blue + 0.05

    page.emulate_media(color_scheme=scheme)
    page.goto((site / "index.html").as_uri())
    paper = page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (luminance(paper) < 0.2) == (scheme == "dark")
    script = (
        "all => all.map(one => [one.innerText, getComputedStyle(one).color, getComputedStyle(one).backgroundColor])"
    )
    badges = page.eval_on_selector_all("#matrix .state", script)
    looks = {(words.split()[0], words.replace("known fault", "known").split()[-1]) for words, _, _ in badges}
    assert len(looks) == len({sign for sign, _ in looks}) == len({word for _, word in looks}) == 7
    for _, ink, fill in badges:
        darker, lighter = sorted([luminance(ink), luminance(paper if fill.startswith("rgba") else fill)])
        assert lighter / darker > 4.5


def test_real_pages_fit_a_phone_and_their_links_lead_somewhere(page, tmp_path):
    write_run(tmp_path / "before", replace(read_run(SAMPLE), findings=[], started="2020-01-01"))
    site = site_of(tmp_path, tmp_path / "before", SAMPLE)
    files = {path.as_uri() for path in site.rglob("*")}
    page.set_viewport_size({"width": 360, "height": 700})
    for path in site.rglob("*.html"):
        page.goto(path.as_uri())
        assert page.evaluate("document.documentElement.scrollWidth") <= 360, path.name
        assert set(page.eval_on_selector_all("a", "all => all.map(one => one.href.split(/[#?]/)[0])")) <= files


def test_text_stays_text(page, tmp_path):
    names = {"op": HOSTILE, "backend": HOSTILE}
    texts = dict.fromkeys(("node", "worst", "reason", "nearest_pass", "known"), HOSTILE)
    picture = Picture(HOSTILE, [1], 1, [HOSTILE], [Element([0], HOSTILE, HOSTILE, HOSTILE)])
    counted = dict.fromkeys(("refusals", "readings", "execution"), {HOSTILE: 1})  # noqa: RUF024
    parts = [
        cell("pmu", **names, **counted, family=HOSTILE, coverage={HOSTILE: {"pass": 1}}),
        finding(HOSTILE, **names, **texts, others={HOSTILE: HOSTILE}, picture=picture, case='cases/"><img src=x>'),
        finding(HOSTILE, **names, case='cases/"><img src=x>'),
    ]
    rules = {HOSTILE: RuleInfo(HOSTILE, {HOSTILE: HOSTILE}, [HOSTILE])}
    old = stored(tmp_path / "old", cell(**names), settings={HOSTILE: [HOSTILE]})
    pages = list(site_of(tmp_path, old, stored(tmp_path / "new", *parts, rules=rules)).rglob("*.html"))
    assert len(pages) == 6
    for path in pages:
        page.goto(path.as_uri())
        assert page.locator("img, script").count() == 1 and page.title().endswith("opconform")
        assert '<img src=x onerror="document.title=1"></script> | [a](http://b.invalid) \\x1b' in page.inner_text(
            "main"
        )


def test_a_run_that_was_cut_short_says_so(page, tmp_path):
    folder = stored(tmp_path / "run", cell(), complete=False, settings={"ops": ["Gelu", "Pad"]})
    page.goto((site_of(tmp_path, folder) / "index.html").as_uri())
    assert "cut short" in page.inner_text(".banner")
    assert page.locator("#matrix td").all_inner_texts() == ["✔ 4 pass", "· not run"]
