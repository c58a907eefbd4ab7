"""Generated cases as folders that a runtime can be tested on without opconform."""

from pathlib import Path

import numpy as np
from onnx import numpy_helper

from backends.oracle.core.evaluation import evaluate
from backends.oracle.core.expected import Expected
from conformance.trial import model_of
from generators.case import Case
from generators.drawing import draw_cases
from generators.dtypes import Array
from generators.errors import InputError
from generators.folder import case_files
from reports.store import write_files


def _allowance_around_stored(output: Expected) -> Array:
    """The stored output is itself rounded, so its allowance is that much wider. An open element's is infinite."""
    allowance = np.zeros(output.value.shape)
    if output.allowance is not None:
        with np.errstate(invalid="ignore"):
            rounding = np.abs(output.rounded().astype(np.float64) - output.value)
        allowance = output.allowance + np.where(np.isfinite(rounding), rounding, 0)
    return np.asarray(allowance if output.open is None else np.where(output.open, np.inf, allowance))


def _files(case: Case) -> dict[str, bytes]:
    spec = evaluate(case)
    files = case_files(model_of(case, spec), [case], [[output.rounded() for output in spec.outputs]])
    for n, output in enumerate(spec.outputs):
        tensor = numpy_helper.from_array(_allowance_around_stored(output), output.name)
        files[f"test_data_set_0/allowance_{n}.pb"] = tensor.SerializeToString()
    return files


def export_cases(op: str, seed: int, count: int, out: Path) -> None:
    for number, (_, case) in enumerate(draw_cases(op, seed, count)):
        folder, files = out / f"{op}-{seed}-{number:04}", _files(case)
        for name, content in files.items():  # it may hold a user's recorded outputs by now
            if (folder / name).is_file() and (folder / name).read_bytes() != content:
                raise InputError(f"{folder / name} exists with other content; choose another --out")
        write_files(folder, files)
