"""Why a case failed. Failures with one cause make one finding."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from conformance.comparison import OutputComparison

UNSTABLE = "differs from run to run"
WRONG_DTYPE = "wrong dtype"
STALE = "depends on an earlier run's inputs"
UNDIAGNOSED = "undiagnosed"  # among the suspects, where a broad known finding applies

Kind = Literal["diagnosis", "wrong_values", "wrong_shape", "missing", "error", "crash", "timeout"]

_SYMPTOMS = {"wrong_values": "wrong values in {}", "wrong_shape": "wrong shape of {}", "missing": "{} is missing"}


@dataclass(frozen=True)
class Cause:
    kind: Kind
    text: str
    outputs: tuple[str, ...] = ()  # those that no diagnosis explains
    stage: str = ""  # where an error, crash or timeout came

    @property
    def key(self) -> tuple[str, str]:
        """What stays the same from one case of a fault to the next."""
        if self.kind == "error":
            return self.kind, without_particulars(self.text)
        if self.text.startswith(WRONG_DTYPE):  # which outputs show it depends on which are asked for
            return self.kind, WRONG_DTYPE
        return self.kind, self.text if self.kind == "diagnosis" else "".join(self.outputs[:1])

    @property
    def ignores_a_part(self) -> bool:
        return self.kind == "diagnosis" and self.text.endswith("` is ignored")

    @property
    def names_a_defect(self) -> bool:
        """Any other cause can have several faults behind it, which only their triggers tell apart."""
        return self.kind == "diagnosis" and self.text not in (UNSTABLE, STALE)

    def __str__(self) -> str:
        return f"{self.kind} at {self.stage}: {self.text}" if self.stage else self.text


def without_particulars(message: str) -> str:
    """A runtime's message without the shapes and numbers of one case."""
    return re.sub(r"\[[-\d?.,\s]*\]|\{[-\d?.,\s]*\}|\([-\d?.,\s]*\)|0x[\da-f]+|-?\d+(\.\d+)?(e[-+]?\d+)?", "#", message)


def unexplained(faults: Sequence[OutputComparison]) -> list[Cause]:
    causes = []
    for kind in dict.fromkeys(output.fault for output in faults):
        assert kind
        names = tuple(output.expected.name for output in faults if output.fault == kind)
        causes.append(Cause(kind, _SYMPTOMS[kind].format(", ".join(f"`{name}`" for name in names)), names))
    return causes
