"""Which of the reported bugs of ONNX Runtime's optimiser the fusion suite finds, each on a release that has it.

`python -m benchmarks.fusion_bugs [--seed N] [--examples N] [--bugs FILE]`. The reports are in `fusion_bugs.toml`. A bug
counts unless its own small graph passes on that release. To save time, only the patterns that could show it are
drawn, with their variants. `fusion_bugs_held_out.toml` has bugs from which the generators have not learnt.
"""

import argparse
import tomllib
from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import helper

from backends.process import Backend
from backends.specs import resolve
from conformance.check.causes import Cause
from conformance.check.messages import without_particulars
from conformance.check.verdict import Checker
from generators.case import Case
from generators.conditions import from_table, within
from generators.drawing import draw_graphs
from generators.errors import InputError
from generators.graphs.patterns import PATTERNS
from generators.model import from_model
from generators.traits import traits

Bug = dict[str, Any]


def _own_case(bug: Bug) -> Case:
    """An axis such as N3 is symbolic, and has the size 3."""
    opsets = f'"": {bug.get("opset", 17)}, "com.microsoft": 1, "ai.onnx.ml": 4'
    model = onnx.parser.parse_model(f"<ir_version: 10, opset_import: [{opsets}]> {bug['graph']}")
    random, feeds = np.random.default_rng(0), {}
    for info in model.graph.input:
        declared = info.type.tensor_type
        dtype, shape = (
            helper.tensor_dtype_to_np_dtype(declared.elem_type),
            [dim.dim_value or int(dim.dim_param[1:] or 0) for dim in declared.shape.dim],
        )
        values = random.standard_normal(shape) if dtype.kind == "f" else random.integers(0, 50, shape)
        feeds[info.name] = np.asarray(values, dtype)
    return from_model(model, feeds)


def _words(error: Cause) -> list[str]:
    """The first of a message. Later ones often name a tensor."""
    return without_particulars(error.text).split()[:4]


def _is_alike(one: Cause, other: Cause) -> bool:
    """The same pass is to blame, and both give the same message, or both crash, or both give wrong outputs."""
    if one.by != other.by:
        return False
    if one.kind == other.kind == "error":
        return _words(one) == _words(other)
    return one.kind == other.kind or not (one.stage or other.stage)


def _first_to_show(bug: Bug, cause: Cause, checker: Checker, seed: int, examples: int) -> str:
    triggers = [tuple(from_table(table)) for table in bug["traits"]]
    variants = (op for op, pattern in PATTERNS.items() if pattern.variant_of in bug["patterns"])
    for op in dict.fromkeys((*bug["patterns"], *variants)):
        for recipe, case in draw_graphs(op, seed, examples):
            if within(triggers, traits(case)) and any(_is_alike(one, cause) for one in checker.check([case]).causes):
                return f"{op}:{seed}:{recipe.name}"
    return ""


def _outcome(bug: Bug, backend: Backend, seed: int, examples: int) -> tuple[str, str]:
    try:
        causes = Checker(backend).check([_own_case(bug)]).causes
    except InputError as error:
        return "missed", str(error)
    if not causes:
        return "not counted", "the release passes the bug's own graph"
    name = _first_to_show(bug, causes[0], Checker(backend), seed, examples)
    return ("found", f"`{name}`") if name else ("missed", str(causes[0]))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--examples", type=int, default=300)
    parser.add_argument("--bugs", type=Path, default=Path(__file__).with_suffix(".toml"), help="other reports")
    options = parser.parse_args()
    bugs, outcomes = tomllib.loads(options.bugs.read_text(encoding="utf-8"))["bug"], Counter[str]()
    print("| Report | Bug | Release | Outcome |\n|---|---|---|---|")
    for release, of_it in groupby(sorted(bugs, key=lambda bug: bug["release"]), key=lambda bug: bug["release"]):
        with Backend(resolve(f"ort-default@{release}"), 60) as backend:
            for bug in of_it:
                outcome, detail = _outcome(bug, backend, options.seed, options.examples)
                outcomes[outcome] += 1
                print(f"| {bug['report']} | {bug['title']} | {release} | {outcome}: {detail} |", flush=True)
    print(f"{outcomes['found']} of {outcomes['found'] + outcomes['missed']} found")


if __name__ == "__main__":
    main()
