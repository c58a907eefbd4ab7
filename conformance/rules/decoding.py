from conformance.rules import rule

rule(
    "BifurcationDetector",
    gaps=[
        "The text appends the predictions that start at the bifurcation, and returns the start of the n-gram. That "
        "would keep the unverified tokens, and compare the n-gram again in the next call. As in ONNX Runtime and "
        "OpenVINO, the predictions up to and with the bifurcation are appended, and the index follows the n-gram.",
        "Which n-gram size decides is not stated. As in ONNX Runtime, it is the longest that occurs in the source.",
    ],
)
rule(
    "DynamicTimeWarping",
    reason="Any path is right whose cost is within the rounding of the sums of the lowest.",
)
rule(
    "SpeculativePrefixCommit",
    gaps=[
        "A commit writes to a raw device address, which a generated model cannot own. So generated models have only "
        "muted and invalid requests, and the result ring is not judged. The formula covers commits too.",
        "The new lengths and what makes a state invalid are not stated. They follow ONNX Runtime's CUDA kernel.",
    ],
)
