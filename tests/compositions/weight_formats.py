import ml_dtypes
import numpy as np

from tests.compositions import composition, contrib, ort


def linear(A, weights, bias=None):
    product = ort.MatMul(A, weights.T)
    return product if bias is None else ort.Add(product, bias)


def unpacked(blob, packed_type, k):
    """The weights of a ggml blob of any rank."""
    rows = blob.reshape(-1, blob.shape[-1])
    weights = contrib.GatherPacked(rows, np.arange(len(rows)), K=k, packed_type=packed_type, output_dtype=1)
    return weights.reshape(*blob.shape[:-1], k)


def _float4(nibbles):
    return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def _float8(raw):
    return raw.view(ml_dtypes.float8_e4m3fn).astype(np.float32)


@composition
def MatMulBlockQuantizedFp4Weight(A, B, weight_scale, weight_scale_2, input_scale, bias, *, block_size=16):
    values = _float4(np.stack([B & 15, B >> 4], axis=-1).reshape(len(B), -1))
    scales = _float8(weight_scale).repeat(block_size, axis=1)[:, : A.shape[-1]]
    return linear(A, ort.Mul(ort.Mul(values, weight_scale_2), scales), bias)


@composition
def MatMulBlockQuantizedFp8Weight(A, B, b_scale, a_scale, bias, *, block_size=128):
    if a_scale is not None:
        steps = ort.Clip(ort.Div(A, a_scale), -448.0, 448.0).astype(ml_dtypes.float8_e4m3fn)
        A = ort.Mul(steps.astype(np.float32), a_scale)
    return linear(A, ort.Mul(B, b_scale.repeat(block_size, axis=1)[:, : A.shape[-1]]), bias)


def _nvfp4(B):
    blocks = B.reshape(-1, 36)
    scales = _float8(np.where(blocks[:, :4] == 0x7F, 0, blocks[:, :4]))
    groups = blocks[:, 4:].reshape(-1, 4, 8)
    return ort.Mul(_float4(np.concatenate([groups & 15, groups >> 4], axis=-1)), scales[..., None]).reshape(len(B), -1)


@composition
def MatMulPacked(A, B, global_scale, *, K, N, packed_type, activation_type="none"):
    Y = linear(A, _nvfp4(B) if packed_type == 40 else unpacked(B, packed_type, K))
    Y = Y if global_scale is None else ort.Mul(Y, global_scale)
    if activation_type == "none":
        return Y
    return ort.Mul(Y, ort.Sigmoid(Y) if activation_type == "silu" else ort.Relu(Y))
