"""Judges one subgraph (a stretch) of a backend's run, and finds out whose fault it is if its values are wrong.

The oracle judges where it can. Its tolerance is loose for a few nodes, such as a quotient by nearly zero, and for some
it has no formula. Those are compared with the reference instead. ONNX Runtime never vouches for itself: a node that
only it can compute counts as unjudged on ONNX Runtime.

A random node cannot be compared with the reference. Its draws are checked only for their type, their range and their
rough spread.
"""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from backends.oracle.core.functions import is_at_the_limit
from backends.process import Backend
from conformance.check.compare import identical
from conformance.compare.baseline import Baseline
from conformance.compare.culprits import Culprits
from conformance.compare.cuts import Piece, piece_of
from conformance.compare.distance import FLOAT32_STEP, are_near, precision_of
from conformance.compare.exposure import Call
from conformance.compare.layout import Layout, Stretch
from conformance.compare.own_values import Seen
from conformance.compare.pieces import Judged, blamed
from conformance.compare.search import first_that, run_piece
from generators.dtypes import Array

JUDGES = ORACLE, REFERENCE, LOOSE_BOUND, NOTHING = "oracle", "reference", "loose bound", "nothing"  # the best first
BY_CHANCE = "wrong values in some runs of the whole model, and not in others"
_NEEDS_THE_MODEL = "wrong values within the whole model, but not when it is cut out as a subgraph"
_MOST_NEEDING_THE_MODEL = 8  # faults that no subgraph shows. Each takes a run of the model, and more tell nothing new
_MOST_BEFORE = 24  # nodes that are cut out with a stretch, to see whether its fault is that of a fusion


@dataclass(frozen=True)
class Exposed:
    """One call of a model that has `cuts` as further outputs."""

    call: Call
    cuts: Collection[str]
    values: Mapping[str, Array]
    again: Callable[[Sequence[str]], Mapping[str, Array]]  # the values of another such run, with these cuts too

    def fed_to(self, stretch: Stretch) -> dict[str, Array]:
        return {name: self.values[name] for name in stretch.fed}

    def exact(self, stretch: Stretch) -> dict[str, Array]:
        """What the reference makes of the backend's operands. Empty if it cannot compute them."""
        found = self.call.right.reference.run(self.fed_to(stretch), stretch.leaving, stretch.graph)
        return dict(zip(stretch.leaving, found)) if all(isinstance(one, np.ndarray) for one in found) else {}

    def is_near_the_reference(self, stretch: Stretch, precision: float) -> bool:
        exact = self.exact(stretch)
        return bool(exact) and are_near(exact, self.values, precision)


