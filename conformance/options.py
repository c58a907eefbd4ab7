"""The run options, which `pytest conformance` and `opconform run` share. Cheap to import."""

import argparse
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

DEFAULT_BACKENDS = ("ort", "openvino")
AS_DEPLOYED = ("ort-default", "openvino-default")
MODEL_SECONDS = 300.0


@dataclass(frozen=True)
class RunOptions:
    op: list[str] | None = None
    backend: list[str] | None = None
    default_backend: list[str] | None = None  # in place of the suite's own defaults
    examples: int = 50
    seed: int = 0
    known: list[str] | None = None
    no_known: bool = False
    case_timeout: float = 30.0
    ops_config: str | None = None
    shard: tuple[int, int] | None = None
    strict: bool = False
    profile: str = "mixed"
    suite: str = "ops"
    no_shrink: bool = False
    keep_outputs: bool = False
    retry: list[str] | None = None  # case folders to judge besides the drawn cases
    where: list[str] | None = None
    like: str | None = None
    out: str = "opconform-out"
    fuzz_until: float | None = None  # the time at which `opconform fuzz` is to end

    @property
    def defaults(self) -> Sequence[str]:
        """The backends of a run that names none."""
        return self.default_backend or (AS_DEPLOYED if self.suite == "fusions" else DEFAULT_BACKENDS)

    @classmethod
    def of(cls, parsed: argparse.Namespace) -> Self:
        return cls(**{name: value for name, value in vars(parsed).items() if name in cls.__annotations__})


def positive_integer(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _above_zero(unit: str, text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number{unit} above 0")


seconds, minutes = partial(_above_zero, " of seconds"), partial(_above_zero, " of minutes")
above_zero = partial(_above_zero, "")


def shard(text: str) -> tuple[int, int]:
    index, _, count = text.partition("/")
    if not (index.isdecimal() and count.isdecimal() and 1 <= int(index) <= int(count)):
        raise argparse.ArgumentTypeError(f"{text!r} is not I/N with I from 1 to N, such as 2/4")
    return int(index), int(count)


OPTIONS: dict[str, dict[str, Any]] = {
    "--op": {
        "action": "append",
        "metavar": "NAME",
        "help": "an op's name or a glob, in any case, with or without com.microsoft::; repeatable (default: all)",
    },
    "--backend": {
        "action": "append",
        "metavar": "SPEC",
        "help": "a name from `opconform backends`, a release such as ort@1.26.0, or your adapter's file; "
        f"repeatable (default: {' and '.join(DEFAULT_BACKENDS)})",
    },
    "--examples": {
        "type": positive_integer,
        "default": RunOptions.examples,
        "metavar": "N",
        "help": f"how many different models each op gets on each backend (default: {RunOptions.examples})",
    },
    "--seed": {"type": int, "default": 0, "metavar": "N", "help": "the same seed gives the same cases (default: 0)"},
    "--out": {
        "default": RunOptions.out,
        "metavar": "DIR",
        "help": "the folder for the results, the report and the failing cases (default: opconform-out)",
    },
    "--known": {"action": "append", "metavar": "FILE", "help": "a file of your own known findings; repeatable"},
    "--no-known": {"action": "store_true", "help": "ignore all known findings, so that every fault is new"},
    "--case-timeout": {
        "type": seconds,
        "default": RunOptions.case_timeout,
        "metavar": "S",
        "help": "how many seconds one model may take; a case that is only too large is run smaller "
        f"(default: {RunOptions.case_timeout:g})",
    },
    "--ops-config": {
        "metavar": "FILE",
        "help": "the required_operators_and_types.config of a reduced build of ONNX Runtime. Only its ops and types "
        "run, and a missing kernel is a failure",
    },
    "--profile": {
        "choices": ("mixed", "small", "real", "full"),
        "default": RunOptions.profile,
        "help": "the models' sizes. small has only small ones, and real only nodes of published models. mixed, the "
        "default, is small with a few real ones. full has --examples small ones, and then every real node",
    },
    "--suite": {
        "choices": ("ops", "fusions"),
        "default": RunOptions.suite,
        "help": "ops, the default, tests single ops. fusions tests the graphs that optimisers fuse, "
        f"by default on {' and '.join(AS_DEPLOYED)}",
    },
    "--where": {
        "action": "append",
        "metavar": "TRAIT=VALUE",
        "help": "draw only cases with this trait, such as bits=4, dtype!=float16 or bits=4,8; repeatable. "
        "`opconform ops --traits NAME` lists an op's traits",
    },
    "--like": {
        "metavar": "MODEL",
        "help": "draw only nodes like the contrib nodes of this model, with other sizes and values",
    },
    "--no-shrink": {
        "action": "store_true",
        "help": "do not minimise failures, which is quicker but finds no triggers",
    },
    "--strict": {
        "action": "store_true",
        "help": "also exit 1 if a model was refused, inconclusive or run smaller, or if an op has only loose passes",
    },
    "--keep-outputs": {"action": "store_true", "help": argparse.SUPPRESS},  # for the nightly job
    "--retry": {"action": "append", "help": argparse.SUPPRESS},  # likewise
    "--default-backend": {"action": "append", "help": argparse.SUPPRESS},  # likewise
    "--shard": {
        "type": shard,
        "metavar": "I/N",
        "help": "run part I of N, counted from 1; `opconform merge` joins the parts",
    },
}


def add_options(add: Callable[..., object], *names: str, **overrides: Any) -> None:
    """Add the named run options, or all of them, through argparse's or pytest's function for that."""
    for name in names or OPTIONS:
        add(name, **OPTIONS[name] | overrides)


def _dimension(text: str) -> tuple[str, int]:
    name, _, size = text.rpartition("=")
    if not name or not size.isdecimal():
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=SIZE, such as sequence_length=128")
    return name, int(size)


def add_model_options(add: Callable[..., object], timeout: float | None = MODEL_SECONDS) -> None:
    """Add the options of the commands that run a user's model."""
    add(
        "--inputs",
        type=Path,
        action="append",
        metavar="PATH",
        help="an .npz file with inputs by name, a folder of such files, or a folder with test_data_set_N; "
        "repeatable. Inputs that you do not give are made up",
    )
    add(
        "--dim",
        type=_dimension,
        action="append",
        metavar="NAME=SIZE",
        help="the size of a symbolic axis in made-up inputs, such as batch=4; repeatable",
    )
    add_options(add, "--seed", help="the seed of the made-up inputs (default: 0)")
    add_options(
        add,
        "--case-timeout",
        default=timeout,
        help="how many seconds one run may take (default: 300 for a model, 30 for a case)",
    )


def as_arguments(options: argparse.Namespace) -> list[str]:
    """Turns parsed run options into a command line. Each has `=`, or pytest takes a path for a place to collect."""
    arguments = []
    for name in OPTIONS:
        value = getattr(options, name.removeprefix("--").replace("-", "_"), None)
        if isinstance(value, bool):
            arguments += [name] if value else []
        elif name == "--shard" and value:
            arguments.append(f"{name}={value[0]}/{value[1]}")
        elif value is not None:
            arguments += [f"{name}={one}" for one in (value if isinstance(value, list) else [value])]
    return arguments
