"""Writes a report into a folder that may hold other people's files.

Each file of ours begins with a mark that has its own name. No file without it is replaced or removed.
"""

import io
import os
import zipfile
from collections.abc import Collection, Mapping
from pathlib import Path

from reports.history import History, single_run
from reports.pages import INDEX, PAGES, archive_of, render_pages
from reports.records import Run
from reports.store import ResultsError, case_content, copy_cases, inside, write_atomically, writing_to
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


def remove_pages(out: Path, but: Collection[str] = ()) -> None:
    pages = () if (out / PAGES).is_symlink() else (out / PAGES).glob("*.html")
    for name in (INDEX, *(f"{PAGES}/{path.name}" for path in pages)):
        if name not in but and not _is_foreign(out, name):
            (out / name).unlink(missing_ok=True)


def _write_archive(out: Path, case: str) -> None:
    """A case is named after its content, so an archive that is there already stays."""
    if not os.path.lexists(out / archive_of(case)) and (content := case_content(out, case)):
        with zipfile.ZipFile(archive := io.BytesIO(), "w") as file:
            for name, data in sorted(content.items()):
                file.writestr(zipfile.ZipInfo(f"{Path(case).name}/{name}"), data, zipfile.ZIP_DEFLATED, 1)
        write_atomically(inside(out, archive_of(case)), archive.getvalue())


def _write(history: History, out: Path, links: Mapping[str, str]) -> list[str]:
    """Returns the names that other people's files have taken."""
    taken, written = [], set()
    for finding in history.run.findings:
        _write_archive(out, finding.case)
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
    """With the newest run's cases, so that the folder can be published as it is. `links` go in the index's head."""
    _refuse(out, [name for name in (INDEX, SUMMARY, MATRIX) if _is_foreign(out, name)])
    with writing_to(out):
        copy_cases(history.run, history.folder, out, [change.saved for one in history.open for change in one.changes])
        _refuse(out, _write(history, out, links or {}))


def write_run_report(run: Run, out: Path) -> list[str]:
    """Beside a run's results. A file in the way costs the run nothing but that file. Returns lines for the user."""
    taken = _write(single_run(run, out), out, {})
    notes = [f"{out / name} was not written by opconform, so it stays as it is" for name in taken]
    return notes if INDEX in taken else [*notes, f"report: {out / INDEX}"]
