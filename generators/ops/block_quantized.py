"""Ops whose weights are quantized in blocks."""

import math

import numpy as np

from generators.case import Case
from generators.dtypes import Array
from generators.node import Node
from generators.ops import generator_except
from generators.traits import op_traits


def pack(codes: Array, bits: int) -> Array:
    """Codes of `bits` bits along the last axis, low bits first, padded to whole bytes."""
    bit_rows = (codes[..., None] >> np.arange(bits)) & 1
    return np.packbits(bit_rows.reshape(*codes.shape[:-1], codes.shape[-1] * bits), axis=-1, bitorder="little")


@generator_except({"weight_prepacked=other": "the prepacked layouts are CUDA's own and are not documented"})
def MatMulNBits(node: Node) -> None:
    bits = node.option("bits", 8, 2)
    node.option("accuracy_level", 4, 1, 2, 3, 4)
    node.attribute("weight_prepacked", 0)
    block_size = node.usually("block_size", 16, 32, 32, 64, 128, 256, 512, p=0.7)
    blocks = node.size("blocks", 5 if block_size <= 64 else 2)
    k = blocks * block_size - node.usually("last block is short by", 0, 1, block_size // 2, block_size - 1)
    n = node.size("N", 33)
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
    if node.has("g_idx", p=0.12):
        node.input("g_idx", node.rng("g_idx").permutation(np.arange(k) // block_size), weight=True)
    if node.has("bias", p=0.3):
        node.floats("bias", [n], weight=True)


@op_traits("MatMulNBits")
def _block_traits(case: Case) -> dict[str, str | bool]:
    k, block_size = case.attributes["K"], case.attributes["block_size"]
    blocks = math.ceil(k / block_size)
    return {"short last block": k % block_size != 0, "blocks": "1" if blocks == 1 else "odd" if blocks % 2 else "even"}
