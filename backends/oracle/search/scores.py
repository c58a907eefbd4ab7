"""The penalties and bans that search ops apply to the next token's scores."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.decoding import repeating
from generators.dtypes import Array

_LATEST_FIRST_TIMESTAMP = 50


def log_sum_exp(x: Bounded) -> Bounded:
    top = Bounded(np.nan_to_num(x.value.max(-1, keepdims=True), neginf=0))
    return f.log(f.exp(x - top).sum(-1, keepdims=True)) + top


def log_softmax(x: Bounded) -> Bounded:
    shifted = x - Bounded(x.value.max(-1, keepdims=True))
    return shifted - log_sum_exp(shifted)


def may_be_equal(a: Bounded, b: Bounded) -> Array:
    near: Array = (a.value == b.value) | (np.abs(a.value - b.value) <= a.radius + b.radius)
    return near


@dataclass(frozen=True)
class Constraints:
    attributes: Mapping[str, Any]
    min_length: Array | None
    repetition_penalty: Bounded | None
    vocab_mask: Array | None
    prefix_vocab_mask: Array | None

    def apply(self, scores: Bounded, sequences: Array, step: int) -> Bounded:
        rows, banned = np.arange(len(sequences))[:, None], np.zeros(scores.shape, bool)
        if self.repetition_penalty is not None:
            seen, penalty = scores[rows, sequences], self.repetition_penalty.reshape(1)
            scores = scores.copy()
            scores[rows, sequences] = f.minimum(seen, 0) * penalty + f.maximum(seen, 0) / penalty
        for row, tokens in enumerate(sequences.tolist()):
            banned[row, repeating(tokens, self.attributes.get("no_repeat_ngram_size", 0))] = True
        if self.vocab_mask is not None:
            banned |= self.vocab_mask == 0
        if self.prefix_vocab_mask is not None and step == 0:
            banned |= self.prefix_vocab_mask.repeat(len(sequences) // len(self.prefix_vocab_mask), 0) == 0
        if self.min_length is not None and sequences.shape[1] < self.min_length.item():
            banned[:, self.attributes["eos_token_id"]] = True
        return f.where(banned, -np.inf, scores)


def _banned_by_timestamps(tokens: list[int], vocabulary: int, attributes: Mapping[str, Any]) -> Array:
    """Whisper's rules: timestamps come in pairs but for the first, and do not decrease."""

    def special(*names: str) -> list[int]:
        return [token for name in names if (token := attributes.get(f"{name}_token_id", -1)) >= 0]

    first, banned = attributes["beginning_timestamp_token_id"], np.zeros(vocabulary, bool)
    stamps = [position for position, token in enumerate(tokens) if token >= first]
    has_begun = bool(stamps) and stamps[0] < len(tokens) - 1
    banned[special("no_timestamps", "start_of_lm")] = True
    if has_begun:
        banned[special("decoder_start", "translate", "transcribe")] = True
    else:
        banned[first + _LATEST_FIRST_TIMESTAMP + 1 :] = True
    awaits_partner = has_begun and tokens[-1] >= first > tokens[-2]
    if awaits_partner:
        banned[: attributes["eos_token_id"]] = True
    elif tokens[-1] >= first:
        banned[first:] = True
    if stamps:
        banned[first : tokens[stamps[-1]] + (not awaits_partner)] = True
    return banned


def with_timestamp_rules(scores: Bounded, sequences: Array, attributes: Mapping[str, Any]) -> tuple[Bounded, Array]:
    """Also returns the rows in which it is a near tie whether a timestamp must come."""
    first, vocabulary = attributes["beginning_timestamp_token_id"], scores.shape[1]
    banned = np.array([_banned_by_timestamps(tokens, vocabulary, attributes) for tokens in sequences.tolist()])
    scores = f.where(banned, -np.inf, scores)
    any_timestamp, best_text = log_sum_exp(scores[:, first:]), scores[:, :first].max(-1, keepdims=True)
    banned = (any_timestamp.value > best_text.value) & (np.arange(vocabulary) < first)
    return f.where(banned, -np.inf, scores), may_be_equal(any_timestamp, best_text)[:, 0]
