"""Small models, and the ways in which tools change them."""

from functools import partial

import numpy as np
import onnx
from onnx import numpy_helper, parser

import opconform
from benchmarks import converters

HEAD = '<ir_version: 10, opset_import: ["" : 17, "com.microsoft" : 1]>\n'
MLP = """g (float[batch, 64] x) => (float[batch, 64] y) {
    [fc0] p0 = MatMul(x, w0)  [bias0] a0 = Add(p0, b0)  [act0] h0 = LeakyRelu<alpha = 0.1>(a0)
    [fc1] p1 = MatMul(h0, w1)  [bias1] a1 = Add(p1, b1)  [skip] s1 = Add(a1, x)
    [norm] n1 = LayerNormalization<epsilon = 1e-5>(s1, gain, b2)
    [fc2] p2 = MatMul(n1, w2)  [act2] h2 = Tanh(p2)  [fc3] y = MatMul(h2, w3)
}"""
CNN = """g (float[batch, 8, 12, 12] x) => (float[batch, 64] y) {
    [conv0] c0 = Conv<pads = [1, 1, 1, 1]>(x, k0, d0)  [relu0] r0 = Relu(c0)
    [conv1] c1 = Conv<pads = [1, 1, 1, 1]>(r0, k1, d1)  [skip] s1 = Add(c1, x)  [relu1] r1 = Relu(s1)
    [pool] m1 = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(r1)
    [conv2] c2 = Conv(m1, wide, b0)  [mean] g2 = GlobalAveragePool(c2)  [flat] f2 = Flatten(g2)
    [head] y = Gemm<transB = 1>(f2, w0, b1)
}"""


def weights(seed=0):
    rng = np.random.default_rng(seed)
    normal = partial(rng.standard_normal, dtype=np.float32)
    found = {f"w{n}": normal((64, 64)) / 8 for n in range(4)} | {f"b{n}": normal(64) / 4 for n in range(3)}
    found |= {f"k{n}": normal((8, 8, 3, 3)) / 8 for n in range(2)} | {f"d{n}": normal(8) / 4 for n in range(2)}
    return found | {"gain": 1 + normal(64) / 8, "wide": normal((64, 8, 3, 3)) / 8}


def built(text, seed=0, **other_weights):
    model = parser.parse_model(HEAD + text)
    used = {name for node in model.graph.node for name in node.input}
    values = weights(seed) | other_weights
    model.graph.initializer.extend(numpy_helper.from_array(np.array(v), k) for k, v in values.items() if k in used)
    return model


def converted(model, converter, folder, **how):
    onnx.save_model(model, folder / "before.onnx")
    getattr(converters, converter)(folder / "before.onnx", folder / "after.onnx", **how)
    return onnx.load_model(folder / "after.onnx")


def with_weight(model, name, change):
    (tensor,) = (one for one in model.graph.initializer if one.name == name)
    value = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array(np.asarray(change(value)).astype(value.dtype), name))
    return model


ROWS = {"x": np.random.default_rng(5).standard_normal((32, 64), np.float32)}


CONVERSIONS = {
    "float16": (MLP, "in_float16", {}),
    # With all 8 bits, ONNX Runtime itself is wrong on x86 processors without VNNI.
    "dynamic": (MLP, "dynamic_int8", {"reduce_range": True}),
    "dynamic convolutions": (CNN, "dynamic_int8", {"reduce_range": True}),
    "QDQ": (CNN, "static_int8", {}),
    "QOperator": (CNN, "static_int8", {"form": "QOperator"}),
}


def judged(model, original, inputs=None, backend="ort", **more):
    return opconform.compare(model, backend, inputs, original, **more)


def said(row):
    return row.verdict, [node.name for node in row.nodes]


def conversion(kind, folder, original=None, exclude=()):
    text, converter, how = CONVERSIONS[kind]
    original = original or built(text)
    return converted(original, converter, folder, exclude=exclude, **how), original


MASKED = """g (float[batch, 64] x, int64[batch, 64] mask) => (float[batch, 64] y) <float one = {1}> {
    p = MatMul(x, w0)  kept = Cast<to = 1>(mask)  hidden = Sub(one, kept)  [hide] bias = Mul(hidden, low)
    scores = Add(p, bias)  s = Softmax(scores)  y = MatMul(s, w1)
}"""
