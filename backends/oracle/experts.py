"""Mixtures of experts, and their router."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from backends.oracle.block_quantized import INT8_ACTIVATIONS, sums_apart
from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.context import Diagnosis, Reading, current, defect, dtype_of, envelope, reading, the_case
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.layers import biased
from backends.oracle.core.nonlinear import fast_gelu, gelu, relu, silu, swiglu
from backends.oracle.core.quantization import (
    ANY_QUANTIZATION,
    FLOAT_ACTIVATIONS,
    dequantized_weights,
    int8_steps,
    unpack,
)
from backends.oracle.permitted import within_level
from backends.oracle.weight_formats import E2M1, unpacked_rows
from generators.dtypes import Array
from generators.errors import InputError

TANH_GELU = Reading("Gelu by tanh")
ERF_GELU = Reading("Gelu by erf")
EVERY_LAYER = Reading("in every layer")  # has its input quantized
EXCEPT_IN = {"fc1": Reading("except in FC1"), "fc2": Reading("except in FC2")}
LOOKUP_TABLES = Reading("2-bit products from int8 tables of sums of activations", of_activations=True)
INPUT_AS_ZERO = Diagnosis("`input` is taken as zero")
QUANTIZES_TWICE = Diagnosis("quantizes weights without zero points a second time")
UNASKED_LOOKUP_TABLES = Diagnosis("takes 2-bit products from int8 lookup tables")
WEIGHTS_IN_BFLOAT16 = Diagnosis("the dequantized weights are rounded to bfloat16")
RETURNS_ZEROS = Diagnosis("returns zeros")
ALWAYS_NORMALIZES = Diagnosis("always normalizes the routing weights")
_JITTER = 0.01  # of Phi-3.5-MoE's sparse mixer

Layer: TypeAlias = Callable[[Bounded, int], Bounded]  # one expert's projection of some tokens


@dataclass(frozen=True)
class Routes:
    experts: Array  # (tokens, k)
    weights: Bounded  # (tokens, k)
    undecided: Array  # (tokens,): a near tie could have gone another way


def _best(scores: Bounded, k: int) -> tuple[Array, Array]:
    """The positions of the k highest of each row, and whether the next one is too near to tell."""
    order = np.argsort(-scores.value, axis=-1, kind="stable")
    low, _, high = (np.take_along_axis(end, order, -1) for end in scores.ends())
    return order[:, :k], low[:, :k].min(-1, initial=np.inf) <= high[:, k:].max(-1, initial=-np.inf)


def _at(x: Bounded, positions: Array) -> Bounded:
    return x.rearranged(lambda array: np.take_along_axis(array, positions, -1))


def _routes(logits: Bounded, k: int, normalize: int, weights: Bounded | None = None, epsilon: float = 0) -> Routes:
    # Kernels may rank the probabilities, in which logits that differ by a rounding fall together.
    experts, undecided = _best(logits.widened(f.FUNCTION_UNITS * current().arithmetic.unit), k)
    if weights is not None:
        chosen = _at(weights, experts)
        total = chosen.sum(-1, keepdims=True) + epsilon
        return Routes(experts, f.where(total.value == 0, 0, chosen / total) if normalize else chosen, undecided)
    if normalize:
        return Routes(experts, f.softmax(_at(logits, experts)), undecided)
    return Routes(experts, _at(f.softmax(logits), experts), undecided)


def _sparse_mixer(logits: Bounded) -> Routes:
    """Twice, the best remaining expert gets its softmax weight among the remaining ones that come near it."""
    experts, undecided = _best(logits, 2)
    weights = []
    for rank in range(2):
        best = _at(logits, experts[:, rank : rank + 1])
        margin = 2 * _JITTER * f.maximum(abs(logits), best) - (best - logits)
        taken = (np.arange(logits.shape[-1]) == experts[:, :1]) & bool(rank)
        undecided = undecided | (np.abs(margin.value) < margin.radius).any(-1)
        weights.append(f.softmax(f.where(taken | (margin.value < 0), -np.inf, logits)).max(-1))
    return Routes(experts, f.stack(weights, -1), undecided)


def _mixture(input: Bounded, routes: Routes, expert: Layer) -> Output:
    tokens = input.reshape(len(routes.experts), input.shape[-1])
    results = f.zeros(*routes.experts.shape, input.shape[-1])
    for number in np.unique(routes.experts):
        rows, ranks = np.nonzero(routes.experts == number)
        results[rows, ranks] = f.stored(expert(tokens[rows], number))
    output = f.stored(results * f.stored(routes.weights)[..., None]).sum(1)
    return Output(output.reshape(*input.shape), open=routes.undecided.reshape(*input.shape[:-1], 1))


def _activation(name: str) -> Callable[[Bounded], Bounded]:
    if name == "gelu":
        return gelu if reading(TANH_GELU, ERF_GELU) == ERF_GELU else fast_gelu
    if name in ("relu2", "relu_squared"):
        return lambda x: f.square(relu(x))
    return {"relu": relu, "silu": silu, "geglu": fast_gelu, "identity": Bounded.copy}[name]


def _feed_forward(
    fc1: Layer,
    fc2: Layer,
    fc3: Layer | None,
    activation_type: str = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    swiglu_fusion: int = 0,
    swiglu_limit: float | None = None,
    swiglu_limit_after_activation: int = 0,
) -> Layer:
    def expert(x: Bounded, number: int) -> Bounded:
        gate, up = f.stored(fc1(x, number)), None if fc3 is None else f.stored(fc3(x, number))
        if up is None and activation_type in ("swiglu", "geglu"):
            gate, up = f.split(gate, 2) if swiglu_fusion == 2 else (gate[:, 0::2], gate[:, 1::2])
        if up is None:
            hidden = _activation(activation_type)(gate)
        elif activation_type != "swiglu":
            hidden = f.stored(_activation(activation_type)(gate)) * up
        elif swiglu_limit_after_activation and swiglu_limit is not None:
            activated = f.minimum(gate * f.sigmoid(activation_alpha * gate), swiglu_limit)
            hidden = activated * (f.clip(up, -swiglu_limit, swiglu_limit) + activation_beta)
        else:
            hidden = swiglu(gate, up, activation_alpha, activation_beta, swiglu_limit)
        return fc2(f.stored(hidden), number)

    return expert


def _layer(weights: Callable[[int, int], Bounded], bias: Bounded | None) -> Layer:
    """`weights` gives an expert's (N, K) weights, from its number and K."""

    def project(x: Bounded, number: int) -> Bounded:
        matrix = f.stored(weights(number, x.shape[-1]))
        return biased(x @ matrix.transpose(), None if bias is None else bias[number], x.shape[-1])

    return project


