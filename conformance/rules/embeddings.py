from backends.oracle.embeddings import FIRST_ZERO, SUM_WITHOUT_SEGMENTS
from conformance.rules import rule
from conformance.rules.normalization import VARIANCE

_MASK_WITH_HOLES = {
    FIRST_ZERO: 'The index is the "position of first 0 in mask, or number of words". These differ if a 1 follows a 0.',
}
_NO_MASK = "Without `mask`, the mask index is 0, as in ONNX Runtime."

rule(
    "EmbedLayerNormalization",
    reason=VARIANCE,
    accepts={
        **_MASK_WITH_HOLES,
        SUM_WITHOUT_SEGMENTS: "The text of `embedding_sum` names words and positions. ONNX Runtime adds the segments.",
    },
    gaps=[_NO_MASK, "`mask_index_type` serves shape inference, and changes no output."],
)
rule(
    "QEmbedLayerNormalization",
    reason=VARIANCE,
    accepts=_MASK_WITH_HOLES,
    gaps=[_NO_MASK, "The shapes of the scales and zero points are not stated. As in ONNX Runtime, they are scalars."],
)
