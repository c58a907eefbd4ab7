"""The part of a night that runs each runtime on the same cases, for the page that shows them side by side.

Each has a process and a share of the time to itself, so one that is missing, broken or slow costs the others nothing.
"""

import argparse
import contextlib
import re
import subprocess
import tempfile
import time
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from conformance.options import DEFAULT_BACKENDS, RunOptions, as_arguments
from reports.records import Run
from reports.store import ResultsError, read_run, write_run
from reports.text import counted, one_line

# The quickest come first, since the time that one leaves is shared among the rest.
OPTIONAL = ("tract", "opencv", "ort-wasm", "ort-openvino", "migraphx", "tinygrad", "ort-webnn", "ort-webgpu")
_MOST_EXAMPLES = 30  # the slowest runtimes take a second for a model
_SECONDS_TO_SAVE = 60  # for a run that has been told to stop
_COMPLAINT = re.compile(r"^(?:opconform|error|Exit|!+ \S*Exit): (.+?)(?: !+)?$", re.MULTILINE)


def chosen_runtimes(options: argparse.Namespace, is_narrowed: bool) -> list[str]:
    """The runtimes to show side by side. Without `--runtime`, a night that is narrowed to some cases shows none."""
    if not options.minutes:
        return []
    if options.runtime:
        return list(dict.fromkeys(options.runtime))
    return [] if is_narrowed or options.k or options.shard else [*DEFAULT_BACKENDS, *OPTIONAL]


def run_arguments(options: argparse.Namespace) -> list[str]:
    """The arguments of each runtime's run. It does not minimise failures, which could take its whole time."""
    chosen = RunOptions.of(options)
    shared = argparse.Namespace(
        op=chosen.op, known=chosen.known, no_known=chosen.no_known, case_timeout=chosen.case_timeout
    )
    cases = ["--seed=0", "--profile=full", f"--examples={min(chosen.examples, _MOST_EXAMPLES)}"]
    return ["run", *as_arguments(shared), *cases, "--no-shrink", f"-n={options.n}"]


@dataclass(frozen=True)
class _Ended:
    status: int | None  # None if its time ran out
    output: str

    def complaint(self, name: str) -> str:
        said = _COMPLAINT.findall(self.output) or self.output.strip().splitlines() or [f"exit status {self.status}"]
        return one_line(said[-1]).removeprefix(f"backend {name}: ")[:300]


def _call(command: Sequence[str], deadline: float) -> _Ended:
    with tempfile.TemporaryFile() as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        status = None
        try:
            with contextlib.suppress(subprocess.TimeoutExpired):
                status = process.wait(max(deadline - time.monotonic(), 0))
        finally:
            process.terminate()  # upon which a run saves what it has
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_SECONDS_TO_SAVE)
            process.kill()
        output.seek(0)
        return _Ended(status, output.read().decode(errors="replace"))


def _results(place: Path) -> Run:
    try:
        return read_run(place)
    except ResultsError:
        return Run()


def note_problem(place: Path, name: str, problem: str, run: Run | None = None) -> None:
    """Record why a runtime did not run to the end, in its `run` or else in empty results."""
    run = run or Run(complete=False)
    run.problems[name] = problem
    write_run(place, run)


@dataclass(frozen=True)
class RuntimeRuns:
    opconform: Sequence[str]  # the command
    arguments: Sequence[str]
    installs: bool  # or it runs only what is set up already

    def _set_up(self, name: str, deadline: float) -> str:
        """Install the runtime. Returns what went wrong, if anything."""
        if not self.installs:
            return ""
        ended = _call([*self.opconform, "backends", "--install", name], deadline)
        if ended.status is None:
            return "It could not be set up in its share of the night's time."
        return f"It could not be set up: {ended.complaint(name)}" if ended.status else ""

    def _run(self, name: str, place: Path, deadline: float) -> tuple[Run, str]:
        """Run one runtime. Returns its results, and what went wrong, if anything."""
        ended = _call([*self.opconform, *self.arguments, f"--backend={name}", f"--out={place}"], deadline)
        run = _results(place)
        ended_ops = counted(sum(not cell.cut_short for cell in run.cells), "op")
        if run.complete and run.cells:
            return run, ""
        if ended.status is None:
            return run, f"Its share of the night's time ran out after {ended_ops}."
        if run.cells:
            return run, f"Its run stopped after {ended_ops}: {ended.complaint(name)}"
        return run, f"It did not run: {ended.complaint(name)}"

    def run_all(self, places: dict[str, Path], deadline: float) -> None:
        for position, (name, place) in enumerate(places.items()):
            began, run = time.monotonic(), None
            own_deadline = began + (deadline - began) / (len(places) - position)
            if began >= deadline:
                problem = "It did not run, since the night's time was used up."
            elif not (problem := self._set_up(name, own_deadline)):
                run, problem = self._run(name, place, own_deadline)
            if problem:
                note_problem(place, name, problem, run if run and run.cells else None)
            print(one_line(f"{name}: {problem or f'It ran in {time.monotonic() - began:.0f} s.'}"), flush=True)
