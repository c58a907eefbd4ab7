"""Products and lookups with weights in the formats of other libraries: bitsandbytes, MLAS, NVFP4, FP8 and ggml."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from generators.builder import NodeBuilder
from generators.dtypes import Array
from generators.ops import generator
from generators.values import MODERATE

ONNX_TYPES = {"float32": 1, "float16": 10, "bfloat16": 16}


def _activations(node: NodeBuilder, k: int) -> None:
    node.floats("A", [*node.shape("A", ranks=(1, 2, 1, 2, 0), last=17), k])


def _as_bytes(values: Array, dtype: str) -> Array:
    """Little-endian, along the last axis."""
    size = np.dtype(dtype).itemsize
    return values.astype(dtype).view(f"u{size}").astype(f"<u{size}").view(np.uint8)


@generator
def MatMulBnb4(node: NodeBuilder) -> None:
    k, n = node.size("K", 129), node.size("N", 33)
    block_size = node.one_of("block_size", 16, 32, 64, 64, 128, 256)
    for name, value in {
        "K": k,
        "N": n,
        "block_size": block_size,
        "quant_type": node.one_of("quant_type", 1, 0),
    }.items():
        node.attribute(name, value)
    node.option("training_mode", 1, p=0.1)
    _activations(node, k if node.option("transB", 0) else n)
    node.quantized("B", [(n * k + 1) // 2], weight=True)
    node.scales("absmax", [-(-n * k // block_size)], 0.5)


@generator
def MatMulFpQ4(node: NodeBuilder) -> None:
    k, n = node.size("K", 257), node.size("N", 33)
    kind = node.option("blk_quant_type", 0, 0, 0, 2, p=0.5)
    block_size = 64 if kind == 2 else 32
    blocks, rng = (n, -(-k // block_size)), node.rng("B")
    scales = _as_bytes(rng.choice([-1, 1], (*blocks, 1)) * rng.uniform(0.03, 0.1, (*blocks, 1)), "float32")
    zero_points = rng.integers(0, 16, (*blocks, int(kind == 1)))
    codes = rng.integers(0, 256, (*blocks, block_size // 2))
    _activations(node, k)
    node.input("B", np.concatenate([scales, zero_points, codes], axis=-1).ravel(), weight=True)
    node.input("B_shape", [k, n], weight=True)


@generator
def MatMulBlockQuantizedFp4Weight(node: NodeBuilder) -> None:
    k, n = 2 * node.size("K / 2", 65) * node.one_of("K is a multiple of", 8, 1), node.size("N", 17)
    block_size = node.option("block_size", 32, 8)
    node.exact_values()
    _activations(node, k)
    node.quantized("B", [n, k // 2], weight=True)
    scales = node.rng("weight_scale").uniform(10, 448, (n, -(-k // block_size)))
    node.input("weight_scale", _as_bytes(scales, "float8_e4m3fn"), weight=True)
    node.scales(
        "weight_scale_2", node.one_of("weight_scale_2 shape", [], [1]), node.usually("typical scale", 2e-4, 2e-6)
    )
    if node.has("input_scale", p=0.25):
        node.scales("input_scale", [], 0.01)
    if node.has("bias"):
        node.floats("bias", [n], weight=True)


@generator
def MatMulBlockQuantizedFp8Weight(node: NodeBuilder) -> None:
    k, n = node.size("K", 513), node.size("N", 17)
    block_size = node.option("block_size", 16, 32, 4, p=0.6)
    node.exact_values()
    _activations(node, k)
    node.floats("B", [n, k], scale=100, weight=True, values=MODERATE)
    node.scales("b_scale", [n, -(-k // block_size)], 1e-3)
    if node.has("a_scale"):
        node.scales("a_scale", node.one_of("a_scale shape", [], [1]), node.usually("typical a_scale", 0.01, 0.002))
    if node.has("bias"):
        node.floats("bias", [n], weight=True)


class Packing(NamedTuple):
    elements: int  # of a block
    size: int  # of a block, in bytes
    scales_at: Sequence[int] = ()  # the offsets of its float16 scales
    deviation: float = 1  # of the weights in a block of random bytes whose scales are 1


PLAIN_TYPES = {0: "float32", 1: "float16", 30: "bfloat16"}
NVFP4 = 40
# By the ids of ONNX Runtime's packed-weight format contract.
PACKINGS = {
    2: Packing(32, 18, [0], 5),  # Q4_0
    6: Packing(32, 22, [0], 9),  # Q5_0
    8: Packing(32, 34, [0], 74),  # Q8_0
    20: Packing(32, 18, [0], 70),  # IQ4_NL
    42: Packing(64, 18, [0]),  # Q2_0
    **{packed_type: Packing(1, np.dtype(dtype).itemsize) for packed_type, dtype in PLAIN_TYPES.items()},
    13: Packing(256, 176, [0, 2], 600),  # Q5_K
    14: Packing(256, 210, [208], 1400),  # Q6_K
    16: Packing(256, 66, [0], 55),  # IQ2_XXS
    17: Packing(256, 74, [0], 55),  # IQ2_XS
    18: Packing(256, 98, [0], 150),  # IQ3_XXS
    22: Packing(256, 82, [0], 55),  # IQ2_S
    23: Packing(256, 136, [0], 1250),  # IQ4_XS
}


def packed_rows(node: NodeBuilder, name: str, packed_type: int, rows: Sequence[int], k: int) -> None:
    """Rows of `k` weights whose deviation is about 1 / sqrt(k). Apart from the scales, any bytes are valid."""
    rng, deviation = node.rng(name), k**-0.5
    if packed_type in PLAIN_TYPES:
        blocks = _as_bytes(deviation * rng.standard_normal((*rows, k)), PLAIN_TYPES[packed_type])
    elif packed_type == NVFP4:
        blocks = rng.integers(0, 256, (*rows, k // 64, 36), np.uint8)
        usual = rng.integers(1, 0x28, (*rows, k // 64, 4))
        blocks[..., :4] = np.where(rng.random(usual.shape) < 0.1, rng.choice([0, 0x7F], usual.shape), usual)
    else:
        packing = PACKINGS[packed_type]
        blocks = rng.integers(0, 256, (*rows, k // packing.elements, packing.size), np.uint8)
        for offset in packing.scales_at:
            scales = rng.choice([-1, 1], blocks[..., :1].shape) * rng.uniform(0.5, 1.5, blocks[..., :1].shape)
            blocks[..., offset : offset + 2] = _as_bytes(scales * deviation / packing.deviation, "float16")
    node.input(name, blocks.reshape(*rows, -1), weight=True)


@generator
def GatherPacked(node: NodeBuilder) -> None:
    packed_type = node.one_of("packed_type", *PACKINGS)
    elements = PACKINGS[packed_type].elements
    k, rows = elements * node.size("blocks", 65 if elements == 1 else 3), node.size("rows", 9, tile=32)
    node.attribute("packed_type", packed_type)
    node.attribute("K", k)
    node.attribute("output_dtype", node.usually("output_dtype", *ONNX_TYPES.values(), p=0.5))
    packed_rows(node, "data", packed_type, [rows], k)
    low, high = node.usually("indices reach", (0, rows - 1), (-2, rows + 1))
    node.integers("indices", node.shape("indices", ranks=(1, 2, 2, 0, 3), last=4), low, high)


@generator
def MatMulPacked(node: NodeBuilder) -> None:
    packed_type = node.usually("packed_type", 2, *PACKINGS, *[NVFP4] * 6, p=0.9)
    elements = 64 if packed_type == NVFP4 else max(PACKINGS[packed_type].elements, 32)
    k, n = elements * node.size("blocks", 2), node.size("N", 17)
    for name, value in {"K": k, "N": n, "packed_type": packed_type}.items():
        node.attribute(name, value)
    node.option("activation_type", "relu2", "silu", "relu_squared")
    node.exact_values(p=0.3)
    node.floats("A", [*node.shape("A", ranks=(1, 2, 0), last=17), k], values=MODERATE)
    packed_rows(node, "B", packed_type, [n], k)
    if packed_type == NVFP4 and node.has("global_scale", p=0.6):
        node.scales("global_scale", [], node.usually("typical scale", 0.4, 4e-6, p=0.3))
