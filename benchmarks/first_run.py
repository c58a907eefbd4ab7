"""A runtime's first run, as its maintainer has it: `python -m benchmarks.first_run FOLDER --backend ADAPTER`.

It runs the suite, drafts the known findings, and runs again. Then it plants defects in each op that had a pass, and
asks whether a run of that op with the draft would fail. The backend must have no built-in known findings, so name an
adapter or a table of `opconform.toml`. Which findings share a root cause is for the reader of `FOLDER/first` to say.
"""

import argparse
import math
import os
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from backends.process import Backend, Outcome
from benchmarks.command import OPCONFORM
from conformance.options import RunOptions, add_options
from conformance.run.job import Job
from generators.dtypes import Array
from reports.records import by_cause
from reports.store import read_run


def _too_large(output: Array) -> Array:
    """By 1%, by 5% in float16, and by two in an integer or in raw bits."""
    if output.dtype.kind == "f":
        return np.asarray(output * (1.05 if output.itemsize == 2 else 1.01), output.dtype)
    if output.dtype.kind == "b":
        return np.asarray(~output)
    return np.asarray(output + ("?" if output.dtype.kind == "O" else 2), output.dtype)


def _with_a_lost_tail(output: Array) -> Array:
    spoilt = output.copy()
    if spoilt.size:
        spoilt.flat[-1] = np.zeros((), output.dtype) if spoilt.flat[-1] else np.ones((), output.dtype)
    return spoilt


def _in_the_first_output(change: Callable[[Array], Array], outcome: Outcome) -> Outcome:
    return replace(outcome, outputs=[[*map(change, run[:1]), *run[1:]] for run in outcome.outputs])


DEFECTS: dict[str, Callable[[Outcome], Outcome]] = {
    "a result that is too large": partial(_in_the_first_output, _too_large),
    "a wrong last element": partial(_in_the_first_output, _with_a_lost_tail),
    "a refusal": lambda _: Outcome("unsupported", [], "load", "it is not supported any more"),
}


class _Spoilt(Backend):
    op = defect = ""

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf, **how: Any
    ) -> Outcome:
        outcome = super().run(model, input_sets, timeout, **how)
        has_op = any(node.op_type == self.op for node in onnx.load_model_from_string(model).graph.node)
        return DEFECTS[self.defect](outcome) if has_op and outcome.status == "ran" else outcome


class _Caught(Exception):
    """Ends a cell at its first new symptom."""


def _stop(symptom: str) -> None:
    raise _Caught(symptom)


def _survivors(options: RunOptions, defect: str) -> list[str]:
    """The ops whose run stays green."""
    survivors = []
    with closing(Job(options)) as job:
        ((name, real),) = job.backends.items()
        job.backends[name] = spoilt = _Spoilt(real.spec, real.timeout)
        job.begin()
        for op in job.ops:
            spoilt.op, spoilt.defect = op, defect
            try:
                result = job.judge(op, name, announce=_stop)
            except _Caught:
                continue
            if all(finding.known for finding in result.findings) and not result.cell.new_limits:
                survivors.append(op)
    return survivors


def _command(log: Path, *arguments: object) -> str:
    began = time.monotonic()
    with log.open("wb") as output:
        status = subprocess.run(
            [*OPCONFORM, *map(str, arguments)], stdout=output, stderr=output, check=False
        ).returncode
    return f"exit status {status} after {time.monotonic() - began:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    add_options(parser.add_argument, "--op", "--backend", "--seed", "--examples", "--profile")
    parser.add_argument("-n", type=int, default=os.cpu_count(), help="judging processes")
    parsed = parser.parse_args()
    options, folder = RunOptions.of(parsed), parsed.folder
    if len(options.backend or ()) != 1:
        parser.error("name one --backend")
    run = ["run", f"-n{parsed.n}", f"--seed={options.seed}", f"--examples={options.examples}"]
    run += [
        f"--profile={options.profile}",
        f"--backend={parsed.backend[0]}",
        *(f"--op={op}" for op in options.op or ()),
    ]
    folder.mkdir(parents=True)
    known = folder / "known.toml"

    print("first run:", _command(folder / "first.log", *run, f"--out={folder / 'first'}"), flush=True)
    first = read_run(folder / "first")
    print(f"{len(by_cause(first.findings))} findings; its summary is at the end of {folder / 'first.log'}")
    print("draft:", _command(folder / "draft.log", "draft", folder / "first", f"--out={known}"), flush=True)
    second = _command(folder / "second.log", *run, f"--known={known}", f"--out={folder / 'second'}")
    print("second run:", second, flush=True)

    passed = sorted(cell.op for cell in first.cells if cell.passes or cell.further.get("pass"))
    with_draft = replace(options, op=passed, known=[str(known)], no_shrink=True)
    with ProcessPoolExecutor(parsed.n) as pool:
        for defect, survivors in zip(DEFECTS, pool.map(partial(_survivors, with_draft), DEFECTS)):
            print(f"{defect}: caught in {len(passed) - len(survivors)} of {len(passed)} ops", *survivors, flush=True)


if __name__ == "__main__":
    main()
