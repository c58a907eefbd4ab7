"""Saves a case for each open regression.

A name such as `Gelu:0:17` holds for one version of opconform only, and a published report can offer no name for
download. A tolerance regression also gets both nights' outputs, and a script that fails while it stands.
"""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnx import numpy_helper

from backends.kinds import BackendSpec
from backends.oracle.core.expected import Expected
from backends.oracle.driver.evaluation import evaluate
from backends.specs import resolve
from conformance.case_folders import case_folder
from conformance.check.compare import compare_output
from conformance.check.named_readings import readings_named
from conformance.findings.reproducer import repro_files
from conformance.options import RunOptions
from conformance.replay import regression as regression_file
from conformance.run.kept_outputs import file_name, read_kept
from generators.case import Case
from generators.dtypes import Array, from_adapter
from generators.errors import InputError
from generators.folder import read_cases
from generators.graphs.case import GraphCase
from reports.changes import TOLERANCE_REGRESSION, Change, GrownError
from reports.history import History, OpenRegression
from reports.records import Run
from reports.store import case_content, copy_cases, write_files
from reports.text import percent

FOLDER = "regressions"

Outputs = Mapping[tuple[int, int], Array]  # of one case, by the number of the input set and of the output


def with_evidence(regression: OpenRegression, history: History) -> None:
    """Put the regression's cases into the newest run's folder, from which the site takes them."""
    regression.changes = [_with_case(change, regression) for change in regression.changes]
    if (place := regression.seen.place) != history.folder:
        copy_cases(Run(), place, history.folder, [change.folder for change in regression.changes])


def _number(error: GrownError) -> str:
    return error.case.rpartition(":")[2]


def _script(spec: BackendSpec, cases: Sequence[Case], error: GrownError, after: Outputs) -> dict[str, bytes]:
    """A `repro.py` that allows only that share of each element's tolerance up to which the regression is mended."""
    switches = readings_named(error.reading, [cases[0].op], cases)
    expected = [evaluate(case, switches, precision=spec.precision).outputs for case in cases]
    # A run restarts a recurrence from the backend's own outputs and the script cannot, so its tolerances are wider.
    outputs = ((expected[number][n], got) for (number, n), got in after.items())
    use = max((compare_output(one, from_adapter(got, one.dtype)).use for one, got in outputs), default=error.after)
    share = error.max_use * min(use / error.after, 1)

    def narrowed(output: Expected) -> Expected:
        allowance = None if output.allowance is None else share * output.allowance
        return replace(output, allowance=allowance, random_error=None)

    note = (
        f"This is a tolerance regression: the error grew from {percent(error.before, 3)} to "
        f"{percent(error.after, 3)} of the tolerance. This script allows only {percent(share, 3)} of it."
    )
    is_graph = isinstance(cases[0], GraphCase)  # whose backend may be an offline optimiser
    readings = [{error.reading: list(map(narrowed, one))} for one in expected]
    return repro_files(spec, cases, readings, RunOptions.case_timeout, rewrites=is_graph, claimed=True, note=note)


def _of_a_grown_error(
    change: Change, cases: Sequence[Case], kept: Mapping[str, Mapping[str, Outputs]]
) -> dict[str, bytes]:
    error = change.grown[0]
    stated = regression_file.Regression(regression_file.FORMAT, error.before, error.after, error.max_use)
    files = {regression_file.FILE: stated.as_json()}
    for stem, side in kept.items():
        for (number, n), value in side.get(_number(error), {}).items():
            files[f"test_data_set_{number}/{stem}_{n}.pb"] = numpy_helper.from_array(value).SerializeToString()
    with suppress(InputError):  # the backend is no longer configured, so only `replay` can run the case
        files |= _script(resolve(change.spec or change.backend), cases, error, kept["after"].get(_number(error), {}))
    return files


def _with_case(change: Change, regression: OpenRegression) -> Change:
    """The change with a saved case. Of those whose error grew markedly, one with both nights' outputs is preferred."""
    tonight, against = regression.seen.place, regression.against
    if change.folder or not (against and change.numbered):
        return change
    kept = {
        "before": read_kept(against.place, change.op, against.names.get(change.backend, change.backend)),
        "after": read_kept(tonight, change.op, change.backend),
    }
    marked = (one for one in change.grown if one.after > one.max_use)
    if best := next((one for one in marked if all(_number(one) in side for side in kept.values())), None):
        change = replace(change, numbered=best.case, grown=(best, *(one for one in change.grown if one is not best)))
    try:
        with case_folder(Path(change.numbered)) as folder:
            files, cases = case_content(folder.parent, folder.name), read_cases(folder)
    except InputError:  # another version of opconform drew it
        return change
    if change.change == TOLERANCE_REGRESSION and change.grown:
        files |= _of_a_grown_error(change, cases, kept)
    # A report never replaces a case's files, so the folder is named after its content.
    digest = hashlib.sha256(b"".join(content for name, content in sorted(files.items()) if name != "repro.npz"))
    saved = f"{FOLDER}/{file_name(change.op, change.backend)}-{tonight.parent.name}-{digest.hexdigest()[:8]}"
    write_files(tonight / saved, files)
    return replace(change, saved=saved)
