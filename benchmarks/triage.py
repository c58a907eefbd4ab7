"""How well a blind run tells faults apart, and what that costs: `python -m benchmarks.triage [--planted] [OP]...`.

Without `--planted` the truth is the known list of `--backend`, by root cause. A finding stands for the faults that its
case shows with its cause. A fault is hidden if cases show it, and no finding stands for it. A failure is misfiled if it
is counted into a finding that stands only for faults which it does not show.
"""

import argparse
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any, TypeAlias

import numpy as np
import onnx

from backends.kinds import BackendSpec
from backends.oracle.driver.evaluation import evaluate
from backends.process import Backend, Outcome
from conformance.check.causes import Cause
from conformance.known.entries import KnownFinding, matching
from conformance.options import RunOptions
from conformance.run.job import Job
from conformance.triage.classify import Classifier
from conformance.triage.fault import Fault
from conformance.triage.group import Grouper
from generators.drawing import draw_cases
from generators.dtypes import Array, is_float, to_adapter
from generators.model import from_model
from generators.traits import Traits, Trigger, matches, traits

_PLANTED_OPS = "MatMulNBits Attention MultiHeadAttention RotaryEmbedding SkipLayerNormalization FusedMatMul FusedConv"
_FAULTS_OF_AN_OP = 4

Truth: TypeAlias = Callable[[Traits, Cause], Collection[object]]  # the faults behind one cause of a case


@dataclass
class Score:
    faults: int = 0
    findings: int = 0
    unlisted: int = 0  # findings that stand for no fault of the truth
    hidden: int = 0
    failures: int = 0
    misfiled: int = 0
    judging: float = 0.0
    blind: float = 0.0


class Faulty:
    """The oracle with faults of one or two conditions. Each gives wrong values, an error, or either by size."""

    version, timeout, trades, history = "1", 5.0, dict[str, list[str]](), ()

    def __init__(self, op: str, seed: int) -> None:
        self.spec = BackendSpec("planted", "planted", Path(__file__))
        sample, random = [traits(case) for _, case in draw_cases(op, seed + 1000, 100)], Random(f"{seed} {op}")
        self.faults: list[tuple[Trigger, str]] = []
        while len(self.faults) < _FAULTS_OF_AN_OP:
            one = random.choice(sample)
            keys = random.sample([key for key in one if "." not in key and key != "consumer"], random.choice([1, 2]))
            trigger = {key: one[key] for key in keys}
            is_apart = all(trigger.keys().isdisjoint(other) for other, _ in self.faults)
            if is_apart and 4 <= sum(matches(trigger, found) for found in sample) <= 25:
                self.faults.append((trigger, random.choice(["values", "error", "either"])))

    def restart(self) -> None:
        """It has no state."""

    def shown(self, found: dict[str, str]) -> list[int]:
        return [number for number, (trigger, _) in enumerate(self.faults) if matches(trigger, found)]

    def run(self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = 0, **_: Any) -> Outcome:
        proto, runs = onnx.load_model_from_string(model), list[list[Array]]()
        for feeds in input_sets:
            if proto.graph.name == "consumer":
                runs.append(list(feeds.values()))
                continue
            case = from_model(proto, feeds)
            outputs = [output.rounded() for output in evaluate(case).outputs]
            for number in self.shown(traits(case)):
                kind = self.faults[number][1]
                if kind == "error" or (kind == "either" and outputs[0].size % 2):
                    return Outcome("error", runs, "run", "the shapes do not fit")
                if is_float(outputs[0].dtype):
                    outputs[0] = np.asarray(outputs[0].astype(float) * 1.5 + 1).astype(outputs[0].dtype)
            runs.append(list(map(to_adapter, outputs)))
        return Outcome("ran", runs, "run")


def _misfiled(fault: Fault, names: Collection[object], truth: Truth) -> int:
    count = 0
    for seen in fault.cases:
        shown = {name for cause in seen.causes for name in truth(seen.traits, cause)}
        count += bool(names and shown and shown.isdisjoint(names))
    return count


def scored(op: str, found: Sequence[Fault], there: set[object], truth: Truth, verbose: bool) -> Score:
    """`there` are the faults that the cases show."""
    named = [truth(fault.classified.traits, fault.cause) for fault in found]
    misfiled = [_misfiled(fault, names, truth) for fault, names in zip(found, named)]
    hidden = there.difference(*named)
    if verbose:
        for fault, names, strays in zip(found, named, misfiled):
            triggers = " or ".join(map(str, fault.triggers))
            print(f"  {op} {fault.count:3} ({strays} misfiled) {[*names]} {str(fault.cause)[:70]!r} {triggers}")
        print(*(f"  {op} HIDDEN {name}\n" for name in hidden), sep="", end="", flush=True)
    return Score(
        faults=len(there.union(*named)),
        findings=len(found),
        unlisted=sum(not names for names in named),
        hidden=len(hidden),
        failures=sum(len(fault.cases) for fault in found),
        misfiled=sum(misfiled),
    )


def _measure(op: str, backend: Any, options: argparse.Namespace, truth: Truth) -> Score:
    began, classifier = time.monotonic(), Classifier(backend, [])
    grouper, there = Grouper(classifier), set[object]()
    for recipe, _, classified in classifier.classify_drawn(draw_cases(op, options.seed, options.examples)):
        grouper.note(recipe, classified)
        there.update(fault for cause in classified.result.causes for fault in truth(classified.traits, cause))
        if classified.result.outcome.lacks_op:
            break
    judged, found = time.monotonic(), grouper.faults()
    score = scored(op, found, there, truth, options.verbose)
    return replace(score, judging=judged - began, blind=time.monotonic() - began)


def truth_of_known(op: str, known: Sequence[KnownFinding]) -> Truth:
    def truth(found: Traits, cause: Cause) -> list[str]:
        entries = matching((entry for entry in known if entry.is_about(op)), cause, found)
        return [entry.fault for entry in entries[:1]]

    return truth


def _scores(options: argparse.Namespace) -> Iterator[Score]:
    if options.planted:
        for op in options.ops or _PLANTED_OPS.split():
            planted = Faulty(op, options.seed)
            yield _measure(op, planted, options, lambda found, _: planted.shown(found))  # noqa: B023
        return
    with closing(Job(RunOptions(op=options.ops or None, backend=[options.backend]))) as job:
        backend: Backend = job.backends[options.backend]
        known = job.known_for(backend)
        for op in (op for op in job.ops if any(op in entry.op for entry in known if entry.suite == "ops")):
            yield _measure(op, backend, options, truth_of_known(op, known))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--planted", action="store_true")
    parser.add_argument("--backend", choices=["openvino", "ort"], default="openvino")
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-v", "--verbose", action="store_true")
    scores = list(_scores(parser.parse_args()))
    total = Score(*(sum(getattr(score, name) for score in scores) for name in vars(Score())))
    print(
        f"{len(scores)} ops, {total.faults} faults: {total.findings} findings "
        f"({total.findings / max(total.faults, 1):.2f} each, {total.unlisted} not in the truth), "
        f"{total.hidden} hidden; {total.misfiled} of {total.failures} failures misfiled; "
        f"{total.blind:.0f} s, against {total.judging:.0f} s of judging"
    )


if __name__ == "__main__":
    main()
