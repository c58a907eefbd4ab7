"""The NumPy oracle, in the form of an adapter."""

from collections.abc import Callable

import onnx

from backends.oracle.driver.validation import checked_evaluation
from generators.dtypes import Array
from generators.model import from_model

__all__ = ["load"]


def load(model: bytes) -> Callable[[dict[str, Array]], list[Array]]:
    """The right outputs of a single-op model, in their ONNX dtypes, under the spec's own reading."""
    proto = onnx.load_model_from_string(model)
    return lambda inputs: [output.rounded() for output in checked_evaluation(from_model(proto, inputs)).outputs]
