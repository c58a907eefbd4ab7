"""Looks into a backend's run of a whole model: first at each node, then at what it fuses.

Each stretch is judged on the values that the backend itself has given it. So a flipped code of a quantization goes no
further than its stretch, and a fault that needs the whole graph is still there.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import onnx

from backends.oracle.core.context import Switch
from backends.process import Backend
from conformance.check.causes import FLAKY, STALE, UNSTABLE
from conformance.check.compare import identical
from conformance.compare.baseline import Baseline
from conformance.compare.culprits import Culprits
from conformance.compare.cuts import Piece, piece_of
from conformance.compare.distance import floor_gap, gap, is_within, precision_of
from conformance.compare.effects import Errors
from conformance.compare.exposure import Call, Exposure
from conformance.compare.layout import Layout, Stretch
from conformance.compare.noise import TIMES_NOISE
from conformance.compare.own_values import Seen
from conformance.compare.pieces import Judged, blamed
from conformance.compare.right_outputs import sample
from conformance.compare.search import WINDOWS
from conformance.models.progress import Progress
from generators.dtypes import Array

JUDGES = ORACLE, REFERENCE, NOTHING = "oracle", "reference", "nothing"
_MOST_NEEDING_THE_MODEL = 8  # each takes another run of it, and more of them would tell nothing new
_NEEDS_THE_MODEL = "wrong values within the whole model, though not when it is cut out"
_BY_CHANCE = "wrong values in some runs of the whole model, and not in others"


@dataclass
class Observations:
    """What the inspections of one backend have seen, besides faults."""

    judges: dict[str, str] = field(default_factory=dict)  # by the names of a node's outputs, who has judged it
    nodes: dict[str, onnx.NodeProto] = field(default_factory=dict)  # by the same key
    needs: dict[str, set[Switch]] = field(default_factory=dict)  # likewise, the readings under which it has passed
    outputs: dict[Call, list[Array]] = field(default_factory=dict)  # of the run whose stretches were judged last
    samples: dict[str, dict[str, Array]] = field(default_factory=dict)  # by the name of a call
    problem: str = ""  # why the backend has not given inner values

    @property
    def readings(self) -> set[Switch]:
        return set().union(*self.needs.values())


class Inspection:
    def __init__(
        self,
        baseline: Baseline,
        backend: Backend,
        exposure: Exposure,
        culprits: Culprits,
        seen: Observations,
        progress: Progress,
    ) -> None:
        self._baseline, self._backend, self._exposure, self._layout = baseline, backend, exposure, exposure.layout
        self._culprits, self._seen, self._progress = culprits, seen, progress
        self._can_be_cut = exposure.can_be_outputs()
        self._of_single_nodes = self._can_be_cut - exposure.weights_in_the_making()
        self._precision = precision_of(backend)
        self._needing_the_model = 0  # faults that no piece has shown

    def each_node(self) -> None:
        for node in self._layout.nodes:
            self._seen.nodes[key := "".join(node.output)] = node
            self._seen.judges.setdefault(key, NOTHING)
        self._judge(self._layout.stretches(self._of_single_nodes), self._of_single_nodes, "nodes")

    def fusions(self) -> None:
        """Asking for every value has undone them. They need no look if that has not changed one bit of the outputs."""
        calls, layout = self._exposure.calls, self._layout
        if layout.random or not all(identical(call.outputs, self._seen.outputs.get(call, [])) for call in calls):
            cuts = layout.cuts_between_fusions(self._of_single_nodes)
            self._judge([one for one in layout.stretches(cuts) if len(one.numbers) <= 4 * WINDOWS[-1]], cuts, "fusions")

    def as_one_case(self) -> None:
        """A small model's own outputs are judged as those of a case folder are."""
        layout = self._layout
        if layout.nodes and not layout.random:
            for call, values in zip(self._exposure.calls, self._exposure.values([])):
                self._judge_stretch(layout.whole(), (), values, call)

    def errors_of_nodes(self, errors: Errors) -> None:
        """Adds how far each node's result is from the exact one, in the last call."""
        stretches, reference = self._layout.stretches(self._of_single_nodes), self._exposure.calls[-1].right.reference
        for batch, names in self._exposure.batches(stretches, self._of_single_nodes):
            for values in self._exposure.values(names)[-1:]:
                for stretch in (one for one in batch if self._layout.random.isdisjoint(one.numbers)):
                    exact = reference.run({name: values[name] for name in stretch.fed}, stretch.leaving, stretch.graph)
                    errors.add(stretch, dict(zip(stretch.leaving, exact)), values)

    def node_that_hides_a_fault(self, is_right: Callable[[list[Array]], bool]) -> Stretch | None:
        """One whose result, as a further output, makes the model's outputs right in the first call."""

        def hide_it(stretches: Sequence[Stretch]) -> bool:
            runs = self._exposure.values([name for one in stretches for name in one.leaving])
            return bool(runs) and is_right([runs[0][name] for name in self._layout.outputs])

        count = len(stretches := self._layout.stretches(self._of_single_nodes))
        while len(stretches) > 1:
            halves = stretches[: len(stretches) // 2], stretches[len(stretches) // 2 :]
            hiding = list(filter(hide_it, halves))
            if len(hiding) == 2 and len(stretches) > WINDOWS[0] and len(stretches) == count:  # any output may do so
                return None
            stretches = next(iter(hiding), [])
        return next(iter(stretches), None)

    def _judge(self, stretches: Sequence[Stretch], cuts: Collection[str], what: str) -> None:
        done = 0
        for batch, names in self._exposure.batches(stretches, cuts):
            runs = list(zip(self._exposure.calls, self._exposure.values(names)))
            self._seen.problem = self._seen.problem or self._exposure.problem
            for call, values in runs:
                self._seen.outputs[call] = [values[name] for name in self._layout.outputs]
                sampled = {name: sample(values[name]) for name in self._baseline.depths if name in values}
                self._seen.samples.setdefault(call.name, {}).update(sampled)
            for done, stretch in enumerate(batch, done + 1):  # noqa: B020 (it counts on through the batches)
                self._progress.show(f"judging {what} on {self._backend.spec.name}", done, len(stretches))
                for call, values in runs:
                    self._judge_stretch(stretch, cuts, values, call, names)

    def _piece(self, stretch: Stretch, values: Mapping[str, Array], call: Call) -> Piece | None:
        """On the backend's own values. None if the reference cannot compute it."""
        fed = {name: values[name] for name in stretch.fed}
        exact = dict(zip(stretch.leaving, call.right.reference.run(fed, stretch.leaving, stretch.graph)))
        if not all(isinstance(value, np.ndarray) for value in exact.values()):
            return None
        return piece_of(stretch, (fed | exact).__getitem__, self._baseline.symbolic, self._baseline.model.proto)

    def _is_near_the_reference(self, stretch: Stretch, values: Mapping[str, Array], call: Call) -> bool:
        """For where the oracle's bound is too wide to tell."""
        exact = call.right.reference.run({name: values[name] for name in stretch.fed}, stretch.leaving, stretch.graph)
        return all(
            isinstance(one, np.ndarray)
            and is_within(gap(one, values[name]), floor_gap(one, self._precision), TIMES_NOISE)
            for name, one in zip(stretch.leaving, exact)
        )

    def _verdict(
        self, stretch: Stretch, values: Mapping[str, Array], call: Call, inexact: Collection[str] = ()
    ) -> tuple[Seen, str]:
        """And whose it is."""
        seen = self._baseline.own_values.judge(stretch, values, self._backend, inexact)
        is_random = not self._layout.random.isdisjoint(stretch.numbers)
        if seen.verdict in ("pass", "mismatch") or (is_random and seen.verdict == "inconclusive"):
            return seen, ORACLE
        if seen.verdict == "inconclusive":
            return seen, REFERENCE if self._is_near_the_reference(stretch, values, call) else NOTHING
        if is_random or not (piece := self._piece(stretch, values, call)):
            return seen, NOTHING
        if self._culprits.judge.allowances_exceeded(piece, values):
            return Seen("mismatch", "it is further from the reference than its noise explains"), REFERENCE
        unconfirmed = {name for node in call.right.log.unconfirmed for name in node.output if name}
        vouches_for_itself = self._backend.spec.runtime == "ort" and any(
            not unconfirmed.isdisjoint(node.output) for node in stretch.nodes
        )
        return Seen("pass"), NOTHING if vouches_for_itself else REFERENCE

    def _judge_stretch(
        self,
        stretch: Stretch,
        cuts: Collection[str],
        values: Mapping[str, Array],
        call: Call,
        names: Sequence[str] = (),
    ) -> None:
        """`names` are the values that were asked for in this run."""
        if self._culprits.are_within(stretch):
            return
        seen, judge = self._verdict(stretch, values, call)
        is_vague = len(stretch.varying_nodes) > 1 and seen.loose  # smaller pieces have tighter bounds
        for key in ("".join(node.output) for node in stretch.nodes):
            self._seen.needs.setdefault(key, set()).update(seen.readings)
            if not is_vague:
                self._seen.judges[key] = min(self._seen.judges.get(key, NOTHING), judge, key=JUDGES.index)
        if seen.verdict == "mismatch":
            faults = self._faults(stretch, cuts, values, call, seen, names)
        elif is_vague and not self._is_near_the_reference(stretch, values, call):
            faults = self._faults_of_pieces(stretch, values, call)
        else:
            return
        draws = {name: values[name] for name in self._layout.draws()}
        for judged in faults:
            comes_and_goes = judged.node and judged.node.cause.startswith(
                (FLAKY.text, UNSTABLE.text, STALE.text, _BY_CHANCE)
            )
            # The user's own run may have been lucky, and has other draws.
            self._culprits.add(judged, call.right.choosing(draws=draws), None if comes_and_goes or draws else call)

    def _faults_of_pieces(self, stretch: Stretch, values: Mapping[str, Array], call: Call) -> Iterator[Judged]:
        fed = {name: values[name] for name in stretch.fed}
        judged = self._culprits.in_pieces(Layout(stretch.graph, fed), fed, call.right)
        return (one for one in judged if one.node)

    def _faults_when_cut_out(self, stretch: Stretch, values: Mapping[str, Array], call: Call) -> list[Judged]:
        has_pieces = len(stretch.varying_nodes) > 1 or stretch.nodes[-1].op_type == "If"
        if has_pieces and (faults := list(self._faults_of_pieces(stretch, values, call))):
            return faults
        judged = self._culprits.judge.judge(piece) if (piece := self._piece(stretch, values, call)) else None
        return [judged] if judged and judged.node and judged.node.verdict == "mismatch" else []

    def _faults(
        self,
        stretch: Stretch,
        cuts: Collection[str],
        values: Mapping[str, Array],
        call: Call,
        seen: Seen,
        names: Sequence[str],
    ) -> Iterator[Judged]:
        """Of a stretch whose values are wrong.

        A runtime may hand out a rounded copy of a value, and go on with a more exact one. So a stretch that is right
        when it is cut out is blamed only if it is wrong for any such operands, and together with their makers too.
        """
        if self._has_a_wrong_constant(stretch):
            return
        wider = self._layout.with_makers(stretch, cuts)
        for tried in [stretch] if wider.numbers == stretch.numbers else [stretch, wider]:
            if not self._culprits.are_within(tried) and (faults := self._faults_when_cut_out(tried, values, call)):
                yield from faults
                return
            if self._needing_the_model >= _MOST_NEEDING_THE_MODEL and self._culprits.nodes:
                return
            inner = [name for name in tried.fed if name in self._layout.makers]
            verdict = self._verdict(tried, values, call, inner)[0].verdict
            if verdict == "pass" or (verdict == "inconclusive" and tried is stretch):
                return
        self._needing_the_model += 1
        piece = self._piece(stretch, values, call)
        expected, got = (piece.expected, values) if piece else ({}, {})
        as_it_is = self._culprits.in_the_model_itself(call.right)
        if as_it_is and as_it_is.node and as_it_is.node.verdict == "mismatch":
            named = blamed(stretch, "")
            whose = {key: getattr(named, key) for key in ("name", "op", "fused_with", "fused_ops")}
            yield Judged(stretch, expected, got, replace(as_it_is.node, **whose), as_it_is.found, needs_the_model=True)
            return
        again = self._exposure.values(names) if names else []
        outputs = [
            [run[name] for name in stretch.leaving] for run in (values, *again[self._exposure.calls.index(call) :][:1])
        ]
        cause = _NEEDS_THE_MODEL if identical(outputs[0], outputs[-1]) else _BY_CHANCE
        yield Judged(stretch, expected, got, blamed(stretch, f"{cause}: {seen.worst}"), needs_the_model=True)

    def _has_a_wrong_constant(self, stretch: Stretch) -> bool:
        """A node is judged together with those that make its weights. If it is wrong, they are judged apart."""
        made = {name for node in stretch.nodes for name in node.output if name in self._can_be_cut}
        if len(stretch.varying_nodes) == 1 < len(stretch.nodes) and (constants := made & self._layout.constants):
            cuts = self._of_single_nodes | constants
            apart = [one for one in self._layout.stretches(cuts) if not constants.isdisjoint(one.leaving)]
            for batch, names in self._exposure.batches(apart, cuts):
                for values in self._exposure.values(names)[:1]:
                    for one in batch:
                        self._judge_stretch(one, cuts, values, self._exposure.calls[0], names)
        return self._culprits.are_within(stretch)
