"""The sizes of a model's inputs: those that it declares, and a choice for each symbolic one that is still open."""

import re
from collections.abc import Mapping
from dataclasses import dataclass

import onnx
from onnx import helper

from conformance.model_file import nodes_within, symbol_of
from generators.dtypes import DType

_CACHE = re.compile(r"past|cache", re.IGNORECASE)
_TOKENS = re.compile(r"input_ids$|_embeds$")
_BESIDE_TOKENS = re.compile(r"mask|type|segment|position", re.IGNORECASE)


@dataclass(frozen=True)
class Defaults:
    """The sizes of open axes, by what they count. The sides of images are multiples of the usual strides."""

    batch: int
    sequence: int
    image: tuple[int, int]
    latent: tuple[int, int]


USUAL = Defaults(batch=1, sequence=16, image=(32, 32), latent=(32, 32))
OTHER = Defaults(batch=2, sequence=11, image=(64, 96), latent=(16, 24))


@dataclass(frozen=True)
class Sizes:
    dims: dict[str, int]  # by symbolic name
    past: int  # the tokens in a decoder's cache
    new: int  # the tokens of this run

    def shape(self, info: onnx.ValueInfoProto) -> list[int]:
        return [self.dims[size] if isinstance(size, str) else size for size in declared_sizes(info)]


def declared_type(info: onnx.ValueInfoProto) -> onnx.TypeProto.Tensor | onnx.TypeProto.SparseTensor:
    """The input's tensor type, or its sparse tensor type. A sparse input is fed as a dense array."""
    return info.type.sparse_tensor_type if info.type.HasField("sparse_tensor_type") else info.type.tensor_type


def declared_dtype(info: onnx.ValueInfoProto) -> DType:
    return helper.tensor_dtype_to_np_dtype(declared_type(info).elem_type)


def declared_sizes(info: onnx.ValueInfoProto) -> list[int | str]:
    """Each axis's size, or its symbolic name. An unnamed axis is called after its input and position, as in `x[0]`."""
    return [
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else symbol_of(dim) or f"{info.name}[{axis}]"
        for axis, dim in enumerate(declared_type(info).shape.dim)
    ]


def is_total(name: str) -> bool:
    """Whether a size counts the past and the new tokens together."""
    return "total" in name.lower() or "+" in name


def _is_past(name: str, axis: int, owner: str) -> bool:
    """Whether a size counts a cache's past tokens. A cross-attention cache has the encoder's, and does not grow."""
    return bool(axis and _CACHE.search(owner) and not re.search(r"batch|head|dim|encoder|total|\+", name.lower()))


def _default_size(name: str, axis: int, info: onnx.ValueInfoProto, defaults: Defaults) -> int:
    lower, is_unnamed = name.lower(), name == f"{info.name}[{axis}]"
    if axis == 0 or "batch" in lower:
        return defaults.sequence if re.search(r"seq|token|length", lower) and not is_unnamed else defaults.batch
    is_latent = "sample" in info.name or "latent" in info.name
    if "channel" in lower:
        return 4 if is_latent else 3
    height, width = defaults.latent if is_latent else defaults.image
    if re.search(r"height|width", lower):
        return height if "height" in lower else width
    sizes = declared_sizes(info)
    is_image = len(sizes) == 4 and (sizes[1] in (1, 3, 4) or sizes[3] in (1, 3, 4))
    if is_image and not re.search(r"mask|bias|seq|len|past|cache", f"{info.name} {name}".lower()):
        return width if axis == 3 else height
    return defaults.sequence


