"""One backend against a model's baseline: its error, the nodes to blame, and the verdict."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from onnx import TensorProto

from backends.process import Backend, Outcome
from conformance.check.blame import blame
from conformance.check.causes import without_particulars
from conformance.check.compare import BEYOND
from conformance.check.readings import SPEC_READING
from conformance.compare.baseline import Baseline
from conformance.compare.cuts import Cuts, Shelf
from conformance.compare.distance import distance, distances, floor_of, is_beyond_rounding, precision_of
from conformance.compare.pieces import Judged, PieceJudge
from conformance.compare.search import WINDOWS, Search
from conformance.known.entries import KnownFinding
from conformance.model_file import open_model, tensors_within
from conformance.models.progress import Progress
from conformance.models.segments import run_beside
from generators.case import Feeds
from generators.dtypes import Array, integer_range, is_float, is_integer, to_adapter
from reports.records import BlamedNode, Depth, ModelComparison

TIMES_NOISE = 4  # the error that a right backend may have
_TELLING_NOISE = 1e-3  # beyond this, a fault that matters can hide in it
_MOST_EFFECTS = 24  # each takes a run of the reference

# Takes a fault, and the judge that can make its case smaller.
WriteUp = Callable[[Judged, PieceJudge], None]


def _shifted(expected: Array, got: Array, value: Any) -> Any:
    """`value` with the backend's error on it."""
    if getattr(value, "shape", None) != expected.shape:
        return value
    if (got.shape, got.dtype) != (value.shape, value.dtype) or not (is_float(got.dtype) or is_integer(got.dtype)):
        return got
    with np.errstate(all="ignore"):
        wide = np.float32 if got.dtype.itemsize < 4 or got.dtype == np.float32 else np.float64
        moved = value.astype(wide) + (got.astype(wide) - expected.astype(wide))
        moved = moved.clip(*integer_range(got.dtype)) if is_integer(got.dtype) else moved
        return np.where(got == expected, value, np.where(value == expected, got, moved.astype(got.dtype)))


class _Errors:
    """The backend's errors on some pieces of one step, to be put into a run of the reference."""

    def __init__(self, baseline: Baseline, step: int) -> None:
        self._baseline, self._step = baseline, step
        self._expected, self._got = Shelf(baseline.folder), Shelf(baseline.folder)

    def add(self, judged: Judged) -> None:
        for (name, expected), got in zip(judged.piece.expected.items(), judged.got):
            self._expected.put(name, expected)
            self._got.put(name, got)

    def effect(self) -> float | None:
        """On the model's outputs."""
        if not (names := self._got.names()):
            return None

        def change(name: str, value: Any) -> Any:
            return _shifted(self._expected.get(name), self._got.get(name), value)

        baseline, changes = self._baseline, {name: partial(change, name) for name in names}
        got = baseline.reference.run(baseline.inputs[self._step], baseline.outputs, changes=changes)
        for name in names:
            self._expected.drop(name)
            self._got.drop(name)
        return max(distances(baseline.expected[self._step], got))


