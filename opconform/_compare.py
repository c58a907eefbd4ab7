"""`opconform compare` as a function."""

import argparse
import math
import os
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from numbers import Real
from pathlib import Path
from typing import Any, TypeAlias

import onnx

from conformance.compare import run as comparing
from conformance.model_file import open_model, tensors_within
from conformance.options import MODEL_SECONDS
from conformance.output_folder import taken_over
from conformance.scratch import scratch_folder
from generators.errors import InputError
from reports.comparisons import describe_comparisons
from reports.store import ResultsError

AnyPath: TypeAlias = str | os.PathLike[str]
GivenInputs: TypeAlias = Mapping[str, Any] | AnyPath


class Record(dict[str, Any]):
    """An object of `compare --json`, whose keys are attributes too."""

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(f"there is no {name!r}, only {', '.join(self)}")
        return self[name]


class Comparison(Record):
    """A row of `compare --json`. It prints as the command's text."""

    verdict: str  # "fails", "differs", "imprecise", "inconclusive" or "agrees"
    error: float | None
    noise: float | None
    outputs: list[Record]
    worst_input: str
    nodes: list[Record]
    remedies: list[Record]
    exclude: list[str]

    def __init__(self, row: Mapping[str, Any], text: str) -> None:
        super().__init__(row)
        self._text = text

    def __repr__(self) -> str:
        return self._text


def _saved(model: AnyPath | bytes | onnx.ModelProto, argument: str, scratch: Path) -> Path:
    if isinstance(model, str | os.PathLike):
        return Path(model)
    if not isinstance(model, bytes | onnx.ModelProto):
        raise InputError(f"`{argument}` must be a path, a serialized ONNX model or a ModelProto")
    path = scratch / f"{argument}.onnx"
    path.write_bytes(model if isinstance(model, bytes) else model.SerializeToString())
    if any(one.data_location == onnx.TensorProto.EXTERNAL for one in tensors_within(open_model(path).proto.graph)):
        raise InputError(f"`{argument}` keeps weights in other files, so give its path")
    return path


def _listed(inputs: GivenInputs | Sequence[GivenInputs] | None) -> list[Mapping[str, Any] | Path]:
    if inputs is None:
        return []
    given: Sequence[Any] = inputs if isinstance(inputs, list | tuple) else [inputs]
    if not given or not all(isinstance(one, Mapping | str | os.PathLike) for one in given):
        raise InputError("`inputs` must be a dict of arrays by name, a path, or a list of at least one of those")
    return [one if isinstance(one, Mapping) else Path(one) for one in given]


def compare(
    model: AnyPath | bytes | onnx.ModelProto,
    backend: AnyPath = "ort-default",
    inputs: GivenInputs | Sequence[GivenInputs] | None = None,
    original: AnyPath | bytes | onnx.ModelProto | None = None,
    max_error: float | None = None,
    *,
    out: AnyPath | None = None,
) -> Comparison:
    """Judge a whole model on one backend, as `opconform compare` does.

    `backend` is what `--backend` takes. `inputs` is a dict of arrays, a path that `--inputs` takes, or a list of
    those; whatever is not given is made up. `original` is the model from which this one was converted, and becomes
    the reference. `max_error` replaces the limit beyond which the model is imprecise.
    The report and the failing cases are kept only if `out` names a folder for them.

    The result has the keys of a `--json` row as attributes: `assert result.verdict == "agrees", result`.
    """
    if not isinstance(backend, str | os.PathLike):
        raise ValueError("`backend` must be the name of one backend, or the path of an adapter file")
    if max_error is not None and not (isinstance(max_error, Real) and 0 < max_error < math.inf):
        raise ValueError(f"`max_error` must be a number above 0, not {max_error!r}")
    if not isinstance(out, str | os.PathLike | None):
        raise ValueError("`out` must be the path of a folder")
    with scratch_folder() as scratch:
        folder = scratch / "out" if out is None else Path(out)
        try:
            options = argparse.Namespace(
                model=_saved(model, "model", scratch),
                original=None if original is None else _saved(original, "original", scratch),
                backend=[os.fspath(backend)],
                inputs=_listed(inputs),
                dim=None,
                seed=0,
                case_timeout=MODEL_SECONDS,
                max_error=None if max_error is None else float(max_error),
                out=str(folder),
            )
            with taken_over(folder):
                run, notes = comparing.compare(options)
        except (InputError, ResultsError) as error:
            message = str(error).replace("--original", "`original`")
            for argument in ("model", "original"):
                message = message.replace(str(scratch / f"{argument}.onnx"), f"`{argument}`")
            raise ValueError(message) from None
    for note in notes:
        if note.startswith("warning: "):
            warnings.warn(note.removeprefix("warning: "), stacklevel=2)
    (row,) = run.comparisons
    if out is None:
        for node in row.nodes:
            node.case = ""
    return Comparison(asdict(row, dict_factory=Record), describe_comparisons(run, folder))
