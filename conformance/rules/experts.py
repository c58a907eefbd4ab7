from backends.oracle.block_quantized import INT8_ACTIVATIONS
from backends.oracle.core.quantization import ANY_QUANTIZATION
from backends.oracle.experts import ERF_GELU, EXCEPT_IN, LOOKUP_TABLES
from conformance.rules import rule

_GELU = {ERF_GELU: "The schema says only `gelu`. ONNX Runtime computes the tanh approximation."}
_TIES = "A token whose choice of experts hangs on a tie is open."
_GAPS = [
    "`router_probs` holds logits. As in ONNX Runtime, the weights are their softmax over all experts, or with "
    "`normalize_routing_weights` over the chosen ones.",
    _TIES,
    "`use_sparse_mixer` has no formula. That of the CUDA kernel is used: Phi-3.5-MoE's top 2, with a jitter of 0.01.",
    "With an activation that has no gate, FC3 multiplies the activated FC1, as in Mixtral.",
]

rule("MoE", accepts=_GELU, gaps=_GAPS)
rule(
    "QMoE",
    accepts={
        **_GELU,
        INT8_ACTIVATIONS: "The schema allows it at `accuracy_level=4`, and for 8-bit weights in blocks.",
        ANY_QUANTIZATION: "Where int8 is allowed, a runtime may also use shorter blocks, zero points or more bits.",
        LOOKUP_TABLES: "`accuracy_level=4` allows int8 arithmetic. ONNX Runtime rounds sums of four activations.",
        **dict.fromkeys(EXCEPT_IN.values(), "A runtime may quantize the input of one layer and not of the other."),
    },
    gaps=[
        *_GAPS,
        "By default, integer weights have a layout of the provider's own. The CPU's is used, which is the raw one.",
        "The two layouts of FP4 weights that `weights_prepacked` selects are stated only for `nvfp4`. As in ONNX "
        "Runtime, they hold for `fp4` too.",
        "`router_weights` are used as they are, or with `normalize_routing_weights` divided by their sum.",
    ],
)
rule("MoEPacked", gaps=["Without `router_weights`, a token whose choice of experts hangs on a tie is open."])
rule("MoEGroupRouter", gaps=[_TIES])
