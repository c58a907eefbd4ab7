"""The standard Fourier transforms and mel filters. A last axis of 1 holds real numbers, and one of 2 complex ones."""

import numpy as np
from onnx import helper

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, bounded
from backends.oracle.core.expected import Output
from backends.oracle.fourier import transform_error
from backends.oracle.graphs.standard import require, standard
from generators.dtypes import Array, is_float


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


@standard
def MelWeightMatrix(
    num_mel_bins: Array,
    dft_length: Array,
    sample_rate: Array,
    lower_edge_hertz: Bounded,
    upper_edge_hertz: Bounded,
    *,
    output_datatype: int = 1,
) -> Output:
    """The spec's text does not place the triangles, so their corners lie on whole bins as in its node test.

    A triangle is open if a rounding could move one of its corners to the next bin.
    """
    dtype, bands, length = helper.tensor_dtype_to_np_dtype(output_datatype), num_mel_bins.item(), dft_length.item()
    require(is_float(dtype), "a MelWeightMatrix of integers")
    # The mel scale's factor cancels on the way back to hertz, but kernels round by it in both directions.
    factor = bounded(2595 / np.log(10))
    low, high = (factor * f.log(1 + edge.reshape() / 700) for edge in (lower_edge_hertz, upper_edge_hertz))
    hertz = 700 * (f.exp((low + (high - low) / (bands + 2) * np.arange(bands + 2)) / factor) - 1)
    places = hertz * (length + 1) / sample_rate.item()
    # The first corner is the lower edge itself, which the round trip in float64 must not move below a whole bin.
    places.value[0] = lower_edge_hertz.value.item() * (length + 1) / sample_rate.item()
    corners = f.monotone(np.floor, f.maximum(places, 0))
    bins = np.arange(length // 2 + 1)[:, None]
    is_within = lower_edge_hertz.value.item() >= 0 and low.value <= high.value and corners.value[-1] <= len(bins)
    require(is_within, "a MelWeightMatrix whose edges do not lie in order within the spectrum")
    left, peak, right = corners.value[:-2], corners.value[1:-1], corners.value[2:]
    rising, falling = (bins - left) / np.maximum(peak - left, 1), (right - bins) / np.maximum(right - peak, 1)
    weights = np.where(bins == peak, 1, np.where(bins < peak, rising, falling).clip(0))
    may_move = corners.radius > 0
    return Output(bounded(weights), may_move[:-2] | may_move[1:-1] | may_move[2:], dtype)
