from backends.oracle.core.quantization import ANY_QUANTIZATION, ROUNDS_AFTER_ZERO_POINT
from backends.oracle.integer_matmul import DEQUANTIZES_FIRST
from conformance.rules import rule
from conformance.rules.recurrent import DYNAMIC_QUANTIZATION

rule(
    "DynamicQuantizeMatMul",
    accepts={
        **DYNAMIC_QUANTIZATION,
        ANY_QUANTIZATION: "What lies between those two is right as well, such as a scale for each row, or more bits.",
    },
    gaps=["The schema has no formula. As in ONNX Runtime, DynamicQuantizeLinear is applied to all of `A`."],
)
rule(
    "MatMulIntegerToFloat",
    accepts={DEQUANTIZES_FIRST: "The schema has no formula, and the dequantized operands give the same sum."},
    gaps=[
        "A 1-D `a_scale` has one element for each column of `A`, whereas MatMulInteger quantizes `A` by rows. One that "
        "fits only the columns of `B` is taken for that of `B`, because ONNX Runtime's fusion can swap the two."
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
