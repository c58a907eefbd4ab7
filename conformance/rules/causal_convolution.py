from conformance.rules import rule

rule(
    "CausalConvWithState",
    gaps=["For an `ndim` of 2 or 3, neither the padding of the other axes nor the state is defined. It is not drawn."],
)
