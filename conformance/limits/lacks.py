"""Finds, once for a run, the features of models that a backend lacks in every op, and tells which cases have them.

Before the first case, tiny models of standard ops try each feature once. A probe counts only if the same model without
the feature passes. A feature that fails is a `Lack`, and is reported once.
"""

import time
from collections.abc import Sequence

import numpy as np
import onnx

from backends.process import Backend
from conformance.check.compare import identical
from conformance.check.messages import gist
from conformance.check.verdict import CheckResult
from conformance.limits import probes
from conformance.limits.probes import Probe, Question
from generators.case import Case
from generators.dtypes import Array, adapter_dtype, from_adapter, is_float, is_sub_byte, name_of, to_adapter
from reports.records import Lack

_NAMES_IN_PROBES = "x", "y", "rows", "one", "low", "high", "weights"
# A probe hangs if it takes 10 seconds more than 20 times the first probe's time. The limit is relative because some
# runtimes start a compiler for each model.
_LEAST_SECONDS, _TIMES_THE_FIRST = 10, 20


def _difference(got: Sequence[Array], right: Array) -> str:
    if not got:
        return "it returns no output"
    output = from_adapter(got[0], right.dtype)
    if output.shape != right.shape:
        return f"the output has the shape {list(output.shape)}, not {list(right.shape)}"
    if output.dtype != right.dtype:
        return f"the output is {name_of(output.dtype)}, not {name_of(right.dtype)}"
    return "" if identical([output], [right]) else "the output has wrong values"


class Prober:
    def __init__(self, backend: Backend) -> None:
        self._backend, self._timeout = backend, backend.timeout
        self._failures: dict[tuple[bytes, int], Lack | None] = {}

    def failure(self, probe: Probe) -> Lack | None:
        """How the probe fails, as a Lack whose `feature` is still empty, or None if it passes."""
        key = probe.model, len(probe.input_sets)
        if key not in self._failures:
            self._failures[key] = self._tried(probe)
        return self._failures[key]

    def _tried(self, probe: Probe) -> Lack | None:
        feeds = [{name: to_adapter(value) for name, value in inputs.items()} for inputs in probe.input_sets]
        began, outcome = time.monotonic(), self._backend.run(probe.model, feeds, self._timeout)
        if not self._failures:
            self._timeout = _LEAST_SECONDS + _TIMES_THE_FIRST * (time.monotonic() - began)
        if outcome.status != "ran":
            message_gist = gist(outcome.message, names=[*_NAMES_IN_PROBES, probe.op])
            return Lack("", outcome.status, outcome.message, [message_gist])
        wrong = next(filter(None, map(_difference, outcome.outputs, probe.outputs)), "")
        return Lack("", "mismatch", wrong) if wrong else None

    def _takes_bits_for_integers(self, feature: str) -> bool:
        """Whether `feature` is a float type whose raw bits the backend takes for integers.

        Adapters get the floats that NumPy lacks as unsigned integers, and a simple adapter hands them on as they are.
        """
        dtype = next((one for one in probes.dtypes() if name_of(one) == feature), None)
        if dtype is None or not is_float(dtype) or adapter_dtype(dtype) == dtype or is_sub_byte(dtype):
            return False
        probe = probes.to_float32(dtype)
        bits = to_adapter(probe.input_sets[0]["x"])
        outcome = self._backend.run(probe.model, [{"x": bits}], self._timeout)
        return outcome.status == "ran" and identical(outcome.outputs[0], [bits.astype(np.float32)])

    def lacks(self) -> list[Lack]:
        found: dict[str, Lack] = {}
        for question in (question for question in probes.questions() if question.unless not in found):
            if lack := self._answer(question):
                found[lack.feature] = lack
        return list(found.values())

    def _answer(self, question: Question) -> Lack | None:
        feature = question.feature
        if self._takes_bits_for_integers(feature):
            return Lack(feature, "mismatch", "the adapter or the runtime takes the raw bits for integers")
        tried = [self.failure(probe) for probe, control in question.probes if not self.failure(control)]
        failures = [failure for failure in tried if failure]
        # One standard op may well be refused in a type that others take. A wrong result speaks for itself.
        wrong = [failure for failure in failures if failure.verdict == "mismatch"]
        if not wrong and (not failures or len(failures) < len(tried)):
            return None
        first, gists = (wrong or failures)[0], [text for failure in failures for text in failure.gists]
        return Lack(feature, first.verdict, first.message, list(dict.fromkeys(gists)), _is_a_fault(feature, first))


def _is_a_fault(feature: str, failure: Lack) -> bool:
    """Whether a probe's failure is a bug of the runtime, and not just a missing feature.

    A crash, a hang or a wrong result is a bug, with two exceptions where the model was never understood. A compiler
    that needs all sizes ahead of time may take a symbolic size for 0 or 1, and say nothing. And a runtime's Python
    functions may have no way to hand over a type that NumPy lacks.
    """
    if failure.verdict == "mismatch":
        return feature not in (probes.SYMBOLIC_INPUTS, probes.SYMBOLIC_OUTPUTS) and not _travels_as_bits(feature)
    return failure.verdict in ("crash", "timeout")


def _travels_as_bits(feature: str) -> bool:
    return any(name_of(dtype) == feature and adapter_dtype(dtype) != dtype for dtype in probes.dtypes())


def runs_a_plain_op(backend: Backend) -> bool:
    return Prober(backend).failure(probes.plain("Add")) is None


def features_of(case: Case) -> set[str]:
    """The probed features that a case's inputs and node have."""
    inputs = [given for given in case.inputs if given]
    present = {
        probes.SYMBOLIC_INPUTS: not case.has_static_inputs,
        probes.FIXED_BY_OTHERS: not case.has_static_inputs,
        probes.CHANGING_SIZES: not case.has_static_inputs,
        probes.EMPTY_TENSORS: any(not given.value.size for given in inputs),
        probes.SCALARS: bool(inputs) and not inputs[0].value.ndim,
        probes.EMPTY_INPUT_NAMES: len(inputs) < len(case.inputs),
        probes.EMPTY_OUTPUT_NAMES: not all(case.outputs),
    }
    return {feature for feature, is_there in present.items() if is_there} | {name_of(one.value.dtype) for one in inputs}


def features_met(result: CheckResult) -> set[str]:
    """The probed features of the run that decided a result, including those of its outputs."""
    features, outputs = features_of(result.case), result.expected[-1].outputs
    sizes = {tuple(value.shape for value in case.fed().values()) for case in result.cases}
    if len(sizes) == 1:
        features.discard(probes.CHANGING_SIZES)
    declared = onnx.load_model_from_string(result.execution.model).graph.output if result.case.has_static_inputs else ()
    if any(size.dim_param for info in declared for size in info.type.tensor_type.shape.dim):
        features.add(probes.SYMBOLIC_OUTPUTS)
    if any(not output.value.size for output in outputs):
        features.add(probes.EMPTY_TENSORS)
    if any(not output.value.ndim for output in outputs):
        features.add(probes.SCALARS)
    return features | {name_of(output.dtype) for output in outputs}


def is_dtype(feature: str) -> bool:
    return feature in map(name_of, probes.dtypes())
