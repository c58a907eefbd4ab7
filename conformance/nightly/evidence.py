"""The cases of open regressions. A tolerance regression gets a folder: a case's name holds for one version only."""

from dataclasses import replace
from pathlib import Path

from onnx import numpy_helper

from conformance.case_folders import case_folder
from conformance.run.kept_outputs import file_name, read_kept
from generators.errors import InputError
from reports.changes import Change
from reports.history import History, OpenRegression
from reports.records import Run
from reports.store import case_content, copy_cases, read_run, write_files

FOLDER = "regressions"


def with_evidence(regression: OpenRegression, history: History) -> None:
    """Puts each of its cases into the newest run's folder, from which the site takes them."""
    place = regression.seen.place
    run = history.run if place == history.folder else read_run(place)
    regression.changes = [_with_case(change, regression, run) for change in regression.changes]
    if place != history.folder:
        copy_cases(Run(), place, history.folder, [change.folder for change in regression.changes])


def _with_case(change: Change, regression: OpenRegression, run: Run) -> Change:
    """Of the cases that grew, the worst whose outputs both nights have kept."""
    tonight, against = regression.seen.place, regression.against
    cell = next((one for one in run.cells if (one.op, one.backend) == (change.op, change.backend)), None)
    if change.change != "tolerance regression" or not (cell and against and change.numbered):
        return change
    kept = {
        "before": read_kept(against.place, change.op, against.names.get(change.backend, change.backend)),
        "after": read_kept(tonight, change.op, change.backend),
    }
    names = [run.case_name(cell, number) for number in change.grown]
    name = next((one for one in names if all(one.split(":")[-1] in side for side in kept.values())), change.numbered)
    try:
        with case_folder(Path(name)) as folder:
            files = case_content(folder.parent, folder.name)
    except InputError:  # another version drew it
        return change
    for stem, side in kept.items():
        for (number, n), value in side.get(name.split(":")[-1], {}).items():
            files[f"test_data_set_{number}/{stem}_{n}.pb"] = numpy_helper.from_array(value).SerializeToString()
    saved = f"{FOLDER}/{file_name(change.op, change.backend)}-{tonight.parent.name}"
    write_files(tonight / saved, files)
    return replace(change, saved=saved)
