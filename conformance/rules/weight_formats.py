from conformance.rules import rule

rule(
    "MatMulBnb4",
    gaps=["The 16 levels and the order within a byte are not stated. Those of bitsandbytes are used."],
)
rule(
    "MatMulFpQ4",
    gaps=[
        "The blob's layout is not stated. That of MLAS is used: column by column, each block has a float32 scale, a "
        "zero point if its type has one (else it is 8), and codes 0 to 15 of each 32 in the low halves of 16 bytes."
    ],
    mostly_refused="The kernel needs AVX-512.",
)
rule("MatMulBlockQuantizedFp8Weight", gaps=["The cast of `A / a_scale` to float8 saturates, as QuantizeLinear's does."])
rule(
    "GatherPacked",
    "MatMulPacked",
    reason="The `gguf` package decodes the blocks.",
)
