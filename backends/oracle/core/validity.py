"""What an op's rules of validity are written with.

A formula takes its inputs for valid, so a case from elsewhere meets these rules first. They say what the schema
and common sense demand, and not what one kernel happens to lack.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from functools import cache
from types import CodeType
from typing import Any, TypeAlias

import numpy as np

from generators.case import Case
from generators.dtypes import Array, is_float
from generators.errors import InputError, Invalid
from generators.registry import Table
from generators.schema import schemas

Rules: TypeAlias = Callable[["Validity"], None]

# It holds those of the modules that have been imported so far. `driver.catalog.VALIDITY` has them all.
DEFINED_RULES: Table[Rules] = Table("the oracle's rules of validity")
MOST_KEYS, MOST_SCORES = 1 << 20, 1 << 32
_BYTES_PER_INPUT, _BYTES_PER_RESULT = 16, 96  # for each element, with the temporaries of a step
_FUNCTIONS = {"ceil": math.ceil, "prod": math.prod, "len": len, "sum": sum, "min": min, "max": max, "abs": abs}


def validity_of(*ops: str) -> Callable[[Rules], Rules]:
    def register(function: Rules) -> Rules:
        for op in ops:
            DEFINED_RULES.add(op, function)
        return function

    return register


@cache
def _compiled(expression: str) -> CodeType:
    return compile(expression.strip(), "<rule>", "eval")


@cache
def _defaults(op: str, formula: Callable[..., Any]) -> dict[str, Any]:
    """The schema's, or the formula's where only the schema's text states one."""
    parameters = inspect.signature(formula).parameters
    own = {name: one.default for name, one in parameters.items() if one.default is not one.empty}
    return {
        name: own.get(name) if one.default is None else one.default for name, one in schemas()[op].attributes.items()
    }


