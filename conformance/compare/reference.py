"""The reference: the oracle, node by node, with each result rounded to its type.

It trades no accuracy, and owes nothing to the backend that is being judged. Only a node that has no formula is left to
ONNX Runtime, on one thread and without its optimiser.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx

from backends.oracle.core.context import Switch
from backends.oracle.core.expected import Expected, OracleError
from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend
from conformance.compare.distance import floor_of, gap
from conformance.compare.layout import is_random
from conformance.compare.parts import case_of, parts
from conformance.model_file import ModelFile
from conformance.models.control_flow import CONTROL_FLOW
from conformance.models.nodes import name_of_node, passed_on
from conformance.models.segments import Shape, run_segment
from conformance.models.walk import Change, Unavailable, Value, Walk
from generators.dtypes import Array, DType, is_float, name_of
from generators.errors import InputError, Invalid

_MOST_CONFIRMED = 1 << 18  # elements of a node's inputs, since onnx's own evaluator loops over them in Python
_LOOSE_PRECISION = 1e-4  # the relative step within which onnx's evaluator has to agree with ONNX Runtime


class Origin(NamedTuple):
    """The node at which a NaN or an infinity comes about."""

    node: onnx.NodeProto
    words: str
    is_overflow: bool


@dataclass
class Log:
    """What a run of the reference has met."""

    types: dict[str, tuple[DType, Shape] | None] = field(default_factory=dict)  # None for a value that is no tensor
    by_ort: list[onnx.NodeProto] = field(default_factory=list)  # the nodes that ONNX Runtime has computed
    unconfirmed: list[onnx.NodeProto] = field(default_factory=list)  # of `by_ort`, those not confirmed by onnx
    unknown: list[onnx.NodeProto] = field(default_factory=list)  # the nodes that nothing could compute
    invalid: str = ""  # why a node cannot be computed by any runtime
    invalid_node: onnx.NodeProto | None = None
    has_choices: bool = False  # some element is random, or open by its op's spec
    origins: dict[str, Origin] = field(default_factory=dict)  # by value


@dataclass(frozen=True)
class Reference:
    model: ModelFile
    ort: Backend
    # Where the spec leaves a choice, the reference can make the one that a backend has made.
    readings: frozenset[Switch] = frozenset()
    draws: Mapping[str, Array] = field(default_factory=dict)  # the outputs of random nodes
    # Gets a node and its inputs, and returns the values on which to compute it, if those are to be other ones.
    operands: Callable[[onnx.NodeProto, Mapping[str, Value]], dict[str, Any]] | None = None

    def run(
        self,
        inputs: Mapping[str, Any],
        outputs: Sequence[str],
        graph: onnx.GraphProto | None = None,
        change: Change = lambda name, value: value,
        *,
        log: Log | None = None,
        other_choices: bool = False,
    ) -> list[Any]:
        """Computes the values `outputs` of the model, or of `graph`. `change` may replace each value on the way.

        With `other_choices`, random and open elements get other values, which shows what depends on them.
        """
        given = {name: Value(change(name, value)) for name, value in inputs.items()}
        visit = _Visitor(self, log, other_choices).visit

        def changed(name: str, value: Any) -> Any:
            if log and not isinstance(value, Unavailable):
                log.types[name] = (value.dtype, value.shape) if isinstance(value, np.ndarray) else None
            return change(name, value)

        return Walk(self.model, graph or self.model.proto.graph, given, visit, self.ort, _computes, changed).run(
            outputs
        )


def _computes(node: onnx.NodeProto) -> bool:
    return node.op_type not in CONTROL_FLOW


def _other(value: Array, where: Array | bool) -> Array:
    """The value with other elements at `where`. Integers move by only one, since they may be indices."""
    moved: Any
    if is_float(value.dtype):
        moved = value + np.random.default_rng(0).standard_normal(value.shape)
    elif value.dtype.kind == "O":
        moved = value + "?"
    else:
        moved = ~value if value.dtype == bool else np.where(value > 0, value - 1, value + 1)
    return np.where(where, np.asarray(moved).astype(value.dtype), value)


class _Visitor:
    def __init__(self, reference: Reference, log: Log | None, other_choices: bool) -> None:
        self._reference, self._other_choices = reference, other_choices
        self._log, self._is_logged = log or Log(), log is not None

    def visit(self, node: onnx.NodeProto, given: Mapping[str, Value]) -> Sequence[Any]:
        values = {name: value.content for name, value in given.items()}
        if problem := next((one for one in values.values() if isinstance(one, Unavailable)), None):
            return [problem] * len(node.output)
        if self._reference.operands:
            values = self._reference.operands(node, given)
        names = [name for name in node.output if name]
        self._overflows = False
        try:
            results = self._by_the_oracle(node, values, names)
        except Exception as error:  # a user's model can have any op, attribute and type
            results = self._by_ort(node, values, names, error)
        if is_random(node):
            results = [self._drawn(name, result) for name, result in zip(names, results)]
        if self._is_logged:
            self._trace(node, values, dict(zip(names, results)))
        return [results[names.index(name)] if name else None for name in node.output]

    def _by_the_oracle(self, node: onnx.NodeProto, values: Mapping[str, Any], names: Sequence[str]) -> list[Array]:
        if not all(isinstance(value, np.ndarray) for value in values.values()):
            raise InputError("the oracle takes tensors only")
        found, reference = [], self._reference
        for part in parts([node], values):
            case = case_of(part, names, reference.model.proto)
            found.append([self._passed_on(one) for one in evaluate(case, reference.readings, values_only=True).outputs])
        return found[0] if part.axis is None else [np.concatenate(pieces, part.axis) for pieces in zip(*found)]

    def _passed_on(self, output: Expected) -> Array:
        value = passed_on(output)
        if self._is_logged and is_float(value.dtype) and not np.isfinite(value).all():
            self._overflows |= bool((np.isfinite(output.value) & ~np.isfinite(value)).any())
        self._log.has_choices |= output.open is not None or output.spare_from is not None
        if self._other_choices and output.open is not None:
            value = _other(value, output.open)
        if self._other_choices and output.spare_from:  # there may be any amount of room
            value = np.concatenate([value, value], output.spare_from[0])
        return value

    def _drawn(self, name: str, value: Any) -> Any:
        own = self._reference.draws.get(name)
        if own is not None and own.shape == getattr(value, "shape", None):
            return own
        self._log.has_choices = True
        return _other(value, True) if self._other_choices and isinstance(value, np.ndarray) else value

    def _by_ort(
        self, node: onnx.NodeProto, values: Mapping[str, Any], names: Sequence[str], refusal: Exception
    ) -> list[Any]:
        reference, subject = self._reference, f"the {node.op_type} node {name_of_node(node)!r}"
        try:
            results = run_segment(reference.ort, reference.model, [node], values, (), names)
        except (RuntimeError, ValueError) as error:
            # NumPy raises these for shapes that do not fit and for indices that are out of range.
            breaks_a_rule = isinstance(refusal, Invalid) or isinstance(refusal.__cause__, ValueError | IndexError)
            if isinstance(refusal, InputError | OracleError) and not breaks_a_rule:
                self._log.unknown.append(node)
            elif not self._log.invalid:
                self._log.invalid = f"{subject} is invalid: {refusal if isinstance(refusal, Invalid) else error}"
                self._log.invalid_node = node
            return [Unavailable(f"{subject} has no formula, and ONNX Runtime does not run it: {error}")] * len(names)
        self._log.by_ort.append(node)
        if self._is_logged and not is_random(node) and not self._is_confirmed(node, values, results):
            self._log.unconfirmed.append(node)
        return results

    def _is_confirmed(self, node: onnx.NodeProto, values: Mapping[str, Any], results: list[Any]) -> bool:
        """Whether the evaluator of the onnx package gives the same, so that ONNX Runtime does not vouch for itself."""
        from onnx.reference import ReferenceEvaluator  # slow to import

        def tensors(some: Sequence[Any]) -> list[Any]:
            return [tensor for one in some for tensor in (one if isinstance(one, list) else [one])]

        if sum(one.size for one in tensors([*values.values()])) > _MOST_CONFIRMED:
            return False
        opsets = {one.domain: one.version for one in self._reference.model.proto.opset_import}
        inputs, outputs = ([onnx.ValueInfoProto(name=one) for one in side if one] for side in (values, node.output))
        try:
            graph = onnx.GraphProto(node=[node], input=inputs, output=outputs)
            theirs = tensors(ReferenceEvaluator(graph, opsets).run(None, dict(values)))  # type: ignore[arg-type]
            pairs = zip(tensors(results), map(np.asarray, theirs), strict=True)
            return all(gap(one, other).relative <= floor_of(one.dtype, _LOOSE_PRECISION) for one, other in pairs)
        except Exception:  # the evaluator lacks the op, or this form of it
            return False

    def _trace(self, node: onnx.NodeProto, values: Mapping[str, Any], results: Mapping[str, Any]) -> None:
        """Follows each NaN and each overflow from the node at which it begins."""

        def has(test: np.ufunc, value: Any) -> bool:
            return isinstance(value, np.ndarray) and is_float(value.dtype) and bool(test(value).any())

        origins = self._log.origins
        for name, result in results.items():
            if not (has(np.isnan, result) or has(np.isinf, result)):
                continue
            if earlier := next((origins[one] for one in values if one in origins), None):
                origins[name] = earlier
            elif self._overflows:
                origins[name] = Origin(node, f"its result is too large for {name_of(result.dtype)}", True)
            elif has(np.isnan, result) and not any(has(np.isnan, value) for value in values.values()):
                origins[name] = Origin(node, "it gives a NaN although its inputs have none", False)
