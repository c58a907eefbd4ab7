"""Says who is right on a piece where a backend parts from the reference, and writes a fault up."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from backends.oracle.core.context import Switch, named
from backends.oracle.core.evaluation import evaluate, remembering
from backends.oracle.core.validity import checked_evaluation
from backends.oracle.graphs.fused import MOVERS
from backends.process import Backend, Outcome
from conformance.check.causes import Cause
from conformance.check.compare import BEYOND
from conformance.check.diagnose import Hints
from conformance.check.isolate import has_failed, isolated
from conformance.check.verdict import Checker, CheckResult
from conformance.compare.cuts import Piece
from conformance.compare.distance import distance, floor_of, largest_difference, precision_of
from conformance.compare.reference import Reference
from conformance.known.entries import KnownFinding, matching
from conformance.known.graphs import identifies, is_triggered_by, was_drafted_from, witness_has
from conformance.model_file import is_contrib
from conformance.models.nodes import name_of_node
from conformance.triage.classify import classified
from conformance.triage.witnesses import Witnesses
from generators.case import Case
from generators.dtypes import Array, from_adapter, is_float
from generators.graphs.case import ALLOWANCES, GRAPH, PATTERN, GraphCase
from generators.model import from_model
from generators.traits import traits
from reports.records import BlamedNode

_MOST_ELEMENTS = 10**7
_DRAWS, _STEPS, _TIMES_NOISE = 8, 4, 4  # a piece is small, so it can have more and wider draws than a model
_MOST_CUTS = 12
_WRAPPERS = MOVERS | {"QuantizeLinear", "DequantizeLinear", "Cast", "Shape"}


@dataclass(frozen=True)
class Fault:
    node: BlamedNode
    result: CheckResult
    entry: KnownFinding | None


@dataclass(frozen=True)
class Judged:
    piece: Piece
    got: list[Array]
    reading: str | None = None
    fault: Fault | None = None  # None if the backend is right, and only rounds otherwise or has another reading


def _is_too_large(piece: Piece) -> bool:
    """For the oracle, which holds each tensor several times in float64, and a convolution's input once for each tap."""
    graph = piece.proto.graph
    if len(graph.node) == 1 and is_contrib(graph.node[0]):  # whose formulas take their weights in parts
        return False
    kernels = (one.ints for node in graph.node for one in node.attribute if one.name == "kernel_shape")
    taps = max(map(math.prod, kernels), default=1)
    fed, made = (sum(value.size for value in side.values()) for side in (piece.inputs, piece.expected))
    weights = sum(math.prod(tensor.dims) for tensor in graph.initializer)
    return weights + max(taps, 2) * fed + (2 + len(piece.nodes)) * made > _MOST_ELEMENTS


def _largest(value: Array) -> float:
    return largest_difference(value, np.zeros_like(value))


def _difference(expected: Array, got: Array) -> float:
    """Truth values can differ only by 1, so for them it is the number that do."""
    return float(np.count_nonzero(expected != got)) if expected.dtype == bool else largest_difference(expected, got)


def _error(expected: Array, got: Array) -> float:
    """Infinite where a NaN, an infinity or a text is another."""
    far = distance(expected, got)
    return math.inf if far == BEYOND or (far and got.dtype.kind in "Oc") else far and _difference(expected, got)


def _is_within(expected: Array, error: float, allowance: float) -> bool:
    """Where rounding moves an element about as far as the largest, as in a quotient by nearly 0, all can come."""
    return error <= allowance or (expected.dtype != bool and allowance > 0 and allowance >= _largest(expected))


def main_node(nodes: Sequence[onnx.NodeProto]) -> onnx.NodeProto:
    """The one that a piece is named after."""
    return next((node for node in reversed(nodes) if node.op_type not in _WRAPPERS), nodes[-1])


