"""Ops whose weights are quantized in blocks."""

import numpy as np

from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, Reading, defect, dtype_of, reading
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.core.functions import concatenate, round_trip, stored, where, zeros
from backends.oracle.core.layers import biased
from backends.oracle.core.quantization import (
    FLOAT_ACTIVATIONS,
    dequantized_weights,
    int8_steps,
    maybe_in_groups,
    round_to_even,
    unpack,
)
from backends.oracle.core.validity import Validity, validity_of
from backends.oracle.permitted import within_level
from generators.dtypes import Array, is_float, name_of
from generators.errors import InputError

INT8_ACTIVATIONS = Reading("int8 activations, symmetric per block", of_activations=True)
INT8_ACTIVATIONS_IN_PARTS = Reading("int8 activations, symmetric per 256 features", of_activations=True)
FLOAT16_ACTIVATIONS = Reading("float16 activations", of_activations=True)
BFLOAT16_ACTIVATIONS = Reading("bfloat16 activations", of_activations=True)
SCALES_AS_ZERO = Diagnosis("`scales` is taken as zero")
TWO_BITS_AS_FOUR = Diagnosis("reads 2-bit weights as 4-bit ones")
READS_OUT_OF_RANGE = Diagnosis("an index out of range does not give zeros")
_WEIGHTS_AT_ONCE = 1 << 16  # a language model's head would take gigabytes as one bounded array


def block_weights(
    B: Array, scales: Bounded, zero_points: Bounded | Array | None, g_idx: Array | None, K: int, size: int, bits: int
) -> Bounded:
    """The (N, K) weights, from inputs that have a row for each of the N. A block has `size` of the K features."""
    N, blocks = scales.shape
    codes = unpack(B, bits)[:, : blocks * size]
    if zero_points is None:
        zero = Bounded(np.full((N, blocks), 2 ** (bits - 1)))
    else:
        zero = zero_points if isinstance(zero_points, Bounded) else Bounded(unpack(zero_points, bits)[:, :blocks])
    if g_idx is not None:
        return stored(dequantized_weights(codes[:, :K], zero[:, g_idx[:K]], scales[:, g_idx[:K]]))
    weights = dequantized_weights(codes.reshape(N, blocks, size), zero[..., None], scales[..., None])
    return stored(weights).reshape(N, blocks * size)[:, :K]


def maybe_in_int8(A: Bounded, block_size: int) -> Bounded:
    if (band := within_level(A, 4, block_size)) is not None:
        return band
    in_parts = [INT8_ACTIVATIONS_IN_PARTS] if block_size > 256 else []
    chosen = reading(FLOAT_ACTIVATIONS, INT8_ACTIVATIONS, *in_parts)
    if chosen == FLOAT_ACTIVATIONS:
        return A
    steps = int8_steps(A, block_size if chosen == INT8_ACTIVATIONS else 256)
    return round_to_even(A / steps) * steps


def at_accuracy_level(A: Bounded, accuracy_level: int, block_size: int) -> Bounded:
    """The activations as a runtime may use them."""
    if accuracy_level == 4:
        return maybe_in_int8(A, block_size)
    if (band := within_level(A, accuracy_level, block_size)) is not None:
        return band
    for level, narrow, dtype in ((2, FLOAT16_ACTIVATIONS, "float16"), (3, BFLOAT16_ACTIVATIONS, "bfloat16")):
        if accuracy_level == level and reading(FLOAT_ACTIVATIONS, narrow) == narrow:
            return round_trip(A, dtype)
    return A


def sums_apart(A: Bounded, scales: Bounded, N: int, zero_bits: int, block_size: int) -> Array:
    """An int8 kernel adds up its blocks with the codes as they are, and takes the zero points' share off at the end.

    So it rounds two sums of that share's size, which shows where an outlier meets a weight of 0.
    """
    sums = np.add.reduceat(A.value, np.arange(0, A.shape[-1], block_size), axis=-1)
    return np.asarray(2 * (Bounded(sums) @ Bounded(2.0**zero_bits * scales.value.reshape(N, -1).T)).radius)


