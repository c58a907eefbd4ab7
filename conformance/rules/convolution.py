from conformance.rules import rule
from conformance.rules.quantized import EITHER_ORDER, EXACT_CODES

rule(
    "FusedConv",
    "NhwcFusedConv",
    gaps=[
        "`activation`, `activation_params` and `Z` are not described. As in ONNX Runtime, `Z` is added before the "
        "activation, the parameters are those of the ONNX op of that name, and without a name there is none.",
    ],
)
rule(
    "NhwcConv",
    gaps=[
        "The text is copied from Conv and gives channels-first shapes. As in ONNX Runtime's tests, `X`, `W` and `Y` "
        "all have their channels last.",
    ],
)
rule(
    "QLinearConv",
    reason=EXACT_CODES,
    accepts=EITHER_ORDER,
    gaps=["The schema has no text. It is ONNX's QLinearConv; `channels_last` applies to `x` and `y`, but not to `w`."],
)
rule(
    "ConvTransposeWithDynamicPads",
    gaps=[
        "The schema has no text. It is ONNX's ConvTranspose with `pads` as an input, which is 0 if absent.",
        "As in ONNX Runtime, SAME overrides `Pads` and never pads by less than 0. Under VALID, `Pads` must be 0.",
    ],
)
rule(
    "WordConvEmbedding",
    gaps=[
        "The schema has no formula. As in ONNX Runtime, it is the maximum of tanh(convolution + `B`) over a word's "
        "windows. Character 0 is padding, and a word shorter than the window has one window.",
        "The embedding of an empty word is open.",
    ],
)
