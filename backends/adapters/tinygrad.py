"""tinygrad, on the device that it chooses or that the variable DEV names. Its CPU device needs clang."""

from collections.abc import Callable
from importlib import metadata

import numpy as np
from tinygrad import Tensor
from tinygrad.nn.onnx import OnnxRunner


def version() -> str:
    return metadata.version("tinygrad")


def load(model: bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    runner = OnnxRunner(Tensor(model))
    return lambda inputs: [output.numpy() for output in runner(inputs).values()]
