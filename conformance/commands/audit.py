"""Judge each contrib node of a real model alone, on its real weights and activations."""

import argparse
from contextlib import nullcontext
from pathlib import Path

from conformance.options import add_model_options, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX model; with --list or --ops-config also a folder of them")
    add_model_options(add)
    add("--optimize", action="store_true", help="judge what each backend's optimiser makes of the model")
    add("--list", action="store_true", help="list the contrib ops, with each backend's standing on their forms")
    add("--results", type=Path, metavar="DIR", help="for --list, a run to take the standings from")
    add_options(add, "--ops-config", help="run nothing: name what the model needs that this reduced build lacks")
    add_options(add, "--backend", "--out", "--known", "--no-known", "--strict")


def main(options: argparse.Namespace) -> int:
    from conformance.output_folder import taken_over

    with nullcontext() if options.list or options.ops_config else taken_over(Path(options.out)):
        from conformance.audit.run import audit

        return audit(options)
