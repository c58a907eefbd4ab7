"""One case of the corpus: a model of static shapes, and for each accepted reading its outputs with a flat tolerance.

Each `atol` and `rtol` is the tightest pair that admits every result within the derived tolerance of each element. No
runtime's output goes into it.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property

import ml_dtypes
import numpy as np
import onnx

from backends.adapters._ort_caches import nodes_of, shared_buffers
from backends.oracle.core.expected import Expected
from backends.oracle.core.narrowing import FLOAT16_STEPS
from backends.oracle.driver.evaluation import Evaluation, evaluate
from conformance.case_folders import allowance_around_stored
from conformance.check.execute import model_of
from conformance.check.readings import SPEC_READING, Readings
from conformance.replay.atol_rtol import Flat, flat_tolerance
from conformance.rules import rule_of
from generators.case import Case
from generators.dtypes import Array, is_float
from generators.folder import case_files
from generators.model import from_model

_DATA_SET = "test_data_set_0/"


class Unfit(Exception):
    """`allclose` cannot judge this case. The message says why."""


@dataclass(frozen=True, eq=False)
class Answer:
    """The right outputs under one reading."""

    evaluation: Evaluation

    @cached_property
    def outputs(self) -> list[Array]:
        return [output.rounded() for output in self.evaluation.outputs]

    @cached_property
    def flat(self) -> Flat:
        return flat_tolerance([(self.evaluation.outputs, self.evaluation.outputs)])

    def accepts(self, got: Sequence[Array]) -> bool:
        return len(got) == len(self.outputs) and all(map(self._is_close, got, self.outputs))

    def _is_close(self, got: Array, right: Array) -> bool:
        if (got.shape, got.dtype) != (right.shape, right.dtype):
            return False
        if not is_float(right.dtype):
            return np.array_equal(got, right)
        return np.allclose(got.astype(float), right.astype(float), self.flat.rtol, self.flat.atol)

    def includes(self, other: "Answer") -> bool:
        """Whether this answer accepts each result that is right under the `other` reading."""
        for theirs, stored, ours in zip(other.evaluation.outputs, other.outputs, self.outputs):
            if not is_float(ours.dtype):
                if not np.array_equal(ours, stored):
                    return False
                continue
            with np.errstate(invalid="ignore"):  # the distance between two infinities is NaN
                distance = np.where(stored == ours, 0, np.abs(stored.astype(float) - ours.astype(float)))
            size = np.abs(np.nan_to_num(ours.astype(float), posinf=0, neginf=0))
            if not np.all(distance + allowance_around_stored(theirs) <= self.flat.atol + self.flat.rtol * size):
                return False
        return True


def _flaw(output: Expected, under_the_spec: Expected) -> str:
    """Why `allclose` cannot judge an output, if it cannot."""
    if (output.value.shape, output.dtype) != (under_the_spec.value.shape, under_the_spec.dtype):
        return "its shape or type depends on the reading"
    if output.open is not None and output.open.any():
        return "the spec leaves some of its elements open"
    if output.allowance is None:
        return ""
    if not is_float(output.dtype):  # onnx_test_runner, like most harnesses, compares integers exactly
        return "it lies at a tie of a rounding" if output.allowance.any() else ""
    if np.isnan(output.value).any():
        return "it holds NaN"
    reach = (np.abs(output.value) + output.allowance)[np.isfinite(output.value)]
    return "" if np.all(reach <= float(ml_dtypes.finfo(output.dtype).max)) else "it may overflow"


def _other_readings(case: Case, spec: Evaluation) -> Iterator[tuple[str, Evaluation]]:
    """The evaluation under each accepted reading but the spec's own, with a name for its folder.

    A runtime that expands an op into float16 steps is right too, and many do.
    """
    readings = Readings(case, [], spec, {*rule_of(case.op).accepts, FLOAT16_STEPS})
    for comparison in (*readings.tight(), *readings.wide()):
        names = sorted(re.sub(r"[^a-z0-9]+", "-", switch.text.lower()).strip("-") for switch in comparison.switches)
        if names:
            yield "+".join(names), comparison.evaluation


def _static(case: Case, spec: Evaluation, kept: Sequence[int]) -> Case:
    """The case with its shapes declared in full, and only the `kept` graph outputs.

    The node still has all its outputs.
    """
    model, fed = onnx.load_model_from_string(model_of(case, spec)), case.fed()
    graph = model.graph
    shapes = {name: value.shape for name, value in fed.items()}
    shapes |= {info.name: output.value.shape for info, output in zip(graph.output, spec.outputs)}
    for info in (one for one in (*graph.input, *graph.output) if one.name in shapes):
        declared = getattr(info.type, str(info.type.WhichOneof("value"))).shape
        declared.CopyFrom(onnx.TensorShapeProto(dim=[{"dim_value": size} for size in shapes[info.name]]))
    for number in sorted(set(range(len(graph.output))) - set(kept), reverse=True):
        graph.value_info.append(graph.output.pop(number))  # ONNX Runtime cannot infer the type of every output
    return from_model(model, fed)


class CorpusCase:
    def __init__(self, case: Case) -> None:
        """Raises Unfit if `allclose` cannot judge the first output.

        A later output that it cannot judge, such as a cache with spare room, is only left out of the graph's outputs.
        """
        spec = evaluate(case)
        evaluations = {SPEC_READING: spec, **dict(_other_readings(case, spec))}
        if any(one.asked.has_other_answers or one.asked.undefined for one in evaluations.values()):
            raise Unfit("it has many right answers")
        flaws = [
            max(_flaw(one.outputs[number], output) for one in evaluations.values())
            for number, output in enumerate(spec.outputs)
        ]
        if flaws[0]:
            raise Unfit(f"`{spec.outputs[0].name}` cannot be judged: {flaws[0]}")
        kept = [number for number, flaw in enumerate(flaws) if not flaw]
        self.case = _static(case, spec, kept)
        assert self.case.model and self.case.graph_outputs
        self.in_place = shared_buffers(nodes_of(self.case.model))
        if self.in_place.keys() - set(self.case.graph_outputs):
            raise Unfit("a cache that is updated in place has to be an output, but cannot be judged")
        self.switches = {switch for one in evaluations.values() for switch in one.asked.switches}
        self.answers: dict[str, Answer] = {}
        for name, evaluation in evaluations.items():
            answer = Answer(replace(evaluation, outputs=[evaluation.outputs[number] for number in kept]))
            if not any(earlier.includes(answer) for earlier in self.answers.values()):
                self.answers[name] = answer

    @property
    def spec(self) -> Answer:
        return self.answers[SPEC_READING]

    def reading_of(self, got: Sequence[Array]) -> str | None:
        """The name of the first reading that accepts these outputs, or None if none does."""
        return next((name for name, answer in self.answers.items() if answer.accepts(got)), None)

    @cached_property
    def files(self) -> dict[str, bytes]:
        assert self.case.model
        files: dict[str, bytes] = {}
        for name, answer in self.answers.items():
            stored = case_files(self.case.model, [self.case], [answer.outputs])
            # ONNX's Python runner reads the first of these, and ONNX Runtime's onnx_test_runner the second.
            tolerances = {
                "data.json": json.dumps(asdict(answer.flat)) + "\n",
                "config.txt": f"per_sample_tolerance: {answer.flat.atol}\n"
                f"relative_per_sample_tolerance: {answer.flat.rtol}\n",
            }
            if name != SPEC_READING:
                stored = {path.removeprefix(_DATA_SET): data for path, data in stored.items() if "/output_" in path}
            stored |= {path: text.encode() for path, text in tolerances.items()}
            folder = "" if name == SPEC_READING else f"readings/{name}/"
            files |= {folder + path: data for path, data in stored.items()}
        return files

    @cached_property
    def id(self) -> str:
        """The op's name with a hash of the model and its inputs. The outputs' last bits depend on the processor."""
        given = (data for path, data in self.files.items() if path.startswith(("model", f"{_DATA_SET}input_")))
        return f"{self.case.op}-{hashlib.sha256(b''.join(given)).hexdigest()[:10]}"
