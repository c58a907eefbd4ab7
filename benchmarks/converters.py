"""ONNX Runtime's converters, each called as its documentation shows. They read one model file and write another."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from generators.dtypes import Array


def optimised(original: Path, path: Path, exclude: Sequence[str] = (), *, float16: bool = False) -> None:
    model = import_module("onnxruntime.transformers.optimizer").optimize_model(str(original), "bert")
    if float16:
        model.convert_float_to_float16(
            use_symbolic_shape_infer=False, keep_io_types=True, node_block_list=list(exclude)
        )
    model.save_model_to_file(str(path))


def in_float16(original: Path, path: Path, exclude: Sequence[str] = ()) -> None:
    """Its inputs and outputs become float16 too."""
    tool = import_module("onnxruntime.transformers.float16")
    onnx.save_model(tool.convert_float_to_float16(onnx.load_model(original), node_block_list=list(exclude)), path)


def dynamic_int8(original: Path, path: Path, exclude: Sequence[str] = ()) -> None:
    import_module("onnxruntime.quantization").quantize_dynamic(original, path, nodes_to_exclude=list(exclude))


def _calibration(original: Path) -> Iterator[dict[str, Array]]:
    """Normal floats, as `compare` makes them up, but other ones. A symbolic axis has the size 1."""
    rng, graph = np.random.default_rng(1), onnx.load_model(original).graph
    shapes = {one.name: [dim.dim_value or 1 for dim in one.type.tensor_type.shape.dim] for one in graph.input}
    for _ in range(16):
        yield {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def static_int8(original: Path, path: Path, exclude: Sequence[str] = (), *, form: str = "QDQ") -> None:
    """`form` is "QDQ" or "QOperator". The weights have 7 bits, whose products saturate on no processor."""
    tool, sets = import_module("onnxruntime.quantization"), _calibration(original)
    tool.quantize_static(
        original,
        path,
        SimpleNamespace(get_next=lambda: next(sets, None)),
        quant_format=tool.QuantFormat[form],
        activation_type=tool.QuantType.QUInt8,
        reduce_range=True,
        nodes_to_exclude=list(exclude),
    )
