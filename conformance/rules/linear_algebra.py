from conformance.rules import rule

rule(
    "CDist",
    reason="Euclidean distances may be computed as |a|² + |b|² - 2ab, with the cancellation that this brings.",
    gaps=[
        "The metrics are named but not defined. They are those of SciPy's `cdist`, with p = 2 for minkowski.",
        "The suite has no formula for the boolean metrics, for jensenshannon, or for those that need weights or "
        "variances (mahalanobis, seuclidean, wminkowski). ONNX Runtime has only euclidean and sqeuclidean.",
    ],
)
rule("Inverse", reason="The bound is that of elimination with pivoting, and grows with the condition of the matrix.")
