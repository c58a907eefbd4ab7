"""Records made by hand, and the command both in this process and in one of its own."""

import os
import subprocess
import sys
from pathlib import Path

from conformance.cli import main
from reports.records import VERDICTS, BackendInfo, Cell, Finding, Run
from reports.store import write_run

ROOT = Path(__file__).parents[2]
SAMPLE = ROOT / "tests/samples/results-format-1.json"
HOSTILE = '=1+1 <img src=x onerror="document.title=1"></script> | [a](http://b.invalid) \x1b[2J\n# *x* {{ 7*7 }} \udc80'
ENVIRONMENT = {key: value for key, value in os.environ.items() if not key.startswith("PYTEST_")} | {
    "PYTHONPATH": str(ROOT)
}

# Gelu in float32. The variable PLANTED makes it wrong by a factor.
GELU_ADAPTER = """
import math, os
import numpy as np

def version():
    return os.environ.get("RELEASE", "1.0")

def load(model):
    def run(inputs):
        (x,) = inputs.values()
        if x.dtype != np.float32 or len(inputs) != 1:
            raise NotImplementedError("only float32")
        erfc = np.vectorize(math.erfc, otypes=[float])
        right = x.astype(float) / 2 * erfc(-x.astype(float) / math.sqrt(2))
        return [np.asarray(right * float(os.environ.get("PLANTED", 1)), np.float32)]
    return run
"""


def cell(verdicts="pppp", uses=None, op="Gelu", backend="ort", **fields):
    """`verdicts` has a letter for each case, as in the results."""
    uses = uses or [0.1 if letter == "p" else None for letter in verdicts]
    counts = {verdict: verdicts.replace("k", "m").count(verdict[0]) for verdict in VERDICTS}
    passes = [use for use in uses if use is not None]
    defaults = {"digest": "same", "readings": {"spec": len(passes)} if passes else {}, "family": "activations"}
    facts = {"known": verdicts.count("k"), "worst_use": max(passes, default=None), "uses": uses, "verdicts": verdicts}
    return Cell(op, backend, counts=counts, **facts | defaults | fields)


def finding(cause="`alpha` is ignored", known=None, op="Gelu", backend="ort", verdict="mismatch", **fields):
    return Finding(op, backend, verdict, cause, known, **{"case": f"cases/{op}-1", "count": 1} | fields)


def run(*parts, **fields):
    backends = {part.backend: BackendInfo(part.backend.partition("@")[0], "1.0") for part in parts}
    cells, findings = ([part for part in parts if isinstance(part, kind)] for kind in (Cell, Finding))
    return Run(**{"backends": backends, "cells": cells, "findings": findings} | fields)


def stored(folder, *parts, **fields):
    write_run(folder, run(*parts, **fields))
    return folder


def command(capsys, *arguments):
    """The exit status, and all that was printed."""
    status = main([str(argument) for argument in arguments])
    printed = capsys.readouterr()
    return status, printed.out + printed.err


def python(*arguments, cwd, **environment):
    words = [sys.executable, *map(str, arguments)]
    return subprocess.run(words, cwd=cwd, env=ENVIRONMENT | environment, capture_output=True, encoding="utf-8")


def opconform(*arguments, cwd, **environment):
    start = "import sys; from conformance.cli import main; sys.exit(main())"
    return python("-c", start, *arguments, cwd=cwd, **environment)
