"""The formulas, rules of validity, readings and diagnoses of all ops.

The modules of the op families define them as they are imported. The first look-up here imports all of those modules,
so that no list of ops is kept by hand. It leaves this package out, whose modules define none and import this one.
"""

from collections.abc import Iterable, Mapping
from functools import cache

from backends import oracle
from backends.oracle import driver
from backends.oracle.core.context import DEFINED_SWITCHES, Switch, ignored
from backends.oracle.core.formulas import DEFINED_FORMULAS
from backends.oracle.core.validity import DEFINED_RULES
from generators.registry import Registry, discover
from generators.schema import schemas

FORMULAS = Registry(oracle.__name__, DEFINED_FORMULAS, without=driver.__name__)
VALIDITY = Registry(oracle.__name__, DEFINED_RULES, without=driver.__name__)


@cache
def switches_by_text() -> Mapping[str, Switch]:
    discover(oracle.__name__, driver.__name__)
    for schema in schemas().values():
        for part in (*schema.attributes, *(slot.name for slot in schema.inputs)):
            ignored(part)
    return DEFINED_SWITCHES


def named(texts: Iterable[str]) -> list[Switch]:
    """Those that a user's file names."""
    return [switches_by_text()[text] for text in texts if text in switches_by_text()]
