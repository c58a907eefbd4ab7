"""Single steps of text decoding: matching, blocking, aligning and committing tokens."""

import numpy as np

from backends.oracle.core.bounded import Bounded, summation_error
from backends.oracle.core.context import Diagnosis, defect, observed, other_answers_if
from backends.oracle.core.formulas import formula
from backends.oracle.core.validity import Validity, validity_of
from generators.dtypes import Array

Path = list[tuple[int, int]]
UNIGRAMS_BY_DEFAULT = Diagnosis("`max_ngram_size` defaults to 1")
LEFT_ON_TIES = Diagnosis("comes from the left when the other two ways tie, even if they are cheaper")


def _agreeing(a: Array, b: Array) -> int:
    """The length of the common prefix."""
    return next((n for n, (x, y) in enumerate(zip(a, b)) if x != y), min(len(a), len(b)))


def _ends_of(ngram: list[int], tokens: list[int]) -> list[int]:
    """The index after each occurrence."""
    return [end for end in range(len(ngram), len(tokens) + 1) if tokens[end - len(ngram) : end] == ngram]


@validity_of("BifurcationDetector")
def _bifurcation_detector(node: Validity) -> None:
    node.require("1 <= min_ngram_size <= max_ngram_size")
    node.shape("src_tokens", "source")
    node.shape("cur_tokens", "_")
    node.scalar("prev_suffix_match_idx")
    node.within("prev_suffix_match_idx", 0, node.source, where=node.has("pred_tokens"))
    # One prediction follows the current tokens, and one each token of the source that was offered as a draft.
    node.let(prev_suffix_match_idx=node["prev_suffix_match_idx"].item())
    node.shape("pred_tokens", "source + 1 - prev_suffix_match_idx")


@formula
def BifurcationDetector(
    src_tokens: Array,
    cur_tokens: Array,
    prev_suffix_match_idx: Array,
    pred_tokens: Array | None,
    *,
    min_ngram_size: int = 1,
    max_ngram_size: int | None = None,
) -> tuple[Array, Array]:
    if max_ngram_size is None:
        max_ngram_size = 1 if defect(UNIGRAMS_BY_DEFAULT) else 3
    tokens = cur_tokens
    if pred_tokens is not None:
        bifurcation = _agreeing(pred_tokens, src_tokens[prev_suffix_match_idx.item() :])
        tokens = np.concatenate([cur_tokens, pred_tokens[: bifurcation + 1]])
    match = -1
    for n in range(min_ngram_size, min(max_ngram_size, len(tokens)) + 1):
        if ends := _ends_of(tokens[-n:].tolist(), src_tokens.tolist()):
            match = ends[0] if len(ends) == 1 else -1
    return tokens, np.full(prev_suffix_match_idx.shape, match)


def repeating(tokens: list[int], ngram_size: int) -> list[int]:
    """The tokens that would complete an n-gram which `tokens` has already."""
    if not 0 < ngram_size <= len(tokens):
        return []
    return [tokens[end] for end in _ends_of(tokens[len(tokens) - ngram_size + 1 :], tokens[:-1])]


@validity_of("NGramRepeatBlock")
def _ngram_repeat_block(node: Validity) -> None:
    node.at_least(1, "ngram_size")
    node.shape("input_ids", "batch, _")
    node.shape("scores", "batch, vocabulary")
    node.within("input_ids", 0, node.vocabulary - 1)


@formula
def NGramRepeatBlock(input_ids: Array, scores: Bounded, *, ngram_size: int) -> Bounded:
    for row, tokens in enumerate(input_ids.tolist()):
        scores[row, repeating(tokens, ngram_size)] = -np.inf
    return scores


_MOVES = (1, 1), (1, 0), (0, 1)


def _cheapest_path(costs: Array) -> Path:
    mishandles_ties = defect(LEFT_ON_TIES)
    best: dict[tuple[int, int], tuple[float, tuple[int, int]]] = {(-1, -1): (0.0, (-1, -1))}
    for row, line in enumerate(costs.tolist()):
        for column, cost in enumerate(line):
            sources = [(row - down, column - right) for down, right in _MOVES]
            source = min((point for point in sources if point in best), key=lambda point: best[point][0])
            if mishandles_ties and row and column and best[sources[0]][0] == best[sources[1]][0]:
                source = sources[2]
            total = best[source][0] + cost
            # The ties that count for the defect are those of a kernel's rounded sums.
            best[row, column] = float(np.float32(total)) if mishandles_ties else total, source
    path = [(costs.shape[0] - 1, costs.shape[1] - 1)]
    while path[-1] != (0, 0):
        path.append(best[path[-1]][1])
    # Any other path joins this one somewhere, from a source that is dearer by at least what it costs more in all.
    rounding = sum(summation_error(sum(costs.shape))) * 2 * sum(costs.shape) * np.abs(costs).max()
    for row, column in path:
        sums = sorted(best[point][0] for down, right in _MOVES if (point := (row - down, column - right)) in best)
        other_answers_if(len(sums) > 1 and not sums[1] - sums[0] > rounding)
    return path[::-1]


