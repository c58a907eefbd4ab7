from backends.oracle.core.quantization import ROUNDS_AFTER_ZERO_POINT
from backends.oracle.integer_matmul import DEQUANTIZES_FIRST, SCALES_Y
from conformance.rules import rule
from conformance.rules.recurrent import DYNAMIC_QUANTIZATION

rule(
    "DynamicQuantizeMatMul",
    accepts=DYNAMIC_QUANTIZATION,
    gaps=["The schema has no formula. As in ONNX Runtime, DynamicQuantizeLinear is applied to all of `A`."],
)
rule(
    "MatMulIntegerToFloat",
    accepts={
        DEQUANTIZES_FIRST: "The schema has no formula, and the dequantized operands give the same sum.",
        SCALES_Y: "A scale for each column of `A` cannot be applied to an integer product. ONNX Runtime takes a 1-D "
        "`a_scale` for that of `B`, because its fusion can swap the two.",
    },
    gaps=[
        "A 1-D `a_scale` is said to have one element for each column of `A`, whereas MatMulInteger quantizes `A` by "
        "rows and ONNX Runtime scales the columns of `Y`. It is drawn with K = N, and either kind of column passes."
    ],
)
rule(
    "QGemm",
    accepts={ROUNDS_AFTER_ZERO_POINT: "The schema does not place the rounding."},
    gaps=[
        "The scale of `C` is stated with a `beta` that the op lacks. It is taken as 1.",
        "`y_scale` and `y_zero_point` are each said to make the output quantized, so they are drawn only together.",
    ],
)
rule(
    "MatMulInteger16",
    gaps=["The output is uint32 if both operands are unsigned, and int32 otherwise. Sums that overflow wrap around."],
)
