from conformance.rules import rule

INDETERMINATE = "Where an infinite input leads to 0 · inf or inf - inf, the element is open."

rule(
    "Gelu",
    "BiasGelu",
    "BiasSplitGelu",
    gaps=["The schema has no formula. Gelu is the exact one, with erf.", INDETERMINATE],
)
rule("QuickGelu", gaps=[INDETERMINATE])
rule(
    "FastGelu",
    reason="The constants may be exact, or rounded to the six digits that the schema prints.",
    gaps=["The shape of `bias` is not stated. As in ONNX Runtime, it is that of the last axis.", INDETERMINATE],
)
rule(
    "ScaledSiLU",
    reason="The roundings to the dtype that the schema prescribes are part of the formula.",
    gaps=[INDETERMINATE],
)
rule(
    "SwiGLU", reason="With `round_activation`, the rounding to the dtype is part of the formula.", gaps=[INDETERMINATE]
)
rule(
    "ParametricSoftplus",
    gaps=["`alpha` and `beta` are optional but have no default. Generated models state both.", INDETERMINATE],
)
rule(
    "ScaledTanh",
    gaps=[
        "The schema has no formula. It is alpha · tanh(beta · x), as among the activations of ONNX's LSTM.",
        "`alpha` and `beta` are optional but have no default. Generated models state both.",
    ],
)
rule(
    "BiasSoftmax",
    gaps=[
        "The text names a `broadcast_axis` that is no attribute. As in ONNX Runtime's CUDA kernel, it follows from "
        "the number of elements in `bias`.",
        "A row of nothing but -inf is open.",
    ],
)
