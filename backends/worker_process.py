"""One worker process, seen from outside: its start, its pipes, and the watch on its time and memory."""

import contextlib
import math
import os
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np

from backends import worker
from backends.beside import inherited_python_path
from backends.cpu import features_of_worker
from backends.kinds import BackendSpec
from backends.process_tree import ProcessTree, describe_exit
from generators.errors import InputError

START_SECONDS = 300.0
WATCH_SECONDS = 0.05
_FORK_SECONDS = 10.0
# Older OpenVINO telemetry packages know only CI.
TELEMETRY_OFF = {"ORT_DISABLE_TELEMETRY": "1", "OPENVINO_TELEMETRY_OPTOUT": "1", "CI": "true"}

Status = Literal["ran", "unsupported", "error", "crash", "timeout"]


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


class WorkerLost(Exception):
    def __init__(self, status: Status, message: str, over_limit: bool = False) -> None:
        self.status, self.message, self.over_limit = status, message, over_limit


def worker_environment(spec: BackendSpec) -> dict[str, str]:
    environment = os.environ | {"PYTHONPATH": inherited_python_path()}
    environment.setdefault("OPENBLAS_NUM_THREADS", "1")
    # glibc does not fill small blocks that come from its per-thread cache, so they would hide unwritten memory.
    environment.setdefault("GLIBC_TUNABLES", "glibc.malloc.tcache_count=0")
    environment["RUST_BACKTRACE"] = "0"  # no message keeps one, and the first in a process takes seconds to write
    return environment | spec.environment | TELEMETRY_OFF


class Worker:
    """One process. Reads and writes block; a thread ends them by killing the process when it passes a limit."""

    def __init__(self, spec: BackendSpec, restarts_often: bool = False) -> None:
        self.history: list[Request] = []
        self.history_bytes = 0
        self.memory = 0
        self._memory_limit_mb, self._slowdown = spec.memory_limit_mb, spec.slowdown
        self._deadline, self._seconds = math.inf, 0.0
        self._passed_limit: WorkerLost | None = None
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
                reply = self._introduce(spec, restarts_often)
            except WorkerLost as lost:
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
        self.features = features_of_worker(reply["features"], reply["arm"])
        self.trades: dict[str, list[str]] = reply["trades"]
        self.optimiser = Optimiser(**reply["optimiser"]) if reply["optimiser"] else None
        self.opens_files: bool = reply["opens_files"]
        self._forks: bool = reply["forks"]
        self._needs_fork = self._forks

    def _introduce(self, spec: BackendSpec, restarts_often: bool) -> dict[str, Any]:
        self.allow(START_SECONDS)
        while not (line := self._replies.readline(1 << 20)).endswith(worker.GREETING):
            if not line:
                raise self._lost()
        setup = {"adapter": str(spec.adapter), "settings": spec.settings, "built_in": spec.is_built_in}
        self.send(worker.pack({**setup, "emulated": spec.emulated, "restarts_often": restarts_often}))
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
        self.allow(_FORK_SECONDS * self._slowdown)
        try:
            for request, answer in [("end", "ended"), ("fork", "forked")][self._needs_fork :]:
                self.send(worker.pack({request: True}))
                reply, _ = self._next_frame()
                if answer not in reply:
                    return False
        except WorkerLost:
            return False
        self.allow(math.inf)
        self._tree.note_descendant(reply["forked"])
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
            raise WorkerLost("crash", describe_exit(reply["ended"]))
        return reply, arrays

    def _next_frame(self) -> tuple[dict[str, Any], list[np.ndarray]]:
        try:
            return worker.unpack(self._replies, limit=2 * worker.MAX_OUTPUT_BYTES)
        except (EOFError, OSError):
            raise self._lost() from None
        except (ValueError, TypeError):
            self.stop()
            raise WorkerLost("crash", "the worker's reply was damaged") from None

    def _lost(self) -> WorkerLost:
        self.allow(math.inf)
        try:
            cause = describe_exit(self._tree.child.wait(5))
        except subprocess.TimeoutExpired:
            cause = "the worker closed its pipe"
        self.stop()
        return self._passed_limit or WorkerLost("crash", cause)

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
                self._passed_limit = WorkerLost("crash", message, over_limit=True)
            elif now > deadline and not was_suspended:
                self._passed_limit = WorkerLost("timeout", f"no answer in {self._seconds:g} s", over_limit=True)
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
