"""The rules of validity of mixtures of experts, and of their router."""

import math

import numpy as np

from backends.oracle.block_quantized import check_block_size
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.weight_formats import packed_row_bytes
from generators.dtypes import name_of

_FLOATS = "float32", "float16", "bfloat16"
# The size of a block, and the type of its scale.
_FP4_BLOCKS = {"fp4": (32, "float8_e8m0fnu"), "wfp4afp8": (32, "float8_e8m0fnu"), "nvfp4": (16, "float8_e4m3fn")}
_GLOBAL_SCALES = "fc1_global_scale", "fc2_global_scale"
_ACTIVATION_SCALES = "fc1_act_scale", "fc2_act_scale", "fc1_act_block_scale", "fc2_act_block_scale"
_ZERO_POINTS = "fc1_zero_points", "fc2_zero_points", "fc3_zero_points"
_IQ2_XXS = 16

Layers = dict[str, tuple[str, str]]  # the names of each one's numbers of outputs and inputs


def _check_routing(node: Validity) -> None:
    """Takes the axes `rows` of the tokens as named."""
    node.let(tokens=math.prod(node.rows))
    node.shape("router_probs", "tokens, experts")
    node.require("hidden > 0", "1 <= k <= experts")
    node.one_of("normalize_routing_weights", 0, 1)
    node.computes(node.tokens, node.k, node.hidden)


def _is_fused(node: Validity) -> bool:
    """Whether FC1 holds both projections of a gate. Models older than `swiglu_fusion` interleave them without it."""
    return node.activation_type in ("swiglu", "geglu") and not node.has("fc3_experts_weights")


def _check_activation(node: Validity) -> None:
    node.one_of("activation_type", "relu", "gelu", "silu", "swiglu", "identity", "relu2", "geglu")
    node.one_of("swiglu_fusion", 0, 1, 2)
    node.one_of("swiglu_limit_after_activation", 0, 1)
    if node.swiglu_limit_after_activation:
        node.check(node.activation_type == "swiglu", "`swiglu_limit_after_activation` needs the activation swiglu")
    if node.activation_type == "geglu":
        node.check(node.swiglu_fusion, "the activation geglu needs a `swiglu_fusion` of 1 or 2")
    if node.activation_type in ("swiglu", "geglu") and node.swiglu_fusion:
        node.check(_is_fused(node), "with `swiglu_fusion`, FC1 holds FC3, so `fc3_experts_weights` must be absent")


