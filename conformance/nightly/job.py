"""One night: its runs, and the site and the summary that the history then gives.

Results are kept for ever, and so are the cases of new findings. From the night before last, a run loses its pages and
the cases of known findings, which every run writes again. A damaged night is named and stepped over.
"""

import argparse
import contextlib
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from backends.kinds import TOOLS, built_in
from backends.specs import resolve
from conformance.corpus.write import corpus_of
from conformance.nightly.evidence import with_evidence
from conformance.nightly.runtimes import RuntimeRuns, chosen_runtimes, note_problem, run_arguments
from conformance.nightly.upgrade import upgraded_python
from conformance.ops import select_ops
from conformance.options import AS_DEPLOYED, RunOptions, as_arguments
from conformance.run import kept_outputs
from generators.errors import InputError, nearest
from generators.graphs.patterns import PATTERNS
from generators.schema import is_named
from reports.changes import model_name
from reports.diff_text import describe_diff
from reports.history import History, OtherRun, read_history
from reports.pages import archive_of
from reports.regressions import Acceptance, accept, follow, read_acceptances
from reports.site import mark_as_outdated, remove_pages, write_report, write_side_by_side
from reports.store import RESULTS, ResultsError, inside, read_run, write_atomically
from reports.summary import headline, inline_markdown, markdown, side_by_side_markdown
from reports.text import one_line, printable

BACKENDS = ("ort", "openvino", "ort-default", "openvino-default", "ort-opt-in")
FIXED, DISCOVERY, FUSIONS, MODEL = "fixed", "discovery", "fusions", "model-"
RUNTIMES = "runtimes"  # within a night, it has a numbered folder for the run of each
CORPUS = "opconform-corpus.zip"
TITLES = {FIXED: "Fixed seed", DISCOVERY: "Discovery seed", FUSIONS: "Fusions"}
_START = ["-P", "-m", "opconform"]  # -P keeps the working directory off the path


def _tools(no_upgrade: bool) -> list[str]:
    """The offline optimisers to run. A night that is to install nothing runs only those that are installed."""
    installs = {name: built_in(name).install for name in TOOLS}
    return [name for name, install in installs.items() if not no_upgrade or install is None or install.done]


def _folder_name(words: str) -> str:
    return re.sub(r"[^\w-]+", "_", words, flags=re.ASCII)


def _is_narrowed(chosen: RunOptions) -> bool:
    has_other_cases = chosen.where or chosen.like or chosen.ops_config or chosen.profile != "mixed"
    return bool(chosen.backend or has_other_cases or chosen.suite != "ops")


def plans(options: argparse.Namespace) -> dict[str, list[str]]:
    """The arguments of each run. Fusions are left out where the options ask for something else."""
    chosen = RunOptions.of(options)
    run = ["run", *as_arguments(options), f"-n={options.n}"]
    if options.x:
        run.append("-x")
    run += [f"{flag}={value}" for flag, value in (("-k", options.k), ("--junitxml", options.junitxml)) if value]
    of_ops = [*run, *(f"--default-backend={name}" for name in BACKENDS)]
    found = {FIXED: [*of_ops, "--seed=0", "--keep-outputs"], DISCOVERY: [*of_ops, f"--seed={options.date:%Y%m%d}"]}
    if set(select_ops(chosen.op, with_graphs=True)) & set(PATTERNS) and not _is_narrowed(chosen):
        backends = [f"--default-backend={name}" for name in (*AS_DEPLOYED, *_tools(options.no_upgrade))]
        found[FUSIONS] = [*run, *backends, "--suite=fusions", "--seed=0", "--keep-outputs"]
    shared = as_arguments(argparse.Namespace(backend=chosen.backend, known=chosen.known, no_known=chosen.no_known))
    for path in dict.fromkeys(options.model or ()):
        kind = MODEL + _folder_name("-".join(path.absolute().with_suffix("").parts[-3:]))
        if kind in found:
            raise InputError(f"--model {path} has the name and the folders of another; link it under another name")
        found[kind] = ["compare", str(path.absolute()), *shared]
    return found


def _finishes(python: Path, arguments: list[str], out: Path) -> bool:
    """Make one run, and tell whether it finished. Status 2 means that it did not, unless a model is inconclusive."""
    results = out / RESULTS
    before = results.stat().st_mtime_ns if results.exists() else None
    status = subprocess.run([str(python), *_START, *arguments, f"--out={out}"]).returncode
    if status not in (0, 1, 2) or not results.exists() or results.stat().st_mtime_ns == before:
        return False
    run = read_run(out)
    is_inconclusive = any(one.verdict == "inconclusive" for one in run.comparisons)
    return run.complete and (status != 2 or is_inconclusive)


