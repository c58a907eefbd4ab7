"""Searches that keep one sequence for each prompt. They follow the backend's choice wherever it is a right one."""

from collections.abc import Callable
from typing import Any

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded
from backends.oracle.core.context import Diagnosis, defect, observed, other_answers_if
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.search.model import LanguageModel
from backends.oracle.search.scores import Constraints, may_be_equal
from generators.dtypes import Array

# A token whose logit is this far below the best has odds of 1e-13, and is held never to be drawn.
_NEVER = 30.0
STOPS_WRITING = Diagnosis("leaves the output unwritten after all sequences have ended", leaves_unwritten=True)
PENALIZES_FIRST = Diagnosis("takes all presence penalties off the first score")


def _decode(
    model: LanguageModel, max_length: int, constraints: Constraints, right_tokens: Callable[[Bounded], Array]
) -> Output:
    eos, pad = (constraints.attributes[name] for name in ("eos_token_id", "pad_token_id"))
    batch, begun = model.sequences.shape
    theirs, rows, finished = observed("sequences", (batch, max_length)), np.arange(batch), np.zeros(batch, bool)
    stops_writing = defect(STOPS_WRITING)
    for step in range(max_length - begun):
        scores = constraints.apply(model.logits(), model.sequences, step)
        right = right_tokens(scores)
        other_answers_if((right.sum(-1) > 1)[~finished].any())
        tokens = np.where(right, scores.value, -np.inf).argmax(-1)
        if theirs is not None and theirs.dtype.kind == "i":
            chosen = theirs[:, begun + step].clip(0, right.shape[1] - 1)
            # The end of a sequence is written as padding.
            ends = right[:, eos] & (chosen == pad)
            ends &= ~right[:, pad] | (theirs[:, begun + step :] == pad).all(1) | stops_writing
            tokens = np.where(ends, eos, np.where(right[rows, chosen], chosen, tokens))
        finished |= tokens == eos
        model.append(np.where(finished, pad, tokens))
        if finished.all():
            break
    length = model.sequences.shape[1]
    sequences = np.pad(model.sequences, [(0, 0), (0, max_length - length)], constant_values=pad)
    return Output(sequences, open=stops_writing & (np.arange(max_length) >= length))


@formula
def GreedySearch(
    input_ids: Array,
    max_length: Array,
    min_length: Array | None,
    repetition_penalty: Bounded | None,
    vocab_mask: Array | None,
    prefix_vocab_mask: Array | None,
    attention_mask: Array | None,
    **attributes: Any,
) -> Output:
    return _decode(
        LanguageModel(input_ids, attention_mask, attributes),
        max_length.item(),
        Constraints(attributes, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask),
        lambda scores: may_be_equal(scores, scores.max(-1, keepdims=True)),
    )


def _nucleus(scores: Bounded, top_p: float, least: int) -> tuple[Array, Array]:
    """The tokens that are surely kept, and those that may be."""
    (low, _, high), probabilities = scores.ends(), f.softmax(scores)
    others = ~np.eye(scores.shape[1], dtype=bool)

    def kept(ahead: Array, side: int) -> Array:
        """`ahead[b, i, j]` says that token j comes before token i."""
        mass = (probabilities[:, None] * ahead).sum(-1)
        # Kernels may add up from the other end, and compare with 1 - top_p.
        slack = mass.radius + probabilities.sum(-1, keepdims=True).radius
        within: Array = (mass.value + side * slack < top_p) | (ahead.sum(-1) < least) | (top_p >= 1)
        return within

    return kept((high[:, None] >= low[..., None]) & others, 1), kept(low[:, None] > high[..., None], -1)


@formula
def Sampling(
    input_ids: Array,
    max_length: Array,
    min_length: Array | None,
    repetition_penalty: Bounded | None,
    vocab_mask: Array | None,
    prefix_vocab_mask: Array | None,
    attention_mask: Array | None,
    presence_mask: Array | None,
    seed: Array | None,
    *,
    temperature: float = 1.0,
    top_p: float = 0.0,
    min_tokens_to_keep: int = 0,
    filter_value: float = -1e20,
    presence_penalty: float = 0.0,
    **attributes: Any,
) -> tuple[Output, Output]:
    filtered_logits = []

    def may_be_drawn(scores: Bounded) -> Array:
        scores = scores / temperature
        if presence_mask is not None and defect(PENALIZES_FIRST):
            scores[0, 0] = scores[0, 0] - float(presence_mask.sum()) * presence_penalty
        elif presence_mask is not None:
            scores = scores - presence_mask * presence_penalty
        surely, maybe = _nucleus(scores, top_p, min_tokens_to_keep)
        filtered = f.where(maybe, scores, filter_value)
        filtered_logits.append(Output(filtered, open=(maybe & ~surely) | np.isinf(scores.value), dtype=np.float32))
        if not top_p and not min_tokens_to_keep:  # nothing need be kept, so nothing is defined
            return np.ones(scores.shape, bool)
        possible: Array = filtered.value >= filtered.value.max(-1, keepdims=True) - _NEVER
        return possible

    constraints = Constraints(attributes, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask)
    sequences = _decode(
        LanguageModel(input_ids, attention_mask, attributes), max_length.item(), constraints, may_be_drawn
    )
    return sequences, filtered_logits[-1]
