"""The `opconform` command. Each module of `conformance.commands` is a subcommand."""

import argparse
import errno
import importlib
import io
import os
import pkgutil
import signal
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NoReturn

from conformance import commands
from generators.errors import InputError
from reports.store import ResultsError


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message} (see `{self.prog} --help`)")


class _Formatter(argparse.HelpFormatter):
    def _fill_text(self, text: str, width: int, indent: str) -> str:
        """Wrap each paragraph of a description on its own, and leave the indented examples as they are."""
        fill = super()._fill_text
        return "\n\n".join(one if one.startswith("  ") else fill(one, width, indent) for one in text.split("\n\n"))


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="opconform",
        description="Tests whether a runtime computes ONNX Runtime's contrib ops (com.microsoft) right. "
        "Start with `opconform compare model.onnx` for a model, or `opconform run --op Gelu` for a runtime.",
        epilog="The exit status is 0 if nothing is wrong, 1 if something is, and 2 for bad input or no answer.",
    )
    subparsers = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for found in pkgutil.iter_modules(commands.__path__):
        module = importlib.import_module(f"{commands.__name__}.{found.name}")
        # Abbreviated flags would break whenever a flag is added.
        subparser = subparsers.add_parser(
            found.name,
            help=(module.__doc__ or "").partition("\n")[0],
            description=module.__doc__,
            formatter_class=_Formatter,
            allow_abbrev=False,
        )
        module.add_arguments(subparser)
        subparser.set_defaults(main=module.main)
    return parser


def _complain(problem: str) -> int:
    from reports.text import printable

    print(f"opconform: {printable(' '.join(problem.splitlines()))}", file=sys.stderr)
    return 2


def _drop_output() -> None:
    """Discard what stdout still holds, or Python would try to write it again as it exits."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


class _Terminated(KeyboardInterrupt):
    """Raised when a signal stops the command. Its argument is the signal's number."""


@contextmanager
def _signals_as_interrupts() -> Iterator[None]:
    """Treat SIGTERM, with which CI stops a job, like Ctrl-C, so that a command can save what it has and clean up."""

    def interrupt(number: int, _: object) -> NoReturn:
        raise _Terminated(number)

    wanted = [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]
    is_main = threading.current_thread() is threading.main_thread()
    taken = [one for one in wanted if is_main and signal.getsignal(one) == signal.SIG_DFL]  # nohup ignores SIGHUP
    for one in taken:
        signal.signal(one, interrupt)
    try:
        yield
    finally:
        for one in taken:
            signal.signal(one, signal.SIG_DFL)


def main(arguments: Sequence[str] | None = None) -> int:
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        options = _parser().parse_args(arguments)
        with _signals_as_interrupts():
            status: int = options.main(options)
        sys.stdout.flush()
    except (InputError, ResultsError) as error:
        return _complain(str(error))
    except _Terminated as terminated:
        return 128 + int(terminated.args[0])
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
