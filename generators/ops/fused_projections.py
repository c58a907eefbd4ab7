"""Several projections of one input, fused with what surrounds them."""

from generators.builder import NodeBuilder
from generators.ops import generator, generator_except
from generators.values import MODERATE


def _projection(node: NodeBuilder, codes: str, scales: str, n: int, k: int, bits: int, block_size: int) -> None:
    blocks = -(-k // block_size)
    node.quantized(codes, [n, blocks, block_size * bits // 8], weight=True)
    node.scales(scales, [n, blocks], 4 / 2**bits / k**0.5)


def _normalized_projections(node: NodeBuilder, widths: dict[str, int], *, normalized: bool) -> None:
    bits = node.option("bits", 8, 2, p=0.15)
    block_size = node.usually("block_size", 32, 16, 64, p=0.15)
    k = block_size * node.size("blocks", 4, tile=8) - node.usually("last block is short by", 0, 8, 1, p=0.1)
    node.attribute("K", k)
    node.attribute("block_size", block_size)
    node.option("accuracy_level", 4, 4, 1)
    shape = [*node.shape("A", ranks=(2, 2, 1), last=9), k]
    node.floats("A", shape, values=MODERATE)
    has_skip = normalized and node.has("skip", p=0.5)
    if has_skip:
        node.floats("skip", shape, values=MODERATE)
    else:
        node.output("input_skip_bias_sum", False)
    if normalized:
        node.option("epsilon", 1e-3, 0.25, p=0.4)
        node.floats("norm_scale", [k], weight=True, values=MODERATE)
    for name, n in widths.items():
        _projection(node, f"{name}_B", f"{name}_scales", n, k, bits, block_size)
        if node.has(f"{name}_bias", p=0.25):
            node.floats(f"{name}_bias", [n], weight=True, values=MODERATE)


@generator
def MatMulNBitsMlp(node: NodeBuilder) -> None:
    n = node.size("N", 33)
    node.attribute("N", n)
    node.attribute("activation", "silu")
    _normalized_projections(node, {"gate": n, "up": n}, normalized=node.has("norm_scale", p=0.6))


@generator
def MatMulNBitsQkv(node: NodeBuilder) -> None:
    n = node.size("Nkv", 16)
    widths = {"q": n * node.one_of("query heads per group", 1, 2, 4), "k": n, "v": n}
    node.attribute("Nq", widths["q"])
    node.attribute("Nkv", n)
    _normalized_projections(node, widths, normalized=True)


@generator
def MatMulNBitsQLoRA(node: NodeBuilder) -> None:
    k, n, rank = node.size("K", 129), node.size("N", 33), node.size("rank", 33)
    bits, block_size = node.option("bits", 8, 2), node.option("block_size", 16, 64)
    k += block_size * node.or_long("run of blocks", 0, tile=16)
    node.attribute("K", k)
    node.attribute("N", n)
    node.option("accuracy_level", 4, 4, 1, 2, 3)
    node.floats("X", [*node.shape("X", ranks=(1, 2, 0), last=9), k])
    _projection(node, "W", "scales", n, k, bits, block_size)
    bits, block_size = node.option("lora_bits", 4, 2), node.option("lora_block_size", 16, 64)
    empty = node.usually("empty adapters", "", "AB", "A", "B", p=0.15)
    for name, rows, columns, axis in (("A", rank, k, 0), ("B", n, rank, 1)):
        shape = [rows, -(-columns // block_size), block_size * bits // 8]
        node.scales(f"lora_{name}_scales", shape[:2], 4 / 2**bits / columns**0.5)
        shape[axis] *= name not in empty
        node.quantized(f"lora_{name}", shape, weight=True)


@generator_except({"activation=other": "only swiglu is defined"})
def RouterGateUpProj(node: NodeBuilder) -> None:
    k, router_size, inter = node.size("K", 129), node.size("router_size", 17), node.size("inter", 33)
    node.attribute("router_size", router_size)
    node.option("activation")
    node.option("activation_alpha", 1.702, 0.5)
    node.option("activation_beta", 1.0, -0.5)
    node.option("limit", 0.8, 7.0, -1.0, p=0.4)
    node.dtype("X", "bfloat16", "float16", p=0.5)
    node.exact_values()
    node.floats("X", [*node.shape("X", ranks=(1, 2), last=17), k], values=MODERATE)
    node.floats("W", [k, router_size + 2 * inter], scale=k**-0.5, weight=True, values=MODERATE)
