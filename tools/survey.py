"""A quick look at ops while writing them: `python tools/survey.py OP... [--backend SPEC] [--examples N] [--seed N]`.

Unlike a run it neither shrinks nor confirms. It shows the simplest case of each symptom that no known finding
excuses, with the traits that its cases share, and saves that case.
"""

import argparse
import time
from collections import Counter, defaultdict
from pathlib import Path

from backends.process import Backend
from conformance.causes import without_particulars
from conformance.describing import describe_node, describe_worst
from conformance.dossier import plain_case
from conformance.hearing import Hearing, Ruling
from conformance.job import Job
from conformance.options import add_options
from conformance.trigger import learn_trigger
from generators.choices import Recipe
from generators.drawing import complexity, draw_cases, input_sets
from generators.traits import Traits
from reports.store import write_files
from reports.text import trigger_text


def survey(op: str, backend: Backend, job: Job, options: argparse.Namespace) -> None:
    hearing = Hearing(op, backend, [entry for entry in job.known_for(backend) if entry.is_about(op)])
    counts: Counter[str] = Counter()
    failures: dict[tuple[str, str], list[tuple[Recipe, Ruling]]] = defaultdict(list)
    passes: list[Traits] = []
    worst, began = 0.0, time.process_time()
    for recipe, case in draw_cases(op, options.seed, options.examples):
        ruling = hearing.rule_on(input_sets(recipe, case))
        judgement = ruling.judgement
        counts["new" if ruling.new else "known" if ruling.excused else judgement.verdict] += 1
        counts.update(f"known: {entry.id}" for entry in ruling.excused)
        if judgement.verdict == "pass":
            passes.append(ruling.traits)
            worst = max(worst, judgement.use or 0)
            counts.update([f"reading: {judgement.reading}", *["loose"] * judgement.loose])
        elif judgement.verdict == "unsupported":
            counts[f"refused: {without_particulars(judgement.outcome.message)[:150]}"] += 1
        for cause in ruling.new:
            failures[cause.key].append((recipe, ruling))
        if judgement.outcome.lacks_op:
            break
    cost = 1000 * (time.process_time() - began) / options.examples
    verdicts = ", ".join(f"{count} {name}" for name, count in counts.items() if ":" not in name)
    print(f"== {op} on {backend.spec.name}: {verdicts}; worst use {worst:.2f}; {cost:.1f} ms of judging a model")
    for name, count in sorted(counts.items()):
        if ":" in name and name != "reading: spec":
            print(f"  {count:5} {name}")
    for number, (key, group) in enumerate(failures.items()):
        _, simplest = min(group, key=lambda failure: complexity(failure[0]))
        judgement = simplest.judgement
        folder = Path(options.out, f"{op}-{backend.spec.kind}-{number}")
        write_files(folder, plain_case(judgement))
        trigger = learn_trigger(simplest.traits, [], [ruling.traits for _, ruling in group], passes)
        print(f"  {len(group):5} NEW {next(cause for cause in simplest.new if cause.key == key)}")
        details = [trigger_text(*trigger), describe_node(judgement.case), str(folder)]
        print(*(f"          {line}" for line in details), sep="\n")
        if judgement.attempt:
            print(f"          {describe_worst(judgement.attempt)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("op", nargs="+")
    add_options(
        parser.add_argument, "--backend", "--examples", "--seed", "--out", "--known", "--no-known", "--case-timeout"
    )
    parser.set_defaults(shard=None, ops_config=None)
    options = parser.parse_args()
    job = Job(options)
    for op in job.ops:
        for backend in job.backends.values():
            survey(op, backend, job, options)
    job.close()


if __name__ == "__main__":
    main()
