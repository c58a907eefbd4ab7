"""Write test cases with their right outputs and tolerances, for a harness in any language.

  opconform generate --corpus --out corpus
  opconform generate --op Gelu --examples 20 --out cases

It never replaces a file that has other content.
"""

import argparse
from pathlib import Path

from conformance.options import RunOptions, add_options
from generators.errors import InputError

_OF_DRAWN_CASES = ("examples", "seed", "where", "reading")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--corpus", action="store_true", help="write the fixed set of cases that allclose can check")
    add("--op", action="extend", nargs="+", metavar="NAME", help="ops' names or globs (default with --corpus: all)")
    add("--out", type=Path, required=True, metavar="DIR", help="the folder for the cases")
    add_options(
        add, "--examples", default=None, help=f"how many cases of each op to draw (default: {RunOptions.examples})"
    )
    add_options(add, "--seed", default=None)
    add_options(add, "--where")
    add(
        "--reading",
        metavar="NAME",
        help="compute the outputs under this reading, as `replay` names it (default: the spec's)",
    )


def _write_corpus(options: argparse.Namespace) -> None:
    from conformance.corpus.write import corpus_of
    from conformance.ops import select_ops

    for name in (name for name in _OF_DRAWN_CASES if getattr(options, name) is not None):
        raise InputError(f"--{name} does not go with --corpus, whose cases are fixed; its manifest lets you skip some")
    ops = select_ops(options.op)
    corpus = corpus_of(ops)
    corpus.write(options.out)
    megabytes = sum(map(len, corpus.files.values())) / 1e6
    subject = ops[0] if len(ops) == 1 else f"{len(ops)} ops"
    print(f"{subject}: {len(corpus.cases)} cases in {options.out}, {megabytes:.1f} MB", *corpus.notes(), sep="\n")


def _write_drawn(options: argparse.Namespace) -> None:
    from conformance.case_folders import write_cases
    from conformance.check.named_readings import readings_named
    from conformance.ops import select_ops, status_of
    from conformance.subsets import Subsets
    from generators.drawing import draw_profile

    if not options.op:
        raise InputError("name the ops with --op, or ask for the fixed set of all ops with --corpus")
    seed, examples = options.seed or RunOptions.seed, options.examples or RunOptions.examples
    subsets = Subsets(select_ops(options.op), options.where or ())
    subsets.check()
    readings = readings_named(options.reading, subsets.ops)
    for op in subsets.ops:
        drawn = draw_profile("small", op, seed, examples, subsets.of(op)) if subsets.of(op) else ()
        count, undecided = write_cases(drawn, seed, readings, options.out)
        caveat = "" if status_of(op).status == "confirmed" else " (its oracle is unconfirmed)"
        print(f"{op}: {count} cases in {options.out}{caveat}")
        if undecided:
            print(
                f"  {undecided} of them have several right answers, so their tolerances are infinite. "
                "Judge those with `opconform replay --backend recorded`."
            )
    for note in subsets.notes():
        print(note)


def main(options: argparse.Namespace) -> int:
    (_write_corpus if options.corpus else _write_drawn)(options)
    return 0