def head_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """By symbolic name, the head size of each KV cache, worked out from the GroupQueryAttention that reads it.

    ONNX Runtime's model builder leaves a cache's last axis symbolic.
    """
    widths = {info.name: sizes[-1] for info in (*graph.input, *graph.value_info) if (sizes := declared_sizes(info))}
    widths |= {node.output[0]: one.i for node in graph.node for one in node.attribute if one.name == "N"}
    found: dict[str, int] = {}
    for node in graph.node:
        reads_caches = node.op_type == "GroupQueryAttention" and len(node.input) > 4
        if reads_caches and isinstance(width := widths.get(node.input[0]), int):
            numbers = {attribute.name: attribute.i for attribute in node.attribute}
            heads = numbers.get("num_heads", 1) + (0 if node.input[1] else 2 * numbers.get("kv_num_heads", 0))
            size = width // max(heads, 1) // (2 if numbers.get("kv_cache_bit_width") == 4 else 1)
            found |= {symbol: size for name in node.input[3:5] if isinstance(symbol := widths.get(name), str)}
    return found


def continues_one_sequence(graph: onnx.GraphProto, sizes: Sizes) -> bool:
    """Whether a GroupQueryAttention adds several tokens to a filled cache.

    The op does that only for a batch of one, and without padding.
    """
    return sizes.past > 0 and sizes.new > 1 and any(n.op_type == "GroupQueryAttention" for n in nodes_within(graph))


def _token_input(infos: list[onnx.ValueInfoProto]) -> onnx.ValueInfoProto | None:
    """The input that holds the sequence: the ids or their embeddings, or else the first that has rows."""
    named = (info for info in infos if _TOKENS.search(info.name) and declared_sizes(info))
    with_rows = (info for info in infos if len(declared_sizes(info)) > 1 and not _CACHE.search(info.name))
    return next(named, None) or next(with_rows, None)


def _token_axis(info: onnx.ValueInfoProto) -> int | str:
    """The size or symbolic name of the axis that counts the input's tokens.

    For ids and embeddings it is the second axis. For other inputs it is the first symbolic axis after the batch, if
    there is one, since audio features may come before their time axis.
    """
    sizes = declared_sizes(info)
    return next((size for size in sizes[1:] if isinstance(size, str) and not _TOKENS.search(info.name)), sizes[:2][-1])


def _follow_tokens(infos: list[onnx.ValueInfoProto], tokens: onnx.ValueInfoProto, sizes: Sizes) -> dict[str, int]:
    """Sizes for the unnamed axes of masks, token types and positions, which must match the ids that they go with."""
    found = {}
    for info in infos:
        if _BESIDE_TOKENS.search(info.name) and len(declared_sizes(info)) == 2 and len(declared_sizes(tokens)) > 1:
            found[f"{info.name}[0]"] = sizes.shape(tokens)[0]
            found[f"{info.name}[1]"] = sizes.new + sizes.past if "mask" in info.name.lower() else sizes.new
    return found


def settle_sizes(
    graph: onnx.GraphProto, infos: list[onnx.ValueInfoProto], known: Mapping[str, int], defaults: Defaults
) -> Sizes:
    """A size for every symbolic axis of these inputs, in keeping with those that are `known`."""
    dims = head_sizes(graph) | dict(known)
    symbols = [
        (size, axis, info) for info in infos for axis, size in enumerate(declared_sizes(info)) if isinstance(size, str)
    ]
    totals = {name for name, _, _ in symbols if is_total(name)}
    pasts = {name for name, axis, info in symbols if _is_past(name, axis, info.name)}
    for name, axis, info in symbols:
        if name not in totals | pasts:
            dims.setdefault(name, _default_size(name, axis, info, defaults))
    tokens = _token_input(infos)
    token_axis = _token_axis(tokens) if tokens else "sequence_length"
    new = dims.get(token_axis, defaults.sequence) if isinstance(token_axis, str) else token_axis
    stated = [dims[name] for name in pasts & dims.keys()] or [dims[name] - new for name in totals & dims.keys()]
    past = max([0, *stated])
    for name in pasts | totals:
        dims.setdefault(name, past + new if name in totals else past)
    if tokens:
        followers = _follow_tokens(infos, tokens, Sizes(dims, past, new))
        dims |= {name: size for name, size in followers.items() if name in dims and name not in known}
    return Sizes({name: dims[name] for name, _, _ in symbols}, past, new)
