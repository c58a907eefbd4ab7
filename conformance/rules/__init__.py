"""Tolerance rules, one module per op family.

A rule holds no number: the bound comes from the op's formula. It says which readings are right, and why.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from backends.oracle.core.evaluation import FLOAT16_ARITHMETIC
from generators.registry import Registry

_DERIVED = "Each element's allowance is the rounding error that the op's formula can gather on that input."
_ALWAYS_ACCEPTED = {
    FLOAT16_ARITHMETIC: "A float16 model may be computed in float16 throughout, as GPUs and Arm processors do.",
}


@dataclass(frozen=True)
class Rule:
    reason: str = _DERIVED
    accepts: Mapping[str, str] = field(default_factory=lambda: _ALWAYS_ACCEPTED)
    gaps: Sequence[str] = ()
    random: bool = False
    mostly_refused: str = ""


_RULES: Registry[Rule] = Registry(__name__)


def rule(
    *ops: str,
    reason: str = "",
    accepts: Mapping[str, str] | None = None,
    gaps: Sequence[str] = (),
    random: bool = False,
    mostly_refused: str = "",
) -> None:
    """State the rule of ops that need more than the default.

    reason:         what is particular to the op's bound.
    accepts:        the readings that pass besides the spec's own, each with the reason why it is right.
    gaps:           where the spec is silent or contradicts itself, and what the suite does there.
    random:         the outputs may differ from run to run.
    mostly_refused: why ONNX Runtime's CPU kernel cannot pass half of the generated models.
    """
    for op in ops:
        accepted = {**(accepts or {}), **_ALWAYS_ACCEPTED}
        _RULES.add(op, Rule(f"{_DERIVED} {reason}".strip(), accepted, gaps, random, mostly_refused))


def rule_of(op: str) -> Rule:
    return _RULES.get(op, Rule())