@formula
def MoE(
    input: Bounded,
    router_probs: Bounded,
    fc1_weights: Bounded,
    fc1_bias: Bounded | None,
    fc2_weights: Bounded,
    fc2_bias: Bounded | None,
    fc3_weights: Bounded | None,
    fc3_bias: Bounded | None,
    *,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    **activation: Any,
) -> Output:
    if dtype_of("input") == np.float16 and defect(INPUT_AS_ZERO):
        input = f.zeros(*input.shape)

    def layer(weights: Bounded, bias: Bounded | None) -> Layer:
        # Older models declare the same bytes as (K, N).
        return _layer(lambda number, features: weights[number].reshape(-1, features), bias)

    fc3 = None if fc3_weights is None else layer(fc3_weights, fc3_bias)
    expert = _feed_forward(layer(fc1_weights, fc1_bias), layer(fc2_weights, fc2_bias), fc3, **activation)
    routes = _sparse_mixer(router_probs) if use_sparse_mixer else _routes(router_probs, k, normalize_routing_weights)
    return _mixture(input, routes, expert)


def _codes(packed: Array, bits: int, count: int) -> Array:
    """The first `count` codes of each row's stream of bits."""
    stream = np.unpackbits(packed, axis=-1, count=count * bits, bitorder="little")
    codes: Array = stream.reshape(*packed.shape[:-1], count, bits) @ 2.0 ** np.arange(bits)
    return codes


def _quantized_again(codes: Array) -> Array:
    """4-bit codes after a new quantization, which maps the largest weight of a block to -8."""
    size = codes.shape[-1] if codes.ndim == 3 else 32
    blocks = []
    for block in np.split(codes - 8, range(size, codes.shape[-1], size), -1):
        step = np.take_along_axis(block, np.abs(block).argmax(-1, keepdims=True), -1) / -8
        blocks.append(8 + step * np.minimum(np.rint(block / np.where(step, step, 1)), 7))
    return np.concatenate(blocks, -1)


def _integer_weights(packed: Array, scales: Bounded, zero_points: Array | None, bits: int, k: int) -> Bounded:
    codes = _codes(packed.reshape(len(scales), -1), bits, k).reshape(*scales.shape, -1)
    if bits == 4 and zero_points is None and defect(QUANTIZES_TWICE):
        codes = _quantized_again(codes)
    zero = 2 ** (bits - 1) if zero_points is None else _codes(zero_points, bits, scales.shape[-1])[..., None]
    return dequantized_weights(codes, Bounded(zero), scales[..., None]).reshape(len(scales), k)


