from backends.oracle.core.windows import AUTO_PAD_ROUNDS_UP, KEEPS_OUTSIDE_WINDOW, NEGATIVE_PADDING
from conformance.rules import rule
from conformance.rules.quantized import EITHER_ORDER, EXACT_CODES, ROUNDING

_GEOMETRY = {
    NEGATIVE_PADDING: (
        "Where a stride exceeds the kernel, the pooling ops' formula for SAME can give a negative padding. Some "
        "runtimes then crop the input, and others pad by 0."
    ),
    KEEPS_OUTSIDE_WINDOW: (
        "With `ceil_mode`, the formula for the output's size can count a window that holds no input. ONNX has "
        "since dropped that window from its own pooling ops."
    ),
    AUTO_PAD_ROUNDS_UP: "The formulas for `auto_pad` have no `ceil_mode`, but its description makes no exception.",
}
_EMPTY_WINDOW = "A window that holds no input is open."

rule(
    "QLinearAveragePool",
    reason=EXACT_CODES,
    accepts={**EITHER_ORDER, **_GEOMETRY},
    gaps=[
        ROUNDING,
        _EMPTY_WINDOW,
        "`count_include_pad` counts the pixels of `pads`, but not what `ceil_mode` adds beyond them. The schema refers "
        "to AveragePool, which ONNX Runtime and the node tests of onnx 1.19 compute so. The reference evaluator of "
        "onnx 1.24 counts both, and so does the one node test that it now generates for this.",
    ],
)
rule("QLinearGlobalAveragePool", reason=EXACT_CODES, accepts=EITHER_ORDER, gaps=[ROUNDING])
rule(
    "NhwcMaxPool",
    accepts=_GEOMETRY,
    gaps=["The schema has no text. It is ONNX's MaxPool with the channels last.", _EMPTY_WINDOW],
)
rule(
    "MaxpoolWithMask",
    accepts={NEGATIVE_PADDING: _GEOMETRY[NEGATIVE_PADDING]},
    gaps=[
        "The schema has no text. It is ONNX's MaxPool over the pixels whose mask is not 0. The planes of `M` repeat "
        "over those of `X`.",
        "ONNX Runtime takes a 0 to end its row of the window, and never masks the first pixel of an image. An "
        "element is open where either matters, and where its whole window is masked.",
    ],
)
