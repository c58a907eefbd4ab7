"""Single steps of text decoding."""

import numpy as np

from generators.builder import NodeBuilder
from generators.choices import Free
from generators.ops import generator


@generator
def BifurcationDetector(node: NodeBuilder) -> None:
    shortest = node.option("min_ngram_size", 2, 3)
    node.option("max_ngram_size", shortest, shortest + 1, 5, p=0.6)
    # Few distinct tokens, so that n-grams recur.
    vocabulary = node.one_of("vocabulary", 3, 5, 12)
    words = node.rng("words").choice(50_000, vocabulary, replace=False) + node.usually("first id", 0, 2**40, p=0.04)
    source = node.rng("source").choice(words, node.length("source", 17, low=2, empty=True))
    node.input("src_tokens", source, [Free(len(source))])

    start = int(node.rng("start").integers(len(source) + 1))
    current = np.concatenate([node.rng("current").choice(words, node.length("current", 4, empty=True)), source[:start]])
    if node.sometimes("current is unrelated", p=0.3):
        current = current[: len(current) - start]
    node.input("cur_tokens", current, [Free(len(current))])
    if node.has("pred_tokens", p=0.75):
        rng = node.rng("predictions")
        predicted = np.append(source[start:], rng.choice(words))
        wrong = rng.random(len(predicted)) < node.one_of("mispredicted", 0.2, 0.0, 0.6)
        node.input("pred_tokens", np.where(wrong, rng.choice(words, len(wrong)), predicted), [Free(len(wrong))])
    elif node.sometimes("no previous match"):
        start = -1
    node.input("prev_suffix_match_idx", np.full(node.one_of("index shape", (), (1,)), start))


@generator
def NGramRepeatBlock(node: NodeBuilder) -> None:
    node.attribute("ngram_size", node.one_of("ngram_size", 2, 3, 1, 4))
    batch, vocabulary = node.batch(), node.size("vocabulary", 65)
    # Few distinct tokens, so that n-grams recur.
    lowest = int(node.rng("lowest").integers(vocabulary))
    highest = min(lowest + node.one_of("distinct tokens", 2, 3, 8), vocabulary) - 1
    node.integers("input_ids", [batch, node.length("tokens", 33, empty=True)], lowest, highest)
    node.floats("scores", [batch, vocabulary])
    node.may_be_infinite("scores")


@generator
def DynamicTimeWarping(node: NodeBuilder) -> None:
    node.floats("input", [*node.one_of("batch axis", [], [1]), node.length("rows", 17), node.length("columns", 33)])


@generator
def SpeculativePrefixCommit(node: NodeBuilder) -> None:
    """A commit writes to the address in `ptrs`, which no model can own. So the ring is never valid here."""
    head_rows, batch = node.option("head_rows", 3, 4, 6, p=0.5), node.size("batch", 3)
    rows = node.or_long("rows", node.usually("rows", head_rows, head_rows - 1, head_rows + 3))
    rng = node.rng("tokens")
    predictions = rng.integers(50_000, size=(batch, rows))
    ids = rng.integers(50_000, size=(batch, rows + node.usually("spare ids", 0, 2)))
    ids[:, 1:rows] = np.where(rng.random((batch, rows - 1)) < 0.75, predictions[:, :-1], ids[:, 1:rows])
    node.input("next_tokens", predictions[0] if batch == 1 and node.sometimes("no batch axis") else predictions)
    node.input("input_ids", ids)
    node.integers("status", [node.size("status words", 3)], 0, node.usually("worst status", 0, 5))
    ctl = node.rng("ctl").integers(node.usually("lowest word", 0, -30), 100, (batch, 16))
    ctl[:, 3] = rng.random(batch) < 0.3
    ctl[:, 5] = node.usually("earlier errors", 0, 1, 2)
    node.input("ctl", ctl)
    node.integers("ctx_commit", [batch, 2], 0, 50_000)
    node.integers("prefixes", [batch, 2 * node.one_of("prefix pairs", head_rows, 8)], 0, 50_000)
    node.input("ptrs", [0, node.usually("records", 4, 0)])
