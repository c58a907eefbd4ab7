"""Layer, RMS and group normalization."""

import math
from collections.abc import Mapping

import numpy as np
from onnx import TensorProto

from generators.builder import NodeBuilder
from generators.case import Case
from generators.dtypes import Array
from generators.ops import generator
from generators.traits import op_traits
from generators.values import ANY, MODERATE, Shape

_TELLING_ROWS = (*["variance near epsilon"] * 3, *["large mean"] * 3, "outlier", "zero")


def hidden_size(node: NodeBuilder, high: int = 513) -> int:
    """Rows of one or two elements are rare: their normalization says little."""
    rare: int | None = node.usually("rare hidden size", None, 1, 2, 768, 1025, p=0.08)
    node.weigh(rare or 1)
    return rare or node.size("hidden size", high, low=3)


def draw_epsilon(node: NodeBuilder) -> float:
    default = node.schema.attributes["epsilon"].default
    epsilon: float = node.one_of("epsilon", 1e-5, default, 1e-6, 1e-5, default, 1e-3, 0.25)
    node.attribute("epsilon", epsilon)
    return epsilon


def normalized_sum(
    node: NodeBuilder, terms: Mapping[str, Shape], row_size: int, weights: tuple[str, ...] = ("bias",)
) -> None:
    """Draw `epsilon` and the inputs whose sum is normalized. They are drawn together, since the sum counts."""
    epsilon = draw_epsilon(node)
    first = next(iter(terms))
    narrow = node.dtype(first).itemsize == 2
    rows = node.usually("rows", "ordinary", *_TELLING_ROWS, p=0.5)
    scale = {"variance near epsilon": max(math.sqrt(epsilon), 1e-3 * narrow), "zero": 0.0}.get(rows, 1.0)
    for name, shape in terms.items():
        among = ("normal",) if rows != "ordinary" else ANY if name == first and not narrow else MODERATE
        values = node.floats(name, shape, scale, weight=name in weights, values=among).astype(np.float64)
        if name == first and rows == "large mean":
            # Beyond these limits, the rounding of the sum or of its mean would drown the variance in any kernel.
            limit = 16 if narrow else 4e5 / max(row_size, 1)
            mean = node.one_of("mean", 1e3, 1e4, -3e3)
            node.input(name, values + np.clip(mean, -limit, limit), shape, weight=name in weights)
        elif name == first and rows == "outlier":  # as in language models; its square overflows float16
            node.input(name, np.where(values > 1.5, 500 * values, values), shape, weight=name in weights)


def has_large_mean(rows: Array) -> bool:
    """Whether that of some row is beyond 8, and beyond 8 deviations. A variance taken in one pass then cancels."""
    if not rows.size:
        return False
    with np.errstate(all="ignore"):
        means, deviations = rows.mean(-1, np.float64), rows.std(-1, np.float64)
        return bool(np.any(np.abs(means) > 8 * np.maximum(deviations, 1)))


@op_traits("SkipLayerNormalization")
def _row_traits(case: Case) -> dict[str, bool]:
    return {"large mean": has_large_mean(case["input"])}


@op_traits("GroupNorm")
def _group_traits(case: Case) -> dict[str, bool]:
    x = np.moveaxis(case["X"], -1, 1) if case.attributes.get("channels_last", 1) else case["X"]
    return {"large mean": bool(x.size) and has_large_mean(x.reshape(len(x) * case.attributes["groups"], -1))}


def _skip_normalization(node: NodeBuilder, flat_share: float, broadcast_share: float) -> int:
    hidden = hidden_size(node)
    batch, sequence = node.batch(), node.length("sequence", 5, empty=True)
    if node.sometimes("tokens are flat", flat_share):
        shape = skip = [batch * sequence, hidden]
    else:
        shape = [batch, sequence, hidden]
        skip = node.usually("skip shape", shape, [1, sequence, hidden], [sequence, hidden], p=broadcast_share)
    bias = {"bias": [hidden]} if node.has("bias") else {}
    normalized_sum(node, {"input": shape, "skip": skip, **bias}, hidden)
    node.floats("gamma", [hidden], weight=True)
    # Models for inference have the sum, but not the statistics.
    node.wants("mean", p=0.15)
    node.wants("inv_std_var", p=0.15)
    return hidden


@generator
def SkipLayerNormalization(node: NodeBuilder) -> None:
    hidden = _skip_normalization(node, flat_share=0.1, broadcast_share=0.3)
    if node.has("beta", p=0.7):
        node.floats("beta", [hidden], weight=True)


@generator
def SkipSimplifiedLayerNormalization(node: NodeBuilder) -> None:
    _skip_normalization(node, flat_share=0.3, broadcast_share=0.1)


