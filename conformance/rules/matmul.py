from conformance.rules import rule

_VECTORS = "`transA` and `transB` do nothing to a 1-D operand, as in ONNX Runtime."
_BATCH = "`transBatchA` and `transBatchB` move the first axis behind the batch axes, ahead of `transA` and `transB`."
_ACTIVATIONS = (
    "The activations are not listed. Those that ONNX Runtime fuses are used, and an omitted parameter has the "
    "default of the ONNX op."
)

rule("TransposeMatMul", gaps=[_VECTORS])
rule("FusedMatMul", gaps=[_VECTORS, _BATCH])
rule("FusedMatMulActivation", gaps=[_VECTORS, _BATCH, _ACTIVATIONS, "`activation_axis` is the axis of Softmax."])
rule(
    "FusedGemm",
    gaps=[
        "`activation` is optional and has no default. Without it, the op is the Gemm that its text says it is.",
        _ACTIVATIONS,
        "No rounding is specified for integer types, so they are drawn only with whole `alpha` and `beta`, and Relu.",
    ],
)
rule(
    "GemmFloat8",
    gaps=[
        "The schema has no formula. That of cuBLASLt, which the CUDA kernel calls, is used: `scaleY` * "
        "activation(`alpha` * `scaleA` * `scaleB` * A @ B + `beta` * C), where GELU is the tanh approximation.",
        "A float8 output saturates. With any other output, `scaleY` is drawn only as 1.",
    ],
)
rule(
    "SparseToDenseMatMul",
    gaps=[
        "`B` is called N-dimensional, but shape inference takes only a matrix, so only that is drawn.",
        "No rounding is specified for integer types, so they are drawn only with a whole `alpha`.",
    ],
)
