"""Asks `replay`, `audit` and `compare` whether each built-in witness is wrong, and counts where they disagree.

`python -m benchmarks.one_judge [--match GLOB] [--shard I/N] [--crosswise] [--optimize]`. The witnesses are those of
ONNX Runtime and OpenVINO, each on the backend that its known finding names. For a fusion, that backend has its
optimiser on.
"""

import argparse
import io
import json
import sys
import tempfile
from collections import Counter
from contextlib import redirect_stderr, redirect_stdout
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

from conformance import cli
from conformance.known.entries import KnownFinding
from conformance.known.load import load_known
from conformance.options import shard
from generators.folder import EARLIER, read_cases

_OTHER_RUNTIME = {
    "ort": "openvino",
    "ort-default": "openvino-default",
    "openvino": "ort",
    "openvino-default": "ort-default",
}
WRONG, RIGHT, DISAGREE = "All say wrong", "All say right", "They disagree"
UNJUDGED = "None says wrong, but it is refused or inconclusive"
BROKEN = "A command gives no verdict"


class Answer(NamedTuple):
    opinion: str  # WRONG, RIGHT, UNJUDGED or BROKEN
    text: str


class Ended(NamedTuple):
    status: int | None  # None after an exception
    printed: str
    complaint: str

    @property
    def verdict(self) -> str:
        """Of a command that prints JSON, for one backend."""
        rows = json.loads(self.printed or "[]") if self.status is not None else []
        return str(rows[0]["verdict"]) if rows else ""

    def __str__(self) -> str:
        ending = "exception" if self.status is None else f"exit status {self.status}"
        return " ".join(f"{ending} {self.complaint}".split())


def _run(*arguments: object) -> Ended:
    with redirect_stdout(io.StringIO()) as out, redirect_stderr(io.StringIO()) as err:
        try:
            status = cli.main([*map(str, arguments)])
        except Exception as error:  # a bug in one command must not end the count
            return Ended(None, "", repr(error))
    if status >= 128:  # the command took a signal that was meant for this benchmark
        sys.exit(status)
    return Ended(status, out.getvalue(), "".join(err.getvalue().splitlines()[-1:]) if status == 2 else "")


def _model_file(witness: Path, scratch: Path) -> Path:
    """`audit` and `compare` get a binary copy of a model that is stored in text form."""
    if (witness / "model.onnx").is_file():
        return witness / "model.onnx"
    (scratch / "model.onnx").write_bytes(read_cases(witness)[0].model or b"")
    return scratch / "model.onnx"


def answers(witness: Path, backend: str, *audit_options: str) -> dict[str, Answer]:
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        shared = _model_file(witness, scratch), "--inputs", witness, "--backend", backend, "--no-known"
        replay = _run("replay", witness, "--backend", backend, "--json")
        audit = _run("audit", *shared, *audit_options, "--out", scratch / "audit")
        compare = _run("compare", *shared, "--out", scratch / "compare", "--json")
    of_replay = WRONG if replay.status == 1 else {"pass": RIGHT, "": BROKEN}.get(replay.verdict, UNJUDGED)
    of_audit = {0: RIGHT, 1: WRONG, None: BROKEN}.get(audit.status, UNJUDGED)
    # An imprecise result has no fault in it, and neither has a clean refusal.
    of_compare = {"differs": WRONG, "agrees": RIGHT, "imprecise": RIGHT, "": BROKEN}
    if replay.verdict != "unsupported":
        of_compare["fails"] = WRONG
    return {
        "replay": Answer(of_replay, replay.verdict or str(replay)),
        "audit": Answer(of_audit, str(audit)),
        "compare": Answer(of_compare.get(compare.verdict, UNJUDGED), compare.verdict or str(compare)),
    }


def _outcome(given: dict[str, Answer]) -> str:
    opinions = {answer.opinion for answer in given.values()}
    if BROKEN in opinions:
        return BROKEN
    if WRONG in opinions:
        return WRONG if len(opinions) == 1 else DISAGREE
    return UNJUDGED if UNJUDGED in opinions else RIGHT


def _selected(options: argparse.Namespace) -> list[KnownFinding]:
    entries = [entry for entry in load_known() if entry.backend in _OTHER_RUNTIME]
    entries = [one for one in entries if any(fnmatchcase(name, options.match) for name in (one.id, _name(one)))]
    index, count = options.shard
    return entries[index - 1 :: count]


def _name(entry: KnownFinding) -> str:
    return f"{entry.backend}/{entry.witness.name}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--match", default="*", metavar="GLOB", help="on a finding's id, or on BACKEND/WITNESS, such as 'ort/Gelu*'")
    add("--shard", type=shard, default=(1, 1), metavar="I/N", help="take the I-th of N parts")
    add("--crosswise", action="store_true", help="run each witness on the other runtime, where it is mostly right")
    add("--optimize", action="store_true", help="audit the witnesses of fusions with --optimize")
    options = parser.parse_args()
    entries = _selected(options)
    if not entries:
        parser.error("no witness is selected")
    counts: dict[str, Counter[str]] = {}
    for entry in entries:
        if (entry.witness / EARLIER).is_dir():
            print(f"{_name(entry)} is left out: its fault needs earlier models, which only replay runs", flush=True)
            continue
        backend = _OTHER_RUNTIME[entry.backend] if options.crosswise else entry.backend
        audit_options = ["--optimize"] if options.optimize and entry.suite == "fusions" else []
        given = answers(entry.witness, backend, *audit_options)
        outcome = _outcome(given)
        counts.setdefault(f"{entry.backend}, {entry.suite} | {backend}", Counter())[outcome] += 1
        is_unjudged_by_one = outcome == UNJUDGED and given["replay"].opinion == RIGHT
        if outcome in (DISAGREE, BROKEN) or is_unjudged_by_one:
            said = "; ".join(f"{command}: {answer.text}" for command, answer in given.items())
            remark = " (the fault is intermittent)" if entry.intermittent else ""
            print(f"{_name(entry)} on {backend}{remark}: {said}", flush=True)
    total, columns = sum(counts.values(), Counter[str]()), (WRONG, RIGHT, UNJUDGED, DISAGREE, BROKEN)
    print(f"\n| Witnesses of | Run on | Witnesses | {' | '.join(columns)} |\n|---|---|--:|--:|--:|--:|--:|--:|")
    for name, row in (*sorted(counts.items()), ("all | ", total)):
        print(f"| {name} | {row.total()} | {' | '.join(str(row[column]) for column in columns)} |")
    return int(total[DISAGREE] + total[BROKEN] > 0)


if __name__ == "__main__":
    sys.exit(main())