def _computing_ops(case: GraphCase) -> list[str]:
    ops = [node.op_type for node in case.nodes]
    return [op for op in ops if op not in _WRAPPERS] or ops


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
        self._witnesses = Witnesses(backend, known)
        self._seen: dict[str, set[Switch]] = defaultdict(set)  # by op, the diagnoses that its next node may have too

    def _hints(self, case: Case) -> Hints:
        """A likely diagnosis may fit within a loose bound, so only those of entries that the case triggers are."""
        if isinstance(case, GraphCase):
            entries, seen = [entry for entry in self._known if is_triggered_by(entry, case)], set[Switch]()
        else:
            found, seen = traits(case), self._seen[case.op]
            entries = [entry for entry in self._known if entry.is_about(case.op) and entry.covers(found)]
        return Hints({*seen, *named(text for entry in entries for text in entry.diagnosis)}, brief=True)

    def check(self, case: Case) -> CheckResult:
        checker = Checker(self._backend, self._hints)
        self._backend.restart()  # after the pieces of the search
        return isolated(checker, [case], checker.check([case]), has_failed)

    def _as_case(self, piece: Piece, **metadata: str) -> Case:
        proto = self._reference.model.self_contained(piece.proto)
        if metadata or len(proto.graph.node) > 1 or not is_contrib(proto.graph.node[0]):
            onnx.helper.set_model_props(proto, {PATTERN: GRAPH, **metadata})
        return from_model(proto, piece.inputs)

    def _allowances(self, piece: Piece) -> Iterator[list[float]]:
        """For each output, from the piece's own noise. They grow with each draw."""
        precision, expected = precision_of(self._backend), list(piece.expected.values())
        noises = [floor_of(one.dtype, precision) * _largest(one) if is_float(one.dtype) else 0.0 for one in expected]
        yield [_TIMES_NOISE * noise for noise in noises]
        for run in self._reference.draws(piece.proto, _DRAWS, _STEPS * precision, self._folder / "piece"):
            for n, (value, moved) in enumerate(zip(expected, run(piece.inputs, list(piece.expected)))):
                if getattr(moved, "shape", None) == value.shape and value.dtype.kind not in "Oc":
                    noises[n] = max(noises[n], _difference(value, moved))
            yield [_TIMES_NOISE * noise for noise in noises]

    def _by_the_reference(self, piece: Piece, got: Sequence[Array]) -> CheckResult | None:
        """None if what the backend gave is within the noise."""
        expected = list(piece.expected.values())
        is_alike = [(one.shape, one.dtype) for one in expected] == [(one.shape, one.dtype) for one in got]
        errors = [_error(*pair) for pair in zip(expected, got)] if is_alike else []
        for allowances in self._allowances(piece):
            if is_alike and all(map(_is_within, expected, errors, allowances)):
                return None
        for n, (value, error) in enumerate(zip(expected, errors)):  # a case has an allowance for each element
            allowances[n] = float(error <= allowances[n]) if value.dtype == bool else allowances[n]
        case = self._as_case(piece, **{ALLOWANCES: " ".join(map(repr, allowances))})
        assert isinstance(case, GraphCase)
        return self.check(replace(case, measured=tuple(zip(expected, allowances))))

    def _by_the_oracle(self, piece: Piece) -> CheckResult | None:
        if _is_too_large(piece):
            return None
        try:
            case = self._as_case(piece)
        except ValueError:  # a contrib op that the suite lacks
            return None
        with remembering(case):
            result = self.check(case) if _has_expectation(case) else None
        return result if result and result.verdict != "inconclusive" else None

    def judge(self, piece: Piece, outcome: Outcome) -> Judged:
        """`outcome` is how the backend ran it."""
        got = [
            from_adapter(one, right.dtype)
            for run in outcome.outputs
            for one, right in zip(run, piece.expected.values())
        ]
        result = self._by_the_oracle(piece) or self._by_the_reference(piece, got)
        got = list(result.readings.got) if result and result.readings else got
        if result is None or result.verdict in ("pass", "inconclusive"):
            return Judged(piece, got, reading=result.reading if result else None)
        self._seen[result.case.op] |= {cause.diagnosis for cause in result.causes if cause.diagnosis}
        node = main_node(piece.nodes)
        cause = result.why if result.causes else f"it is refused: {result.why}"
        if getattr(result.case, "measured", ()) and result.verdict == "mismatch":
            cause += " (against ONNX Runtime, since the oracle cannot tell)"
        others = [name_of_node(one) for one in piece.nodes if one is not node]
        blamed = BlamedNode(name_of_node(node), node.op_type, cause, fused_with=others, verdict=result.verdict)
        entry = None
        if result.causes:
            blamed.by = result.causes[0].by
            found = classified(result, self._backend, partial(self._entries, result.case))
            result, entry = found.result, None if found.new else found.excuses[result.causes[0]]
            if entry:
                blamed.known, blamed.accepted = entry.id, not any(one.built_in for one in found.known)
            else:
                blamed.resembles = self._look_alikes(result.case, result.causes[0])
        return Judged(piece, got, fault=Fault(blamed, result, entry))

    def _entries(self, case: Case, cause: Cause) -> list[KnownFinding]:
        """The known findings whose trigger and symptom match. A look-alike is not enough to name one."""
        if not isinstance(case, GraphCase):
            of_op = (entry for entry in self._witnesses.of(case.op).known if entry.suite == "ops")
            return matching(of_op, cause, traits(case))

        def is_its_fault(entry: KnownFinding) -> bool:
            if was_drafted_from(entry, case):
                return entry.shows(cause)
            if is_triggered_by(entry, case):
                return identifies(entry, replace(cause, by=""))
            # One pass can take a pattern in several spellings, so it ties the two graphs as well as their ops do.
            is_alike = bool(cause.by) or witness_has(entry, _computing_ops(case))
            return is_alike and identifies(entry, cause) and self._witnesses.reproduces(entry, cause)

        return [entry for entry in self._known if is_its_fault(entry)]

    def _look_alikes(self, case: Case, cause: Cause) -> list[str]:
        """The entries whose witness has the graph's ops, and fails by the same pass with the same symptom."""
        if not isinstance(case, GraphCase) or not cause.by:
            return []
        return [one.id for one in self._known if one.shows(cause) and witness_has(one, _computing_ops(case))]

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
