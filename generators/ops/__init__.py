"""One module per op family. A generator is a function named after its op."""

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
