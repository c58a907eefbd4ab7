"""One backend against a model's baseline.

Two questions are kept apart. Is each step right, given what the backend says that it trades for speed? If not, the
model `differs`. And how far do those trades take the outputs from what the model means? If too far, it is `imprecise`.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

import numpy as np

from backends.oracle.core.context import Envelope
from backends.process import Backend
from conformance.check.compare import BEYOND, identical
from conformance.compare.baseline import Baseline
from conformance.compare.culprits import Culprits, WriteUp
from conformance.compare.distance import Gap, gap, magnitude, precision_of
from conformance.compare.effects import Errors
from conformance.compare.exposure import Call, Exposure
from conformance.compare.inspection import JUDGES, NOTHING, Inspection, Observations
from conformance.compare.layout import Layout, taken_branches
from conformance.compare.noise import TIMES_NOISE
from conformance.compare.pieces import Judged, blamed
from conformance.compare.remedies import remedies
from conformance.compare.right_outputs import LIMIT
from conformance.compare.whole_run import Offset, WholeRun, run_whole
from conformance.known.entries import KnownFinding
from conformance.models.nodes import name_of_node
from conformance.models.progress import Progress
from conformance.triage.classify import Classified, Classifier
from generators.dtypes import is_float
from reports.comparisons import listed_nodes, size_text
from reports.records import BlamedNode, Depth, ModelComparison, OutputError, Step
from reports.text import counted

_VERDICTS = "fails", "differs", "imprecise", "inconclusive", "agrees"  # the first that holds is given
# Calls are judged node by node while their weights and inner values come to no more elements than this.
_INSPECTED_ELEMENTS, _MOST_INSPECTED = 10**8, 16


def _outlier(call: Call) -> float:
    """The error of its worst element, which the error of a whole output can hide."""
    sizes = (magnitude(one) if is_float(one.dtype) else 1.0 for one in call.outputs)
    return max((one.largest / (size or 1) for one, size in zip(call.right.gaps(call.outputs), sizes)), default=0.0)


class Comparer:
    def __init__(
        self,
        path: Path,
        baseline: Baseline,
        backend: Backend,
        known: Sequence[KnownFinding],
        progress: Progress,
        max_error: float | None = None,
    ) -> None:
        self._path, self._baseline, self._backend, self._known = path, baseline, backend, known
        self._progress, self._max_error, self._precision = progress, max_error, precision_of(backend)
        self._seen = Observations()
        self.result = ModelComparison(backend.spec.name, "agrees", notes=list(baseline.notes))

    def _conclude(self, verdict: str, note: str = "") -> None:
        self.result.verdict = min(self.result.verdict, verdict, key=_VERDICTS.index)
        if note:
            self.result.notes.append(note)

    def _run(self) -> WholeRun:
        self._progress.show(f"running on {self.result.backend}")
        return run_whole(self._baseline, self._backend, self._path)

    def finds_it_wrong(self, write_up: WriteUp) -> bool:
        """Whether the model differs or fails, other than by a clean refusal."""
        ran = self._run()
        return ran.outcome.status != "unsupported" and self.compare(write_up, ran).verdict in ("fails", "differs")

    def compare(self, write_up: WriteUp = lambda *_: None, ran: WholeRun | None = None) -> ModelComparison:
        def on_fault(node: BlamedNode, classifier: Classifier, found: Classified | None) -> None:
            self._conclude("differs")
            self.result.nodes.append(node)
            write_up(node, classifier, found)

        self._culprits = Culprits(self._baseline, self._backend, self._known, self._progress, on_fault)
        ran = ran or self._run()
        if on_cpu := ran.outcome.on_cpu:
            self.result.notes.append(f"{counted(len(on_cpu), 'node')} ran on the CPU: {listed_nodes(on_cpu)}.")
        if ran.outcome.status != "ran":
            self._find_the_stop(ran)
        else:
            self._find_faults(ran)
            self._measure(self._measurable(ran, self._backend))
            self._check_for_an_answer(ran)
        others = [node for node in self.result.nodes if node.verdict in _VERDICTS]
        self.result.nodes = [*self._culprits.ranked(ran.outcome.message), *others]
        return self.result

    # Is each step right?

    def _find_the_stop(self, ran: WholeRun) -> None:
        trials, outcome = self._baseline.trials, ran.outcome
        trial = trials[len(ran.calls) % len(trials)]
        on_which = f" on {trial.name}{', when it is run again' if len(ran.calls) == len(trials) else ''}"
        where = on_which if outcome.stage == "run" else ""
        self._conclude("fails", f"{outcome.status} at {outcome.stage}{where}: {outcome.message}")
        self.result.worst_input = trial.name if outcome.stage == "run" else ""
        right = trial.right
        layout = Layout(self._baseline.model.proto.graph, right.inputs)
        for judged in self._culprits.in_pieces(layout, right.inputs, right, outcome):
            if judged.node:
                self._culprits.add(judged, right)
        if all(node.verdict == "mismatch" for node in self.result.nodes):
            as_it_is = self._culprits.in_the_model_itself(right)
            if as_it_is and as_it_is.node and as_it_is.node.verdict != "mismatch":
                self._culprits.add(as_it_is, right)
        for node in (node for node in right.log.unknown if node.op_type in outcome.message):  # no piece can hold it
            cause = f"it is refused: {outcome.message}"
            self._culprits.nodes.append(BlamedNode(name_of_node(node), node.op_type, cause, verdict="unsupported"))

    def _calls_to_inspect(self, ran: WholeRun) -> list[Call]:
        """The first, the most suspicious of each kind, and as many others as are cheap. In the order of the run."""
        first, by_error = ran.calls[0], list(dict.fromkeys(one.call for one in ran.offsets()))
        by_error = [call for call in (*by_error, *ran.calls) if call in ran.calls]
        sets = [call for call in by_error if not call.step and call is not first]
        steps = [call for call in by_error if call.step]  # which all take the same kernels
        unlike = [
            call for call in ran.repeats if not identical(call.outputs, first.outputs) and any(first.right.is_known)
        ]
        chosen = dict.fromkeys([first, *sets[:1], *sorted(sets, key=_outlier)[-1:], *steps[:1], *unlike[:1]])
        count = max(len(chosen), min(_INSPECTED_ELEMENTS // (self._baseline.elements + 1), _MOST_INSPECTED))
        inspected = list(chosen | dict.fromkeys(sets))[:count]
        if (left_out := sum(call not in inspected for call in sets)) and not self._baseline.is_small:
            self.result.notes.append(
                f"Only the outputs were checked for the {left_out} input sets with the least error."
            )
        return [call for call in (*ran.calls, *ran.repeats) if call in inspected]

    def _inspections(self, calls: Sequence[Call]) -> Iterator[Inspection]:
        """One for the calls that take the same branches, and feed the same inputs."""
        model, groups = self._baseline.model, dict[str, list[Call]]()
        for call in calls:
            groups.setdefault(repr((taken_branches(model.proto.graph, call.inputs), sorted(call.inputs))), []).append(
                call
            )
        for group in groups.values():
            exposure = Exposure(self._backend, model, Layout(model.proto.graph, group[0].inputs), group)
            yield Inspection(self._baseline, self._backend, exposure, self._culprits, self._seen, self._progress)

    def _find_faults(self, ran: WholeRun) -> None:
        seen, first, inspected = self._seen, ran.calls[0], self._calls_to_inspect(ran)
        for inspection in self._inspections(inspected):
            inspection.each_node()
            inspection.fusions()
        for inspection in self._inspections([*ran.calls, *ran.repeats]) if self._baseline.is_small else ():
            inspection.as_one_case()
        for call in inspected:
            if not self.result.nodes and self.result.verdict == "agrees" and call in ran.calls:
                self._hold_against_the_exposed_run(call)
        rounding = first.right.gaps(seen.outputs[first]) if first in seen.outputs else ()
        for again in ran.repeats:
            gaps = first.right.gaps(again.outputs, first.outputs)
            if not first.right.rounding_explains(gaps, self._precision, rounding):
                apart = size_text(max(one.relative for one in gaps))
                self._conclude("differs", f"Two runs on the same inputs gave outputs that are {apart} apart.")
                break
        if seen.problem:
            self.result.notes.append(f"The backend does not give the model's inner values ({seen.problem}).")
        if avoided := list(dict.fromkeys(f"{one.name} ({one.op})" for one in self._culprits.avoided)):
            self.result.notes.append(
                f"These are wrong when they are cut out or their values are asked for, but not in the model as it is: "
                f"{listed_nodes(avoided)}."
            )
        counts = Counter(seen.judges.values())
        self.result.judged_by = {judge: counts[judge] for judge in JUDGES}
        self.result.readings = sorted(one.text for one in seen.readings)

    def _search(self, call: Call, rounding: Errors) -> None:
        """Among pieces that are cut out. `rounding` gains the errors of those that are right."""
        for judged in self._culprits.in_pieces(
            Layout(self._baseline.model.proto.graph, call.inputs), call.inputs, call.right
        ):
            if judged.node:
                self._culprits.add(judged, call.right, call)
            else:
                rounding.add(judged.stretch, judged.expected, judged.got)

    def _hold_against_the_exposed_run(self, call: Call) -> None:
        """Asking for inner values can undo a fusion or change the plan of memory, and with that a fault."""
        right, exposed = call.right, self._seen.outputs.get(call)
        gaps, known_to_be_right = right.gaps(call.outputs, exposed), right.gaps(exposed or right.values)
        if right.rounding_explains(gaps, self._precision, known_to_be_right):
            return
        with closing(Errors(right)) as rounding:
            self._search(call, rounding)
            known_to_be_right = list(map(Gap.joined, known_to_be_right, rounding.effect()))
        if self.result.nodes or right.rounding_explains(gaps, self._precision, known_to_be_right):
            return
        apart = size_text(max(one.relative for one in gaps))
        self._conclude("differs", f"On {call.name}, the outputs are off by {apart}, which rounding does not explain.")
        stretch = exposed and next(self._inspections([call])).node_that_hides_a_fault(
            lambda got: right.rounding_explains(right.gaps(got, exposed), self._precision, known_to_be_right)
        )
        if stretch:
            cause = (
                "the model is right only if this node's result is an output too, so a fusion or memory reuse spoils it"
            )
            self._culprits.add(Judged(stretch, {}, {}, blamed(stretch, cause)), right)
        else:
            self.result.notes.append("No part of the model shows that by itself.")

    # How far off are the outputs?

    def _measurable(self, ran: WholeRun | None, backend: Backend, path: Path | None = None) -> WholeRun:
        """The run whose error is measured. Where the spec leaves a choice, the reference makes the backend's."""
        baseline = self._baseline
        if draws := baseline.draws:
            with_draws = run_whole(baseline, backend, path or baseline.with_draws.path, draws)
            ran = with_draws if with_draws.outcome.status == "ran" or not ran else ran
        ran = ran or run_whole(baseline, backend, path or self._path)
        is_convention = (one for one in self._seen.readings if not (one.of_activations or isinstance(one, Envelope)))
        return ran.choosing(list(is_convention))

    def _steps(self, ran: WholeRun) -> dict[Call, Step]:
        """A decoder's choice of a token in each call."""
        decoder, steps = self._baseline.decoder, dict[Call, Step]()
        for call in ran.calls if decoder else ():
            assert decoder
            right, gaps = call.right, call.right.gaps(call.outputs)
            if right.is_known[decoder.logits] and gaps[decoder.logits].relative < BEYOND:
                step = decoder.step(right, call.outputs, max(one.relative for one in gaps), LIMIT)
                if not step.near_tie:
                    noise = right.noise()[decoder.logits].relative
                    step = decoder.step(right, call.outputs, step.error, max(LIMIT, TIMES_NOISE * noise))
                steps[call] = step
        return steps

    def _past_the_limit(self, ran: WholeRun) -> Offset | None:
        """The output that is furthest off among those that are."""
        steps = self._steps(ran)
        picks_alike = len(steps) == len(ran.calls) and all(step.near_tie for step in steps.values())
        if self._baseline.decoder and picks_alike and not self._max_error:
            return None
        return next((one for one in ran.offsets() if one.is_past(self._max_error)), None)

    def _measure(self, ran: WholeRun) -> None:
        result, offsets, past = self.result, ran.offsets(), self._past_the_limit(ran)
        if not (worst := past or next(iter(offsets), None)):
            result.outputs = [OutputError(name, None, None) for name in ran.calls[0].right.names]
            return
        self._progress.show("measuring the noise")
        right = worst.call.right
        result.error, result.noise = worst.error, right.noise()[worst.output].relative
        result.worst_input = worst.place()
        for output, name in enumerate(right.names):
            if own := next((one for one in offsets if one.output == output), None):
                noisy = own.call.right if own.call.right.has_noise else right
                result.outputs.append(OutputError(name, own.error, noisy.noise()[output].relative))
            else:
                result.outputs.append(OutputError(name, None, None))
        decoding = [call for call in ran.calls if call is ran.calls[0] or call.step]
        result.steps = [step for call, step in self._steps(ran).items() if call in decoding]
        samples = self._seen.samples.get(worst.call.name, {})
        result.depths = [
            Depth(*place, gap(right.samples[name], samples[name]).relative, right.noise_of_samples[name])
            for name, place in self._baseline.depths.items()
            if name in samples and name in right.samples and not self._baseline.draws
        ]
        if past and result.verdict == "agrees":
            limit = (
                f"--max-error {self._max_error:g}"
                if self._max_error
                else size_text(max(LIMIT, TIMES_NOISE * result.noise))
            )
            note = f"No node is at fault, but `{right.names[past.output]}` is further off than the limit of {limit}."
            self._conclude("imprecise", note)
            self._name_the_costliest(past)

    def _name_the_costliest(self, past: Offset) -> None:
        self._progress.show("finding the node whose rounding costs most")
        with closing(Errors(past.call.right)) as errors:
            next(self._inspections([past.call])).errors_of_nodes(errors)
            if errors.effect()[past.output].relative < past.error / TIMES_NOISE:  # it takes a fusion
                errors.clear()
                self._search(past.call, errors)
            if errors.effect()[past.output].relative < past.error / TIMES_NOISE:
                return
            stretch, effect = errors.costliest(past.output)
        traded = {one.text for node in stretch.nodes for one in self._seen.needs.get("".join(node.output), ())}
        how = f"it is right under: {'; '.join(sorted(traded))}" if traded else "it is within its tolerance"
        node = blamed(stretch, f"{how}, but its error moves the outputs most", "imprecise")
        node.effect = effect
        self.result.nodes.append(node)

    # Is there an answer at all?

    def _outputs_vouch(self, call: Call) -> bool:
        """Whether they are so near to an independent reference that no node can be wrong by much."""
        right = call.right
        if not all(right.is_known) or (right.log.unconfirmed and self._backend.spec.runtime == "ort"):
            return False
        is_telling = all(TIMES_NOISE * one.relative < 1 for one in right.noise())
        return is_telling and right.rounding_explains(right.gaps(call.outputs), self._precision)

    def _check_for_an_answer(self, ran: WholeRun) -> None:
        first = ran.calls[0].right
        for call in ran.calls:
            if breakdown := call.right.breakdown():
                output, (node, words, _) = breakdown
                self._conclude("inconclusive", f"On {call.name}, even the right `{output}` has a NaN or an infinity.")
                cause = f"the NaN or infinity begins here: {words}"
                self.result.nodes.append(BlamedNode(name_of_node(node), node.op_type, cause, verdict="inconclusive"))
                return
        if self._baseline.draws:
            self._check_random_outputs(ran)
        if all(getattr(value, "size", 1) == 0 for call in ran.calls for value in call.right.values):
            self._conclude("inconclusive", "The right outputs are empty, so they show nothing. Give other --inputs.")
        unjudged = [self._seen.nodes[key] for key, judge in self._seen.judges.items() if judge == NOTHING]
        if unjudged and self.result.verdict == "agrees":
            names = listed_nodes([f"{name_of_node(node)} ({node.op_type})" for node in unjudged])
            subject = f"{counted(len(unjudged), 'node')} could not be judged alone: {names}."
            if all(map(self._outputs_vouch, (call for call in ran.calls if not call.step))):
                self.result.notes.append(f"{subject} The outputs vouch for that part.")
            else:
                why = f", since {first.why_unknown()}" if first.why_unknown() else ""
                self._conclude("inconclusive", f"{subject} The outputs cannot vouch for that part{why}.")

    def _check_random_outputs(self, ran: WholeRun) -> None:
        """The user's own file gives other draws each time, but never another type, or a NaN."""
        self.result.notes.append("The model draws random numbers. To measure its error, the reference got the same.")
        for call in (*ran.calls, *ran.repeats):
            for name, right, got in zip(call.right.names, call.right.values, call.outputs):
                if not isinstance(right, np.ndarray):
                    continue
                breaks_down = is_float(right.dtype) and np.isfinite(right).all() and not np.isfinite(got).all()
                if (right.dtype, right.ndim) != (got.dtype, got.ndim) or breaks_down:
                    self._conclude(
                        "differs", f"On {call.name}, `{name}` has a NaN, an infinity, or another type or rank."
                    )
                    return

    # What helps?

    def try_remedies(self) -> None:
        result, baseline = self.result, self._baseline
        effects = (node.effect or 0 for node in result.nodes)
        before = BEYOND if result.verdict == "fails" else max(result.error or 0, *effects, 0)
        is_refused = bool(result.nodes) and result.nodes[0].verdict == "unsupported"
        if result.verdict in ("agrees", "inconclusive") or not before or is_refused:
            return

        def error_on(backend: Backend, path: Path) -> float | None:
            self._progress.show(f"trying remedies on {result.backend}")
            ran = self._measurable(None, backend, path)
            if ran.outcome.status != "ran" or not (offsets := ran.offsets()):
                return None
            # An output that is mostly noise stays as far off as it was, and says nothing of the remedy.
            telling = (one.error for one in offsets if one.error <= LIMIT or one.is_past(None))
            left = next(telling, offsets[0].error)
            is_far_better = result.verdict == "imprecise" or left <= before / TIMES_NOISE
            return left if is_far_better and not self._past_the_limit(ran) else None

        model = baseline.with_draws if baseline.draws else baseline.model
        passes = [by for by in dict.fromkeys(node.by for node in result.nodes) if by in self._passes()]
        result.remedies = remedies(self._backend, model.path if baseline.draws else self._path, model, passes, error_on)

    def _passes(self) -> Sequence[str]:
        return self._backend.optimiser.passes if self._backend.optimiser else ()
