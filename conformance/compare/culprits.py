"""Collects the nodes that are to blame on one backend, each with its effect on the model's outputs.

Two kinds of wrong values are only noted, since the user's model does not meet them: one that appears only when an inner
value is asked for or a subgraph is cut out, and a harmless clamp (see `clamping.py`).
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import replace

from backends.process import Backend, Outcome
from conformance.check.messages import without_particulars
from conformance.compare.baseline import Baseline
from conformance.compare.clamping import is_a_harmless_clamp
from conformance.compare.cuts import Cuts, piece_of
from conformance.compare.distance import floor_of, precision_of
from conformance.compare.effects import Errors
from conformance.compare.exposure import Call
from conformance.compare.layout import Layout, Stretch
from conformance.compare.pieces import Judged, PieceJudge
from conformance.compare.right_outputs import RightOutputs
from conformance.compare.search import Search
from conformance.compare.sensitivity import TIMES_SENSITIVITY
from conformance.known.entries import KnownFinding
from conformance.models.progress import Progress
from conformance.models.symbolic import SymbolicAxes
from conformance.triage.classify import Classified, Classifier
from generators.dtypes import Array
from reports.records import BlamedNode

_MOST_EFFECTS = 12  # faults whose effect is measured. Each takes a run of the reference
_TRIES_ALONE = 3  # how often each node of a subgraph is run alone, if the subgraph's fault comes and goes

# Gets each node that is blamed, and the case that shows its fault if there is one.
WriteUp = Callable[[BlamedNode, Classifier, Classified | None], None]


class Culprits:
    def __init__(
        self, baseline: Baseline, backend: Backend, known: Sequence[KnownFinding], progress: Progress, write_up: WriteUp
    ) -> None:
        self._baseline, self._backend, self._progress, self._write_up = baseline, backend, progress, write_up
        self.judge = PieceJudge(baseline.own_values, backend, known)
        self.nodes: list[BlamedNode] = []
        self.avoided: list[BlamedNode] = []  # faults of pieces or exposed runs that the model as it is does not meet
        self.exposure_is_spoilt = False  # an avoided fault has changed the outputs of the run with inner values
        self._guilty: set[str] = set()  # the outputs of the nodes that are blamed
        self._reproduced: list[BlamedNode] = []  # the blamed nodes whose fault also shows in a cut-out subgraph
        self._in_the_model: dict[RightOutputs, Judged] = {}

    def are_within(self, stretch: Stretch) -> bool:
        """Whether the stretch has a node that is blamed already."""
        return any(not self._guilty.isdisjoint(node.output) for node in stretch.nodes)

    def in_pieces(
        self, layout: Layout, inputs: Mapping[str, Array], right: RightOutputs, stop: Outcome | None = None
    ) -> Iterator[Judged]:
        """Judges each smallest subgraph on which the backend differs from the reference, or stops as in `stop`."""
        cuts = Cuts(right.reference, layout, inputs, self._baseline.symbolic)
        work = f"searching on {self._backend.spec.name}"
        search = Search(cuts, self._baseline.model, self._backend)
        for positions in search.pieces(stop, lambda done, total: self._progress.show(work, done, total)):
            if self.are_within((piece := cuts.piece(positions)).stretch):
                continue
            judged = self.judge.judge(piece)
            if judged.node and judged.node.verdict == "mismatch" and not judged.node.by and len(positions) > 1:
                # One node may be wrong by too little to part from the reference, until the later ones magnify it.
                tries = _TRIES_ALONE if judged.found and judged.found.result.comes_and_goes else 1
                alone = (self.judge.judge(one) for one in map(cuts.piece, zip(positions * tries)) if one.expected)
                judged = next((one for one in alone if one.node and one.got), judged)
            if stop or not judged.node or judged.node.verdict == "mismatch":
                yield judged

    def in_the_model_itself(self, right: RightOutputs) -> Judged | None:
        """Judges a small model as one case, which can reproduce a fault that none of its subgraphs shows.

        The result is None if the model cannot be a case: it is too large or random, or an output is unknown or no
        node's own.
        """
        baseline, values = self._baseline, {**right.inputs, **dict(zip(right.names, right.values))}
        if not baseline.is_small or baseline.draws or right.why_unknown():
            return None
        whole = Layout(baseline.model.proto.graph, right.inputs, keeps_ifs=True).whole()
        if len(whole.leaving) < len(right.names):  # an output is an input, a weight, or there twice
            return None
        piece = piece_of(whole, values.__getitem__, SymbolicAxes(), baseline.model.proto)
        if right not in self._in_the_model:
            as_it_is = replace(piece, proto=baseline.model.proto, inputs=dict(right.inputs))
            self._in_the_model[right] = self.judge.judge(as_it_is)
        return self._in_the_model[right]

    def add(self, judged: Judged, right: RightOutputs, call: Call | None = None) -> None:
        """Records a fault with its effect, and writes it up.

        The fault goes to `avoided` instead if it is a harmless clamp, or if it would move the outputs far more than
        they have moved in `call`, since the user's run then cannot have had it.
        """
        node = judged.node
        assert node
        is_harmless = False
        measured_effects = sum(one.effect is not None for one in self.nodes)
        if judged.got and measured_effects < _MOST_EFFECTS and any(right.is_known):
            with closing(Errors(right)) as errors:
                errors.add(judged.stretch, judged.expected, judged.got)
                effects = errors.effect()
            node.effect, is_harmless = max(one.relative for one in effects), is_a_harmless_clamp(judged, right, effects)
        if is_harmless or (call and node.effect is not None and not self._could_be_in(call, node.effect)):
            self.avoided.append(node)
            self.exposure_is_spoilt |= not is_harmless
            return
        self.nodes.append(node)
        if judged.found and not judged.needs_the_model:
            self._reproduced.append(node)
        self._guilty.update(name for one in judged.stretch.varying_nodes for name in one.output if name)
        self._write_up(node, self.judge.classifier, judged.found)

    def _could_be_in(self, call: Call, effect: float) -> bool:
        """Whether the outputs of `call` could hold a fault with this effect, given their error and sensitivity."""
        right, precision = call.right, precision_of(self._backend)
        floors = [floor_of(value.dtype, precision) for value in call.outputs]
        gaps = right.gaps(call.outputs)
        if effect <= TIMES_SENSITIVITY * max([*floors, *(one.relative for one in gaps)]):
            return True
        # The backend may make less of garbage, such as a NaN, than the reference does.
        if effect >= 1 and not right.rounding_explains(gaps, precision):
            return True
        return effect <= TIMES_SENSITIVITY * max(one.relative for one in right.sensitivity())

    def ranked(self, message: str) -> list[BlamedNode]:
        """The blamed nodes in the order of the report.

        Nodes that stop the model come first, led by those that give `message`, with which the whole model has stopped.
        The others follow by their effect, the largest first.
        """

        def urgency(node: BlamedNode) -> tuple[bool, bool, float]:
            is_the_stop = bool(message) and without_particulars(message) in without_particulars(node.cause)
            # A fault that shows in a piece too is the surer one, so it goes before another of a similar size.
            weight = TIMES_SENSITIVITY if any(node is one for one in self._reproduced) else 1
            return node.verdict == "mismatch", not is_the_stop, -(node.effect or 0) * weight

        return sorted(self.nodes, key=urgency)