def _check_layers(node: Validity, fc2_bits: int = 8) -> Layers:
    """All that MoE and QMoE share. Each element of FC2's tensor holds `8 / fc2_bits` weights."""
    node.shape("input", "_, hidden", "_, _, hidden")
    node.let(rows=node["input"].shape[:-1])
    _check_routing(node)
    node.one_of("use_sparse_mixer", 0, 1)
    node.check(not node.use_sparse_mixer or node.k == 2, f"the sparse mixer picks 2 experts, and `k` is {node.k}")
    _check_activation(node)

    node.shape("fc2_experts_weights", "experts, _, _")
    node.let(inter=node["fc2_experts_weights"][0].size * 8 // (fc2_bits * node.hidden))
    node.check(node.inter > 0, f"`fc2_experts_weights` must have weights for each of {node.hidden} hidden features")
    node.let(fc1_outputs=node.inter * (1 + _is_fused(node)))
    layers = {"fc1": ("fc1_outputs", "hidden"), "fc2": ("hidden", "inter")}
    if node.has("fc3_experts_weights"):
        layers["fc3"] = "inter", "hidden"
    else:
        names = filter(node.case.schema.has_input, ("fc3_experts_bias", "fc3_scales", "fc3_zero_points"))
        _check_absent(node, "without `fc3_experts_weights`", *names)
    for layer, (outputs, _) in layers.items():
        node.shape(f"{layer}_experts_bias", f"experts, {outputs}")
    node.computes(node.fc1_outputs, node.hidden + node.tokens)  # one expert at a time
    return layers


def _check_absent(node: Validity, when: str, *names: str) -> None:
    for name in names:
        node.check(not node.has(name), f"`{name}` must be absent {when}")


def _check_given(node: Validity, name: str, *dtypes: str) -> None:
    node.check(node.has(name), f"the quant_type {node.quant_type} needs `{name}`")
    dtype = name_of(node[name].dtype)
    node.check(dtype in dtypes, f"`{name}` must be {' or '.join(dtypes)} for this quantization, not {dtype}")


def _check_weights(node: Validity, layers: Layers, bits: dict[str, int]) -> None:
    """Older models declare the same bytes as (K, N), and do so in every layer."""

    def is_transposed(layer: str, outputs: str, inputs: str) -> bool:
        shape = node.experts, getattr(node, inputs), getattr(node, outputs) * bits[layer] / 8
        return bool(node[f"{layer}_experts_weights"].shape == shape)

    if not all(is_transposed(layer, *sizes) for layer, sizes in layers.items()):
        for layer, (outputs, inputs) in layers.items():
            row = inputs if bits[layer] == 8 else f"{inputs} * {bits[layer]} / 8"
            node.shape(f"{layer}_experts_weights", f"experts, {outputs}, {row}")


@validity_of("MoE")
def _moe(node: Validity) -> None:
    layers = _check_layers(node)
    _check_weights(node, layers, dict.fromkeys(layers, 8))


def _check_integer_experts(node: Validity, layers: Layers, bits: dict[str, int]) -> None:
    node.at_least(-1, "block_size")
    if node.block_size > 0:
        check_block_size(node)
        node.require("hidden % block_size == 0", "inter % block_size == 0")
    _check_weights(node, layers, bits)
    for layer, (outputs, inputs) in layers.items():
        _check_given(node, f"{layer}_experts_weights", "uint8")
        _check_given(node, f"{layer}_scales", *_FLOATS)
        blocks = f"{inputs} // block_size" if node.block_size > 0 else "1"
        node.shape(
            f"{layer}_scales", *[f"experts, {outputs}"] * (node.block_size <= 0), f"experts, {outputs}, {blocks}"
        )
        by_row = node[f"{layer}_scales"].ndim == 2
        axes, row = ("experts", outputs) if by_row else (f"experts, {outputs}", blocks)
        node.shape(f"{layer}_zero_points", f"{axes}, ceil({row} * {bits[layer]} / 8)")


def _check_int3_profile(node: Validity, layers: Layers, bits: dict[str, int]) -> None:
    settings = {"quant_type": "int", "activation_type": "swiglu", "weights_prepacked": 0, "swiglu_fusion": 1}
    for name, value in settings.items():
        node.check(getattr(node, name) == value, f"3-bit weights need `{name}` to be {value}")
    node.one_of("block_size", 32, 64, 128)
    node.check(bits["fc3"] == bits["fc1"], "beside 3-bit weights, `fc3_expert_weight_bits` must be that of FC1")
    _check_absent(node, "beside 3-bit weights", *_GLOBAL_SCALES, *_ACTIVATION_SCALES)
    node.check(node["input"].itemsize == 2, "3-bit weights need an `input` of float16 or bfloat16")
    for layer, (outputs, inputs) in layers.items():
        node.shape(f"{layer}_experts_weights", f"experts, {outputs}, {inputs} * {bits[layer]} / 8")
        _check_given(node, f"{layer}_scales", name_of(node["input"].dtype))
        if bits[layer] == 3:
            scales, zero_points = node[f"{layer}_scales"], f"{layer}_zero_points"
            rule = f"`{layer}_scales` of 3-bit weights must be finite and not negative"
            node.check(np.isfinite(scales).all() and (scales >= 0).all(), rule)
            fours = np.packbits(np.tile([0, 0, 1], scales.shape[-1]), bitorder="little")
            holds = not node.has(zero_points) or (node[zero_points] == fours).all()
            node.check(holds, f"each 3-bit code of `{zero_points}` must be 4, and the spare bits 0")


def _check_fp8_experts(node: Validity, layers: Layers) -> None:
    for layer, (outputs, inputs) in layers.items():
        _check_given(node, f"{layer}_experts_weights", "float8_e4m3fn")
        node.shape(f"{layer}_experts_weights", f"experts, {outputs}, {inputs}")
        if node.block_size > 0:
            _check_given(node, f"{layer}_scales", *_FLOATS)
            node.shape(f"{layer}_scales", f"experts, ceil({outputs} / block_size), ceil({inputs} / block_size)")
    if node.block_size > 0:
        _check_absent(node, "for weights with blocks of FP8", *_ACTIVATION_SCALES)


def _check_fp4_experts(node: Validity, layers: Layers) -> None:
    size, scale_type = _FP4_BLOCKS[node.quant_type]
    node.require(f"hidden % {size} == 0", f"inter % {size} == 0")
    for layer, (outputs, inputs) in layers.items():
        _check_given(node, f"{layer}_experts_weights", "uint8")
        # Only for NVFP4 does the schema settle which axis is packed.
        along_inputs = [f"experts, {outputs}, {inputs} // 2"] * (node.quant_type != "nvfp4")
        node.shape(f"{layer}_experts_weights", f"experts, {inputs}, {outputs} // 2", *along_inputs)
        _check_given(node, f"{layer}_scales", scale_type)
        node.shape(f"{layer}_scales", f"experts, {outputs}, {inputs} // {size}")


@validity_of("QMoE")
def _quantized_moe(node: Validity) -> None:
    node.one_of("quant_type", "int", "fp8", *_FP4_BLOCKS)
    node.one_of("weights_prepacked", -1, 0, 1)
    overrides = {layer: f"{layer}_expert_weight_bits" for layer in ("fc1", "fc2", "fc3")}
    widths = [4] if node.quant_type in _FP4_BLOCKS else [2, 3, 4, 8]
    for name in ("expert_weight_bits", *overrides.values()):
        node.one_of(name, *widths)
    bits = {layer: getattr(node, name) or node.expert_weight_bits for layer, name in overrides.items()}
    layers = _check_layers(node, 8 if node.quant_type == "fp8" else bits["fc2"])
    if _is_fused(node):
        node.one_of("fc3_expert_weight_bits", bits["fc1"])
    node.shape("router_weights", "tokens, experts")
    for layer in ("fc1", "fc2"):
        node.shape(f"{layer}_global_scale", "experts")
        node.shape(f"{layer}_act_scale", "experts | 1")

    if node.quant_type == "int":
        _check_integer_experts(node, layers, bits)
    else:
        node.check(node.activation_type != "geglu", "the activation geglu needs the quant_type int")
        _check_absent(node, f"for the quant_type {node.quant_type}", *_ZERO_POINTS)
        (_check_fp8_experts if node.quant_type == "fp8" else _check_fp4_experts)(node, layers)
        for name in _GLOBAL_SCALES if node.quant_type != "fp8" or node.block_size <= 0 else ():
            _check_given(node, name, "float32")
    if 3 in bits.values():
        _check_int3_profile(node, layers, bits)


@validity_of("MoEPacked")
def _packed_moe(node: Validity) -> None:
    node.shape("input", "*rows, hidden")
    _check_routing(node)
    node.shape("router_weights", "tokens, experts")
    if node.has("router_weights"):
        node.require("k <= 32", "routing_epsilon >= 0")
    else:
        node.require("k <= 16")
        unchanged = node.routing_epsilon == 0 and node.routed_scaling_factor == 1
        node.check(unchanged, "`routing_epsilon` and `routed_scaling_factor` need `router_weights`")
    node.one_of("activation_type", "swiglu", "relu2", "relu_squared")
    is_gated = node.activation_type == "swiglu"
    node.check(node.has("up_experts_weights") == is_gated, "`up_experts_weights` must be given exactly for swiglu")
    if not is_gated:
        node.check(node.gate_type == node.down_type == _IQ2_XXS, f"relu2 needs weights of the type {_IQ2_XXS}")
    node.shape("gate_experts_weights", "experts, inter, _")
    node.require("inter > 0", "hidden % 32 == 0", "inter % 32 == 0")
    for layer in ("gate", "up", "down") if is_gated else ("gate", "down"):
        outputs, inputs = ("hidden", "inter") if layer == "down" else ("inter", "hidden")
        row = packed_row_bytes(node, f"{layer}_type", inputs)
        node.shape(f"{layer}_experts_weights", f"experts, {outputs}, {row}")
    node.computes(node.inter, node.hidden + node.tokens)


@validity_of("MoEGroupRouter")
def _group_router(node: Validity) -> None:
    node.at_least(1, "top_k", "n_group", "topk_group", "group_topk")
    node.shape("expert_bias", "experts")
    node.require("experts % n_group == 0", "topk_group <= n_group", "top_k <= topk_group * (experts // n_group)")
    full_scores = node.wants("selection_scores")
    rule = "the outputs must be `router_probs` alone, or `selection_scores` with `router_weights`"
    node.check(full_scores == node.wants("router_weights") != node.wants("router_probs"), rule)
    if full_scores:
        node.require("n_group == 1", "experts <= 512")
    if node.has("projection_weight"):
        node.check(full_scores, "`projection_weight` needs the outputs `selection_scores` and `router_weights`")
        node.shape("logits", "tokens, width")
        node.shape("projection_weight", "experts, width")
        node.require("width > 0", "width % 256 == 0")
    else:
        node.shape("logits", "*rows, experts")
        node.let(tokens=math.prod(node.rows))
    node.computes(node.tokens, node.experts)
