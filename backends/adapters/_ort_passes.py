"""The passes of ONNX Runtime's optimiser, in the order in which they run."""

import re

# Its log names these only as one transformer for each level, but each can be turned off.
RULES = {
    "Level1_RuleBasedTransformer": (
        "EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination "
        "PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion GemmTransposeFusion "
        "NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion "
        "LabelEncoderFusion"
    ),
    "Level2_RuleBasedTransformer": "ClipQuantRewrite ReluQuantRewrite",
}


def passes(log: str) -> list[str]:
    """From the log of a session's start."""
    names = re.findall(r"GraphTransformer (\w+) modified", log)
    # This one runs last, but makes the others run again on float32 weights, and so only paves their way.
    names.sort(key=lambda name: name != "FuseFp16InitializerToFp32NodeTransformer")
    # A transformer comes before its rules, or turning off all later passes would always lay their faults to it.
    return list(dict.fromkeys(one for name in names for one in (name, *RULES.get(name, "").split())))
