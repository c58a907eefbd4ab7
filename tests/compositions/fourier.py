import numpy as np

from tests.compositions import composition, ort


def conjugate(z):
    return np.stack([z[..., 0], ort.Neg(z[..., 1])], -1)


@composition
def ComplexMul(A, B):
    """B.real * A + B.imag * iA"""
    turned = np.stack([ort.Neg(A[..., 1]), A[..., 0]], -1)
    return ort.Add(ort.Mul(A, B[..., :1]), ort.Mul(turned, B[..., 1:]))


@composition
def ComplexMulConj(A, B):
    return ComplexMul(A, conjugate(B))


def transformed(z, axes):
    """In float64, so that DFT's own error does not count."""
    for axis in axes:
        z = ort.DFT(z.astype(np.float64)[None], None, np.int64(axis))[0]
    return z


def inverted(z, axes):
    """DFT's own inverse holds 1/n in a float32."""
    count = np.prod([z.shape[axis] for axis in axes], dtype=np.float64)
    return ort.Div(conjugate(transformed(conjugate(z.astype(np.float64)), axes)), count)


@composition
def Rfft(X, signal_ndim=1, normalized=0, onesided=1):
    spectrum = transformed(X[..., None], range(-2, -2 - signal_ndim, -1))
    return spectrum[..., : X.shape[-1] // 2 + 1, :]


@composition
def Irfft(X, signal_ndim, normalized=0, onesided=1):
    half = inverted(X, range(-3, -2 - signal_ndim, -1))
    mirrored = conjugate(half)[..., -2:0:-1, :]
    return inverted(np.concatenate([half, mirrored], -2), [-2])[..., 0]
