"""Runs a cut-out subgraph (a piece) as a case of the suite, which gives a fault its cause and a reproducer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import onnx

from backends.oracle.driver.evaluation import remembering
from backends.oracle.driver.validation import checked_evaluation, validate
from backends.process import Backend
from conformance.check.chance import TooRare, is_a_cure
from conformance.compare.cuts import Piece
from conformance.compare.distance import are_near, floor_of, gap, magnitude, precision_of
from conformance.compare.layout import Stretch
from conformance.compare.own_values import OwnValues
from conformance.compare.reference import Log
from conformance.compare.search import run_piece
from conformance.compare.sensitivity import TIMES_SENSITIVITY, Draw, rounded_values
from conformance.known.entries import KnownFinding
from conformance.model_file import is_contrib
from conformance.models.classifier import PieceClassifier
from conformance.models.nodes import WRAPPERS, main_node, name_of_node
from conformance.triage.classify import Classified
from conformance.triage.witnesses import Witnesses
from generators.case import Case
from generators.dtypes import Array, is_float
from generators.errors import InputError
from generators.graphs.case import ALLOWANCES, GRAPH, PATTERN, GraphCase
from generators.model import from_model
from reports.records import BlamedNode

_MOST_ELEMENTS = 10**7
_MOST_TRIED_AS_GUILTY = 16  # nodes of a piece
# A piece is small, so its sensitivity is measured with more draws than a model's, each of several rounding steps.
_DRAWS, _STEPS = 8, 4


@dataclass(frozen=True)
class Judged:
    stretch: Stretch
    expected: Mapping[str, Array]
    got: Mapping[str, Array]
    node: BlamedNode | None = None  # None if the backend is right, and only rounds otherwise or has another reading
    found: Classified | None = None  # the case that shows the fault, if there is one
    needs_the_model: bool = False  # the fault shows in the whole model, but in no cut-out subgraph


def blamed(stretch: Stretch, cause: str, verdict: str = "mismatch", node: onnx.NodeProto | None = None) -> BlamedNode:
    node = node or main_node(stretch.varying_nodes)
    others = [one for one in stretch.varying_nodes if one != node]
    names, ops = [name_of_node(one) for one in others], [one.op_type for one in others]
    return BlamedNode(name_of_node(node), node.op_type, cause, fused_with=names, fused_ops=ops, verdict=verdict)


def _is_too_large(piece: Piece) -> bool:
    """Whether the piece is too large for the oracle to take at once. It holds each tensor several times in float64."""
    graph = piece.proto.graph
    if len(graph.node) == 1 and is_contrib(graph.node[0]):  # a contrib op's formula takes its weights in parts
        return False
    fed, made = (sum(value.size for value in side.values()) for side in (piece.inputs, piece.expected))
    weights = sum(math.prod(tensor.dims) for tensor in graph.initializer)
    return weights + fed + len(graph.node) * made > _MOST_ELEMENTS


def _difference(expected: Array, got: object) -> float:
    """The largest difference between two elements. For booleans it is the number of elements that differ."""
    found = gap(expected, got).largest
    if is_float(expected.dtype) or expected.dtype == bool or found in (0, math.inf):
        return found
    if expected.dtype.kind in "Oc":
        return math.inf
    assert isinstance(got, np.ndarray)
    return float(np.max(np.maximum(expected, got) - np.minimum(expected, got).astype(object)))


class PieceJudge:
    def __init__(self, own_values: OwnValues, backend: Backend, known: Sequence[KnownFinding]) -> None:
        self._own_values, self._reference, self._backend = own_values, own_values.reference, backend
        self.classifier = PieceClassifier(backend, known, witnesses=Witnesses(backend, known))

    def _classified(self, case: Case) -> Classified:
        self._backend.restart()  # so that earlier pieces leave no state behind
        return self.classifier.classify([case], confirm=True)

    def _as_case(self, piece: Piece, **metadata: str) -> Case:
        proto = self._reference.model.self_contained(piece.proto)
        if not metadata and len(proto.graph.node) == 1:
            with suppress(InputError):  # the node is none of the suite's own ops
                validate(case := from_model(proto, piece.inputs))
                if not isinstance(case, GraphCase):
                    return case
        onnx.helper.set_model_props(proto, {PATTERN: GRAPH, **metadata})
        return from_model(proto, piece.inputs)

    def _by_the_oracle(self, piece: Piece) -> Classified | None:
        if _is_too_large(piece):
            return None
        with remembering(case := self._as_case(piece)):
            try:
                checked_evaluation(case)
            except Exception:  # a user's graph can have any op, attribute and type
                return None
            return self._classified(case)

    def _allowances(self, piece: Piece) -> Iterator[list[float]]:
        """Tolerances for the piece's outputs, from its own sensitivity to rounding. They grow with each draw."""
        precision, expected = precision_of(self._backend), list(piece.expected.values())
        sensitivities = [
            floor_of(one.dtype, precision) * magnitude(one) if is_float(one.dtype) else 0.0 for one in expected
        ]
        yield [TIMES_SENSITIVITY * one for one in sensitivities]
        names = rounded_values(piece.proto.graph, set(piece.inputs))
        for draw in (Draw(number, _STEPS * precision, names) for number in range(_DRAWS)):
            moved = self._reference.run(piece.inputs, list(piece.expected), piece.proto.graph, draw.moved)
            differences = map(_difference, expected, moved)
            sensitivities = [old if new == math.inf else max(old, new) for old, new in zip(sensitivities, differences)]
            yield [TIMES_SENSITIVITY * one for one in sensitivities]

    def allowances_exceeded(self, piece: Piece, got: Mapping[str, Array]) -> list[float] | None:
        """Judges a piece for which the oracle has no tolerance, by the reference and its sensitivity to rounding.

        Returns each output's tolerance if `got` exceeds one of them, and None if `got` is within them all.
        """

        def is_within(expected: Array, error: float, allowance: float) -> bool:
            # Where rounding moves an element as far as the largest, as in a quotient by nearly 0, anything can come.
            is_unbounded = is_float(expected.dtype) and 0 < magnitude(expected) <= allowance
            return error <= allowance or is_unbounded

        expected = list(piece.expected.values())
        errors = [_difference(value, got.get(name)) for name, value in piece.expected.items()]
        for allowances in self._allowances(piece):
            if all(map(is_within, expected, errors, allowances)):
                return None
        # A case has an allowance for each element, and not one on how many truth values may flip.
        pairs = zip(expected, errors, allowances)
        return [float(error <= most) if value.dtype == bool else most for value, error, most in pairs]

    def _by_the_reference(self, piece: Piece, got: Mapping[str, Array]) -> Classified | None:
        if not (allowances := self.allowances_exceeded(piece, got)):
            return None
        case = self._as_case(piece, **{ALLOWANCES: " ".join(map(repr, allowances))})
        assert isinstance(case, GraphCase)
        return self._classified(replace(case, measured=tuple(zip(piece.expected.values(), allowances))))

    def _may_be_wrong(self, piece: Piece, got: Mapping[str, Array]) -> bool:
        """Whether a piece must still be compared with the reference, after the oracle has given no verdict on it.

        That happens if the oracle cannot take the piece at once, or if its tolerance says nothing.
        """
        if len(got) < len(piece.expected):
            return True
        if piece.stretch.is_random:
            return False
        verdict = self._own_values.judge(piece.stretch, {**piece.inputs, **got}, self._backend).verdict
        if verdict != "inconclusive" or len(piece.stretch.varying_nodes) == 1:
            return verdict in ("mismatch", "no formula")
        # An inner NaN can leave a graph without a bound. The reference still holds, unless it has made a choice.
        self._reference.run(piece.inputs, list(piece.expected), piece.proto.graph, log=(log := Log()))
        return not log.has_choices and not any(origin.is_overflow for origin in log.origins.values())

    def _is_right(self, piece: Piece) -> bool:
        if not (outputs := run_piece(self._backend, self._reference.model, piece).outputs):
            return False
        return are_near(piece.expected, dict(zip(piece.expected, outputs[0])), precision_of(self._backend))

    def _guilty_node(self, piece: Piece, comes_and_goes: bool) -> onnx.NodeProto | None:
        """The first node of a wrong piece whose result, as a further output, makes the piece right.

        The piece's nodes are right alone, so that node is the one to name.
        """
        for node in piece.stretch.varying_nodes[:-1][:_MOST_TRIED_AS_GUILTY]:
            if node.op_type in WRAPPERS - {"Cast"} or node.output[0] in piece.expected:
                continue
            proto = onnx.ModelProto()
            proto.CopyFrom(piece.proto)
            proto.graph.output.add(name=node.output[0])
            is_mended = partial(self._is_right, replace(piece, proto=proto))
            try:
                if is_a_cure(is_mended, partial(self._is_right, piece)) if comes_and_goes else is_mended():
                    return node
            except TooRare:
                break
        return None

    def judge(self, piece: Piece) -> Judged:
        found = self._by_the_oracle(piece)
        outcome = found.result.outcome if found else run_piece(self._backend, self._reference.model, piece)
        outputs = found.result.readings.got if found and found.result.readings else next(iter(outcome.outputs), [])
        got = piece.named(outputs)
        if (not found or found.result.verdict == "inconclusive") and self._may_be_wrong(piece, got):
            found = self._by_the_reference(piece, got)
        if not found or found.result.verdict in ("pass", "inconclusive"):
            return Judged(piece.stretch, piece.expected, got)
        result = found.result
        cause = result.why if result.causes else f"it is refused: {result.why}"
        if getattr(result.case, "measured", ()) and result.verdict == "mismatch":
            cause += " (judged by the reference's sensitivity to rounding, since the oracle has no tolerance here)"
        is_a_fusion = any(one.by for one in result.causes)  # asking for any inner value would undo it
        guilty = self._guilty_node(piece, result.comes_and_goes) if result.causes and not is_a_fusion else None
        node = blamed(piece.stretch, cause, result.verdict, guilty)
        if result.causes:
            node.by = result.causes[0].by
            if found.new:
                node.resembles = self.classifier.look_alikes(result.case, result.causes[0])
            else:
                node.known = next(iter(found.known)).id
                node.accepted = not any(entry.built_in for entry in found.known)
        return Judged(piece.stretch, piece.expected, got, node, found)
