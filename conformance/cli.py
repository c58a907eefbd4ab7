"""The `opconform` command. Each module of `conformance.commands` is a subcommand."""

import argparse
import errno
import importlib
import io
import os
import pkgutil
import sys
from collections.abc import Sequence
from typing import NoReturn

from conformance import commands
from generators.errors import InputError
from reports.store import ResultsError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="opconform",
        description="A conformance suite for ONNX Runtime's contrib ops.",
        epilog="Exit status: 0 nothing new, 1 a new finding or a regression, 2 bad usage or input.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        # Abbreviated flags would break whenever a flag is added.
        subparser = subparsers.add_parser(
            found.name, help=module.__doc__, description=module.__doc__, allow_abbrev=False
        )
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    return parser


def _complain(problem: str) -> int:
    from reports.text import printable

    print(f"opconform: {printable(' '.join(problem.splitlines()))}", file=sys.stderr)
    return 2


def _drop_output() -> None:
    """Or Python would try to write it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_args(arguments)
        status: int = options.main(options)
        sys.stdout.flush()
    except (InputError, ResultsError) as error:
        return _complain(str(error))
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # the reader, such as `head`, has seen enough
        _drop_output()
        return 141
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EFBIG, getattr(errno, "EDQUOT", errno.ENOSPC)):
            raise
        _drop_output()
        return _complain(f"cannot write {error.filename or 'its output'}: {error.strerror}")
    return status
