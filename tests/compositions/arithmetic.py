import numpy as np

from tests.compositions import composition, ort


@composition
def BiasAdd(X, bias, skip):
    return ort.Add(ort.Add(X, bias), skip)


@composition
def IsAllFinite(*tensors, isinf_only=0, isnan_only=0):
    tests = [ort.IsInf] * (not isnan_only) + [ort.IsNaN] * (not isinf_only)
    flags = np.concatenate([test(tensor).ravel() for tensor in tensors for test in tests])
    return ort.Not(ort.ReduceMax(flags, keepdims=0))
