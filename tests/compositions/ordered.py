"""The QOrdered ops, from standard ops on row-major matrices."""

import numpy as np

from tests.compositions import composition, ort
from tests.compositions.attention import longformer

# By order: how the rows and the columns are cut, and the sequence of these axes in memory.
TILINGS = {
    0: ((-1,), (-1,), (1, 0)),
    1: ((-1,), (-1,), (0, 1)),
    2: ((-1,), (-1, 32), (1, 0, 2)),
    3: ((-1, 4, 2), (-1, 8, 4), (3, 0, 2, 4, 1, 5)),
    4: ((-1, 4, 4, 2), (-1, 32), (4, 0, 2, 1, 3, 5)),
}


def sources(shape, order):
    """For each place in memory, the row-major index of its element."""
    rows, columns = (1, *shape)[-2:]
    row_cuts, column_cuts, sequence = TILINGS[order]
    cuts = np.empty(rows).reshape(row_cuts).shape + np.empty(columns).reshape(column_cuts).shape
    return np.arange(rows * columns).reshape(cuts).transpose(sequence).ravel()


def write(x, order):
    places = sources(x.shape, order)
    return x.reshape(-1, len(places))[:, places].reshape(x.shape)


def read(x, order):
    places = sources(x.shape, order)
    matrices = np.empty_like(x).reshape(-1, len(places))
    matrices[:, places] = x.reshape(matrices.shape)
    return matrices.reshape(x.shape)


def read_weights(x, order):
    return read(x, order) if order < 3 else read(x.reshape(x.swapaxes(-1, -2).shape), order).swapaxes(-1, -2)


def quantize(x, scale):
    return ort.QuantizeLinear(x, scale, np.int8(0))


def through_int8(x, scale):
    return x if scale is None else ort.DequantizeLinear(quantize(x, scale), scale)


def matmul(a, scale_a, b, scale_b):
    """In int32, since the int8 kernels saturate on some processors."""
    return ort.Mul(ort.Cast(ort.MatMul(a.astype(np.int32), b.astype(np.int32)), to=1), ort.Mul(scale_a, scale_b))


@composition
def QuantizeWithOrder(input, scale, order_input, order_output):
    return write(quantize(read(input, order_input), scale), order_output)


@composition
def DequantizeWithOrder(input, scale, order_input, order_output, to):
    return write(ort.DequantizeLinear(read(input, order_input), scale), order_output)


@composition
def QOrderedGelu(X, scale_X, scale_Y, **orders):
    return quantize(ort.Gelu(ort.DequantizeLinear(X, scale_X)), scale_Y)


@composition
def QOrderedLayerNormalization(X, scale_X, scale, B, scale_Y, order_X=1, order_Y=1, **attributes):
    x = ort.DequantizeLinear(read(X, order_X), scale_X)
    return write(quantize(ort.LayerNormalization(x, scale, B, **attributes), scale_Y), order_Y)


@composition
def QOrderedMatMul(A, scale_A, B, scale_B, scale_Y, bias, C, scale_C, order_A, order_B, order_Y):
    y = matmul(read(A, order_A), scale_A, read_weights(B, order_B), scale_B)
    y = y if bias is None else ort.Add(y, bias)
    y = y if C is None else ort.Add(y, ort.DequantizeLinear(read(C, order_Y), scale_C))
    return write(quantize(y, scale_Y), order_Y)


@composition
def QOrderedAttention(input, scale_input, *rest, num_heads, order_input, order_weight, order_output, **attributes):
    steps, weights, weight_scales, biases = (rest[n : n + 3] for n in range(0, 12, 3))
    score_step, weight_step, output_step, mask = rest[12:16]
    batch, length, hidden = input.shape
    if mask is not None and mask.ndim not in (2, 3):
        raise NotImplementedError
    x = read(input, order_input)
    q, k, v = (
        through_int8(ort.Add(matmul(x, scale_input, read_weights(weight, order_weight), scale), bias), step)
        .reshape(batch, length, num_heads, -1)
        .swapaxes(1, 2)
        for step, weight, scale, bias in zip(steps, weights, weight_scales, biases)
    )
    scores = ort.Div(through_int8(ort.MatMul(q, k.swapaxes(2, 3)), score_step), ort.Sqrt(hidden / num_heads))
    seen = np.tri(length, dtype=bool) | (not attributes.get("unidirectional"))
    seen = seen if mask is None else seen & (mask.reshape(batch, 1, -1, length) > 0)
    probabilities = through_int8(ort.Softmax(ort.Where(seen, scores, -1e30)), weight_step)
    return write(quantize(ort.MatMul(probabilities, v).swapaxes(1, 2).reshape(input.shape), output_step), order_output)


@composition
def QOrderedLongformerAttention(input, scale_input, weight, scale, bias, _, step, mask, *rest, **attributes):
    global_weight, global_scale, global_bias, global_step, flags, scale_output = rest
    x = read(input, attributes["order_input"])
    projections = (
        through_int8(ort.Add(matmul(x, scale_input, read_weights(w, attributes[order]), s), ort.Mul(b, step)), step)
        for w, order, s, b, step in (
            (weight, "order_weight", scale, bias, step),
            (global_weight, "order_global_weight", global_scale, global_bias, global_step),
        )
    )
    output = longformer(*projections, mask, flags, attributes["num_heads"], attributes["window"])
    return write(quantize(output, scale_output), attributes["order_output"])
