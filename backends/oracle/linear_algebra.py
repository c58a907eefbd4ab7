"""Distances and inverses."""

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded, summation_error
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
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


def _ratio(numerator: Bounded, denominator: Bounded) -> Output:
    """Libraries differ on what 0 / 0 is."""
    return Output(numerator / denominator, open=denominator.value == 0)


def _boolean_distances(A: Bounded, B: Bounded, metric: str) -> Output:
    """Any number but 0 is true."""
    a, b, n = A.value != 0, (B.value != 0).T, A.shape[1]
    both, only_a, only_b, neither = (bounded(x.astype(float) @ y) for x in (a, ~a) for y in (b, ~b))
    unlike = only_a + only_b
    match metric:
        case "dice":
            return _ratio(unlike, 2 * both + unlike)
        case "jaccard":
            return _ratio(unlike, both + unlike)
        case "kulsinski":
            return _ratio(unlike - both + n, unlike + n)
        case "matching":
            return _ratio(unlike, bounded(n))
        case "rogerstanimoto" | "sokalmichener":
            return _ratio(2 * unlike, both + neither + 2 * unlike)
        case "russellrao":
            return _ratio(n - both, bounded(n))
        case "sokalsneath":
            return _ratio(2 * unlike, both + 2 * unlike)
    return _ratio(2 * only_a * only_b, both * neither + only_a * only_b)  # yule


def _jensen_shannon_distances(A: Bounded, B: Bounded) -> Output:
    """Each row is scaled to a distribution first."""
    p, q = (A / A.sum(-1, keepdims=True))[:, None], (B / B.sum(-1, keepdims=True))[None]
    mean = (p + q) / 2
    left, right = (f.where(x.value == 0, 0, x * f.log(x / mean)) for x in (p, q))
    distances = f.sqrt((left + right).sum(-1) / 2)
    return Output(distances, open=np.isnan(distances.value))


def _whitened_distances(A: Bounded, B: Bounded, metric: str) -> Output:
    """No input gives the variances, so they are those of the rows of both."""
    rows, differences = f.concatenate([A, B]), A[:, None] - B
    if not differences.size:
        return Output(differences.sum(-1))
    centered = rows - rows.mean(0, keepdims=True)
    if metric == "seuclidean":
        variances = f.square(centered).sum(0) / (len(rows) - 1)
        return Output(f.sqrt((f.square(differences) / variances).sum(-1)), open=bool((variances.value == 0).any()))
    precision = Inverse(centered.transpose() @ centered / (len(rows) - 1))
    return Output(f.sqrt((differences @ precision * differences).sum(-1)))


@validity_of("CDist")
def _cdist(node: Validity) -> None:
    node.one_of("metric", *_METRICS.split())
    node.shape("A", "M, N")
    node.shape("B", "K, N")
    node.computes(node.M, node.K, max(node.N, 1))
    if node.metric == "jensenshannon":
        node.within("A", 0)
        node.within("B", 0)
    if node.metric == "mahalanobis" and node.M * node.K * node.N:
        node.computes(node.N, node.N)
        rows = np.nan_to_num(np.concatenate([node["A"], node["B"]]).astype(np.float64), posinf=0, neginf=0)
        rule = "for mahalanobis, the rows of `A` and `B` must have a covariance that is invertible"
        node.check(len(rows) > node.N and np.linalg.matrix_rank(rows - rows.mean(0)) == node.N, rule)


@formula
def CDist(A: Bounded, B: Bounded, *, metric: str = "sqeuclidean") -> Bounded | Output:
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
        case "jensenshannon":
            return _jensen_shannon_distances(A, B)
        case "seuclidean" | "mahalanobis":
            return _whitened_distances(A, B, metric)
        case "wminkowski":
            raise InputError("CDist's metric 'wminkowski' has no defined result, since no input gives its weights")
    return _boolean_distances(A, B, metric)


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
