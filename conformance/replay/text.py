"""What `opconform replay` tells about one case."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from backends.oracle.driver.evaluation import evaluate
from conformance.check.compare import BEYOND
from conformance.check.describe import describe_node, describe_worst
from conformance.check.readings import SPEC_READING, Comparison
from conformance.check.verdict import CheckResult
from conformance.replay.atol_rtol import Flat, flat_tolerance
from conformance.replay.replay import Replayed
from generators.case import Case
from generators.errors import Invalid
from reports.changes import TOLERANCE_REGRESSION
from reports.text import one_line, percent

_FOR_A_TEST = "tolerance for a test"


def _readings_tried(result: CheckResult) -> dict[str, float]:
    """The error as a share of the tolerance, under each accepted reading."""
    tried: dict[str, float] = {}
    if readings := result.readings:
        for comparison in (*readings.tight(), *readings.wide()):
            name = readings.name(comparison)
            tried[name] = min(comparison.use, tried.get(name, BEYOND))
    return tried


def _largest_error(comparison: Comparison) -> float | None:
    return max((error for output in comparison.outputs if (error := output.largest_error()) is not None), default=None)


def _flats(result: CheckResult, cases: Sequence[Case]) -> tuple[Flat, Flat]:
    """The `atol` and `rtol` against the oracle's outputs, and against those of the backend's own reading."""
    comparison, readings = result.comparison, result.readings
    expected = [evaluate(case).outputs for case in cases]
    if not (comparison and readings and (comparison.switches or readings.precision)):
        return (flat := flat_tolerance(list(zip(expected, expected)))), flat
    own = [evaluate(case, comparison.switches, precision=readings.precision).outputs for case in cases]
    return flat_tolerance(list(zip(expected, own))), flat_tolerance(list(zip(own, own)))


def json_rows(replayed: Replayed, backends: Iterable[str]) -> Iterator[dict[str, Any]]:
    for backend in backends if isinstance(replayed.problem, Invalid) else ():
        row: dict[str, Any] = {"case": replayed.name, "op": replayed.op, "backend": backend, "verdict": "invalid"}
        unknown = dict.fromkeys(("use", "reading", "noise", "error", "atol", "rtol"))
        yield row | unknown | {"loose": False, "cause": str(replayed.problem), "readings": {}}
    for backend, result in replayed.results.items():
        noise = result.readings.noise() if result.readings else None
        row = {"case": replayed.name, "op": result.case.op, "backend": backend}
        row |= {field: getattr(result, field) for field in ("verdict", "use", "loose", "reading")}
        error = _largest_error(result.comparison) if result.comparison else None
        measures = {"noise": noise and noise[0], "error": error, "readings": _readings_tried(result)}
        cause = TOLERANCE_REGRESSION if replayed.has_regressed(result) else result.why
        yield row | {"cause": cause or None} | measures | vars(_flats(result, replayed.cases)[0])


def _share(use: float) -> str:
    if use >= BEYOND:
        return "beyond any tolerance"
    return f"{use:,.0f} times the tolerance" if use >= 10 else f"{percent(use)} of the tolerance"


def _rows(result: CheckResult, cases: Sequence[Case]) -> list[tuple[str, str]]:
    """The details of one backend's result, each with its label."""
    comparison, rows = result.comparison, [("fusion", result.fusion)] if result.fusion else []
    if comparison is None:
        return rows
    rows.append(("worst element", describe_worst(comparison)))
    if (error := _largest_error(comparison)) is not None:
        rows.append(("largest error", f"{error:.2g}"))
    if len(tried := _readings_tried(result)) > 1:
        rows += [("against the reading", f"{name}: the error is {_share(use)}") for name, use in tried.items()]
    flat, own = _flats(result, cases)
    advice = f"{flat} against the oracle's outputs"
    if comparison.mismatches and flat.accepts(comparison, result.expected[-1]):
        advice += ", which is too coarse to show this fault"
    if any(output.expected.open is not None and output.expected.open.any() for output in comparison.outputs):
        advice += ", without the elements that the spec leaves open"
    rows.append((_FOR_A_TEST, advice))
    if comparison.switches and own != flat:
        rows.append((_FOR_A_TEST, f"{own} against outputs computed under the backend's own reading"))
    return rows


def _why_inconclusive(result: CheckResult) -> str:
    if result.outcome.unvouched:
        return "the oracle does not know all its values"
    if any(one.judges_nothing for one in result.expected):
        return "no element has a defined value"
    return "zeros would pass too"


def _head(result: CheckResult) -> str:
    """The verdict, with its cause or with the size of the error."""
    if not result.reading:
        return result.why if result.why.startswith(result.verdict) else f"{result.verdict}, {result.why}"
    words = result.verdict
    if result.verdict == "inconclusive":
        words += f", since {_why_inconclusive(result)}"
    elif result.loose:
        words += " (loose: the tolerance is so wide that this proves little)"
    words += f"; the error is {_share(result.use or 0)}"
    if result.reading != SPEC_READING:
        words += f"; reading: {result.reading}"
    if result.outcome.stand_in:
        words += f"; the oracle evaluated the rewritten model in place of ONNX Runtime ({result.outcome.stand_in})"
    return words


def _regression(replayed: Replayed, result: CheckResult) -> str:
    """Says whether a tolerance regression stands. Empty if the case is about none, or did not pass."""
    if replayed.max_use is None or not result.reading:
        return ""
    limit = f"{percent(replayed.max_use, 3)} of the tolerance"
    if replayed.has_regressed(result):
        return f"The tolerance regression stands: the error is over {limit}."
    return f"The tolerance regression does not show: the error is within {limit}."


def describe_replay(replayed: Replayed) -> str:
    if replayed.problem:
        return f"{one_line(replayed.name)}\n  invalid: {one_line(str(replayed.problem))}"
    results = list(replayed.results.values())
    lines = [one_line(replayed.name), f"  {one_line(describe_node(results[0].case))}"]
    for backend, result in replayed.results.items():
        lines.append("  " + one_line(f"{backend}: {_head(result)}"))
        if regression := _regression(replayed, result):
            lines.append(f"    {regression}")
        lines += [f"    {label}: {one_line(text)}" for label, text in _rows(result, replayed.cases)]
    readings = next((result.readings for result in results if result.readings), None)
    if readings is None:
        lines.append(f"  {_FOR_A_TEST}: {_flats(results[0], replayed.cases)[0]} against the oracle's outputs")
    elif noise := readings.noise():
        distance = f"{noise[0]:.1e} ({noise[1]:.2%} of the output)"
        lines.append(f"  activation-quantization noise between the readings: {distance}")
    return "\n".join(lines)
