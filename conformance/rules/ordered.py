from conformance.rules import rule

_LAYOUT = "A tensor has the shape of its matrices, whatever its order. The tiled orders are tried on whole tiles only."
_ROUNDING = "Rounding is not specified. As in ONNX Runtime's CUDA kernels, ties go to even and results saturate."
_WEIGHTS = "Weights in a tiled order keep the shape of the untransposed matrix, as those in ORDER_COL do."

rule("DequantizeWithOrder", gaps=[_LAYOUT])
rule("QuantizeWithOrder", "QOrderedGelu", "QOrderedLayerNormalization", gaps=[_LAYOUT, _ROUNDING])
rule(
    "QOrderedMatMul",
    gaps=[_LAYOUT, _ROUNDING, _WEIGHTS, "alpha is `scale_A * scale_B / scale_Y`, and beta is `scale_C / scale_Y`."],
)
rule(
    "QOrderedAttention",
    gaps=[
        _LAYOUT,
        _ROUNDING,
        _WEIGHTS,
        "The stages are those of ONNX Runtime's CUDA kernel. Q * K is quantized before it is divided by the root of "
        "the head size. A stage whose optional scale is absent is not quantized.",
        "Masked keys have no weight. The result of a query whose keys are all masked is open.",
        "The schema calls `qkv_hidden_sizes` unsupported, but the CUDA kernel requires it. Both forms are tried.",
    ],
)
rule(
    "QOrderedLongformerAttention",
    reason="Between the projections and the output, values may be stored in float16.",
    gaps=[
        _LAYOUT,
        _ROUNDING,
        _WEIGHTS,
        "As in ONNX Runtime's CUDA kernel, the biases are in steps of their projection's output scale.",
        "The result of a masked token is open.",
    ],
)
