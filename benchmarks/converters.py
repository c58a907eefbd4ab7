"""Ways to convert a model. ONNX Runtime's tools are called as their documentation shows, from one file to another."""

from collections.abc import Callable, Iterator, Sequence
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import onnx

from generators.dtypes import Array


def in_float16(original: Path, path: Path, exclude: Sequence[str] = ()) -> None:
    """Its inputs and outputs become float16 too."""
    tool = import_module("onnxruntime.transformers.float16")
    onnx.save_model(tool.convert_float_to_float16(onnx.load_model(original), node_block_list=list(exclude)), path)


def dynamic_int8(original: Path, path: Path, exclude: Sequence[str] = (), *, reduce_range: bool = False) -> None:
    """With `reduce_range`, the weights have 7 bits, whose products saturate on no processor."""
    tool = import_module("onnxruntime.quantization")
    tool.quantize_dynamic(original, path, reduce_range=reduce_range, nodes_to_exclude=list(exclude))


def _calibration(original: Path) -> Iterator[dict[str, Array]]:
    """Normal floats, as `compare` makes them up, but other ones. A symbolic axis has the size 1."""
    rng, graph = np.random.default_rng(1), onnx.load_model(original).graph
    shapes = {one.name: [dim.dim_value or 1 for dim in one.type.tensor_type.shape.dim] for one in graph.input}
    for _ in range(16):
        yield {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def static_int8(original: Path, path: Path, exclude: Sequence[str] = (), *, form: str = "QDQ") -> None:
    """`form` is "QDQ" or "QOperator". The weights have 7 bits."""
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


def restored(converted: Path, original: Path, path: Path, exclude: Sequence[str]) -> None:
    """Puts the original's nodes back, with their weights. It is for a quantizer that replaces one node by one other."""
    model, theirs = onnx.load_model(converted), onnx.load_model(original).graph
    makers = {name: node for node in theirs.node for name in node.output}
    weights = {tensor.name: tensor for tensor in theirs.initializer}
    known = {name for node in model.graph.node for name in node.output} | {one.name for one in model.graph.input}
    by_result = {node.output[0]: node for node in theirs.node if node.name in exclude}

    def with_its_constants(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        for name in (one for one in node.input if one and one not in known):
            known.add(name)
            if name in weights:
                model.graph.initializer.append(weights[name])
            else:
                yield from with_its_constants(makers[name])
        yield node

    known |= {tensor.name for tensor in model.graph.initializer}
    nodes = [one for node in model.graph.node for one in with_its_constants(by_result.get(node.output[0], node))]
    graph = onnx.GraphProto(node=nodes)
    model.graph.ClearField("node")
    model.graph.node.extend(graph.node)
    onnx.save_model(model, path)


def renamed(model: onnx.ModelProto, new_name: Callable[[int], str] = "v{}".format) -> onnx.ModelProto:
    """With other names for all its inner values and weights. Its nodes keep theirs, so that one can tell them."""
    model = onnx.load_model_from_string(model.SerializeToString())
    graph, edges = model.graph, {info.name for info in (*model.graph.input, *model.graph.output)}
    names = [*(one.name for one in graph.initializer), *(name for node in graph.node for name in node.output)]
    new = {name: new_name(number) for number, name in enumerate(names) if name and name not in edges}
    for one in (*graph.initializer, *graph.value_info):
        one.name = new.get(one.name, one.name)
    for side in (side for node in graph.node for side in (node.input, node.output)):
        side[:] = [new.get(name, name) for name in side]
    return model
