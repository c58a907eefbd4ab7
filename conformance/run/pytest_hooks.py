"""The two halves of a pytest session: judging, in each worker, and recording, in the process that the user started.

A cell's record and files travel inside its test report, so workers need no disk in common with the recorder.

There is one pytest item for each cell, which is one op on one backend. The results are saved after each cell, so a run
that is killed keeps the cells that had ended. After Ctrl-C or SIGTERM it also keeps the latest snapshot of the others.
"""

import math
import sys
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import Any

import msgspec
import pytest
from rich.console import Console
from rich.progress import Progress

from conformance.output_folder import OutputFolder
from conformance.run.cell import CellResult
from conformance.run.cross_backend import CrossBackend, Sample
from conformance.run.job import Job, rule_info, this_machine
from conformance.run.progress import ProgressDisplay, RunProgress
from conformance.run.snapshots import CellWatch, Snapshot, restored
from conformance.run.xdist_internals import unfit, work_in_checkouts
from generators.errors import InputError
from generators.graphs.case import GRAPH
from reports import terminal
from reports.merge import disagreement
from reports.records import Cell, Finding, by_cause, processor_text
from reports.site import write_run_report
from reports.store import RESULTS, ResultsError, write_files, write_run
from reports.text import command_line, matrix, one_line, printable, totals

_BAD_USAGE = pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.NO_TESTS_COLLECTED
_PAYLOAD = pytest.StashKey[dict[str, Any]]()
_RECORDING = pytest.StashKey["Recording"]()


def _id(op: str, backend: str) -> str:
    """The id of a cell's test item, escaped as pytest writes it."""
    return f"{op}-{backend}".encode("unicode_escape").decode()


def _is_cell(nodeid: str) -> bool:
    return "::test_op[" in nodeid


def _is_in_a_line(reporter: Any) -> bool:
    return bool(reporter._tw.width_of_current_line)


class Judging:
    def __init__(self, job: Job) -> None:
        self._job = job

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        if "judge" in metafunc.fixturenames:
            metafunc.parametrize(("op", "backend"), [(op, name) for op in self._job.ops for name in self._job.backends])

    def pytest_collection_modifyitems(self, config: pytest.Config, items: list[pytest.Item]) -> None:
        elsewhere = set(self._job.ops) - set(self._job.shard_ops)
        cells = (item for item in items if isinstance(item, pytest.Function) and _is_cell(item.nodeid))
        if dropped := {item for item in cells if item.callspec.params["op"] in elsewhere}:
            config.hook.pytest_deselected(items=list(dropped))
            items[:] = [item for item in items if item not in dropped]

    @pytest.fixture
    def judge(self, request: pytest.FixtureRequest) -> Callable[[str, str], CellResult]:
        item, items = request.node, request.session.items
        workers = request.config.workerinput["workercount"] if hasattr(request.config, "workerinput") else 1
        share = 1 / math.ceil((len(items) - items.index(item)) / workers)  # xdist hands the items out in order

        def tell(**news: Any) -> None:
            """Sends news to the recorder.

            It goes as one more set-up report, which pytest counts nowhere and xdist passes on at once.
            """
            report = pytest.TestReport(item.nodeid, item.location, {}, "passed", None, "setup", **news)
            item.ihook.pytest_runtest_logreport(report=report)

        def send(snapshot: Snapshot) -> None:
            """Hands a snapshot to the recorder.

            This runs in another thread, so plugins that print must not hear of it.
            """
            if recording := request.config.stash.get(_RECORDING, None):
                recording.keep(item.nodeid, snapshot)
            else:
                tell(snapshot=snapshot)

        def judge_and_keep(op: str, backend: str) -> CellResult:
            try:
                with CellWatch(self._job.backends[backend], send) as watch:
                    result = self._job.judge(op, backend, lambda text: tell(found=text), share, watch)
            except InputError as error:  # the runtime was removed during the run, say
                problem = str(error)
            else:
                version = self._job.backends[backend].version
                request.node.stash[_PAYLOAD] = asdict(result) | this_machine() | {"backend_version": version}
                return result
            pytest.fail(problem, pytrace=False)

        return judge_and_keep

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        report = yield
        if _PAYLOAD in item.stash:
            report.__dict__["opconform"] = item.stash[_PAYLOAD]
            del item.stash[_PAYLOAD]
        return report


