"""int8 ops on matrices in cuBLASLt's memory orders. Codes are random, so any order of them is as good as another."""

import math
from collections.abc import Sequence

from generators.builder import NodeBuilder
from generators.choices import TILE
from generators.ops import generator, generator_except
from generators.ops.attention import parts
from generators.ops.attention.longformer import windowed_tokens
from generators.values import MODERATE

COL, ROW, COL32, COL4_4R2_8C, COL32_2R_4R4 = range(5)
TILES = {COL: (1, 1), ROW: (1, 1), COL32: (1, 32), COL4_4R2_8C: (8, 32), COL32_2R_4R4: (32, 32)}
CODE = 74  # the deviation of uniform int8 codes
STEP = 1 / 40  # holds values of deviation 1, and saturates a few


def _matrices(node: NodeBuilder, *orders: int, ranks: Sequence[int] = (2, 3, 1)) -> list[int]:
    """A shape of whole tiles."""
    rows, columns = (max(TILES[order][axis] for order in orders) for axis in (0, 1))
    rank = max(node.one_of("rank", *ranks), 2 if rows > 1 else 1)
    height = node.length("rows", 2 if rows > 1 else 17, empty=rank > 1, tile=TILE // rows) * rows
    width = node.size("columns", 3) * columns if columns > 1 else node.size("columns", 32) * node.usually("quads", 4, 1)
    return [node.batch(), height, width][-rank:]


def _weights(node: NodeBuilder, name: str, shape: Sequence[int], per_column: bool = False) -> None:
    """With a scale under which products have the deviation of the other operand."""
    node.integers(name, shape, -128, 127, weight=True)
    node.scales(f"scale_{name}", shape[-1:] if per_column else (), 1 / CODE / math.sqrt(shape[-2]))


def _set(node: NodeBuilder, **orders: int | None) -> None:
    for name, order in orders.items():
        node.attribute(name, order)


@generator
def QuantizeWithOrder(node: NodeBuilder) -> None:
    given = node.usually("order_input", ROW, COL, COL32, p=0.1)
    made = node.one_of("order_output", ROW, COL32, COL, COL4_4R2_8C, COL32_2R_4R4)
    _set(node, order_input=given, order_output=made)
    node.floats("input", _matrices(node, given, made))
    node.may_be_infinite("input")
    node.scales("scale_input", (), node.usually("step", STEP, 1.0))


@generator
def DequantizeWithOrder(node: NodeBuilder) -> None:
    given = node.usually("order_input", COL32, ROW, ROW, ROW, COL, COL4_4R2_8C, COL32_2R_4R4, p=0.6)
    made = node.usually("order_output", ROW, COL, COL32, p=0.1)
    _set(node, order_input=given, order_output=made)
    node.attribute("to", node.one_of("to", 1, 10))
    node.quantized("input", _matrices(node, given, made))
    node.scales("scale_input", (), STEP)


@generator
def QOrderedGelu(node: NodeBuilder) -> None:
    order = node.usually("order", ROW, COL32, COL, p=0.3)
    for name in ("order_X", "order_Y"):
        node.attribute(name, node.one_of(name, order, None))
    node.quantized("X", _matrices(node, order, ranks=(3, 2, 1)))
    node.scales("scale_X", (), STEP)
    node.scales("scale_Y", (), STEP * node.usually("finer output", 1, 0.1))


@generator
def QOrderedLayerNormalization(node: NodeBuilder) -> None:
    order = node.usually("order", ROW, COL32, COL, p=0.15)
    _set(node, order_X=order, order_Y=order)
    shape = _matrices(node, order, ranks=(3, 2))
    node.quantized("X", shape)
    axis = node.option("axis", len(shape) - 1, *([-2] if shape[-2] else []))
    # A large epsilon, or steps so fine that the variance is near the usual one.
    node.option("epsilon", 1e-12, 1e-3, 0.5)
    node.scales("scale_X", (), node.usually("step", STEP, 5e-5))
    exact = node.exact_values(p=0.1)  # where `scale` is 0 the result is `B`, which then is half a step
    node.floats("scale", shape[axis:], 0.7, weight=True, values=MODERATE)
    if node.has("B", p=0.6):
        node.floats("B", shape[axis:], 0.5, weight=True, values=MODERATE)
    node.scales("scale_Y", (), 1.0 if exact else STEP)


@generator
def QOrderedMatMul(node: NodeBuilder) -> None:
    order_B = node.usually("order_B", COL, COL4_4R2_8C, COL32_2R_4R4)
    order = ROW if order_B == COL else COL32
    _set(node, order_A=order, order_B=order_B, order_Y=order)
    *batch, rows, terms = shape = _matrices(node, order, ranks=(3, 2))
    columns = (
        node.size("B columns", 16) * node.usually("B quads", 4, 1) if order == ROW else 32 * node.size("strips", 2)
    )
    node.quantized("A", shape)
    node.scales("scale_A", (), 1 / CODE)
    B_batch = node.usually("B batch", [], [1], batch) if batch else []
    _weights(node, "B", (*B_batch, terms, columns), per_column=node.sometimes("per column", p=0.4))
    node.scales("scale_Y", (), STEP)
    if order == ROW and node.has("bias", p=0.5):
        node.floats("bias", (columns,), 0.5, weight=True, values=MODERATE)
    if node.has("C"):
        node.quantized("C", (*(node.one_of("C batch", batch, [1], []) if batch else []), rows, columns))
        node.scales("scale_C", (), 0.5 / CODE)


def _attention_input(node: NodeBuilder, tokens: Sequence[int], *weight_orders: str) -> tuple[int, int]:
    """Gives the orders and the input. Returns the hidden size and the head size."""
    heads = node.one_of("num_heads", 2, 1)
    node.attribute("num_heads", heads)
    tiled = node.sometimes("tiled", p=0.1)
    size = 32 if tiled else node.usually("head_size", 16, 32, 4, 8, p=0.4)
    _set(node, order_input=COL32 if tiled else ROW, order_output=COL32 if tiled else ROW)
    for name in weight_orders:
        node.attribute(name, node.one_of(name, COL4_4R2_8C, COL32_2R_4R4) if tiled else COL)
    node.quantized("input", (*tokens, heads * size))
    node.scales("scale_input", (), 1 / CODE)
    return heads * size, size


_NOT_YET = "the schema says that it is not supported, and gives it no scale or place"


@generator_except({"past=present": _NOT_YET, "attention_bias=present": _NOT_YET})
def QOrderedAttention(node: NodeBuilder) -> None:
    batch = node.batch(2)
    length = (
        node.length("sixteens", 2, tile=0) * 16
        if node.usually("whole tiles", True, False)
        else node.length("sequence", tile=32)
    )
    hidden, size = _attention_input(node, (batch, length), "order_weight")
    node.attribute("qkv_hidden_sizes", node.usually("qkv_hidden_sizes", [hidden] * 3, None, p=0.1))
    per_column = node.sometimes("per column", p=0.4)
    for name in "QKV":
        _weights(node, f"{name}_weight", (hidden, hidden), per_column)
        parts.projection_bias(node, f"{name}_bias", hidden)
        node.scales(f"scale_{name}_gemm", (), STEP)
    for name, step in (("scale_QKT_gemm", STEP * math.sqrt(size)), ("scale_QKT_softmax", 1 / 127)):
        if not node.sometimes(f"no {name}", p=0.08):
            node.scales(name, (), step)
    node.scales("scale_values_gemm", (), STEP / 2)
    if not node.sometimes("no mask", p=0.1):
        forms = [*["per key"] * 8, "ends", "ends and starts", "per query", "square"]
        parts.key_mask(node, "mask_index", forms, batch, length, length)
    node.option("unidirectional", 1, p=0.15)


@generator
def QOrderedLongformerAttention(node: NodeBuilder) -> None:
    hidden, _ = _attention_input(node, windowed_tokens(node), "order_weight", "order_global_weight")
    for prefix, step in (("", "scale_qkv_gemm"), ("global_", "scale_global_gemm")):
        _weights(node, f"{prefix}weight", (hidden, 3 * hidden))
        node.floats(f"{prefix}bias", (3 * hidden,), 0.5 / STEP, weight=True, values=("normal", "zeros"))
        node.scales(step, (), STEP)
    node.scales("scale_bias", (), 1.0)
    node.scales("scale_output", (), STEP)
