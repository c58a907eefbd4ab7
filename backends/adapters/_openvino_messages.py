"""What the messages of OpenVINO mean, whether it is called directly or through ONNX Runtime's plugin."""

import re

from ._common import COMMON_INTERNAL_ERRORS, COMMON_REFUSALS, MissingOp, matches

# A failure to read the model is a clean refusal if it matches one of these, and none of INTERNAL_ERRORS.
REFUSALS = [
    *COMMON_REFUSALS,
    r"limitation: accepting only|expected \d+ to \d+ inputs, got",
    r"GatherBlockQuantized: .*(must be a multiple of block_size|must differ|rank must be >= 2|must be the last dim)",
    r"X and scale must be of same type",
    r"Cannot use both 'past' and 'extra_add'",
    r"Rank of the input data tensor has to be known",
    r"floating point, then `fmod` attribute must be set to 1",
]
INTERNAL_ERRORS = [
    *COMMON_INTERNAL_ERRORS,
    r"Any was not initialized",
    r"NullNode",
    r"While validating node",
    r"CALLBACK HAS THROWN",
    r"Unsupported input \w+ type, accepted .*, got: dynamic",  # an input that is skipped with an empty name
]
# Deliberate limits whose messages would pass for internal errors.
STATED_LIMITS = [
    r"FakeQuantize doesn't support non per-tensor quantization for axis",
    r"AvgPool: (Batch size|Channel count) is zero",
    r"^MaxPool: Batch size is zero|REFLECT padding mode requires",
    r"Interpolate only supports resize on spatial dimensions",
    r"Convolution .*Doesn't support dynamic weights shape",
    r"sliding_window_cache is only supported for batch_size == 1",
    r"GroupQueryAttention supports following element types",
    r"GroupQueryAttention requires matching k_quant_type and v_quant_type",
    r"cos_cache last dimension must be static",
    r"group_idx to be a 1D tensor with a static size",
    r"Softmax data rank needs to be known|DequantizeLinear cannot operate with dynamic shapes of input X",
    r"doesn't support (GatherND|Squeeze) operation with dynamic rank",  # of a NullNode it is a converter's slip
    r"Matmul doesn't support a degenerate case when (other ops are fused|bias is provided)",
    r"unsupported src_prc: (f8e|string)",
    r"(Unknown|Unsupported) activation function",  # an LSTM's, of those that ONNX calls optional
]
# A failure to compile or run is an internal error on a valid model, unless it matches one of these.
LATE_REFUSALS = [r"has unsupported '\w+' input precision", r"not able to be assigned on any pointed device"]
# Cut from messages, in this order.
CLUTTER = [
    r"(?s)\n(Summary:|To facilitate the conversion).*",
    r"Exception from \S+:\d+:?",
    r"(?s)Check '((?!Check ').)*?' failed at \S+:\d+:\s+(?=\S)",
    r" at \S+:\d+:?",
    r"FrontEnd API failed with \w+:?|Model wasn't fully converted\.|Failed operations detailed log:",
    r"Errors during ONNX translation:?|-- \S+ with a message:|-- Conversion is failed for: \S+",
    r"(?s)While (validating|converting) ONNX node '<Node\(\w+\): .*?>':?",
    r"(?s)While validating node '(?:\w+::)?(?P<keep>\w+) .*?' with friendly_name '.*?'",
    r"(?s) END: node: .*?CALLBACK HAS THROWN|Node \(\S*\): ",
    r"\[CPU\] | (node )?with name:? '.*?'|\b0x[0-9a-f]{6,}",
    r"(?P<keep>\b[A-Z][A-Za-z]+)_\d+\b",
]


def point_of(error: Exception) -> str:
    message = str(error)
    for pattern in CLUTTER:
        message = re.sub(pattern, lambda match: match.groupdict().get("keep", ""), message)
    return " ".join(message.split()) or " ".join(str(error).split())


def translated(error: Exception, refusals: list[str]) -> Exception:
    text, message = str(error), point_of(error)
    if unknown := re.search(
        r"(?:No conversion rule found for|does not support the following ONNX) operations: (\S+)", text
    ):
        return MissingOp(f"no conversion rule for {unknown[1].rstrip(',')}")
    if matches(STATED_LIMITS, message) or (matches(refusals, message) and not matches(INTERNAL_ERRORS, text)):
        return NotImplementedError(message)
    return RuntimeError(message)
