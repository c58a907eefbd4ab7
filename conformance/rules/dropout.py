from conformance.rules import rule

_BOUND = (
    "The backend chooses what to drop. The output must agree with its mask, and the share that it keeps must be "
    "one that a fair draw misses less than once in 10¹² times."
)
_GAPS = [
    "An omitted `ratio` is said both to copy the input and to default to 0.5. It is 0.5, as in ONNX's Dropout.",
    "What `seed` draws is not stated, so it is not judged.",
]
_BITS = (
    "The layout of the mask is not stated. As in ONNX Runtime's CUDA kernel, it has one axis, and element n is bit "
    "n % 32 of word n // 32. The spare bits of the last word are open."
)

rule("BiasDropout", reason=_BOUND, gaps=_GAPS, random=True)
rule("BitmaskDropout", "BitmaskBiasDropout", reason=_BOUND, gaps=[*_GAPS, _BITS], random=True)
