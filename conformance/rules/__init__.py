"""Tolerance rules, one module per op family.

A rule holds no number: the bound comes from the op's formula. It says which readings are right, and why.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

from backends.oracle.core.context import Reading
from generators.registry import Registry

_DERIVED = "Each element's tolerance is the rounding error that the op's formula can gather on that input."


@dataclass(frozen=True)
class Rule:
    reason: str = ""  # what is particular to the op's bound
    accepts: Mapping[Reading, str] = field(default_factory=dict)  # besides the spec's own, each with why it is right
    gaps: Sequence[str] = ()  # where the spec is silent or contradicts itself, and what the suite does there
    random: bool = False  # the outputs may differ from run to run
    mostly_refused: str = ""  # why ONNX Runtime's CPU kernel cannot pass half of the generated models


_RULES: Registry[Rule] = Registry(__name__)


def rule(*ops: str, **fields: Any) -> None:
    """State the `Rule` of ops that need more than the default."""
    for op in ops:
        _RULES.add(op, Rule(**fields))


@cache
def rule_of(op: str) -> Rule:
    own = _RULES.get(op, Rule())
    return replace(own, reason=f"{_DERIVED} {own.reason}".strip())
