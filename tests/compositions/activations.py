import ml_dtypes
import numpy as np

from tests.compositions import composition, ort


def could_be_16_bit(x):
    return any(np.array_equal(x.astype(dtype).astype(x.dtype), x) for dtype in (np.float16, ml_dtypes.bfloat16))


@composition
def BiasSplitGelu(X, bias):
    left, right = np.split(ort.Add(X, bias), 2, axis=-1)
    return ort.Mul(left, ort.Gelu(right))


@composition
def SwiGLU(gate, up, activation_alpha=1.0, activation_beta=0.0, limit=0.0, round_activation=0):
    if round_activation and could_be_16_bit(gate):
        raise NotImplementedError("the dtype to round to is not known here")
    if up is None:
        gate, up = np.split(gate, 2, axis=-1)
    if limit > 0:
        gate, up = ort.Clip(gate, None, limit), ort.Clip(up, -limit, limit)
    return ort.Mul(ort.Mul(gate, ort.Sigmoid(ort.Mul(gate, activation_alpha))), ort.Add(up, activation_beta))


@composition
def BiasSoftmax(data, bias, is_inner_broadcast, axis=1):
    """Generated biases have shapes that broadcast in the ordinary way."""
    return ort.Softmax(ort.Flatten(ort.Add(data, bias), axis=axis)).reshape(data.shape)
