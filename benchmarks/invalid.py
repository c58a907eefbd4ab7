"""Looks for rules of validity that are missing or wrong: `python -m benchmarks.invalid [--op NAME] [-v]`.

Each variant is a generated case with one thing changed, by means that know nothing of the rules. Where the rules let
it through, the formula must make sense of it, and ONNX Runtime must not reject it while it runs the original.
"""

import argparse
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from backends.oracle.driver.evaluation import evaluate
from backends.oracle.driver.validation import checked_evaluation, validate
from backends.process import Backend
from backends.specs import resolve
from conformance.check.describe import describe_node
from conformance.check.execute import model_of
from conformance.ops import select_ops
from conformance.options import add_options
from generators.case import Case
from generators.drawing import draw_cases
from generators.dtypes import Array, is_float
from generators.errors import InputError, Invalid

_HUGE = 2**30


def _other_values(value: Array) -> Iterator[tuple[str, Array]]:
    for axis, size in enumerate(value.shape):
        for how, length in (("longer", size + 1), ("shorter", size - 1), ("1", 1)):
            if size and 0 < length != size:
                yield f"axis {axis - value.ndim} is {how}", value.take(range(length), axis, mode="wrap")
    yield "has another axis", np.stack([value, value])
    if value.ndim and len(value):
        yield "lacks its first axis", np.asarray(value[0], value.dtype)
    if value.size and value.dtype in (np.int32, np.int64):
        for number in (-_HUGE, -1, 0, int(value.max()) + 1, _HUGE):
            changed = value.copy()
            changed.flat[-1] = np.clip(number, -_HUGE, _HUGE)
            yield f"holds {number if abs(number) in (0, 1, _HUGE) else 'one more'}", changed
    if is_float(value.dtype):
        with np.errstate(over="ignore"):
            retyped = value.astype(np.float16 if value.dtype == np.float32 else np.float32)
        yield "has another type", retyped


def _other_attributes(value: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(value, int):
        yield from {"is -7": -7, "is 0": 0, "is one more": value + 1, "is huge": _HUGE}.items()
    elif isinstance(value, str):
        yield "is no known word", "other"
    elif isinstance(value, list) and value:
        yield from {"is longer": [*value, value[-1]], "is shorter": value[:-1]}.items()
        if isinstance(value[0], int):
            yield from ((f"holds {number}", [*value[:-1], number]) for number in (-7, 0, _HUGE))


def variants(case: Case) -> Iterator[tuple[str, Case]]:
    for position, given in enumerate(case.inputs):
        name = case.schema.input_name(position)
        changes: list[tuple[str, Any]] = [("is absent", None)] if case.schema.input_slot(position).optional else []
        for how, value in (*_other_values(given.value), *changes) if given else ():
            other = None if value is None or not given else replace(given, value=value, symbolic_axes=())
            yield (
                f"`{name}` {how}",
                replace(case, inputs=(*case.inputs[:position], other, *case.inputs[position + 1 :])),
            )
    for name, stated in case.schema.attributes.items():
        for how, value in _other_attributes(case.attributes.get(name, stated.default)):
            yield f"`{name}` {how}", replace(case, attributes={**case.attributes, name: value})


def standing(variant: Case, referee: Backend | None) -> tuple[str, str]:
    """`invalid`, `refused` (too large, say), `valid`, `stumbles` or `rejected`, and the message."""
    try:
        expected = checked_evaluation(variant)
    except Invalid as error:
        return "invalid", str(error)
    except InputError as error:
        return "stumbles" if error.__cause__ or "ran out of memory" in str(error) else "refused", str(error)
    outcome = referee.run(model_of(variant, expected), [variant.feeds()]) if referee else None
    return ("rejected", outcome.message) if outcome and outcome.status not in ("ran", "unsupported") else ("valid", "")


def survey(op: str, seed: int, examples: int, ort: Backend | None) -> Iterator[tuple[str, str, str, Case]]:
    """The change, the standing, the message and the case, for the variants of each generated case."""
    for _, case in draw_cases(op, seed, examples):
        validate(case)
        runs = ort and ort.run(model_of(case, evaluate(case)), [case.feeds()]).status == "ran"
        for change, variant in variants(case):
            yield change, *standing(variant, ort if runs else None), variant


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add_options(parser.add_argument, "--op", "--seed", "--examples")
    parser.add_argument("-v", action="store_true", help="also list the changes that leave a case valid")
    options = parser.parse_args()
    totals: Counter[str] = Counter()
    with Backend(resolve("ort"), 5) as ort:
        for op in select_ops(options.op):
            seen: dict[tuple[str, str], list[tuple[str, Case]]] = {}
            valid: set[str] = set()
            for change, found, message, variant in survey(op, options.seed, options.examples, ort):
                totals[found] += 1
                valid |= {change} if found == "valid" else set()
                if found in ("stumbles", "rejected"):
                    seen.setdefault((found, change), []).append((message, variant))
            for (found, change), [(message, variant), *more] in sorted(seen.items(), key=lambda pair: pair[0]):
                print(f"{op}, {found} x{1 + len(more)}: {change}: {message[:160]}\n    {describe_node(variant)}")
            if options.v:
                print(f"{op} can stay valid if: {'; '.join(sorted(valid))}")
    print(dict(totals))


if __name__ == "__main__":
    main()
