"""Sonos' tract."""

import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import tract

version = tract.version


def load(model: bytes) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        path.write_bytes(model)
        graph = tract.onnx().load(path).into_model()
    names = [graph.input_name(index) for index in range(graph.input_count())]
    plan = graph.into_runnable()
    return lambda inputs: [output.to_numpy() for output in plan.run([inputs[name] for name in names])]
