"""Values for the inputs that a user did not give, guessed from their names and from the nodes that read them."""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx

from conformance.model_file import nodes_within
from conformance.models.input_sizes import Sizes, declared_dtype
from generators.dtypes import Array, is_float

_SMALL_VOCABULARY = 100
_SAMPLE_RATE = 16_000
_MASKED_SCORE = -10_000.0  # BERT's, which every 16-bit float can hold
_PIPER_SCALES = (0.667, 1.0, 0.8)  # a Piper voice's `noise_scale`, `length_scale` and `noise_w`
_LENGTH = re.compile(r"len(gth)?s?(?![a-z])|mask_index")
_POSITIVE = re.compile(r"scale|speed|temperature|sigma|std|variance")
_KEEP_VALUES = ("Cast", "Expand", "Flatten", "Identity", "Reshape", "Slice", "Squeeze", "Tile", "Unsqueeze")


@dataclass(frozen=True)
class Maker:
    """Makes up the values of one input set: token ids, masks, lengths, counting positions and normal floats."""

    graph: onnx.GraphProto
    sizes: Sizes
    seed: int
    given: Mapping[str, Array]
    varied: bool = False  # other draws, and mixed token types
    padded: bool = False

    def value(self, info: onnx.ValueInfoProto) -> Array:
        name, shape, dtype = info.name.lower(), self.sizes.shape(info), declared_dtype(info)
        entropy = [abs(self.seed), *info.name.encode()]
        rng = np.random.default_rng([*entropy, 1] if self.varied else entropy)
        if dtype.kind == "O":
            return np.full(shape, "jumps over the lazy dog" if self.varied else "the quick brown fox", object)
        if self.holds_lengths(info):
            values = self._lengths(name, shape)
        elif "mask" in name:
            values = self._mask(info, shape)
        elif is_float(dtype):
            values = self._floats(name, shape, rng)
        else:
            values = self._integers(info, shape, rng)
        return np.asarray(values).astype(dtype, order="C")

    def holds_lengths(self, info: onnx.ValueInfoProto) -> bool:
        is_column = math.prod(self.sizes.shape(info)[1:]) == 1
        return declared_dtype(info).kind in "iu" and is_column and bool(_LENGTH.search(info.name.lower()))

    def _padding(self, rows: int) -> Array:
        """How many tokens at the end of each row are padding. Of several rows the first is full, and none is empty."""
        for name, mask in self.given.items():
            if name.endswith("attention_mask") and mask.shape == (rows, self.sizes.past + self.sizes.new):
                return np.asarray((mask == 0).sum(axis=1) if mask.dtype.kind in "iub" else np.zeros(rows, int))
        if not self.padded or self.sizes.new < 2:
            return np.zeros(rows, int)
        padding = 1 + (self.sizes.new // 4 + np.arange(rows)) % (self.sizes.new - 1)
        if rows > 1:
            padding[0] = 0
        return padding

    def _lengths(self, name: str, shape: list[int]) -> Array:
        if "past" in name:
            return np.full(shape, self.sizes.past)
        lengths = np.full(shape, self.sizes.past + self.sizes.new)
        if shape and not re.search(r"total|max|min", name):
            lengths -= self._padding(shape[0]).reshape(shape)
        return lengths - 1 if "seqlens_k" in name else lengths

    def _mask(self, info: onnx.ValueInfoProto, shape: list[int]) -> Array:
        """A mask that keeps the tokens and hides the padding. Its first axis is the batch, and its last the keys."""
        kept = np.ones(shape, bool)
        if self.padded and shape and kept.size:
            rows = shape[0] if len(shape) > 1 else 1
            ends = np.maximum(shape[-1] - self._padding(rows), 1)
            kept &= np.arange(shape[-1]) < ends.reshape([rows] + [1] * (len(shape) - 1))
        if is_float(declared_dtype(info)) and self._is_added(info.name):
            return np.where(kept, np.float32(0), np.float32(_MASKED_SCORE))
        if "key_padding_mask" in info.name and not any("Attention" in n.op_type for n, _ in self._readers(info.name)):
            return ~kept  # PyTorch marks the padding, whereas the attention ops mark the tokens
        return kept

    def _is_added(self, name: str) -> bool:
        """Whether a mask of floats goes straight into the scores, and not first into a product or `1 - mask`."""
        ops = {node.op_type for node, _ in self._readers(name)}
        return any(op in ("Add", "Sum") or "Attention" in op for op in ops) and not ops & {"Sub", "Mul"}

    def _floats(self, name: str, shape: list[int], rng: np.random.Generator) -> Array:
        if name == "scales" and shape == [len(_PIPER_SCALES)]:
            return np.array(_PIPER_SCALES)
        if math.prod(shape) == 1:  # a lone number is a speed, a scale or a time step
            return np.ones(shape)
        if _POSITIVE.search(name):
            return rng.uniform(0.5, 1.5, shape)
        return rng.standard_normal(shape, np.float32)

    def _integers(self, info: onnx.ValueInfoProto, shape: list[int], rng: np.random.Generator) -> Array:
        name, past = info.name.lower(), self.sizes.past
        if "position" in name and shape:
            return np.broadcast_to(past + np.arange(shape[-1]), shape)
        if "use_cache" in name:  # a merged decoder's switch between its two branches
            return np.full(shape, past > 0)
        if "past" in name:
            return np.full(shape, past)
        if re.search(r"type|segment", name):
            if self.varied and shape and (self._table_rows(info.name) or 0) > 1:
                return np.broadcast_to(np.arange(shape[-1]) >= shape[-1] / 2, shape)
            return np.zeros(shape, int)
        if declared_dtype(info).kind == "b":
            return np.zeros(shape, bool)
        if re.fullmatch(r"sr|sampl(e|ing)_rate", name):
            return np.full(shape, _SAMPLE_RATE)
        if any(node.op_type in ("Div", "Mod") and position == 1 for node, position in self._readers(info.name)):
            return rng.integers(1, _SMALL_VOCABULARY, shape)
        return rng.integers(0, self._table_rows(info.name) or _SMALL_VOCABULARY, shape)

    @cached_property
    def _nodes(self) -> list[onnx.NodeProto]:
        return list(nodes_within(self.graph))

    def _readers(self, name: str) -> Iterator[tuple[onnx.NodeProto, int]]:
        """The nodes that read an input, also after a change of its shape or type, each with the operand's position."""
        names = {name}
        for node in self._nodes:
            for position, read in enumerate(node.input):
                if read in names and position == 0 and node.op_type in _KEEP_VALUES:
                    names.update(node.output)
                elif read in names:
                    yield node, position

    def _table_rows(self, name: str) -> int | None:
        """The rows of the smallest embedding table that an input indexes."""
        rows = {tensor.name: tensor.dims[0] for tensor in self.graph.initializer if tensor.dims}
        for node in self._nodes:
            if node.op_type in ("DequantizeLinear", "Cast", "Identity") and node.input and node.input[0] in rows:
                rows |= dict.fromkeys(node.output, rows[node.input[0]])
        tables = []
        for node, position in self._readers(name):
            is_by_row = not any(one.name in ("axis", "gather_axis") and one.i for one in node.attribute)
            if node.op_type.startswith("Gather") and position == 1 and is_by_row:
                tables.append(node.input[0])
            elif node.op_type.endswith("EmbedLayerNormalization") and position < 2:
                tables += node.input[2:3] if position == 0 else node.input[4:5]
        return min((rows[table] for table in tables if table in rows), default=None)
