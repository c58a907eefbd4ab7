"""Products and lookups with weights in the formats of other libraries: bitsandbytes, MLAS, NVFP4, FP8 and ggml."""

import ml_dtypes
import numpy as np
from onnx import TensorProto
from onnx.helper import tensor_dtype_to_np_dtype

from backends.oracle.block_quantized import check_block_size
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, arithmetic_of, defect
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import square, stored
from backends.oracle.core.layers import biased
from backends.oracle.core.nonlinear import relu, silu
from backends.oracle.core.quantization import unpack
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.matmul import saturating_cast
from generators.dtypes import Array

E2M1 = np.outer([1, -1], [0, 0.5, 1, 1.5, 2, 3, 4, 6]).ravel()
_BNB_FP4 = np.outer([1, -1], [0, 0.0625, 8, 12, 4, 6, 2, 3]).ravel() / 12
# Quantiles of the normal distribution, from the QLoRA paper.
_BNB_NF4 = np.array(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ]
)
_NVFP4, _Q2_0 = 40, 42
# The elements and the bytes of a block, by the ids of ONNX Runtime's packed-weight format contract.
_PACKED_BLOCKS = {
    0: (1, 4), 1: (1, 2), 30: (1, 2),
    2: (32, 18), 6: (32, 22), 8: (32, 34), 20: (32, 18), _NVFP4: (64, 36), _Q2_0: (64, 18),
    13: (256, 176), 14: (256, 210), 16: (256, 66), 17: (256, 74), 18: (256, 98), 22: (256, 82), 23: (256, 136),
}  # fmt: skip
WEIGHTS_TRANSPOSED = Diagnosis("reads the weights as transposed, in rows of K")


def _linear(A: Bounded, weights: Bounded, bias: Bounded | None = None) -> Bounded:
    return biased(A @ stored(weights).transpose(), bias, A.shape[-1])


