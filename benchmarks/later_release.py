"""Spoils each case on a simulated later release, and counts what stays hidden.

`python -m benchmarks.later_release [RUN OPTIONS]`, also with `--suite fusions`. The release is today's runtime under
a higher version, whose answers are changed on their way back. For comparison, each spoilt case is also judged as if
it came from the listed release itself, where the entries' triggers and symptoms alone decide.
"""

import argparse
import math
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np

from backends.kinds import BackendSpec
from backends.oracle.core.context import Switch
from backends.oracle.core.expected import Expected
from backends.oracle.driver.catalog import named
from backends.oracle.driver.evaluation import evaluate, remembering
from backends.process import Backend, Outcome
from conformance.check.diagnose import Hints, diagnose
from conformance.known.entries import KnownFinding
from conformance.options import RunOptions, add_options
from conformance.run.cell import CellJudge
from conformance.run.job import Job
from conformance.triage.classify import Classified, Classifier
from conformance.triage.witnesses import Witnesses
from generators.case import Case
from generators.dtypes import Array, to_adapter
from generators.recipes import Drawn

Spoil = Callable[[Outcome], Outcome]

UNCHANGED, GARBAGE, REFUSAL = "unchanged", "a pass gives garbage", "a pass is refused"
LOOK_ALIKE, ELEMENTS = "a pass fails like an entry that covers it", "a known mismatch spreads to its right elements"


class Simulated(Backend):
    """With a `spoil`, it changes the outcome of one model, unless the pass that is to blame for that is turned off."""

    def __init__(self, spec: BackendSpec, timeout: float, is_later: bool) -> None:
        super().__init__(spec, timeout)
        self._is_later = is_later
        self.spoil: Spoil | None = None
        self.model, self.by = b"", ""
        self._outcomes: dict[tuple[bytes, str], Outcome] = {}

    @property
    def version(self) -> str:
        major, minor, *_ = super().version.split(".")
        return f"{major}.{int(minor) + 1}.0" if self._is_later else super().version

    def aim_at(self, model: bytes, spoil: Spoil | None, by: str = "") -> None:
        if model != self.model:
            self._outcomes.clear()
        self.model, self.spoil, self.by = model, spoil, by

    def run(
        self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf, **how: Any
    ) -> Outcome:
        if self.spoil is None or model != self.model:
            return super().run(model, input_sets, timeout, **how)
        key = b"".join(one.tobytes() for inputs in input_sets for one in inputs.values()), repr(how)
        if key not in self._outcomes:
            self._outcomes[key] = super().run(model, input_sets, timeout, **how)
        is_off = self.by and (how.get("off") or self.by in how.get("without", ()))
        return self._outcomes[key] if is_off else self.spoil(self._outcomes[key])


def _garbage(output: Array) -> Array:
    if output.dtype.kind == "O":
        return np.full(output.shape, "garbage", object)
    if output.dtype.kind in "fc":
        return np.where(np.abs(output) < 100, 30000, 0).astype(output.dtype)
    if output.dtype.kind == "b":
        return np.asarray(~output)
    top_bits = np.array(1 << (8 * output.itemsize - 1) | 8, np.uint64)  # of its type, and of a 4-bit one within it
    return np.asarray(output ^ top_bits.astype(output.dtype))


def _changed(change: Callable[[Array], Array], outcome: Outcome) -> Outcome:
    return replace(outcome, outputs=[[change(output) for output in run] for run in outcome.outputs])


_with_garbage = partial(_changed, _garbage)
_with_another_shape = partial(_changed, lambda output: np.stack([output] * 2))


def _stops(status: Any, message: str, stage: str = "") -> Spoil:
    return lambda outcome: Outcome(status, [], stage or "load", message, lacks_op=status == "unsupported")


def _with_defects(cases: Sequence[Case], defects: frozenset[Switch]) -> Spoil | None:
    try:
        runs = [[to_adapter(one.rounded()) for one in evaluate(case, defects).outputs] for case in cases]
    except Exception:  # the case makes no sense with them
        return None
    return lambda outcome: replace(outcome, outputs=[runs[n % len(runs)] for n in range(len(outcome.outputs))])


def _look_alikes(entry: KnownFinding, cases: Sequence[Case]) -> Iterator[Spoil]:
    """Each symptom of the entry."""
    for message in entry.error[:1]:
        yield _stops("error", message.replace("#", "1"), entry.stage)
    if entry.crash or entry.timeout:
        yield _stops("crash" if entry.crash else "timeout", "SIGSEGV", entry.stage)
    if entry.wrong_values:
        yield _with_garbage
    if entry.wrong_shape:
        yield _with_another_shape
    defects = (switch for switch in named(entry.diagnosis) if switch.names_a_defect)
    yield from filter(None, (_with_defects(cases, frozenset([one])) for one in defects))


def _is_judged(output: Expected) -> Array:
    return np.broadcast_to(True if output.open is None else ~output.open, output.value.shape)


