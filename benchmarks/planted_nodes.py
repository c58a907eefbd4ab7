"""Plants faults at random nodes of real models, and counts those for which `compare` names that node first.

`python -m benchmarks.planted_nodes FOLDER`, on the models of `benchmarks.zoo`. A round plants a wrong scale, a wrong
tail and a lost mask, and each of them again, at another draw, as a fault that needs the whole graph. With `--unspoilt`
nothing is planted, and the models run on the two runtimes as they are deployed.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from random import Random
from typing import NamedTuple

import onnx

from benchmarks.compare_command import Row, compared, described, oracle_share
from benchmarks.node_faults import Sites, write_adapter
from benchmarks.spoiler import MASK, SCALE, TAIL, Fault
from benchmarks.zoo import MODELS
from conformance.models.inputs import input_sets
from conformance.options import AS_DEPLOYED


class Trial(NamedTuple):
    fault: Fault
    op: str
    row: Row

    @property
    def differs(self) -> bool:
        return bool(self.row["verdict"] == "differs")

    @property
    def is_found(self) -> bool:
        return self.differs and [node["name"] for node in self.row["nodes"][:1]] == [self.fault.node]

    @property
    def kind(self) -> str:
        return f"{self.fault.kind} that needs the whole graph" if self.fault.least_nodes else self.fault.kind


def _drawn(path: Path, rounds: int, seed: int) -> tuple[list[tuple[Fault, str]], int]:
    """The faults with the op types of their nodes, and the number of draws that changed nothing."""
    model = onnx.load_model(path)
    sites = Sites(model, [one.values for one in input_sets(model.graph, [], {}, seed)])
    faults, redrawn = [], 0
    for number, kind, whole in product(range(rounds), (SCALE, TAIL, MASK), (False, True)):
        fault, idle = sites.draw(kind, whole, Random(f"{path.stem} {seed} {number} {kind} {whole}"))
        redrawn += idle
        if fault:
            faults.append((fault, sites.nodes[fault.node].op_type))
        elif idle:
            print(f"{path.stem}: {kind} is not planted, since it changes none of its {idle} nodes on these inputs")
    return faults, redrawn


def _tried(path: Path, faults: Sequence[tuple[Fault, str]], seed: int, folder: Path) -> list[Trial]:
    folder.mkdir(parents=True, exist_ok=True)
    adapters = [str(write_adapter(fault, folder / f"{path.stem}-{n}.py")) for n, (fault, _) in enumerate(faults)]
    trials = [Trial(fault, op, row) for (fault, op), row in zip(faults, compared(path, adapters, seed).rows)]
    for adapter, trial in zip(adapters, trials):
        if not trial.is_found:
            planted = f"{trial.kind} at {trial.fault.node} ({trial.op})"
            print(f"missed by {Path(adapter).name}: {planted}: {described(trial.row)}", flush=True)
    return trials


def _counts(name: str, trials: Sequence[Trial], redrawn: object = "") -> str:
    differs, found = sum(trial.differs for trial in trials), sum(trial.is_found for trial in trials)
    first = f"{found} ({found / len(trials):.1%})" if trials else "0"
    return f"| {name} | {len(trials)} | {differs} | {first} | {oracle_share([one.row for one in trials])} | {redrawn} |"


def planted(paths: Sequence[Path], rounds: int, seed: int, folder: Path) -> None:
    table, trials, all_redrawn = [], [], 0
    for path in paths:
        faults, redrawn = _drawn(path, rounds, seed)
        of_model = _tried(path, faults, seed, folder)
        print(f"{path.stem}: {sum(trial.is_found for trial in of_model)} of {len(of_model)} found", flush=True)
        table.append(_counts(path.stem, of_model, redrawn))
        trials += of_model
        all_redrawn += redrawn
    for kind in sorted({trial.kind for trial in trials}):
        table.append(_counts(f"all, {kind}", [trial for trial in trials if trial.kind == kind]))
    print("\n| Model | Planted | `differs` | With that node first | Nodes judged by the oracle | Drawn again |")
    print("|---|--:|--:|--:|--:|--:|", *table, _counts("all", trials, all_redrawn), sep="\n")


def _unspoilt_row(path: Path, backend: str, seeds: range) -> str:
    runs = []
    for seed in seeds:
        runs.append(compared(path, [backend], seed))
        if runs[-1].rows[0]["verdict"] != "agrees":
            print(f"{path.stem} on {backend}, seed {seed}: {described(runs[-1].rows[0])}", flush=True)
    rows = [run.rows[0] for run in runs]
    verdicts = Counter(row["verdict"] for row in rows)
    errors = [row["error"] for row in rows if row.get("error") is not None]
    cells = (
        ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common()),
        f"{min(errors):.2g} to {max(errors):.2g}" if errors else "unknown",
        oracle_share(rows),
        f"{max(run.processor_seconds for run in runs):.1f}",
        f"{max(run.judge_megabytes for run in runs):,.0f}",
        f"{max(run.all_megabytes for run in runs):,.0f}",
    )
    print(f"{path.stem} on {backend}: {cells[0]}, in at most {cells[3]} processor seconds", flush=True)
    return f"| {path.stem} | {backend} | {' | '.join(cells)} |"


def unspoilt(paths: Sequence[Path], seeds: range) -> None:
    table = [_unspoilt_row(path, backend, seeds) for path in paths for backend in AS_DEPLOYED]
    print("\n| Model | Backend | Verdicts | Error | Nodes judged by the oracle | Processor s | Judge MB | All MB |")
    print("|---|---|---|---|--:|--:|--:|--:|", *table, sep="\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("folder", type=Path)
    add("--model", action="append", metavar="NAME", help="FOLDER/NAME.onnx; repeatable (default: the zoo's seven)")
    add("--rounds", type=int, default=2, help="how often each of the six faults is planted in a model (default: 2)")
    add("--seed", type=int, default=0, help="picks the nodes and the made-up inputs (default: 0)")
    add("--keep", type=Path, metavar="DIR", help="leave the adapters here, to try a miss again with the same --seed")
    add("--unspoilt", action="store_true", help="plant nothing, and show the verdicts and their costs")
    add("--seeds", type=int, default=5, help="with --unspoilt, how many seeds from --seed on (default: 5)")
    options = parser.parse_args()
    if min(options.rounds, options.seeds) < 1:
        parser.error("--rounds and --seeds must be at least 1")
    paths = [options.folder / f"{name}.onnx" for name in options.model or MODELS]
    if missing := [path for path in paths if not path.is_file()]:
        parser.error(f"{missing[0]} is missing; `python -m benchmarks.zoo {options.folder}` makes the models")
    if options.unspoilt:
        unspoilt(paths, range(options.seed, options.seed + options.seeds))
        return
    with tempfile.TemporaryDirectory() as scratch:
        planted(paths, options.rounds, options.seed, options.keep or Path(scratch))


if __name__ == "__main__":
    main()
