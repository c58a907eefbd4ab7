"""Several projections of one input, fused with what surrounds them."""

from backends.oracle.block_quantized import block_product, check_block_size, check_block_weights, check_quantization
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import split, stored
from backends.oracle.core.layers import rms_normalized
from backends.oracle.core.nonlinear import silu, swiglu
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.normalization import check_skip
from generators.dtypes import Array
from generators.errors import InputError


def _projected(x: Bounded, B: Array, scales: Bounded, bias: Bounded | None, n: int, **quantization: int) -> Bounded:
    return block_product(x, B, scales, None, None, bias, K=x.shape[-1], N=n, **quantization)


def _normalized(A: Bounded, skip: Bounded | None, scale: Bounded | None, epsilon: float) -> tuple[Bounded, Bounded]:
    """The projections' input, and the sum with `skip`."""
    total = A if skip is None else A + skip
    return total if scale is None else stored(stored(rms_normalized(stored(total), epsilon)) * scale), total


def _check_projections(node: Validity, **widths: str) -> None:
    """`widths` names the attribute that has each projection's number of outputs."""
    check_quantization(node)
    node.at_least(0, "epsilon")
    node.shape("A", "*rows, K")
    node.shape("norm_scale", "K")
    check_skip(node, "A")
    node.check(node.has("norm_scale") or not node.has("skip"), "`skip` needs `norm_scale`")
    node.check(
        node.has("skip") or not node.wants("input_skip_bias_sum"), "the output `input_skip_bias_sum` needs `skip`"
    )
    for name, width in widths.items():
        check_block_weights(node, f"{name}_B", f"{name}_scales", width)
        node.shape(f"{name}_bias", width)


@validity_of("MatMulNBitsMlp")
def _mlp(node: Validity) -> None:
    _check_projections(node, gate="N", up="N")


@formula
def MatMulNBitsMlp(
    A: Bounded,
    skip: Bounded | None,
    norm_scale: Bounded | None,
    gate_B: Array,
    gate_scales: Bounded,
    gate_bias: Bounded | None,
    up_B: Array,
    up_scales: Bounded,
    up_bias: Bounded | None,
    *,
    K: int,
    N: int,
    activation: str,
    epsilon: float = 1e-5,
    **quantization: int,
) -> tuple[Bounded, Bounded]:
    if activation != "silu":
        raise InputError(f"the schema does not define the activation {activation!r}")
    x, total = _normalized(A, skip, norm_scale, epsilon)
    gate = stored(_projected(x, gate_B, gate_scales, gate_bias, N, **quantization))
    up = stored(_projected(x, up_B, up_scales, up_bias, N, **quantization))
    return stored(silu(gate)) * up, total


@validity_of("MatMulNBitsQkv")
def _qkv(node: Validity) -> None:
    _check_projections(node, q="Nq", k="Nkv", v="Nkv")


@formula
def MatMulNBitsQkv(
    A: Bounded,
    skip: Bounded | None,
    norm_scale: Bounded,
    q_B: Array,
    q_scales: Bounded,
    q_bias: Bounded | None,
    k_B: Array,
    k_scales: Bounded,
    k_bias: Bounded | None,
    v_B: Array,
    v_scales: Bounded,
    v_bias: Bounded | None,
    *,
    K: int,
    Nq: int,
    Nkv: int,
    epsilon: float = 1e-6,
    **quantization: int,
) -> tuple[Bounded, ...]:
    x, total = _normalized(A, skip, norm_scale, epsilon)
    return (
        _projected(x, q_B, q_scales, q_bias, Nq, **quantization),
        _projected(x, k_B, k_scales, k_bias, Nkv, **quantization),
        _projected(x, v_B, v_scales, v_bias, Nkv, **quantization),
        total,
    )


@validity_of("MatMulNBitsQLoRA")
def _qlora(node: Validity) -> None:
    node.at_least(1, "K", "N")
    node.one_of("bits", 2, 4, 8)
    node.one_of("lora_bits", 2, 4, 8)
    check_quantization(node)
    check_block_size(node, "lora_block_size")
    node.shape("X", "*rows, K")
    check_block_weights(node, "W", "scales", "N")
    node.let(down_blocks=-(-node.K // node.lora_block_size))
    node.let(rank=node["lora_A_scales"].size // node.down_blocks)
    node.let(up_blocks=-(-node.rank // node.lora_block_size))
    node.shape("lora_A_scales", "rank, down_blocks", "rank * down_blocks")
    node.shape("lora_B_scales", "N, up_blocks", "N * up_blocks")
    node.shape("lora_A", "rank | 0, down_blocks, lora_block_size * lora_bits // 8")
    node.shape("lora_B", "N, up_blocks | 0, lora_block_size * lora_bits // 8")
    node.computes(*node.rows, node.rank)


@formula
def MatMulNBitsQLoRA(
    X: Bounded,
    W: Array,
    scales: Bounded,
    lora_A: Array,
    lora_A_scales: Bounded,
    lora_B: Array,
    lora_B_scales: Bounded,
    *,
    K: int,
    N: int,
    bits: int = 4,
    block_size: int = 32,
    lora_bits: int = 8,
    lora_block_size: int = 32,
    accuracy_level: int = 0,
) -> Bounded:
    base = _projected(X, W, scales, None, N, bits=bits, block_size=block_size, accuracy_level=accuracy_level)
    if not lora_B.size:
        return base
    rank, adapter = lora_A_scales.size // -(-K // lora_block_size), {"bits": lora_bits, "block_size": lora_block_size}
    down = _projected(X, lora_A, lora_A_scales, None, rank, accuracy_level=accuracy_level, **adapter)
    return stored(base) + stored(_projected(stored(down), lora_B, lora_B_scales, None, N, **adapter))


@validity_of("RouterGateUpProj")
def _router_gate_up(node: Validity) -> None:
    node.one_of("activation", "swiglu")
    node.shape("X", "*rows, K")
    node.shape("W", "K, columns")
    node.require("0 <= router_size <= columns", "(columns - router_size) % 2 == 0")
    node.computes(*node.rows, node.columns)


@formula
def RouterGateUpProj(
    X: Bounded,
    W: Bounded,
    *,
    router_size: int,
    activation: str = "swiglu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
) -> tuple[Bounded, Bounded]:
    Y = X @ W
    gate, up = split(stored(Y[..., router_size:]), 2)
    return Y[..., :router_size], swiglu(gate, up, activation_alpha, activation_beta, limit if limit > 0 else None)
