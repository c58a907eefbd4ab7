"""Reads the input sets that a user gives, and checks their values against the types and shapes of the model."""

import re
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import onnx

from conformance.models.input_sizes import declared_dtype, declared_sizes, declared_type
from generators.dtypes import Array, DType, from_adapter, is_float, name_of
from generators.errors import InputError
from generators.folder import data_sets, read_tensors
from reports.text import counted


def _natural_order(path: Path) -> list[int | str]:
    """A sort key by which `2.npz` comes before `10.npz`."""
    return [int(part) if n % 2 else part for n, part in enumerate(re.split(r"(\d+)", path.name))]


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, MemoryError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path} is neither a whole .npz file of arrays nor a backend-test folder: {error}") from None


def sets_at(path: Path) -> list[Path]:
    """The .npz files or the data-set folders that a path stands for."""
    if not path.is_dir():
        return [path]
    with _reading(path):
        visible = sorted((one for one in path.iterdir() if not one.name.startswith(".")), key=_natural_order)
    if found := data_sets(path):
        return sorted(found, key=_natural_order)
    if path.name.startswith("test_data_set_") or any(one.match("*put_*.pb") for one in visible):
        return [path]
    if found := [one for one in visible if one.suffix.lower() == ".npz" and not one.is_dir()]:
        return found
    raise InputError(f"{path} has no inputs: there is no .npz file, test_data_set_0 folder or input_0.pb in it")


def _tensor_files(data_set: Path) -> list[Path]:
    return [path for path in data_set.glob("input_*.pb") if re.fullmatch(r"input_\d+", path.stem)]


def stored_bytes(path: Path) -> int:
    """The size of an input set once it is unpacked, found without reading its arrays."""
    with _reading(path):
        if path.is_dir():
            return sum(one.stat().st_size for one in _tensor_files(path))
        with zipfile.ZipFile(path) as archive:
            return sum(member.file_size for member in archive.infolist())


def read_set(path: Path, fed: Sequence[str], with_defaults: Sequence[str]) -> dict[str, Array]:
    """The values of one input set by name, from an .npz file or a data-set folder.

    `fed` names the inputs that need a value, and `with_defaults` those that have an initializer as their default.
    """
    if not path.is_dir():
        with _reading(path), np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            return {name: archive[name] for name in archive.files}
    names = [*fed, *with_defaults]
    values = read_tensors(path, "input", names)
    if (fed and not values) or len(values) < len(_tensor_files(path)):
        raise InputError(f"{path / f'input_{len(values)}.pb'} is missing")
    if not set(values) <= set(names):
        raise InputError(f"{path} has {counted(len(values), 'input')}, but the model takes {list(fed)}")
    return values


def _converted(name: str, value: Array, dtype: DType) -> Array:
    """The value as `dtype`. NumPy's defaults are int64 and float64, so other types are accepted if the values fit."""
    if value.dtype == np.dtype(f"V{dtype.itemsize}") and dtype.type.__module__ == "ml_dtypes":
        return value.view(dtype)  # an .npz file forgets the types that NumPy lacks, such as bfloat16
    if value.dtype.kind == "S" and dtype.kind == "O":
        value = np.char.decode(value, "utf-8")
    value = from_adapter(value, dtype)
    if value.dtype == dtype:
        return value
    mismatch = f"input {name!r} is {name_of(value.dtype)}, but the model takes {name_of(dtype)}"
    both_floats = is_float(value.dtype) and is_float(dtype)
    if dtype.kind == "O" or not (both_floats or value.dtype.kind in "iub"):
        raise InputError(mismatch)
    with np.errstate(all="ignore"):
        converted = value.astype(dtype)
    fits = np.array_equal(np.isfinite(converted), np.isfinite(value)) if both_floats else np.all(converted == value)
    if not fits:
        raise InputError(f"{mismatch}, which cannot hold its values")
    return converted


def checked(info: onnx.ValueInfoProto, given: object, set_dims: Mapping[str, int]) -> Array:
    """The value in its declared type. Axes that share a symbolic name may differ in size, as runtimes allow."""
    try:
        value = _converted(info.name, np.asarray(given, order="C"), declared_dtype(info))
    except InputError:
        raise
    except (ValueError, TypeError) as error:
        raise InputError(f"input {info.name!r} is not an array: {error}") from None
    if not declared_type(info).HasField("shape"):
        return value
    sizes, subject = declared_sizes(info), f"input {info.name!r} has shape {list(value.shape)}"
    if len(sizes) != value.ndim or any(isinstance(size, int) and size != n for size, n in zip(sizes, value.shape)):
        raise InputError(f"{subject}, but the model takes {sizes}")
    for size, length in zip(sizes, value.shape):
        if isinstance(size, str) and set_dims.get(size, length) != length:
            raise InputError(f"{subject}, but --dim sets {size}={set_dims[size]}")
    return value
