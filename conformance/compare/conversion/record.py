"""Writes into a backend's result what the conversion has lost, and what the backend loses on top of that."""

import math
from dataclasses import replace

import numpy as np

from conformance.check.compare import BEYOND
from conformance.compare.conversion.judge import Conversion
from conformance.compare.decoding import Decoder
from conformance.compare.whole_run import Offset, WholeRun
from generators.dtypes import is_float
from reports.records import BlamedNode, ModelComparison


def _likeness(ran: WholeRun, output: int) -> tuple[float | None, float | None]:
    """Over all calls, the cosine of an output, and the share of its rows whose largest element is the same one."""
    product = square = other_square = 0.0
    same = rows = 0
    for call in ran.calls:
        right, got = call.right.values[output], call.outputs[output]
        is_known_float = call.right.is_known[output] and is_float(right.dtype)
        if not is_known_float or call.right.gaps(call.outputs)[output].relative >= BEYOND:
            return None, None
        counts = np.isfinite(right) if (is_open := call.right.open[output]) is None else np.isfinite(right) & ~is_open
        wanted, own = (one[counts].astype(np.float64) for one in (right, got))
        product, square, other_square = product + wanted @ own, square + wanted @ wanted, other_square + own @ own
        if right.ndim and right.shape[-1] > 1:
            is_judged = ~is_open.any(-1) if is_open is not None else np.ones(right.shape[:-1], bool)
            same += int(np.count_nonzero((right.argmax(-1) == got.argmax(-1)) & is_judged))
            rows += int(np.count_nonzero(is_judged))
    sizes = math.sqrt(square) * math.sqrt(other_square)
    cosine = float(np.clip(product / sizes, -1, 1)) if 0 < sizes < math.inf else None
    return cosine, same / rows if rows else None


def record_losses(
    result: ModelComparison,
    conversion: Conversion,
    own: WholeRun,
    ran: WholeRun,
    worst: Offset,
    decoder: Decoder | None,
) -> None:
    """Records the conversion's error, the backend's own error, and the cosine and top choices of one output.

    `own` is the backend's run against the model's own reference, and `ran` the same run against the original's.
    """
    result.conversion_error = conversion.error
    result.backend_error = own.offsets[0].error if own.offsets else None
    output = decoder.logits if decoder else worst.output
    result.cosine, result.top_choice = _likeness(ran, output)
    result.scored_output = worst.call.right.names[output]


def add_conversion(result: ModelComparison, conversion: Conversion) -> None:
    """Adds the conversion's faults, notes and nodes to exclude to a backend's result.

    The nodes at which the backend stops stay first. The faults of the backend and of the conversion follow, by their
    effect.
    """

    def urgency(node: BlamedNode) -> tuple[int, float]:
        if node.verdict == "mismatch":
            return 1, -(node.effect or 0)
        return 2 if node.verdict in ("imprecise", "inconclusive") else 0, 0

    named = {one.name for one in conversion.faults}
    own = [one for one in result.nodes if one.verdict != "inconclusive" or one.name not in named]
    result.nodes = sorted([*map(replace, conversion.faults), *own], key=urgency) if conversion.faults else own
    result.notes = list(dict.fromkeys([*result.notes, *conversion.notes]))
    result.conversion_error, result.exclusions = conversion.error, conversion.exclusions
    result.exclude = [one.name for one in conversion.exclusions]
