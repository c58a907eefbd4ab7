import numpy as np

from tests.compositions import composition, ort


def channels_last_conv(X, W, B, **attributes):
    if X.dtype == np.float64:
        raise NotImplementedError("Conv has no float64 kernel")
    if "SAME" in attributes.get("auto_pad", "") and max(attributes.get("dilations", [1])) > 1:
        raise NotImplementedError("Conv refuses SAME with dilations")
    return np.moveaxis(ort.Conv(np.moveaxis(X, -1, 1), W, B, **attributes), 1, -1)


@composition
def NhwcConv(X, W, B, **attributes):
    return channels_last_conv(X, np.moveaxis(W, -1, 1), B, **attributes)


@composition
def NhwcFusedConv(X, W, B, Z, *, activation=None, activation_params=(), **attributes):
    Y = channels_last_conv(X, W, B, **attributes)
    Y = Y if Z is None else ort.Add(Y, Z)
    if activation == "Clip":
        return ort.Clip(Y, *activation_params)
    return getattr(ort, activation or "Identity")(Y, **dict(zip(("alpha", "beta"), activation_params)))
