"""Filters, counts and badges say only what is so. The records are made by hand."""

import re
from dataclasses import replace

import pytest

from reports.history import OtherRun, read_history
from reports.records import Element, ListedFault, ModelComparison, Picture
from reports.regressions import follow
from reports.safety import answer
from reports.site import write_report
from tests.reports.support import cell, finding, stored


def crash(op, backend, signal):
    return finding(f"crash at run: {signal}", f"{backend}-{op}", op, backend, "crash", case=f"cases/{op}-{backend}")


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    folder, shared = tmp_path_factory.mktemp("truth"), {"known": "truncates", "architectures": ["ResNet-50"]}
    picture = Picture("Y", [9] * 4, 1, ["3"], [Element([8] * 4, "-0.000123456789", "-0.000123956789", "2.6e-07")])
    parts = [
        *(cell("kp", op=op, backend=name) for op in ("Pad", "Crop", "Gelu") for name in ("ort", "openvino")),
        *(crash("Pad", "ort", "SIGABRT"), crash("Pad", "openvino", "SIGSEGV"), crash("Crop", "openvino", "SIGABRT")),
        finding("error at load: no", "ort-gelu", verdict="error", severity="wrong result", trigger={"bits": "2"}),
        cell(op="Add", coverage={"T=float32": {"pass": 4}, "T=float16": {}}),
        *(cell("kk", op=op) for op in ("Mul", "Sub")),
        *(finding("truncates", op=op, picture=picture, **shared) for op in ("Mul", "Sub")),
    ]
    write_report(
        read_history([stored(folder / "run", *parts, architectures={"ResNet-50": {"Mul": 1}})]), folder / "site"
    )
    return folder / "site"


def shown(page):
    return [
        page.locator(f"{rows}:visible {name}").all_inner_texts()
        for rows, name in (("#matrix tr", "th a"), ("#impact li", "b"))
    ]


@pytest.mark.parametrize("width", [360, 1200])
def test_combined_filters_match_one_finding_and_a_shared_view_opens_at_them(page, site, width):
    page.set_viewport_size({"width": width, "height": 300})
    page.goto((site / "index.html").as_uri())
    page.fill("[name=search]", "SIGABRT")
    assert shown(page) == [["Crop", "Pad"], ["Pad", "Crop"]]
    page.select_option("[name=backend]", "openvino")
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    assert shown(page) == [["Crop"], ["Crop"]] and abs(page.locator("#filters").bounding_box()["y"]) < 5


def test_the_search_finds_triggers(page, site):
    page.goto((site / "index.html").as_uri() + "?search=bits=2")
    assert shown(page) == [["Gelu"], ["Gelu"]]


def test_an_architectures_count_opens_as_many_faults(page, site):
    page.goto((site / "index.html").as_uri())
    page.click("#architectures >> text=1 wrong result")
    assert shown(page) == [["Mul"], ["Mul"]]


def test_a_badge_is_about_the_findings_own_case_and_no_word_is_doubled(page, site):
    page.goto((site / "pages/finding-Gelu-1.html").as_uri())
    assert page.locator("main > p .state").all_inner_texts() == ["▲ known", "error"]
    assert "in other cases, a wrong result" in page.inner_text("main")
    for path in site.rglob("*.html"):
        page.goto(path.as_uri())
        assert not re.search(r"\b(error|crash) +\1\b", page.inner_text("main")), path.name


def test_forms_that_were_never_tried_are_counted_and_named(page, site):
    page.goto((site / "index.html").as_uri())
    page.click("text=1/2 forms")
    assert page.inner_text("dt:has-text('Never tried') + dd") == "type T: float16"


def test_on_a_phone_no_number_is_cut_and_a_table_that_scrolls_says_so(page, site, tmp_path):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto((site / "pages/finding-Mul-1.html").as_uri())
    box = page.locator("text=2.6e-07").bounding_box()
    assert box["x"] + box["width"] <= 360 and not page.locator(".scroll-hint:visible").count()
    many = [cell(backend=f"backend{n}", coverage={"T=float32": {"pass": 4}}) for n in range(9)]
    write_report(read_history([stored(tmp_path / "run", *many)]), tmp_path / "site")
    page.goto((tmp_path / "site/pages/op-Gelu.html").as_uri())
    page.wait_for_selector(".scroll-hint:visible + .scroll #coverage")


