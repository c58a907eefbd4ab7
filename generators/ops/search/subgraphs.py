"""Tiny language models for the search ops to run.

The logits are sums of table rows: one for the last token, and one for each entry of the cache. So they tell whether
the right tokens, positions, masks and caches were fed. The tables hold multiples of 2⁻⁹, so the sums are exact.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import GraphProto, helper, numpy_helper

from generators.builder import NodeBuilder
from generators.dtypes import Array, DType

POSITIONS = 16
FEATURES = 2  # of each frame of audio
_INT32 = np.dtype(np.int32)
_FLOAT = helper.np_dtype_to_tensor_dtype(np.dtype(np.float32))


class _Graph:
    def __init__(self, name: str) -> None:
        self.proto = GraphProto(name=name)

    def input(self, name: str, dtype: DType, *shape: int | str) -> str:
        self.proto.input.append(helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape))
        return name

    def output(self, name: str, value: str, dtype: DType, *shape: int | str) -> None:
        element_type = helper.np_dtype_to_tensor_dtype(dtype)
        self.proto.node.append(helper.make_node("Cast", [value], [name], to=element_type))
        self.proto.output.append(helper.make_tensor_value_info(name, element_type, shape))

    def __call__(self, op: str, *inputs: str | Array | list[int], **attributes: Any) -> str:
        """Add a node. Inputs that are no names become initializers."""
        result = f"{self.proto.name}_{len(self.proto.node)}"
        names = [value if isinstance(value, str) else f"{result}_{n}" for n, value in enumerate(inputs)]
        for name, value in zip(names, inputs):
            if not isinstance(value, str):
                array = np.array(value, np.int64 if isinstance(value, list) else np.float32)
                self.proto.initializer.append(numpy_helper.from_array(array, name))
        self.proto.node.append(helper.make_node(op, names, [result], **attributes))
        return result

    def float(self, name: str) -> str:
        return self("Cast", name, to=_FLOAT)


@dataclass(frozen=True)
class LanguageModel:
    node: NodeBuilder
    dtype: DType
    bias: Array  # of each token's logit

    @property
    def vocabulary(self) -> int:
        return len(self.bias)

    def _table(self, name: str, reach: float, *rows: int) -> Array:
        table: Array = np.round(512 * self.node.rng(name).uniform(-reach, reach, (*rows, self.vocabulary))) / 512
        return table

    def _logits(self, g: _Graph, tokens: str, *terms: str, table: str = "bigrams") -> None:
        rows = g("Gather", self._table(table, 2, self.vocabulary) + self.bias, tokens)
        g.output("logits", g("Sum", rows, *terms), self.dtype, "batch", "tokens", self.vocabulary)

    def _cache_shape(self, length: str) -> tuple[int | str, ...]:
        return "batch", 1, length, self.vocabulary

    def decoder_only(self, name: str) -> GraphProto:
        """As GPT-2. Graphs of other names share the cache's tables, and differ in their logits."""
        g = _Graph(name)
        tokens, positions = (g.input(one, _INT32, "batch", "tokens") for one in ("input_ids", "position_ids"))
        mask = g("Unsqueeze", g.float(g.input("attention_mask", _INT32, "batch", "total")), [1, 2])
        past = g.float(g.input("past_0", self.dtype, 2, *self._cache_shape("past")))
        entries = g("Gather", self._table("cache", 0.5, 2, self.vocabulary), tokens, axis=1)
        present = g("Concat", past, g("Unsqueeze", entries, [2]), axis=3)
        context = g("ReduceSum", g("MatMul", mask, present), [0, 2], keepdims=0)
        self._logits(g, tokens, context, g("Gather", self._table("positions", 1, POSITIONS), positions), table=name)
        g.output("present_0", present, self.dtype, 2, *self._cache_shape("total"))
        return g.proto

    def _self_cache(self, g: _Graph, tokens: str) -> list[str]:
        tables = (self._table(kind, 0.5, self.vocabulary) for kind in ("key", "value"))
        return [g("Unsqueeze", g("Gather", table, tokens), [1]) for table in tables]

    def _context(self, g: _Graph, own: list[str], cross: list[str], mask: str | None) -> list[str]:
        if mask:
            weights = g("Unsqueeze", g.float(mask), [1, 3])
            cross = [g("Mul", cache, weights) for cache in cross]
        return [g("ReduceSum", cache, [2], keepdims=0) for cache in (*own, *cross)]

    def _present(self, g: _Graph, side: str, caches: list[str], length: str) -> None:
        for kind, cache in zip(("key", "value"), caches):
            g.output(f"present_{kind}_{side}_0", cache, self.dtype, *self._cache_shape(length))

    def encoder(self, audio: bool) -> GraphProto:
        """As T5, or with `audio` as Whisper. It also decodes the first tokens."""
        g, mask = _Graph("encoder"), None
        if audio:
            features = g.float(g.input("encoder_input_ids", self.dtype, "batch", FEATURES, "frames"))
            hidden = g("Einsum", features, self._table("audio", 0.25, FEATURES), equation="bft,fv->btv")
        else:
            source = g.input("encoder_input_ids", _INT32, "batch", "frames")
            hidden = g("Gather", self._table("source", 0.5, self.vocabulary), source)
            mask = g.input("encoder_attention_mask", _INT32, "batch", "frames")
        tokens = g.input("decoder_input_ids", _INT32, "batch", "tokens")
        own, cross = self._self_cache(g, tokens), [g("Unsqueeze", hidden, [1])] * 2
        self._logits(g, tokens, *self._context(g, own, cross, mask), table="first bigrams")
        g.output("encoder_hidden_states", hidden, self.dtype, "batch", "frames", self.vocabulary)
        self._present(g, "self", own, "tokens")
        self._present(g, "cross", cross, "frames")
        return g.proto

    def decoder(self, audio: bool, cross_qk: bool = False) -> GraphProto:
        g = _Graph("decoder")
        tokens = g.input("input_ids", _INT32, "batch", 1)
        mask = None if audio else g.input("encoder_attention_mask", _INT32, "batch", "frames")
        past, cross = (
            [
                g.float(g.input(f"past_{kind}_{side}_0", self.dtype, *self._cache_shape(side)))
                for kind in ("key", "value")
            ]
            for side in ("self", "cross")
        )
        own = [g("Concat", old, new, axis=2) for old, new in zip(past, self._self_cache(g, tokens))]
        self._logits(g, tokens, *self._context(g, own, cross, mask))
        self._present(g, "self", own, "total")
        if cross_qk:  # the query sums the cache, so it tells a row's beam; it is whole, so the products are exact
            query = g("Round", g("Mul", g("ReduceSum", own[0], [2]), np.array(4)))
            products = g("MatMul", query, g("Transpose", cross[0], perm=[0, 1, 3, 2]))
            g.output("output_cross_qk_0", products, self.dtype, "batch", 1, 1, "cross")
        return g.proto
