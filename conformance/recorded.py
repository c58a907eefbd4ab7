"""The backend `recorded`: the outputs that are stored in a case folder."""

from collections.abc import Sequence
from pathlib import Path

from backends.process import Outcome
from backends.specs import BackendSpec
from generators.dtypes import Array

RECORDED = "recorded"


class Recorded:
    """Answers any inputs with one data set's outputs."""

    spec = BackendSpec(RECORDED, RECORDED, Path())

    def __init__(self, outputs: Sequence[Array]) -> None:
        self._outputs = list(outputs)

    def run(self, model: bytes, input_sets: Sequence[dict[str, Array]]) -> Outcome:
        return Outcome("ran", [self._outputs for _ in input_sets], "run")
