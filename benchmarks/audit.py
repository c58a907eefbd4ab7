"""What an audit costs: `python -m benchmarks.audit [MODEL [AUDIT OPTIONS]]`. Without a model it makes up three."""

import math
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from benchmarks.command import measured
from reports.nodes import node_rows
from reports.store import read_run

_WIDTH = 4096


def _save(path: Path, nodes: list[onnx.NodeProto], fed: onnx.ValueInfoProto, weights: list[TensorProto]) -> Path:
    output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes, "graph", [fed], [output], weights)
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid("com.microsoft", 1)]
    onnx.save_model(helper.make_model(graph, ir_version=9, opset_imports=opsets), path)
    return path


def chain(folder: Path, length: int) -> Path:
    nodes = []
    for n in range(length):
        nodes.append(helper.make_node("Gelu", [f"x{n}"], [f"y{n}"], domain="com.microsoft"))
        nodes.append(helper.make_node("Sub", ["x0", f"y{n}"], [f"x{n + 1}"]))
    fed = helper.make_tensor_value_info("x0", TensorProto.FLOAT, [16, 64])
    return _save(folder / f"chain of {length}.onnx", nodes, fed, [])


def large(folder: Path) -> Path:
    """An embedding table of 2.3 GB and 25 matrices of 64 MB, all zeros, in a sparse file."""
    shapes = {"table": (150_000, _WIDTH)} | {f"w{n}": (_WIDTH, _WIDTH) for n in range(25)}
    weights, offset = [], 0
    for name, shape in shapes.items():
        weights.append(TensorProto(name=name, data_type=TensorProto.FLOAT, dims=shape, data_location="EXTERNAL"))
        for key, value in {"location": "weights.data", "offset": offset}.items():
            weights[-1].external_data.add(key=key, value=str(value))
        offset += 4 * math.prod(shape)
    with (folder / "weights.data").open("wb") as file:
        file.truncate(offset)
    nodes = [helper.make_node("Gather", ["table", "input_ids"], ["x0"])]
    nodes += [helper.make_node("MatMul", [f"x{n}", f"w{n}"], [f"x{n + 1}"]) for n in range(24)]
    nodes.append(helper.make_node("FusedMatMul", ["x24", "w24"], ["y"], domain="com.microsoft"))
    fed = helper.make_tensor_value_info("input_ids", TensorProto.INT64, ["batch", "sequence"])
    return _save(folder / f"{offset / 2**30:.1f} GB of weights.onnx", nodes, fed, weights)


def row(model: Path, *options: str) -> str:
    with tempfile.TemporaryDirectory() as out:
        before = os.times()
        seconds, megabytes = measured("audit", model, *options, f"--out={out}")
        after, run = os.times(), read_run(Path(out))
    processor = after.children_user + after.children_system - before.children_user - before.children_system
    states = zip(*([cell[0] if cell else "not judged" for cell in cells] for _, cells in node_rows(run)))
    verdicts = "; ".join(
        f"{backend}: {', '.join(f'{n} {state}' for state, n in Counter(column).most_common())}"
        for backend, column in zip(run.backends, states)
    )
    name = " ".join([model.stem, *options])
    return f"| {name} | {len(run.nodes)} | {verdicts} | {processor:.1f} | {seconds:.1f} | {max(megabytes):.0f} |"


def main() -> None:
    print("| Model | Nodes | Verdicts | Processor s | Wall s | Peak MB |\n|---|---|---|---|---|---|")
    if sys.argv[1:]:
        print(row(Path(sys.argv[1]), *sys.argv[2:]))
        return
    with tempfile.TemporaryDirectory() as folder:
        for length in (200, 2000):
            print(row(chain(Path(folder), length), "--backend=ort"))
        print(row(large(Path(folder))))


if __name__ == "__main__":
    main()
