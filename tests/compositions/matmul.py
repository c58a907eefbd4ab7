import ml_dtypes
import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from tests.compositions import composition, contrib, ort


@composition
def GemmFastGelu(X, W, bias):
    return contrib.FastGelu(ort.MatMul(X, W), bias)


@composition
def FusedMatMulActivation(A, B, *, activation, **attributes):
    names = [name for name in attributes if name.startswith("activation_")]
    parameters = {name.removeprefix("activation_"): attributes.pop(name) for name in names}
    if A.dtype != np.float32 or activation in ("ScaledTanh", "ParametricSoftplus") or B.ndim == 1:
        raise NotImplementedError("ONNX Runtime lacks these activations, and gets a transposed A by a vector wrong")
    return getattr(ort, activation)(contrib.FusedMatMul(A, B, **attributes), **parameters)


@composition
def GemmFloat8(A, B, C, scaleA, scaleB, scaleY, *, dtype=1, activation="NONE", beta=0.0, **attributes):
    if scaleA is not None:
        A, B = ort.Mul(A, scaleA), ort.Mul(B, scaleB)
    Y = ort.Gemm(A, B, C, beta=beta, **attributes)
    Y = {"RELU": ort.Relu, "GELU": contrib.FastGelu, "NONE": ort.Identity}[activation](Y)
    Y = Y if scaleY is None else ort.Mul(Y, scaleY)
    limits = ml_dtypes.finfo(tensor_dtype_to_np_dtype(dtype))
    return ort.Clip(Y, float(limits.min), float(limits.max)) if limits.bits == 8 else Y
