"""A reader's three questions, each answered from the first page of a real run, on a desktop and on a phone."""

import csv
import shlex
import shutil
import zipfile
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest

from conformance.known.load import load_known
from conformance.run.cell import judge_cell
from reports.store import read_run
from tests.planted import Planted, right
from tests.reports.support import GELU_ADAPTER, ROOT, command, opconform, python

HEIGHT = 800
at_both_widths = pytest.mark.parametrize("width", [360, 1200])


def opened(page, path, width):
    page.set_viewport_size({"width": width, "height": HEIGHT})
    page.goto(path.as_uri())


def is_on_the_first_screen(page, selector):
    box = page.locator(selector).first.bounding_box()
    fits = page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    return fits and box["y"] >= 0 and box["y"] + box["height"] <= HEIGHT


def downloaded(page, folder):
    return Path(shutil.copy(url2pathname(urlparse(page.eval_on_selector("[download]", "a => a.href")).path), folder))


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """Two backends that both fuse a graph wrongly, so that they agree with each other against the oracle."""
    folder = tmp_path_factory.mktemp("compare")
    witness = next(one.witness for one in load_known() if one.id == "ort-fusion-SkipLayerNorm-axis")
    (folder / "other.py").write_text(
        "import onnxruntime as ort\n"
        "def load(model):\n"
        "    session = ort.InferenceSession(model)\n"
        "    return lambda inputs: session.run(None, inputs)\n"
    )
    backends = "--backend=ort-default", "--backend=other.py"
    assert opconform("compare", witness / "model.onnx", *backends, "--out=out", cwd=folder).returncode == 1
    return folder / "out"


@at_both_widths
def test_is_my_model_right_and_what_do_i_do(page, compared, width, capsys):
    opened(page, compared / "index.html", width)
    assert "differs on ort-default" in page.inner_text("h1")
    assert "computes it node by node" in page.inner_text("#reference")
    assert "The model is wrong on this backend" in page.inner_text(".comparison")
    assert "SkipLayerNormFusion" in page.inner_text(".to-do .command")
    assert is_on_the_first_screen(page, "#reference") and is_on_the_first_screen(page, ".to-do .command")
    assert "You can report the fault" in page.inner_text("[data-of='other.py'] .to-do")
    status, printed = command(capsys, *shlex.split(page.inner_text(".comparison .changes .command"))[1:])
    assert status == 1 and "mismatch" in printed
    page.click(".comparison .changes a")
    assert "passes with the optimiser off" in page.inner_text("main") and not page.locator(".banner").count()


