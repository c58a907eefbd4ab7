"""Beam searches. After a near tie the course of a search is open, and so are that prompt's results."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from backends.oracle.core import functions as f
from backends.oracle.core.bounded import Bounded, summation_error
from backends.oracle.core.context import Diagnosis, current, defect, observed, the_case, wanted
from backends.oracle.core.expected import Output
from backends.oracle.core.formulas import formula
from backends.oracle.search.model import LanguageModel
from backends.oracle.search.scores import Constraints, log_softmax, may_be_equal, with_timestamp_rules
from generators.dtypes import Array
from generators.errors import InputError, Invalid

_AS_GOOD_AS_BANNED = -1e30
STOPS_BY_OTHER_PROMPT = Diagnosis("stops by the scores of another prompt")


class _Text(NamedTuple):
    tokens: Array
    cross_qk: list[Array]  # of each run of the decoder that led to it: (layers, heads, frames)


def _text(model: LanguageModel, row: int) -> _Text:
    return _Text(model.sequences[row], [step[row] for step in model.cross_qk])


@dataclass
class _Results:
    """The best finished sequences of one prompt, the best first."""

    beams: int
    length_penalty: float
    entries: list[tuple[Bounded, _Text]] = field(default_factory=list)
    done: bool = False
    tied: bool = False

    def _score(self, log_probability: Bounded, length: int) -> Bounded:
        return log_probability / f.monotone(lambda v: v**self.length_penalty, length, f.FUNCTION_UNITS)

    def add(self, log_probability: Bounded, text: _Text) -> None:
        score = self._score(log_probability, len(text.tokens))
        self.tied |= any(may_be_equal(score, other) for other, _ in self.entries)
        self.entries = sorted([*self.entries, (score, text)], key=lambda entry: -entry[0].value)[: self.beams]

    def can_improve(self, log_probability: Bounded, length: int) -> bool:
        score, worst = self._score(log_probability, length), self.entries[-1][0]
        # A sequence that has just ended is compared with itself, which is no near tie.
        self.tied |= bool(may_be_equal(score, worst) and score.value != worst.value)
        return bool(score.value > worst.value)


def _continuations(scores: Bounded, texts: list[_Text], results: _Results, eos: int) -> tuple[Array, Array]:
    """The beams and tokens that go on, of one prompt. Sequences that end among the best go to `results`."""
    order = np.argsort(-scores.value, axis=None, kind="stable")[: 2 * results.beams + 1]
    beams, tokens = np.unravel_index(order, scores.shape)
    ranked, going_on = scores[beams, tokens], np.flatnonzero(tokens != eos)[: results.beams]
    results.tied |= bool(may_be_equal(ranked[:-1], ranked[1:])[: going_on[-1] + 1].any())
    for rank in np.flatnonzero(tokens[: results.beams] == eos):
        results.add(ranked[rank], texts[beams[rank]])
    return beams[going_on], tokens[going_on]


def _beam_search(
    input_ids: Bounded | Array,
    max_length: Array,
    min_length: Array | None,
    num_beams: Array,
    num_return_sequences: Array,
    length_penalty: Bounded | None,
    repetition_penalty: Bounded | None,
    vocab_mask: Array | None,
    prefix_vocab_mask: Array | None,
    attention_mask: Array | None,
    decoder_input_ids: Array | None,
    logits_processor: Array | None,
    cross_qk_layer_head: Array | None = None,
    _extra_decoding_ids: Array | None = None,
    temperature: Bounded | None = None,
    **attributes: Any,
) -> tuple[Output, Output, Output, Output | None, Bounded]:
    """Returns the ops' first four outputs, and the logits of the first step."""
    batch, beams, pad = len(input_ids), num_beams.item(), attributes["pad_token_id"]
    model = LanguageModel(the_case()["input_ids"], attention_mask, attributes, beams, decoder_input_ids)
    constraints = Constraints(attributes, min_length, repetition_penalty, vocab_mask, prefix_vocab_mask)
    results = [_Results(beams, 1.0 if length_penalty is None else length_penalty.value.item()) for _ in range(batch)]
    has_timestamps = logits_processor is not None and logits_processor.item() == 1
    # The beams start alike, so only the first takes part in the first step.
    totals = Bounded(np.tile([0.0] + [-np.inf] * (beams - 1), batch))
    logits, steps = [], max_length.item() - model.sequences.shape[1]
    all_scores, judged = [], np.zeros((steps, batch, beams, 1), bool)

    for step in range(steps):
        sequences, tied = model.sequences, np.zeros(batch * beams, bool)
        logits.append(model.logits())
        scores = constraints.apply(log_softmax(logits[-1]), sequences, step)
        if temperature is not None and temperature.value.item() > 0:
            scores = scores / temperature.reshape(1)
        if has_timestamps and "beginning_timestamp_token_id" in attributes:
            scores, tied = with_timestamp_rules(scores, sequences, attributes)
        scores = scores + totals[:, None]
        all_scores.append(scores.reshape(batch, beams, -1))

        parents, tokens, totals = np.zeros(batch * beams, int), np.full(batch * beams, pad), f.zeros(batch * beams)
        for prompt, result in enumerate(results):
            if result.done:
                continue
            own = slice(prompt * beams, (prompt + 1) * beams)
            result.tied |= bool(tied[own].any())
            judged[step, prompt, : beams if step else 1] = not result.tied
            texts = [_text(model, row) for row in range(own.start, own.stop)]
            chosen, tokens[own] = _continuations(scores[own], texts, result, attributes["eos_token_id"])
            parents[own], totals[own] = own.start + chosen, scores[own][chosen, tokens[own]]
            if len(result.entries) == beams:
                result.done = bool(attributes.get("early_stopping")) or not result.can_improve(
                    _best_candidate(all_scores[-1], prompt), sequences.shape[1]
                )
        if all(result.done for result in results):
            break
        model.append(tokens, parents)

    for row in range(batch * beams):
        if not results[row // beams].done:
            results[row // beams].add(totals[row], _text(model, row))
    best = _best_results(results, num_return_sequences.item(), max_length.item(), pad)
    cross_qk = (
        _cross_qk(results, num_return_sequences.item(), model, cross_qk_layer_head) if wanted("cross_qk") else None
    )
    return *best, _scores_output(all_scores, judged), cross_qk, logits[0][::beams]


def _cross_qk(results: list[_Results], count: int, model: LanguageModel, pairs: Array | None) -> Output:
    """(batch, count, pairs of layer and head, runs of the decoder, frames). What follows a sequence's end is open."""
    if not model.cross_qk:  # the encoder's token ended the search, and only a run of the decoder tells the shape
        model.append(model.sequences[:, -1])
        model.logits()
    _, layers, heads, frames = model.cross_qk[0].shape
    layer, head = np.indices((layers, heads)).reshape(2, -1) if pairs is None else pairs.T
    if (layer >= layers).any() or (head >= heads).any():
        raise Invalid(f"`cross_qk_layer_head` must keep to the decoder's {layers} layers and {heads} heads")
    values = np.zeros((len(results), count, len(layer), len(model.cross_qk), frames))
    judged = np.zeros((len(results), count, 1, len(model.cross_qk), 1), bool)
    for prompt, result in enumerate(results):
        for rank, (_, text) in enumerate(result.entries[:count]):
            for run, qk in enumerate(text.cross_qk):
                values[prompt, rank, :, run], judged[prompt, rank, :, run] = qk[layer, head], not result.tied
    # The subgraph's own rounding is allowed for as in its logits.
    rounding = summation_error(frames)[0] * np.abs(values).max(-1, keepdims=True, initial=0)
    needed = int(judged.sum(3).max(initial=0))
    return Output(f.stored(Bounded(values, rounding)), open=~judged, spare_from=(3, needed))


def _best_candidate(scores: Bounded, prompt: int) -> Bounded:
    if prompt and defect(STOPS_BY_OTHER_PROMPT):
        batch, beams, _ = scores.shape
        flat = scores.reshape(batch, -1)
        candidates = flat[np.arange(batch)[:, None], np.argsort(-flat.value)[:, : 2 * beams]].reshape(-1)
        return candidates[prompt * beams : (prompt + 2) * beams].max()
    return scores[prompt].max()


def _best_results(results: list[_Results], count: int, max_length: int, pad: int) -> tuple[Output, Output]:
    sequences, scores = np.full((len(results), count, max_length), pad), f.zeros(len(results), count)
    for prompt, result in enumerate(results):
        for rank, (score, (tokens, _)) in enumerate(result.entries[:count]):
            sequences[prompt, rank, : len(tokens)], scores[prompt, rank] = tokens, score
    tied = np.array([result.tied for result in results])[:, None]
    return Output(sequences, open=tied[..., None]), Output(scores, open=tied, dtype=current().storage)


def _scores_output(steps: list[Bounded], judged: Array) -> Output:
    scores = f.stack(steps + [f.zeros(*steps[0].shape)] * (len(judged) - len(steps)))
    theirs = observed("scores", scores.shape) if wanted("scores") else None
    banned = np.isneginf(scores.value)
    if theirs is not None:  # the lowest finite number bans as well as -inf
        banned &= theirs <= max(_AS_GOOD_AS_BANNED, float(np.finfo(current().storage).min) / 4)
    return Output(scores, open=~judged | banned, dtype=current().storage)


@formula
def BeamSearch(*inputs: Any, **attributes: Any) -> tuple[Output, Output, Output]:
    return _beam_search(*inputs, **attributes)[:3]


@formula
def WhisperBeamSearch(*inputs: Any, **attributes: Any) -> tuple[Output | None, ...]:
    if wanted("cross_qk") and the_case().value("extra_decoding_ids") is not None:
        raise InputError(
            "the oracle cannot judge `cross_qk` with `extra_decoding_ids`, whose place in it is not stated"
        )
    sequences, sequences_scores, scores, cross_qk, logits = _beam_search(*inputs, **attributes)
    silence = f.softmax(logits)[:, attributes.get("no_speech_token_id", -1)]
    return sequences, sequences_scores, scores, cross_qk, Output(silence, dtype=current().storage)
