"""ONNX Runtime for the stretches of a model between its contrib nodes, whose values can be more than small tensors.

The input `plan` and the first output are JSON. They say which arrays make a sequence, which to map from a file, and
of which outputs only the shape is wanted.
"""

import json
from collections.abc import Callable
from typing import Any

import numpy as np

from . import ort

configure, version, _survives_fork = ort.configure, ort.version, ort._survives_fork


def _value(how: dict[str, Any], arrays: dict[str, np.ndarray]) -> Any:
    if "file" in how:
        return np.asarray(np.memmap(how["file"], how["dtype"], "c", how["offset"], tuple(how["shape"])))
    return [arrays[key] for key in how["sequence"]] if "sequence" in how else arrays[how["tensor"]]


def _load_graph(model: bytes, **how: Any) -> Callable[[dict[str, np.ndarray]], list[np.ndarray]]:
    session: Any = ort._load_graph(model, **how)

    def run(arrays: dict[str, np.ndarray]) -> list[np.ndarray]:
        plan = json.loads(arrays["plan"].item())
        outputs = session({name: _value(source, arrays) for name, source in plan["inputs"].items()})
        shapes, outputs = [getattr(output, "shape", None) for output in outputs], outputs[: plan["wanted"]]
        lengths = [len(output) if isinstance(output, list) else None for output in outputs]
        flat = [array for output in outputs for array in (output if isinstance(output, list) else [output])]
        return [np.array(json.dumps({"lengths": lengths, "types": session.types, "shapes": shapes}), object), *flat]

    return run


load = _load_graph
