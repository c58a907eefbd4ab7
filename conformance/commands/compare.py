"""Check whether your whole model is right on each backend, and name the nodes to blame if it is not.

  opconform compare model.onnx --inputs samples/
  opconform compare int8.onnx --original model.onnx

It exits 0 if the model agrees, 1 if it fails, differs or is imprecise on any backend, and otherwise 2.
"""

import argparse
import json
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from conformance.options import AS_DEPLOYED, above_zero, add_model_options, add_options
from generators.errors import InputError
from reports.store import ResultsError


@contextmanager
def _errors_into(junit: Path | None) -> Iterator[None]:
    try:
        yield
    except (InputError, ResultsError) as error:
        if junit:
            from reports.junit import write_junit_error

            write_junit_error(junit, str(error))
        raise


def _report_bad_usage(parser: argparse.ArgumentParser) -> None:
    """Make bad usage replace an earlier JUnit file too, though it stops the command before `main`."""
    parse = parser.parse_known_args
    finder = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    finder.add_argument("--junitxml", type=Path, nargs="?")

    def parse_known_args(
        args: Sequence[str], namespace: argparse.Namespace | None
    ) -> tuple[argparse.Namespace | None, list[str]]:
        with _errors_into(finder.parse_known_args(args)[0].junitxml):
            options, unknown = parse(args, namespace)
            if unknown:
                parser.error(f"unrecognized arguments: {' '.join(unknown)}")
        return options, []

    parser.parse_known_args = parse_known_args  # type: ignore[assignment]


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="an ONNX model")
    add(
        "--original",
        type=Path,
        metavar="FILE",
        help="the model from which MODEL was optimised, quantized or converted; it becomes the reference",
    )
    add_options(
        add, "--backend", help=f"a backend's name or an adapter file; repeatable (default: {' and '.join(AS_DEPLOYED)})"
    )
    add_model_options(add)
    add(
        "--max-error",
        type=above_zero,
        metavar="X",
        help="the relative error, such as 0.01, beyond which the model is imprecise "
        "(default: 0.05, or four times what rounding alone can cause if that is more)",
    )
    add_options(add, "--out", "--known", "--no-known")
    add("--json", action="store_true", help="print JSON, with one row for each backend")
    add("--junitxml", type=Path, metavar="FILE", help="write a JUnit report, with a test for each backend")
    _report_bad_usage(parser)


def main(options: argparse.Namespace) -> int:
    from dataclasses import asdict

    from conformance.output_folder import taken_over
    from reports.comparisons import describe_comparisons
    from reports.junit import write_junit, write_junit_error
    from reports.text import printable, remark

    if options.junitxml:  # this stays if the command is killed
        write_junit_error(options.junitxml, "The comparison has begun and has not finished.")
    with _errors_into(options.junitxml), taken_over(Path(options.out)):
        from conformance.compare.run import compare

        run, notes = compare(options)
    if options.junitxml:
        write_junit(options.junitxml, run, Path(options.out))
    if options.json:
        remark(*run.settings.get("left_out", ()))
        print(json.dumps([asdict(comparison) for comparison in run.comparisons], indent=1))
    else:
        print(describe_comparisons(run, Path(options.out)), *map(printable, notes), sep="\n")
    return run.status
