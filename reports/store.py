"""Reads and writes a run's folder."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath
from typing import Any

import msgspec

from reports.records import FORMAT, VERDICTS, BackendInfo, Finding, Run, by_cause

RESULTS = "results.json"
_ELSEWHERE = "elsewhere"  # in the file, a finding holds those of other ops that have its cause
_LOCK = ".opconform.lock"


class ResultsError(Exception):
    """Results cannot be read or written. The message names the cause."""


def write_atomically(path: Path, content: bytes) -> None:
    """Write a file so that it has either its old content or the new, whenever the process dies."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.write_bytes(content)
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
    except OSError as error:
        raise ResultsError(f"cannot write {path}: {error.strerror}") from None


def _leaves_its_folder(name: str) -> bool:
    path = PureWindowsPath(name)  # knows both separators
    return bool(path.anchor) or ".." in path.parts or "\0" in name


def inside(folder: Path, name: str) -> Path:
    """The path of a file that results name. Results are not trusted, so the path must not lead through a link."""
    path = folder / name
    if _leaves_its_folder(name) or os.path.realpath(path) != os.path.normpath(Path(os.path.realpath(folder), name)):
        raise ResultsError(f"{path} is reached through a link, and so may lie outside {folder}")
    return path


def write_files(folder: Path, files: Mapping[str, bytes]) -> None:
    for name, content in files.items():
        if _leaves_its_folder(name):
            raise ResultsError(f"{name} lies outside {folder}")
        write_atomically(folder / name, content)


def write_run(folder: Path, run: Run) -> None:
    """Write `results.json`. msgspec is far quicker than json, but cannot escape a damaged file name."""
    findings = [{**vars(first), _ELSEWHERE: others} for first, *others in by_cause(run.findings)]
    document = {"format": FORMAT, **vars(run), "findings": findings}
    try:
        content = msgspec.json.encode(document)
    except UnicodeEncodeError:
        content = json.dumps(msgspec.to_builtins(document)).encode()
    write_atomically(folder / RESULTS, content + b"\n")


def check_replaceable(folder: Path) -> None:
    """Raise if the folder has results that this version cannot read: they are somebody's data."""
    if os.path.isfile(folder / RESULTS):  # noqa: PTH113 (never raises)
        try:
            read_run(folder)
        except ResultsError as error:
            raise ResultsError(f"{error}; move it away, or choose another --out") from None


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    """Lock the folder against a second command, and check before any long work that it can be written."""
    from filelock import FileLock, Timeout  # slow to import

    probe, lock = folder / f".{os.getpid()}.probe", FileLock(folder / _LOCK, timeout=0)
    try:
        write_atomically(probe, b"probe")
        probe.unlink()
        lock.acquire()
    except Timeout:
        raise ResultsError(f"another run is writing to --out {folder}; wait for it, or choose another") from None
    except (ResultsError, OSError) as error:
        raise ResultsError(f"cannot write to --out {folder}: {str(error).rpartition(': ')[2]}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # Windows removes it on release
            (folder / _LOCK).unlink()
        lock.release()


def folder_of(place: Path) -> Path:
    """The folder of a run, which the user may have named by its results file."""
    return place.parent if place.is_file() else place


def read_run(place: Path) -> Run:
    path = place
    try:
        path = place if place.is_file() else place / RESULTS
        document = json.loads(path.read_bytes())  # finds the encoding, such as PowerShell's UTF-16
    except OSError as error:
        raise ResultsError(f"cannot read {path}: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ResultsError(f"{path} is truncated or is not JSON: {error}") from None
    version = document.get("format") if isinstance(document, dict) else None
    if type(version) is int and version > FORMAT:
        raise ResultsError(f"{path} has format {version}, which needs a newer opconform")
    try:
        if type(version) is not int or version != FORMAT or not {"cells", "findings"} <= set(document):
            raise ValueError(f"it needs `format` {FORMAT}, `cells` and `findings`")
        run = msgspec.convert(document, Run)
        for finding in document["findings"]:
            run.findings += msgspec.convert(finding.get(_ELSEWHERE, []), list[Finding])
        _check(run)
    except (ValueError, msgspec.ValidationError) as error:
        raise ResultsError(f"{path} does not hold results of opconform: {error}") from None
    _fill_in(run, document["cells"])
    if len(run.findings) > len(document["findings"]):
        run.sort()
    return run


def _check(run: Run) -> None:
    for (op, backend), times in Counter((cell.op, cell.backend) for cell in run.cells).items():
        if times > 1:
            raise ValueError(f"it has {times} cells of {op} on {backend}")
    for cell in run.cells:
        if unknown := cell.counts.keys() - VERDICTS:
            raise ValueError(f"{cell.op} on {cell.backend} has the unknown verdict {min(unknown)}")
        if any(cell.matched) and max(cell.matched) >= len(cell.readings):
            raise ValueError(f"{cell.op} on {cell.backend} matched a reading that it does not list")
    for case in cases_of(run):
        if _leaves_its_folder(case):
            raise ValueError(f"the case {case} lies outside the run's folder")


def cases_of(run: Run) -> list[str]:
    """The folders of all cases that the run names, relative to its own."""
    of_nodes = (verdict.case for node in run.nodes for verdict in node.verdicts.values() if verdict.case)
    blamed = (node.case for comparison in run.comparisons for node in comparison.nodes if node.case)
    return list(dict.fromkeys([*(finding.case for finding in run.findings), *of_nodes, *blamed]))


def _fill_in(run: Run, stored_cells: list[dict[str, Any]]) -> None:
    """Derive the optional fields that follow from the required ones, for a file that has no others."""
    names = [cell.backend for cell in run.cells] + [one.backend for one in run.findings]
    for name in dict.fromkeys(names + [one.backend for one in run.comparisons]):
        run.backends.setdefault(name, BackendInfo(name.partition("@")[0], ""))
    witnessed = Counter((one.op, one.backend) for one in run.findings if one.known and not one.count)
    for cell, stored in zip(run.cells, stored_cells):
        if "witnessed" not in stored and "known" in stored:
            cell.witnessed = witnessed[cell.op, cell.backend]
        if "known" not in stored:
            known = [one.known for one in run.findings if (one.op, one.backend) == (cell.op, cell.backend)]
            cell.known = cell.failures if known and all(known) else 0


def case_content(folder: Path, case: str) -> dict[str, bytes]:
    """A case's files, by their paths within it. Links are left out, and a folder without a model has no files."""
    content = {}
    try:
        for path in (folder / case).rglob("*") if Path(case).parts and (folder / case / "model.onnx").is_file() else ():
            with suppress(ResultsError):
                if inside(folder, str(path.relative_to(folder))).is_file():
                    content[path.relative_to(folder / case).as_posix()] = path.read_bytes()
    except OSError as error:
        raise ResultsError(f"cannot read {error.filename}: {error.strerror}") from None
    return content


def copy_cases(run: Run, source: Path, target: Path, more: Sequence[str] = ()) -> None:
    """Copy the run's cases and `more`. Case folders are named after their content, so an existing file stays."""
    for case in [*cases_of(run), *filter(None, more)]:
        for name, data in case_content(source, case).items():
            if not (copy := inside(target, f"{case}/{name}")).exists():
                write_atomically(copy, data)
