#!/usr/bin/env python3
"""One night: judge the newest runtimes on a fixed seed and on the date as seed, keep the runs, diff, build the site.

Other options, such as --backend or --examples, go to `opconform run`. docs/nightly.md describes the folder.
Exit status: 0 nothing new, 1 a regression or a new finding, 2 something could not be run or read.
"""

import argparse
import contextlib
import os
import shutil
import subprocess
import sys
from datetime import UTC, date, datetime
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[1]
RUNTIMES = ("onnxruntime", "openvino")
BACKENDS = ("ort", "openvino", "ort-default", "openvino-default", "ort-opt-in")
FIXED, DISCOVERY, FUSIONS = "fixed", "discovery", "fusions"
TITLES = {FIXED: "Fixed seed", DISCOVERY: "Discovery seed", FUSIONS: "Fusions"}
LINKS = {FIXED: "The fixed seed", DISCOVERY: "Tonight's other seed", FUSIONS: "Fusions"}
# Not `-m`, which would put the working directory, with whatever backends/ it has, on the path.
OPCONFORM = [sys.executable, "-P", "-c", "import sys; from conformance.cli import main; sys.exit(main())"]


def upgraded_python(folder: Path) -> Path:
    """An environment with the newest runtimes. All else stays pinned, so that a seed keeps its cases."""
    venv = folder / "venv"
    python = venv / ("Scripts/python.exe" if os.name == "nt" else "bin/python")
    if not python.exists():
        subprocess.run([sys.executable, "-m", "venv", str(venv)], check=True)
    pins = (CHECKOUT / "constraints.txt").read_text(encoding="utf-8").splitlines()
    constraints = venv / "constraints.txt"
    constraints.write_text("\n".join(pin for pin in pins if not pin.startswith(RUNTIMES)), encoding="utf-8")
    install = ["install", "--quiet", "--upgrade", "--constraint", str(constraints), "--editable", str(CHECKOUT)]
    subprocess.run([str(python), "-m", "pip", *install, *RUNTIMES], check=True)
    return python


def judge(out: Path, seed: int, run_options: list[str]) -> bool:
    """Whether the run came to its end, with or without findings."""
    from reports.store import RESULTS, read_run

    results = out / RESULTS
    before = results.stat().st_mtime_ns if results.exists() else None
    status = subprocess.run([*OPCONFORM, "run", *run_options, f"--seed={seed}", f"--out={out}"]).returncode
    return status in (0, 1) and results.exists() and results.stat().st_mtime_ns != before and read_run(out).complete


def slim_down(folder: Path) -> None:
    """Remove what every run writes again, and would be most of the history: pages, and cases of known findings."""
    from reports.site import remove_pages
    from reports.store import ResultsError, inside, read_run

    remove_pages(folder)
    try:
        findings = read_run(folder).findings if (folder / "cases").is_dir() else []
    except ResultsError:
        return
    for case in {one.case for one in findings if one.known} - {one.case for one in findings if not one.known}:
        if Path(case).parent == Path("cases"):
            with contextlib.suppress(ResultsError):
                shutil.rmtree(inside(folder, case), ignore_errors=True)


def plans(today: date, run_options: list[str]) -> dict[str, tuple[int, list[str]]]:
    """The seed and the options of each run. Fusions are left out where the options ask for something else."""
    from conformance.ops import select_ops
    from generators.errors import InputError
    from generators.graphs.patterns import PATTERNS

    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("--op", "--backend", "--where", "--like", "--ops-config", "--profile", "--suite"):
        parser.add_argument(name, action="append")
    given = vars(parser.parse_known_args(run_options)[0])
    of_ops = [*run_options, *(f"--backend={name}" for name in BACKENDS if not given["backend"])]
    found = {FIXED: (0, of_ops), DISCOVERY: (int(f"{today:%Y%m%d}"), of_ops)}
    with contextlib.suppress(InputError):  # the first run names the mistake
        if set(select_ops(given.pop("op"))) & set(PATTERNS) and not any(given.values()):
            found[FUSIONS] = 0, [*run_options, "--suite=fusions"]
    return found


def night(folder: Path, today: date, run_options: list[str]) -> int:
    from reports.diff_text import describe_diff
    from reports.history import read_history
    from reports.site import write_report
    from reports.store import RESULTS, ResultsError, write_atomically
    from reports.summary import inline_markdown, markdown
    from reports.text import printable

    history, site, tonight = folder / "history", folder / "site", plans(today, run_options)
    # The history may come from a branch that others can write to, and the job never makes a link in it.
    for link in (path for path in history.rglob("*") if path.is_symlink()):
        raise ResultsError(f"{link} is a link, which could lead out of the history; remove it")
    problems: list[str] = []
    summaries, alarm = [], False
    for kind, (seed, options) in tonight.items():
        out, pages = history / today.isoformat() / kind, site if kind == FIXED else site / kind
        others = {LINKS[other]: f"{other}/index.html" for other in tonight if other != FIXED}
        links = others if kind == FIXED else {LINKS[FIXED]: "../index.html"}
        if not judge(out, seed, options):
            problems.append(f"the {kind} run of {today} did not finish")
            continue
        runs = [results.parent for results in sorted(history.glob(f"*/{kind}/{RESULTS}"))]
        found = read_history(runs, unreadable=problems)
        alarm |= bool(found.diff.regressions) or ("--strict" in run_options and found.run.status == 1)
        if not any(cell.judged for cell in found.run.cells):
            problems.append(f"the {kind} run of {today} judged nothing")
        write_report(found, pages, links)
        summaries.append(markdown(found, TITLES[kind], site=pages.relative_to(site)))
        print(f"\n{TITLES[kind]}\n{describe_diff(found.diff, found.folder)}\n", flush=True)
        for older in found.nights[-9:-2]:
            slim_down(older.place)
    summaries += [f"**Problem:** {inline_markdown(problem)}\n" for problem in problems]
    write_atomically(folder / "summary.md", "\n".join(summaries).encode())
    for problem in problems:
        print(f"nightly: {printable(problem)}", file=sys.stderr)
    return 2 if problems else int(alarm)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path, help="for the history, the site and the environment")
    parser.add_argument("--date", type=date.fromisoformat, default=datetime.now(UTC).date(), help="default: today, UTC")
    parser.add_argument("--no-upgrade", action="store_true", help="use this Python and its runtimes as they are")
    options, run_options = parser.parse_known_args()
    os.environ |= {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1"}
    try:
        options.folder.mkdir(parents=True, exist_ok=True)
        if not options.no_upgrade:
            python = upgraded_python(options.folder.absolute())
            return subprocess.run([str(python), __file__, *sys.argv[1:], "--no-upgrade"]).returncode
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"nightly: cannot set up {options.folder}: {error}", file=sys.stderr)
        return 2

    from filelock import FileLock, Timeout

    from reports.store import ResultsError

    try:
        with FileLock(options.folder / "lock", timeout=0):
            return night(options.folder, options.date, run_options)
    except Timeout:
        print(f"nightly: another night is still running in {options.folder}", file=sys.stderr)
    except ResultsError as error:
        print(f"nightly: {error}", file=sys.stderr)
    return 2


if __name__ == "__main__":
    sys.exit(main())
