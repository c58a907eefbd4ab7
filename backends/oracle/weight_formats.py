"""Products and lookups with weights in the formats of other libraries: bitsandbytes, MLAS, NVFP4, FP8 and ggml."""

import ml_dtypes
import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, arithmetic_of, defect
from backends.oracle.core.evaluation import formula
from backends.oracle.core.expected import Output
from backends.oracle.core.functions import square, stored
from backends.oracle.core.layers import biased
from backends.oracle.core.nonlinear import relu, silu
from backends.oracle.core.quantization import unpack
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
_Q2_0 = 42
WEIGHTS_TRANSPOSED = Diagnosis("reads the weights as transposed, in rows of K")


def _linear(A: Bounded, weights: Bounded, bias: Bounded | None = None) -> Bounded:
    return biased(A @ stored(weights).transpose(), bias, A.shape[-1])


def _of_each_feature(scales: Bounded, block_size: int, k: int) -> Bounded:
    return scales[..., np.arange(k) // block_size]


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
    return Bounded(weights, 0 if is_plain else 2 * arithmetic_of("float32").unit * np.abs(weights))


@formula
def GatherPacked(data: Array, indices: Array, *, K: int, packed_type: int, output_dtype: int = 16) -> Output:
    rows = np.where((indices >= 0) & (indices < len(data)), indices, 0)
    # Row 0 is decoded too, since the decoder needs at least one.
    output = unpacked_rows(data[np.append(rows, 0)], packed_type)[:-1]
    return Output(output.reshape(*indices.shape, K), dtype=tensor_dtype_to_np_dtype(output_dtype))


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
