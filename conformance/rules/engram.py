from conformance.rules import rule

_GAPS = [
    "Overflow and sign are not stated. As in ONNX Runtime, products wrap in the ids' dtype, and a hash is the "
    "remainder that is not negative.",
    "What replaces the history before a segment is not stated. In ONNX Runtime it is `eos_token_id`, else `pad_id`.",
]

rule("NGramHashMapping", gaps=_GAPS)
rule(
    "VarlenNGramHashMapping",
    gaps=[*_GAPS, "Without `past_segment_ids`, the history is in the first token's segment, as in ONNX Runtime."],
)
