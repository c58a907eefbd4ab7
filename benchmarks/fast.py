"""What judging a model costs beside the bare runtime, and how a run scales: `python -m benchmarks.fast`."""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from backends.oracle.core.evaluation import evaluate
from backends.process import Backend, Outcome
from backends.worker import import_adapter
from conformance.cell import judge_cell
from conformance.job import Job
from conformance.judge import model_of
from conformance.options import add_options
from generators.drawing import draw_cases

OPS = ("BiasGelu", "FusedMatMul", "MatMulNBits", "MultiHeadAttention")
EXAMPLES = {"ort": 1000, "openvino": 200}
OPCONFORM = [sys.executable, "-P", "-c", "import sys; from conformance.cli import main; sys.exit(main())"]


class _Stopwatch(Backend):
    """Notes the time that goes into starting workers, and the models that kill them."""

    starting = 0.0
    fatal: frozenset[bytes] = frozenset()

    def run(self, model: bytes, input_sets: object) -> Outcome:
        began = time.perf_counter()
        self._ready_worker()
        self.starting += time.perf_counter() - began
        outcome = super().run(model, input_sets)  # type: ignore[arg-type]
        if outcome.status == "crash":
            self.fatal |= {model}
        return outcome


def _floor(backend: _Stopwatch, op: str, examples: int) -> float:
    """Seconds for the bare runtime to load and run each model once, in this process."""
    adapter = import_adapter(str(backend.spec.adapter), backend.spec.settings)
    models = [(model_of(case, evaluate(case)), case.feeds()) for _, case in draw_cases(op, 0, examples)]
    models = [(model, feeds) for model, feeds in models if model not in backend.fatal]
    began = time.perf_counter()
    for model, feeds in models:
        try:
            adapter.load(model)(feeds)
        except RuntimeError:
            continue
    return (time.perf_counter() - began) * examples / len(models)


def per_model(job: Job) -> None:
    print("| Backend | Floor, ms | Judged, ms | Times the floor |\n|---|---|---|---|")
    for name, examples in EXAMPLES.items():
        with _Stopwatch(job.backends[name].spec, 60) as backend:
            known, judged, floor = job.known_for(backend), 0.0, 0.0
            for op in OPS:
                began, backend.starting = time.perf_counter(), 0.0
                judge_cell(op, backend, seed=0, examples=examples, known=known)
                judged += time.perf_counter() - began - backend.starting
                floor += _floor(backend, op, examples)
        each = 1000 / examples / len(OPS)
        print(f"| {name} | {floor * each:.2f} | {judged * each:.2f} | {judged / floor:.2f} |")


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
