"""Reads and writes cases as folders.

Wherever a command takes a case folder, it also takes a report's archive of one, or a name.

`Gelu:0:17` is case 17 of seed 0, counted from 0, and
`Gelu:0:real2` is that seed's third real case. A case that was steered has its choices in its name. `Gelu:0:real2~7` is
a smaller version of `real2`, which a slow backend got in its place.
"""

import re
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from onnx import numpy_helper

from backends.oracle.core.context import Switch
from backends.oracle.core.expected import Expected
from backends.oracle.driver.evaluation import Evaluation, evaluate
from backends.oracle.driver.validation import checked_evaluation
from conformance.check.execute import model_of
from conformance.check.verdict import CheckResult
from conformance.ops import select_ops
from generators.case import Case
from generators.drawing import draw_named
from generators.dtypes import Array
from generators.errors import InputError, Invalid
from generators.folder import case_files, read_cases
from generators.recipes import Drawn, input_sets
from reports.records import installed_version
from reports.store import write_files

_MOST_UNPACKED = 4 << 30  # bytes; the largest nodes that are drawn take a few hundred megabytes


def plain_case(cases: Sequence[Case], expected: Sequence[Evaluation], model: bytes = b"") -> dict[str, bytes]:
    """The files of a case folder, by their paths: the model, its inputs, and the expected outputs."""
    outputs = [[output.rounded() for output in one.outputs] for one in expected]
    return case_files(model or model_of(cases[0], *expected), cases, outputs)


def saved_case(result: CheckResult) -> dict[str, bytes]:
    """The files of a result's case folder. The model is the very one that ran, as declared for all its input sets."""
    return plain_case(result.cases, result.expected, result.execution.model)


def allowance_around_stored(output: Expected) -> Array:
    """Each element's tolerance around the stored output, which is wider by that output's own rounding.

    The tolerance of an element that the spec leaves open is infinite.
    """
    allowance = np.zeros(output.value.shape)
    if output.allowance is not None:
        with np.errstate(invalid="ignore"):
            rounding = np.abs(output.rounded().astype(np.float64) - output.value)
        allowance = output.allowance + np.where(np.isfinite(rounding), rounding, 0)
    return np.asarray(allowance if output.open is None else np.where(output.open, np.inf, allowance))


def allowances_of(evaluation: Evaluation) -> list[Array]:
    """The tolerances around all stored outputs. They are infinite where a random draw or a tie allows other outputs."""
    if evaluation.asked.has_other_answers:
        return [np.full(output.value.shape, np.inf) for output in evaluation.outputs]
    return [allowance_around_stored(output) for output in evaluation.outputs]


def _files(case: Case, expected: Evaluation) -> dict[str, bytes]:
    files = plain_case([case], [expected])
    for n, (output, allowance) in enumerate(zip(expected.outputs, allowances_of(expected))):
        tensor = numpy_helper.from_array(allowance, output.name)
        files[f"test_data_set_0/allowance_{n}.pb"] = tensor.SerializeToString()
    return files


def check_unchanged(folder: Path, files: Mapping[str, bytes]) -> None:
    """Raises InputError if one of the `files` exists with other content, which may be a user's recorded outputs."""
    for name, content in files.items():
        if (folder / name).is_file() and (folder / name).read_bytes() != content:
            raise InputError(f"{folder / name} exists with other content; choose another --out")


def write_cases(drawn: Iterable[Drawn], seed: int, readings: frozenset[Switch], out: Path) -> tuple[int, int]:
    """Writes a folder for each case. Returns how many were written, and how many of them have other right answers."""
    written = undecided = 0
    for _, case in drawn:
        expected = evaluate(case, readings)
        undecided += expected.asked.has_other_answers
        folder, files = out / f"{case.op}-{seed}-{written:04}", _files(case, expected)
        check_unchanged(folder, files)
        write_files(folder, files)
        written += 1
    return written, undecided


def valid_cases(folder: Path) -> list[Case]:
    """A folder's cases, once they are seen to obey their op's rules."""
    cases = read_cases(folder)
    try:
        for case in cases:
            checked_evaluation(case)
    except Invalid:
        raise
    except InputError as error:
        raise InputError(f"{folder}: {error}") from None
    return cases


def named_case(name: Path) -> Drawn | None:
    """Draws the case with a name such as `Gelu:0:17`. None if `name` is not of that form, or is an existing path."""
    numbered = re.fullmatch(r"(\w+):(-?\d+):((?:(?:real|graph|further)?\d+|c[\w-]{6,})(?:~\d+)*)(?:@(.+))?", str(name))
    if not numbered or name.exists():
        return None
    if numbered[4] not in (None, installed_version("opconform")):
        raise InputError(
            f"{name} is a case that opconform {numbered[4]} draws, but this is {installed_version('opconform')}; "
            f"install {numbered[4]} to replay {str(name).partition('@')[0]}"
        )
    (op,) = select_ops([numbered[1]], with_graphs=True)
    return draw_named(op, int(numbered[2]), numbered[3])


def _unpacked(archive: Path, target: Path) -> Path:
    """Unpack a case as a report offers it for download, and return its folder."""
    try:
        with zipfile.ZipFile(archive) as file:
            if sum(member.file_size for member in file.infolist()) > _MOST_UNPACKED:
                raise InputError(f"{archive} holds over {_MOST_UNPACKED >> 30} GB; unpack it, and name the folder")
            file.extractall(target)  # which keeps every member within the target, and makes no link
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"cannot unpack {archive}: {error}") from None
    models = [*target.glob("model.onnx")] or [*target.glob("*/model.onnx")]
    if len(models) != 1:
        raise InputError(f"{archive} must hold one case folder with a model.onnx, and it has {len(models)}")
    return models[0].parent


@contextmanager
def case_folder(name: Path) -> Iterator[Path]:
    """The folder of a case: `name` itself, or a temporary folder if it names an archive or a drawn case."""
    if name.suffix.lower() == ".zip" and name.is_file():
        with tempfile.TemporaryDirectory() as scratch:
            yield _unpacked(name, Path(scratch))
        return
    if (drawn := named_case(name)) is None:
        yield name
        return
    cases, expected = input_sets(*drawn), list[Evaluation]()
    for number, case in enumerate(cases):
        cases[number] = case.after([output.rounded() for output in expected[-1].outputs]) if expected else case
        expected.append(evaluate(cases[number]))
    with tempfile.TemporaryDirectory() as scratch:
        write_files(Path(scratch), plain_case(cases, expected))
        yield Path(scratch)