def _has_a_right_element_to_spoil(found: Classified) -> bool:
    """One that the known fault leaves to whatever was in memory is right only by luck, and does not count."""
    if not (found.result.readings and found.result.comparison):
        return False
    defects = named(text for entry in found.known for text in entry.diagnosis)
    _, with_the_fault = diagnose(found.result.readings, Hints([*defects], only_likely=True))
    for output, faulty in zip(found.result.comparison.outputs, with_the_fault.outputs):
        if output.uses is not None and faulty.uses is not None and not output.loose:
            is_defined = _is_judged(output.expected) & _is_judged(faulty.expected)
            if ((output.uses <= 1) & is_defined).any():
                return True
    return False


def _spoils(found: Classified, known: Sequence[KnownFinding]) -> Iterator[tuple[str, Spoil, str]]:
    """Each way to spoil the case, with the pass that seems to do it."""
    result = found.result
    if result.verdict == "mismatch" and _has_a_right_element_to_spoil(found):
        yield ELEMENTS, _with_garbage, result.causes[0].by
    if result.verdict != "pass":
        return
    has_elements = any(_is_judged(output).any() for output in result.expected[0].outputs)
    yield GARBAGE, _with_garbage if has_elements else _with_another_shape, ""
    yield REFUSAL, _stops("unsupported", "it is not supported any more"), ""
    for entry in (entry for entry in known if entry.covers(found.traits)):
        for spoil in _look_alikes(entry, result.execution.cases):
            yield LOOK_ALIKE, spoil, next(iter(entry.by), "")


@cache
def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument, "--op", "--backend", "--suite", "--seed", "--examples", "--profile")
    parser.add_argument("-n", type=int, default=os.cpu_count(), help="judging processes")
    return parser.parse_args()


@cache
def _job() -> Job:
    return Job(RunOptions.of(_options()))


@cache
def _simulated(name: str, is_later: bool) -> tuple[Simulated, Witnesses]:
    today = _job().backends[name]
    backend = Simulated(today.spec, today.timeout, is_later)
    return backend, Witnesses(backend, _job().known_for(backend))


def _cases_of_a_run(op: str, name: str) -> Iterator[Drawn]:
    """Those that `opconform run` judges today, with the further ones that it draws where many are excused."""
    options = _options()
    drawn = partial(_job().draw, [()], op, options.seed, options.examples)
    yield from drawn()
    if options.suite == "ops" and options.profile != "real":
        judge = CellJudge(op, *_simulated(name, False))
        judge.judge(drawn())
        yield from judge.further_cases(options.seed)


def survey(cell: tuple[str, str]) -> tuple[Counter[tuple[str, str]], list[str]]:
    """Counts by the way of spoiling and the column of the table, and a line for each case that comes out wrongly."""
    op, name = cell
    (later, witnesses), (today, _) = _simulated(name, True), _simulated(name, False)
    known, counts, lines = witnesses.of(op).known, Counter[tuple[str, str]](), []
    for recipe, _, unchanged in Classifier(later, known).classify_drawn(_cases_of_a_run(op, name)):
        result, case_name = unchanged.result, f"{op}:{_options().seed}:{recipe.name} on {name}"
        counts.update([(UNCHANGED, "cases"), *[(UNCHANGED, "new")] * bool(unchanged.new)])
        if unchanged.new:
            lines.append(f"{case_name} is new, though unchanged: {result.why}; {result.regression}")
            continue
        if result.outcome.lacks_op:
            break
        with remembering():
            for way, spoil, by in _spoils(unchanged, known):
                found = []
                for backend in (later, today):
                    backend.aim_at(result.execution.model, spoil, by)
                    # A diagnosis that no entry has would only make a failure newer, and takes long to find.
                    found.append(Classifier(backend, known, only_likely=True).classify(result.execution.cases, True))
                    backend.spoil = None
                if way == LOOK_ALIKE and not found[0].result.causes:
                    continue  # the defect does not show on this case
                counts.update([(way, "cases"), *[(way, "new")] * bool(found[0].new)])
                counts[way, "hidden by the entries alone"] += not found[1].new
                if not found[0].new:
                    lines.append(f"{case_name} hides that {way}: {found[0].result.verdict}, {found[0].result.why}")
    return counts, lines


def main() -> int:
    cells = [(op, backend) for op in _job().ops for backend in _job().backends]
    totals, wrong = {backend: Counter[tuple[str, str]]() for backend in _job().backends}, 0
    with ProcessPoolExecutor(_options().n) as pool:
        for (_, backend), (counts, lines) in zip(cells, pool.map(survey, cells)):
            totals[backend] += counts
            wrong += len(lines)
            print(*lines, sep="\n", end="\n" * bool(lines), flush=True)
    print("| Backend | On the later release | Cases | New findings | Hidden if the listed release is not asked |")
    print("|---|---|--:|--:|--:|")
    for backend, counts in totals.items():
        for way in (UNCHANGED, GARBAGE, LOOK_ALIKE, ELEMENTS, REFUSAL):
            hidden = "" if way == UNCHANGED else f"{counts[way, 'hidden by the entries alone']:,}"
            print(f"| {backend} | {way} | {counts[way, 'cases']:,} | {counts[way, 'new']:,} | {hidden} |")
    return int(wrong > 0)


if __name__ == "__main__":
    sys.exit(main())