def _of_each_feature(scales: Bounded, block_size: int, k: int) -> Bounded:
    return scales[..., np.arange(k) // block_size]


def _count_product(node: Validity) -> None:
    """The weights are dequantized whole."""
    node.computes(node.N, node.K)
    node.computes(*node.rows, node.N)


@validity_of("MatMulBnb4")
def _matmul_bnb4(node: Validity) -> None:
    node.at_least(0, "K", "N")
    node.one_of("quant_type", 0, 1)
    check_block_size(node)
    node.shape("A", "*rows, K" if node.transB else "*rows, N")
    node.shape("B", "(N * K + 1) // 2", "(N * K + 1) // 2, 1")  # bitsandbytes itself keeps a column
    node.shape("absmax", "ceil(N * K / block_size)")
    node.computes(node.N, node.K)
    node.computes(*node.rows, node.N if node.transB else node.K)


@formula
def MatMulBnb4(
    A: Bounded,
    B: Array,
    absmax: Bounded,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
    transB: int = 1,
    training_mode: int = 0,
) -> Bounded | Output:
    codes = np.stack([B >> 4, B & 15], axis=-1).ravel()[: N * K]
    levels = stored(bounded(_BNB_NF4 if quant_type else _BNB_FP4))
    weights = (levels[codes] * _of_each_feature(absmax.reshape(-1), block_size, N * K)).reshape(N, K)
    if not transB and defect(WEIGHTS_TRANSPOSED):
        places = K * np.arange(K)[:, None] + np.arange(N)
        return Output(_linear(A, weights.reshape(-1)[places % (N * K)]), open=places[:, -1] >= N * K)
    return _linear(A, weights if transB else weights.transpose())


@validity_of("MatMulFpQ4")
def _matmul_fp_q4(node: Validity) -> None:
    node.one_of("blk_quant_type", 0, 1, 2)
    node.shape("B_shape", "2")
    node.within("B_shape", 0)
    (k, n), (block_size, block_bytes) = node["B_shape"].tolist(), [(32, 20), (32, 21), (64, 36)][node.blk_quant_type]
    node.let(K=k, N=n, block_size=block_size, block_bytes=block_bytes)
    node.shape("A", "*rows, K")
    node.shape("B", "N * ceil(K / block_size) * block_bytes")
    _count_product(node)


@formula
def MatMulFpQ4(A: Bounded, B: Array, B_shape: Array, *, blk_quant_type: int = 1) -> Bounded:
    """A block is a float32 scale, a zero point if it has one, and runs of 16 bytes that hold 32 codes each."""
    k, n = B_shape
    block_size, has_zero_point = 64 if blk_quant_type == 2 else 32, blk_quant_type == 1
    blocks = B.reshape(n, -1, 4 + has_zero_point + block_size // 2)
    scales = np.ascontiguousarray(blocks[..., :4]).view("<f4")
    runs = blocks[..., 4 + has_zero_point :].reshape(n, -1, 16)
    codes = np.concatenate([runs & 15, runs >> 4], axis=-1).reshape(n, -1, block_size).astype(np.float64)
    weights = Bounded(codes - (blocks[..., 4:5] if has_zero_point else 8)) * Bounded(scales)
    return _linear(A, weights.reshape(n, -1)[:, :k])


def _check_scaled_blocks(node: Validity, scales: str) -> None:
    node.at_least(1, "block_size")
    node.shape("A", "*rows, K")
    node.shape(scales, "N, ceil(K / block_size)")
    node.shape("bias", "N")
    _count_product(node)


@validity_of("MatMulBlockQuantizedFp4Weight")
def _matmul_fp4(node: Validity) -> None:
    node.shape("B", "N, row_bytes")
    node.let(K=2 * node.row_bytes)
    _check_scaled_blocks(node, "weight_scale")
    node.scalar("weight_scale_2", "input_scale")


@formula
def MatMulBlockQuantizedFp4Weight(
    A: Bounded,
    B: Array,
    weight_scale: Array,
    weight_scale_2: Bounded,
    input_scale: Bounded | None,
    bias: Bounded | None,
    *,
    block_size: int = 16,
) -> Bounded:
    scales = Bounded(weight_scale.view(ml_dtypes.float8_e4m3fn).astype(np.float64)) * weight_scale_2.reshape()
    return _linear(A, E2M1[unpack(B, 4)] * _of_each_feature(stored(scales), block_size, A.shape[-1]), bias)


@validity_of("MatMulBlockQuantizedFp8Weight")
def _matmul_fp8(node: Validity) -> None:
    node.shape("B", "N, K")
    _check_scaled_blocks(node, "b_scale")
    node.scalar("a_scale")


@formula
def MatMulBlockQuantizedFp8Weight(
    A: Bounded, B: Bounded, b_scale: Bounded, a_scale: Bounded | None, bias: Bounded | None, *, block_size: int = 128
) -> Bounded:
    if a_scale is not None:
        A = stored(saturating_cast(A / a_scale.reshape(), "float8_e4m3fn") * a_scale.reshape())
    return _linear(A, B * _of_each_feature(b_scale, block_size, B.shape[-1]), bias)


def unpacked_rows(rows: Array, packed_type: int) -> Bounded:
    """The weights in rows of ggml blocks, by the decoder that the format's contract names."""
    import gguf  # slow to import, and few runs need it

    if packed_type == _Q2_0:  # newer than that decoder
        blocks = rows.reshape(-1, 18)
        scales = np.ascontiguousarray(blocks[:, :2]).view("<f2").astype(np.float64)
        return Bounded((unpack(blocks[:, 2:], 2) - 1.0) * scales).reshape(*rows.shape[:-1], -1)
    weights = gguf.quants.dequantize(np.ascontiguousarray(rows), gguf.GGMLQuantizationType(packed_type))
    # Every format's products fit float32 until the last operation, which both the decoder and a kernel round.
    is_plain = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(packed_type)][0] == 1
    return Bounded(weights, 0 if is_plain else 2 * arithmetic_of("float32").unit * np.fmax(np.abs(weights), 0))


def packed_row_bytes(node: Validity, packed_type: str, features: str, takes_nvfp4: bool = False) -> str:
    """The length of a row, for a shape. The names are those of an attribute and of a size, which must fill blocks."""
    node.one_of(packed_type, *sorted(_PACKED_BLOCKS.keys() - (set() if takes_nvfp4 else {_NVFP4})))
    elements, size = _PACKED_BLOCKS[getattr(node, packed_type)]
    node.require(f"{features} > 0", f"{features} % {elements} == 0")
    return f"{features} // {elements} * {size}"


@validity_of("GatherPacked")
def _gather_packed(node: Validity) -> None:
    """An index out of range is valid: it selects the first row."""
    node.one_of("output_dtype", TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.BFLOAT16)
    node.shape("data", f"rows, {packed_row_bytes(node, 'packed_type', 'K')}")
    node.check(node.rows, "`data` must have at least one row")
    node.computes(node["indices"].size, node.K)


@formula
def GatherPacked(data: Array, indices: Array, *, K: int, packed_type: int, output_dtype: int = 16) -> Output:
    rows = np.where((indices >= 0) & (indices < len(data)), indices, 0)
    # Row 0 is decoded too, since the decoder needs at least one.
    output = unpacked_rows(data[np.append(rows, 0)], packed_type)[:-1]
    return Output(output.reshape(*indices.shape, K), dtype=tensor_dtype_to_np_dtype(output_dtype))


@validity_of("MatMulPacked")
def _matmul_packed(node: Validity) -> None:
    node.one_of("activation_type", "none", "relu2", "relu_squared", "silu")
    node.shape("B", f"N, {packed_row_bytes(node, 'packed_type', 'K', takes_nvfp4=True)}")
    node.shape("A", "*rows, K")
    node.scalar("global_scale")
    if node.packed_type == _NVFP4:
        scales = node["B"].reshape(-1, _PACKED_BLOCKS[_NVFP4][1])[:, :4]
        node.check(scales.max(initial=0) < 0x80, "the scales in `B` must have their highest bit clear")
    else:
        node.check(not node.has("global_scale"), f"`global_scale` is only for NVFP4, the `packed_type` {_NVFP4}")
    _count_product(node)


@formula
def MatMulPacked(
    A: Bounded,
    B: Array,
    global_scale: Bounded | None,
    *,
    K: int,
    N: int,
    packed_type: int,
    activation_type: str = "none",
) -> Bounded:
    Y = _linear(A, unpacked_rows(B, packed_type))
    Y = Y if global_scale is None else Y * global_scale.reshape()
    if activation_type == "none":
        return Y
    return silu(stored(Y)) if activation_type == "silu" else square(relu(stored(Y)))