def test_a_comparison_calls_no_backend_not_run(compared):
    (finding,) = (one for one in read_run(compared).findings if one.backend == "ort-default")
    assert finding.others["other.py"].startswith("mismatch") and not finding.oracle_suspect
    with (compared / "matrix.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["state"] for row in rows[:2]] == ["differs", "differs"] and all(row["mismatch"] for row in rows[2:])
    assert not any(
        "not run" in path.read_text("utf-8") for path in [*compared.glob("**/*.html"), compared / "matrix.csv"]
    )


@pytest.fixture(scope="module")
def nights(tmp_path_factory):
    """Between two nights, someone edits the adapter and makes it a little less exact."""
    folder = tmp_path_factory.mktemp("nights")
    options = "--no-upgrade", "-n=0", "--op=Gelu", "--backend=gelu.py", "--examples=12"
    for day, factor in ((1, "1"), (2, "1 + 4e-7")):
        (folder / "gelu.py").write_text(GELU_ADAPTER.replace('"PLANTED", 1', f'"PLANTED", {factor}'), encoding="utf-8")
        assert opconform("nightly", "nights", *options, f"--date=2026-03-0{day}", cwd=folder).returncode == day - 1
    return folder


@at_both_widths
def test_what_changed_last_night_and_why(page, nights, width):
    opened(page, nights / "nights/site/index.html", width)
    assert page.inner_text("h1") == "1 regression" and "Run of 2026-03-02, " in page.inner_text("main")
    assert "the adapter file of gelu.py was edited" in page.inner_text("#regressions")
    assert is_on_the_first_screen(page, "#regressions") and "Discovery seed: No regression" in page.inner_text("main")
    page.click("#regressions li a")
    assert "was edited" in page.inner_text("#causes") and is_on_the_first_screen(page, "#causes")
    assert page.locator("#errors th").all_inner_texts() == ["case", "2026-03-01", "2026-03-02"]
    _, before, after = page.locator("#errors tbody tr").first.locator("td").all_inner_texts()
    assert 3 * float(before.rstrip("%")) < float(after.rstrip("%")) < 100


def test_a_tolerance_regression_has_a_reproducer_that_fails_while_it_stands(
    page, nights, tmp_path, capsys, monkeypatch
):
    opened(page, nights / "nights/site/index.html", 1200)
    page.click("#regressions li a")
    with zipfile.ZipFile(archive := downloaded(page, tmp_path)) as file:
        file.extractall(tmp_path)
    monkeypatch.chdir(tmp_path)
    history = nights / "nights/history"
    by_name = command(capsys, "diff", history / "2026-03-01/fixed", history / "2026-03-02/fixed")[1]
    commands = [page.inner_text("#on-the-archive"), next(line for line in by_name.splitlines() if "--max-use" in line)]
    for factor, status, words in (("1.0000004", 1, "regression stands"), ("1", 0, "regression does not show")):
        shutil.copy(nights / "gelu.py", tmp_path)
        monkeypatch.setenv("PLANTED", factor)
        for line in commands:
            found, printed = command(capsys, *shlex.split(line)[1:])
            assert found == status and words in printed, printed
        assert python(archive.with_suffix("") / "repro.py", cwd=tmp_path, PLANTED=factor).returncode == status


@pytest.fixture(scope="module")
def ops(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ops")
    options = "--op=MatMulNBits", "--op=QLinearMul", "--backend=openvino", "--examples=14", "--profile=small", "-n=0"
    assert opconform("run", *options, "--out=out", cwd=folder).returncode == 0
    return folder / "out"


@at_both_widths
def test_is_this_op_safe_on_that_runtime(page, ops, width):
    opened(page, ops / "index.html", width)
    page.fill("[name=search]", "matmulnbits")
    page.click("#shortcuts >> text=MatMulNBits")
    assert "only in some forms" in page.inner_text("#answers") and is_on_the_first_screen(page, "#answers")
    advice = page.locator(".advice[data-of=openvino]")
    faults = [text.strip() for text in advice.locator("ol > li").all_text_contents()]
    assert faults[0].startswith("wrong result") and "It shows with" in faults[0]
    assert any("default settings (openvino-default)" in text for text in faults)
    assert not any(
        "no float64 kernels" in text for text in faults
    )  # that known finding is for all ops that have float64
    assert "float32" in advice.locator("dt:has-text('Some cases passed with') + dd").inner_text()


def test_a_case_for_a_bug_report_shows_one_fault(page, ops, tmp_path, capsys):
    """QLinearMul both truncates and wraps, and most of its cases show both."""
    opened(page, ops / "index.html", 1200)
    page.fill("[name=search]", "QLinearMul")
    for name, cause in (
        ("truncates", "truncates instead of rounding"),
        ("wraps around", "wraps instead of saturating"),
    ):
        page.click(f"#impact li:visible a:has-text('{name}')")
        status, printed = command(capsys, "replay", downloaded(page, tmp_path), "--backend=openvino")
        assert status == 1 and f"openvino: mismatch, {cause}\n" in printed
        page.go_back()


def test_a_new_findings_case_shows_one_fault_too():
    backend = Planted(lambda case: right(case, "truncates instead of rounding", "wraps instead of saturating"))
    findings = judge_cell("QLinearMul", backend, seed=0, examples=30).findings
    assert {one.cause: one.other_faults for one in findings} == {
        "truncates instead of rounding": [],
        "wraps instead of saturating": [],
    }


def test_an_audited_node_leads_to_its_finding(page, tmp_path, capsys):
    case = ROOT / "tests/cases/QLinearAdd-truncates"
    assert command(capsys, "audit", case / "model.onnx", "--inputs", case, "--out", tmp_path)[0] == 1
    opened(page, tmp_path / "index.html", 360)
    page.click("#audit [data-backend=openvino] a")
    assert page.inner_text("h1") == "QLinearAdd on openvino: truncates instead of rounding"


@pytest.mark.parametrize(
    ("members", "words"), [(None, "cannot unpack"), ([], "and it has 0"), (["a/model.onnx", "b/model.onnx"], "has 2")]
)
def test_an_archive_that_is_not_one_case_is_refused(members, words, tmp_path, capsys):
    with zipfile.ZipFile(archive := tmp_path / "case.zip", "w") as file:
        for name in members or ():
            file.writestr(name, b"")
    if members is None:
        archive.write_bytes(b"<html>404</html>")
    status, printed = command(capsys, "replay", archive, "--backend=recorded")
    assert status == 2 and words in printed
