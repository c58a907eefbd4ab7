"""Finds the readings that a user names, as with `--reading`."""

from collections.abc import Sequence
from itertools import islice

from backends.oracle.core.context import Reading, Switch
from backends.oracle.driver.evaluation import evaluate
from conformance.check.readings import SPEC_READING
from conformance.rules import rule_of
from generators.case import Case
from generators.errors import InputError, nearest
from generators.ops import GENERATORS
from generators.recipes import build
from generators.steering import sample

_SAMPLE = 100  # cases that are drawn to find the readings that the ops' formulas offer


def _right_readings(case: Case) -> list[Reading]:
    """The readings that can be right for a case: the accepted ones, and the relaxed tolerances that can be granted."""
    asked, accepts = evaluate(case).asked, rule_of(case.op).accepts
    questions = (options for options in asked.readings if any(option in accepts for option in options))
    return [*(one for options in questions for one in options if one in accepts or one is options[0]), *asked.envelopes]


def readings_named(name: str | None, ops: Sequence[str], cases: Sequence[Case] = ()) -> frozenset[Switch]:
    """The readings in `name`, as `replay` prints them, with semicolons between several.

    Raises InputError unless each is a reading of one of the ops, and none excludes another.
    """
    wanted = {text.strip() for text in (name or "").split(";")} - {"", SPEC_READING}
    known: dict[str, Switch] = {one.text: one for op in ops for one in rule_of(op).accepts}
    drawn = (
        build(recipe)[1] for op in ops if op in GENERATORS for recipe, _ in islice(sample(op), _SAMPLE // len(ops) + 1)
    )
    for case in (one for some in (cases, drawn) for one in some):
        if wanted <= known.keys():
            break
        known |= {one.text: one for one in _right_readings(case)}
    for text in sorted(wanted - known.keys()):
        hint = nearest(text, known).replace("?", "? There are") or "; there are"
        subject = f"{ops[0]} has" if len(ops) == 1 else "the selected ops have"
        raise InputError(f"{subject} no reading {text!r}{hint} {', '.join(map(repr, [SPEC_READING, *known]))}")
    chosen = frozenset(known[text] for text in wanted)
    for case in (*cases, *(build(next(sample(op))[0])[1] for op in ops if op in GENERATORS)) if len(chosen) > 1 else ():
        for options in (options for options in evaluate(case).asked.readings if len(chosen & {*options}) > 1):
            raise InputError(
                f"the readings {' and '.join(repr(one.text) for one in options if one in chosen)} exclude each other"
            )
    return chosen
