"""An adapter's `load` function as a backend, in this very process, where a debugger can reach it."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from backends.kinds import BackendSpec
from backends.process import Outcome
from backends.worker import checked_outputs, describe
from generators.dtypes import Array


@dataclass
class InProcess:
    load: Callable[[bytes], Any]
    spec: BackendSpec = field(default_factory=lambda: BackendSpec("load", "load", Path()))
    trades: Mapping[str, Sequence[str]] = field(default_factory=dict)
    history = ()

    def restart(self) -> None:
        """It has no process of its own."""

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf, **how: Any
    ) -> Outcome:
        outputs: list[list[Array]] = []
        stage = "load"
        try:
            run, stage = self.load(model), "run"
            for inputs in input_sets:  # copied both ways, since a runtime may write to them or use them again
                given = run({name: value.copy() for name, value in inputs.items()})
                outputs.append([output.copy() for output in checked_outputs(given)])
        except NotImplementedError as refusal:
            return Outcome("unsupported", outputs, stage, describe(refusal, with_type=False))
        except Exception as error:
            return Outcome("error", outputs, stage, describe(error))
        return Outcome("ran", outputs, stage)
