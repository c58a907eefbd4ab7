"""A case on disk, in the ONNX backend-test layout."""

import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from google.protobuf.text_format import ParseError
from onnx import numpy_helper

from generators.case import Case
from generators.documents import read_text
from generators.dtypes import Array
from generators.errors import InputError, Invalid
from generators.graphs.case import ALLOWANCES, GraphCase
from generators.model import fed_inputs, from_model

EARLIER = "earlier"
_TEXT_FORMS = dict.fromkeys((".prototxt", ".textproto", ".txtpb", ".pbtxt"), "textproto") | {".onnxtxt": "onnxtxt"}


def case_files(model: bytes, cases: Sequence[Case], outputs: Sequence[Sequence[Array]]) -> dict[str, bytes]:
    """A case folder's content by relative path. `cases` are the input sets of one model."""
    graph = onnx.load_model_from_string(model).graph
    files = {"model.onnx": model}
    for number, (case, values) in enumerate(zip(cases, outputs, strict=True)):
        fed = case.fed()
        tensors = {
            f"input_{n}": (fed[info.name], info.name)
            for n, info in enumerate(one for one in graph.input if one.name in fed)
        }
        tensors |= {f"output_{n}": (value, info.name) for n, (value, info) in enumerate(zip(values, graph.output))}
        for stem, (value, name) in tensors.items():
            files[f"test_data_set_{number}/{stem}.pb"] = numpy_helper.from_array(value, name).SerializeToString()
    return files


@contextmanager
def _reading(path: Path, what: str) -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise InputError(f"{path} is missing") from None
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except Invalid:
        raise
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (
        DecodeError,
        ParseError,
        onnx.parser.ParseError,
        onnx.checker.ValidationError,
        ValueError,
        TypeError,
        KeyError,
    ) as error:
        raise InputError(f"{path} is damaged or is no {what}: {error}") from None


def _read_named(path: Path) -> tuple[str, Array]:
    with _reading(path, "ONNX tensor"):
        tensor = onnx.load_tensor_from_string(path.read_bytes())
        return tensor.name, numpy_helper.to_array(tensor, str(path.parent))


def read_tensor(path: Path) -> Array:
    return _read_named(path)[1]


def read_tensors(data_set: Path, stem: str, names: Sequence[str]) -> dict[str, Array]:
    """Those that are numbered without a gap: under their own names where `names` has them, and the rest in order."""
    tensors = [_read_named(path) for path in takewhile(Path.exists, (data_set / f"{stem}_{n}.pb" for n in count()))]
    owners = Counter(name for name, _ in tensors if name in names)
    if twice := [name for name, times in owners.items() if times > 1]:
        raise InputError(f"{data_set} has more than one tensor that is called {twice[0]!r}")
    free = iter([*(name for name in names if name not in owners), *(f"{stem} {n}" for n in range(len(tensors)))])
    return {name if name in owners else next(free): value for name, value in tensors}


def data_sets(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("test_data_set_*") if path.is_dir()]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def _read_model(folder: Path) -> tuple[Path, onnx.ModelProto]:
    """`model.onnx`, or else the folder's one model, which may be in text form."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a case folder: {'it is a file' if folder.exists() else 'it does not exist'}")
    path, found = folder / "model.onnx", [one for one in folder.iterdir() if one.suffix in (".onnx", *_TEXT_FORMS)]
    if path not in found and len(found) > 1:
        raise InputError(f"{folder} has {len(found)} models, and none is called model.onnx")
    path = found[0] if len(found) == 1 else path
    with _reading(path, "ONNX model"), warnings.catch_warnings(action="ignore"):  # that a text form is experimental
        if path.suffix in _TEXT_FORMS:
            return path, onnx.load_model_from_string(read_text(path).encode(), _TEXT_FORMS[path.suffix])
        return path, onnx.load_model(path)


def op_in(folder: Path) -> str:
    return next((node.op_type for node in _read_model(folder)[1].graph.node if node.op_type != "Constant"), "")


def _with_measured(case: Case, model: onnx.ModelProto, data_set: Path) -> Case:
    stated = next((entry.value for entry in model.metadata_props if entry.key == ALLOWANCES), "")
    if not (stated and isinstance(case, GraphCase)):
        return case
    outputs = read_tensors(data_set, "output", case.outputs)
    values = (outputs[name] for name in case.outputs)
    return replace(case, measured=tuple(zip(values, map(float, stated.split()), strict=True)))


def read_cases(folder: Path) -> list[Case]:
    """One case for each data set of the folder. All have the same model."""
    path, model = _read_model(folder)
    names = [info.name for info in fed_inputs(model.graph)]
    cases = []
    for data_set in data_sets(folder) or [folder / "test_data_set_0"]:
        # A tensor may also override an initializer that is listed among the inputs.
        feeds = read_tensors(data_set, "input", list(dict.fromkeys([*names, *(one.name for one in model.graph.input)])))
        if lacking := [name for name in names if name not in feeds]:
            raise InputError(f"{data_set / f'input_{len(feeds)}.pb'} is missing, so `{lacking[0]}` has no value")
        with _reading(path, "ONNX model"):
            cases.append(_with_measured(from_model(model, feeds), model, data_set))
    return cases


def read_earlier(folder: Path) -> list[list[Case]]:
    """The models that a case's fault needs to have run before it."""
    return [read_cases(path) for path in sorted(folder.glob(f"{EARLIER}/*/"))]


def read_outputs(folder: Path) -> list[list[Array]]:
    """The stored outputs of each data set, in the graph's order, up to the first that is missing."""
    names = [info.name for info in _read_model(folder)[1].graph.output]
    stored = [read_tensors(data_set, "output", names) for data_set in data_sets(folder)]
    return [[one[name] for name in takewhile(one.__contains__, dict.fromkeys([*names, *one]))] for one in stored]
