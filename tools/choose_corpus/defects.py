"""The defects that the corpus is chosen to catch, and whether a case does."""

from collections.abc import Iterable, Iterator, Sequence
from functools import cache, partial
from itertools import islice, permutations

import numpy as np

from backends.oracle.core.context import ignored
from backends.oracle.driver.evaluation import Evaluation
from benchmarks import mutants
from benchmarks.defects import (
    TWO_CONDITIONS,
    Defect,
    defects_of,
    first_row_for_all,
    outputs_of,
    switched,
    with_attribute,
    with_input,
)
from generators.case import Case
from generators.dtypes import Array, integer_range, is_integer
from generators.schema import schemas
from tools.choose_corpus.candidates import SEED, Candidate

_MUTANTS = 60
_TRIES, _TRIES_FOR_A_MUTANT = 200, 60  # cases that are tried; most mutants have no effect


@cache
def catches(one: Candidate, defect: Defect) -> bool | None:
    """Whether the case's flat tolerance catches the defect, or None if the defect does not come into play."""
    case = one.corpus_case
    try:
        got = defect.wrong(case.case, case.spec.evaluation)
    except Exception:  # a runtime would stop here too, so this is no wrong result to catch
        return False
    return None if got is None else case.reading_of(got) is None


def catchers(defect: Defect, pool: Iterable[Candidate]) -> Iterator[Candidate]:
    in_play = (one for one in pool if one.fit and catches(one, defect) is not None)
    tries = _TRIES_FOR_A_MUTANT if defect.kind == mutants.KIND else _TRIES
    return (one for one in islice(in_play, tries) if catches(one, defect))


@cache
def ignoring(part: str) -> Defect:
    return Defect("", ignored(part).text, switched(ignored(part)))


def _short_of(end: int, array: Array) -> Array | None:
    """The array with its small integer type's lowest (`end` 0) or highest (1) code moved one step inwards, or None."""
    if not is_integer(array.dtype) or array.dtype.itemsize > 2:
        return None
    code = integer_range(array.dtype)[end]
    return np.where(array == code, code + (-1 if end else 1), array).astype(array.dtype)


def _saturating_early(end: int, _: Case, spec: Evaluation) -> list[Array] | None:
    first, *rest = outputs_of(spec)
    return None if (changed := _short_of(end, first)) is None else [changed, *rest]


def _taken_for(value: object, other: object, given: object) -> object:
    return other if given == value else None


def _further(op: str, cases: Sequence[Case]) -> Iterator[Defect]:
    """Defects of kinds that the benchmark does not plant."""
    for name, stated in schemas()[op].attributes.items():
        values = sorted({case.attributes.get(name, "") for case in cases} - {""}) if stated.type == "STRING" else []
        for value, other in permutations(values, 2):
            yield Defect("", f"`{name}`: {value} is {other}", with_attribute(name, partial(_taken_for, value, other)))
    for position, slot in enumerate(one for one in schemas()[op].inputs if not one.variadic):
        if any((value := case.value(slot.name)) is not None and value.ndim > 1 for case in cases):
            yield Defect("", f"each row of `{slot.name}` is its first", with_input(slot.name, first_row_for_all))
        if position < 4 and "zero_point" not in slot.name and np.dtype(np.int8) in slot.dtypes:
            yield Defect("", f"`{slot.name}` lacks its lowest code", with_input(slot.name, partial(_short_of, 0)))
    if np.dtype(np.int8) in schemas()[op].outputs[0].dtypes:
        yield from (Defect("", f"saturates early at end {end}", partial(_saturating_early, end)) for end in (0, 1))


def all_defects(op: str, sample: Sequence[Evaluation]) -> list[Defect]:
    """An op's defects: planted ones, those of real runtimes that the oracle imitates, and mutants of its formula."""
    cases = [spec.asked.case for spec in sample if spec.asked.case]
    planted = [one for one in defects_of(op, sample, seed=None) if one.kind != TWO_CONDITIONS]  # pairs are goals
    diagnoses = dict.fromkeys(switch for spec in sample for switch in spec.asked.defects)
    imitated = (Defect("", one.text, switched(one)) for one in diagnoses if one.text not in {d.name for d in planted})
    return [*planted, *imitated, *_further(op, cases), *mutants.mutants_of(op, cases, SEED, _MUTANTS)]
