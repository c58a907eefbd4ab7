"""Learns claims from a run: conditions that take in an op's passes, and none of the cases that the backend refused.

With such claims, an op that works today cannot turn into a refusal in silence. On another seed they can still take in a
combination that the runtime refuses.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import TypeAlias

from generators.conditions import within
from generators.steering import sample
from generators.trait_values import in_order
from generators.traits import ABSENT, Traits, is_relation

Claim: TypeAlias = dict[str, list[str]]  # each trait with the values of which it must have one

_SAMPLE = 100  # cases that show which other forms the op has
_MOST_VALUES = 8  # that a trait of form can have. A trait with more values, such as `K`, is a size.
_ASPECTS_OF_FORM = "", "attribute", "dtype", "slot", "source", "rank"


def _values(key: str, cases: Iterable[Traits]) -> set[str]:
    return {traits.get(key, ABSENT) for traits in cases}


def _inside(claim: Claim, cases: Iterable[Traits]) -> list[Traits]:
    conditions = [(key, tuple(values)) for key, values in claim.items()]
    return [traits for traits in cases if within([conditions], traits)]


def _keys(cases: Sequence[Traits]) -> list[str]:
    """The traits that a claim may name.

    `consumer` is left out, since a backend without it is judged without it. So are traits with an empty value, which a
    known-findings file cannot hold.
    """
    keys = dict.fromkeys(key for traits in cases for key in traits)
    return [key for key in keys if key != "consumer" and "" not in _values(key, cases)]


def _is_a_form(key: str, cases: Sequence[Traits]) -> bool:
    is_few = key.endswith("dtype") or len(_values(key, cases)) <= _MOST_VALUES
    return is_few and key.partition(".")[2] in _ASPECTS_OF_FORM and not is_relation(key)


def _forms_that_passed(passes: Sequence[Traits], others: Sequence[Traits], forms: Sequence[str]) -> Claim:
    """A claim that leaves out each form in which nothing passed, since another seed may draw it and be refused."""
    claim: Claim = {}
    for key in forms:
        if not _values(key, others) <= _values(key, passes):
            claim[key] = in_order(_values(key, passes))
            others = _inside(claim, others)
    return claim


def _around(seed: Traits, passes: Sequence[Traits], refused: Sequence[Traits], keys: Sequence[str]) -> Claim | None:
    """A claim on these `keys` that takes in the `seed`, as many other passes as it can, and no refused case.

    None if no such claim is found.
    """
    claim: Claim = {}

    def gain(condition: Claim) -> float:
        kept, left = len(_inside(condition, passes)), len(_inside(condition, refused))
        return kept * (len(refused) - left)

    def candidates() -> Iterator[Claim]:
        for key in keys:
            own = seed.get(key, ABSENT)
            yield {key: in_order({own} | (_values(key, passes) - _values(key, refused)))}

    while refused:
        best = max(candidates(), key=gain)  # among equals the first, which is the most telling
        if not gain(best):
            return None
        claim |= best
        passes, refused = _inside(best, passes), _inside(best, refused)
    return claim


def learn_claims(op: str, passes: Sequence[Traits], refused: Sequence[Traits]) -> list[Claim]:
    """Alternative claims that together take in the passes. A pass that no trait tells from a refusal is left out."""
    if not passes:
        return []
    others = [*refused, *(traits for _, traits in islice(sample(op), _SAMPLE))]
    keys = _keys([*passes, *others])
    forms = [key for key in keys if _is_a_form(key, [*passes, *others])]
    common = _forms_that_passed(passes, others, forms)
    # Sizes can tell any few cases apart by chance, so they are the last resort.
    from_coarse_to_fine = [key for key in forms if "." not in key], forms, keys
    claims, unclaimed, refused = [], list(passes), _inside(common, refused)
    while unclaimed:
        tries = (_around(unclaimed[0], unclaimed, refused, some) for some in from_coarse_to_fine)
        claim = next((one for one in tries if one is not None), None)
        taken = unclaimed[:1] if claim is None else _inside(claim, unclaimed)
        unclaimed = [traits for traits in unclaimed if traits not in taken]
        if claim is not None:
            claims.append(common | claim)
    return claims
