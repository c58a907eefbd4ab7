"""What `opconform replay` prints about one case."""

from collections.abc import Sequence

from conformance.describing import describe_node, describe_worst
from conformance.judge import Judgement
from conformance.replay import Replayed
from reports.text import printable


def _lines(backend: str, judgement: Judgement) -> list[str]:
    if judgement.verdict == "pass":
        detail = f"reading: {judgement.reading}; {judgement.use:.2g} of the allowance used"
    else:
        detail = "; ".join(map(str, judgement.causes)) or judgement.outcome.message
    lines = [f"  {backend}: {judgement.verdict}{' (loose)' * judgement.loose}, {detail}"]
    if judgement.attempt:
        lines.append(f"    worst: {describe_worst(judgement.attempt)}")
    return lines


def describe_replay(replayed: Sequence[Replayed]) -> str:
    lines = [str(replayed[0].folder), f"  {describe_node(replayed[0].judgement.case)}"]
    for one in replayed:
        lines += _lines(one.backend, one.judgement)
    readings = next((one.judgement.readings for one in replayed if one.judgement.readings), None)
    if readings and (noise := readings.noise()):
        lines.append(
            f"  activation-quantization noise between the readings: {noise[0]:.1e} ({noise[1]:.2%} of the output)"
        )
    return printable("\n".join(lines))
