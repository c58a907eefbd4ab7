"""What a pattern writes to. Its tensors have Python's operators, and each standard op is a method: `graph.Erf(x)`."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from onnx import TensorProto

from generators.choices import Choices, Option, Picker
from generators.dtypes import integer_range
from generators.graphs.sketch import Leaf, Node, Sketch
from generators.values import Shape

Operand: TypeAlias = "Tensor | float | None"

# Products of uint8 with larger int8 codes saturate on x86 without VNNI. That is a kernel's fault, and no fusion's.
WIDEST_CODE = 63


def _binary(op: str, reflected: bool = False) -> Callable[["Tensor", Operand], "Tensor"]:
    return lambda self, other: self.graph.add(op, *((other, self) if reflected else (self, other)))


@dataclass(frozen=True, eq=False)
class Tensor:
    graph: "GraphBuilder"
    name: str

    __add__, __sub__, __mul__, __truediv__ = _binary("Add"), _binary("Sub"), _binary("Mul"), _binary("Div")
    __radd__, __rsub__, __rmul__ = _binary("Add", True), _binary("Sub", True), _binary("Mul", True)
    __matmul__, __pow__ = _binary("MatMul"), _binary("Pow")


def middle_of(dtype: DTypeLike) -> int:
    return (sum(integer_range(np.dtype(dtype))) + 1) // 2


class GraphBuilder(Choices):
    """A pattern is written in float32 and one opset. Mutations bring all else."""

    opset, symbolic_axes = 17, 0

    def __init__(self, picker: Picker, seed: int, feature_rate: float = 1.0) -> None:
        super().__init__(picker, seed, feature_rate)
        self._nodes: list[Node] = []
        self._leaves: dict[str, Leaf] = {}
        self._labels: dict[str, str] = {}
        self._counts: Counter[str] = Counter()

    def form(self, name: str, *options: Option) -> Option:
        """One of the ways in which exporters write the pattern. It becomes a trait."""
        option = self.one_of(name, *options)
        self._labels[name] = ("no", "yes")[option] if isinstance(option, bool) else str(option)
        return option

    def flag(self, name: str) -> bool:
        return self.form(name, False, True)

    @cached_property
    def _one_size(self) -> int | None:
        """Where all axes have one size, taking one for another still gives a valid graph."""
        return self.usually(self._degree("one size for all"), None, 2, 3, 4, p=0.35)

    def dim(self, name: str, *sizes: int) -> int:
        return self._one_size or self.one_of(self._degree(name), *(sizes or (2, 3, 4, 1, 5, 8, 17)))

    def dims(self, name: str, *ranks: int) -> list[int]:
        """Leading axes, of which there are one of these numbers."""
        return [self.dim(f"{name} axis {axis}", 2, 1, 3, 4) for axis in range(self.form(f"{name} axes", *ranks))]

    def leaf(self, name: str, value: ArrayLike, dtype: DTypeLike = np.float32, **kind: Any) -> Tensor:
        self._leaves[name] = Leaf(np.asarray(value, dtype), **kind)
        return Tensor(self, name)

    def fed(self, name: str, shape: Shape, dtype: DTypeLike = np.float32) -> Tensor:
        return self.leaf(name, 1.5 * self.rng(name).standard_normal(shape), dtype, source="fed")

    def weight(self, name: str, shape: Shape, deviation: float = 0.5, mean: float = 0.0) -> Tensor:
        return self.leaf(name, mean + deviation * self.rng(name).standard_normal(shape))

    def positive(self, name: str, shape: Shape, typical: float) -> Tensor:
        return self.leaf(name, typical * self.rng(name).uniform(0.7, 1.4, shape))

    def codes(self, name: str, shape: Shape, dtype: DTypeLike, spread: int = WIDEST_CODE, **kind: Any) -> Tensor:
        values = middle_of(dtype) + self.rng(name).integers(-spread, spread + 1, shape)
        return self.leaf(name, values.clip(*integer_range(np.dtype(dtype))), dtype, **kind)

    def structure(self, name: str, value: ArrayLike, **kind: Any) -> Tensor:
        return self.leaf(name, value, np.int64, is_structure=True, **kind)

    def value_of(self, tensor: Tensor) -> Any:
        return self._leaves[tensor.name].value

    def add(self, op: str, *operands: Operand, outputs: int = 1, **attributes: Any) -> Tensor:
        """Returns the first output; `outputs_of` has the others."""
        self._counts[op] += 1
        label = op if self._counts[op] == 1 else f"{op}#{self._counts[op]}"
        name = label.lower().replace("#", "_")
        tensors = (
            self.leaf(f"{name}_c{n}", one) if isinstance(one, int | float) else one for n, one in enumerate(operands)
        )
        inputs = [one.name if one else "" for one in tensors]
        while not inputs[-1]:
            inputs.pop()
        stated = {key: value for key, value in attributes.items() if value is not None}
        self._nodes.append(
            Node(label, op, tuple(inputs), (name, *(f"{name}_out{n}" for n in range(1, outputs))), stated)
        )
        return Tensor(self, name)

    def outputs_of(self, first: Tensor) -> list[Tensor]:
        return [Tensor(self, name) for node in self._nodes if node.outputs[0] == first.name for name in node.outputs]

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[0].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    def finish(self, result: Tensor) -> Sketch:
        """Most patterns lie within a model, where their result goes on. Some are fused only then."""
        assert self._nodes[-1].outputs == (result.name,)
        if self.form("goes on", False, True, True):
            _ = self.Cast(result, to=TensorProto.INT32) if self._nodes[-1].op == "QuantizeLinear" else self.Neg(result)
        sketch = Sketch(tuple(self._nodes), self._leaves, ("y",), self.opset, self.symbolic_axes, labels=self._labels)
        return sketch.with_node(self._nodes[-1].label, outputs=("y",)).settled()
