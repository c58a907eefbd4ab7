"""A case on disk, in the ONNX backend-test layout."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import onnx
from google.protobuf.message import DecodeError
from onnx import numpy_helper

from generators.case import Case
from generators.dtypes import Array
from generators.errors import InputError
from generators.model import fed_inputs, from_model


def case_files(model: bytes, cases: Sequence[Case], outputs: Sequence[Sequence[Array]]) -> dict[str, bytes]:
    """A case folder's content by relative path. `cases` are the input sets of one model."""
    graph = onnx.load_model_from_string(model).graph
    files = {"model.onnx": model}
    for number, (case, values) in enumerate(zip(cases, outputs, strict=True)):
        fed = case.fed()
        tensors = {f"input_{n}": (fed[info.name], info.name) for n, info in enumerate(fed_inputs(graph))}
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
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    except (DecodeError, onnx.checker.ValidationError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is damaged or is no {what}: {error}") from None


def read_tensor(path: Path) -> Array:
    with _reading(path, "ONNX tensor"):
        return numpy_helper.to_array(onnx.load_tensor_from_string(path.read_bytes()), str(path.parent))


def data_sets(folder: Path) -> list[Path]:
    found = [path for path in folder.glob("test_data_set_*") if path.is_dir()]
    return sorted(found, key=lambda path: (len(path.name), path.name))


def read_cases(folder: Path) -> list[Case]:
    """One case for each data set of the folder. All have the same model."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a case folder: {'it is a file' if folder.exists() else 'it does not exist'}")
    model_path = folder / "model.onnx"
    with _reading(model_path, "ONNX model"):
        model = onnx.load_model(model_path)
    names = [info.name for info in fed_inputs(model.graph)]
    cases = []
    for data_set in data_sets(folder) or [folder / "test_data_set_0"]:
        feeds = {name: read_tensor(data_set / f"input_{n}.pb") for n, name in enumerate(names)}
        with _reading(model_path, "ONNX model"):
            cases.append(from_model(model, feeds))
    return cases


def read_outputs(folder: Path) -> list[list[Array]]:
    """The stored outputs of each data set, as far as they are numbered without a gap."""
    stored = []
    for data_set in data_sets(folder):
        outputs: list[Array] = []
        while (path := data_set / f"output_{len(outputs)}.pb").exists():
            outputs.append(read_tensor(path))
        stored.append(outputs)
    return stored
