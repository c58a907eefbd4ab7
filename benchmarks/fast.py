"""What judging a model costs beside the bare runtime, and how a run scales: `python -m benchmarks.fast`."""

import argparse
import contextlib
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import psutil

from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend, Outcome
from backends.worker_process import TELEMETRY_OFF
from benchmarks.command import measured
from conformance.check.execute import model_of
from conformance.options import RunOptions
from conformance.run.cell import judge_cell
from conformance.run.job import Job
from conformance.triage.witnesses import Witnesses
from generators.drawing import draw_cases
from generators.dtypes import Array

OPS = ("BiasGelu", "FusedMatMul", "MatMulNBits", "MultiHeadAttention")
EXAMPLES = {"ort": 1000, "openvino": 500}

LoadAndRun: TypeAlias = Callable[[bytes, dict[str, Array]], object]


class _Stopwatch(Backend):
    """Notes the time that goes into replacing workers."""

    replacing = 0.0

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf, **how: Any
    ) -> Outcome:
        began = time.perf_counter()
        self._ready_worker()
        self.replacing += time.perf_counter() - began
        return super().run(model, input_sets, timeout, **how)


def _ort_by_default() -> LoadAndRun:
    import onnxruntime as ort

    ort.set_default_logger_severity(4)
    return lambda model, feeds: ort.InferenceSession(model, enable_fallback=False).run(None, feeds)


def _ort_at_its_quickest() -> LoadAndRun:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return lambda model, feeds: ort.InferenceSession(model, options, enable_fallback=False).run(None, feeds)


def _openvino_at_its_quickest() -> LoadAndRun:
    from backends.adapters.openvino import configure, core

    configure({})
    return lambda model, feeds: core.compile_model(core.read_model(model), "CPU")(feeds)


FLOORS: dict[str, dict[str, Callable[[], LoadAndRun]]] = {
    "ort": {"default session": _ort_by_default, "one thread, no optimiser": _ort_at_its_quickest},
    "openvino": {"one thread, float32": _openvino_at_its_quickest},
}


def _time_each(bare: Callable[[], LoadAndRun], models: Sequence[tuple[bytes, dict[str, Array]]], seconds: Any) -> None:
    load_and_run = bare()
    for number, (model, feeds) in enumerate(models):
        if not seconds[number]:
            seconds[number], began = math.nan, time.perf_counter()  # stays so if the model kills the process
            with contextlib.suppress(Exception):  # a refusal, or one of the runtime's faults
                load_and_run(model, feeds)
            seconds[number] = time.perf_counter() - began


def _floor(bare: Callable[[], LoadAndRun], op: str, examples: int) -> float:
    """Mean seconds for the runtime alone to load a model and run it once."""
    models = [(model_of(case, evaluate(case)), case.feeds()) for _, case in draw_cases(op, 0, examples)]
    context = multiprocessing.get_context("spawn")
    seconds = context.RawArray("d", examples)
    for _ in models:
        process = context.Process(target=_time_each, args=(bare, models, seconds))
        process.start()
        process.join(60)  # a model that damages the heap can hang it
        process.kill()
        process.join()
        if seconds[-1]:
            break
    return float(np.nanmean(seconds))


def per_model() -> None:
    job = Job(RunOptions())
    print("| Backend | Floor | Floor, ms | Judged, ms | Times the floor |\n|---|---|---|---|---|")
    for name, examples in EXAMPLES.items():
        judged, floors = 0.0, dict.fromkeys(FLOORS[name], 0.0)
        with _Stopwatch(job.backends[name].spec, 60) as backend:
            witnesses = Witnesses(backend, job.known_for(backend))
            judge_cell("Gelu", backend, seed=0, examples=1, witnesses=witnesses)  # imports the generators and formulas
            for op in OPS:
                began, backend.replacing = time.perf_counter(), 0.0
                judge_cell(op, backend, seed=0, examples=examples, witnesses=witnesses)
                judged += (time.perf_counter() - began - backend.replacing) / examples / len(OPS)
                for kind, bare in FLOORS[name].items():
                    floors[kind] += _floor(bare, op, examples) / len(OPS)
        for kind, floor in floors.items():
            print(f"| {name} | {kind} | {1000 * floor:.2f} | {1000 * judged:.2f} | {judged / floor:.2f} |", flush=True)


def whole_runs(out: Path) -> None:
    four = [f"--op={op}" for op in OPS]
    runs = {
        "`--help`": ["--help"],
        "one op on ORT": ["run", "--op=MatMulNBits", "--backend=ort"],
        "four ops on ORT, 400 models each": ["run", "-n0", *four, "--backend=ort", "--examples=400"],
        "four ops on ORT, 4,000 models each": ["run", "-n0", *four, "--backend=ort", "--examples=4000"],
        "the default run, one worker": ["run", "-n1"],
        "the default run, two workers": ["run", "-n2"],
    }
    print("\n| Command | Seconds | Median MB | Peak MB |\n|---|---|---|---|")
    for name, arguments in runs.items():
        seconds, megabytes = measured(*arguments, *[f"--out={out}"] * (arguments[0] == "run"))
        print(f"| {name} | {seconds:.2f} | {np.median(megabytes):.0f} | {max(megabytes):.0f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-model-only", action="store_true")
    only_per_model = parser.parse_args().per_model_only
    os.environ |= TELEMETRY_OFF
    this = psutil.Process()
    cores = this.cpu_affinity() if hasattr(this, "cpu_affinity") else None
    if cores:
        this.cpu_affinity(cores[:1])
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # as in a run, and so for a process that has yet to import NumPy
    alone = multiprocessing.get_context("spawn").Process(target=per_model)
    alone.start()
    alone.join()
    if alone.exitcode:
        raise SystemExit("the cost of a model could not be measured")
    if cores:
        this.cpu_affinity(cores)
    if not only_per_model:
        with tempfile.TemporaryDirectory() as out:
            whole_runs(Path(out))


if __name__ == "__main__":
    main()
