"""What a backend states that it supports, and what it states that it does not."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from backends.kinds import BackendSpec
from backends.process import Outcome
from generators.case import Case
from generators.conditions import Conditions, within
from generators.errors import InputError, nearest
from generators.schema import is_named, schemas
from generators.trait_values import check_condition
from generators.traits import ABSENT, traits

BROKEN_CLAIM = "refuses what it claims to support"


def _matching(pattern: str, ops: Iterable[str]) -> list[str]:
    return [op for op in ops if is_named(op, pattern)]


def check_claims(claims: Mapping[str, list[Conditions]], at: str) -> None:
    """A misspelt name would void a claim in silence."""
    for pattern, alternatives in claims.items():
        try:
            if not (ops := _matching(pattern, schemas())):
                raise InputError(f"no op matches{nearest(pattern, schemas())}")
            for condition in (condition for conditions in alternatives for condition in conditions):
                check_condition(ops, condition)
        except InputError as error:
            raise InputError(f"{at}claims.{pattern}: {error}") from None


def unclaimed_defaults(spec: BackendSpec) -> Iterator[str]:
    """An attribute that is left out has the trait `absent`, whatever its default."""
    for pattern, alternatives in spec.claims.items():
        stated = {name: one for op in _matching(pattern, schemas()) for name, one in schemas()[op].attributes.items()}
        for key, values in (condition for conditions in alternatives for condition in conditions):
            one = stated.get(key.removesuffix(".attribute"))
            if one and not one.required and ABSENT not in values and {str(one.default), "default"} & {*values}:
                cure = f'to claim them too, add "{ABSENT}" to the values of `{key}`'
                yield f"backends.{spec.name}.claims.{pattern} leaves out nodes that omit `{key}`; {cure}"


def is_claimed(spec: BackendSpec, case: Case) -> bool:
    claims = [one for pattern, some in spec.claims.items() if _matching(pattern, [case.op]) for one in some]
    return bool(claims) and within(claims, traits(case))


def as_stated(outcome: Outcome, spec: BackendSpec, case: Case) -> Outcome:
    """An error that the backend lists is a refusal. A refusal of a case that it claims is an error."""
    is_stated = any(re.search(one, outcome.message, re.IGNORECASE) for one in spec.refusals)
    if is_stated and outcome.status in ("error", "unsupported"):
        outcome = replace(outcome, status="unsupported", stated_refusal=True)
    if outcome.status != "unsupported":
        return outcome
    if is_claimed(spec, case):
        message = f"{BROKEN_CLAIM}: {outcome.message}"
        return replace(outcome, status="error", message=message, lacks_op=False, stated_refusal=True)
    # Later cases of the op may be claimed, so they must still be tried.
    return replace(outcome, lacks_op=False) if any(_matching(one, [case.op]) for one in spec.claims) else outcome
