"""Why a case failed. Failures with one cause make one finding."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from backends.oracle.core.context import Diagnosis, Switch
from conformance.check.compare import OutputComparison
from conformance.check.messages import gist
from generators.case import Case
from reports import records

UNSTABLE = Diagnosis("differs from run to run", names_a_defect=False)
STALE = Diagnosis("depends on an earlier run's inputs", names_a_defect=False)
FLAKY = Diagnosis(records.FLAKY, names_a_defect=False)
WRONG_DTYPE = Diagnosis("wrong dtype")  # the text of its Cause also names the outputs
EXTRA_OUTPUTS = Diagnosis("returns more outputs than the graph has")

Kind = Literal["diagnosis", "wrong_values", "wrong_shape", "missing", "error", "crash", "timeout"]

_SYMPTOMS = {"wrong_values": "wrong values in {}", "wrong_shape": "wrong shape of {}", "missing": "{} is missing"}


@dataclass(frozen=True)
class Cause:
    kind: Kind
    text: str
    outputs: tuple[str, ...] = ()  # the wrong outputs that no diagnosis explains
    stage: str = ""  # "load" or "run": where an error, crash or timeout came
    diagnosis: Switch | None = None
    by: str = ""  # the optimiser's pass without which a graph is right
    gist: str = ""  # an error's message without the names, types, shapes and numbers of the case

    @property
    def key(self) -> tuple[str, str]:
        """The part of the cause that stays the same from one case of a fault to the next."""
        if self.diagnosis:
            return self.kind + self.by, self.diagnosis.text
        if self.kind == "error":
            return self.kind + self.by, self.gist or gist(self.text)
        return self.kind + self.by, "".join(self.outputs[:1])

    @property
    def ignores_a_part(self) -> bool:
        return bool(self.diagnosis and self.diagnosis.ignores_a_part)

    @property
    def names_a_defect(self) -> bool:
        return bool(self.diagnosis and self.diagnosis.names_a_defect)

    def __str__(self) -> str:
        text = f"{self.kind} at {self.stage}: {self.text}" if self.stage else self.text
        return f"{text}, by {self.by}" if self.by else text


def diagnosed(diagnosis: Switch, detail: str = "") -> Cause:
    return Cause("diagnosis", diagnosis.text + detail, diagnosis=diagnosis)


def stopped_by(kind: Kind, message: str, stage: str, case: Case) -> Cause:
    """The cause of a run that ended in an error, a crash or a timeout."""
    return Cause(kind, message, stage=stage, gist=gist(message, case))


def unexplained(mismatches: Sequence[OutputComparison]) -> list[Cause]:
    """A cause for each kind of mismatch among the outputs that no diagnosis explains."""
    causes = []
    for kind in dict.fromkeys(output.mismatch for output in mismatches):
        assert kind
        names = tuple(output.expected.name for output in mismatches if output.mismatch == kind)
        causes.append(Cause(kind, _SYMPTOMS[kind].format(", ".join(f"`{name}`" for name in names)), names))
    return causes
