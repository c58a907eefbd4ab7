from backends.oracle.core.quantization import FINE_QUANTIZATION, FLOAT_ACTIVATIONS
from backends.oracle.recurrent import CLIPS_CELL_TOO, RANGE_OF_ALL, RANGE_OF_EACH_ROW, RANGE_OF_EACH_STEP
from conformance.rules import rule

DYNAMIC_QUANTIZATION = {
    FLOAT_ACTIVATIONS: (
        "The schema has no formula. ONNX Runtime quantizes the activations to uint8, and a runtime that only "
        "dequantizes the weights computes the same model more exactly."
    ),
}

_CLIPPING = {
    CLIPS_CELL_TOO: "`clip` applies to the input of activations, and the cell state is the input of the third.",
}
_RESTARTS = "Where `Y` is an output, each step restarts from the backend's own previous state."

rule(
    "DynamicQuantizeLSTM",
    reason=_RESTARTS,
    accepts={
        **DYNAMIC_QUANTIZATION,
        FINE_QUANTIZATION: (
            "Activations of 12 bits or more are right as well. A band for all that lies within 8 bits would grow with "
            "each step of the sequence and hide wrong scales, so that one needs a grant."
        ),
        **_CLIPPING,
        RANGE_OF_ALL: "Nothing says which states share a scale. ONNX Runtime keeps the finished ones if `Y` is absent.",
        RANGE_OF_EACH_STEP: "A kernel that takes one step at a time finds a narrower range, which is more exact.",
        RANGE_OF_EACH_ROW: "Kernels for quantized products often find a range for each row, which is more exact.",
    },
    gaps=[
        "The schema has no equations. Those of ONNX's LSTM are used, with `W` and `R` transposed.",
        "What is quantized together is not stated. As in ONNX Runtime, it is `X` up to the longest sequence, and "
        "at each step the hidden states of the batch.",
        "`Y` is zero past a sequence's end, as in ONNX Runtime. The final states of an empty sequence are open.",
    ],
)
rule(
    "AttnLSTM",
    reason=_RESTARTS,
    accepts=_CLIPPING,
    gaps=[
        "`QW`, `MW`, `V` and `M` are optional, but nothing is defined without them. They are always given.",
        "The last axis of `W` is stated as `input_size`. It also covers the attention state, which follows the input.",
        "As in ONNX Runtime, memory beyond `memory_seq_lens` is left out of the softmax.",
        "`Y` is zero past a sequence's end, as in ONNX Runtime. The final states of an empty sequence are open.",
        "Softmax is listed among the activations, without an axis. It is not drawn.",
    ],
)
