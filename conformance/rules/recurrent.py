from backends.oracle.core.quantization import FLOAT_ACTIVATIONS
from backends.oracle.recurrent import CLIPS_CELL_TOO
from conformance.rules import rule

DYNAMIC_QUANTIZATION = {
    FLOAT_ACTIVATIONS: (
        "The schema has no formula. ONNX Runtime quantizes the activations to uint8, and a runtime that only "
        "dequantizes the weights computes the same model more exactly."
    ),
}

rule(
    "DynamicQuantizeLSTM",
    reason="Where `Y` is an output, each step restarts from the backend's own previous state.",
    accepts={
        **DYNAMIC_QUANTIZATION,
        CLIPS_CELL_TOO: "`clip` applies to the input of activations, and the cell state is the input of the third.",
    },
    gaps=[
        "The schema has no equations. Those of ONNX's LSTM are used, with `W` and `R` transposed.",
        "What is quantized together is not stated. As in ONNX Runtime, it is `X` up to the longest sequence, and "
        "at each step the hidden states of the running sequences.",
        "`Y` is zero past a sequence's end, as in ONNX Runtime. The final states of an empty sequence are open.",
    ],
)
