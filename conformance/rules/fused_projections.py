from conformance.rules import rule
from conformance.rules.block_quantized import ACCURACY_LEVELS

_ZERO_POINTS = "There are no zero points, so MatMulNBits' default applies."

rule("MatMulNBitsMlp", accepts=ACCURACY_LEVELS, gaps=[_ZERO_POINTS, "No activations are listed. Only `silu` is drawn."])
rule("MatMulNBitsQkv", accepts=ACCURACY_LEVELS, gaps=[_ZERO_POINTS])
rule("MatMulNBitsQLoRA", accepts=ACCURACY_LEVELS)
