"""How well a blind run tells faults apart, and what that costs: `python -m benchmarks.triage [--planted] [OP]...`.

Without `--planted` the truth is OpenVINO's known list, by root cause. A finding stands for the faults that its case
shows with its cause. A fault is hidden if cases show it, and no finding stands for it.
"""

import argparse
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path
from random import Random
from typing import Any

import numpy as np
import onnx

from backends.kinds import BackendSpec
from backends.oracle.core.evaluation import evaluate
from backends.process import Backend, Outcome
from conformance.check.verdict import CheckResult
from conformance.known.entries import matching
from conformance.options import RunOptions
from conformance.run.cell import CellJudge
from conformance.run.job import Job
from conformance.triage.classify import Classifier
from generators.drawing import draw_cases
from generators.dtypes import Array, is_float, to_adapter
from generators.model import from_model
from generators.traits import Trigger, matches, traits

_PLANTED_OPS = "MatMulNBits Attention MultiHeadAttention RotaryEmbedding SkipLayerNormalization FusedMatMul FusedConv"
_FAULTS_OF_AN_OP = 4


@dataclass
class Score:
    faults: int = 0
    findings: int = 0
    hidden: int = 0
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


def _measure(
    op: str, backend: Any, options: argparse.Namespace, truth: Callable[[CheckResult, Any], Collection[object]]
) -> Score:
    def drawn() -> Iterator[Any]:
        return draw_cases(op, options.seed, options.examples)

    began, judge = time.monotonic(), CellJudge(op, backend)
    judge.judge(drawn())
    judged, found = time.monotonic(), judge.grouper.faults()
    score = Score(judging=judged - began, blind=time.monotonic() - began, findings=len(found))
    results = (one.result for _, _, one in Classifier(backend, []).classify_drawn(drawn())) if found else ()
    there = {fault for result in results for cause in result.causes for fault in truth(result, cause)}
    named = [truth(fault.classified.result, fault.cause) for fault in found]
    hidden = there.difference(*named)
    if options.verbose:
        for fault, names in zip(found, named):
            print(f"  {op} {fault.count:3} {[*names]} {str(fault.cause)[:70]} {fault.trigger}")
        print(*(f"  {op} HIDDEN {name}\n" for name in hidden), sep="", end="")
    return replace(score, faults=len(there.union(*named)), hidden=len(hidden))


def _scores(options: argparse.Namespace) -> Iterator[Score]:
    if options.planted:
        for op in options.ops or _PLANTED_OPS.split():
            planted = Faulty(op, options.seed)
            yield _measure(op, planted, options, lambda result, _: planted.shown(traits(result.case)))  # noqa: B023
        return
    with closing(Job(RunOptions(op=options.ops or None, backend=["openvino"]))) as job:
        backend: Backend = job.backends["openvino"]
        known = job.known_for(backend)

        def truth(result: CheckResult, cause: Any) -> list[str]:
            of_op = (one for one in known if one.is_about(result.case.op))
            entry = next(iter(matching(of_op, cause, traits(result.case))), None)
            return [entry.fault] if entry else []

        for op in (op for op in job.ops if any(op in entry.op for entry in known if entry.suite == "ops")):
            yield _measure(op, backend, options, truth)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("ops", nargs="*")
    parser.add_argument("--planted", action="store_true")
    parser.add_argument("--examples", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-v", "--verbose", action="store_true")
    scores = list(_scores(parser.parse_args()))
    total = Score(*(sum(getattr(score, name) for score in scores) for name in vars(Score())))
    print(
        f"{len(scores)} ops, {total.faults} faults: {total.findings} findings "
        f"({total.findings / total.faults:.2f} each), {total.hidden} hidden; "
        f"{total.blind:.0f} s, against {total.judging:.0f} s of judging"
    )


if __name__ == "__main__":
    main()
