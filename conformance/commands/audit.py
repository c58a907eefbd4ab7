"""Check each contrib node of your model on its own, with its real weights and activations.

  opconform audit model.onnx --optimize

It exits 1 for any fault that the model meets, even a built-in known one. It exits 2 if it found no fault but has no
full answer: a node breaks the rules of its op, the fusions could not be judged, or no contrib node could be judged.
"""

import argparse
from contextlib import nullcontext
from pathlib import Path

from conformance.options import add_model_options, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX model; with --list or --ops-config also a folder of them")
    add_model_options(add)
    add("--optimize", action="store_true", help="also check the nodes that each backend's optimiser fuses")
    add(
        "--list",
        action="store_true",
        help="only list the model's contrib ops, and how each backend does on small cases like its nodes",
    )
    add("--results", type=Path, metavar="DIR", help="with --list, take each op's results from this run")
    add_options(
        add,
        "--ops-config",
        help="run nothing, but print the lines that this config of a reduced build lacks for the model",
    )
    add_options(add, "--backend", "--out", "--known", "--no-known", "--strict")


def main(options: argparse.Namespace) -> int:
    from conformance.output_folder import taken_over

    with nullcontext() if options.list or options.ops_config else taken_over(Path(options.out)):
        from conformance.audit.run import audit

        return audit(options)
