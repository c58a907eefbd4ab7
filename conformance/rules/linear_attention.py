from backends.oracle.linear_attention import EPSILON_ALWAYS_LARGE
from conformance.rules import rule

_BY_COLUMN = "The state's error is carried as the length of each column, which the delta rule does not stretch."

rule(
    "LinearAttention",
    reason=_BY_COLUMN,
    gaps=[
        "Which heads share is not stated. As in ONNX Runtime, consecutive ones do.",
        "Without `past_state`, nothing tells the dtype of `present_state`. It is that of `query`.",
    ],
)
rule(
    "GatedDeltaNet",
    reason=_BY_COLUMN,
    accepts={EPSILON_ALWAYS_LARGE: "The spec gives none, and this is the one of the published models."},
    gaps=[
        "`qk_l2_norm` has no stated epsilon. As in ONNX Runtime, 1e-6 is added under the root with a sigmoid gate, "
        "and 1e-12 otherwise.",
        "As in ONNX Runtime, the captured decay is 1 for a rule without one, and the captured key is normalized.",
    ],
)
rule(
    "Mamba2Verify",
    gaps=["The order within xBC and the taps is not stated. It is Mamba-2's: x, B, C, and the oldest sample first."],
)
