"""Runs models on a backend in a persistent worker process, so that a crash or a hang costs one case only."""

import contextlib
import math
import os
import subprocess
import tempfile
import threading
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
from packaging.version import Version

from backends import worker
from backends.cpu import features_of_worker
from backends.kinds import KINDS, BackendSpec
from backends.listed import is_listed, listed_build, release_of
from backends.process_tree import ProcessTree, describe_exit
from generators.errors import InputError

START_SECONDS = 300.0
WATCH_SECONDS = 0.05
_FORK_SECONDS = 10.0
# A process's models are kept, since they may be the cause of a later one's failure. Past this it is replaced.
_HISTORY_BYTES, _LEAST_REQUEST_BYTES = 64 << 20, 16 << 10
# Older OpenVINO telemetry packages know only CI.
TELEMETRY_OFF = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}

Status = Literal["ran", "unsupported", "error", "crash", "timeout"]


@dataclass(frozen=True)
class Outcome:
    status: Status
    outputs: list[list[np.ndarray]]  # one list per input set; after a failure, for the sets before it
    stage: str  # "load" or "run"
    message: str = ""
    lacks_op: bool = False  # the runtime lacks the op itself, not just this dtype or option
    execution: str = ""  # "kernel", "cast" or "expansion", or the ops that a graph became, where the adapter can tell
    over_limit: bool = False  # of time, memory or the outputs' size, so it is dear to repeat
    # A refusal that the user's configuration has settled: as clean, or as an error, which the status then is.
    stated_refusal: bool = False
    on_cpu: tuple[str, ...] = ()  # the nodes of a `whole` model that another provider left to the CPU, as "name (op)"
    # Of an offline optimiser:
    rewritten: bytes | None = None  # the model that it wrote
    remark: str = ""  # on that model, for a finding
    stand_in: str = ""  # why the oracle judged that model in place of the kernels; `outputs` then has its values
    unvouched: bool = False  # the oracle does not know all of those values


@dataclass(frozen=True)
class Optimiser:
    """What an adapter can turn off, to find what made a graph fail."""

    passes: list[str]  # in the order in which they run
    switch: str  # the setting that turns a list of them off, as a format; empty if there is none
    off: str  # words for the run without any fusion
    makes_contrib_ops: bool = False  # or it has fusions of its own
    is_offline: bool = False  # a tool that rewrites the model, which ONNX Runtime then runs
    switches: dict[str, str] = field(default_factory=dict)  # without a `switch`, the option of each pass that has one


@dataclass(eq=False)
class Request:
    """A model that a process has run."""

    model: bytes
    input_sets: Sequence[dict[str, np.ndarray]]
    failure: str = ""  # its cause or known finding, once it has been checked
    is_known: bool = False


class _WorkerLost(Exception):
    def __init__(self, status: Status, message: str, over_limit: bool = False) -> None:
        self.status, self.message, self.over_limit = status, message, over_limit


def worker_environment(spec: BackendSpec) -> dict[str, str]:
    environment = dict(os.environ)
    # Users' repositories have a backends/ too, and pytest-xdist may have put the working directory here.
    unwanted = {Path.cwd().resolve(), Path(__file__).resolve().parents[1]}
    entries = environment.get("PYTHONPATH", "").split(os.pathsep)
    environment["PYTHONPATH"] = os.pathsep.join(entry for entry in entries if Path(entry).resolve() not in unwanted)
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")
    # glibc does not fill small blocks that come from its per-thread cache, so they would hide unwritten memory.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    return environment | spec.environment | TELEMETRY_OFF


