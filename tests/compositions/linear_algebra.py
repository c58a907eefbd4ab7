"""For the metrics that ONNX Runtime's CDist lacks."""

import numpy as np
from onnx import TensorProto

from tests.compositions import composition, ort

LAST = np.array([-1])


@composition
def CDist(A, B, metric="sqeuclidean"):
    a, one = A[:, None], np.ones((), A.dtype)
    difference = ort.Sub(a, B)
    if metric in ("cosine", "correlation"):
        rows = [ort.Sub(x, ort.ReduceMean(x, LAST)) if metric == "correlation" else x for x in (A, B)]
        left, right = (ort.Div(x, ort.ReduceL2(x, LAST)) for x in rows)
        return ort.Sub(one, ort.MatMul(left, right.T))
    if metric == "braycurtis":
        return ort.Div(*(ort.ReduceL1(x, LAST, keepdims=0) for x in (difference, ort.Add(a, B))))
    if metric == "canberra":
        terms = ort.Div(difference, ort.Add(ort.Abs(a), ort.Abs(B)))
        return ort.ReduceL1(ort.Where(ort.IsNaN(terms), np.zeros_like(one), terms), LAST, keepdims=0)
    if metric == "hamming":
        return ort.ReduceMean(ort.Cast(ort.Not(ort.Equal(a, B)), to=TensorProto.DOUBLE), LAST, keepdims=0)
    reductions = {"sqeuclidean": ort.ReduceSumSquare, "cityblock": ort.ReduceL1, "chebyshev": ort.ReduceMax}
    return reductions.get(metric, ort.ReduceL2)(ort.Abs(difference), LAST, keepdims=0)
