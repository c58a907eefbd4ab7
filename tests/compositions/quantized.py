import numpy as np
from onnx import TensorProto

from tests.compositions import composition, ort


def widened(codes, zero_point=None):
    codes = ort.Cast(codes, to=TensorProto.INT32)
    return codes if zero_point is None else ort.Sub(codes, widened(zero_point))


@composition
def MulInteger(A, A_zero_point, B, B_zero_point):
    return ort.Mul(widened(A, A_zero_point), widened(B, B_zero_point))


@composition
def ReduceSumInteger(data, *, axes, keepdims):
    return ort.ReduceSum(widened(data), np.array(axes, np.int64), keepdims=keepdims)


@composition
def QLinearReduceMean(data, data_scale, data_zero_point, reduced_scale, reduced_zero_point, *, axes, keepdims):
    real = ort.DequantizeLinear(data, data_scale, data_zero_point)
    mean = ort.ReduceMean(real, np.array(axes, np.int64), keepdims=keepdims)
    zero_point = np.zeros((), data.dtype) if reduced_zero_point is None else reduced_zero_point
    return ort.QuantizeLinear(mean, reduced_scale, zero_point)
