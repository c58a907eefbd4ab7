import re
from pathlib import Path

import pytest

from conformance.known.load import load_known
from generators.drawing import draw_cases
from generators.traits import traits
from tools.described import commands, result_records
from tools.write_docs import pages

ROOT = Path(__file__).parents[1]


def test_the_generated_pages_are_current():
    for name, text in pages().items():
        assert (ROOT / "docs/reference" / name).read_text(encoding="utf-8") == text, "run python -m tools.write_docs"


@pytest.mark.parametrize(
    "page", [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/**/*.md"))], ids=lambda page: page.name
)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([\w./@-]*)(?:#([\w-]+))?\)", page.read_text(encoding="utf-8")):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_option_and_every_field_of_the_results_is_described():
    assert [(one.name, name) for one in commands() for name, meaning in one.arguments if not meaning] == []
    assert [(one.name, field.name) for one in result_records() for field in one.fields if not field.meaning] == []


def test_the_seed_of_the_guided_regression_still_draws_its_case():
    examples, seed = re.search(r"--examples (\d+) --seed (\d+)", (ROOT / "docs/nightly.md").read_text("utf-8")).groups()
    drawn = [traits(case) for _, case in draw_cases("Attention", int(seed), int(examples))]
    assert ("0", "initializer") in [(one.get("past.size"), one.get("past.source")) for one in drawn]


def test_the_readme_counts_what_the_suite_has():
    readme = " ".join((ROOT / "README.md").read_text("utf-8").split())
    faults = [
        len({one.fault for one in load_known([]) if (one.backend.removesuffix("-default"), one.suite) == (name, suite)})
        for suite in ("ops", "fusions")
        for name in ("ort", "openvino")
    ]
    assert re.search(r"knows {} .* and {} in OpenVINO .* add {} in ONNX Runtime and {} in".format(*faults), readme)
    ops = (ROOT / "docs/reference/ops.md").read_text("utf-8")
    total, confirmed = re.search(r"Of the (\d+) .* ops, (\d+) are confirmed", ops).groups()
    *kernels, vectors, compositions = map(int, re.findall(r"^\| [^|]+ \| (\d+) \|", ops, re.MULTILINE))
    split = rf"{confirmed} of the {total} .*: {sum(kernels)} agree .*, {vectors} with other .* {compositions} only with"
    assert re.search(split, readme)
