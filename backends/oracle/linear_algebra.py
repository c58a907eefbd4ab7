"""Distances and inverses."""

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded, summation_error
from backends.oracle.core.evaluation import formula
from backends.oracle.core.validity import Validity, validity_of
from generators.errors import InputError

_METRICS = """braycurtis canberra chebyshev cityblock correlation cosine dice euclidean hamming jaccard jensenshannon
kulsinski mahalanobis matching minkowski rogerstanimoto russellrao seuclidean sokalmichener sokalsneath sqeuclidean
wminkowski yule"""


def _squared_distances(A: Bounded, B: Bounded) -> Bounded:
    """Kernels expand the square to get a matrix product, which cancels more than the differences do."""
    direct = f.square(A[:, None] - B).sum(-1)
    expanded = f.square(A).sum(-1)[:, None] + f.square(B).sum(-1) - 2 * (A @ B.transpose())
    return direct.widened(expanded.radius)


def _cosine_distances(A: Bounded, B: Bounded) -> Bounded:
    return 1 - (A @ B.transpose()) / f.sqrt(f.square(A).sum(-1)[:, None] * f.square(B).sum(-1))


@validity_of("CDist")
def _cdist(node: Validity) -> None:
    node.one_of("metric", *_METRICS.split())
    node.shape("A", "M, N")
    node.shape("B", "K, N")
    node.computes(node.M, node.K, max(node.N, 1))


@formula
def CDist(A: Bounded, B: Bounded, *, metric: str = "sqeuclidean") -> Bounded:
    a = A[:, None]
    match metric:
        case "sqeuclidean":
            return _squared_distances(A, B)
        case "euclidean" | "minkowski":
            return f.sqrt(_squared_distances(A, B))
        case "cityblock":
            return abs(a - B).sum(-1)
        case "chebyshev":
            return abs(a - B).max(-1)
        case "cosine":
            return _cosine_distances(A, B)
        case "correlation":
            return _cosine_distances(A - A.mean(-1, keepdims=True), B - B.mean(-1, keepdims=True))
        case "braycurtis":
            return abs(a - B).sum(-1) / abs(a + B).sum(-1)
        case "canberra":
            sizes = abs(a) + abs(B)
            return f.where(sizes.value == 0, 0, abs(a - B) / sizes).sum(-1)
        case "hamming":
            return bounded(a.value != B.value).mean(-1)
    raise InputError(f"the oracle has no formula for CDist's metric {metric!r}")


@validity_of("Inverse")
def _inverse(node: Validity) -> None:
    node.shape("X", "..., side, side")
    with np.errstate(all="ignore"):
        signs = np.linalg.slogdet(node["X"].astype(np.float64)).sign
    node.check(np.all(signs != 0), "each matrix of `X` must be invertible")


@formula
def Inverse(X: Bounded) -> Bounded:
    if not X.size:
        return X
    Y = np.linalg.inv(X.value)
    # Elimination with pivoting inverts a nearby X + E, which moves the result by Y E Y. It mixes rows, so each
    # element of E is in proportion to the largest of X: once for the factors, and once for each of two solves.
    E = X.radius + 3 * sum(summation_error(X.shape[-1])) * np.abs(X.value).max((-2, -1), keepdims=True)
    return Bounded(Y, np.abs(Y) @ E @ np.abs(Y))
