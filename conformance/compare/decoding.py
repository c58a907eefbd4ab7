"""A decoder's steps after its prompt. All runs get the reference's tokens, and each keeps its own caches.

A decoder is a model that has `input_ids`, `logits`, and caches called `past` and `present`.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np
import onnx

from conformance.compare.right_outputs import RightOutputs
from generators.dtypes import Array
from generators.model import fed_inputs
from reports.records import Step

STEPS = 4  # further tokens that are decoded after the first input set


@dataclass(frozen=True)
class Decoder:
    logits: int  # the position of the output `logits`
    caches: dict[str, int]  # by the name of a `past` input, the position of the `present` output that feeds it

    @classmethod
    def of(cls, graph: onnx.GraphProto) -> Self | None:
        def stem(name: str) -> str:
            return re.sub(r"(past|present)(_key_values)?", "", name)

        inputs, outputs = [info.name for info in fed_inputs(graph)], [info.name for info in graph.output]
        presents = {stem(name): position for position, name in enumerate(outputs) if "present" in name}
        caches = {name: presents[stem(name)] for name in inputs if "past" in name and stem(name) in presents}
        return (
            cls(outputs.index("logits"), caches) if caches and "input_ids" in inputs and "logits" in outputs else None
        )

    @staticmethod
    def last_logits(logits: Array) -> Array:
        """The logits at the last position, with one row for each sequence of the batch."""
        return logits[:, -1] if logits.ndim == 3 else logits

    def with_own_caches(self, inputs: Mapping[str, Array], before: Sequence[Array]) -> dict[str, Array]:
        """A step's inputs as the worker feeds them.

        The caches are the backend's own outputs of the step `before`, where those have the right type and shape.
        """
        forms = {name: (inputs[name].dtype, inputs[name].shape) for name in self.caches}
        return dict(inputs) | {
            name: before[n] for name, n in self.caches.items() if (before[n].dtype, before[n].shape) == forms[name]
        }

    def next_inputs(self, inputs: Mapping[str, Array], outputs: Sequence[Array]) -> dict[str, Array]:
        """The inputs of the next step: the best token, the new caches, and masks and positions that are one further.

        A merged decoder returns its encoder's caches only once, and empty ones after that, so the old ones are kept.
        """
        following = dict(inputs) | {name: outputs[n] for name, n in self.caches.items() if outputs[n].size}
        for name, value in inputs.items():
            if name == "input_ids":
                following[name] = self.last_logits(outputs[self.logits]).argmax(-1)[:, None].astype(value.dtype)
            elif name in ("attention_mask", "decoder_attention_mask"):
                following[name] = np.concatenate([value, np.ones_like(value[..., :1])], -1)
            elif "position" in name and value.ndim:
                following[name] = value[..., -1:] + 1
            elif "use_cache" in name:
                following[name] = np.ones_like(value)
            elif re.search("seqlens_k|total.*len", name):
                following[name] = np.asarray(value + 1)
        return following

    def step(self, right: RightOutputs, got: Sequence[Array], error: float, tolerance: float) -> Step:
        """The token that the backend picks and the reference's, in the sequence where their logits are furthest apart.

        The two are a near tie if the reference's logits for them differ by at most `tolerance` times a typical logit.
        """
        wanted = self.last_logits(right.values[self.logits]).astype(np.float64)
        tokens = self.last_logits(got[self.logits]).astype(np.float64).argmax(-1)
        if (is_open := right.open[self.logits]) is not None:  # as at a padded position, where any token will do
            tokens = np.where(self.last_logits(is_open).any(-1), wanted.argmax(-1), tokens)
        margins = np.nan_to_num(wanted.max(-1) - wanted[np.arange(len(wanted)), tokens], posinf=1e9)
        row = int(margins.argmax())
        typical = np.sqrt(np.mean(np.square(wanted[row]), where=np.isfinite(wanted[row])))
        margin = float(margins[row])
        return Step(error, int(wanted[row].argmax()), int(tokens[row]), margin, bool(margin <= tolerance * typical))