class _Worker:
    """One process. Reads and writes block; a thread ends them by killing the process when it passes a limit."""

    def __init__(self, spec: BackendSpec) -> None:
        self.history: list[Request] = []
        self.history_bytes = 0
        self.memory = 0
        self._memory_limit_mb = spec.memory_limit_mb
        self._deadline, self._seconds = math.inf, 0.0
        self._passed_limit: _WorkerLost | None = None
        self._stopped = threading.Event()
        command = [*spec.command, worker.__file__]
        with tempfile.TemporaryFile() as complaints:
            try:
                self._tree = ProcessTree(command, worker_environment(spec), complaints)
            except OSError as error:
                raise InputError(f"backend {spec.name}: cannot start {command[0]}: {error.strerror}") from None
            assert self._tree.child.stdin and self._tree.child.stdout
            self._requests, self._replies = self._tree.child.stdin, self._tree.child.stdout
            self._watcher = threading.Thread(target=self._watch, daemon=True)
            self._watcher.start()
            try:
                reply = self._introduce(spec)
            except _WorkerLost as lost:
                complaints.seek(max(0, complaints.seek(0, os.SEEK_END) - 2000))
                last_line = complaints.read().decode("utf-8", "replace").strip().splitlines()[-1:]
                reply = {"problem": ": ".join([f"its worker ended while starting ({lost.message})", *last_line])}
            except BaseException:
                self.stop()
                raise
        if "problem" in reply:
            self.stop()
            raise InputError(f"backend {spec.name}: {reply['problem']}")
        self.version: str = reply["version"]
        self.features = features_of_worker(reply["features"])
        self.trades: dict[str, list[str]] = reply["trades"]
        self.optimiser = Optimiser(**reply["optimiser"]) if reply["optimiser"] else None
        self.opens_files: bool = reply["opens_files"]
        self._forks: bool = reply["forks"]
        self._needs_fork = self._forks

    def _introduce(self, spec: BackendSpec) -> dict[str, Any]:
        self.allow(START_SECONDS)
        while not (line := self._replies.readline(1 << 20)).endswith(worker.GREETING):
            if not line:
                raise self._lost()
        self.send(worker.pack({"adapter": str(spec.adapter), "settings": spec.settings, "built_in": spec.is_built_in}))
        reply, _ = self.receive()
        self.allow(math.inf)
        self._tree.look_for_descendants()
        return reply

    @property
    def usable(self) -> bool:
        """A worker that has leaked half its allowance is replaced, so that no case is blamed for the rest."""
        leaked = len(self.history) >= 50 and self.memory >= (self._memory_limit_mb << 20) / 2
        return self._alive and not self._needs_fork and not leaked

    @property
    def _alive(self) -> bool:
        return not self._passed_limit and not self._stopped.is_set() and self._tree.child.poll() is None

    def fork_afresh(self) -> bool:
        """Whether this worker could give a process in which no model has run, without starting anew."""
        if not (self._forks and self._alive):
            return False
        self.allow(_FORK_SECONDS)
        try:
            for request, answer in [("end", "ended"), ("fork", "forked")][self._needs_fork :]:
                self.send(worker.pack({request: True}))
                if answer not in self._next_frame()[0]:
                    return False
        except _WorkerLost:
            return False
        self.allow(math.inf)
        self._tree.look_for_descendants()
        self.history, self.history_bytes, self.memory, self._needs_fork = [], 0, 0, False
        return True

    def allow(self, seconds: float) -> None:
        self._seconds = seconds
        self._deadline = time.monotonic() + seconds

    def send(self, frame: bytes) -> None:
        try:
            self._requests.write(frame)
            self._requests.flush()
        except OSError:
            raise self._lost() from None

    def receive(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        reply, arrays = self._next_frame()
        if "ended" in reply:
            self.allow(math.inf)
            self._needs_fork = True
            raise _WorkerLost("crash", describe_exit(reply["ended"]))
        return reply, arrays

    def _next_frame(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        try:
            return worker.unpack(self._replies, limit=2 * worker.MAX_OUTPUT_BYTES)
        except (EOFError, OSError):
            raise self._lost() from None
        except (ValueError, TypeError):
            self.stop()
            raise _WorkerLost("crash", "the worker's reply was damaged") from None

    def _lost(self) -> _WorkerLost:
        self.allow(math.inf)
        try:
            cause = describe_exit(self._tree.child.wait(5))
        except subprocess.TimeoutExpired:
            cause = "the worker closed its pipe"
        self.stop()
        return self._passed_limit or _WorkerLost("crash", cause)

    def _watch(self) -> None:
        seen_deadline, ticks, woke = math.inf, 0, time.monotonic()
        while not self._stopped.wait(WATCH_SECONDS):
            now, deadline = time.monotonic(), self._deadline
            was_suspended, woke = now - woke > 1, now  # by Ctrl-Z, say: the reply may be waiting unread
            ticks = ticks + 1 if deadline == seen_deadline != math.inf else 0
            seen_deadline = deadline
            if ticks % 10 == 5:
                self._tree.look_for_descendants()
            self.memory = self._tree.memory()
            if self.memory > self._memory_limit_mb << 20:
                message = f"exceeded the memory limit of {self._memory_limit_mb} MB"
                self._passed_limit = _WorkerLost("crash", message, over_limit=True)
            elif now > deadline and not was_suspended:
                self._passed_limit = _WorkerLost("timeout", f"no answer in {self._seconds:g} s", over_limit=True)
            elif self._tree.child.poll() is None:
                continue
            self._tree.kill()  # also when the child is dead: a descendant may hold its pipe open
            return

    def stop(self, grace: float = 0.0) -> None:
        """With grace, an idle worker may first run its adapter's exit handlers."""
        if self._stopped.is_set():
            return
        self._stopped.set()
        try:
            if threading.current_thread() is not self._watcher:  # the garbage collector may call from there
                self._watcher.join()
            if grace:
                self._tree.look_for_descendants()
                with contextlib.suppress(OSError, subprocess.TimeoutExpired):
                    self._requests.close()
                    self._tree.child.wait(grace)
        finally:
            self._tree.kill()
            self._tree.release()


class Backend:
    """A runtime behind its adapter. The worker starts when first needed, and again after it is lost."""

    def __init__(self, spec: BackendSpec, timeout: float) -> None:
        self.spec = spec
        self.timeout = timeout
        self._worker: _Worker | None = None
        self._first_worker: _Worker | None = None
        self._listed: Backend | None = None

    @property
    def version(self) -> str:
        """Raises InputError if the runtime is missing or the adapter is unusable."""
        return (self._first_worker or self._ready_worker()).version

    @property
    def features(self) -> frozenset[str]:
        """Of the processor that the runtime sees."""
        return (self._first_worker or self._ready_worker()).features

    @property
    def trades(self) -> Mapping[str, Sequence[str]]:
        """By op or glob, the readings by which a built-in adapter states that it trades accuracy for speed."""
        return (self._first_worker or self._ready_worker()).trades

    @property
    def optimiser(self) -> Optimiser | None:
        return (self._first_worker or self._ready_worker()).optimiser

    @property
    def rewrites(self) -> bool:
        """Whether it is an offline optimiser, after which ONNX Runtime runs."""
        return self.optimiser is not None and self.optimiser.is_offline

    @property
    def opens_files(self) -> bool:
        """Whether it finds the external data of a model that it gets as a `file`."""
        return (self._first_worker or self._ready_worker()).opens_files

    @cached_property
    def is_listed(self) -> bool:
        """Whether it is the release for which the built-in known findings were written, or an older published one."""
        return is_listed(self.spec, self.version, worker_environment(self.spec))

    @property
    def listed(self) -> "Backend | None":
        """The listed release, where this is a later one or a user's own build. It is fetched when first needed."""
        if self._listed is None and not self.is_listed and (spec := listed_build(self.spec)):
            self._listed = _started_as_listed(Backend(spec, self.timeout), self.spec.name)
        return self._listed

    @cached_property
    def claims_listed(self) -> bool:
        """Whether it has to compute all that the listed release computes. An older release does not."""
        if self.is_listed or not listed_build(self.spec):
            return False
        release = release_of(self.version)
        return release is not None and release >= Version(KINDS[self.spec.kind].listed)

    @property
    def history(self) -> Sequence[Request]:
        """The models that have run in the process that the next one will get."""
        return [] if self._worker is None or self._worn_out(self._worker) else self._worker.history

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, np.ndarray]], timeout: float = math.inf, **how: Any
    ) -> Outcome:
        """Load the model once and call it on each input set, all within its own time limit and this one.

        `how` is for a built-in adapter or a `rewrite`: `observed`, with the optimiser `off`, or `without` passes.
        For any adapter, it may name a `file` that stands in for `model`, and say that it is a user's `whole` model, of
        which a provider of ONNX Runtime may leave some nodes to the CPU.
        """
        arrays = [np.frombuffer(model, np.uint8), *(array for inputs in input_sets for array in inputs.values())]
        # The first input set, and its repeat at the end, follow no step.
        last = len(input_sets) - 1
        fed_back = [getattr(inputs, "fed_back", {}) if 0 < n < last else {} for n, inputs in enumerate(input_sets)]
        request = worker.pack({"names": [*map(list, input_sets)], "fed_back": fed_back, "how": how}, arrays)
        process = self._ready_worker()
        process.history.append(Request(model, input_sets))
        process.history_bytes += max(len(request), _LEAST_REQUEST_BYTES)
        outputs: list[list[np.ndarray]] = []
        on_cpu: tuple[str, ...] = ()
        stage, execution = "load", ""
        rewritten: bytes | None = None

        def ended(status: Status, message: str, lacks_op: bool, over_limit: bool) -> Outcome:
            return Outcome(
                status, outputs, stage, message, lacks_op, execution, over_limit, on_cpu=on_cpu, rewritten=rewritten
            )

        try:
            process.allow(min(self.timeout, timeout))
            process.send(request)
            while True:
                reply, arrays = process.receive()
                if how.get("whole"):  # it may get any number of input sets, so each has the time limit to itself
                    process.allow(min(self.timeout, timeout))
                if "became" in reply:
                    execution, rewritten = reply["became"], arrays[0].tobytes()
                if "execution" in reply:
                    stage, execution = "run", reply["execution"] or execution
                if placed := reply.get("on_cpu"):
                    named_before = set(on_cpu)
                    on_cpu += tuple(node for node in placed if node not in named_before)
                if "outputs" in reply:
                    outputs.append(arrays)
                if status := reply.get("status"):
                    process.allow(math.inf)
                    if status == "crash":
                        self._stop()
                    return ended(status, reply.get("message", ""), reply.get("lacks_op", False), "over_limit" in reply)
        except _WorkerLost as lost:
            return ended(lost.status, lost.message, False, lost.over_limit)
        except BaseException:  # Ctrl-C in the middle of an exchange
            process.stop()
            raise

    def restart(self) -> None:
        """The next run gets a process in which no model has run."""
        if self._worker and self.history and not self._worker.fork_afresh():
            self._stop()

    def close(self) -> None:
        self._stop()
        if self._listed:
            self._listed.close()

    def _stop(self) -> None:
        if self._worker:
            self._worker = None
            self._stop_worker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _worn_out(self, process: _Worker) -> bool:
        return (
            not process.usable
            or len(process.history) == self.spec.recycle_after
            or process.history_bytes > _HISTORY_BYTES
        )

    def _ready_worker(self) -> _Worker:
        if self._worker and self._worn_out(self._worker) and not self._worker.fork_afresh():
            self._stop()
        if self._worker is None:
            if install := self.spec.install:
                if self.spec.optional and not install.done:
                    name = self.spec.name
                    raise InputError(f"backend {name}: not set up; run: opconform backends --install {name}")
                install.ensure()
            self._worker = _Worker(self.spec)
            self._stop_worker = weakref.finalize(self, self._worker.stop, 2.0)
            self._first_worker = self._first_worker or self._worker
            self._worker.fork_afresh()
        return self._worker


def _started_as_listed(listed: Backend, name: str) -> Backend:
    try:
        if release_of(listed.version) != Version(KINDS[listed.spec.kind].listed):
            raise InputError(f"it has the version {listed.version}")
    except InputError as error:
        listed.close()
        raise InputError(
            f"backend {name} is a later release or your own build, so its known faults and refusals have to be checked "
            f"against {listed.spec.name}, which does not start: {error}. Run `opconform backends --install "
            f"{listed.spec.name}` while you are online, or set `use_listed_release = false` in opconform.toml"
        ) from None
    return listed


def version_of(spec: BackendSpec) -> str:
    with Backend(spec, timeout=1) as backend:
        return backend.version
