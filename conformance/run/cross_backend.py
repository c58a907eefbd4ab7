"""Measures the direct difference between backends. Each cell sends some of its outputs along, so no case runs twice."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from conformance.check.verdict import CheckResult
from generators.dtypes import from_adapter
from reports.records import Cell, Difference

_MOST_BYTES = 1 << 21  # per cell


@dataclass
class Sample:
    """Some of a cell's numeric outputs by case name, as little-endian float64 with NaN for open elements."""

    outputs: dict[str, list[bytes]] = field(default_factory=dict)
    size: int = 0

    def add(self, name: str, result: CheckResult) -> None:
        """Keeps the outputs of a pass, if there is room. They are always those of its first input set."""
        arrays = []
        for got, expected in zip(result.outcome.outputs[0], result.expected[0].outputs):
            if expected.dtype.kind not in "Oc" and got.shape == expected.value.shape:
                with np.errstate(all="ignore"):
                    values = from_adapter(got, expected.dtype).astype("<f8")
                arrays.append(values if expected.open is None else np.where(expected.open, np.nan, values))
        size = sum(array.nbytes for array in arrays)
        if size and self.size + size <= _MOST_BYTES:
            self.outputs[name] = [array.astype("<f8").tobytes() for array in arrays]
            self.size += size


def difference(first: Sample, second: Sample) -> Difference | None:
    common = first.outputs.keys() & second.outputs.keys()
    absolute = relative = 0.0
    for number in common:
        for mine, theirs in zip(first.outputs[number], second.outputs[number]):
            if len(mine) != len(theirs):
                continue
            both = np.stack([np.frombuffer(mine, "<f8"), np.frombuffer(theirs, "<f8")])
            both = both[:, (np.abs(both) < 1e300).all(axis=0)]
            if distance := float(np.max(np.abs(both[0] - both[1]), initial=0)):
                absolute, relative = max(absolute, distance), max(relative, distance / float(np.abs(both).max()))
    return Difference(len(common), float(f"{absolute:.3g}"), float(f"{relative:.3g}")) if common else None


class CrossBackend:
    """Holds an op's samples until all its backends have answered."""

    def __init__(self, backends: Sequence[str]) -> None:
        self._backends = backends
        self._waiting: dict[str, list[tuple[Cell, Sample]]] = {}

    def add(self, cell: Cell, sample: Sample) -> None:
        earlier = self._waiting.setdefault(cell.op, [])
        for other, other_sample in earlier:
            if found := difference(sample, other_sample):
                cell.differences[other.backend] = other.differences[cell.backend] = found
        earlier.append((cell, sample))
        if len(earlier) == len(self._backends):
            del self._waiting[cell.op]
