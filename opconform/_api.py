"""The functions for single ops, as a thin layer over the pipeline that the commands use."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, TypeAlias
from unittest import SkipTest

import hypothesis
import numpy as np
import onnx
from google.protobuf.message import DecodeError
from hypothesis.strategies import SearchStrategy
from numpy.typing import NDArray

from backends.config import precision_named
from backends.in_process import InProcess
from backends.oracle.driver.evaluation import evaluate
from backends.oracle.driver.validation import checked_evaluation
from backends.process import Backend
from backends.specs import resolve
from conformance.case_folders import allowances_of
from conformance.check.describe import describe_node, describe_worst
from conformance.check.execute import model_of
from conformance.check.isolate import check_alone
from conformance.check.named_readings import readings_named
from conformance.ops import select_ops
from conformance.options import RunOptions
from conformance.replay.replay import RECORDED_SPEC, Recorded
from generators import strategies
from generators.case import Case as Node
from generators.conditions import as_text
from generators.documents import listed
from generators.dtypes import to_adapter
from generators.errors import InputError, Invalid
from generators.model import from_model
from generators.real import forms_of
from generators.recipes import Drawn
from generators.steering import steering
from generators.trait_values import check_condition
from generators.traits import traits
from reports.text import failure_text

Inputs: TypeAlias = Mapping[str, NDArray[Any]]
Load: TypeAlias = Callable[[bytes], Callable[[dict[str, NDArray[Any]]], Sequence[NDArray[Any]]]]

_WORKERS: dict[str, Backend] = {}


@dataclass(frozen=True, eq=False)
class Case:
    """One model with the values of its inputs."""

    _node: Node = field(repr=False)

    @cached_property
    def model(self) -> bytes:
        """The serialized ONNX model."""
        return bytes(model_of(self._node, evaluate(self._node)))

    @cached_property
    def inputs(self) -> dict[str, NDArray[Any]]:
        """The fed inputs by name, as adapters take them: bfloat16 and float8 as their raw bits."""
        return {name: value.copy() for name, value in self._node.feeds().items()}

    @cached_property
    def traits(self) -> dict[str, str]:
        """The facts that `where` can name."""
        return dict(traits(self._node))

    def __repr__(self) -> str:
        return f"<{describe_node(self._node)}>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Or Hypothesis would print the fields."""
        printer.text(repr(self))


@dataclass(frozen=True)
class Judgement:
    verdict: str  # "pass", "mismatch", "inconclusive" or "invalid"
    use: float | None  # the largest error, divided by its allowance
    reading: str | None  # that the outputs match
    cause: str | None  # of a mismatch, or the rule that an invalid model breaks
    loose: bool = False  # a pass under a bound so wide that it proves little


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from None


def _node(model: bytes | onnx.ModelProto, inputs: Inputs) -> Node:
    try:
        proto = model if isinstance(model, onnx.ModelProto) else onnx.load_model_from_string(model)
    except (DecodeError, TypeError):
        raise InputError("`model` must be a serialized ONNX model") from None
    if not isinstance(inputs, Mapping):
        raise InputError("`inputs` must be a dict of arrays by name")
    if unknown := sorted(inputs.keys() - {info.name for info in proto.graph.input}):
        raise InputError(f"the model has no input `{unknown[0]}`")
    node = from_model(proto, {name: np.asarray(value) for name, value in inputs.items()})
    checked_evaluation(node)
    return node


def _trait_value(value: object) -> str:
    return ("no", "yes")[value] if isinstance(value, bool) else str(value)