class Recording:
    def __init__(self, config: pytest.Config, job: Job, folder: OutputFolder) -> None:
        self._config, self._folder = config, folder
        self._out = Path(config.option.out)
        workers = getattr(config.option, "tx", None) or []
        self._remote = bool(workers) and not any("popen" in worker.partition("//")[0] for worker in workers)
        self._run = job.begin(self._remote)
        self._lacks = msgspec.json.encode(job.lacks)
        self._is_brief, self._announced = False, 0
        self._no_ops = not job.shard_ops
        self._cross_backend = CrossBackend(list(job.backends))
        self._notes = job.notes
        if getattr(config.option, "dist", "no") != "no":
            job.close()  # the workers have backends of their own
            config.option.maxschedchunk = config.option.maxschedchunk or 1  # cells differ much in length
        self._began = time.monotonic()
        self._planned = 0
        self._cells = {f"test_op[{_id(op, name)}]": (op, name) for op in job.ops for name in job.backends}
        self._lost: list[Cell] = []
        self._retried: set[str] = set()
        self._problem = ""
        settings = self._run.settings
        self._progress = RunProgress(0, 0 if settings.get("profile") == "full" else settings.get("examples", 0))
        self._display: ProgressDisplay | None = None
        self._snapshots: dict[tuple[str, str], Snapshot] = {}  # the latest of each cell that has not ended
        config.stash[_RECORDING] = self

    def _plan(self, nodeids: Sequence[str]) -> None:
        self._planned = self._progress.cells = sum(map(_is_cell, nodeids))
        reporter = self._config.pluginmanager.getplugin("terminalreporter")
        if self._display is None and reporter:
            as_a_bar = sys.stderr.isatty() and self._config.option.verbose <= 0
            with suppress(OSError):  # stderr is no file, where pytest is called from a program that captures it
                self._display = ProgressDisplay(self._progress, as_a_bar, lambda: _is_in_a_line(reporter))

    @property
    def _bar(self) -> Progress | None:
        return self._display.bar if self._display else None

    def _cell_of(self, nodeid: str) -> tuple[str, str] | None:
        return self._cells.get(nodeid.partition("::")[2])

    def pytest_runtest_logstart(self, nodeid: str) -> None:
        if key := self._cell_of(nodeid):
            self._progress.begin(*key)

    def pytest_runtest_logfinish(self, nodeid: str) -> None:
        if key := self._cell_of(nodeid):
            self._progress.end(*key)

    def keep(self, nodeid: str, snapshot: Snapshot) -> None:
        if key := self._cell_of(nodeid):
            files = self._snapshots[key]["files"] if key in self._snapshots else {}
            self._snapshots[key] = snapshot | {"files": files | snapshot["files"]}
            cell, findings = restored(snapshot)
            self._progress.advance(*key, sum(cell.counts.values()), len(findings))

    def _add_unfinished_cells(self) -> dict[str, bytes]:
        """Records the cells that a signal or a dead judging process has stopped.

        Returns the files of their findings.
        """
        files: dict[str, bytes] = {}
        self._run.cells += [cell for cell in self._lost if (cell.op, cell.backend) not in self._snapshots]
        for snapshot in list(self._snapshots.values()):
            cell, findings = restored(snapshot)
            self._run.cells.append(cell)
            self._run.findings += findings
            files |= snapshot["files"]
        return files

    def pytest_collection_finish(self, session: pytest.Session) -> None:
        self._plan([item.nodeid for item in session.items])

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_setupnodes(self, specs: Sequence[Any]) -> None:
        if not self._config.getoption("rsyncdir", None):  # xdist has deprecated rsyncdir
            work_in_checkouts(self._config, specs)

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput["opconform_backends"] = list(self._run.backends)
        node.workerinput["opconform_lacks"] = self._lacks

    @pytest.hookimpl(optionalhook=True)
    def pytest_xdist_node_collection_finished(self, ids: Sequence[str]) -> None:
        self._plan(ids)

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_report_teststatus(self) -> Generator[None, tuple[str, str, Any], tuple[str, str, Any]]:
        category, letter, word = yield
        return category, "" if self._bar else letter, "" if self._bar else word

    @pytest.hookimpl(optionalhook=True)
    def pytest_handlecrashitem(self, crashitem: str, report: pytest.TestReport, sched: Any) -> None:
        """Gives a cell one more try if its judging process was killed, which is no runtime's fault."""
        if _is_cell(crashitem) and crashitem not in self._retried:
            self._retried.add(crashitem)
            sched.mark_test_pending(crashitem)
            report.outcome = "rerun"  # type: ignore[assignment]

    def _say(self, text: str) -> None:
        capture, reporter = map(self._config.pluginmanager.getplugin, ("capturemanager", "terminalreporter"))
        if self._bar:
            self._bar.console.print(text, markup=False, highlight=False, soft_wrap=True)
        elif reporter:
            with capture.global_and_fixture_disabled() if capture else nullcontext():
                line_break = "\n" if _is_in_a_line(reporter) else ""
                reporter.write(f"{line_break}{text}\n", flush=True)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if found := getattr(report, "found", ""):
            self._announced += 1
            if self._announced <= terminal.MOST_IN_FULL or self._run.settings.get("fuzz"):
                self._say(f"found: {one_line(found)}")
        if snapshot := report.__dict__.pop("snapshot", None):
            self.keep(report.nodeid, snapshot)
        payload = report.__dict__.pop("opconform", None)
        if payload is None:
            if report.failed and (lost := self._cell_of(report.nodeid)):
                self._progress.end(*lost)
                self._notes.append(f"{lost[0]} on {lost[1]} was not judged to its end: {report.longreprtext[-200:]}")
                self._lost.append(Cell(*lost))
            elif report.when == "call" and _is_cell(report.nodeid) and report.outcome in ("passed", "skipped"):
                self._problem = unfit(f"the report of {report.nodeid} came without its results")
                pytest.exit(self._problem, returncode=2)
            return
        run = self._run
        cell = msgspec.convert(payload["cell"], Cell)
        if other := self._other_software(cell, payload):
            self._snapshots.clear()  # some of the snapshots come from that worker
            self._problem = f"the worker that judged {cell.op} on {cell.backend} differs from the rest: {other}"
            pytest.exit(self._problem, returncode=2)
        if payload["processor"] != run.processor and not cell.processor:
            cell.processor = processor_text(payload["processor"])
        self._snapshots.pop((cell.op, cell.backend), None)
        run.cells.append(cell)
        run.findings += msgspec.convert(payload["findings"], list[Finding])
        run.rules[cell.op] = rule_info(GRAPH if run.settings.get("suite") == "fusions" else cell.op)
        if not run.rules[cell.op].random:
            self._cross_backend.add(cell, Sample(**payload["sample"]))
        self._progress.ended = len(run.cells)
        self._progress.new_findings = len(by_cause(run.failing_findings))
        self._save(payload["files"])
        if self._problem:
            pytest.exit(self._problem, returncode=2)

    def _other_software(self, cell: Cell, payload: dict[str, Any]) -> str:
        """How a worker's versions differ from the run's, in words, or "" if they agree.

        One run has one version of everything. Where all workers are remote, the first to answer sets the versions.
        """
        if not getattr(self._config.option, "tx", None) or self._config.option.numprocesses:
            return ""  # the workers are this very installation
        run, backend = self._run, self._run.backends[cell.backend]
        if self._remote and not run.cells:
            run.versions, run.processor = payload["versions"], payload["processor"]
        backend.version = backend.version or payload["backend_version"]
        theirs = {cell.backend: payload["backend_version"], **payload["versions"]}
        return disagreement(theirs, {cell.backend: backend.version, **run.versions})

    def _save(self, files: dict[str, bytes]) -> None:
        """Writes the results so far. This is done after each cell, since the run may be killed.

        The cases' files are written before the results that name them.
        """
        self._run.sort()
        self._run.seconds = round(time.monotonic() - self._began, 1)
        try:
            write_files(self._out, files)
            write_run(self._out, self._run)
        except ResultsError as error:
            self._problem = str(error)

    @pytest.hookimpl(tryfirst=True)  # before xdist waits for its workers to end, for which a kill may leave no time
    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if self._display:
            self._display.stop()
        self._run.complete = len(self._run.cells) == self._planned and not self._problem
        files = self._add_unfinished_cells()
        if self._run.cells or self._no_ops:
            self._save(files)
        try:
            if (self._out / RESULTS).exists():
                self._notes += write_run_report(self._run, self._out)
            elif self._problem or session.exitstatus in _BAD_USAGE:
                self._folder.give_back()
        except ResultsError as error:
            self._problem = self._problem or str(error)
        except Exception as error:  # pytest would exit 1, which means a new finding
            self._problem = self._problem or f"the report could not be written, by a fault of opconform: {error!r}"
        if self._no_ops and session.exitstatus == pytest.ExitCode.NO_TESTS_COLLECTED:
            session.exitstatus = 0  # there are more shards than ops
        most = self._config.option.maxfail or 0
        if session.exitstatus == pytest.ExitCode.INTERRUPTED and 0 < most <= session.testsfailed:
            session.exitstatus = 1  # -x has stopped it, which xdist calls an interruption
        if session.exitstatus == 0 and any(cell.new_limits for cell in self._run.cells):
            session.exitstatus = 1
        if self._problem or self._lost:
            session.exitstatus = 2
        self._shorten(session)

    def _shorten(self, session: pytest.Session) -> None:
        """Where many cells fail, replaces pytest's long section for each with a line for each cause in the summary."""
        option, new = self._config.option, self._run.failing_findings
        failing = {(one.op, one.backend) for one in new}
        failing |= {(cell.op, cell.backend) for cell in self._run.cells if cell.new_limits and cell.judged}
        ops = {cell.op for cell in self._run.cells}  # a user who works on a few ops wants their details
        are_many = min(max(len(failing), len(new)), len(ops)) > terminal.MOST_IN_FULL
        has_no_other_failures = session.testsfailed <= len(failing)
        has_default_output = option.verbose <= 0 and option.tbstyle == "auto"
        if are_many and has_no_other_failures and has_default_output:
            option.tbstyle, self._is_brief = "no", True

    def pytest_terminal_summary(self, terminalreporter: "pytest.TerminalReporter") -> None:
        if not self._run.cells:
            return
        run = self._run
        console = Console(force_terminal=terminalreporter.hasmarkup, width=None if sys.stdout.isatty() else 160)
        if len({cell.op for cell in run.cells}) <= terminal.MOST_ROWS or self._config.option.verbose > 0:
            with console.capture() as table:
                console.print(matrix(run))
            lines = table.get().strip("\n").splitlines()
        else:
            lines = list(terminal.ops_by_state(run))
        lines += terminal.new_findings(run, console.width) if self._is_brief else []
        lines += [*terminal.limits(run, console.width), *totals(run)]
        if any(cell.new_limits for cell in run.cells) or self._is_brief:
            draft = command_line(["opconform", "draft", str(self._out), "--out", "known.toml"])
            lines.append(f"To accept these as expected failures: {draft}; then run with --known known.toml")
        terminalreporter.section("conformance")
        closing = f"error: {self._problem}" if self._problem else f"results: {self._out / RESULTS}"
        for line in lines:
            terminalreporter.write_line(line.rstrip())
        for line in (*self._notes, closing):
            terminalreporter.write_line(printable(line))
