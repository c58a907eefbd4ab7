from conformance.rules import rule

rule(
    "CDist",
    reason="Euclidean distances may be computed as |a|² + |b|² - 2ab, with the cancellation that this brings.",
    gaps=[
        "The metrics are named but not defined. They are those of SciPy's `cdist`, with p = 2 for minkowski.",
        "As in SciPy, seuclidean and mahalanobis take their variances from the rows of both inputs.",
        "For the boolean metrics any number but 0 is true, and a distance of 0 / 0 is open.",
        "No input gives the weights of wminkowski, so it is not judged. ONNX Runtime has only euclidean and "
        "sqeuclidean.",
    ],
)
rule("Inverse", reason="The bound is that of elimination with pivoting, and grows with the condition of the matrix.")
