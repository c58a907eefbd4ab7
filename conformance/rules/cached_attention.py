from backends.oracle.cached_attention.group_query import EVERY_POSITION, READS_INPUTS
from conformance.rules import rule

_QUANTIZED = "Where a new cache entry is near a tie, the attention is judged on the code that the backend stored."
_WINDOW = "`local_window_size` counts the query's own token, as in ONNX Runtime."
_INT4 = "A 4-bit code is stored plus 8, the even channel in the low half of its byte, as in ONNX Runtime."
_FLOAT8 = "How a number is rounded to float8 is not stated. It saturates, and may pass through float16."
_PADDING = "Output rows of padding are open, and so are the cache's rows beyond a sequence's tokens."

rule(
    "GroupQueryAttention",
    reason=_QUANTIZED,
    accepts={
        EVERY_POSITION: (
            "The schema says that a first prompt uses only the first element, which describes a shortcut of the "
            "CPU kernel. ONNX Runtime's CUDA kernel and OpenVINO use all of them, as the input's shape promises."
        ),
        READS_INPUTS: "The schema says so of the CUDA kernel. The CPU kernel reads them back from the cache.",
    },
    gaps=[
        "Unless past and present share a buffer, the schema makes `present` as long as past and new together, "
        "but no runtime grows a cache that has room. Any length that holds the tokens is right.",
        _PADDING,
        _WINDOW,
        "`softcap` comes before `attention_bias`, `head_sink` overrides `smooth_softmax`, and a `scale` of 0 means "
        "the default, as in ONNX Runtime.",
        "With `qk_output=1`, `output_qk` is what enters the softmax, as in ONNX Runtime. Masked elements are open, "
        "and so are those that `attention_bias` hides with -inf.",
        "The result of a query whose keys are all hidden with -inf is open.",
        "With empty `key` and `value`, the cache holds this step's tokens already, as in ONNX Runtime.",
        "Integer codes are rounded to nearest, ties to even, and saturate.",
        _INT4,
        _FLOAT8,
    ],
)
rule(
    "SparseAttention",
    gaps=[
        _PADDING,
        "What a layout without its diagonal, or with blocks above it, means is not stated. None is generated.",
    ],
)
rule(
    "DynamicSparseAttention",
    reason=_QUANTIZED,
    gaps=[
        _PADDING,
        "How long `present` is is not stated. Any length that holds the tokens is right.",
        "A `scale` of 0 is taken as it stands, as in ONNX Runtime. In the other attention ops it means the default.",
        "`committed_length` is taken to count the tokens before this step.",
        "What the outputs hold when `validation_status` is not 0 is not stated, so only valid inputs are generated.",
    ],
)
rule(
    "PagedAttention",
    reason=_QUANTIZED,
    gaps=[_WINDOW, _INT4, _FLOAT8, "Positions in an unmapped page are left out of the softmax."],
)
rule(
    "SparsePagedAttention",
    reason=_QUANTIZED,
    gaps=[
        _WINDOW,
        "Selected positions that are unmapped, out of range or in the future are ignored, and a query that sees "
        "nothing gives zeros, as in the CUDA kernel.",
        "Whether a row that is both selected and in the window counts twice is not stated. None is generated.",
    ],
)
