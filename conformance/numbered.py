"""`Gelu:0:17` names case 17 of seed 0, counted from 0, wherever a command takes a case folder."""

import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from backends.oracle.core.evaluation import evaluate
from conformance.selection import select_ops
from conformance.trial import model_of
from generators.drawing import draw_cases, input_sets
from generators.folder import case_files
from reports.store import write_files


def _folder(name: Path, scratch: Path) -> Path:
    numbered = re.fullmatch(r"(\w+):(-?\d+):(\d+)", str(name))
    if not numbered or name.exists():
        return name
    (op,) = select_ops([numbered[1]])
    cases = input_sets(*next(draw_cases(op, int(numbered[2]), 1, start=int(numbered[3]))))
    specs = [evaluate(case) for case in cases]
    outputs = [[output.rounded() for output in spec.outputs] for spec in specs]
    write_files(scratch, case_files(model_of(cases[0], specs[0]), cases, outputs))
    return scratch


@contextmanager
def case_folders(names: Sequence[Path]) -> Iterator[list[Path]]:
    with tempfile.TemporaryDirectory() as scratch:
        yield [_folder(name, Path(scratch, str(position))) for position, name in enumerate(names)]
