"""Adds rulings up to a cell's record."""

import hashlib

from backends.specs import BackendSpec
from conformance.causes import without_particulars
from conformance.crosswise import Sample
from conformance.hearing import Ruling
from conformance.judge import granted
from conformance.status import status_of
from generators.case import Case
from generators.coverage import parts_used, schema_parts
from generators.ops import GENERATORS
from generators.schema import schemas
from reports.records import EXCUSED, Cell

_MOST_USES = 200  # recorded one by one
_MOST_REFUSALS = 20  # distinct messages
_NOISE_SAMPLE = 25  # passes on which the noise is measured, which takes an evaluation more


def _add(counts: dict[str, int], key: str) -> None:
    counts[key] = counts.get(key, 0) + 1


class Tally:
    def __init__(self, op: str, backend: BackendSpec) -> None:
        self.cell = cell = Cell(
            op, backend.name, GENERATORS[op].family, status_of(op).status, grants=granted(backend, op)
        )
        self._digest = hashlib.sha256()
        self._refusals: dict[str, str] = {}  # the first message of each kind stands for the others
        self._noises = 0
        self.sample = Sample()
        cell.coverage = {part: {} for part in schema_parts(schemas()[cell.op])}

    def add(self, case: Case, ruling: Ruling) -> None:
        cell, judgement = self.cell, ruling.judgement
        verdict = judgement.verdict
        cell.counts[verdict] += 1
        excused = bool(ruling.excused and not ruling.new)
        cell.known += excused
        cell.unrepeated += ruling.unrepeated
        self._digest.update(judgement.model)
        for value in case.fed().values():
            self._digest.update(repr(value.tolist()).encode() if value.dtype.kind == "O" else value.tobytes())
        cell.digest = self._digest.hexdigest()[:16]
        for part in parts_used(case, [output.dtype for output in judgement.specs[0].outputs]):
            _add(cell.coverage.setdefault(part, {}), "known" if excused else "loose" if judgement.loose else verdict)
        if judgement.outcome.execution:
            _add(cell.execution, judgement.outcome.execution)
        if verdict == "pass":
            self._add_pass(ruling)
        elif verdict == "unsupported":
            message = judgement.outcome.message
            kind = without_particulars(message)
            if kind in self._refusals or len(self._refusals) < _MOST_REFUSALS:
                _add(cell.refusals, self._refusals.setdefault(kind, message))
        if len(cell.uses) < _MOST_USES:
            if verdict == "pass":
                self.sample.add(len(cell.uses), judgement)
            cell.uses.append(float(f"{judgement.use:.3g}") if verdict == "pass" else None)
            cell.verdicts += EXCUSED if excused else verdict[0]
            cell.matched.append(list(cell.readings).index(judgement.reading) if judgement.reading else 0)

    def _add_pass(self, ruling: Ruling) -> None:
        cell, judgement = self.cell, ruling.judgement
        assert judgement.readings and judgement.reading and judgement.use is not None
        cell.loose += judgement.loose
        if cell.worst_use is None or judgement.use > cell.worst_use:
            cell.worst_use, cell.worst_case = judgement.use, sum(cell.counts.values()) - 1
        _add(cell.readings, judgement.reading)
        if self._noises < _NOISE_SAMPLE and (noise := judgement.readings.noise()):
            self._noises += 1
            cell.noise = max(cell.noise or 0.0, noise[1])
