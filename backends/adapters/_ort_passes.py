"""The passes of ONNX Runtime's optimiser, in the order in which they run."""

import os
import re
import tempfile
from collections.abc import Callable

# Its log names these only as one transformer for each level, but each can be turned off.
RULES = {
    "Level1_RuleBasedTransformer": (
        "EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination "
        "PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion GemmTransposeFusion "
        "NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion MatMul_BatchNormalization_Fusion"
    ),
    "Level2_RuleBasedTransformer": "ClipQuantRewrite ReluQuantRewrite",
}


def passes(start_a_session: Callable[[], object]) -> list[str]:
    """From the log of a session, which goes to the standard error."""
    kept = os.dup(2)
    with tempfile.TemporaryFile() as log:
        try:
            os.dup2(log.fileno(), 2)
            start_a_session()
        finally:
            os.dup2(kept, 2)
            os.close(kept)
        log.seek(0)
        text = log.read().replace(b"\0", b"").decode("ascii", "replace")  # on Windows it is UTF-16
    names = re.findall(r"GraphTransformer (\w+) modified", text)
    # This one runs last, but makes the others run again on float32 weights, and so only paves their way.
    names.sort(key=lambda name: name != "FuseFp16InitializerToFp32NodeTransformer")
    return list(dict.fromkeys(one for name in names for one in (*RULES.get(name, "").split(), name)))
