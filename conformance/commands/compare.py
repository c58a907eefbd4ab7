"""Say whether a whole model is right on each backend, and which nodes are to blame if not."""

import argparse
import json
from pathlib import Path

from conformance.options import AS_DEPLOYED, above_zero, add_model_options, add_options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX model")
    add_options(add, "--backend", help=f"a name or an adapter file; repeatable (default: {' and '.join(AS_DEPLOYED)})")
    add_model_options(add)
    add("--max-error", type=above_zero, metavar="X", help="a relative error beyond this differs, whatever the noise")
    add_options(add, "--out", "--known", "--no-known")
    add("--json", action="store_true", help="print one row for each backend")


def main(options: argparse.Namespace) -> int:
    from dataclasses import asdict

    from conformance.output_folder import taken_over
    from reports.comparisons import describe_comparisons
    from reports.text import printable

    with taken_over(Path(options.out)):
        from conformance.compare.run import compare

        run, notes = compare(options)
    if options.json:
        print(json.dumps([asdict(comparison) for comparison in run.comparisons], indent=1))
    else:
        print(describe_comparisons(run, Path(options.out)), *map(printable, notes), sep="\n")
    return run.status
