"""Runs the subgraphs of a search op with onnx.reference, and carries their caches from step to step."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

import numpy as np
from onnx import GraphProto, helper

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, summation_error
from generators.dtypes import Array
from generators.errors import InputError

_OPSET = 17


@lru_cache(maxsize=8)
def _evaluator(serialized: bytes) -> Any:
    from onnx.reference import ReferenceEvaluator  # slow to import, and only these ops need it

    try:
        return ReferenceEvaluator(GraphProto.FromString(serialized), opsets={"": _OPSET})
    except (NotImplementedError, RuntimeError, KeyError) as error:
        reason = str(error).partition("\n")[0][:200]
        raise InputError(f"the oracle runs only subgraphs of standard ops: {reason}") from None


def _run(graph: GraphProto, known: Mapping[str, Array]) -> dict[str, Array]:
    """Feed the inputs by name. A cache that is not yet known is empty."""
    feeds, constants = {}, {tensor.name for tensor in graph.initializer}
    for info in graph.input:
        declared = info.type.tensor_type
        if info.name in known:
            feeds[info.name] = known[info.name]
        elif info.name.startswith("past_") and len(declared.shape.dim) >= 4:
            shape = [size.dim_value for size in declared.shape.dim]
            shape[-4], shape[-2] = len(known["input_ids"]), 0
            feeds[info.name] = np.zeros(shape, helper.tensor_dtype_to_np_dtype(declared.elem_type))
        elif info.name not in constants:
            raise InputError(f"the oracle cannot feed the subgraph's input `{info.name}`")
    values = _evaluator(graph.SerializeToString()).run(None, feeds)
    return {info.name.replace("present", "past", 1): value for info, value in zip(graph.output, values)}


class LanguageModel:
    """`sequences` has `beams` rows for each prompt, and `logits()` scores the token that follows each."""

    def __init__(
        self,
        input_ids: Array,
        attention_mask: Array | None,
        attributes: Mapping[str, Any],
        beams: int = 1,
        decoder_input_ids: Array | None = None,
    ) -> None:
        if not len(input_ids):
            raise InputError("the oracle cannot search without a prompt")
        self._decoder: GraphProto = attributes["decoder"]
        # Of each run of the decoder, for each row: (rows, layers, heads, frames)
        self.cross_qk: list[Array] = []
        outputs = self._decoder.output[1:] if attributes.get("decoder_output_cross_qk") else ()
        self._cross_qk_names = [info.name for info in outputs if not info.name.startswith("present")]
        self._vocabulary = attributes.get("vocab_size", -1)
        source, is_token = input_ids.repeat(beams, 0), input_ids.repeat(beams, 0) != attributes["pad_token_id"]
        if "encoder" not in attributes:
            self.sequences, self._next_graph = source, attributes.get("init_decoder", self._decoder)
            self._positions = is_token.sum(1, keepdims=True)
            mask = is_token if attention_mask is None else attention_mask.repeat(beams, 0)
            given = {"attention_mask": mask, "position_ids": (is_token.cumsum(1) - 1) * is_token, "input_ids": source}
            self._known = {name: value.astype(np.int32) for name, value in given.items()}
            return
        start = np.full((len(input_ids), 1), attributes.get("decoder_start_token_id", -1))
        self.sequences = (start if decoder_input_ids is None else decoder_input_ids).repeat(beams, 0).astype(np.int32)
        # Only padding on the left is masked: on the right the same token may end the text.
        mask = is_token.cumsum(1) > 0 if attention_mask is None else attention_mask.repeat(beams, 0)
        self._next_graph = encoder = attributes["encoder"]
        self._known = {encoder.input[0].name: source, "encoder_attention_mask": mask.astype(np.int32)}
        self._known |= {"decoder_input_ids": self.sequences, "input_ids": self.sequences}
        if encoder.output[0].name != "logits":  # it leaves the first tokens to the decoder
            self._known |= _run(encoder, self._known)
            self._next_graph = self._decoder

    def logits(self) -> Bounded:
        self._known |= _run(self._next_graph, self._known)
        if self._next_graph is self._decoder and self._cross_qk_names:
            self.cross_qk.append(np.stack([self._known.pop(name)[:, :, -1] for name in self._cross_qk_names], 1))
        self._next_graph = self._decoder
        logits = self._known.pop("logits")[:, -1, : self._vocabulary if self._vocabulary > 0 else None]
        # The subgraph's own rounding is not traced. It is allowed that of one sum over the row.
        largest = np.abs(logits).max(-1, keepdims=True, where=np.isfinite(logits), initial=0).astype(np.float64)
        return f.stored(Bounded(logits).widened(summation_error(logits.shape[-1])[0] * largest))

    def append(self, tokens: Array, parents: Array | None = None) -> None:
        """Each row continues that of its parent, which is itself by default."""
        rows = np.arange(len(tokens)) if parents is None else parents
        # GPT-2 stacks keys and values in front of the batch.
        self._known = {name: value.take(rows, int(value.ndim == 5)) for name, value in self._known.items()}
        self.cross_qk = [step[rows] for step in self.cross_qk]
        self._known["input_ids"] = tokens[:, None].astype(np.int32)
        self.sequences = np.concatenate([self.sequences[rows], self._known["input_ids"]], 1)
        if "position_ids" in self._known:
            self._known["position_ids"] = self._positions[rows].astype(np.int32)
            self._positions = self._positions[rows] + 1
            mask = self._known["attention_mask"]
            self._known["attention_mask"] = np.concatenate([mask, np.ones_like(mask[:, :1])], 1)
