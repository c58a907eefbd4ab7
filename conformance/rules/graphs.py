from backends.oracle.block_quantized import INT8_ACTIVATIONS, INT8_ACTIVATIONS_IN_PARTS
from backends.oracle.core.quantization import ANY_QUANTIZATION
from backends.oracle.core.windows import AUTO_PAD_ROUNDS_UP, KEEPS_OUTSIDE_WINDOW, NEGATIVE_PADDING
from backends.oracle.graphs.fused import MERGED_QUANTIZATIONS, QUANTIZED_BIAS, QUANTIZED_WEIGHTS
from backends.oracle.graphs.nodes import DECIMAL_DEFAULTS
from conformance.rules import rule
from generators.graphs.case import GRAPH

rule(
    GRAPH,
    reason="In a graph it is carried from node to node, with room for a fusion's other order of steps.",
    accepts={
        INT8_ACTIVATIONS: "A product with quantized weights is fused to one that quantizes its activations, by design.",
        INT8_ACTIVATIONS_IN_PARTS: "That product takes a block of more than 256 weights in parts.",
        ANY_QUANTIZATION: "That product may also hold its activations more exactly than in int8.",
        QUANTIZED_BIAS: "An integer kernel takes its bias in those steps, so an optimiser quantizes it, by design.",
        QUANTIZED_WEIGHTS: "ONNX Runtime quantizes them by design, so that an integer kernel can take the node.",
        MERGED_QUANTIZATIONS: "ONNX Runtime does so by design, and has a session option to turn it off.",
        DECIMAL_DEFAULTS: "The text says 1e-05, and the schema holds the nearest float32. Only float64 shows it.",
        NEGATIVE_PADDING: "ONNX's formula for SAME padding has no floor, though its reference has one.",
        KEEPS_OUTSIDE_WINDOW: "Only later opsets say that such a window is dropped.",
        AUTO_PAD_ROUNDS_UP: "ONNX's formulas for `auto_pad` with `ceil_mode` differ from one opset to the next.",
    },
)
