"""Turns single steps of an offline optimiser off. The tools have options for only some of them."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple


class Steps(NamedTuple):
    """A method through which a tool takes some of its steps."""

    owner: type
    method: str
    name_of: Callable[[Any], str]  # from the object on which it is called; empty for a step that has to stay on
    skipped: Callable[..., Any] = lambda *arguments, **keywords: None  # stands in for the method


@contextmanager
def turned_off(all_steps: Collection[Steps], names: Collection[str]) -> Iterator[list[str]]:
    """Meanwhile the named steps do nothing. The list gains the name of each step when the tool first comes to it."""
    met: list[str] = []

    def guarded(steps: Steps, method: Callable[..., Any]) -> Callable[..., Any]:
        def call(self: Any, *arguments: Any, **keywords: Any) -> Any:
            name = steps.name_of(self)
            if name and name not in met:
                met.append(name)
            return (steps.skipped if name in names else method)(self, *arguments, **keywords)

        return call

    # Another release of the tool may lack a method. Its faults there are then laid to the optimiser as a whole.
    methods = {steps: vars(steps.owner)[steps.method] for steps in all_steps if steps.method in vars(steps.owner)}
    for steps, method in methods.items():
        setattr(steps.owner, steps.method, guarded(steps, method))
    try:
        yield met
    finally:
        for steps, method in methods.items():
            setattr(steps.owner, steps.method, method)
