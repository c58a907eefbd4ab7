"""Prepares a case for export, with the outputs that a test of it must expect.

The expected values are the oracle's, under the reading that the backend takes. Where the backend fails or refuses the
case, that is the reading of its passes on other cases.
"""

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from typing import TypeAlias

import numpy as np

from backends.kinds import BackendSpec
from backends.oracle.core.context import Switch
from backends.oracle.core.expected import Expected
from backends.oracle.driver.evaluation import Evaluation, evaluate
from backends.process import Backend
from conformance.case_folders import case_folder, valid_cases
from conformance.check.compare import compare_output
from conformance.check.describe import describe_node
from conformance.check.execute import accepted_readings
from conformance.check.isolate import check_alone
from conformance.check.named_readings import readings_named
from conformance.check.readings import SPEC_READING, Readings
from conformance.check.verdict import CheckResult
from conformance.rules import rule_of
from generators.case import Case
from generators.drawing import draw_cases
from generators.dtypes import Array
from generators.errors import InputError
from generators.graphs.case import GraphCase
from reports.records import installed_version

_MOST_ELEMENTS = 1_000_000  # of the inputs or of the outputs, which become literals
_PROBES = 25  # generated cases that show which reading a backend takes

# By data set and output, the tolerance that a test gives each element. It is infinite for an element that is skipped.
Allowed: TypeAlias = Sequence[Sequence[Array]]


@dataclass(frozen=True)
class Prepared:
    name: str  # of the test; a valid identifier in C++ and Python
    cases: Sequence[Case]  # the data sets of one model
    outputs: Sequence[Sequence[Expected]]  # the expected outputs of each data set
    spec: BackendSpec
    switches: frozenset[Switch]  # the readings under which the outputs are expected
    origin: Sequence[str]  # lines for a comment on where the test comes from; they hold users' text
    failure: str  # how the backend fails or refuses the case today; empty if it passes
    wrong: Mapping[int, Sequence[Array]]  # the backend's outputs, by the data sets on which they are wrong
    rewrites: bool = False  # the backend is an offline optimiser
    own_adapter: str = ""  # the path of the user's adapter file, from the folder of the test

    def notes(self, allowed: Allowed) -> Iterator[str]:
        """What the user must know of a test with these tolerances. Raises InputError if it would compare nothing."""
        pairs = [pair for some, errors in zip(self.outputs, allowed) for pair in zip(some, errors)]
        skipped, count = sum(int(np.isinf(one).sum()) for _, one in pairs), sum(one.size for _, one in pairs)
        if skipped == count > 0:
            raise InputError("the spec leaves all the outputs of this case open, so a test would compare nothing")
        if self.failure:
            yield f"{self.spec.name} does not pass it today ({self.failure})"
        if self.wrong and all(all(map(_admits, self.outputs[n], allowed[n], got)) for n, got in self.wrong.items()):
            yield "warning: this format's tolerance is too coarse to show that fault; export a smaller case"
        if any(compare_output(_under(output, one), output.rounded()).loose for output, one in pairs):
            yield "its tolerance is loose, so the test proves little"
        if skipped:
            why = "the spec leaves them open, or they lie at a rounding tie"
            yield f"{skipped} of its {count} elements are not compared: {why}"


def _under(output: Expected, allowed: Array) -> Expected:
    """The expected output with a test's tolerances in place of the oracle's."""
    if output.allowance is None:
        return output
    return replace(output, allowance=np.where(np.isinf(allowed), 0, allowed), open=np.isinf(allowed), random_error=None)


def _admits(output: Expected, allowed: Array, got: Array) -> bool:
    """Whether a test with these tolerances would pass the output `got`."""
    return got.dtype == output.dtype and not compare_output(_under(output, allowed), got).mismatch


def needs_bound_buffers(case: Case) -> bool:
    """Whether ONNX Runtime's kernel demands that an output is the very buffer of an input, which it updates."""
    if case.op in ("ConvStateReplay", "GatedDeltaNetStateReplay"):
        return True
    has_a_cache_output = any(case.outputs[1:3]) and not isinstance(case, GraphCase)
    return case.op in ("SparseAttention", "PagedAttention", "SparsePagedAttention") and has_a_cache_output


def identifier(source: Path, taken: Collection[str]) -> str:
    """A snake_case name for the test of `source` that is not `taken` yet."""
    words = re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", source.absolute().name)
    base = "_".join(re.findall(r"[a-z0-9]+", words.lower()))[:80].strip("_")
    base = base if base[:1].isalpha() else f"case_{base}".strip("_")
    return next(name for name in (base if n == 1 else f"{base}_{n}" for n in count(1)) if name not in taken)


