"""What a pattern writes to. Its tensors have Python's operators, and each standard op is a method: `graph.Erf(x)`."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto

from generators.choices import Choices, Option, Picker
from generators.dtypes import integer_range, is_float
from generators.graphs.sketch import Leaf, Node, Signature, Sketch, Symbols
from generators.graphs.validity import Known
from generators.values import Shape

Operand: TypeAlias = "Tensor | float | list[int] | np.int64 | None"

# Products of uint8 with larger int8 codes saturate on x86 without VNNI. That is a kernel's fault, and no fusion's.
WIDEST_CODE = 63
ONE_SIZE, GOES_ON = "one size for all", "goes on"  # choices that every pattern has


def _binary(op: str, reflected: bool = False) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda self, other: self.graph.add(op, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: "GraphBuilder"
    name: str

    __add__, __sub__, __mul__, __truediv__ = _binary("Add"), _binary("Sub"), _binary("Mul"), _binary("Div")
    __radd__, __rsub__, __rmul__ = _binary("Add", True), _binary("Sub", True), _binary("Mul", True)
    __matmul__, __pow__, __rtruediv__ = _binary("MatMul"), _binary("Pow"), _binary("Div", True)


def middle_of(dtype: DTypeLike) -> int:
    return (sum(integer_range(np.dtype(dtype))) + 1) // 2


def has_a_negative(dtype: np.dtype[Any]) -> bool:
    """Whether it is a float type that Neg takes, which float8 is not."""
    return is_float(dtype) and dtype.itemsize > 1


class GraphBuilder(Choices):
    """A pattern is written in float32 and one opset. Mutations bring all else."""

    opset, symbolic_axes = 17, 0
    symbols: Symbols = "by size"

    def __init__(self, picker: Picker, seed: int, feature_rate: float = 1.0) -> None:
        super().__init__(picker, seed, feature_rate)
        self._nodes: list[Node] = []
        self._leaves: dict[str, Leaf] = {}
        self._labels: dict[str, str] = {}
        self._counts: Counter[str] = Counter()
        self._outputs: list[str] = []
        self._is_surrounding = False
        self._fixed: dict[str, Any] = {}
        self.forms: dict[str, tuple[object, ...]] = {}  # the options of each
        self.sizes: dict[str, tuple[int, ...]] = {}  # likewise

    def form(self, name: str, *options: Option) -> Option:
        """One of the ways in which exporters write the pattern. It becomes a trait.

        Near misses start from the first option, so put first one that is fused. A second call gives the same one.
        """
        if name in self._fixed:
            self.note(name, self._fixed[name])
            return options[options.index(self._fixed[name])]
        if name in self.forms:
            return options[self._picks.get(name, 0)]
        option, self.forms[name] = self.one_of(name, *options), options
        self.note(name, option)
        return option

    def only(self, forms: Mapping[str, Any]) -> "GraphBuilder":
        """Fixes some forms, for a pattern that gives one form of another the near misses of a whole pattern."""
        self._fixed |= forms
        return self

    def note(self, name: str, fact: object) -> None:
        """Gives the graph a trait, such as one that follows from its sizes."""
        self._labels[name] = ("no", "yes")[fact] if isinstance(fact, bool) else str(fact)

    def flag(self, name: str) -> bool:
        return self.form(name, False, True)

    @cached_property
    def _one_size(self) -> int | None:
        """Where all axes have one size, taking one for another still gives a valid graph."""
        return self.usually(self._degree(ONE_SIZE), None, 2, 3, 4, p=0.35)

    def dim(self, name: str, *sizes: int) -> int:
        self.sizes[name] = sizes or (2, 3, 4, 1, 5, 8, 17)
        return self._one_size or self.one_of(self._degree(name), *self.sizes[name])

    def dims(self, name: str, *ranks: int) -> list[int]:
        """Leading axes, of which there are one of these numbers."""
        return [self.dim(f"{name} axis {axis}", 2, 1, 3, 4) for axis in range(self.form(f"{name} axes", *ranks))]

    def leaf(self, name: str, value: ArrayLike, dtype: DTypeLike = np.float32, **kind: Any) -> Tensor:
        self._leaves[name] = Leaf(np.asarray(value, dtype), **kind)
        return Tensor(self, name)

    def fed(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        return self.leaf(name, 1.5 * self.rng(name).standard_normal(shape), dtype, source="fed")

    def weight(
        self, name: str, shape: Shape, deviation: float = 0.5, mean: float = 0.0, dtype: DTypeLike = np.float32
    ) -> Tensor:
        return self.leaf(name, mean + deviation * self.rng(name).standard_normal(shape), dtype)

    def positive(self, name: str, shape: Shape, typical: float) -> Tensor:
        return self.leaf(name, typical * self.rng(name).uniform(0.7, 1.4, shape))

    def codes(self, name: str, shape: Shape, dtype: DTypeLike, spread: int = WIDEST_CODE, **kind: Any) -> Tensor:
        values = middle_of(dtype) + self.rng(name).integers(-spread, spread + 1, shape)
        return self.leaf(name, values.clip(*integer_range(np.dtype(dtype))), dtype, **kind)

    def structure(self, name: str, value: ArrayLike, **kind: Any) -> Tensor:
        return self.leaf(name, value, np.int64, is_structure=True, **kind)

    def value_of(self, tensor: Tensor) -> Any:
        return self._leaves[tensor.name].value

    def _operand(self, name: str, operand: Operand) -> Tensor | None:
        """A number is a float32 constant. A list, or a NumPy integer, is a shape or an index."""
        if isinstance(operand, list | np.int64):
            return self.structure(name, operand)
        return self.leaf(name, operand) if isinstance(operand, int | float) else operand

    def add(self, op: str, *operands: Operand, outputs: int = 1, **attributes: Any) -> Tensor:
        """Returns the first output; `outputs_of` has the others."""
        self._counts[op] += 1
        label = op if self._counts[op] == 1 else f"{op}#{self._counts[op]}"
        name = label.lower().replace("#", "_")
        tensors = (self._operand(f"{name}_c{n}", one) for n, one in enumerate(operands))
        inputs = [one.name if one else "" for one in tensors]
        while not inputs[-1]:
            inputs.pop()
        stated = {key: value for key, value in attributes.items() if value is not None}
        names = name, *(f"{name}_out{n}" for n in range(1, outputs))
        self._nodes.append(Node(label, op, tuple(inputs), names, stated, self._is_surrounding))
        return Tensor(self, name)

    def contrib(
        self, op: str, *operands: Tensor | None, shape: Shape, dtype: DTypeLike = np.float32, **attributes: Any
    ) -> Tensor:
        """A node that an earlier tool has fused, with a result of this shape and type. Mutations leave it alone."""
        before = self._sketch().settled().tensors
        result = self.add(op, *operands, **attributes)
        node = self._nodes.pop()
        given = tuple(before[name] if name else None for name in node.inputs)
        signature = Signature(given, Known(np.dtype(dtype), tuple(shape)))
        self._nodes.append(replace(node, op=f"com.microsoft.{op}", is_surrounding=True, signature=signature))
        return result

    def outputs_of(self, first: Tensor) -> list[Tensor]:
        return [Tensor(self, name) for node in self._nodes if node.outputs[0] == first.name for name in node.outputs]

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    @contextmanager
    def surroundings(self) -> Iterator[None]:
        """For nodes that a fusion only wants to see nearby, and that have a pattern of their own."""
        outer, self._is_surrounding = self._is_surrounding, True
        yield
        self._is_surrounding = outer

    def also_returns(self, *tensors: Tensor) -> None:
        """Makes these tensors outputs of the graph too, as a cache has to be."""
        self._outputs += [tensor.name for tensor in tensors]

    def _sketch(self) -> Sketch:
        outputs = self._nodes[-1].outputs[0], *self._outputs
        return Sketch(
            tuple(self._nodes), self._leaves, outputs, self.opset, self.symbolic_axes, self.symbols, labels=self._labels
        )

    def finish(self, result: Tensor) -> Sketch:
        """Most patterns lie within a model, where their result goes on. Some are fused only then."""
        assert self._nodes[-1].outputs[0] == result.name
        if self.form(GOES_ON, True, True, False):
            dtype = self._sketch().settled().tensors[result.name].dtype
            with self.surroundings():
                _ = self.Neg(result) if has_a_negative(dtype) else self.Cast(result, to=TensorProto.INT32)
        last = self._nodes.pop()
        self._nodes.append(replace(last, outputs=("y", *last.outputs[1:])))
        return self._sketch().settled()
