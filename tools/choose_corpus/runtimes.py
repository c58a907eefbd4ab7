"""What the listed releases make of a case of the corpus."""

from contextlib import closing
from dataclasses import dataclass
from functools import cache

from backends.process import Backend
from backends.specs import resolve
from conformance.corpus.case import CorpusCase
from conformance.known.entries import KnownFinding
from conformance.known.load import load_known
from conformance.options import RunOptions
from conformance.run.job import Job
from conformance.triage.classify import Classifier
from generators.errors import InputError
from generators.traits import traits

# Each backend with the runtime that it speaks for. A harness mostly leaves ONNX Runtime's optimiser on, so
# `ort-default` is tried too.
BACKENDS = {"ort": "ort", "ort-default": "ort", "openvino": "openvino"}
_SECONDS = 20


@dataclass(frozen=True)
class Trial:
    refused: bool = False
    lacks_op: bool = False
    reading: str | None = None  # the corpus's reading that accepts the backend's outputs
    shows: frozenset[str] = frozenset()  # the known findings by which it fails
    may_show: frozenset[str] = frozenset()  # faults of another processor, of chance, or below the flat tolerance
    kills: bool = False  # the case crashes or hangs the backend
    unexplained: str = ""  # a failure that no known finding excuses


class Runtime:
    def __init__(self, name: str) -> None:
        self._backend = Backend(resolve(name), _SECONDS)
        if not self._backend.is_listed:
            raise InputError(f"{name} {self._backend.version} is not the release that the known findings are about")
        with closing(Job(RunOptions(backend=[name]))) as job:
            self._known = job.known_for(self._backend)
        self._uncertain = [
            entry
            for entry in load_known()
            if entry.backend == name and entry.suite == "ops"
            if entry.intermittent or entry.can_corrupt or (entry.cpu and not self.applies(entry))
        ]

    def applies(self, entry: KnownFinding) -> bool:
        return any(entry.id == one.id for one in self._known)

    def trial(self, one: CorpusCase) -> Trial:
        case, case_traits = one.case, traits(one.case)
        known = [entry for entry in self._known if entry.is_about(case.op)]
        found = Classifier(self._backend, known).classify([case], confirm=True)
        result = found.result
        may_show = frozenset(
            entry.id for entry in self._uncertain if entry.is_about(case.op) and entry.covers(case_traits)
        )
        if result.verdict == "unsupported":
            return Trial(refused=True, lacks_op=result.outcome.lacks_op, may_show=may_show)
        if found.new:
            return Trial(unexplained=f"a new finding: {result.why}")
        reading = one.reading_of(result.readings.got) if result.readings else None
        faults = frozenset(entry.id for entry in found.known)
        if reading:
            is_in_corpus = bool(faults) or not (result.comparison and set(result.comparison.envelopes) - one.switches)
            return Trial(reading=reading, may_show=may_show | faults, unexplained="" if is_in_corpus else "a trade")
        if not faults:
            return Trial(unexplained=f"it is right as `{result.reading}`, which the corpus does not accept")
        return Trial(shows=faults, may_show=may_show, kills=result.verdict in ("crash", "timeout"))


runtime = cache(Runtime)
