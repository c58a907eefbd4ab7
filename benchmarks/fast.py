"""What judging a model costs beside the bare runtime, and how a run scales: `python -m benchmarks.fast`."""

import argparse
import contextlib
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from backends.oracle.core.evaluation import evaluate
from backends.process import TELEMETRY_OFF, Backend, Outcome
from conformance.cell import judge_cell
from conformance.job import Job
from conformance.options import add_options
from conformance.trial import model_of
from generators.drawing import draw_cases
from generators.dtypes import Array

OPS = ("BiasGelu", "FusedMatMul", "MatMulNBits", "MultiHeadAttention")
EXAMPLES = {"ort": 1000, "openvino": 500}
OPCONFORM = [sys.executable, "-P", "-c", "import sys; from conformance.cli import main; sys.exit(main())"]


class _Stopwatch(Backend):
    """Notes the time that goes into replacing workers."""

    replacing = 0.0

    def run(self, model: bytes, input_sets: Sequence[dict[str, Array]]) -> Outcome:
        began = time.perf_counter()
        self._ready_worker()
        self.replacing += time.perf_counter() - began
        return super().run(model, input_sets)


def _bare_ort() -> Callable[[bytes, dict[str, Array]], object]:
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    return lambda model, feeds: ort.InferenceSession(model, options, enable_fallback=False).run(None, feeds)


def _bare_openvino() -> Callable[[bytes, dict[str, Array]], object]:
    from backends.adapters.openvino import configure, core

    configure({})
    return lambda model, feeds: core.compile_model(core.read_model(model), "CPU")(feeds)


def _time_each(backend: str, models: Sequence[tuple[bytes, dict[str, Array]]], seconds: Any) -> None:
    load_and_run = _bare_ort() if backend == "ort" else _bare_openvino()
    for number, (model, feeds) in enumerate(models):
        if not seconds[number]:
            seconds[number], began = math.nan, time.perf_counter()  # stays so if the model kills the process
            with contextlib.suppress(Exception):  # a refusal, or one of the runtime's faults
                load_and_run(model, feeds)
            seconds[number] = time.perf_counter() - began


def _floor(backend: str, op: str, examples: int) -> float:
    """Mean seconds for the runtime alone, at its quickest settings, to load a model and run it once."""
    models = [(model_of(case, evaluate(case)), case.feeds()) for _, case in draw_cases(op, 0, examples)]
    context = multiprocessing.get_context("spawn")
    seconds = context.RawArray("d", examples)
    for _ in models:
        process = context.Process(target=_time_each, args=(backend, models, seconds))
        process.start()
        process.join()
        if seconds[-1]:
            break
    return float(np.nanmean(seconds))


def per_model(job: Job) -> None:
    print("| Backend | Floor, ms | Judged, ms | Times the floor |\n|---|---|---|---|")
    for name, examples in EXAMPLES.items():
        judged, floor = 0.0, 0.0
        with _Stopwatch(job.backends[name].spec, 60) as backend:
            known = job.known_for(backend)
            judge_cell("Gelu", backend, seed=0, examples=1, known=known)  # imports the generators and formulas
            for op in OPS:
                began, backend.replacing = time.perf_counter(), 0.0
                judge_cell(op, backend, seed=0, examples=examples, known=known)
                judged += (time.perf_counter() - began - backend.replacing) / examples / len(OPS)
                floor += _floor(name, op, examples) / len(OPS)
        print(f"| {name} | {1000 * floor:.2f} | {1000 * judged:.2f} | {judged / floor:.2f} |", flush=True)


def measured(*arguments: object) -> tuple[float, float]:
    """Seconds and peak megabytes of the command, with all its processes."""
    began, peak = time.perf_counter(), 0
    with psutil.Popen([*OPCONFORM, *map(str, arguments)], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            try:
                peak = max(peak, sum(one.memory_info().rss for one in (process, *process.children(recursive=True))))
            except psutil.Error:
                continue
            time.sleep(0.01 if time.perf_counter() - began < 1 else 0.1)
    return time.perf_counter() - began, peak / 2**20


def whole_runs(out: Path) -> None:
    four = [f"--op={op}" for op in OPS]
    runs = {
        "--help": ["--help"],
        "one op on ORT": ["run", "--op=MatMulNBits", "--backend=ort"],
        "four ops on ORT, 200 models": ["run", "-n0", *four, "--backend=ort", "--examples=200"],
        "four ops on ORT, 2,000 models": ["run", "-n0", *four, "--backend=ort", "--examples=2000"],
        "all ops on ORT, one worker": ["run", "-n1", "--backend=ort"],
        "all ops on ORT, two workers": ["run", "-n2", "--backend=ort"],
    }
    print("\n| Command | Seconds | Peak MB |\n|---|---|---|")
    for name, arguments in runs.items():
        seconds, megabytes = measured(*arguments, *[f"--out={out}"] * (arguments[0] == "run"))
        print(f"| {name} | {seconds:.2f} | {megabytes:.0f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--per-model-only", action="store_true")
    only_per_model = parser.parse_args().per_model_only
    defaults = argparse.ArgumentParser()
    add_options(defaults.add_argument)
    os.environ |= TELEMETRY_OFF
    this = psutil.Process()
    cores = this.cpu_affinity() if hasattr(this, "cpu_affinity") else None
    if cores:
        this.cpu_affinity(cores[:1])
    per_model(Job(defaults.parse_args([])))
    if cores:
        this.cpu_affinity(cores)
    if not only_per_model:
        with tempfile.TemporaryDirectory() as out:
            whole_runs(Path(out))


if __name__ == "__main__":
    main()