def _in_int8(project: Layer, scales: Bounded, zero_bits: int, block_size: int) -> Layer:
    """No wrong roundings are offered: two layers on, their bounds would fit any small error."""

    def on_codes(x: Bounded, number: int) -> Bounded:
        steps = int8_steps(x, block_size)
        x = f.monotone(np.rint, x / steps) * steps
        return project(x, number).widened(sums_apart(x, scales[number], scales.shape[1], zero_bits, block_size))

    return on_codes


def _within_int8(project: Layer, scales: Bounded | None, zero_bits: int, block_size: int) -> Layer:
    """Without blocks, a row is one block. Only integer weights have `scales` here, and zero points to take off."""

    def on_any_codes(x: Bounded, number: int) -> Bounded:
        size = block_size if block_size > 0 else x.shape[-1]
        band = within_level(x, 4, size)
        assert band is not None
        apart = 0.0 if scales is None else sums_apart(x, scales[number], scales.shape[1], zero_bits, size)
        return project(band, number).widened(apart)

    return on_any_codes


def _lookup_error(x: Bounded, packed: Array, scales: Bounded) -> Bounded:
    """What a 2-bit product gains if each bit plane looks up its signed sums of four activations in int8 tables."""
    k = x.shape[-1]
    fours_in_block = k // 4 // scales.shape[-1]
    fours = x.reshape(len(x), 1, k // 4, 4)
    steps = int8_steps(abs(fours).sum(-1), 8 if fours_in_block % 16 else 16)
    codes, error = unpack(packed, 2).reshape(len(scales), k // 4, 4), bounded(0)
    for plane in range(2):
        sums = (fours * np.where(codes >> plane & 1, 1.0, -1.0)).sum(-1)
        error = error + 2.0 ** (plane - 1) * (f.monotone(np.rint, sums / steps) * steps - sums)
    return (error * scales.repeat(fours_in_block, -1)).sum(-1)


def _looks_up(accuracy_level: int) -> bool:
    if accuracy_level == 4:
        return reading(FLOAT_ACTIVATIONS, LOOKUP_TABLES) == LOOKUP_TABLES
    return defect(UNASKED_LOOKUP_TABLES)


def _fp4_weights(packed: Array, scales: Bounded, is_row_major: bool, k: int) -> Bounded:
    values = E2M1[unpack(packed, 4)]
    values = values.reshape(-1, k) if is_row_major else values.T
    scales = f.stored(scales).repeat(k // scales.shape[-1], -1)
    if defect(WEIGHTS_IN_BFLOAT16):
        return f.round_trip(f.round_trip(scales, "bfloat16") * values, "bfloat16")
    return scales * values


@formula
def QMoE(
    input: Bounded,
    router_probs: Bounded,
    *inputs: Any,
    k: int = 1,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    quant_type: str = "int",
    expert_weight_bits: int = 4,
    fc1_expert_weight_bits: int | None = None,
    fc2_expert_weight_bits: int | None = None,
    fc3_expert_weight_bits: int | None = None,
    block_size: int = 0,
    accuracy_level: int = 0,
    weights_prepacked: int = -1,
    **activation: Any,
) -> Output:
    if quant_type == "wfp4afp8" or (quant_type == "int" and weights_prepacked == 1):
        raise InputError("the schema defines neither `wfp4afp8` activations nor prepacked integer weights")
    given = dict(zip((slot.name for slot in the_case().schema.inputs[2:]), inputs))

    def layer(name: str, own_bits: int | None) -> Layer:
        packed, scales, bits = given[f"{name}_experts_weights"], given[f"{name}_scales"], own_bits or expert_weight_bits
        zero_points = given[f"{name}_zero_points"]
        global_scale: Bounded = given.get(f"{name}_global_scale", Bounded(np.ones(len(packed))))

        def weights(e: int, features: int) -> Bounded:
            if quant_type == "int":
                zero = None if zero_points is None else zero_points[e]
                return _integer_weights(packed[e], scales[e], zero, bits, features)
            if quant_type != "fp8":
                return _fp4_weights(packed[e], scales[e] * global_scale[e], weights_prepacked == 1, features)
            matrix: Bounded = packed[e]
            if block_size > 0:
                return matrix * bounded(scales[e][np.ix_(*(np.arange(n) // block_size for n in matrix.shape))])
            return matrix * global_scale[e]

        project = _layer(weights, given[f"{name}_experts_bias"])
        has_integer_blocks, zero_bits = quant_type == "int" and block_size > 0, bits - (zero_points is None)
        permits_int8 = accuracy_level == 4 or (has_integer_blocks and bits == 8)
        if permits_int8 and envelope(ANY_QUANTIZATION):
            return _within_int8(project, scales if quant_type == "int" else None, zero_bits, block_size)
        fits_tables = (
            quant_type == "int" and bits == 2 and block_size in (32, 64, 128, 256) and scales.shape[1] % 128 == 0
        )
        if fits_tables and _looks_up(accuracy_level):
            return lambda x, e: project(x, e) + _lookup_error(x, packed[e], scales[e])
        quantizes = (
            has_integer_blocks
            and permits_int8
            and reading(FLOAT_ACTIVATIONS, INT8_ACTIVATIONS) == INT8_ACTIVATIONS
            and reading(EVERY_LAYER, *EXCEPT_IN.values()) != EXCEPT_IN.get(name)
        )
        return _in_int8(project, scales, zero_bits, block_size) if quantizes else project

    fc3 = None if given["fc3_experts_weights"] is None else layer("fc3", fc3_expert_weight_bits)
    expert = _feed_forward(
        layer("fc1", fc1_expert_weight_bits), layer("fc2", fc2_expert_weight_bits), fc3, **activation
    )
    if input.size > input.shape[-1] and defect(RETURNS_ZEROS):
        return Output(f.zeros(*input.shape))
    if given["router_weights"] is None and defect(ALWAYS_NORMALIZES):
        normalize_routing_weights = 1
    if use_sparse_mixer:
        return _mixture(input, _sparse_mixer(router_probs), expert)
    return _mixture(input, _routes(router_probs, k, normalize_routing_weights, given["router_weights"]), expert)


@formula
def MoEPacked(
    input: Bounded,
    router_probs: Bounded,
    gate_weights: Array,
    up_weights: Array | None,
    down_weights: Array,
    router_weights: Bounded | None,
    *,
    gate_type: int,
    down_type: int,
    up_type: int = -1,
    k: int = 1,
    activation_type: str = "swiglu",
    normalize_routing_weights: int = 1,
    routing_epsilon: float = 0.0,
    routed_scaling_factor: float = 1.0,
) -> Output:
    def layer(weights: Array, packed_type: int) -> Layer:
        return _layer(lambda number, _: unpacked_rows(weights[number], packed_type), None)

    up = None if up_weights is None else layer(up_weights, up_type)
    expert = _feed_forward(layer(gate_weights, gate_type), layer(down_weights, down_type), up, activation_type)
    routes = _routes(router_probs, k, normalize_routing_weights, router_weights, routing_epsilon)
    undecided = routes.undecided & (router_weights is None)  # with full scores, the lower expert wins a tie
    return _mixture(input, Routes(routes.experts, routes.weights * routed_scaling_factor, undecided), expert)


@formula
def MoEGroupRouter(
    logits: Bounded,
    expert_bias: Bounded,
    projection_weight: Bounded | None,
    *,
    top_k: int,
    n_group: int = 1,
    topk_group: int = 1,
    group_topk: int = 2,
    router_sentinel: float = -10000.0,
) -> tuple[Output, Bounded, Bounded]:
    if projection_weight is not None:
        logits = logits @ projection_weight.transpose()
    experts = len(expert_bias)
    scores = f.sigmoid(logits.reshape(logits.size // experts, experts))
    biased, group_size = scores + expert_bias, experts // n_group

    grouped = biased.reshape(len(biased) * n_group, group_size)
    # A sum of the highest is as uncertain as the most uncertain of all, whichever they are.
    highest = Bounded(np.sort(grouped.value)[:, -group_topk:], grouped.radius.max(-1, keepdims=True))
    groups, groups_undecided = _best(highest.sum(-1).reshape(len(biased), n_group), topk_group)
    in_groups = (np.arange(experts) // group_size == groups[..., None]).any(1)
    chosen, undecided = _best(f.where(in_groups, biased, -np.inf), top_k)
    is_chosen = (np.arange(experts) == chosen[..., None]).any(1)
    router_probs = f.where(is_chosen, f.log(f.maximum(scores, 1e-20)), router_sentinel)
    return Output(router_probs, open=(groups_undecided | undecided)[:, None]), biased, scores
