from backends.oracle.block_quantized import (
    BFLOAT16_ACTIVATIONS,
    FLOAT16_ACTIVATIONS,
    INT8_ACTIVATIONS,
    INT8_ACTIVATIONS_IN_PARTS,
)
from backends.oracle.core.quantization import ANY_QUANTIZATION
from backends.oracle.permitted import WITHIN_BFLOAT16, WITHIN_FLOAT16
from conformance.rules import rule

ACCURACY_LEVELS = {
    INT8_ACTIVATIONS: "`accuracy_level=4` lets a runtime quantize `A` to int8, in the weights' blocks.",
    INT8_ACTIVATIONS_IN_PARTS: "`accuracy_level` is a minimum. ONNX Runtime splits longer blocks, which is more exact.",
    FLOAT16_ACTIVATIONS: "`accuracy_level=2` lets a runtime cast `A` to float16.",
    BFLOAT16_ACTIVATIONS: "`accuracy_level=3` lets a runtime cast `A` to bfloat16.",
    WITHIN_FLOAT16: "`accuracy_level=2` is a minimum, so a runtime may hold `A` more exactly, as in int16.",
    WITHIN_BFLOAT16: "`accuracy_level=3` is a minimum, so a runtime may hold `A` more exactly, as in float16 or int16.",
    ANY_QUANTIZATION: "`accuracy_level=4` is a minimum, so a runtime may use shorter blocks, zero points or more bits.",
}

rule(
    "MatMulNBits",
    reason="With a 16-bit dtype, the dequantized weights may be stored in it.",
    accepts=ACCURACY_LEVELS,
    gaps=["`g_idx` has no description. As in GPTQ, it names each input feature's block of scales and zero points."],
)
rule(
    "GatherBlockQuantized",
    gaps=[
        "Packed `zero_points` have no stated layout. As in ONNX Runtime, each row is packed like `data` and padded to "
        "a whole byte.",
        "For packed `data`, the text packs the last axis and ONNX Runtime's shape inference packs `quantize_axis`. "
        "Only cases in which the two are one are drawn.",
    ],
)