def block_product(
    A: Bounded,
    B: Array,
    scales: Bounded,
    zero_points: Bounded | Array | None,
    g_idx: Array | None,
    bias: Bounded | None,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> Bounded:
    if B.size and 8 % bits:
        raise InputError(f"the schema does not say how weights of {bits} bits lie across bytes")
    if B.size and not (accuracy_level == 4 and defect(SCALES_AS_ZERO)):
        used = at_accuracy_level(A, accuracy_level, block_size)
        apart = (
            sums_apart(used, scales, N, bits - (zero_points is None), block_size)
            if accuracy_level == 4 and used is not A
            else 0.0
        )
        A = maybe_in_groups(used)
        B, scales, zero_points = (
            B.reshape(N, -1),
            scales.reshape(N, -1),
            None if zero_points is None else zero_points.reshape(N, -1),
        )
        # With many rows, a longer stretch of columns makes up for going through `A` each time.
        step, columns = max(1, _WEIGHTS_AT_ONCE // K, min(A.size // K, 256)), []
        for part in (slice(start, start + step) for start in range(0, N, step)):
            zero = None if zero_points is None else zero_points[part]
            columns.append(A @ block_weights(B[part], scales[part], zero, g_idx, K, block_size, bits).transpose())
        Y = concatenate(columns, axis=-1).widened(apart)
    else:  # an omitted projection
        Y = zeros(*A.shape[:-1], N)
    return biased(Y, bias, K if B.size else 0)


def check_block_size(node: Validity, attribute: str = "block_size") -> None:
    size = getattr(node, attribute)
    node.check(size >= 16 and size.bit_count() == 1, f"`{attribute}` must be a power of 2 from 16 on, not {size}")


def check_quantization(node: Validity) -> None:
    """The attributes of MatMulNBits that its fusions have too. Names `blocks`, the number in a row."""
    node.at_least(0, "K")
    node.require("2 <= bits <= 8")
    node.one_of("accuracy_level", 0, 1, 2, 3, 4)
    check_block_size(node)
    node.let(blocks=-(-node.K // node.block_size))


def check_block_weights(node: Validity, B: str, scales: str, N: str) -> None:
    """The names are those of two inputs and of an attribute. Older exporters flatten the scales."""
    node.at_least(0, N)
    is_omitted = not node[B].size
    sizes = N, "blocks", "block_size * bits // 8"
    node.shape(B, ", ".join(f"{size} | 0" if is_omitted else size for size in sizes))
    if node[scales].size or not is_omitted:
        node.shape(scales, f"{N}, blocks", f"{N} * blocks")
    node.computes(*node.rows, getattr(node, N))


@validity_of("MatMulNBits")
def _matmul_nbits(node: Validity) -> None:
    check_quantization(node)
    node.one_of("weight_prepacked", 0, 1, 2)
    node.shape("A", "*rows, K")
    check_block_weights(node, "B", "scales", "N")
    node.shape("bias", "N")
    is_omitted = not node["B"].size  # then the other inputs of the quantization are not read, and may be empty
    if is_omitted and node.K and node.N:
        node.check(not node.weight_prepacked, "a prepacked `B` must not be empty")
    if node.has("zero_points") and (node["zero_points"].size or not is_omitted):
        dtype = node["zero_points"].dtype
        rule = f"`zero_points` must be uint8 or of the type of `A`, not {name_of(dtype)}"
        node.check(dtype in (np.uint8, node["A"].dtype), rule)
        row = "ceil(blocks * bits / 8)" if dtype == np.uint8 else "blocks"
        node.shape("zero_points", f"N, {row}", f"N * {row}")
    node.shape("g_idx", "K", "blocks * block_size", *["0"] * is_omitted)
    node.within("g_idx", 0, node.blocks - 1, where=not is_omitted)


@formula
def MatMulNBits(
    A: Bounded,
    B: Array,
    scales: Bounded,
    zero_points: Bounded | Array | None,
    g_idx: Array | None,
    bias: Bounded | None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Bounded | Output:
    if weight_prepacked:
        raise InputError("prepacked weights have a layout of CUDA's own, which is not documented")
    if bits == 2 and g_idx is not None and defect(TWO_BITS_AS_FOUR):
        twice = np.tile(B.ravel(), 2)  # the second half stands for the memory behind `B`
        Y = block_product(A, twice, scales, None, g_idx, bias, K, N, block_size, 4, accuracy_level)
        return Output(Y, open=np.arange(N) >= N // 2)
    return block_product(A, B, scales, zero_points, g_idx, bias, K, N, block_size, bits, accuracy_level)


@validity_of("GatherBlockQuantized")
def _gather_block_quantized(node: Validity) -> None:
    """An index out of range is valid: it gives zeros."""
    data, shape = node["data"], list(node["data"].shape)
    gather_axis, quantize_axis = node.axis("gather_axis", data.ndim), node.axis("quantize_axis", data.ndim)
    of_floats, per_byte = is_float(data.dtype), 1
    if node.block_size or not of_floats:
        check_block_size(node)
    if of_floats:
        node.check(not node.has("zero_points"), f"`zero_points` must be absent for {name_of(data.dtype)}")
    elif data.dtype == np.uint8:
        node.one_of("bits", 2, 4, 8)
        node.check(gather_axis == 0, "`gather_axis` must be 0 for uint8")
        node.check(node.bits == 8 or quantize_axis, "`quantize_axis` must not be `gather_axis` for packed codes")
        per_byte = 8 // node.bits
    else:
        node.one_of("bits", 4)
    shape[-1] *= per_byte
    blocks = shape.copy()
    blocks[quantize_axis] = -(-shape[quantize_axis] // node.block_size) if node.block_size else 1
    sizes = (f"{size} | 1" if of_floats and axis != quantize_axis else str(size) for axis, size in enumerate(blocks))
    node.shape("scales", ", ".join(sizes))
    node.shape("zero_points", ", ".join(map(str, [*blocks[:-1], -(-blocks[-1] // per_byte)])))
    node.computes(node["indices"].size, *shape[:gather_axis], *shape[gather_axis + 1 :])


@formula
def GatherBlockQuantized(
    data: Bounded | Array,
    indices: Array,
    scales: Bounded,
    zero_points: Array | None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Output:
    is_packed = dtype_of("data") == np.uint8

    def codes(x: Bounded | Array) -> Array:
        return x.value if isinstance(x, Bounded) else unpack(x, bits) if is_packed else x.astype(np.int8)

    table = codes(data)
    size = table.shape[gather_axis]
    valid = (-size <= indices) & (indices < size)
    # For each axis, the positions that are read. Only those are dequantized, since a real table is large.
    positions = [np.arange(n) for n in table.shape]
    positions[gather_axis] = np.where(valid, indices, 0).ravel() % size
    blocks = positions.copy()
    blocks[quantize_axis] = positions[quantize_axis] // (block_size or table.shape[quantize_axis])
    of_blocks = np.ix_(*(np.minimum(block, n - 1) for block, n in zip(blocks, scales.shape)))  # axes of 1 broadcast

    zero = (2 ** (bits - 1) if is_packed else 0) if zero_points is None else codes(zero_points)[of_blocks]
    output = Bounded(table[np.ix_(*positions)].astype(np.float64) - zero) * scales[of_blocks]
    axis = gather_axis % table.ndim
    before, after = table.shape[:axis], table.shape[axis + 1 :]
    valid = valid.reshape(valid.shape + (1,) * len(after))
    output = where(valid, output.reshape(*before, *indices.shape, *after), 0)
    return Output(output, open=~valid if defect(READS_OUT_OF_RANGE) else None)
