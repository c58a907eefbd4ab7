"""Judge each contrib node of a real model alone, on its real weights and activations."""

import argparse
from pathlib import Path

from conformance.options import add_options


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE, such as sequence_length=128")
    return name, int(size)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX model; with --list or --ops-config also a folder of them")
    add("--inputs", type=Path, metavar="PATH", help="an .npz file or a backend-test folder; the rest is made up")
    add("--dim", type=_dimension, action="append", metavar="NAME=SIZE", help="a symbolic size; repeatable")
    add("--optimize", action="store_true", help="apply ONNX Runtime's extended graph optimisations first")
    add("--list", action="store_true", help="run nothing: list the contrib ops with each backend's standing")
    add("--results", type=Path, metavar="DIR", help="for --list, a run to take the standings from")
    add_options(add, "--ops-config", help="run nothing: name what the model needs that this reduced build lacks")
    add_options(add, "--seed", help="picks the made-up inputs (default: 0)")
    add_options(add, "--backend", "--out", "--known", "--no-known", "--strict")
    add_options(add, "--case-timeout", default=300.0, help="seconds that one node may take (default: 300)")


def main(options: argparse.Namespace) -> int:
    from conformance.audit.run import audit

    return audit(options)
