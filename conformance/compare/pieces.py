"""Says who is right on a piece where a backend parts from the reference, and writes a fault up."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from backends.oracle.core.context import Switch, named
from backends.oracle.core.evaluation import evaluate, remembering
from backends.oracle.core.validity import checked_evaluation
from backends.oracle.graphs.fused import MOVERS
from backends.process import Backend
from conformance.check.causes import Cause
from conformance.check.diagnose import Hints
from conformance.check.isolate import has_failed, isolated
from conformance.check.verdict import Checker, CheckResult
from conformance.compare.cuts import Piece
from conformance.compare.distance import floor_of, precision_of
from conformance.compare.reference import Reference
from conformance.known.entries import KnownFinding, excuse
from conformance.model_file import is_contrib
from conformance.models.nodes import name_of_node
from generators.case import Case
from generators.dtypes import Array, is_float
from generators.graphs.case import ALLOWANCES, GRAPH, PATTERN, GraphCase
from generators.model import from_model
from generators.traits import traits
from reports.records import BlamedNode

_MOST_ELEMENTS = 1 << 24  # of a graph's tensors, each of which the oracle holds several times in float64
_DRAWS, _STEPS, _TIMES_NOISE = 8, 4, 4  # a piece is small, so it can have more and wider draws than a model
_MOST_CUTS = 12
_WRAPPERS = MOVERS | {"QuantizeLinear", "DequantizeLinear", "Cast", "Shape"}


@dataclass(frozen=True)
class Judged:
    piece: Piece
    result: CheckResult
    blamed: BlamedNode | None  # None if the backend is right, and only rounds otherwise or has another reading
    entry: KnownFinding | None = None


def main_node(nodes: Sequence[onnx.NodeProto]) -> onnx.NodeProto:
    """The one that a piece is named after."""
    return next((node for node in reversed(nodes) if node.op_type not in _WRAPPERS), nodes[-1])


def _shorter(case: GraphCase) -> Iterator[Case]:
    """With the fed axes of one size cut."""
    sizes = {size for value in case.fed().values() for size in value.shape if size > 1}
    for size, length in [(n, shorter) for n in sorted(sizes, reverse=True) for shorter in sorted({1, (n + 1) // 2})]:
        proto = onnx.load_model_from_string(case.model or b"")
        del proto.graph.value_info[:]
        for dim in (dim for info in proto.graph.input for dim in info.type.tensor_type.shape.dim):
            if dim.dim_value == size:
                dim.dim_value = length
        cut = {
            name: one[tuple(slice(length if n == size else n) for n in one.shape)] for name, one in case.fed().items()
        }
        yield from_model(proto, {name: np.array(one) for name, one in cut.items()})


def _has_expectation(case: Case) -> bool:
    try:
        checked_evaluation(case)
    except Exception:  # a user's graph can have any op, attribute and type, and the reference is there for those
        return False
    return True


class PieceJudge:
    def __init__(self, reference: Reference, backend: Backend, known: Sequence[KnownFinding], folder: Path) -> None:
        self._reference, self._backend, self._known, self._folder = reference, backend, known, folder
        self._seen: set[Switch] = set()  # diagnoses, which the next piece is likely to have too

    def _hints(self, case: Case) -> Hints:
        of_op = (text for entry in self._known if entry.is_about(case.op) for text in entry.diagnosis)
        return Hints({*self._seen, *named(of_op)}, brief=True)

    def check(self, case: Case) -> CheckResult:
        checker = Checker(self._backend, self._hints)
        self._backend.restart()  # after the pieces of the search
        return isolated(checker, [case], checker.check([case]), has_failed)

    def _as_case(self, piece: Piece, **metadata: str) -> Case:
        proto = self._reference.model.self_contained(piece.proto)
        if metadata or len(proto.graph.node) > 1 or not is_contrib(proto.graph.node[0]):
            onnx.helper.set_model_props(proto, {PATTERN: GRAPH, **metadata})
        return from_model(proto, piece.inputs)

    def _measured(self, piece: Piece) -> Case:
        """Its expected outputs are the reference's, with allowances from its own noise."""
        precision, expected = precision_of(self._backend), list(piece.expected.values())

        def largest(values: Array) -> float:
            return float(np.abs(values).max(where=np.abs(values) < 1e30, initial=0))

        floats = [
            is_float(one.dtype) and floor_of(one.dtype, precision) * largest(one.astype(float)) for one in expected
        ]
        noises = [float(one) for one in floats]
        for run in self._reference.draws(piece.proto, _DRAWS, _STEPS * precision, self._folder / "piece"):
            for n, (value, moved) in enumerate(zip(expected, run(piece.inputs, list(piece.expected)))):
                if getattr(moved, "shape", None) == value.shape and value.dtype.kind not in "Oc":
                    with np.errstate(all="ignore"):
                        noises[n] = max(noises[n], largest(moved.astype(float) - value.astype(float)))
        allowances = [_TIMES_NOISE * noise for noise in noises]
        case = self._as_case(piece, **{ALLOWANCES: " ".join(map(repr, allowances))})
        assert isinstance(case, GraphCase)
        return replace(case, measured=tuple(zip(expected, allowances)))

    def _by_the_oracle(self, piece: Piece) -> CheckResult | None:
        weights = sum(np.prod(tensor.dims) for tensor in piece.proto.graph.initializer)
        size = weights + sum(value.size for value in (*piece.inputs.values(), *piece.expected.values()))
        if size > _MOST_ELEMENTS and not (len(piece.proto.graph.node) == 1 and is_contrib(piece.nodes[0])):
            return None
        try:
            case = self._as_case(piece)
        except ValueError:  # a contrib op that the suite lacks
            return None
        with remembering(case):
            result = self.check(case) if _has_expectation(case) else None
        return result if result and result.verdict != "inconclusive" else None

    def judge(self, piece: Piece) -> Judged:
        result = self._by_the_oracle(piece) or self.check(self._measured(piece))
        if result.verdict in ("pass", "inconclusive"):
            return Judged(piece, result, None)
        self._seen |= {cause.diagnosis for cause in result.causes if cause.diagnosis}
        node = main_node(piece.nodes)
        cause = result.why if result.causes else f"it is refused: {result.why}"
        if getattr(result.case, "measured", ()) and result.verdict == "mismatch":
            cause += " (against ONNX Runtime, since the oracle cannot tell)"
        others = [name_of_node(one) for one in piece.nodes if one is not node]
        blamed = BlamedNode(name_of_node(node), node.op_type, cause, fused_with=others, verdict=result.verdict)
        entry = None
        if result.causes:
            blamed.by = result.causes[0].by
            entry, blamed.resembles = self._entries(result, result.causes[0])
            blamed.known = entry.id if entry else None
        return Judged(piece, result, blamed, entry)

    def _entries(self, result: CheckResult, cause: Cause) -> tuple[KnownFinding | None, list[str]]:
        """A user's graph lacks the traits of a drawn one, so only a diagnosis or a message makes its fault known."""
        case = result.case
        if not isinstance(case, GraphCase):
            return excuse([one for one in self._known if one.is_about(case.op)], cause, traits(case)), []
        ops = {*(node.op_type for node in case.nodes), *result.outcome.execution.split(", ")}
        alike = [
            entry
            for entry in self._known
            if (entry.shows(cause) and cause.by)
            or (any(map(entry.is_about, ops)) and entry.shows(replace(cause, by="")))
        ]
        exact = (one for one in alike if cause.names_a_defect or (cause.kind == "error" and not one.broad))
        if entry := next(exact, None):
            return entry, []
        return None, [one.id for one in alike if one.suite == "fusions" and any(map(one.is_about, ops))]

    def smallest(self, result: CheckResult, is_same: Callable[[CheckResult], bool]) -> CheckResult:
        """A graph on smaller inputs. Its weights stay, and the reference must still run it."""
        tries = 0
        while isinstance(result.case, GraphCase) and not result.case.measured:
            for case in _shorter(result.case):
                with remembering(case):
                    if not _has_expectation(case) or not all(one.value.size for one in evaluate(case).outputs):
                        continue
                    if (tries := tries + 1) > _MOST_CUTS:
                        return result
                    if self._reference.accepts(case) and is_same(smaller := self.check(case)):
                        result = smaller
                        break
            else:
                break
        return result
