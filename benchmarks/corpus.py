"""How many planted defects the written corpus catches with `allclose` alone: `python -m benchmarks.corpus`."""

import argparse
import json
import tempfile
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import count, takewhile
from pathlib import Path

import numpy as np

from backends.oracle.driver.evaluation import evaluate
from benchmarks import mutants
from benchmarks.command import measured
from benchmarks.defects import Defect, defects_of
from benchmarks.sharp import DERIVED, MODELS, Planting, models_of, plant
from conformance.ops import select_ops
from conformance.options import add_options
from generators.drawing import draw_cases
from generators.dtypes import Array
from generators.folder import read_cases, read_tensor

_MUTANTS = 12  # for each op


def is_close(got: Array, right: Array, tolerance: dict[str, float]) -> bool:
    if got.shape != right.shape or right.dtype.kind == "O":
        return np.array_equal(got, right)
    return np.allclose(got.astype(float), right.astype(float), tolerance["rtol"], tolerance["atol"])


class Stored:
    """A case as a harness reads it."""

    def __init__(self, folder: Path) -> None:
        self.case = read_cases(folder)[0]
        self.spec = evaluate(self.case)
        self._answers = []
        for outputs, tolerance in [
            (folder / "test_data_set_0", folder),
            *((one, one) for one in folder.glob("readings/*")),
        ]:
            files = takewhile(Path.exists, (outputs / f"output_{number}.pb" for number in count()))
            self._answers.append(([*map(read_tensor, files)], json.loads((tolerance / "data.json").read_bytes())))

    def catches(self, defect: Defect) -> bool:
        try:
            got = defect.wrong(self.case, self.spec)
        except Exception:  # a runtime would stop here too, so this is no wrong result to catch
            return False
        return got is not None and not self.accepts(got)

    def accepts(self, got: Sequence[Array]) -> bool:
        return any(
            all(is_close(one, right, tolerance) for one, right in zip(got, outputs, strict=True))
            for outputs, tolerance in self._answers
        )


@dataclass(frozen=True)
class Result:
    op: str
    kind: str
    name: str
    by_the_suite: bool
    by_the_corpus: bool
    by_common_cases: bool


def plantings_of(op: str, seed: int) -> dict[Defect, Planting]:
    """Most mutants have no effect, so it is sought in small cases only."""
    sample = [case for _, case in draw_cases(op, seed, 60)]
    planted = plant(defects_of(op, [*map(evaluate, sample)], seed), models_of(op, seed), {DERIVED})
    small = ((True, *drawn) for drawn in draw_cases(op, seed, MODELS))
    return planted | plant(mutants.mutants_of(op, sample, seed, _MUTANTS), small, {DERIVED})


def results_of(op: str, folder: Path, seed: int) -> list[Result]:
    manifest = json.loads((folder / "manifest.json").read_bytes())
    of_the_op = (case for case in manifest["cases"] if case["op"] == op)
    stored = {Stored(folder / case["path"]): case["traits"]["form"] == "common" for case in of_the_op}
    results = []
    for defect, planting in plantings_of(op, seed).items():
        by_common = any(one.catches(defect) for one, is_common in stored.items() if is_common)
        by_any = by_common or any(one.catches(defect) for one, is_common in stored.items() if not is_common)
        results.append(Result(op, defect.kind, defect.name, DERIVED in planting.caught_by, by_any, by_common))
    return results


def _row(title: str, results: Sequence[Result]) -> str:
    columns: Iterable[tuple[bool, ...]] = zip(
        *((one.by_the_corpus, one.by_common_cases, one.by_the_suite) for one in results)
    )
    return f"| {title} | {len(results):,} | " + " | ".join(f"{np.mean(column):.1%}" for column in columns) + " |"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument, "--op", "--seed")
    options = parser.parse_args()
    ops = select_ops(options.op)
    with tempfile.TemporaryDirectory() as scratch, ProcessPoolExecutor() as pool:
        seconds, _ = measured("generate", "--corpus", "--op", *ops, "--out", scratch)
        size = sum(path.stat().st_size for path in Path(scratch).rglob("*") if path.is_file())
        print(f"{len([*Path(scratch).rglob('model.onnx')])} cases, {size / 1e6:.1f} MB, written in {seconds:.0f} s\n")
        found = pool.map(partial(results_of, folder=Path(scratch), seed=options.seed), ops)
        results = [result for some in found for result in some]

    planted = [one for one in results if one.kind != mutants.KIND]
    print("| Defect | Planted | Corpus | Its common cases | Suite, in 200 models |\n|---|--:|--:|--:|--:|")
    for kind in sorted({one.kind for one in planted}):
        print(_row(kind, [one for one in planted if one.kind == kind]))
    print(_row("all of these", planted))
    print(_row(mutants.KIND, [one for one in results if one.kind == mutants.KIND]))
    print("\nSurvivors:")
    for one in (one for one in results if not one.by_the_corpus):
        print(f"- {one.op}, {one.kind}: {one.name}", "" if one.by_the_suite else "(also of the suite)")


if __name__ == "__main__":
    main()
