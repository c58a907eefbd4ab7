"""Takes over the folder of `--out`, so that no kill can leave an earlier run's results looking like this one's.

A command first moves an earlier run's results and report into the subfolder `EARLIER`. It deletes them once it has
results of its own, and puts them back if it stops at bad input.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from generators.errors import InputError
from reports.pages import INDEX, PAGES
from reports.site import report_files
from reports.store import RESULTS, ResultsError, check_replaceable, inside, writing_to

EARLIER = "opconform-earlier-run"  # a subfolder that holds the earlier results until there are new ones


def _move(names: list[str], source: Path, target: Path) -> None:
    try:
        for name in names:
            (target / name).parent.mkdir(parents=True, exist_ok=True)
            (source / name).replace(target / name)
    except OSError as error:
        raise ResultsError(f"cannot move {source / name} to {target}: {error.strerror}") from None


class OutputFolder:
    """The folder of `--out`, locked from this object's creation until `close`.

    Unless the command `writes_results`, only the report is moved aside, and `results.json` stays.
    """

    def __init__(self, out: Path, writes_results: bool = True) -> None:
        self._out, self._product = out, RESULTS if writes_results else INDEX
        self._was_there = out.exists()
        if writes_results:
            check_replaceable(out)
        with ExitStack() as held:
            held.enter_context(writing_to(out))
            self._earlier = inside(out, EARLIER)
            self._moved = report_files(out)
            if writes_results and (out / RESULTS).is_file():
                self._moved.insert(0, RESULTS)
            if self._moved:
                self._drop_earlier()
            _move(self._moved, out, self._earlier)
            self._held = held.pop_all()

    def _drop_earlier(self) -> None:
        for name in (RESULTS, *report_files(self._earlier)):
            (self._earlier / name).unlink(missing_ok=True)
        for folder in (self._earlier / PAGES, self._earlier):
            with suppress(OSError):  # the folder is not there, or someone has put other files into it
                folder.rmdir()

    def give_back(self) -> None:
        """Puts the earlier run's files back, so that a command which stops at bad input costs the user nothing."""
        if self._moved and not (self._out / self._product).exists():
            _move(self._moved[::-1], self._earlier, self._out)
            self._moved = []

    def close(self) -> None:
        with self._held:
            if (self._out / self._product).exists():
                self._drop_earlier()
        if not self._was_there:
            with suppress(OSError):  # the folder is not empty
                self._out.rmdir()


@contextmanager
def taken_over(out: Path, writes_results: bool = True) -> Iterator[None]:
    folder = OutputFolder(out, writes_results)
    try:
        yield
    except (InputError, ResultsError):
        folder.give_back()
        raise
    finally:
        folder.close()
