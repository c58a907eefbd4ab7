"""OpenCV's dnn module, with its own engine on the CPU."""

from collections.abc import Callable

import cv2
import numpy as np


def version() -> str:
    return str(cv2.__version__)


def load(model: bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    net = cv2.dnn.readNetFromONNX(np.frombuffer(model, np.uint8), engine=cv2.dnn.ENGINE_OPENCV)

    def run(inputs: dict[str, np.ndarray]) -> list[np.ndarray]:
        for name, value in inputs.items():
            net.setInput(value, name)
        return list(net.forward(net.getUnconnectedOutLayersNames()))

    return run
