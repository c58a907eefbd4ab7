"""Finds the pass of a backend's optimiser that makes a graph fail, by turning passes off.

A failing graph first runs again with the optimiser off. If it is right then, the passes are bisected. The result says
what the graph became, which pass caused the failure, and which option works around it.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from backends.process import Outcome
from backends.worker_process import Optimiser, Request
from conformance.check.chance import TooRare, is_a_cure
from conformance.check.execute import Runner, end_alike
from generators.dtypes import Array

THE_OPTIMISER = "the optimiser"  # where no pass that can be turned off is to blame
_MOST_PASSES = 3  # that a workaround may turn off
_RIGHT = "pass", "inconclusive"

Rerun = Callable[..., tuple[str, Outcome]]


class Tuned:
    """A backend that loads each model with fixed options, such as with some of the optimiser's passes turned off."""

    def __init__(self, backend: Runner, how: Mapping[str, Any]) -> None:
        self._backend, self._how = backend, how
        self.spec, self.trades, self.restart = backend.spec, backend.trades, backend.restart

    @property
    def history(self) -> Sequence[Request]:
        return self._backend.history

    def run(self, model: bytes, input_sets: Sequence[dict[str, Array]], timeout: float = math.inf, **_: Any) -> Outcome:
        return self._backend.run(model, input_sets, timeout, **self._how)


@dataclass(frozen=True)
class Blame:
    by: str  # the pass, or THE_OPTIMISER; empty if the graph also fails unoptimised, or if no pass can be told
    words: str


def _culprit(passes: Sequence[str], off: Sequence[str], is_right: Callable[..., bool]) -> str:
    """The last pass of the shortest prefix of `passes` that gives the fault. Earlier passes may only prepare for it."""
    right, wrong = 0, len(passes)
    while wrong - right > 1:
        middle = (right + wrong) // 2
        right, wrong = (middle, wrong) if is_right(without=[*off, *passes[middle:]]) else (right, middle)
    return passes[right]


def _what_it_became(outcome: Outcome) -> list[str]:
    words = [f"it became {outcome.execution}" if outcome.execution else "", outcome.remark]
    if outcome.stand_in:
        words.append(f"the oracle evaluated the rewritten model in place of ONNX Runtime ({outcome.stand_in})")
    return [part for part in words if part]


def _way_around(optimiser: Optimiser, culprits: list[str]) -> list[str]:
    """The advice on which option turns the `culprits` off, or an empty list if they have no option."""
    if optimiser.switch:
        return [f"to work around it, set {optimiser.switch.format(culprits)}"]
    if all(name in optimiser.switches for name in culprits):
        switches = dict.fromkeys(optimiser.switches[name] for name in culprits)
        return [f"to work around it, turn off {' and '.join(switches)}"]
    return []


def blame(optimiser: Optimiser, outcome: Outcome, verdict: str, rerun: Rerun, comes_and_goes: bool = False) -> Blame:
    """Finds the pass that makes a graph fail.

    `rerun` gives the graph's verdict and outcome with the optimiser `off`, or `without` some passes. For a fault that
    `comes_and_goes`, a right run counts only if `is_a_cure` confirms it.
    """

    def rerun_beyond_chance(**how: Any) -> tuple[str, Outcome]:
        found = rerun(**how)
        if not how or found[0] not in _RIGHT:
            return found
        is_cured = is_a_cure(lambda: rerun(**how)[0] in _RIGHT, lambda: rerun()[0] in _RIGHT)
        return found if is_cured else (verdict, outcome)

    try:
        return _search(optimiser, outcome, verdict, rerun_beyond_chance if comes_and_goes else rerun)
    except TooRare:
        return Blame("", "")


def _search(optimiser: Optimiser, outcome: Outcome, verdict: str, rerun: Rerun) -> Blame:
    def verdict_of(**how: Any) -> str:
        return rerun(**how)[0]

    def first_culprit(bystanders: list[str]) -> str:
        """The pass to blame, found with the `bystanders` turned off.

        An offline optimiser's step can fail just because later steps are off. Such a step is a bystander if the graph
        still fails in the same way without it.
        """
        found = _culprit(optimiser.passes, bystanders, lambda **how: verdict_of(**how) != verdict)
        may_be_a_bystander = optimiser.is_offline and len(bystanders) < _MOST_PASSES
        if may_be_a_bystander and end_alike(rerun(without=[*bystanders, found])[1], outcome):
            return first_culprit([*bystanders, found])
        return found

    # A refusal is the optimiser's fault if the graph runs without it, even where a kernel then has a fault of its own.
    cured = (*_RIGHT, "mismatch") if verdict == "unsupported" else _RIGHT

    def is_right(**how: Any) -> bool:
        return verdict_of(**how) in cured

    plain, unoptimised = rerun(off=True)
    if plain not in cured:
        return Blame("", f"it {'is refused' if plain == 'unsupported' else 'fails too'} {optimiser.off}")
    if unoptimised.execution == outcome.execution and not end_alike(rerun()[1], outcome):
        return Blame("", "")  # the same nodes fail by chance, as in a race, so a search would end at any pass
    words = [f"it {'passes' if plain in _RIGHT else 'gives a wrong result'} {optimiser.off}", *_what_it_became(outcome)]
    if not optimiser.passes:
        return Blame(THE_OPTIMISER, "; ".join(words))
    if not is_right(without=optimiser.passes):
        return Blame(THE_OPTIMISER, "; ".join([*words, "no pass that can be turned off causes the failure"]))
    # An earlier pass may spoil the graph in another way. That pass is not to be blamed for this failure.
    culprits = [first_culprit([])]
    while not is_right(without=culprits):
        if len(culprits) == _MOST_PASSES:
            return Blame(culprits[0], "; ".join(words))
        culprits.append(_culprit(optimiser.passes, culprits, is_right))
    words += [f"{culprits[0]} causes the failure", *_way_around(optimiser, culprits)]
    return Blame(culprits[0], "; ".join(words))
