"""What makes a graph valid: ONNX's own checks, and the rules of its spec that those leave out."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import onnx
from onnx import helper, numpy_helper

from generators.dtypes import Array, DType
from generators.errors import Invalid


class Known(NamedTuple):
    dtype: DType
    shape: tuple[int, ...]
    value: Array | None = None


Inputs: TypeAlias = list[Known | None]
Rules: TypeAlias = Iterator[tuple[object, str]]  # whether each holds, and its words


def _broadcasts_to(given: Known | None, shape: tuple[int, ...]) -> bool:
    return not given or (
        len(given.shape) <= len(shape) and all(n in (1, m) for n, m in zip(given.shape[::-1], shape[::-1]))
    )


def _layer_normalization(inputs: Inputs, x: Known, y: Known, axis: int = -1, **_: Any) -> Rules:
    yield -len(x.shape) <= axis < len(x.shape), "`axis` must be an axis of X"
    yield all(_broadcasts_to(one, x.shape) for one in inputs[1:]), "the scale and the bias must broadcast to X"


def _batch_normalization(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    yield all(one and one.shape == x.shape[1:2] for one in inputs[1:]), "each statistic needs a value for each channel"


def _instance_normalization(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    yield len(x.shape) > 2, "the input needs a batch, channels and an image"
    yield all(one and one.shape == x.shape[1:2] for one in inputs[1:3]), "each channel needs a scale and a bias"


def _gemm(inputs: Inputs, a: Known, y: Known, transA: int = 0, transB: int = 0, **_: Any) -> Rules:
    yield (
        inputs[1] and a.shape[-2 if transA and len(a.shape) > 1 else -1] == inputs[1].shape[bool(transB)],
        "A and B must have one inner size",
    )
    yield _broadcasts_to(inputs[2], y.shape), "C must broadcast to the product"


def _windows(inputs: Inputs, x: Known, y: Known, auto_pad: bytes = b"NOTSET", **stated: Any) -> Rules:
    yield auto_pad == b"NOTSET" or "pads" not in stated, "`pads` and `auto_pad` exclude each other"
    rank = len(x.shape) - 2
    kernel = stated.get("kernel_shape") or (inputs[1].shape[2:] if inputs[1] else ())
    pads, dilations = stated.get("pads", [0] * 2 * rank), stated.get("dilations", [1] * rank)
    room = (size + sum(pads[n::rank]) - (kernel[n] - 1) * dilations[n] for n, size in enumerate(x.shape[2:]))
    yield auto_pad.startswith(b"SAME") or min(room) > 0, "the window must fit into the padded image"


def _conv(inputs: Inputs, x: Known, y: Known, group: int = 1, **stated: Any) -> Rules:
    w, bias = inputs[1:3]
    assert w
    yield len(w.shape) == len(x.shape) and w.shape[1] * group == x.shape[1], "W must have X's channels"
    yield w.shape[0] % group == 0 and (not bias or bias.shape == w.shape[:1]), "W and B must have the same filters"
    yield tuple(stated.get("kernel_shape", w.shape[2:])) == w.shape[2:], "`kernel_shape` must be that of W"
    yield from _windows(inputs, x, y, **stated)


def _conv_transpose(inputs: Inputs, x: Known, y: Known, group: int = 1, **stated: Any) -> Rules:
    w, bias = inputs[1:3]
    assert w
    yield len(w.shape) == len(x.shape) and w.shape[0] == x.shape[1], "W must have X's channels"
    yield not bias or bias.shape == (w.shape[1] * group,), "W and B must have the same filters"
    yield stated.get("auto_pad", b"NOTSET") == b"NOTSET" or "pads" not in stated, "`pads` excludes `auto_pad`"


def _quantization(inputs: Inputs, x: Known, y: Known, axis: int = 1, block_size: int = 0, **_: Any) -> Rules:
    scale, zero = inputs[1:3]
    assert scale
    shapes: list[tuple[int, ...]] = [] if block_size else [(), (1,)]
    if -len(x.shape) <= axis < len(x.shape):
        axis %= len(x.shape)
        blocks = (*x.shape[:axis], -(-x.shape[axis] // max(block_size, 1)), *x.shape[axis + 1 :])
        shapes.append(blocks if block_size else (x.shape[axis],))
    yield scale.shape in shapes, "the scale must be one for the tensor, for each index of `axis`, or for each block"
    yield (
        not zero or zero.shape == scale.shape or math.prod((*zero.shape, *scale.shape)) == 1,
        "the zero point must have the scale's shape",
    )
    yield x.dtype != np.int32 or not zero or zero.value is None or not zero.value.any(), "int32 has no zero point"


def _matmul_integer(inputs: Inputs, a: Known, y: Known, **_: Any) -> Rules:
    b, *zeros = inputs[1:4]
    assert b
    for zero, lines in zip(
        zeros, (a.shape[-2:-1] if len(a.shape) == 2 else (), b.shape[1:] if len(b.shape) == 2 else ())
    ):
        yield not zero or zero.shape in ((), (1,), lines), "a zero point must be one for the tensor, or for each line"


def _clip(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    yield all(not one or not one.shape for one in inputs[1:]), "`min` and `max` must be scalars"


def _gather(inputs: Inputs, data: Known, y: Known, axis: int = 0) -> Rules:
    indices = inputs[1].value if inputs[1] else None
    size = data.shape[axis]
    yield indices is None or ((-size <= indices) & (indices < size)).all(), "each index must lie within the axis"


def _gather_elements(inputs: Inputs, data: Known, y: Known, axis: int = 0) -> Rules:
    yield len(y.shape) == len(data.shape), "the indices must have the rank of the data"
    others = (n for n in range(len(y.shape)) if n != axis % len(y.shape))
    yield all(y.shape[n] <= data.shape[n] for n in others), "along the other axes, the indices must fit into the data"
    yield from _gather(inputs, data, y, axis)


def _resize(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    scales = inputs[2].value if inputs[2] else None
    yield scales is None or (scales > 0).all(), "each scale must be above 0"


def _reshape(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    yield (
        math.prod(x.shape) == math.prod(y.shape) and inputs[1] and len(inputs[1].shape) == 1,
        "the shape must hold all elements",
    )


def _slice(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    yield all(len(one.shape) == 1 for one in inputs[1:] if one), "the starts, ends, axes and steps must be lists"


def _expand(inputs: Inputs, x: Known, y: Known) -> Rules:
    yield inputs[1] and len(inputs[1].shape) == 1, "the shape must be a list"


def _prelu(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    yield _broadcasts_to(inputs[1], x.shape), "the slope must broadcast to X"


def _softmax(inputs: Inputs, x: Known, y: Known, axis: int = -1) -> Rules:
    yield -len(x.shape) <= axis < len(x.shape), "`axis` must be an axis of the input"


def _reduction(inputs: Inputs, x: Known, y: Known, axes: Sequence[int] = (), **_: Any) -> Rules:
    given = inputs[1].value.ravel().tolist() if inputs[1] and inputs[1].value is not None else axes
    yield all(-len(x.shape) <= axis < len(x.shape) for axis in given), "each of `axes` must be an axis of the input"
    yield len({axis % max(len(x.shape), 1) for axis in given}) == len(given), "no axis may be named twice"


def _transpose(inputs: Inputs, x: Known, y: Known, perm: list[int] | None = None) -> Rules:
    yield perm is None or len(perm) == len(x.shape), "`perm` must name each axis"


def _div(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    divisor = inputs[1].value if inputs[1] else None
    yield x.dtype.kind not in "iu" or divisor is None or divisor.all(), "an integer must not be divided by 0"


def _range(inputs: Inputs, x: Known, y: Known, **_: Any) -> Rules:
    step = inputs[2].value if inputs[2] else None
    yield step is None or step.all(), "the step must not be 0"


def _image(inputs: Inputs, x: Known, y: Known) -> Rules:
    yield len(x.shape) > 2, "the input needs a batch, channels and an image"


_RULES: dict[str, Callable[..., Rules]] = {
    "LayerNormalization": _layer_normalization,
    "BatchNormalization": _batch_normalization,
    "InstanceNormalization": _instance_normalization,
    "Gemm": _gemm,
    "Conv": _conv,
    "ConvTranspose": _conv_transpose,
    **dict.fromkeys(("MaxPool", "AveragePool"), _windows),
    "GlobalAveragePool": _image,
    **dict.fromkeys(("QuantizeLinear", "DequantizeLinear"), _quantization),
    "MatMulInteger": _matmul_integer,
    "Clip": _clip,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "Reshape": _reshape,
    "Resize": _resize,
    "Slice": _slice,
    "Expand": _expand,
    "PRelu": _prelu,
    "Div": _div,
    "Range": _range,
    **dict.fromkeys(("ReduceMean", "ReduceSum", "ReduceMax", "ReduceMin"), _reduction),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax),
    "Transpose": _transpose,
}


def check_rules(node: onnx.NodeProto, inputs: Sequence[Known | None], result: Known, opset: int) -> None:
    """Raises Invalid for the first rule that a standard node breaks."""
    if node.op_type not in _RULES:
        return
    padded = [*inputs, None, None, None][: max(len(inputs), 4)]
    stated = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    if node.op_type in ("Softmax", "LogSoftmax") and opset < 13:
        stated.setdefault("axis", 1)
    for holds, words in _RULES[node.op_type](padded, padded[0], result, **stated):
        if not holds:
            raise Invalid(f"{node.op_type} `{node.name or node.output[0]}`: {words}")


def _inferred(model: onnx.ModelProto, values: Mapping[str, Array]) -> dict[str, Known]:
    """The tensors of a valid model whose inputs are all initializers, as far as their shapes can be inferred."""
    try:
        onnx.checker.check_model(serialized := model.SerializeToString())
        infer = partial(onnx.shape_inference.infer_shapes, serialized, check_type=True, strict_mode=True)
        try:
            graph = infer(data_prop=True).graph
        except onnx.shape_inference.InferenceError:
            # ONNX propagates a wrong shape through a Slice whose start is computed.
            graph = infer().graph
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        raise Invalid(" ".join(str(error).split())) from None
    known = {name: Known(value.dtype, value.shape, value) for name, value in values.items()}
    for info in (*graph.value_info, *graph.output):
        declared = info.type.tensor_type
        if declared.HasField("shape") and all(dim.HasField("dim_value") for dim in declared.shape.dim):
            shape = tuple(dim.dim_value for dim in declared.shape.dim)
            known.setdefault(info.name, Known(helper.tensor_dtype_to_np_dtype(declared.elem_type), shape))
    opset = next((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), 1)
    for node in graph.node:
        if node.op_type in _RULES and not node.domain and all(n in known for n in (*node.input, node.output[0]) if n):
            check_rules(node, [*map(known.get, node.input)], known[node.output[0]], opset)
    return known


def validate_graph(model: onnx.ModelProto, values: Mapping[str, Array]) -> dict[str, Known]:
    """Of any model. `values` has its initializers and what it is fed."""
    fixed = onnx.ModelProto()
    fixed.CopyFrom(model)
    fixed.ir_version = max(fixed.ir_version, 4)  # from which an initializer need not be an input
    constants = {node.output[0] for node in model.graph.node}
    for field in ("input", "initializer", "value_info"):
        fixed.graph.ClearField(field)
    fixed.graph.initializer.extend(
        numpy_helper.from_array(v, name) for name, v in values.items() if name not in constants
    )
    fixed.graph.name = fixed.graph.name or "graph"
    for output in list(fixed.graph.output):  # the checker wants a shape, where runtimes do without
        if not output.type.tensor_type.HasField("shape"):
            fixed.graph.output.remove(output)
    return _inferred(fixed, values)