def _is_path(points: Array, shape: tuple[int, ...]) -> bool:
    if points.ndim != 2 or len(points) != 2 or not points.size or points.dtype.kind != "i":
        return False
    moves = {tuple(move) for move in np.diff(points).T.tolist()}
    return moves <= set(_MOVES) and not points[:, 0].any() and tuple(points[:, -1] + 1) == shape


@validity_of("DynamicTimeWarping")
def _dynamic_time_warping(node: Validity) -> None:
    node.shape("input", "rows, columns", "1, rows, columns")
    node.require("rows > 0", "columns > 0")
    node.computes(3, node.rows, node.columns)  # each point's sum and source are Python objects


@formula
def DynamicTimeWarping(input: Bounded) -> Array:
    costs = input.reshape(*input.shape[-2:])
    ours = np.array(_cheapest_path(costs.value)).T
    # Paths that tie can differ in length.
    chosen = (observed("output", (2, length)) for length in range(max(costs.shape), sum(costs.shape)))
    theirs = next((path for path in chosen if path is not None and _is_path(path, costs.shape)), None)
    if theirs is None:
        return ours
    # Each point of the backend's path may have been chosen on rounded partial sums.
    largest_sum = sum(np.abs(costs.value[tuple(path)]).sum() for path in (ours, theirs))
    excess = costs.value[tuple(theirs)].sum() - costs.value[tuple(ours)].sum()
    return theirs if excess <= sum(summation_error(sum(costs.shape))) * largest_sum else ours


# The words of a request's control state, and its error flags.
_PENDING, _LENGTH, _MUTED, _SEQUENCE, _ERRORS, _ACCEPTED, _CACHED = 0, 1, 3, 4, 5, 6, 7
_BAD_STATUS, _BAD_STATE, _BAD_RING = 2, 4, 16
_RECORD_BYTES = 64


@validity_of("SpeculativePrefixCommit")
def _speculative_prefix_commit(node: Validity) -> None:
    """The schema counts words and leaves the shapes open. Bad values are valid: they set error flags."""
    node.require("3 <= head_rows <= 8")
    if node.shape("next_tokens", "batch, rows", "rows"):
        node.let(batch=1)
    node.require("batch > 0")
    for name, least in (("input_ids", node.rows), ("prefixes", 2 * node.head_rows)):
        words, spare = divmod(node[name].size, node.batch)
        rule = f"`{name}` must hold equally many words for each of {node.batch} requests, and at least {least}"
        node.check(words >= least and not spare, rule)
    for name, words in (("ctl", 16 * node.batch), ("ctx_commit", 2 * node.batch), ("ptrs", 2)):
        node.check(node[name].size == words, f"`{name}` must hold {words} words, not {node[name].size}")


@formula
def SpeculativePrefixCommit(
    next_tokens: Array,
    input_ids: Array,
    status: Array,
    ctl: Array,
    ctx_commit: Array,
    prefixes: Array,
    ptrs: Array,
    *,
    head_rows: int = 8,
) -> tuple[Array, Array, Array]:
    predictions = np.atleast_2d(next_tokens)
    batch, rows = predictions.shape
    drafts, contexts = input_ids.reshape(batch, -1)[:, 1:rows], ctx_commit.reshape(batch, 2)
    address, records = ptrs.ravel().tolist()
    has_ring = address > 0 and address % 8 == 0 and records > 0 and address + batch * records * _RECORD_BYTES < 2**63
    head_c = np.zeros(batch, np.int32)
    for request, state in enumerate(ctl.reshape(batch, -1)):
        if state[_MUTED]:
            continue
        errors = _BAD_STATE * (rows != head_rows or state[_LENGTH] < 0 or not 0 <= state[_CACHED] < 2**31)
        errors |= _BAD_RING * (not has_ring or not 0 <= state[_SEQUENCE] < 2**63 - 1)
        if errors:
            state[_MUTED], state[_ERRORS] = 1, state[_ERRORS] | errors
            continue
        accepted = _agreeing(predictions[request], drafts[request])
        head_c[request] = state[_CACHED]
        contexts[request] = prefixes.reshape(batch, -1)[request, 2 * accepted : 2 * accepted + 2]
        state[[_PENDING, _ACCEPTED]] = predictions[request, accepted], accepted
        state[[_LENGTH, _CACHED, _SEQUENCE]] += accepted + 1, accepted + 1, 1
        state[_ERRORS] |= _BAD_STATUS * status.any()
    return head_c, ctl, ctx_commit
