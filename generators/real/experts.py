"""Mixtures of experts, as onnxruntime-genai's model builder writes them."""

from generators.real import MULTIPLY_ADDS, Architecture, form
from generators.real_builder import RealBuilder

# To keep a case within seconds, a node has only as many experts as fit into this many weights, but at least two.
_WEIGHTS = 32_000_000
_BLOCK = 32


def _layers(node: RealBuilder, model: Architecture) -> dict[str, tuple[int, int, int]]:
    """All but the weights. Returns their shapes: experts, N and K."""
    node.precision("input")
    each = 3 * model.hidden * model.expert_intermediate
    held = max(2, _WEIGHTS // each)
    experts = node.cut("experts", model.experts, held)
    chosen = min(node.cut("chosen experts", model.chosen_experts, held), experts)
    hidden = node.extent("hidden", model.hidden, _BLOCK)
    intermediate = node.extent("intermediate", model.expert_intermediate, _BLOCK)
    node.attributes(k=chosen, activation_type="swiglu", swiglu_fusion=1, **model.swiglu)
    node.attributes(normalize_routing_weights=1, use_sparse_mixer=0)

    batch, tokens = node.prompt_or_token(MULTIPLY_ADDS // (held * each))
    node.activations("input", [batch, tokens, hidden])
    node.floats("router_probs", [batch * tokens, experts])
    layers = {"fc1": (experts, 2 * intermediate, hidden), "fc2": (experts, hidden, intermediate)}
    for name, shape in layers.items():  # the builder writes zeros for a model without biases
        node.weights(f"{name}_experts_bias", shape[:2], 0.1 * ("biases" in model.has))
    return layers


@form("MoE", "float experts")
def float_experts(node: RealBuilder, model: Architecture) -> None:
    node.writes_inputs(8)
    for name, shape in _layers(node, model).items():
        node.weights(f"{name}_experts_weights", shape)


@form("QMoE", "quantized experts")
def quantized_experts(node: RealBuilder, model: Architecture) -> None:
    bits = node.one_of("bits", 4, 4, 8)
    node.writes_inputs(14)
    node.attributes(expert_weight_bits=bits, block_size=_BLOCK)
    for name, (experts, n, k) in _layers(node, model).items():
        node.dtype(f"{name}_scales", node.dtype("input"))
        node.packed(f"{name}_experts_weights", [experts, n, k * bits // 8])
        node.block_scales(f"{name}_scales", [experts, n, k // _BLOCK], bits, signed=True)
