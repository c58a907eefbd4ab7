"""Chooses the corpus again: `python -m tools.choose_corpus`. It needs the optional runtimes too."""

import argparse
import sys
from concurrent.futures import ProcessPoolExecutor, as_completed
from functools import cache

from conformance.corpus.chosen import Chosen, read_chosen, write_chosen
from conformance.known.entries import KnownFinding
from conformance.known.load import load_known
from conformance.ops import select_ops
from conformance.options import add_options
from generators.errors import InputError
from tools.choose_corpus.choice import Choice


@cache
def _known() -> dict[str, KnownFinding]:
    return {entry.id: entry for entry in load_known()}


def choose(op: str, afresh: bool) -> tuple[list[Chosen], list[str]]:
    choice = Choice(op, _known())
    choice.keep(one for one in read_chosen() if one.op == op and not afresh)
    return choice.make(), choice.notes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument, "--op")
    parser.add_argument("--afresh", action="store_true", help="keep none of today's cases, and so none of their ids")
    options = parser.parse_args()
    ops = select_ops(options.op)
    problems = []
    with ProcessPoolExecutor() as pool:
        jobs = {pool.submit(choose, op, options.afresh): op for op in ops}
        for job in as_completed(jobs):
            op = jobs[job]
            try:
                chosen, notes = job.result()
            except InputError as error:  # a runtime does not start, which need not cost the other ops their work
                problems.append(f"{op} keeps its cases: {error}")
                continue
            write_chosen([*(one for one in read_chosen() if one.op != op), *chosen])
            summary = f"{op}: {len(chosen)} cases, {sum(one.common for one in chosen)} of them common"
            print(summary, *notes, sep="\n  ", flush=True)
    sys.exit("\n".join(problems) or 0)


if __name__ == "__main__":
    main()
