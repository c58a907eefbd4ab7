"""For the metrics that ONNX Runtime's CDist lacks."""

import numpy as np
from onnx import TensorProto

from tests.compositions import composition, contrib, ort

LAST = np.array([-1])


# Each boolean metric but yule is a ratio of weighted counts: of true in both, true in one, and true in neither.
RATIOS = {
    "dice": ([0, 1, 0], [2, 1, 0]),
    "jaccard": ([0, 1, 0], [1, 1, 0]),
    "kulsinski": ([0, 2, 1], [1, 2, 1]),
    "matching": ([0, 1, 0], [1, 1, 1]),
    "rogerstanimoto": ([0, 2, 0], [1, 2, 1]),
    "russellrao": ([0, 1, 1], [1, 1, 1]),
    "sokalmichener": ([0, 2, 0], [1, 2, 1]),
    "sokalsneath": ([0, 2, 0], [1, 2, 0]),
}


def total(x):
    return ort.ReduceSum(x, LAST, keepdims=0)


def count(x):
    return total(ort.Cast(x, to=TensorProto.DOUBLE))


def of_booleans(a, b, metric):
    both, neither = count(ort.And(a, b)), count(ort.Not(ort.Or(a, b)))
    if metric == "yule":
        unlike = ort.Mul(count(ort.And(a, ort.Not(b))), count(ort.And(ort.Not(a), b)))
        return ort.Div(ort.Add(unlike, unlike), ort.Add(unlike, ort.Mul(both, neither)))
    counts = np.stack([both, count(ort.Xor(a, b)), neither], -1)
    return ort.Div(*(total(ort.Mul(counts, np.float64(weights))) for weights in RATIOS[metric]))


def jensen_shannon(A, B):
    zero, two = A.dtype.type(0), A.dtype.type(2)
    p, q = (ort.Div(x, ort.ReduceSum(x, LAST)) for x in (A[:, None], B[None]))
    mean = ort.Div(ort.Add(p, q), two)
    terms = (ort.Where(ort.Equal(x, zero), zero, ort.Mul(x, ort.Log(ort.Div(x, mean)))) for x in (p, q))
    return ort.Sqrt(ort.Max(ort.Div(total(ort.Add(*terms)), two), zero))


def whitened(rows, difference, metric):
    centered = ort.Sub(rows, ort.ReduceMean(rows, np.array([0])))
    covariance = ort.Div(ort.MatMul(centered.T, centered), rows.dtype.type(len(rows) - 1))
    if metric == "seuclidean":
        return ort.ReduceL2(ort.Div(difference, ort.Sqrt(covariance.diagonal())), LAST, keepdims=0)
    return ort.Sqrt(total(ort.Mul(ort.MatMul(difference, contrib.Inverse(covariance)), difference)))


@composition
def CDist(A, B, metric="sqeuclidean"):
    a, one = A[:, None], np.ones((), A.dtype)
    difference = ort.Sub(a, B)
    if metric in RATIOS or metric == "yule":
        return of_booleans(*(ort.Cast(x, to=TensorProto.BOOL) for x in (a, B)), metric)
    if metric == "jensenshannon":
        return jensen_shannon(A, B)
    if metric in ("seuclidean", "mahalanobis"):
        return whitened(np.concatenate([A, B]), difference, metric)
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
