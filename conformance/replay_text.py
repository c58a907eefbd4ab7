"""What `opconform replay` tells about one case."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from backends.oracle.core.evaluation import Evaluation, evaluate
from conformance.comparison import BEYOND
from conformance.describing import describe_node, describe_worst
from conformance.flat import Flat, flat_tolerance
from conformance.judge import Judgement
from conformance.readings import Attempt
from conformance.replay import Replayed
from generators.case import Case
from reports.text import one_line


def _readings_tried(judgement: Judgement) -> dict[str, float]:
    """The use under each accepted reading."""
    tried: dict[str, float] = {}
    if readings := judgement.readings:
        for attempt in (*readings.tight(), *readings.wide()):
            name = readings.name(attempt)
            tried[name] = min(attempt.use, tried.get(name, BEYOND))
    return tried


def _largest_error(attempt: Attempt) -> float | None:
    errors = []
    for output in attempt.outputs:
        expected = output.expected
        if (
            output.got is not None
            and output.uses is not None
            and not {expected.dtype.kind, output.got.dtype.kind} & {*"Oc"}
        ):
            with np.errstate(all="ignore"):
                error = np.abs(output.got.astype(float) - expected.value.astype(float))
            errors.append(float(np.max(error, where=np.isfinite(error) & (output.uses > 0), initial=0)))
    return max(errors, default=None)


def _flats(judgement: Judgement, cases: Sequence[Case]) -> tuple[Flat, Flat]:
    """Against the oracle's outputs, and against those of the backend's own reading. They hold for every data set."""
    attempt, readings = judgement.attempt, judgement.readings
    specs = [evaluate(case) for case in cases]
    own: list[Evaluation] = specs
    if attempt and readings:
        own = [evaluate(case, attempt.switches, precision=readings.precision) for case in cases]
    return flat_tolerance(list(zip(specs, own))), flat_tolerance(list(zip(own, own)))


def triage_json(replayed: Replayed, cases: Sequence[Case]) -> dict[str, Any]:
    judgement = replayed.judgement
    flat, _ = _flats(judgement, cases)
    error = _largest_error(judgement.attempt) if judgement.attempt else None
    return {"error": error, "readings": _readings_tried(judgement), "atol": flat.atol, "rtol": flat.rtol}


def _share(use: float) -> str:
    return "beyond any allowance" if use >= BEYOND else f"{use:.3g} of the allowance"


def _rows(judgement: Judgement, cases: Sequence[Case]) -> list[tuple[str, str]]:
    attempt = judgement.attempt
    if attempt is None:
        return []
    rows = [("worst", describe_worst(attempt))]
    if (error := _largest_error(attempt)) is not None:
        rows.append(("error", f"at most {error:.2g}"))
    rows += [("tried", f"{name}: {_share(use)}") for name, use in _readings_tried(judgement).items()]
    flat, own = _flats(judgement, cases)
    advice = f"{flat} against the oracle's outputs"
    if attempt.faults and flat.accepts(attempt, judgement.specs[-1]):
        advice += ", which is too coarse to show this fault"
    if any(output.expected.open is not None and output.expected.open.any() for output in attempt.outputs):
        advice += ", without the elements that the spec leaves open"
    rows.append(("flat", advice))
    if attempt.switches and own != flat:
        rows.append(("flat", f"{own} against outputs computed under its own reading"))
    return rows


def _head(backend: str, judgement: Judgement) -> str:
    if judgement.verdict == "pass":
        detail = f"reading: {judgement.reading}; {judgement.use:.2g} of the allowance used"
    else:
        detail = "; ".join(map(str, judgement.causes)) or judgement.outcome.message
    return f"{backend}: {judgement.verdict}{' (loose)' * judgement.loose}, {detail}"


def describe_replay(name: str, replayed: Sequence[Replayed], cases: Sequence[Case]) -> str:
    lines = [one_line(name), f"  {one_line(describe_node(replayed[0].judgement.case))}"]
    for one in replayed:
        lines.append(f"  {one_line(_head(one.backend, one.judgement))}")
        lines += [f"    {label}: {one_line(text)}" for label, text in _rows(one.judgement, cases)]
    readings = next((one.judgement.readings for one in replayed if one.judgement.readings), None)
    if readings is None:
        specs = [evaluate(case) for case in cases]
        lines.append(f"  flat: {flat_tolerance(list(zip(specs, specs)))} against the oracle's outputs")
    elif noise := readings.noise():
        lines.append(
            f"  activation-quantization noise between the readings: {noise[0]:.1e} ({noise[1]:.2%} of the output)"
        )
    return "\n".join(lines)
