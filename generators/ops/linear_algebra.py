"""Distances and inverses."""

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.values import MODERATE

_RARE_METRICS = ("cityblock", "chebyshev", "cosine", "correlation", "braycurtis", "canberra", "hamming", "minkowski")
_OF_STATISTICS = ("jensenshannon", "seuclidean", "mahalanobis")
_BOOLEAN = "dice jaccard kulsinski matching rogerstanimoto russellrao sokalmichener sokalsneath yule"


def _samples(node: NodeBuilder, metric: str) -> None:
    """Rows of 0 and 1, distributions, or enough observations for their covariance to be well conditioned."""
    features = node.size("features", 4, tile=0) if metric == "mahalanobis" else node.size("features", 129)
    rows = node.length("rows of A", 17, empty=True), node.size("rows of B", 17, empty=True)
    for name, count in zip("AB", rows):
        shape = [count + 4 * features if name == "B" and metric == "mahalanobis" else count, features]
        values = node.floats(name, shape, weight=name == "B", values=("normal",))
        if metric == "jensenshannon":  # with some zeros, but no row of them
            node.input(name, np.where(np.arange(features) > 0, np.maximum(values + 1, 0), 1), shape)
        elif metric not in _OF_STATISTICS:
            node.input(name, values > 0, shape)


@generator
def CDist(node: NodeBuilder) -> None:
    common = node.one_of("metric", "sqeuclidean", "euclidean")
    metric = node.usually("rare metric", common, *_RARE_METRICS, *_OF_STATISTICS, *_BOOLEAN.split(), p=0.12)
    node.attribute("metric", metric)
    if metric in _OF_STATISTICS or metric in _BOOLEAN.split():
        _samples(node, metric)
        return
    # The angle to a row of zeros is undefined, and so is the correlation with a constant row.
    divides = metric in ("cosine", "correlation", "braycurtis")
    values = ("ties",) if metric == "hamming" else ("normal", "positive") if divides else MODERATE
    features = node.size("features", 129, low=3 if divides else 1)
    A = node.floats("A", [node.length("rows of A", 17, empty=True), features], values=values)
    shape = [node.size("rows of B", 17, empty=True), features]
    B = node.floats("B", shape, weight=True, values=values)
    if len(A) and len(B) > 1 and node.sometimes("a distance is zero"):
        node.input("B", np.concatenate([B[:-1], A[:1]]), shape, weight=True)


@generator
def Inverse(node: NodeBuilder) -> None:
    *batch, size = node.shape("X", (1, 2, 3), last=17, tile=32)
    shape = [*batch, size, size]
    normal = node.floats("X", shape, values=("normal",)).astype(np.float64)
    # All of these are well conditioned.
    form = node.usually("form", "dense", "zero diagonal", "triangular", "diagonally dominant", p=0.4)
    stretch = node.rng("stretch").uniform(0.5, 2, size)
    if form == "dense":
        X = np.linalg.qr(normal).Q * stretch if normal.size else normal
    elif form == "zero diagonal":  # needs pivoting
        X = np.roll(np.diag(stretch) + np.triu(normal, 2) / (4 * size or 1), 1, axis=-1)
    else:
        X = np.diag(stretch + 1) + (np.triu(normal) if form == "triangular" else normal) / (4 * size or 1)
    X = X * node.usually("magnitude", 1.0, 100.0, 0.01)
    node.input("X", X.astype(np.float32) if form == "dense" else X, shape)  # QR's last bits depend on the processor
