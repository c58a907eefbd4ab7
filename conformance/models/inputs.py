"""A model's inputs: the user's own, and made-up ones for the rest."""

import math
import re
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import onnx
from onnx import helper

from conformance.model_file import nodes_within
from generators.dtypes import Array, from_adapter, is_float, name_of
from generators.errors import InputError, nearest
from generators.folder import data_sets, read_tensors
from generators.model import fed_inputs
from reports.text import counted

MOST_BYTES = 256 << 20  # of all made-up inputs together
_SEQUENCE = 16
_SMALL_VOCABULARY = 100
_CACHE = re.compile(r"past|cache", re.IGNORECASE)


def _sizes(info: onnx.ValueInfoProto) -> list[int | str]:
    """A symbolic size has its name; one without a name is called after its input and axis."""
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or f"{info.name}[{axis}]"
        for axis, dim in enumerate(info.type.tensor_type.shape.dim)
    ]


def _read_data_set(folder: Path, names: list[str]) -> dict[str, Array]:
    values = read_tensors(folder, "input", names)
    if not values:
        raise InputError(f"{folder / 'input_0.pb'} is missing")
    if not set(values) <= set(names):
        raise InputError(f"{folder} has {counted(len(values), 'input')}, but the model takes {names}")
    return values


def _read_given(path: Path, names: list[str]) -> dict[str, Array]:
    if path.is_dir():
        return _read_data_set(next(iter(data_sets(path)), path), names)
    try:
        with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True) as archive:
            return {name: archive[name] for name in archive.files}
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror or error}") from None
    except (ValueError, EOFError, zipfile.BadZipFile) as error:
        raise InputError(f"{path} is neither a whole .npz file of arrays nor a backend-test folder: {error}") from None


def _checked(info: onnx.ValueInfoProto, value: Array, dims: dict[str, int]) -> Array:
    """The value in its declared dtype. Its sizes settle the symbolic ones."""
    dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    value = from_adapter(np.asarray(value), dtype)
    if value.dtype != dtype:  # NumPy's own defaults are int64 and float64
        both_floats = is_float(value.dtype) and is_float(dtype)
        if not both_floats and (value.dtype.kind not in "iub" or not np.array_equal(value.astype(dtype), value)):
            raise InputError(f"input {info.name!r} is {name_of(value.dtype)}, but the model takes {name_of(dtype)}")
        value = value.astype(dtype)
    sizes = _sizes(info)
    if info.type.tensor_type.HasField("shape"):
        wanted = [dims.setdefault(size, n) if isinstance(size, str) else size for size, n in zip(sizes, value.shape)]
        if len(sizes) != value.ndim or wanted != list(value.shape):
            shown = [f"{size}={dims[size]}" if isinstance(size, str) and size in dims else size for size in sizes]
            raise InputError(f"input {info.name!r} has shape {list(value.shape)}, but the model takes {shown}")
    return value


def _is_past(name: str, axis: int, owner: str) -> bool:
    """Whether a size counts a cache's tokens. One for cross-attention has the encoder's, and does not grow."""
    return bool(axis and _CACHE.search(owner) and not re.search(r"batch|head|dim|encoder|total|\+", name.lower()))


def _is_total(name: str) -> bool:
    return "total" in name.lower() or "+" in name


def _default_size(name: str, axis: int, owner: str) -> int:
    lower = name.lower()
    if axis == 0 or "batch" in lower:
        return _SEQUENCE if re.search(r"seq|token|length", lower) and "[" not in name else 1
    if "channel" in lower:
        return 4 if "sample" in owner or "latent" in owner else 3
    if re.search(r"height|width", lower):
        return 32
    return _SEQUENCE


def _head_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """ONNX Runtime's model builder leaves a cache's last axis symbolic. The attention that reads it tells its size."""
    widths = {info.name: _sizes(info)[-1] for info in (*graph.input, *graph.value_info) if _sizes(info)}
    widths |= {node.output[0]: one.i for node in graph.node for one in node.attribute if one.name == "N"}
    found: dict[str, int] = {}
    for node in graph.node:
        if (
            node.op_type == "GroupQueryAttention"
            and len(node.input) > 4
            and isinstance(width := widths.get(node.input[0]), int)
        ):
            numbers = {attribute.name: attribute.i for attribute in node.attribute}
            heads = numbers.get("num_heads", 1) + (0 if node.input[1] else 2 * numbers.get("kv_num_heads", 0))
            size = width // max(heads, 1) // (2 if numbers.get("kv_cache_bit_width") == 4 else 1)
            found |= {symbol: size for name in node.input[3:5] if isinstance(symbol := widths.get(name), str)}
    return found