def test_the_headline_counts_the_regressions_that_are_listed_and_each_has_a_page(page, tmp_path):
    def night(day, *worse):
        cells = [cell(op=op, uses=[0.5 if op in worse else 0.1] * 4) for op in ("Crop", "Gelu", "Pad")]
        return stored(tmp_path / f"history/2026-03-0{day}/fixed", *cells, started=f"2026-03-0{day + 1}T00:30:00")

    follow(history := read_history([night(1), night(2, "Crop", "Gelu"), night(3, "Crop", "Gelu", "Pad")]), [])
    history.raise_alarms()
    history.other_runs = [OtherRun("Fusions", "fusions/index.html", "2 regressions", 2)]
    write_report(history, tmp_path / "site")
    page.goto((tmp_path / "site/index.html").as_uri())
    headline = "3 regressions open, 1 of them new or worse tonight. The night's other runs have 2 regressions"
    assert page.inner_text("h1") == headline
    assert page.locator("#regressions li b").all_inner_texts() == ["Pad", "Crop", "Gelu"]
    assert page.locator("#regressions li a[href*=regression-]").count() == 3
    page.click("#regressions li:has-text('Open since 2026-03-02') a")
    assert "between 2026-03-01 and 2026-03-02" in page.inner_text("#causes")


WITH_DEFAULTS = ListedFault("a", "crash", "It crashes.", [{}], settings="ort-default")


@pytest.mark.parametrize(
    ("result", "findings", "word"),
    [
        (cell("ppu"), [], "yes, in the forms that were tried"),
        (cell("pk"), [finding(known="a", trigger={"bits": "2"})], "only in some forms"),
        (cell("pk"), [finding(known="a")], "no"),
        (cell("pp", also_known=[replace(WITH_DEFAULTS, settings="")]), [], "only in some forms"),
        (cell("pp", also_known=[WITH_DEFAULTS]), [], "yes, but not with all settings"),
        (cell("kk"), [finding(known="a")], "no"),
        (cell("pp", loose=2), [], "not proven"),
        (cell("ii"), [], "not proven"),
        (cell("pp", status="unconfirmed"), [], "not proven"),
        (cell("pp", fused=0), [], "not proven"),
        (cell("uu"), [], "not supported"),
    ],
)
def test_an_op_is_called_safe_only_on_sharp_passes_without_a_fault(result, findings, word):
    assert answer(result, findings).word == word


def test_the_worst_fault_comes_first_and_one_on_empty_tensors_last():
    findings = [finding("empty", trigger={"empty": "yes"}), finding("error", verdict="error"), finding("wrong")]
    pitfalls = answer(cell("pm", also_known=[WITH_DEFAULTS]), findings).pitfalls
    assert [one.reason for one in pitfalls] == ["wrong", "It crashes.", "error", "empty"]


@pytest.mark.parametrize(
    ("facts", "verdict", "words"),
    [
        ({"error": 1e-6, "noise": 1e-6}, "agrees", "The model is right"),
        ({"error": 0.13, "noise": 0.067}, "agrees loosely", "the error is large"),
        ({"error": 1e-6, "caveats": ["Only with padding on the right."]}, "agrees with a caveat", "Only with padding"),
    ],
)
def test_an_agreement_that_proves_little_is_not_shown_as_a_plain_one(facts, verdict, words, page, tmp_path):
    comparisons, settings = [ModelComparison("ort", "agrees", **facts)], {"model": "m.onnx"}
    write_report(
        read_history([stored(tmp_path / "run", comparisons=comparisons, settings=settings)]), tmp_path / "site"
    )
    page.goto((tmp_path / "site/index.html").as_uri())
    assert page.inner_text("h1") == f"m.onnx: {verdict} on ort" and words in page.inner_text(".comparison")
    assert page.locator(".comparison .state.pass").count() == (verdict == "agrees")
    assert f"ort: {verdict};" in (tmp_path / "site/summary.md").read_text(encoding="utf-8")
