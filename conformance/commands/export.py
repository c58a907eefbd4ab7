"""Write cases as tests for a runtime's own repository, with tolerances that admit every right result.

  opconform export Gelu:0:7 --format openvino --out upstream

A random op, a case with several right answers, and a case of over a million elements cannot be exported.
"""

import argparse
import os
import sys
from dataclasses import replace
from pathlib import Path

from conformance.options import add_options

_BACKENDS = {"openvino": "openvino", "optester": "ort", "pytest": "ort"}  # of each format, unless one is named


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "cases", nargs="+", type=Path, metavar="CASE", help="a case's folder, archive or name (such as Gelu:0:17)"
    )
    parser.add_argument(
        "--format",
        required=True,
        choices=_BACKENDS,
        help="C++ for OpenVINO's ONNX frontend, C++ for ONNX Runtime's OpTester, or Python",
    )
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--backend",
        metavar="SPEC",
        help="where an op has several right results, expect this backend's (default: the format's runtime)",
    )
    source.add_argument("--reading", metavar="NAME", help="expect this reading, as `replay` names it, and run nothing")
    parser.add_argument("--out", type=Path, required=True, metavar="DIR", help="the folder for the tests")
    add_options(parser.add_argument, "--case-timeout")


def _path_from(folder: Path, file: Path) -> str:
    try:
        return Path(os.path.relpath(file.resolve(), folder.resolve())).as_posix()
    except ValueError:  # they are on different drives
        return file.resolve().as_posix()


def main(options: argparse.Namespace) -> int:
    from backends.oracle.core.expected import OracleError
    from backends.process import Backend
    from backends.specs import resolve
    from conformance.export import openvino, optester, python
    from conformance.export.prepare import identifier, prepare
    from generators.errors import InputError
    from reports.store import write_files
    from reports.text import one_line

    writer = {"openvino": openvino, "optester": optester, "pytest": python}[options.format]
    names, status = set[str](), 0
    with Backend(resolve(options.backend or _BACKENDS[options.format]), options.case_timeout) as backend:
        if not options.reading:
            backend.version  # noqa: B018 (raises if it does not start)
            if backend.rewrites and options.format != "pytest":
                raise InputError(f"{options.backend} is an offline optimiser, which only --format pytest can call")
        for source in options.cases:
            names.add(name := identifier(source, names))
            try:
                prepared = prepare(source, name, backend, options.reading)
                if not backend.spec.is_built_in:
                    prepared = replace(prepared, own_adapter=_path_from(options.out, backend.spec.adapter))
                files, allowed = writer.files(prepared)
                notes = list(prepared.notes(allowed))
                for path in (options.out / one for one in files):  # it may have been edited since
                    if path.is_file() and path.read_bytes() != files[path.name]:
                        raise InputError(f"{path} exists with other content; remove it, or choose another --out")
            except (InputError, OracleError) as error:
                print(one_line(f"opconform: cannot export {source}: {error}"), file=sys.stderr)
                status = 2
                continue
            write_files(options.out, files)
            print(one_line(", ".join(str(options.out / one) for one in files)))
            for note in notes:
                print(f"  {one_line(note)}")
    return status
