from backends.oracle.core.quantization import ROUNDS_AFTER_ZERO_POINT
from backends.oracle.quantized import REDUCES_NONE, SCALES_FIRST
from conformance.rules import rule

EXACT_CODES = "A code must be exact, except within rounding error of a tie."
EITHER_ORDER = {
    ROUNDS_AFTER_ZERO_POINT: (
        "The schema does not say whether the zero point is added before or after rounding. That matters only on "
        "an exact tie with an odd zero point."
    ),
}
ROUNDING = "Rounding and saturation are not described. As in QuantizeLinear, ties go to even and results saturate."
_NO_AXIS = "Several scales without an `axis` are invalid by the text. As in ONNX Runtime, they go along axis 1."
_EMPTY_AXES = {
    REDUCES_NONE: "`axes` is required, yet its text has a default. Whether an empty list means it is not said."
}

rule("QuantizeLinear", reason=EXACT_CODES, gaps=[_NO_AXIS, "The code of a NaN is open."])
rule(
    "DequantizeLinear",
    accepts={SCALES_FIRST: "That is the same formula as one multiply-add, and differs only by its roundings."},
    gaps=[_NO_AXIS, "The schema does not say what `x - x_zero_point` gives if it overflows int32. That is open."],
)
rule(
    "QLinearAdd",
    "QLinearMul",
    "QLinearSigmoid",
    "QLinearLeakyRelu",
    "QLinearWhere",
    "QLinearConcat",
    reason=EXACT_CODES,
    accepts=EITHER_ORDER,
    gaps=[ROUNDING],
)
rule(
    "QLinearSoftmax",
    reason=EXACT_CODES,
    accepts=EITHER_ORDER,
    gaps=[ROUNDING, "An omitted `axis` is the schema's -1 for every `opset`, though Softmax had 1 before opset 13."],
)
rule(
    "QLinearReduceMean",
    reason=EXACT_CODES,
    accepts={**EITHER_ORDER, **_EMPTY_AXES},
    gaps=[ROUNDING, "The mean of no elements is open."],
)
rule("ReduceSumInteger", accepts=_EMPTY_AXES)
