from conformance.rules import rule
from conformance.rules.activations import INDETERMINATE

rule(
    "GatedAdd",
    reason="The roundings to the dtype that the schema prescribes are part of the formula.",
    gaps=[INDETERMINATE],
)
rule("Affine", "BiasAdd", "Scale", gaps=[INDETERMINATE])
rule(
    "ImageScaler",
    gaps=[
        "The schema has no formula. As in ONNX Runtime, it is scale · input + bias. An omitted `bias` is zero.",
        INDETERMINATE,
    ],
)
rule("IsAllFinite", gaps=["`isinf_only` and `isnan_only` exclude each other, as in ONNX Runtime's CUDA kernel."])
