import numpy as np

from tests.compositions import composition, ort


@composition
def GroupNorm(X, gamma, beta, groups, activation, channels_last=1, epsilon=1e-5):
    x = X.transpose(0, 3, 1, 2) if channels_last else X
    ones, zeros = np.ones(groups, np.float32), np.zeros(groups, np.float32)
    normalized = ort.InstanceNormalization(x.reshape(len(x), groups, -1), ones, zeros, epsilon=epsilon)
    y = ort.Add(ort.Mul(normalized.reshape(x.shape), gamma[:, None, None]), beta[:, None, None])
    y = ort.Mul(y, ort.Sigmoid(y)) if activation else y
    return y.transpose(0, 2, 3, 1) if channels_last else y


@composition
def SkipGroupNorm(X, gamma, beta, skip, bias, channels_last=1, **attributes):
    def along_channels(rows):
        return rows[:, None, None, :] if channels_last else rows[:, :, None, None]

    S = ort.Add(X, along_channels(skip) if skip.ndim == 2 else skip)
    S = S if bias is None else ort.Add(S, along_channels(bias[None]))
    return GroupNorm(S, gamma, beta, channels_last=channels_last, **attributes), S