class Validity:
    """A node under test. Its attributes and the sizes that rules have named are Python attributes: `node.hidden`.

    A rule about an absent input or attribute holds. Expressions are Python, over those names.
    """

    def __init__(self, case: Case, formula: Callable[..., Any]) -> None:
        self.case = case
        self._names: dict[str, Any] = {**_defaults(case.op, formula), **case.attributes}
        floats = (given.value.size for given in case.inputs if given and is_float(given.value.dtype))
        self.bytes = _BYTES_PER_INPUT * sum(floats)

    def __getattr__(self, name: str) -> Any:
        try:
            return self._names[name]
        except KeyError:
            raise AttributeError(name) from None

    def __getitem__(self, name: str) -> Array:
        return self.case[name]

    def has(self, name: str) -> bool:
        return self.case.value(name) is not None

    def wants(self, output: str) -> bool:
        return any(slot.name == output and name for slot, name in zip(self.case.schema.outputs, self.case.outputs))

    def let(self, **sizes: Any) -> None:
        self._names |= sizes

    def check(self, holds: Any, rule: str) -> None:
        """For a rule that no other method can state."""
        if not holds:
            raise Invalid(rule)

    def require(self, *conditions: str) -> None:
        """Such as `hidden % num_heads == 0`."""
        for condition in conditions:
            if not self._value(condition, self._names):
                raise Invalid(f"{condition} must hold{self._legend([condition])}")

    def shape(self, name: str, *forms: str) -> int | None:
        """The input has one of these shapes. Returns which, or None if the input is absent.

        A form is such as `batch, 3 * hidden`, and the empty one is a scalar. A name that is new takes the size
        that it meets, `_` is any size, `batch | 1` is either, and one `*name` or `...` takes any number of axes.
        """
        if not self.has(name):
            return None
        for number, form in enumerate(forms):
            if (names := self._fitted(form, self[name].shape)) is not None:
                self._names = names
                return number
        parts = [part.strip(" *") for form in forms for part in form.split(",") if part.strip(" .")]
        wanted = " or ".join(f"[{form}]" for form in forms)
        raise Invalid(f"`{name}` must have the shape {wanted}, not {list(self[name].shape)}{self._legend(parts)}")

    def scalar(self, *names: str) -> None:
        """Models write a scalar with the shape [] or [1]."""
        for name in names:
            self.shape(name, "", "1")

    def broadcasts(self, name: str, shape: Sequence[int]) -> None:
        """To `shape`, and without enlarging it."""
        own = self[name].shape if self.has(name) else ()
        fits = len(own) <= len(shape) and all(size in (1, full) for size, full in zip(own[::-1], tuple(shape)[::-1]))
        self.check(fits, f"`{name}` must broadcast to {list(shape)}, and has the shape {list(own)}")

    def broadcast(self, what: str, *shapes: Sequence[int]) -> tuple[int, ...]:
        """The shape that these give together."""
        try:
            return np.broadcast_shapes(*shapes)
        except ValueError:
            raise Invalid(
                f"{what} must broadcast together, and are {' and '.join(str(list(s)) for s in shapes)}"
            ) from None

    def within(self, name: str, low: Any = -math.inf, high: Any = math.inf, where: Any = True) -> None:
        """Each element of an input lies from `low` to `high`, both included. All three may be arrays."""
        if self.has(name):
            values, low, high, where = np.broadcast_arrays(self[name].astype(np.float64), low, high, where)
            for at in map(tuple, np.argwhere(where & ~((low <= values) & (values <= high)))[:1]):
                raise Invalid(f"`{name}` must lie from {low[at]:.10g} to {high[at]:.10g}, and holds {values[at]:.10g}")

    def one_of(self, attribute: str, *options: Any) -> None:
        value = self._names[attribute]
        self.check(value is None or value in options, f"`{attribute}` must be one of {list(options)}, not {value!r}")

    def at_least(self, low: float, *attributes: str) -> None:
        """Of a list, each element."""
        for attribute in attributes:
            value = self._names[attribute]
            holds = value is None or np.all(np.asarray(value) >= low)
            self.check(holds, f"`{attribute}` must be at least {low}, not {value}")

    def axis(self, attribute: str, rank: int) -> int:
        """Returns it counted from the front."""
        axis: int = self._names[attribute]
        self.check(-rank <= axis < rank, f"`{attribute}` must be one of {rank} axes, not {axis}")
        return axis % rank

    def together(self, *names: str) -> None:
        listed = ", ".join(f"`{name}`" for name in names)
        self.check(len(set(map(self.has, names))) == 1, f"{listed} must be given together or not at all")

    def computes(self, *sizes: int) -> None:
        """The formula holds a result of this shape, which can be far larger than its inputs."""
        self.bytes += _BYTES_PER_RESULT * math.prod(map(int, sizes))

    def attends(self, *sizes: int) -> None:
        """The formula goes through scores of this shape a part at a time, which takes time rather than memory."""
        if sizes[-1] > MOST_KEYS or math.prod(map(int, sizes)) > MOST_SCORES:
            limits = f"{MOST_KEYS:,} keys and {MOST_SCORES:,} scores"
            scores = f"its scores have the shape {list(map(int, sizes))}"
            raise InputError(f"the case is too large to judge: {scores}, and the limits are {limits}")
        if self.wants("qk") or self.wants("output_qk"):
            self.computes(*sizes)

    def _value(self, expression: str, names: dict[str, Any]) -> Any:
        return eval(_compiled(expression), {"__builtins__": _FUNCTIONS}, names)  # a rule's own text, never a user's

    def _fitted(self, form: str, shape: tuple[int, ...]) -> dict[str, Any] | None:
        """The names so far with the form's new ones, if it fits."""
        parts, names = [part.strip() for part in form.split(",") if part], dict(self._names)
        sizes: list[Any] = list(shape)
        for n, part in enumerate(parts):
            if part[0] in "*." and len(shape) >= len(parts) - 1:
                end = n + len(shape) - len(parts) + 1
                sizes[n:end] = [shape[n:end]]
        if len(sizes) != len(parts):
            return None
        pairs = [(part.lstrip("*"), size) for part, size in zip(parts, sizes) if part not in ("_", "...")]
        for part, size in pairs:
            if part.isidentifier() and names.get(part) is None:
                names[part] = size
        fits = all(any(self._value(one, names) == size for one in part.split("|")) for part, size in pairs)
        return names if fits else None

    def _legend(self, expressions: Sequence[str]) -> str:
        used = dict.fromkeys(name for text in expressions for name in _compiled(text).co_names)
        known = [f"{name}={self._names[name]}" for name in used if self._names.get(name) is not None]
        return f", with {', '.join(known)}" if known else ""