def cases(
    op: str, where: Mapping[str, object] | None = None, profile: Literal["small", "mixed", "real"] = "small"
) -> SearchStrategy[Case]:
    """A Hypothesis strategy of an op's cases, each with `.model`, `.inputs` and `.traits`.

    `where` gives traits a value, `"not value"` or a list of either; `opconform ops --traits OP` lists them.
    The profile `real` draws nodes of published architectures, and `mixed` a few of them.
    """
    with _plain_errors():
        name, *others = select_ops([str(op)])
        if not isinstance(where or {}, Mapping) or not all(map(listed, (where or {}).values())):
            raise InputError('`where` must give each trait at least one value, such as {"dtype": "float32"}')
        if others:
            raise InputError(f"{op} matches several ops; join their strategies with hypothesis.strategies.one_of")
        if profile not in ("small", "mixed", "real"):
            raise InputError(f"the profile must be small, mixed or real, not {profile!r}")
        if profile == "real" and not forms_of(name):
            raise InputError(f"no published architecture in the suite has {name}")
        conditions = tuple((key, tuple(map(_trait_value, listed(value)))) for key, value in (where or {}).items())
        for condition in conditions:
            check_condition([name], condition)
        if conditions and profile != "real" and steering(name, conditions).out_of_reach:
            raise InputError(f"no case of {name} could be drawn where {as_text(conditions)}")
    has_consumer = "consumer" in dict(conditions)  # else the model has just its one node

    def as_case(drawn: Drawn | None) -> Case:
        if drawn is None:
            hypothesis.reject()
        return Case(replace(drawn[1], consumer=has_consumer and drawn[1].consumer))

    return strategies.cases(name, conditions, profile).map(as_case)


def expected(
    model: bytes | onnx.ModelProto, inputs: Inputs, reading: str | None = None, *, precision: str | None = None
) -> list[tuple[NDArray[Any], NDArray[np.float64]]]:
    """For each output of a single-op model, its right value and the error that each element may have.

    A value has the output's ONNX dtype. An allowance is infinite where the spec leaves the element open.
    `reading` is one of the op's right ways to compute, and `precision` what the runtime computes in, such as
    `"float16"` or `"float16-storage"`.
    """
    with _plain_errors():
        node = _node(model, inputs)
        evaluation = evaluate(node, readings_named(reading, [node.op], [node]), precision=precision_named(precision))
    return [(output.rounded(), allowance) for output, allowance in zip(evaluation.outputs, allowances_of(evaluation))]


def judge(
    model: bytes | onnx.ModelProto, inputs: Inputs, outputs: Sequence[NDArray[Any]], *, precision: str | None = None
) -> Judgement:
    """The verdict on a runtime's outputs, in the graph's order, under each of the op's readings.

    The result has `.verdict`, `.use`, `.reading`, `.cause` and `.loose`.
    """
    with _plain_errors():
        if not isinstance(outputs, list | tuple):
            raise InputError("`outputs` must be a list of arrays, one for each output")
        spec = replace(RECORDED_SPEC, precision=precision_named(precision))
        try:
            node = _node(model, inputs)
        except Invalid as error:
            return Judgement("invalid", None, None, str(error))
    result = check_alone([node], Recorded([to_adapter(np.asarray(output)) for output in outputs], spec))
    return Judgement(result.verdict, result.use, result.reading, result.why or None, result.loose)


def _worker(name: str) -> Backend:
    """It lives as long as the tests, unless its settings or its adapter file change."""
    spec = resolve(name)
    key = repr((spec, spec.adapter.stat().st_mtime_ns))
    return _WORKERS.setdefault(key, Backend(spec, RunOptions.case_timeout))


def assert_conforms(case: Case, backend: str | Load) -> None:
    """Run a case of `cases`, and raise AssertionError with the cause unless the result is right.

    `backend` is what `--backend` takes, or an adapter's `load` function, which runs in this process. Known findings
    excuse nothing. A refused or inconclusive case is no pass: Hypothesis discards it, and another test is skipped.
    """
    __tracebackhide__ = True
    with _plain_errors():
        if not isinstance(case, Case):
            raise InputError("`case` must come from `cases`; `judge` takes any model")
        result = check_alone([case._node], InProcess(backend) if callable(backend) else _worker(str(backend)), False)
    if result.causes:
        worst = [describe_worst(result.comparison)] if result.comparison else []
        why = failure_text(result.verdict, result.why)
        raise AssertionError("\n".join([why, describe_node(result.case), *worst]))
    if result.verdict != "pass":
        if hypothesis.currently_in_test_context():
            hypothesis.event(f"opconform: {result.verdict}")
            hypothesis.reject()
        raise SkipTest(": ".join(filter(None, [result.verdict, result.why])))