def _usual_reading(case: Case, expected: Evaluation, backend: Backend) -> frozenset[Switch] | None:
    """The reading to expect for a case that the backend fails or refuses.

    It is the accepted reading that fits most of the backend's passes on other cases of the op, or None if none tells.
    """
    readings = Readings(case, [], expected, accepted_readings(backend, case), backend.spec.precision)
    fits = Counter({comparison.switches: 0 for comparison in (*readings.tight(), *readings.wide())})
    for _, probe in draw_cases(case.op, 0, _PROBES if len(fits) > 1 else 0):
        result = check_alone([probe], backend, thorough=False)
        if result.verdict == "pass" and result.readings and result.expected[0].asked.storage == expected.asked.storage:
            fits.update(switches for switches in list(fits) if not result.readings.comparison(switches).mismatches)
    return fits.most_common(1)[0][0] if fits.total() or len(fits) == 1 else None


def _with_spare_room(output: Expected, shape: tuple[int, ...]) -> Expected:
    """The expected cache in the `shape` that the backend gave.

    Any spare room is right, but a test expects one shape.
    """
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
    return replace(output, value=output.value.take(rows, axis), allowance=allowance, open=is_open, random_error=None)


def _check_size(tensors: Iterable[Array]) -> None:
    if sum(tensor.size for tensor in tensors) > _MOST_ELEMENTS:
        raise InputError(
            f"the case has over {_MOST_ELEMENTS:,} elements, too many for a source file; export a smaller case"
        )


def _reading_of(results: Sequence[CheckResult], backend: Backend) -> frozenset[Switch] | None:
    passes = [result.comparison.switches for result in results if result.comparison and not result.causes]
    return max(passes, key=len) if passes else _usual_reading(results[0].case, results[0].expected[0], backend)


def prepare(source: Path, name: str, backend: Backend, reading: str | None) -> Prepared:
    """Reads a case and evaluates its expected outputs.

    Without a `reading`, the backend runs it to show which it takes.
    """
    with case_folder(source) as folder:
        cases = valid_cases(folder)
    op, spec = cases[0].op, backend.spec
    if rule_of(op).random:
        raise InputError(f"{op} is random, so no outputs can be written down for it")
    _check_size(given.value for case in cases for given in case.inputs if given)
    results = [] if reading else [check_alone([case], backend) for case in cases]
    taken = readings_named(reading, [op], cases) if reading else _reading_of(results, backend)
    switches = taken or frozenset()
    evaluations = [evaluate(case, switches, precision=spec.precision) for case in cases]
    if any(evaluation.asked.has_other_answers for evaluation in evaluations):
        raise InputError(
            "a tie gives this case several right outputs, so a test cannot expect one; export another case"
        )
    outputs = [evaluation.outputs for evaluation in evaluations]
    for number, result in enumerate(results):
        if result.readings and len(result.readings.got) == len(outputs[number]):
            outputs[number] = [
                _with_spare_room(one, got.shape) for one, got in zip(outputs[number], result.readings.got)
            ]
    _check_size(output.value for some in outputs for output in some)

    failure = next((f"{one.verdict}: {one.why}" for one in results if one.causes or one.verdict == "unsupported"), "")
    for why in (one.outcome.stand_in for one in results if one.outcome.stand_in):
        raise InputError(f"a test would fail on ONNX Runtime's kernels, whatever the tool does ({why})")
    if taken is None:
        failure += "; it passes no other case either, so the test expects the spec's reading; --reading names another"
    wrong = {n: one.readings.got for n, one in enumerate(results) if one.causes and one.readings}
    wrong = wrong if all(len(got) == len(outputs[n]) for n, got in wrong.items()) else {}
    readings = Readings(cases[0], [], evaluations[0], {*rule_of(op).accepts, *switches}, spec.precision)
    named = readings.name(readings.comparison(switches))
    is_its_own = not reading and taken is not None and named != SPEC_READING
    origin = [
        f"Written by opconform {installed_version('opconform')} from {source.absolute().name}:",
        describe_node(cases[0]),
        f"The expected values are those of its oracle, under the reading: {named}.",
        *([f"That is the reading of {spec.name} {backend.version}".strip() + "."] if is_its_own else []),
        *([f"The arithmetic is {spec.precision}."] if spec.precision else []),
    ]
    return Prepared(name, cases, outputs, spec, switches, origin, failure, wrong, not reading and backend.rewrites)
