from backends.oracle.rotary import SCALE_MULTIPLIES
from conformance.rules import rule

rule(
    "RotaryEmbedding",
    accepts={SCALE_MULTIPLIES: "The schema does not say what is scaled, and this is what MRotaryEmbedding does."},
    gaps=[
        "What `scale` applies to is not stated. ONNX Runtime's kernel does not use it.",
        "A single position is that of the first token of every sequence, as in ONNX Runtime.",
        "`is_packed_batching` only allows a sequence that is longer than the tables, as in ONNX Runtime.",
    ],
)
rule(
    "MRotaryEmbedding",
    gaps=["What `scale` applies to is not stated. As in ONNX Runtime, it multiplies the cosines and sines."],
)
rule(
    "RMSNormRotary",
    reason="One bound covers the rotary arithmetics that `prefill_numerics` and `use_fp32_arithmetic` select.",
    gaps=["With `flatten_batch`, positions are those of one sequence of all the tokens, as in the CUDA kernel."],
)