class Comparer:
    def __init__(
        self, path: Path, baseline: Baseline, backend: Backend, known: Sequence[KnownFinding], progress: Progress
    ) -> None:
        self._path, self._baseline, self._backend, self._progress = path, baseline, backend, progress
        self._precision = precision_of(backend)
        self._judge = PieceJudge(baseline.reference, backend, known, baseline.folder)
        self.result = ModelComparison(backend.spec.name, "agrees", notes=list(baseline.notes))
        self._effects = 0

    def _run_whole(self, **how: Any) -> Outcome:
        """The user's very file. A worker takes the last input set for a repeat, which gets no caches."""
        baseline, sets = self._baseline, []
        for inputs in [*baseline.inputs, *baseline.inputs[: len(baseline.inputs) > 1]]:
            sets.append(feeds := Feeds((name, to_adapter(value)) for name, value in inputs.items()))
            feeds.fed_back = baseline.decoder.caches if baseline.decoder else {}
        self._backend.restart()
        if not self._backend.opens_files:
            own = tensors_within(open_model(self._path).proto.graph)
            if any(tensor.data_location == TensorProto.EXTERNAL for tensor in own):
                return run_beside(self._backend, baseline.model, baseline.model.proto, sets)
        return self._backend.run(b"", sets, file=str(self._path.absolute()), **how)

    def _errors(self, outcome: Outcome) -> list[float]:
        """By step."""
        return [max(distances(expected, got)) for expected, got in zip(self._baseline.expected, outcome.outputs)]

    def _tolerance(self) -> float:
        floor = max(floor_of(value.dtype, self._precision) for value in self._baseline.expected[0])
        return BEYOND if self._baseline.is_random else max(TIMES_NOISE * (self.result.noise or 0), floor)

    def _steps_to_search(self, outcome: Outcome) -> list[int]:
        """The prompt, and the worst of the later steps, which all take the same kernels."""
        pairs, errors = zip(self._baseline.expected, outcome.outputs), self._errors(outcome)
        parted = [step for step, pair in enumerate(pairs) if is_beyond_rounding(*pair, self._precision)]
        steps = [*parted[: 0 in parted], *sorted(set(parted) - {0}, key=lambda step: -errors[step])[:1]]
        return [*steps, *[len(errors) % len(self._baseline.inputs)] * (outcome.status != "ran")]

    def _judged(self, step: int, outcome: Outcome, whole: bool) -> Iterator[Judged]:
        """A piece that stops is not to blame if the model runs, or if it runs with the nodes that follow."""
        baseline, name = self._baseline, self._backend.spec.name
        cuts = Cuts(baseline.reference, baseline.inputs[step], baseline.symbolic, baseline.folder)
        search = Search(cuts, baseline.model, self._backend)
        if whole and len(cuts.nodes) <= WINDOWS[-1]:
            pieces = iter([cuts.piece(range(len(cuts.nodes)))])
        else:
            pieces = search.pieces(lambda n: self._progress.show(f"searching on {name}", n, len(cuts.nodes)), whole)
        for piece in pieces:
            stops = search.end_of(piece.members) not in ("", "differs")
            if stops and outcome.status == "ran":
                continue
            ran = search.run(piece)
            if stops and without_particulars(ran.message) != without_particulars(outcome.message):
                further = range(piece.members[0], min(piece.members[-1] + WINDOWS[1], len(cuts.nodes)))
                if search.end_of(further) in ("", "differs"):
                    continue
            judged = self._judge.judge(piece, ran)
            if judged.fault and len(piece.members) > 1 and not judged.fault.node.by and not stops:
                alone = (cuts.piece([member]) for member in piece.members)  # the later nodes may only magnify it
                verdicts = (self._judge.judge(one, search.run(one)) for one in alone if one.expected)
                judged = next((one for one in verdicts if one.fault and one.got), judged)
            yield judged
        cuts.forget()

    def _search(self, step: int, outcome: Outcome, write_up: WriteUp, whole: bool = False) -> None:
        result, accepted, readings = self.result, _Errors(self._baseline, step), list[str]()
        for judged in self._judged(step, outcome, whole):
            if not (node := judged.fault and judged.fault.node):
                accepted.add(judged)
                readings += (judged.reading or SPEC_READING).split("; ")
            elif all((one.name, one.op) != (node.name, node.op) for one in result.nodes) and self._shows(
                node, judged, step
            ):
                result.verdict = "differs" if result.verdict == "agrees" else result.verdict
                result.nodes.append(node)
                write_up(judged, self._judge)
        if effect := accepted.effect():
            result.noise = max(result.noise or 0, effect)
            result.readings = [one for one in dict.fromkeys([*result.readings, *readings]) if one != SPEC_READING]

    def _shows(self, node: BlamedNode, judged: Judged, step: int) -> bool:
        """Measures a fault's effect. One that would move the outputs far more than they moved is not in the model."""
        if self._effects < _MOST_EFFECTS:
            (own := _Errors(self._baseline, step)).add(judged)
            node.effect = own.effect()
            self._effects += node.effect is not None
        effect, error = node.effect, self.result.error
        return effect is None or error is None or effect <= max(TIMES_NOISE * error, self._tolerance())

    def _depths(self) -> list[Depth]:
        baseline = self._baseline
        feeds = {name: to_adapter(value) for name, value in baseline.inputs[0].items()}
        outputs = (
            run_beside(self._backend, baseline.model, baseline.sampling, [feeds]).outputs if baseline.inner else []
        )
        errors = map(distance, baseline.inner, outputs[0][len(baseline.outputs) :] if outputs else ())
        noises = baseline.noise(self._precision).by_depth
        return [Depth(*place, *pair) for place, *pair in zip(baseline.checkpoints.values(), errors, noises)]

    def _whole_blame(self) -> str:
        def verdict_of(**how: Any) -> str:
            outcome = self._run_whole(**how)
            is_right = outcome.status == "ran" and max(self._errors(outcome)) <= self._tolerance()
            return "pass" if is_right else "differs" if outcome.status == "ran" else "fails"

        optimiser = self._backend.optimiser
        return f"; {blame(optimiser, '', self.result.verdict, verdict_of).words}" if optimiser else ""

    def compare(self, write_up: WriteUp = lambda *_: None, max_error: float | None = None) -> ModelComparison:
        baseline, result = self._baseline, self.result
        result.noise = baseline.noise(self._precision).outputs
        self._progress.show(f"running on {result.backend}")
        outcome = self._run_whole()
        errors = self._errors(outcome)
        if outcome.status == "ran":
            result.error, result.depths = max(errors), self._depths()
        else:
            result.verdict = "fails"
            result.notes.append(f"{outcome.status} at {outcome.stage}: {outcome.message}")
        steps = self._steps_to_search(outcome)
        for step in steps:
            self._search(step, outcome, write_up)

        def is_unexplained() -> bool:
            return not result.nodes and (result.error is None or result.error > self._tolerance())

        if is_unexplained():
            self._search(steps[-1], outcome, write_up, whole=True)
        if is_unexplained():
            result.verdict = "differs" if result.verdict == "agrees" else result.verdict
            result.notes.append(f"no part of the model shows it alone{self._whole_blame()}")
        elif steps and result.error is not None and self._tolerance() > TIMES_NOISE * _TELLING_NOISE:
            why = "the model draws random numbers" if baseline.is_random else "the noise is too large to tell"
            result.notes.append(f"{why}, so it was judged node by node")
        if max_error is not None and (result.error or 0) > max_error:
            result.verdict = "differs"
            result.notes.append(f"the error is over --max-error {max_error:g}")
        if (decoder := baseline.decoder) and max(errors, default=BEYOND) < BEYOND:
            steps_run = zip(baseline.expected, outcome.outputs, errors)
            result.steps = [decoder.step(*one, self._tolerance()) for one in steps_run]
        result.nodes.sort(key=partial(_urgency, outcome.message))
        return result


def _urgency(message: str, node: BlamedNode) -> tuple[bool, bool, float]:
    """What stops the model comes first, and of that, what it stopped with."""
    is_the_stop = bool(message) and without_particulars(message) in without_particulars(node.cause)
    return node.verdict == "mismatch", not is_the_stop, -(node.effect or 0)
