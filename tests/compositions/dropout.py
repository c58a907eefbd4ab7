import numpy as np

from tests.compositions import composition, ort


def dropout(data, ratio, training_mode, seed):
    return tuple(ort.Dropout(data, ratio, training_mode, outputs=2, seed=seed))


def packed(mask):
    bits = np.pad(mask.ravel(), (0, -mask.size % 32))
    return np.packbits(bits, bitorder="little").view("<u4")


@composition
def BiasDropout(data, bias, residual, ratio, training_mode, seed=1):
    output, mask = dropout(ort.Add(data, bias), ratio, training_mode, seed)
    return output if residual is None else ort.Add(output, residual), mask


@composition
def BitmaskDropout(data, ratio, training_mode, seed=1):
    output, mask = dropout(data, ratio, training_mode, seed)
    return output, packed(mask)


@composition
def BitmaskBiasDropout(*inputs, **attributes):
    output, mask = BiasDropout(*inputs, **attributes)
    return output, packed(mask)
