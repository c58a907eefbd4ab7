from conformance.rules import rule

_POSITIONS = "The rounding error of a position carries into the weights. Near a tie, either nearest pixel is right."

rule(
    "GridSample",
    reason=_POSITIONS,
    gaps=[
        "The details follow PyTorch, to which the schema refers: `nearest` rounds ties to even, and `bicubic` has "
        "the coefficient -0.75 and pads each of its 16 pixels on its own.",
    ],
)
rule(
    "CropAndResize",
    reason=_POSITIONS,
    gaps=[
        "The text gives the output with its channels last, and the output's description with them first. As in "
        "ONNX Runtime, they are first.",
        "As in ONNX Runtime, `nearest` rounds ties up, and a crop of size 1 samples the middle of its box.",
    ],
)
