"""Runs models on a backend in a persistent worker process, so that a crash or a hang costs one case only.

A worker lives for many cases. One that crashes, or passes its time or memory limit, is replaced, and all that it has
started is killed with it.

On Linux, the workers of ONNX Runtime and OpenVINO on the CPU are forks of a process that has only imported the runtime,
so a crash costs milliseconds. A user's adapter gets forks too after three starts, if its import leaves no thread, open
file or other process. On Windows and macOS each crash costs a new start of the runtime.
"""

import math
import time
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Self

import numpy as np
from packaging.version import Version

from backends import worker
from backends.kinds import KINDS, BackendSpec
from backends.listed import is_listed, listed_build, release_under_test
from backends.worker_process import Optimiser, Request, Status, Worker, WorkerLost, worker_environment
from generators.errors import InputError

# A process's models are kept, since they may be the cause of a later one's failure. Past this it is replaced.
_HISTORY_BYTES, _LEAST_REQUEST_BYTES = 64 << 20, 16 << 10
_MANY_STARTS = 3  # of a worker, after which a fresh process is a fork wherever the runtime can stand one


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
    seconds: float = field(default=0.0, compare=False)  # of its time limit that it took
    # Of an offline optimiser:
    rewritten: bytes | None = None  # the model that it wrote
    remark: str = ""  # on that model, for a finding
    stand_in: str = ""  # why the oracle judged that model in place of the kernels; `outputs` then has its values
    unvouched: bool = False  # the oracle does not know all of those values


class Backend:
    """A runtime behind its adapter. The worker starts when first needed, and again after it is lost."""

    def __init__(self, spec: BackendSpec, timeout: float) -> None:
        self.spec = spec
        self.timeout = timeout
        self._worker: Worker | None = None
        self._first_worker: Worker | None = None
        self._listed: Backend | None = None
        self._starts = 0
        self.presumes_trades = False  # it is judged as if it had stated that it computes a 16-bit model in 16 bits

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
        release = release_under_test(self.spec, self.version)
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
        began, limit = time.monotonic(), min(self.timeout, timeout) * self.spec.slowdown

        def ended(status: Status, message: str, lacks_op: bool, over_limit: bool) -> Outcome:
            seconds = (time.monotonic() - began) / self.spec.slowdown
            more: dict[str, Any] = {"on_cpu": on_cpu, "rewritten": rewritten, "seconds": seconds}
            return Outcome(status, outputs, stage, message, lacks_op, execution, over_limit, **more)

        try:
            process.allow(limit)
            process.send(request)
            while True:
                reply, arrays = process.receive()
                if how.get("whole"):  # it may get any number of input sets, so each has the time limit to itself
                    process.allow(limit)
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
        except WorkerLost as lost:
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

    def _worn_out(self, process: Worker) -> bool:
        return (
            not process.usable
            or len(process.history) == self.spec.recycle_after
            or process.history_bytes > _HISTORY_BYTES
        )

    def _ready_worker(self) -> Worker:
        if self._worker and self._worn_out(self._worker) and not self._worker.fork_afresh():
            self._stop()
        if self._worker is None:
            self.spec.set_up()
            self._worker = Worker(self.spec, restarts_often=self._starts >= _MANY_STARTS)
            self._starts += 1
            self._stop_worker = weakref.finalize(self, self._worker.stop, 2.0)
            self._first_worker = self._first_worker or self._worker
            self._worker.fork_afresh()
        return self._worker


def _started_as_listed(listed: Backend, name: str) -> Backend:
    try:
        if release_under_test(listed.spec, listed.version) != Version(KINDS[listed.spec.kind].listed):
            raise InputError(f"the installed copy reports another version, {listed.version}")
    except InputError as error:
        listed.close()
        online = f"Run `opconform backends --install {listed.spec.name}` while you are online, or set"
        raise InputError(
            f"backend {name} is a later release or your own build, so its known faults and refusals have to be checked "
            f"against {listed.spec.name}, which does not start: {error}. {'Set' if listed.spec.no_wheel else online} "
            "`use_listed_release = false` in opconform.toml"
        ) from None
    return listed


def version_of(spec: BackendSpec) -> str:
    with Backend(spec, timeout=1) as backend:
        return backend.version
