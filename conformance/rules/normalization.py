from conformance.rules import rule

VARIANCE = (
    "The variance may be taken in one pass, as mean(x²) - mean(x)², if the mean's magnitude is at most 8, or at "
    "most 8 standard deviations. Under a larger mean, the cancellation of that method is a fault."
)
_STATISTICS = "The shape of the statistics is not stated. It is the input's, with 1 for each normalized axis."

rule(
    "SkipLayerNormalization",
    reason=VARIANCE,
    gaps=[
        "The schema has no formula. `input + skip + bias` is normalized over its last axis.",
        "The schema gives `input` three axes. As in ONNX Runtime, (tokens, hidden_size) is valid too.",
        _STATISTICS,
    ],
)
rule(
    "SkipSimplifiedLayerNormalization",
    gaps=[
        "The schema has no formula. `input + skip + bias` is divided by its root mean square over the last axis.",
        "No mean is subtracted, so the values of `mean` are open. OpenVINO gives the mean of the squares.",
        "As in ONNX Runtime, `skip` broadcasts over the batch as that of SkipLayerNormalization does.",
        _STATISTICS,
    ],
)
rule(
    "SimplifiedLayerNormalization",
    gaps=[
        "The schema has no formula, and no shape for `scale`. Both are as in ONNX's RMSNormalization.",
        "`stash_type` is the dtype of `inv_std_var`, and does not lower the precision of a float64 model.",
        f"{_STATISTICS} The statistics of an empty row are open.",
    ],
)
rule("GroupNorm", reason=VARIANCE)
rule(
    "SkipGroupNorm",
    reason=VARIANCE,
    gaps=["The shapes of `skip` are stated only for channels last. Otherwise it is (N, C) or has the shape of `X`."],
)
