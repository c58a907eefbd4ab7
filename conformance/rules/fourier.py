from conformance.rules import rule

_BOUND = "Every output of a signal is allowed the error of a sum over that whole signal."

rule("ComplexMul", gaps=["The schema has no text. The last axis is (real, imaginary), and the others broadcast."])
rule("ComplexMulConj", gaps=["The schema has no text. It is ComplexMul of `A` and the conjugate of `B`."])
rule("Rfft", reason=_BOUND, gaps=["The sign and scale are not stated. They are those of NumPy's `rfftn`."])
rule(
    "Irfft",
    reason=_BOUND,
    gaps=[
        "m bins could come from a signal of 2m - 2 or 2m - 1 elements. It is the even one, which Rfft asks for.",
        "The result is defined only for the spectrum of a real signal, so generated models have no other.",
    ],
)
