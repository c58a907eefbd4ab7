"""The standard Fourier transforms. A last axis of 1 holds real numbers, and one of 2 complex numbers."""

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.fourier import transform_error
from backends.oracle.graphs.standard import standard
from generators.dtypes import Array


@standard
def DFT(
    x: Bounded,
    dft_length: Array | None = None,
    given_axis: Array | None = None,
    *,
    axis: int = 1,
    inverse: int = 0,
    onesided: int = 0,
    opset: int,
) -> Bounded:
    """From opset 20 the axis is an input, with another default."""
    axis = (axis if opset < 20 else -2 if given_axis is None else given_axis.item()) % x.ndim
    signal = x.value[..., 0] + 1j * x.value[..., 1] if x.shape[-1] == 2 else x.value[..., 0]
    to_real = inverse and onesided
    length = dft_length.item() if dft_length is not None else 2 * (x.shape[axis] - 1) if to_real else x.shape[axis]
    if to_real:
        parts = [np.fft.irfft(signal, length, axis)]
    else:
        spectrum = np.fft.ifft(signal, length, axis) if inverse else np.fft.fft(signal, length, axis)
        spectrum = spectrum.take(range(length // 2 + 1), axis) if onesided else spectrum
        parts = [spectrum.real, spectrum.imag]
    error = transform_error(np.abs(signal), x.radius.sum(-1), (axis,), length)
    # The inverse divides by the length, and each bin of a one-sided spectrum counts for its mirror image too.
    share = (2 if to_real else 1) / length if inverse else 1
    return Bounded(np.stack(parts, -1)).widened(share * error[..., None])


@standard
def STFT(
    signal: Bounded,
    frame_step: Array,
    window: Bounded | None = None,
    frame_length: Array | None = None,
    *,
    onesided: int = 1,
) -> Bounded:
    signal = signal[..., None] if signal.ndim == 2 else signal
    length = frame_length.item() if frame_length is not None else signal.shape[1] if window is None else len(window)
    starts = np.arange(0, signal.shape[1] - length + 1, frame_step.item())
    frames = signal[:, starts[:, None] + np.arange(length)]
    return DFT(frames if window is None else f.stored(frames * window[:, None]), onesided=onesided, opset=20)
