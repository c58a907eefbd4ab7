"""One module per op family. A generator is a function named after its op.

It draws a node on a `NodeBuilder`, and keeps to these rules:

- Give each choice a name, and put its simplest option first. Shrinking resets choices by name.
- Be valid by construction. Any option may be taken, whatever its weight.
- Keep most cases like the nodes of real models, or one refusal hides all that lies behind it.
- Take values only from `node` or `node.rng(name)`, so that a seed settles the case.
- Use `node.batch()` and `node.length()` for the sizes that real models leave symbolic.
- Call `node.may_be_infinite(...)` for the inputs in which the op's result is defined for infinities.
- In an op that has only 16-bit types, call `node.exact_values()`. Sums that do not round keep its bound sharp.
- If a fault depends on a relation that the general traits cannot express, add `@op_traits`.

A change that gives a seed other cases needs a new version of the suite.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias

from generators.builder import NodeBuilder
from generators.registry import Registry

Fill: TypeAlias = Callable[[NodeBuilder], None]


@dataclass(frozen=True)
class OpGenerator:
    fill: Fill
    family: str
    unreached: Mapping[str, str]  # the parts of the schema that it never reaches, each with the reason


GENERATORS: Registry[OpGenerator] = Registry(__name__)


def generator_except(unreached: Mapping[str, str]) -> Callable[[Fill], Fill]:
    """Register a generator that leaves out parts of its schema, such as `{"T=complex64": reason}`."""

    def register(fill: Fill) -> Fill:
        family = fill.__module__.removeprefix(f"{__name__}.").partition(".")[0].replace("_", " ")
        GENERATORS.add(fill.__name__, OpGenerator(fill, family, unreached))
        return fill

    return register


generator = generator_except({})

EXEMPT: Registry[str] = Registry(__name__)  # the ops that cannot be judged, each with the reason
