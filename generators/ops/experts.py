"""Mixtures of experts, and their router."""

from collections.abc import Iterator
from math import prod

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.choices import TILE
from generators.ops import generator, generator_except
from generators.ops.block_quantized import pack
from generators.ops.weight_formats import PACKINGS, packed_rows
from generators.traits import op_traits
from generators.values import MODERATE

_IQ2_XXS = 16


def _tokens(node: NodeBuilder, hidden: int) -> int:
    """Gives the input, and returns its number of tokens."""
    leading = [*node.one_of("batch axes", [], [node.batch(2, empty=False)]), node.length("tokens", 9, empty=True)]
    node.floats("input", [*leading, hidden], values=MODERATE)
    return prod(leading)


def _scores(node: NodeBuilder, tokens: int, experts: int, mean: float | None = None, gap: float = 0.6) -> None:
    """Without ties, even in bfloat16, since the op does not say who wins them."""
    if mean is None:  # a softmax does not see it, unless it forgets to take the largest score off
        mean = node.usually("mean score", 0.0, *[100.0] * (node.dtype("router_probs") != "bfloat16"), p=0.1)
    rng = node.rng("router_probs")
    ranks = rng.random((tokens, experts)).argsort(axis=-1) - experts / 2
    node.input("router_probs", mean + gap * (ranks + rng.uniform(0, 0.3, ranks.shape)), [tokens, experts])


def _routing(node: NodeBuilder, hidden: int, *, mixes_sparsely: bool) -> tuple[int, int]:
    """Returns the numbers of tokens and experts."""
    tokens = _tokens(node, hidden)
    if node.option("use_sparse_mixer", *[1] * mixes_sparsely, p=0.08):
        node.attribute("k", 2)
        _scores(node, tokens, 8, mean=-3, gap=0.04)  # only experts within 2% of the best share its weight
        return tokens, 8
    experts = node.usually("experts", 3, *[1, 2, 4, 5, 8] * 2, *[11, 35] * (hidden <= 16), p=0.6)
    experts = node.or_long("experts", experts, tile=64)
    node.attribute("k", min(node.one_of("k", 1, 2, 2, 3, 1, 2, 4, 5), experts))
    node.attribute("normalize_routing_weights", node.usually("normalize_routing_weights", 1, 0, p=0.25))
    _scores(node, tokens, experts)
    return tokens, experts


def _layers(node: NodeBuilder, hidden: int, inter: int, *, only_swiglu: bool = False) -> Iterator[tuple[str, int, int]]:
    """Draws the activation, and yields each layer's name with its numbers of outputs and inputs."""
    others = *["relu", "gelu", "silu", "identity"] * 3, "relu2", "geglu"
    activation = "swiglu" if only_swiglu else node.usually("activation_type", "swiglu", *others, p=0.45)
    node.attribute("activation_type", activation)
    fusion = 0
    if activation in ("swiglu", "geglu"):
        apart = 2, *[0, 0] * (activation == "swiglu")  # 0 takes a third layer
        share = node.share_using("fc3_experts_weights", 0.15)
        fusion = 1 if only_swiglu else node.usually("swiglu_fusion", 1, *apart, p=share)
    node.attribute("swiglu_fusion", fusion)
    if activation == "swiglu":
        node.option("activation_alpha", 1.702, 0.5, p=0.5)
        node.option("activation_beta", 1.0, -0.5, p=0.5)
        if node.option("swiglu_limit", 0.7, 1.5, 7.0, p=0.6) and not only_swiglu:
            node.option("swiglu_limit_after_activation", 1, p=0.2)
    yield "fc1", inter * (2 if fusion else 1), hidden
    yield "fc2", hidden, inter
    if not fusion and (activation == "swiglu" or (activation == "silu" and node.has("fc3", p=0.5))):
        yield "fc3", inter, hidden


def _bias(node: NodeBuilder, layer: str, experts: int, n: int) -> None:
    if node.has(f"{layer}_experts_bias"):
        node.floats(f"{layer}_experts_bias", [experts, n], scale=0.5, weight=True, values=MODERATE)


