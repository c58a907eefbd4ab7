"""Writes a report into a folder that may hold other people's files.

Each file of ours begins with a mark that has its own name. No file without it is replaced or removed.
"""

import io
import os
import zipfile
from collections.abc import Collection, Mapping, Sequence
from html import escape
from pathlib import Path

from reports.history import History, single_run
from reports.pages import INDEX, PAGES, archive_of, render_pages
from reports.records import Run
from reports.side_by_side import joined
from reports.store import (
    ResultsError,
    case_content,
    cases_of,
    copy_cases,
    folder_of,
    inside,
    read_run,
    write_atomically,
)
from reports.summary import CSV_HEAD, markdown, matrix_csv

SUMMARY, MATRIX = "summary.md", "matrix.csv"


def _mark(name: str) -> str:
    return CSV_HEAD if name == MATRIX else f"<!-- opconform report: {name} -->"


def _is_foreign(out: Path, name: str) -> bool:
    if (out / name).parent != out and (out / name).parent.is_symlink():
        return True
    if not os.path.lexists(out / name):
        return False
    try:
        with (out / name).open("rb") as file:
            return (out / name).is_symlink() or not file.read(1000).startswith(_mark(name).encode())
    except OSError:
        return True


def _own_pages(out: Path) -> list[str]:
    pages = () if (out / PAGES).is_symlink() else (out / PAGES).glob("*.html")
    return _own(out, [INDEX, *(f"{PAGES}/{path.name}" for path in pages)])


def _own(out: Path, names: list[str]) -> list[str]:
    return [name for name in names if os.path.lexists(out / name) and not _is_foreign(out, name)]


def report_files(out: Path) -> list[str]:
    """The names of the files that an earlier report left in the folder."""
    return [*_own(out, [SUMMARY, MATRIX]), *_own_pages(out)]


def remove_pages(out: Path, but: Collection[str] = ()) -> None:
    for name in _own_pages(out):
        if name not in but:
            (out / name).unlink(missing_ok=True)


def mark_as_outdated(out: Path, words: str) -> None:
    """Put a notice on a site that has to stay up while its next version is being made."""
    notices = {
        INDEX: ("<main>", f'<p class="banner" role="alert">{escape(words)}</p>'),
        SUMMARY: ("-->", f"**{words}**\n"),
    }
    for name in _own(out, list(notices)):
        after, notice = notices[name]
        content = (out / name).read_text(encoding="utf-8", errors="replace")
        if notice not in content:
            write_atomically(out / name, content.replace(after, f"{after}\n{notice}", 1).encode())


def _write_archive(out: Path, case: str) -> None:
    """Pack a case for download. A case is named after its content, so an archive that is there already stays."""
    if not os.path.lexists(out / archive_of(case)) and (content := case_content(out, case)):
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
            for name, data in sorted(content.items()):
                file.writestr(zipfile.ZipInfo(f"{Path(case).name}/{name}"), data, zipfile.ZIP_DEFLATED, 1)
        write_atomically(inside(out, archive_of(case)), archive.getvalue())


def _cases_of_regressions(history: History) -> list[str]:
    return [change.folder for one in history.open for change in one.changes if change.folder]


def _write(history: History, out: Path, links: Mapping[str, str]) -> list[str]:
    """Write all files of the report. Returns the names that other people's files have taken."""
    taken, written = [], set()
    for case in [*cases_of(history.run), *_cases_of_regressions(history)]:
        _write_archive(out, case)
    marked = [*render_pages(history, out, links), (SUMMARY, markdown(history))]
    for name, content in [
        *((name, f"{_mark(name)}\n{body}") for name, body in marked),
        (MATRIX, matrix_csv(history.run)),
    ]:
        if _is_foreign(out, name):
            taken.append(name)
        else:
            write_atomically(out / name, content.encode(errors="backslashreplace"))
            written.add(name)
    remove_pages(out, but=written)  # those of an earlier run are no longer true
    return taken


def _refuse(out: Path, taken: list[str]) -> None:
    if taken:
        raise ResultsError(f"{out / taken[0]} was not written by opconform; move it away, or choose another --out")


def write_report(history: History, out: Path, links: Mapping[str, str] | None = None) -> None:
    """Write the report with its cases, so that `out` can be published as it is. `links` go on its first page."""
    _refuse(out, [name for name in (INDEX, SUMMARY, MATRIX) if _is_foreign(out, name)])
    copy_cases(history.run, history.folder, out, _cases_of_regressions(history))
    _refuse(out, _write(history, out, links or {}))


def write_side_by_side(places: Sequence[Path], out: Path, links: Mapping[str, str] | None = None) -> Run:
    """Write one report of runs that have different backends. Returns them as one run."""
    parts = [(place, read_run(place)) for place in places]
    whole = joined(parts)
    _refuse(out, [name for name in (INDEX, SUMMARY, MATRIX) if _is_foreign(out, name)])
    for place, run in parts:
        copy_cases(run, folder_of(place), out)
    _refuse(out, _write(single_run(whole, out), out, links or {}))
    return whole


def write_run_report(run: Run, out: Path) -> list[str]:
    """Write the report beside a run's results, and leave any file that is in the way. Returns lines for the user."""
    taken = _write(single_run(run, out), out, {})
    notes = [f"{out / name} was not written by opconform, so it stays as it is" for name in taken]
    return notes if INDEX in taken else [*notes, f"report: {out / INDEX}"]