def _settle_sizes(infos: list[onnx.ValueInfoProto], dims: dict[str, int]) -> tuple[int, int]:
    """Fills in `dims`, and returns the numbers of past and of new tokens."""
    symbols = [
        (size, axis, info.name) for info in infos for axis, size in enumerate(_sizes(info)) if isinstance(size, str)
    ]
    totals = {name for name, _, _ in symbols if _is_total(name)}
    pasts = {symbol[0] for symbol in symbols if _is_past(*symbol)}
    for name, axis, owner in symbols:
        if name not in totals | pasts:
            dims.setdefault(name, _default_size(name, axis, owner))
    # The axis of the new tokens: the last of the ids, or the middle one of their embeddings.
    axes = (_sizes(info)[:2][-1] for info in infos if re.search(r"input_ids$|_embeds$", info.name) and _sizes(info))
    tokens = next(axes, "sequence_length")
    new = dims.get(tokens, _SEQUENCE) if isinstance(tokens, str) else tokens
    stated = [dims[name] for name in pasts & dims.keys()] or [dims[name] - new for name in totals & dims.keys()]
    past = max([0, *stated])
    for name in pasts | totals:
        dims.setdefault(name, past + new * (name in totals))
    return past, new


def _table_rows(graph: onnx.GraphProto, name: str) -> int:
    """The rows of the embedding table that an input indexes, if it does so directly."""
    rows = {tensor.name: tensor.dims[0] for tensor in graph.initializer if tensor.dims}
    for node in nodes_within(graph):
        if node.op_type.startswith("Gather") and node.input[1:2] == [name] and node.input[0] in rows:
            return int(rows[node.input[0]])
    return _SMALL_VOCABULARY


def _made_up(
    graph: onnx.GraphProto, info: onnx.ValueInfoProto, shape: list[int], tokens: tuple[int, int], seed: int
) -> Array:
    past, new = tokens
    name, rng = info.name.lower(), np.random.default_rng([abs(seed), *info.name.encode()])
    dtype = helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
    if dtype.kind == "O":
        return np.full(shape, "the quick brown fox", object)
    if "mask" in name:
        return np.ones(shape, dtype)
    if is_float(dtype):  # a lone number is a speed, a scale or a time step
        return np.ones(shape, dtype) if math.prod(shape) == 1 else rng.standard_normal(shape, np.float32).astype(dtype)
    if "position" in name and shape:
        return np.broadcast_to(past + np.arange(shape[-1]), shape).astype(dtype)
    if "use_cache" in name:  # a merged decoder's switch between its two branches
        return np.full(shape, past > 0).astype(dtype)
    if dtype.kind == "b" or re.search(r"type|segment|past", name):
        return np.full(shape, past if "past" in name else 0).astype(dtype)
    if re.search(r"seqlens_k", name):
        return np.full(shape, past + new - 1).astype(dtype)
    if re.search(r"len", name):
        return np.full(shape, past + new).astype(dtype)
    return rng.integers(0, _table_rows(graph, info.name), shape).astype(dtype)


def model_inputs(
    graph: onnx.GraphProto, given: Path | None, set_dims: Mapping[str, int], seed: int
) -> dict[str, Array]:
    infos = {info.name: info for info in fed_inputs(graph)}
    for info in infos.values():
        if not info.type.tensor_type.elem_type:
            raise InputError(f"input {info.name!r} is not a tensor, and only tensors can be fed")
    symbols = {size for info in infos.values() for size in _sizes(info) if isinstance(size, str)}
    for name in set_dims.keys() - symbols:
        raise InputError(f"no input has the dimension {name!r}{nearest(name, symbols) or f', only {sorted(symbols)}'}")
    dims, values = dict(set_dims), {}
    for name, value in (_read_given(given, list(infos)) if given else {}).items():
        if name not in infos:
            raise InputError(f"the model has no input {name!r}{nearest(name, infos) or f', only {list(infos)}'}")
        values[name] = _checked(infos[name], value, dims)

    dims = _head_sizes(graph) | dims
    tokens = _settle_sizes(list(infos.values()), dims)
    total = 0
    for name, info in infos.items():
        if name not in values:
            if not info.type.tensor_type.HasField("shape"):
                raise InputError(f"input {name!r} has no declared shape; give its value with --inputs")
            shape = [dims[size] if isinstance(size, str) else size for size in _sizes(info)]
            total += math.prod(shape) * helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type).itemsize
            if total > MOST_BYTES:
                raise InputError(
                    f"with {name!r} of shape {shape}, made-up inputs pass their limit of {MOST_BYTES >> 20} MB; "
                    "set smaller sizes with --dim, or give values with --inputs"
                )
            values[name] = _made_up(graph, info, shape, tokens, seed)
    return values


def other_inputs(graph: onnx.GraphProto, inputs: Mapping[str, Array]) -> Iterator[dict[str, Array]]:
    """With other symbolic sizes: first all, and long ones halved since that is cheap; and then each alone doubled."""
    sizes = {
        size: length
        for info in fed_inputs(graph)
        for size, length in zip(_sizes(info), inputs[info.name].shape)
        if isinstance(size, str) and not _is_total(size)
    }
    free = {name: length for name, length in sizes.items() if length and name not in _head_sizes(graph)}
    together = {name: length // 2 if length >= 8 else 2 * length for name, length in free.items()}
    for others in [together] * bool(free) + [{name: 2 * length} for name, length in free.items()]:
        with suppress(InputError):  # they are too large, or have no declared shape
            made_up = model_inputs(graph, None, sizes | others, 0)
            # Integers may be lengths, which must follow.
            yield {
                name: inputs[name] if is_float(value.dtype) and value.shape == inputs[name].shape else value
                for name, value in made_up.items()
            }
