"""A comparison as a JUnit file for a CI system, with one test case for each backend."""

from dataclasses import replace
from pathlib import Path
from xml.etree.ElementTree import Element, SubElement, indent, tostring

from reports.changes import model_name
from reports.comparisons import describe_comparisons
from reports.records import ModelComparison, Run
from reports.store import ResultsError
from reports.text import printable

_SUITE = "opconform compare"


def _outcome(comparison: ModelComparison) -> str:
    """The name of the JUnit element that holds the comparison's text."""
    if comparison.verdict == "agrees":
        return "system-out"
    return "failure" if comparison.verdict in ("fails", "differs", "imprecise") else "error"


def _test_case(model: str, name: str, outcome: str, kind: str, text: str) -> Element:
    """One test case. XML cannot hold control characters even as references, so they are spelled out."""
    case = Element("testcase", classname=printable(model), name=printable(name))
    child = SubElement(case, outcome)
    child.text = printable(text)
    if outcome != "system-out":
        child.attrib = {"type": kind, "message": child.text.partition("\n")[0]}
    return case


def _write(path: Path, cases: list[Element], seconds: float = 0.0) -> None:
    root = Element("testsuites")
    suite = SubElement(root, "testsuite", name=_SUITE, tests=str(len(cases)), time=f"{seconds:.1f}")
    suite.extend(cases)
    for count, outcome in (("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
        suite.set(count, str(len(suite.findall(f"testcase/{outcome}"))))
    indent(root)
    try:
        if path.is_file():
            with path.open("rb") as file:
                head = file.read(200)
            if head and b"<?xml" not in head and b"<testsuite" not in head:  # as after `--junitxml model.onnx`
                raise ResultsError(f"--junitxml {path} is not a JUnit file, so it stays as it is; choose another name")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(tostring(root, encoding="utf-8", xml_declaration=True))
    except OSError as error:
        raise ResultsError(f"cannot write --junitxml {path}: {error.strerror}") from None


def write_junit(path: Path, run: Run, folder: Path) -> None:
    """Write the run as a JUnit file. Its replay commands name the cases within `folder`."""
    cases = []
    for one in run.comparisons:
        text = describe_comparisons(replace(run, comparisons=[one]), folder)
        cases.append(_test_case(model_name(run), one.backend, _outcome(one), one.verdict, text))
    if not (run.complete and cases):
        cases.append(_test_case(model_name(run), _SUITE, "error", "no verdict", "The comparison did not finish."))
    _write(path, cases, run.seconds)


def write_junit_error(path: Path, problem: str) -> None:
    """Write a JUnit file for a comparison without a verdict, so that an earlier file cannot pass for its result."""
    _write(path, [_test_case("opconform", _SUITE, "error", "no verdict", problem)])