@generator
def MoE(node: NodeBuilder) -> None:
    hidden, inter = node.size("hidden", 33), node.size("inter", 33)
    node.dtype("input", "float32", "float16", "bfloat16", p=0.2)
    _, experts = _routing(node, hidden, mixes_sparsely=True)
    for layer, n, k in _layers(node, hidden, inter):
        node.floats(f"{layer}_experts_weights", [experts, n, k], scale=k**-0.5, weight=True, values=MODERATE)
        _bias(node, layer, experts, n)


def _integer_weights(
    node: NodeBuilder, layer: str, shape: list[int], bits: int, block_size: int | None, asymmetric: bool
) -> None:
    experts, n, k = shape
    node.quantized(f"{layer}_experts_weights", [experts, n, k * bits // 8], weight=True, dtype=np.uint8)
    blocks = [experts, n, k // block_size] if block_size else [experts, n]
    node.scales(f"{layer}_scales", blocks, 3 / 2**bits / k**0.5, dtype=node.dtype("input"))
    if asymmetric != node.sometimes(f"{layer}_zero_points differ", p=0.04):
        spread = 0 if bits == 3 else 2 ** (bits - 2)
        codes = 2 ** (bits - 1) + node.rng(f"{layer}_zero_points").integers(-spread, spread + 1, blocks)
        node.input(f"{layer}_zero_points", pack(codes, bits), weight=True, dtype=np.uint8)


def _float_weights(node: NodeBuilder, layer: str, shape: list[int], quant_type: str, block_size: int | None) -> None:
    experts, n, k = shape
    if quant_type == "fp8":
        node.floats(f"{layer}_experts_weights", shape, 50, weight=True, values=["normal"], dtype="float8_e4m3fn")
        if block_size:
            blocks = [experts, -(-n // block_size), -(-k // block_size)]
            node.scales(f"{layer}_scales", blocks, 0.02 / k**0.5, dtype=np.float32)
            return
    else:
        node.quantized(f"{layer}_experts_weights", [experts, k, n // 2], weight=True, dtype=np.uint8)
        size, dtype = (32, "float8_e8m0fnu") if quant_type == "fp4" else (16, "float8_e4m3fn")
        scales = node.rng(f"{layer}_scales").uniform(4, 32, (experts, n, k // size))
        node.input(f"{layer}_scales", scales, weight=True, dtype=dtype)
    if layer != "fc3":
        node.scales(f"{layer}_global_scale", [experts], 0.02 / k**0.5)


_NO_FORMULA = "the schema does not say how `wfp4afp8` quantizes the activations"


@generator_except(
    {f"fc{layer}_act_{scale}=present": _NO_FORMULA for layer in "12" for scale in ("scale", "block_scale")}
)
def QMoE(node: NodeBuilder) -> None:
    quant_type = node.option("quant_type", "fp4", "nvfp4", "fp8", "nvfp4", "fp4", p=0.17)
    bits = {"fp4": 4, "nvfp4": 4, "fp8": 8}.get(quant_type) or node.usually("bits", 4, 8, 8, 8, 8, 2, 2, 3, p=0.45)
    node.attribute("expert_weight_bits", bits)
    if bits == 3:
        node.dtype("input", "float16", "bfloat16")
        node.attribute("weights_prepacked", 0)
        block_size: int | None = node.one_of("block_size", 32, 64)
    elif quant_type in ("int", "fp8"):
        node.option("weights_prepacked", 0, p=0.5)
        block_size = node.usually("block_size", None, 16, 32, 32, 64, p=node.share_using("block_size", 0.6))
    else:
        node.attribute("weights_prepacked", node.usually("weights_prepacked", 1, -1, 0))
        block_size = node.one_of("block_size", None, 32 if quant_type == "fp4" else 16)
    node.attribute("block_size", block_size)
    node.dtype("input", "float32", "float16", "float16", "float16", "bfloat16", p=0.2)
    node.option("accuracy_level", 4, 4, 1, p=0.25)
    unit = 32 if "fp4" in quant_type else block_size or 4
    hidden, inter = (
        unit * node.size(name, 9 if unit == 4 else 2, tile=TILE // unit, p=0.03) for name in ("hidden", "inter")
    )

    node.weigh(unit)
    tokens, experts = _routing(node, hidden, mixes_sparsely=quant_type == "int" and bits != 3)
    if experts != 8 and node.has("router_weights", p=0.15):
        node.floats("router_weights", [tokens, experts], scale=0.5, values=["positive"])
    own_widths = node.share_using("fc1_expert_weight_bits", 0.06)
    mixed = quant_type == "int" and bits != 3 and node.sometimes("layers have widths of their own", p=own_widths)
    asymmetric = node.has("zero points", p=0.3)
    for layer, n, k in _layers(node, hidden, inter, only_swiglu=bits == 3 or quant_type != "int"):
        width = node.one_of(f"{layer}_expert_weight_bits", 4, 8, 2) if mixed else None
        node.attribute(f"{layer}_expert_weight_bits", width)
        if layer == "fc1" and n > inter:  # FC3 is stored in it
            node.attribute("fc3_expert_weight_bits", width)
        if quant_type == "int":
            _integer_weights(node, layer, [experts, n, k], width or bits, block_size, asymmetric)
        else:
            _float_weights(node, layer, [experts, n, k], quant_type, block_size)
        _bias(node, layer, experts, n)


@generator
def MoEPacked(node: NodeBuilder) -> None:
    node.dtype("input", "float16", "bfloat16", p=0.25)  # through three layers, bfloat16's bound is often loose
    small = [packed_type for packed_type, packing in PACKINGS.items() if packing.elements <= 64]
    types = dict.fromkeys(["gate", "down"], _IQ2_XXS)
    if node.option("activation_type", "relu2", "relu_squared", p=0.08) == "swiglu":
        names = "gate", "up", "down"
        types = {name: node.usually(f"{name}_type", 2, *small * 6, *PACKINGS, p=0.8) for name in names}
    else:
        node.attribute("up_type", -1)
    blocks = {name: max(PACKINGS[packed_type].elements, 32) for name, packed_type in types.items()}
    hidden, inter = max(blocks["gate"], blocks.get("up", 0)), blocks["down"]
    tokens, experts = _tokens(node, hidden), node.size("experts", 4 if hidden * inter < 10_000 else 2)
    node.attribute("k", min(node.one_of("k", 1, 2, 3), experts))
    node.option("normalize_routing_weights", 0)
    _scores(node, tokens, experts)
    if node.has("router_weights"):
        node.floats("router_weights", [tokens, experts], scale=0.5, values=["positive"])
        node.option("routing_epsilon", 0.1, 0.5, 1e-20, p=0.5)
        node.option("routed_scaling_factor", 2.5, p=0.5)
    for name, packed_type in types.items():
        node.attribute(f"{name}_type", packed_type)
        n, k = (hidden, inter) if name == "down" else (inter, hidden)
        packed_rows(node, f"{name}_experts_weights", packed_type, [experts, n], k)


@generator
def MoEGroupRouter(node: NodeBuilder) -> None:
    full_scores = node.sometimes("full scores", p=0.3)
    node.output("router_probs", not full_scores)
    node.output("selection_scores", full_scores)
    node.output("router_weights", full_scores)
    groups = 1 if full_scores else node.one_of("n_group", 1, 2, 3, 4, 8)
    group_size, kept = node.size("group size", 33), node.size("topk_group", groups)
    experts = groups * group_size
    node.attribute("n_group", groups)
    node.attribute("topk_group", kept)
    node.attribute("top_k", node.size("top_k", min(kept * group_size, 9)))
    node.option("group_topk", 1, 3, 40)
    node.option("router_sentinel", -30.0, 0.0, p=0.5)
    if full_scores and node.has("projection_weight"):
        width = node.one_of("width", 256, 512)
        node.floats("logits", [node.length("tokens", 17, empty=True), width], values=MODERATE)
        node.floats("projection_weight", [experts, width], scale=width**-0.5, weight=True, values=MODERATE)
    else:
        node.floats("logits", [*node.shape("logits", ranks=(1, 2), last=9), experts], scale=1.5, values=MODERATE)
    node.floats("expert_bias", [experts], scale=0.2, weight=True, values=["normal", "positive", "negative", "small"])


@op_traits("QMoE")
def _quantized_expert_traits(case: Case) -> dict[str, str | bool]:
    first, second = (case.value(f"{layer}_zero_points") is None for layer in ("fc1", "fc2"))
    return {"zero points in one layer only": first != second}
