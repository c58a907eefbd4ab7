"""What `opconform replay` tells about one case."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from backends.oracle.driver.evaluation import evaluate
from conformance.check.compare import BEYOND
from conformance.check.describe import describe_node, describe_worst
from conformance.check.readings import Comparison
from conformance.check.verdict import CheckResult
from conformance.replay.atol_rtol import Flat, flat_tolerance
from conformance.replay.replay import Replayed
from generators.case import Case
from generators.errors import Invalid
from reports.text import one_line


def _readings_tried(result: CheckResult) -> dict[str, float]:
    """The use under each accepted reading."""
    tried: dict[str, float] = {}
    if readings := result.readings:
        for comparison in (*readings.tight(), *readings.wide()):
            name = readings.name(comparison)
            tried[name] = min(comparison.use, tried.get(name, BEYOND))
    return tried


def _largest_error(comparison: Comparison) -> float | None:
    return max((error for output in comparison.outputs if (error := output.largest_error()) is not None), default=None)


def _flats(result: CheckResult, cases: Sequence[Case]) -> tuple[Flat, Flat]:
    """Against the oracle's outputs, and against those of the backend's own reading. They hold for every data set."""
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
        yield row | {"cause": result.why or None} | measures | vars(_flats(result, replayed.cases)[0])


def _share(use: float) -> str:
    return "beyond any allowance" if use >= BEYOND else f"{use:.3g} of the allowance"


def _rows(result: CheckResult, cases: Sequence[Case]) -> list[tuple[str, str]]:
    comparison, rows = result.comparison, [("fusion", result.fusion)] * bool(result.fusion)
    if comparison is None:
        return rows
    rows.append(("worst", describe_worst(comparison)))
    if (error := _largest_error(comparison)) is not None:
        rows.append(("error", f"at most {error:.2g}"))
    rows += [("tried", f"{name}: {_share(use)}") for name, use in _readings_tried(result).items()]
    flat, own = _flats(result, cases)
    advice = f"{flat} against the oracle's outputs"
    if comparison.mismatches and flat.accepts(comparison, result.expected[-1]):
        advice += ", which is too coarse to show this fault"
    if any(output.expected.open is not None and output.expected.open.any() for output in comparison.outputs):
        advice += ", without the elements that the spec leaves open"
    rows.append(("flat", advice))
    if comparison.switches and own != flat:
        rows.append(("flat", f"{own} against outputs computed under its own reading"))
    return rows


def _head(backend: str, result: CheckResult) -> str:
    detail = f"reading: {result.reading}; {result.use:.2g} of the allowance used" if result.reading else result.why
    if result.verdict == "inconclusive":
        if result.outcome.unvouched:
            doubt = "the oracle does not know all its values"
        elif any(one.judges_nothing for one in result.expected):
            doubt = "no element has a defined value"
        else:
            doubt = "zeros would pass too"
        detail = f"since {doubt}; {detail}"
    if result.outcome.stand_in and not result.causes:
        detail += f"; the oracle evaluated the rewritten model in place of ONNX Runtime ({result.outcome.stand_in})"
    return f"{backend}: {result.verdict}{' (loose)' * result.loose}, {detail}"


def describe_replay(replayed: Replayed) -> str:
    if replayed.problem:
        return f"{one_line(replayed.name)}\n  invalid: {one_line(str(replayed.problem))}"
    results = list(replayed.results.values())
    lines = [one_line(replayed.name), f"  {one_line(describe_node(results[0].case))}"]
    for backend, result in replayed.results.items():
        lines.append(f"  {one_line(_head(backend, result))}")
        lines += [f"    {label}: {one_line(text)}" for label, text in _rows(result, replayed.cases)]
    readings = next((result.readings for result in results if result.readings), None)
    if readings is None:
        lines.append(f"  flat: {_flats(results[0], replayed.cases)[0]} against the oracle's outputs")
    elif noise := readings.noise():
        distance = f"{noise[0]:.1e} ({noise[1]:.2%} of the output)"
        lines.append(f"  activation-quantization noise between the readings: {distance}")
    return "\n".join(lines)
