"""Holds converted models against their originals: `python -m benchmarks.conversions FOLDER`, on `benchmarks.zoo`.

Each conversion is judged as it is, and an imprecise one again without the first nine nodes of its `exclude`. With
`--planted N`, each gets N faults instead, one at a time: a random float constant with one reader is doubled. Every
second of those models also has all its values renamed.
"""

import argparse
import tempfile
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from random import Random
from shutil import copyfile
from typing import NamedTuple

import onnx
from onnx import numpy_helper

from benchmarks import converters
from benchmarks.compare_command import Row, compared, described
from reports.comparisons import size_text

_LEFT_OUT = 9


class Conversion(NamedTuple):
    original: str
    convert: Callable[[Path, Path, Sequence[str]], None]  # from the original to a file, without some nodes


def _from_the_zoo(name: str, original: Path, path: Path, exclude: Sequence[str]) -> None:
    if exclude:
        converters.restored(original.with_stem(name), original, path, exclude)
    else:
        copyfile(original.with_stem(name), path)


def _with_other_heads(original: Path, path: Path, exclude: Sequence[str]) -> None:
    model = onnx.load_model(original.with_stem("minilm-optimised"))
    attention = [node for node in model.graph.node if node.op_type == "Attention"][3]
    next(one for one in attention.attribute if one.name == "num_heads").i //= 2
    print(f"`num_heads` is halved in {attention.name}")
    onnx.save_model(model, path)


CONVERSIONS = {
    "minilm-optimised": Conversion("minilm-float32", partial(_from_the_zoo, "minilm-optimised")),
    "minilm-optimised-float16": Conversion("minilm-float32", partial(_from_the_zoo, "minilm-optimised-float16")),
    "minilm-float16": Conversion("minilm-float32", partial(_from_the_zoo, "minilm-float16")),
    "minilm-other-heads": Conversion("minilm-float32", _with_other_heads),
    "minilm-int8": Conversion("minilm-float32", converters.dynamic_int8),
    "minilm-4bit": Conversion("minilm-float32", partial(_from_the_zoo, "minilm-4bit")),
    "resnet-qdq": Conversion("resnet", converters.static_int8),
    "resnet-qoperator": Conversion("resnet", partial(converters.static_int8, form="QOperator")),
    "decoder-4bit": Conversion("decoder-float32", partial(_from_the_zoo, "decoder")),
}


def _as_it_is(name: str, original: Path, path: Path, backends: Sequence[str], seed: int) -> str:
    began, run = time.monotonic(), compared(path, backends, seed, original)
    seconds, row, left = time.monotonic() - began, run.rows[0], ["", ""]
    print(*(f"{name} on {backend}: {described(one)}" for backend, one in zip(backends, run.rows)), sep="\n", flush=True)
    if any(one["verdict"] == "imprecise" for one in run.rows):  # the list is the same for every backend
        CONVERSIONS[name].convert(original, path, row["exclude"][:_LEFT_OUT])
        better = compared(path, backends[:1], seed, original).rows[0]
        left = [size_text(row["exclusions"][:_LEFT_OUT][-1]["error_left"]), size_text(better.get("conversion_error"))]
    cells = (
        "; ".join(one["verdict"] for one in run.rows),
        size_text(row.get("conversion_error")),
        *left,
        f"{seconds:.0f}",
        f"{run.judge_megabytes:,.0f}",
    )
    return f"| {name} | {' | '.join(cells)} |"


def _doubled(model: onnx.ModelProto, random: Random) -> set[str]:
    """Doubles one constant. Returns the names of the nodes that read it, be it dequantized first."""
    graph = model.graph
    constants = {tensor.name for tensor in graph.initializer}
    # The scale of an activation has several readers. Doubled for them all, it is coarser and still right.
    read = {name for name, count in Counter(name for node in graph.node for name in node.input).items() if count == 1}
    floats = [one for one in graph.initializer if one.name in read and numpy_helper.to_array(one).dtype.kind == "f"]
    tensor = random.choice(floats)
    value = numpy_helper.to_array(tensor)
    tensor.CopyFrom(numpy_helper.from_array((value * 2).astype(value.dtype), tensor.name))
    readers = [node for node in graph.node if tensor.name in node.input]
    folded = {name for node in readers if constants.issuperset(node.input) for name in node.output}
    return {node.name for node in (*readers, *(one for one in graph.node if not folded.isdisjoint(one.input)))}


def _names_one_of(row: Row, names: set[str]) -> bool:
    first = row["nodes"][0] if row["verdict"] == "differs" and row["nodes"] else None
    return bool(first and not names.isdisjoint([first["name"], *first["fused_with"]]))


def _with_faults(name: str, original: Path, path: Path, backend: str, seed: int, count: int) -> str:
    differs = found = 0
    for number in range(count):
        model, spoilt = onnx.load_model(path), path.with_stem("spoilt")
        readers = _doubled(model, Random(f"{name} {seed} {number}"))
        onnx.save_model(converters.renamed(model) if number % 2 else model, spoilt)
        (row,) = compared(spoilt, [backend], seed, original).rows
        differs += row["verdict"] == "differs"
        found += _names_one_of(row, readers)
        if not _names_one_of(row, readers):
            print(f"missed in {name}, fault {number}, at {sorted(readers)}: {described(row)}", flush=True)
    return f"| {name} | {count} | {differs} | {found} |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--conversion", action="append", choices=CONVERSIONS, help="repeatable (default: all)")
    add("--backend", action="append", help="repeatable (default: ort-default)")
    add("--planted", type=int, default=0, metavar="N", help="plant so many faults in each conversion")
    add("--seed", type=int, default=0, help="picks the faults and the made-up inputs (default: 0)")
    options = parser.parse_args()
    backends, table = options.backend or ["ort-default"], []
    for name in options.conversion or CONVERSIONS:
        with tempfile.TemporaryDirectory() as scratch:
            original, path = options.folder / f"{CONVERSIONS[name].original}.onnx", Path(scratch, "model.onnx")
            CONVERSIONS[name].convert(original, path, ())
            if options.planted:
                table.append(_with_faults(name, original, path, backends[0], options.seed, options.planted))
            else:
                table.append(_as_it_is(name, original, path, backends, options.seed))
            print(table[-1], flush=True)
    if options.planted:
        print("\n| Conversion | Planted | `differs` | With its region first |\n|---|--:|--:|--:|", *table, sep="\n")
    else:
        print("\n| Conversion | Verdict | Error | Without nine: estimated | measured | Seconds | Peak MB |")
        print("|---|---|--:|--:|--:|--:|--:|", *table, sep="\n")


if __name__ == "__main__":
    main()
