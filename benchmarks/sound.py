"""Looks for false alarms in many cases: `python -m benchmarks.sound [RUN OPTIONS]`.

Unlike a run it does not shrink, so it is also the quick look at an op that is being written. It shows and saves the
simplest case of each symptom that no known finding excuses.
"""

import argparse
import os
import sys
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

from conformance.case_folders import plain_case
from conformance.check.describe import describe_node, describe_worst
from conformance.check.messages import without_particulars
from conformance.options import RunOptions, add_options
from conformance.run.job import Job
from conformance.run.tally import was_fused
from conformance.triage.classify import Classified, Classifier
from conformance.triage.trigger import learn_trigger
from generators.graphs.case import GraphCase
from generators.recipes import complexity
from generators.traits import Traits
from reports.store import write_files
from reports.text import trigger_text

_MOST_KEPT = 500  # cases to learn a trigger from
_FLOAT32, _LOOSE_FLOAT32 = "float32: passes", "float32: loose passes"


@dataclass
class _Symptom:
    simplest: tuple[tuple[bool, int, int], Classified]
    cases: list[Traits] = field(default_factory=list)


@cache
def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument)
    parser.add_argument("-n", type=int, default=os.cpu_count(), help="judging processes")
    parser.add_argument("-v", action="store_true", help="also count each reading, refusal and known finding")
    return parser.parse_args()


@cache
def _job() -> Job:
    return Job(RunOptions.of(_options()))


def _described(op: str, backend: str, symptoms: dict[tuple[str, str], _Symptom], passes: list[Traits]) -> list[str]:
    lines = []
    for number, (key, symptom) in enumerate(symptoms.items()):
        classified = symptom.simplest[1]
        folder = Path(_options().out, f"{op}-{Path(backend).stem}-{_options().seed}-{number}")
        write_files(folder, plain_case(classified.result.cases, classified.result.expected))
        details = [
            trigger_text(*learn_trigger(classified.traits, classified.traits, [], symptom.cases, passes)),
            describe_node(classified.result.case),
            *([describe_worst(classified.result.comparison)] if classified.result.comparison else []),
            *([classified.result.fusion] if classified.result.fusion else []),
            str(folder),
        ]
        lines.append(f"  {len(symptom.cases):5} NEW {next(cause for cause in classified.new if cause.key == key)}")
        lines += [f"          {line}" for line in details]
    return lines


def survey(cell: tuple[str, str]) -> tuple[Counter[str], list[str]]:
    op, backend = cell[0], _job().backends[cell[1]]
    classifier = Classifier(backend, _job().witnesses(backend).of(op).known)
    counts: Counter[str] = Counter()
    symptoms: dict[tuple[str, str], _Symptom] = {}
    passes: list[Traits] = []
    worst = 0.0
    drawn = _job().draw([()], op, _options().seed, _options().examples)
    for recipe, case, classified in classifier.classify_drawn(drawn):
        result = classified.result
        counts.update(["fused"] * (isinstance(case, GraphCase) and was_fused(case, result, backend.optimiser)))
        if result.outcome.lacks_op:
            return Counter(), []
        counts["new" if classified.new else "known" if classified.known else result.verdict] += 1
        counts.update(
            [*(f"known: {entry.id}" for entry in classified.known), *["after a fault"] * bool(result.corrupted_by)]
        )
        if result.outcome.stand_in and not result.causes:
            counts.update(["by the oracle alone", f"kernels: {without_particulars(result.outcome.stand_in)[:150]}"])
        if result.verdict == "pass":
            passes += [classified.traits] * (len(passes) < _MOST_KEPT)
            counts.update([f"reading: {result.reading}", *["loose"] * result.loose])
            if result.expected[0].asked.storage == "float32":
                counts.update([_FLOAT32, *[_LOOSE_FLOAT32] * result.loose])
                worst = max(worst, result.use or 0)
        elif result.verdict == "unsupported":
            counts[f"refused: {without_particulars(result.outcome.message)[:150]}"] += 1
        for cause in classified.new:
            symptom = symptoms.setdefault(cause.key, _Symptom((complexity(recipe), classified)))
            symptom.simplest = min(symptom.simplest, (complexity(recipe), classified), key=lambda pair: pair[0])
            symptom.cases.append(classified.traits)
    loose = counts[_LOOSE_FLOAT32] / max(counts[_FLOAT32], 1)
    lines = [f"{op} on {cell[1]}: {_verdicts(counts)}; in float32 {loose:.1%} loose, worst use {worst:.2f}"]
    lines += [f"  {count:5} {name}" for name, count in sorted(counts.items()) if ":" in name and _options().v]
    return counts, lines + _described(op, cell[1], symptoms, passes)


def _verdicts(counts: Counter[str]) -> str:
    return ", ".join(f"{count} {name}" for name, count in counts.most_common() if ":" not in name)


def main() -> int:
    cells = [(op, backend) for op in _job().shard_ops for backend in _job().backends]
    totals = {backend: Counter[str]() for backend in _job().backends}
    with ProcessPoolExecutor(_options().n) as pool:
        for (_, backend), (counts, lines) in zip(cells, pool.map(survey, cells)):
            totals[backend] += counts
            print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
    for backend, counts in totals.items():
        print(f"in all on {backend}: {_verdicts(counts)}")
    return int(any(counts["new"] for counts in totals.values()))


if __name__ == "__main__":
    sys.exit(main())
