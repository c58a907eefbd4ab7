"""Looks into a backend's run of a whole model: first at each node, then at what it fuses.

Each stretch is judged on the values that the backend itself has given it. So a flipped code of a quantization goes no
further than its stretch, and a fault that needs the whole graph is still there.
"""

from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

import onnx

from backends.oracle.core.context import Switch
from backends.process import Backend
from conformance.check.chance import COMES_AND_GOES
from conformance.check.compare import identical
from conformance.compare.baseline import Baseline
from conformance.compare.culprits import Culprits
from conformance.compare.distance import FLOAT32_STEP, are_near, precision_of
from conformance.compare.effects import Errors
from conformance.compare.exposure import Call, Exposure
from conformance.compare.layout import Stretch, key_of
from conformance.compare.pieces import Judged
from conformance.compare.right_outputs import sample
from conformance.compare.search import first_that
from conformance.compare.stretch_judge import BY_CHANCE, JUDGES, NOTHING, REFERENCE, Exposed, StretchJudge
from conformance.models.progress import Progress
from generators.dtypes import Array

_LONGEST_STRETCH = 400  # nodes. The oracle's tolerance for a longer subgraph would say nothing
_COMES_AND_GOES = *(one.text for one in COMES_AND_GOES), BY_CHANCE


@dataclass
class Observations:
    """What the inspections of one backend have seen, besides faults."""

    nodes: dict[str, onnx.NodeProto] = field(default_factory=dict)  # by their keys
    judges: dict[str, str] = field(default_factory=dict)  # by a node's key, the best of the JUDGES so far
    needs: dict[str, set[Switch]] = field(default_factory=dict)  # by a node's key, the readings that it needs
    outputs: dict[Call, list[Array]] = field(default_factory=dict)  # of the run whose stretches were judged last
    samples: dict[str, dict[str, Array]] = field(default_factory=dict)  # of inner values, by the name of a call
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
        self._judge = StretchJudge(baseline, backend, culprits)
        self._can_be_cut = exposure.can_be_outputs()
        self._of_single_nodes = self._can_be_cut - exposure.weights_in_the_making()

    def each_node(self) -> None:
        for node in self._layout.nodes:
            self._seen.nodes[key := key_of(node)] = node
            self._seen.judges.setdefault(key, NOTHING)
        self._judge_all(self._layout.stretches(self._of_single_nodes), self._of_single_nodes, "nodes")

    def fusions(self) -> None:
        """Judges the subgraphs that the backend may fuse, in a run with few further outputs.

        Asking for every value has undone the fusions. They need no look if that has not changed one bit of the outputs.
        """
        calls, layout = self._exposure.calls, self._layout
        if not layout.random and all(identical(call.outputs, self._seen.outputs.get(call, [])) for call in calls):
            return
        cuts = layout.cuts_between_fusions(self._of_single_nodes)
        self._judge_all(layout.stretches(cuts), cuts, "fusions")
        if undoing := self._cut_that_undoes_a_fusion(cuts):
            cuts -= set(undoing.leaving)
            self._judge_all(layout.stretches(cuts), cuts, "fusions")

    def _cut_that_undoes_a_fusion(self, cuts: Collection[str]) -> Stretch | None:
        """The first subgraph whose result, as a further output, changes the model's outputs by undoing a fusion.

        In a quantized model, the outputs are so sensitive to rounding that the fault of such a fusion could hide in
        them. The search is skipped on a backend that computes in 16 bits, where every further output changes the
        rounding.
        """
        layout, calls, seen = self._layout, self._exposure.calls, self._seen.outputs
        if layout.random or self._culprits.nodes or precision_of(self._backend) > FLOAT32_STEP:
            return None

        def are_unchanged(runs: Iterable[Mapping[str, Array]]) -> bool:
            return all(
                are_near(dict(zip(layout.outputs, call.outputs)), run, FLOAT32_STEP) for call, run in zip(calls, runs)
            )

        def change_the_outputs(stretches: Sequence[Stretch]) -> bool:
            return not are_unchanged(self._exposure.values([name for one in stretches for name in one.leaving]))

        inner = [one for one in layout.stretches(cuts) if set(one.leaving).isdisjoint(layout.outputs)]
        if not inner or are_unchanged(dict(zip(layout.outputs, seen.get(call, call.outputs))) for call in calls):
            return None
        return first_that(change_the_outputs, inner)

    def as_one_case(self) -> None:
        """Judges a small model's own outputs as those of a case folder are judged."""
        layout = self._layout
        if layout.nodes and not layout.random:
            for run in self._runs((), []):
                self._judge_one(layout.whole(), run)

    def errors_of_nodes(self, errors: Errors) -> None:
        """Adds to `errors` each node's error against the reference on the same operands, in the first call."""
        cuts = self._of_single_nodes
        for batch, names in self._exposure.batches(self._layout.stretches(cuts), cuts):
            for run in self._runs(cuts, names)[:1]:
                for stretch in (one for one in batch if not one.is_random):
                    errors.add(stretch, run.exact(stretch), run.values)

    def node_that_hides_a_fault(self, is_right: Callable[[list[Array]], bool]) -> Stretch | None:
        """A node whose result, as a further output, makes the model's outputs right in the first call.

        The result is None if there is no such node, or if any further output would do.
        """

        def hide_it(stretches: Sequence[Stretch]) -> bool:
            runs = self._exposure.values([name for one in stretches for name in one.leaving])
            return bool(runs) and is_right([runs[0][name] for name in self._layout.outputs])

        stretches = self._layout.stretches(self._of_single_nodes)
        inner = [one for one in stretches if set(one.leaving).isdisjoint(self._layout.outputs)]
        if not inner or not hide_it([found := first_that(hide_it, inner)]):
            return None
        any_output_does = found is inner[0] and len(inner) > 1 and hide_it(inner[-1:])
        return None if any_output_does else found

    def _runs(self, cuts: Collection[str], names: Sequence[str]) -> list[Exposed]:
        """Each call, run with `names` as further outputs. The list is empty if the backend does not give them."""

        def again(number: int, more: Sequence[str]) -> Mapping[str, Array]:
            runs = self._exposure.values([*names, *(name for name in more if name in self._can_be_cut)])
            return runs[number] if runs else {}

        pairs = enumerate(zip(self._exposure.calls, self._exposure.values(names)))
        return [Exposed(call, cuts, values, partial(again, number)) for number, (call, values) in pairs]

    def _judge_all(self, stretches: Sequence[Stretch], cuts: Collection[str], what: str) -> None:
        stretches, done = [one for one in stretches if len(one.numbers) <= _LONGEST_STRETCH], 0
        for batch, names in self._exposure.batches(stretches, cuts):
            runs = self._runs(cuts, names)
            self._seen.problem = self._seen.problem or self._exposure.problem
            for run in runs:
                self._seen.outputs[run.call] = [run.values[name] for name in self._layout.outputs]
                sampled = {name: sample(run.values[name]) for name in self._baseline.depths if name in run.values}
                self._seen.samples.setdefault(run.call.name, {}).update(sampled)
            for stretch in batch:
                self._progress.show(f"judging {what} on {self._backend.spec.name}", done := done + 1, len(stretches))
                for run in runs:
                    self._judge_one(stretch, run)

    def _judge_one(self, stretch: Stretch, run: Exposed) -> None:
        if self._culprits.are_within(stretch):
            return
        seen, judge = self._judge.verdict(stretch, run)
        is_vague = len(stretch.varying_nodes) > 1 and seen.loose and judge != REFERENCE
        for key in map(key_of, stretch.nodes):
            self._seen.needs.setdefault(key, set()).update(seen.readings)
            if not is_vague:
                self._seen.judges[key] = min(self._seen.judges.get(key, NOTHING), judge, key=JUDGES.index)
        if seen.verdict == "mismatch" and not self._has_a_wrong_constant(stretch):
            self._blame(self._judge.faults(stretch, run, seen), run)
        elif is_vague:  # smaller subgraphs have tighter tolerances
            self._blame(self._judge.faults_of_pieces(stretch, run), run)

    def _blame(self, faults: Iterable[Judged], run: Exposed) -> None:
        draws = {name: run.values[name] for name in self._layout.draws()}
        for judged in faults:
            # If a fault comes by chance, the user's run may have been lucky, and cannot show that the model avoids it.
            is_by_chance = draws or (judged.node and judged.node.cause.startswith(_COMES_AND_GOES))
            self._culprits.add(judged, run.call.right.choosing(draws=draws), None if is_by_chance else run.call)

    def _has_a_wrong_constant(self, stretch: Stretch) -> bool:
        """Whether a wrong node owes its error to the nodes that make its weights.

        A node is first judged together with those. Here they are judged apart, and blamed if they are wrong.
        """
        made = {name for node in stretch.nodes for name in node.output if name in self._can_be_cut}
        if len(stretch.varying_nodes) == 1 < len(stretch.nodes) and (constants := made & self._layout.constants):
            cuts = self._of_single_nodes | constants
            apart = [one for one in self._layout.stretches(cuts) if not constants.isdisjoint(one.leaving)]
            for batch, names in self._exposure.batches(apart, cuts):
                for run in self._runs(cuts, names)[:1]:
                    for one in batch:
                        self._judge_one(one, run)
        return self._culprits.are_within(stretch)
