"""Gelu in float32, by the tanh approximation if the setting `approximate` is on."""

import math

import numpy as np

SETTINGS = {}
configure = SETTINGS.update


def version():
    return "1.0"


def load(model):
    def run(inputs):
        x = inputs["X"].astype(float)
        if inputs["X"].dtype != np.float32:
            raise NotImplementedError("only float32")
        erf = np.vectorize(math.erf, otypes=[float])(x / math.sqrt(2))
        if SETTINGS.get("approximate"):
            erf = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
        return [np.asarray(x / 2 * (1 + erf), np.float32)]

    return run