class StretchJudge:
    def __init__(self, baseline: Baseline, backend: Backend, culprits: Culprits) -> None:
        self._baseline, self._backend, self._culprits = baseline, backend, culprits
        self._needing_the_model = 0  # faults that no piece has shown

    def _piece(self, stretch: Stretch, run: Exposed) -> Piece | None:
        if not (exact := run.exact(stretch)):
            return None
        values = run.fed_to(stretch) | exact
        return piece_of(stretch, values.__getitem__, self._baseline.symbolic, self._baseline.model.proto)

    def verdict(self, stretch: Stretch, run: Exposed, inexact: Collection[str] = ()) -> tuple[Seen, str]:
        """The verdict on the stretch's values in this run, and which of the JUDGES has given it."""
        seen = self._baseline.own_values.judge(stretch, run.values, self._backend, inexact)
        if seen.verdict == "mismatch" or (seen.verdict == "pass" and not seen.loose):
            return seen, ORACLE
        if stretch.is_random:
            return seen, NOTHING if seen.verdict == "no formula" else LOOSE_BOUND
        if seen.verdict != "no formula":
            if not seen.is_open and run.is_near_the_reference(stretch, precision_of(self._backend)):
                return seen, REFERENCE
            return seen, LOOSE_BOUND if seen.verdict == "pass" else NOTHING
        if not (piece := self._piece(stretch, run)):
            return seen, NOTHING
        if self._culprits.judge.allowances_exceeded(piece, run.values):
            return Seen("mismatch", "it is further from the reference than rounding explains"), REFERENCE
        is_unconfirmed = any(node in run.call.right.log.unconfirmed for node in stretch.nodes)
        return Seen("pass"), NOTHING if is_unconfirmed and self._backend.spec.runtime == "ort" else REFERENCE

    def faults_of_pieces(self, stretch: Stretch, run: Exposed) -> Iterator[Judged]:
        fed = run.fed_to(stretch)
        return (one for one in self._culprits.in_pieces(Layout(stretch.graph, fed), fed, run.call.right) if one.node)

    def _faults_when_cut_out(self, stretch: Stretch, run: Exposed) -> list[Judged]:
        if self._culprits.are_within(stretch):
            return []
        has_pieces = len(stretch.varying_nodes) > 1 or stretch.nodes[-1].op_type == "If"
        if has_pieces and (faults := list(self.faults_of_pieces(stretch, run))):
            return faults
        judged = self._culprits.judge.judge(piece) if (piece := self._piece(stretch, run)) else None
        return [judged] if judged and judged.node and judged.node.verdict == "mismatch" else []

    def _ever_wider(self, stretch: Stretch, run: Exposed) -> Iterator[Stretch]:
        """The stretch itself, and then with more and more of the nodes that come before it."""
        while True:
            yield stretch
            wider = stretch.layout.with_makers(stretch, run.cuts)
            is_at_hand = all(name in run.values for name in wider.fed) and not self._culprits.are_within(wider)
            if wider.numbers == stretch.numbers or len(wider.numbers) > _MOST_BEFORE or not is_at_hand:
                return
            stretch = wider

    def _on_unrounded_operands(self, stretch: Stretch, run: Exposed) -> str:
        """The stretch's verdict if the backend may have computed with more exact operands than it has handed out.

        An operand at float16's limit, such as a mask, could have been of any size. The nodes that make it tell which it
        was, so they are then judged together with the stretch.
        """
        verdicts = []
        for wider in self._ever_wider(stretch, run):
            computed = [name for name in wider.fed if name in stretch.layout.makers]
            verdicts.append(self.verdict(wider, run, computed)[0].verdict)
            if verdicts[-1] == "mismatch" or not any(is_at_the_limit(run.values[name]).any() for name in computed):
                break
        return "mismatch" if "mismatch" in verdicts else verdicts[0]

    def _passes_in_one_run_when_cut_out(self, stretch: Stretch, run: Exposed) -> bool:
        """Whether a single node is right when it is cut out and run once in the backend's current process.

        A case of the suite gets a fresh process, which would take too long for every node of a float16 model.
        """
        if len(stretch.varying_nodes) > 1 or not (piece := self._piece(stretch, run)):
            return False
        outputs = next(iter(run_piece(self._backend, self._baseline.model, piece).outputs), [])
        got = piece.named(outputs)
        if len(got) < len(piece.expected):
            return False
        return self._baseline.own_values.judge(stretch, {**run.values, **got}, self._backend).verdict == "pass"

    def faults(self, stretch: Stretch, run: Exposed, seen: Seen) -> list[Judged]:
        """The faults of a stretch whose values are wrong. Where possible, each is shown on a cut-out subgraph.

        A runtime may hand out a rounded copy of a value and go on with a more exact one, or fuse nodes although their
        values are asked for. So a stretch that is right when it is cut out gets the benefit of those doubts.
        """
        may_be_rounding = self._on_unrounded_operands(stretch, run) in ("pass", "inconclusive")
        if may_be_rounding and self._passes_in_one_run_when_cut_out(stretch, run):
            return []
        if faults := self._faults_when_cut_out(stretch, run):
            return faults
        has_found_enough = self._needing_the_model >= _MOST_NEEDING_THE_MODEL and bool(self._culprits.nodes)
        if may_be_rounding or has_found_enough:
            return []
        with_makers = stretch.layout.with_makers(stretch, run.cuts)
        if with_makers.numbers != stretch.numbers and self._on_unrounded_operands(with_makers, run) == "pass":
            return []
        *_, widest = self._ever_wider(stretch, run)
        if widest.numbers != stretch.numbers and (faults := self._faults_when_cut_out(widest, run)):
            made = {name for one in faults for node in one.stretch.nodes for name in node.output}
            if not made.isdisjoint(stretch.leaving):
                return faults
        if run.is_near_the_reference(stretch, FLOAT32_STEP):
            return []
        self._needing_the_model += 1
        return [self._fault_of_the_whole(stretch, run, seen)]

    def _fault_of_the_whole(self, stretch: Stretch, run: Exposed, seen: Seen) -> Judged:
        expected = run.exact(stretch)
        got = {name: run.values[name] for name in expected}
        as_it_is = self._culprits.in_the_model_itself(run.call.right)
        if as_it_is and as_it_is.node and as_it_is.node.verdict == "mismatch":
            node, found = as_it_is.node, as_it_is.found
            if len(stretch.numbers) < len(stretch.layout.nodes) or as_it_is.node.op == "If":
                own = blamed(stretch, "")
                node = replace(node, name=own.name, op=own.op, fused_with=own.fused_with, fused_ops=own.fused_ops)
            return Judged(stretch, expected, got, replace(node), found, needs_the_model=True)
        first, second = (
            [values[name] for name in stretch.leaving] for values in (run.values, run.again([]) or run.values)
        )
        if identical(first, second):
            node = blamed(stretch, f"{_NEEDS_THE_MODEL}: {seen.worst}", node=self._guilty_node(stretch, run))
        else:
            node = blamed(stretch, f"{BY_CHANCE}: {seen.worst}")
        return Judged(stretch, expected, got, node, needs_the_model=True)

    def _guilty_node(self, stretch: Stretch, run: Exposed) -> onnx.NodeProto | None:
        """The first node whose result, as a further output of the whole model, makes the stretch right."""

        def mend_it(nodes: Sequence[onnx.NodeProto]) -> bool:
            values = run.again([name for node in nodes for name in node.output])
            return bool(values) and self.verdict(stretch, replace(run, values=values))[0].verdict != "mismatch"

        inner = stretch.varying_nodes[:-1]
        return found if inner and mend_it([found := first_that(mend_it, inner)]) else None
