"""Ops whose weights are quantized in blocks."""

import math

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import TILE
from generators.dtypes import Array, integer_range, is_float
from generators.ops import generator, generator_except
from generators.traits import op_traits


def pack(codes: Array, bits: int) -> Array:
    """Codes of `bits` bits along the last axis, low bits first, padded to whole bytes."""
    bit_rows = (codes[..., None] >> np.arange(bits)) & 1
    return np.packbits(bit_rows.reshape(*codes.shape[:-1], codes.shape[-1] * bits), axis=-1, bitorder="little")


@generator_except({"weight_prepacked=other": "the prepacked layouts are CUDA's own and are not documented"})
def MatMulNBits(node: NodeBuilder) -> None:
    bits = node.option("bits", 8, 2)
    node.option("accuracy_level", 4, 1, 2, 3, 4)
    node.attribute("weight_prepacked", 0)
    block_size = node.usually("block_size", 16, 32, 32, 64, 128, 256, 512, p=0.7)
    node.weigh(block_size // 16)
    blocks = node.size("blocks", 5 if block_size <= 64 else 2, tile=16 if block_size <= 64 else 4)
    k = blocks * block_size - node.usually("last block is short by", 0, 1, block_size // 2, block_size - 1)
    n = node.size("N", 33, tile=TILE * (k <= 128), p=0.08)
    for name, value in {"K": k, "N": n, "block_size": block_size}.items():
        node.attribute(name, value)

    rows = node.shape("A", ranks=(1, 2, 1, 2, 0, 3), last=17)
    node.floats("A", [*rows, k])
    packed_shape = [n, blocks, block_size * bits // 8]
    if node.sometimes("B is omitted", p=0.02):
        packed_shape[node.one_of("empty axis of B", 0, 1, 2)] = 0
    node.quantized("B", packed_shape, weight=True)
    # Symmetric quantizers give a block's scale the sign of its largest weight.
    signs = node.rng("signs").choice([-1, 1], (n, blocks)) if node.sometimes("signed scales") else 1
    scales = signs * node.rng("scales").uniform(0.5, 1.5, (n, blocks)) / 2**bits
    node.input("scales", scales, weight=True)

    if node.has("zero_points", p=0.5):
        rng = node.rng("zero_points")
        if node.sometimes("zero points are unpacked", p=0.3):
            node.input("zero_points", rng.uniform(0, 2**bits - 1, (n, blocks)), weight=True, dtype=node.dtype("A"))
        else:
            node.input("zero_points", pack(rng.integers(0, 2**bits, (n, blocks)), bits), weight=True, dtype=np.uint8)
    if node.has("g_idx", p=0.15):
        node.input("g_idx", node.rng("g_idx").permutation(np.arange(k) // block_size), weight=True)
    if node.has("bias", p=0.3):
        node.floats("bias", [n], weight=True)


@op_traits("MatMulNBits")
def _block_traits(case: Case) -> dict[str, str | bool]:
    k, block_size = case.attributes["K"], case.attributes["block_size"]
    blocks = math.ceil(k / block_size)
    return {"short last block": k % block_size != 0, "blocks": "1" if blocks == 1 else "odd" if blocks % 2 else "even"}


def _gather_indices(node: NodeBuilder, size: int) -> None:
    shape = node.shape("indices", ranks=(1, 2, 2, 0, 3), last=8)
    low, high = node.usually("indices reach", (0, size - 1), (-size, size - 1), (-size - 2, size + 1), p=0.3)
    node.integers("indices", shape, low, high, dtype=node.dtype("indices", "int64", "int32"))


@generator
def GatherBlockQuantized(node: NodeBuilder) -> None:
    floats = "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float4_e2m1fn"
    kind = node.one_of("kind of data", ["uint8"], ["int4"], ["uint4"], ["uint8"], floats)
    dtype = np.dtype(node.one_of("type of data", *kind))
    bits = node.option("bits", 8, 8, 2, p=0.5) if dtype == np.uint8 else node.option("bits")
    per_byte = 8 // bits if dtype == np.uint8 else 1
    block_size = node.option("block_size", 16, 16, 32, 32, 64, 256, *[0] * 3 * is_float(dtype), p=0.8)

    rank = node.usually("data rank", 2, 3, 3, 3, 4, 4, *[1] * (per_byte == 1), p=0.3)
    gather_axis, quantize_axis = 0, rank - 1
    if per_byte == 1 and node.sometimes("other axes", p=0.1 if dtype == np.uint8 else 0.25):
        gather_axis = 0 if dtype == np.uint8 else node.one_of("gather_axis", *range(rank))
        quantize_axis = node.one_of("quantize_axis", *range(rank))
    for name, axis in {"gather_axis": gather_axis, "quantize_axis": quantize_axis}.items():
        node.attribute(name, axis - rank if node.sometimes(f"{name} is negative", p=0.12) else axis)

    shape = [node.size(f"data axis {axis}", 8 if rank < 3 else 3) for axis in range(rank)]
    blocks = shape.copy()
    blocks[quantize_axis] = node.size("blocks", 4, tile=8) if block_size else 1
    shape[quantize_axis] = blocks[quantize_axis] * (block_size or 24)
    shape[quantize_axis] -= per_byte * node.usually("last block is short by", 0, 1, 3, p=0.15)

    def codes(name: str, shape: list[int]) -> None:
        low, high = (0, 2**bits - 1) if dtype == np.uint8 else integer_range(dtype)
        values = node.rng(name).integers(low, high + 1, shape)
        node.input(name, pack(values, bits) if dtype == np.uint8 else values, weight=True, dtype=dtype)
        node.keep_constant(name)

    if is_float(dtype):
        node.floats("data", shape, scale=2, weight=True, dtype=dtype)
        node.keep_constant("data")
        if node.sometimes("scales broadcast", p=0.3):
            blocks = [n if a == quantize_axis else node.one_of(f"scales axis {a}", 1, n) for a, n in enumerate(blocks)]
    else:
        codes("data", shape)
        if node.has("zero_points", p=0.5):
            codes("zero_points", blocks)
    node.scales("scales", blocks, 0.05)
    node.keep_constant("scales")
    _gather_indices(node, shape[gather_axis])


@op_traits("GatherBlockQuantized")
def _gather_traits(case: Case) -> dict[str, str | bool]:
    data, indices, attributes = case["data"], case["indices"], case.attributes
    gather_axis = attributes.get("gather_axis", 0) % data.ndim
    quantize_axis = attributes.get("quantize_axis", 1) % data.ndim
    per_byte = 8 // attributes.get("bits", 4) if data.dtype == np.uint8 and quantize_axis == data.ndim - 1 else 1
    size = data.shape[gather_axis]
    return {
        "indices out of range": bool(np.any((indices < -size) | (indices >= size))),
        "short last block": data.shape[quantize_axis] * per_byte % (attributes.get("block_size", 128) or 1) != 0,
        "quantizes the last axis": quantize_axis == data.ndim - 1,
        "gathers the first axis": gather_axis == 0,
        "gathers the quantized axis": gather_axis == quantize_axis,
    }