def slim_down(folder: Path) -> None:
    """Remove what every run writes again, and would be most of the history: pages, and cases of known findings."""
    remove_pages(folder)
    try:
        findings = read_run(folder).findings if (folder / "cases").is_dir() else []
    except ResultsError:
        return
    new = {one.case for one in findings if not one.known}
    for case in (one.case for one in findings if Path(one.case).parent == Path("cases")):
        with contextlib.suppress(ResultsError):
            inside(folder, archive_of(case)).unlink(missing_ok=True)
            if case not in new:
                shutil.rmtree(inside(folder, case), ignore_errors=True)


@dataclass
class Nightly:
    folder: Path

    @property
    def history(self) -> Path:
        return self.folder / "history"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            (lock := FileLock(self.folder / "lock", timeout=0)).acquire()
        except Timeout:
            raise ResultsError(f"another night is still running in {self.folder}") from None
        except OSError as error:
            raise ResultsError(f"cannot set up {self.folder}: {error.strerror}") from None
        try:
            # The history may come from a branch that others can write to, and the job never makes a link in it.
            for link in (path for path in self.history.rglob("*") if path.is_symlink()):
                raise ResultsError(f"{link} is a link, which could lead out of the history; remove it")
            yield
        finally:
            lock.release()

    def _places(self, kind: str) -> list[Path]:
        return [path.parent for path in sorted(self.history.glob(f"*/{kind}/{RESULTS}"))]

    def _followed(self, kind: str, problems: list[str]) -> History:
        """One kind of run over all nights, with its open regressions. Of the discovery seed, only findings count."""
        found = read_history(self._places(kind), problems)
        needed = follow(found, read_acceptances(self.history), same_cases=kind != DISCOVERY)
        for one in found.open:
            with_evidence(one, found)
        found.raise_alarms()
        for night in (night for night in found.nights[:-2] if night.place not in needed):
            shutil.rmtree(night.place / kept_outputs.FOLDER, ignore_errors=True)
        for older in found.nights[-9:-2]:
            slim_down(older.place)
        return found

    def _open_discoveries(self) -> list[Path]:
        """The cases of the discovery seed's open findings. No later seed draws them again, so they are run as well."""
        try:
            found = self._followed(DISCOVERY, [])
        except ResultsError:  # there is no night that can be read, which `publish` reports
            return []
        cases = (found.folder / change.folder for one in found.open for change in one.changes if change.folder)
        return [case.absolute() for case in cases if (case / "model.onnx").is_file()]

    def _mark_as_unfinished(self, today: str) -> None:
        """Mark the last night's summary and site as old, so that they cannot pass for those of a killed night."""
        words = f"The night of {today} has begun and has not finished."
        write_atomically(self.folder / "summary.md", f"## {words}\n".encode())
        for index in (*self.folder.glob("site/index.html"), *self.folder.glob("site/*/index.html")):
            mark_as_outdated(index.parent, "A later night has begun and has not finished. This is an earlier one.")

    def _write_corpus(self, patterns: list[str] | None) -> None:
        corpus = corpus_of(select_ops(patterns, with_graphs=True))
        if corpus.cases:
            write_atomically(self.folder / "site" / CORPUS, corpus.as_zip())
        for note in corpus.notes():
            print(f"nightly: {note}", file=sys.stderr)

    def _planned_runtimes(self, today: str, names: Sequence[str]) -> dict[str, Path]:
        """The folder of each runtime. Its results say that it has not run, in case the night is stopped first."""
        shutil.rmtree(self.history / today / RUNTIMES, ignore_errors=True)  # of an earlier try
        places = {}
        for number, name in enumerate(names):
            places[name] = self.history / today / RUNTIMES / f"{number:02}-{_folder_name(Path(name).name)}"
            note_problem(places[name], name, "It has not run yet.")
        return places

    def _publish_runtimes(self, night: str) -> str:
        """Write the page of all runtimes side by side. Returns its part of the summary, which may be empty."""
        places = [path.parent for path in sorted((self.history / night).glob(f"{RUNTIMES}/*/{RESULTS}"))]
        if not places:
            return ""
        run = write_side_by_side(places, self.folder / "site" / RUNTIMES, {TITLES[FIXED]: "../index.html"})
        return side_by_side_markdown(run, f"site/{RUNTIMES}/index.html")

    def _run_runtimes(self, places: dict[str, Path], runs: RuntimeRuns, deadline: float, today: str) -> None:
        """Run the runtimes side by side, once the other results are published, and update the summary."""
        summary = self.folder / "summary.md"
        before = self._publish_runtimes(today)
        try:
            runs.run_all(places, deadline)
        finally:
            text = summary.read_bytes().decode().replace(before, self._publish_runtimes(today))
            write_atomically(summary, text.encode())
        for night in sorted(self.history.glob(f"*/{RUNTIMES}"))[-9:-2]:
            for place in night.iterdir():
                slim_down(place)

    def publish(self, night: str, kinds: list[str], problems: list[str]) -> list[History]:
        """Write the site and the summary. The summary's commands work in the folder that holds it."""
        try:
            side_by_side = self._publish_runtimes(night)
        except ResultsError as error:
            side_by_side = ""
            problems.append(str(error))
        histories = {kind: self._followed(kind, problems) for kind in kinds}
        titles = {kind: TITLES.get(kind) or model_name(one.run) for kind, one in histories.items()}
        summaries = []
        if FIXED in histories:  # the first page has to tell of all that is wrong, in any run of the night
            histories[FIXED].other_runs = [
                OtherRun(titles[kind], f"{kind}/index.html", headline(one), len(one.open))
                for kind, one in histories.items()
                if kind != FIXED
            ]
        for kind, history in histories.items():
            pages = Path("site") if kind == FIXED else Path("site", kind)
            others = {"All runtimes": f"{RUNTIMES}/index.html"} if side_by_side else {}
            others |= {"Test corpus": CORPUS} if (self.folder / "site" / CORPUS).exists() else {}
            write_report(history, self.folder / pages, others if kind == FIXED else {TITLES[FIXED]: "../index.html"})
            summaries.append(markdown(history, TITLES.get(kind, "Model"), site=pages))
            changes = describe_diff(history.diff, history.folder)
            if not (history.baseline or history.diff.changes):
                changes = "This is the first night. Later nights are compared with it."
            print(printable(f"\n{titles[kind]}"), changes, sep="\n", flush=True)
            for one in (one for one in history.open if not history.is_alarm(one)):
                change = one.changes[0]
                print(one_line(f"still open: {change.op} on {change.backend}: {change.change} {one.origin}"))
            if not (history.run.comparisons or any(cell.judged for cell in history.run.cells)):
                problems.append(f"the {kind} run of {history.folder.parent.name} judged nothing")
        summaries += filter(None, [side_by_side])
        left_out = dict.fromkeys(text for one in histories.values() for text in one.run.settings.get("left_out", ()))
        summaries += [f"{inline_markdown(text)}.\n" for text in left_out]
        summaries += [f"**Problem:** {inline_markdown(problem)}\n" for problem in problems]
        write_atomically(self.folder / "summary.md", "\n".join(summaries).encode())
        for problem in problems:
            print(f"nightly: {printable(problem)}", file=sys.stderr)
        return list(histories.values())

    def night(self, options: argparse.Namespace) -> int:
        tonight, today = plans(options), options.date.isoformat()
        deadline = time.monotonic() + 60 * options.minutes
        runtimes = chosen_runtimes(options, _is_narrowed(RunOptions.of(options)))
        for name in options.runtime or ():
            resolve(name)  # a misspelt one is bad input, and no runtime that is broken
        read_acceptances(self.history)  # a damaged file would stop the job only after its runs
        self._mark_as_unfinished(today)
        tonight[DISCOVERY] += [f"--retry={case}" for case in self._open_discoveries()]
        python = Path(sys.executable) if options.no_upgrade else upgraded_python(self.folder, FUSIONS in tonight)
        done = [
            kind for kind, arguments in tonight.items() if _finishes(python, arguments, self.history / today / kind)
        ]
        problems = [f"the {kind} run of {today} did not finish" for kind in tonight if kind not in done]
        self._write_corpus(options.op)
        places = self._planned_runtimes(today, runtimes)
        histories = self.publish(today, done, problems)
        if places:
            runs = RuntimeRuns([str(python), *_START], run_arguments(options), installs=not options.no_upgrade)
            self._run_runtimes(places, runs, deadline, today)
        is_red = any(one.open or (options.strict and one.run.status == 1) for one in histories)
        return 2 if problems else int(is_red)

    def accept(self, patterns: list[str], why: str) -> int:
        """Make the newest complete night the baseline of the ops that match `patterns`, or of all."""
        runs: dict[Path, set[str]] = {}
        for night in sorted({path.parents[1] for path in self.history.glob(f"*/*/{RESULTS}")}, reverse=True):
            with contextlib.suppress(ResultsError):
                found = {path.parent: read_run(path) for path in sorted(night.glob(f"*/{RESULTS}"))}
                runs = {place: {model_name(run)} - {""} for place, run in found.items() if run.complete}
            if runs.keys() - {night / DISCOVERY}:
                break
        else:
            raise InputError(f"{self.history} has no complete night to accept")
        kinds = sorted((place.name for place in runs), key=lambda kind: kind != FIXED)
        names = {op for kind in kinds for one in self._followed(kind, []).nights for op, _ in one.points}
        names = names.union(*runs.values())
        ops = []
        for pattern in patterns:
            if not (matching := sorted(name for name in names if is_named(name, pattern))):
                raise InputError(f"the history has no op or model {pattern}{nearest(pattern, names)}")
            ops += matching
        accept(self.history, Acceptance(night.name, ops, why))
        self.publish(night.name, kinds, problems := list[str]())
        print(printable(f"{night.name} is now the baseline of {', '.join(ops) or 'all ops and models'}"))
        return 2 if problems else 0