@generator
def SimplifiedLayerNormalization(node: NodeBuilder) -> None:
    shape = node.shape("X", (2, 1, 3, 3, 4), last=257)
    axis = node.axis("axis", len(shape)) if node.sometimes("another axis", p=0.35) else -1
    node.attribute("axis", axis)
    node.option("stash_type", TensorProto.DOUBLE, p=0.06)
    shape[axis:] = map(int, shape[axis:])
    normalized_sum(node, {"X": shape}, math.prod(shape[axis:]))
    dtype = node.dtype("scale", p=0.7) if node.sometimes("scale has its own type", p=0.08) else node.dtype("X")
    scale_shape = node.broadcast_from("scale", shape) if node.sometimes("odd scale shape", p=0.15) else shape[axis:]
    node.floats("scale", scale_shape, weight=True, dtype=dtype)
    node.wants("inv_std_var", p=0.25)


@op_traits("SimplifiedLayerNormalization", "SkipSimplifiedLayerNormalization")
def _float16_traits(case: Case) -> dict[str, bool]:
    """A runtime that infers in float16 may choose by these whether to normalize in float32."""
    addends = ("X",) if case.op == "SimplifiedLayerNormalization" else ("input", "skip", "bias")
    values = (value for name in addends if (value := case.value(name)) is not None)
    epsilon = case.attributes.get("epsilon", case.schema.attributes["epsilon"].default)
    axis = case.attributes.get("axis", -1)

    def longest_row(value: Array) -> float:
        axes = tuple(range(value.ndim)[axis:])
        with np.errstate(over="ignore"):
            return float(np.sqrt(np.square(value.astype(np.float64)).sum(axes).max(initial=0)))

    return {
        "squares beyond float16": sum(map(longest_row, values)) > 255,  # their sum over a row may pass 65,504
        "epsilon is a normal float16": epsilon > float(np.finfo(np.float16).smallest_normal),
    }


@op_traits("SimplifiedLayerNormalization")
def _axis_traits(case: Case) -> dict[str, bool]:
    return {"negative axis": case.attributes.get("axis", -1) < 0}


@generator
def GatedRMSNorm(node: NodeBuilder) -> None:
    node.option("activation", "sigmoid", "swish", p=0.5)
    size = node.size("head size", 129)
    shape = node.shape("X", (2, 1, 3), last=4)
    shape[-1] *= size
    normalized_sum(node, {"X": shape}, size)
    node.floats("scale", [size], weight=True)
    node.floats("gate", shape, scale=2, values=MODERATE)


@generator
def BranchwiseRMSNorm(node: NodeBuilder) -> None:
    *rows, branches = node.shape("X", (2, 1, 3), last=4)
    size = node.size("branch size", 129)
    flattened = branches > 0 and node.one_of("flattened", False, True)
    node.attribute("num_branches", branches if flattened else 0)
    normalized_sum(node, {"X": [*rows, branches * size] if flattened else [*rows, branches, size]}, size)
    if node.has("scale", p=0.7):
        node.floats("scale", node.one_of("scale shape", [size], [branches, size], [branches * size]), weight=True)


def _group_normalization(node: NodeBuilder, has_skip: bool) -> None:
    groups, per_group = node.one_of("groups", 1, 2, 3, 4, 8, 32, 32), node.size("channels in a group", 17, tile=32)
    channels = groups * per_group
    node.weigh(groups)
    batch = node.batch(2 if channels > 64 else 3)
    height, width = node.length("height", 4), node.length("width", 4 if channels > 64 else 17)
    node.attribute("groups", groups)
    node.attribute("activation", node.one_of("activation", 0, 1))
    channels_last = node.option("channels_last", 0)
    shape = [batch, height, width, channels] if channels_last else [batch, channels, height, width]
    terms = {"X": shape}
    if has_skip:
        per_channel = [[batch, channels], [batch, 1, 1, channels]] if channels_last else [[batch, channels]]
        terms["skip"] = node.one_of("skip shape", shape, *per_channel)
        terms |= {"bias": [channels]} if node.has("bias") else {}
    normalized_sum(node, terms, per_group * height * width)
    node.dtype("gamma", p=0.5 if node.dtype("X") == np.float16 else 0.05)
    node.floats("gamma", [channels], weight=True, values=MODERATE)
    node.floats("beta", [channels], weight=True, values=MODERATE)


@generator
def GroupNorm(node: NodeBuilder) -> None:
    _group_normalization(node, has_skip=False)


@generator
def SkipGroupNorm(node: NodeBuilder) -> None:
    _group_normalization(node, has_skip=True)
