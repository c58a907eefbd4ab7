"""Distances and inverses."""

import numpy as np

from generators.builder import NodeBuilder
from generators.ops import generator
from generators.values import MODERATE

_RARE_METRICS = ("cityblock", "chebyshev", "cosine", "correlation", "braycurtis", "canberra", "hamming", "minkowski")


@generator
def CDist(node: NodeBuilder) -> None:
    common = node.one_of("metric", "sqeuclidean", "euclidean")
    metric = node.usually("rare metric", common, *_RARE_METRICS, p=0.12)
    node.attribute("metric", metric)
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
    noise = node.floats("X", shape, values=("normal",)).astype(np.float64)
    # All of these are well conditioned.
    form = node.usually("form", "dense", "zero diagonal", "triangular", "diagonally dominant", p=0.4)
    stretch = node.rng("stretch").uniform(0.5, 2, size)
    if form == "dense":
        X = np.linalg.qr(noise).Q * stretch if noise.size else noise
    elif form == "zero diagonal":  # needs pivoting
        X = np.roll(np.diag(stretch) + np.triu(noise, 2) / (4 * size or 1), 1, axis=-1)
    else:
        X = np.diag(stretch + 1) + (np.triu(noise) if form == "triangular" else noise) / (4 * size or 1)
    node.input("X", X * node.usually("magnitude", 1.0, 100.0, 0.01), shape)
