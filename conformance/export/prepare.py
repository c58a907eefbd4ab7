"""A case with the outputs that a test of it must expect."""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path

import numpy as np

from backends.kinds import BackendSpec
from backends.oracle.core.context import Switch
from backends.oracle.core.evaluation import Evaluation, evaluate
from backends.oracle.core.expected import Expected
from backends.process import Backend
from conformance.case_folders import case_folder, valid_cases
from conformance.check.compare import compare
from conformance.check.describe import describe_node
from conformance.check.isolate import check_alone
from conformance.check.named_readings import readings_named
from conformance.check.readings import Readings
from conformance.check.verdict import CheckResult, accepted_readings
from conformance.rules import rule_of
from generators.case import Case
from generators.drawing import draw_cases
from generators.dtypes import Array
from generators.errors import InputError
from reports.records import installed_version

_MOST_ELEMENTS = 1_000_000  # of the inputs or of the outputs, which become literals
_PROBES = 25  # generated cases that show which reading a backend takes


@dataclass(frozen=True)
class Prepared:
    name: str  # an identifier
    cases: Sequence[Case]  # the data sets of one model
    outputs: Sequence[Sequence[Expected]]  # of each
    spec: BackendSpec
    origin: Sequence[str]  # for a comment; it holds users' text
    notes: Sequence[str]  # for the user


def identifier(source: Path, taken: Collection[str]) -> str:
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", source.absolute().name)
    base = "_".join(re.findall(r"[a-z0-9]+", words.lower()))[:80].strip("_")
    base = base if base[:1].isalpha() else f"case_{base}".strip("_")
    return next(name for name in (base if n == 1 else f"{base}_{n}" for n in count(1)) if name not in taken)


def _usual_reading(case: Case, expected: Evaluation, backend: Backend) -> frozenset[Switch]:
    """For a case that the backend fails or refuses: of its right readings, the one that fits most other passes."""
    readings = Readings(case, [], expected, accepted_readings(backend, case), backend.spec.precision)
    fits = Counter({comparison.switches: 0 for comparison in (*readings.tight(), *readings.wide())})
    for _, probe in draw_cases(case.op, 0, _PROBES if len(fits) > 1 else 0):
        result = check_alone([probe], backend, thorough=False)
        if result.verdict == "pass" and result.readings and result.expected[0].asked.storage == expected.asked.storage:
            fits.update(switches for switches in list(fits) if not result.readings.comparison(switches).mismatches)
    return fits.most_common(1)[0][0]


def _with_spare_room(output: Expected, shape: tuple[int, ...]) -> Expected:
    """A cache may have any amount of it, but a test expects one shape."""
    if (
        output.spare_from is None
        or len(shape) != output.value.ndim
        or shape[output.spare_from[0]] < output.spare_from[1]
    ):
        return output
    axis, needed = output.spare_from
    rows = np.minimum(np.arange(shape[axis]), output.value.shape[axis] - 1)
    is_open = np.broadcast_to(False if output.open is None else output.open, output.value.shape).take(rows, axis)
    is_open.swapaxes(0, axis)[needed:] = True
    allowance = None if output.allowance is None else output.allowance.take(rows, axis)
    return replace(output, value=output.value.take(rows, axis), allowance=allowance, open=is_open, noise=None)


def _check_size(tensors: Iterable[Array]) -> None:
    if sum(tensor.size for tensor in tensors) > _MOST_ELEMENTS:
        raise InputError(f"it has over {_MOST_ELEMENTS:,} elements, too many for a source file; take a smaller case")


def _reading_of(results: Sequence[CheckResult], backend: Backend) -> frozenset[Switch]:
    passes = [result.comparison.switches for result in results if result.comparison and not result.causes]
    return max(passes, key=len) if passes else _usual_reading(results[0].case, results[0].expected[0], backend)


def prepare(source: Path, name: str, backend: Backend, reading: str | None) -> Prepared:
    """Without a `reading`, the backend runs the case, to tell its own."""
    with case_folder(source) as folder:
        cases = valid_cases(folder)
    op, spec, notes = cases[0].op, backend.spec, []
    if rule_of(op).random:
        raise InputError(f"{op} is random, so no outputs can be written down for it")
    _check_size(given.value for case in cases for given in case.inputs if given)
    results = [] if reading else [check_alone([case], backend) for case in cases]
    switches = readings_named(reading, [op], cases) if reading else _reading_of(results, backend)
    evaluations = [evaluate(case, switches, precision=spec.precision) for case in cases]
    outputs = [evaluation.outputs for evaluation in evaluations]
    for number, result in enumerate(results):
        if result.readings and len(result.readings.got) == len(outputs[number]):
            outputs[number] = [
                _with_spare_room(one, got.shape) for one, got in zip(outputs[number], result.readings.got)
            ]
    _check_size(output.value for some in outputs for output in some)

    if failed := next((result for result in results if result.causes or result.verdict == "unsupported"), None):
        notes.append(f"{spec.name} does not pass it today ({failed.verdict}: {failed.why})")
    if any(one.loose for some in outputs for one in compare(some, [output.rounded() for output in some])):
        notes.append("its bound is loose, so the test proves little")
    readings = Readings(cases[0], [], evaluations[0], {*rule_of(op).accepts, *switches}, spec.precision)
    named = readings.name(readings.comparison(switches))
    origin = [
        f"Written by opconform {installed_version('opconform')} from {source.absolute().name}:",
        describe_node(cases[0]),
        f"The expected values are those of its oracle, under the reading: {named}.",
        *([] if reading else [f"That is the reading of {spec.name} {backend.version}."]),
        *([f"The arithmetic is {spec.precision}."] if spec.precision else []),
    ]
    return Prepared(name, cases, outputs, spec, origin, notes)
