"""A decoder's attention and rotation, as onnxruntime-genai's model builder writes them."""

from dataclasses import dataclass

import numpy as np

from generators.choices import Free
from generators.real import ELEMENTS, SCORES, Architecture, form
from generators.real_builder import RealBuilder

KEY_SCALE = 1.5  # of queries and keys, so that the highest of thousands of scores is near 10
_CACHE_ELEMENTS = 3_000_000  # of the keys, over all steps
_FEWEST_CACHED = 1100  # whatever that costs
_TABLE_ROWS = 40960
_STEPS = 3


@dataclass(frozen=True)
class Turn:
    """One call of a decoder."""

    tokens: Free
    cached: Free
    step: int = 0

    @property
    def total(self) -> Free:
        return self.cached + self.tokens


def draw_turn(node: RealBuilder, model: Architecture, kv_heads: int, cached: int | None = None) -> Turn:
    """One token, three steps of one token each, or a chunk of a prompt. `cached` is what the cache has to hold."""
    affordable, fewest = _CACHE_ELEMENTS // (kv_heads * model.head_size), cached or _FEWEST_CACHED
    kind = node.one_of("turn", "token", "chunk", *["steps"] * 2 * (affordable >= fewest))
    steps = _STEPS if kind == "steps" else 1
    cached = min(cached or max(affordable // steps, fewest), model.context * 7 // 8) | 1
    chunk = min(SCORES // (2 * model.heads * cached), model.context // 8)
    tokens = node.extent("tokens", (chunk - 1) | 1) if kind == "chunk" else 1
    step = node.step(steps, past_key="present_key", past_value="present_value") if steps > 1 else 0
    return Turn(Free(tokens), Free(node.extent("cached tokens", cached) + step), step)


def give_cache(node: RealBuilder, shape: list[int]) -> None:
    node.cache("past_key", shape, KEY_SCALE)
    node.cache("past_value", shape)
    node.output("present_key", True)
    node.output("present_value", True)


def _give_tables(node: RealBuilder, model: Architecture, head_size: int, rows: int) -> None:
    rotary = min(model.rotary, head_size)
    angles = np.outer(np.arange(rows), model.rotary_base ** (-np.arange(0, rotary, 2) / rotary)).astype(np.float32)
    # The last bit of NumPy's functions depends on the processor. From float64 it is rounded away.
    node.input("cos_cache", np.cos(angles, dtype=np.float64), weight=True)
    node.input("sin_cache", np.sin(angles, dtype=np.float64), weight=True)


@form("GroupQueryAttention", "decoder")
def grouped_attention(node: RealBuilder, model: Architecture) -> None:
    provider = node.one_of("provider", "cpu", "cpu", "cpu", "cuda", "webgpu", "dml")
    node.dtype("past_key", node.dtype("query", np.float32 if provider == "cpu" else np.float16))
    kv_heads, size = node.extent("kv heads", model.kv_heads), node.extent("head size", model.head_size, 16)
    heads = kv_heads * node.extent("heads in a group", model.heads // model.kv_heads)
    rotates, is_local = provider != "dml", "window" in model.has and node.one_of("is local", False, True, True)
    window = node.extent("window", model.window) if is_local else -1
    node.attributes(num_heads=heads, kv_num_heads=kv_heads, scale=size**-0.5, local_window_size=window)
    node.attributes(softcap=model.softcap if "softcap" in model.has else 0.0, do_rotary=rotates, rotary_interleaved=0)
    node.writes_inputs(12)

    past_the_window = max(model.window + 70, _FEWEST_CACHED) if is_local else None
    turn = draw_turn(node, model, model.kv_heads, past_the_window)
    longest = turn.total - turn.step + _STEPS  # the same in every step
    rows: int
    if is_local and provider in ("cpu", "cuda"):
        node.attribute("sliding_window_cache", 1)
        rows = turn.tokens + window + node.size_of("slack", 0, 15)  # without any, three steps evict
    elif node.one_of("past and present share a buffer", False, True):
        rows = longest + node.extent("spare rows", min(200, model.context // 16), least=0)
    else:
        rows = turn.cached
    give_cache(node, [Free(1), kv_heads, Free(rows), size])
    node.input("seqlens_k", [turn.total - 1], [Free(1)])
    node.input("total_sequence_length", turn.total)

    if rotates and "normed heads" not in model.has:
        node.activations("query", [Free(1), turn.tokens, (heads + 2 * kv_heads) * size], KEY_SCALE)
    else:
        for name, count in {"query": heads, "key": kv_heads, "value": kv_heads}.items():
            node.activations(name, [Free(1), turn.tokens, count * size], KEY_SCALE)
    if rotates:
        _give_tables(node, model, size, max(node.cut("table rows", model.context, _TABLE_ROWS), longest))
    if "sinks" in model.has:
        node.weights("head_sink", [heads], 2.0, mean=4.0)
    if "normed heads" in model.has and provider in ("cuda", "webgpu"):
        node.attribute("qk_norm_epsilon", model.epsilon)
        node.norm(size, "q_norm_weight", None)
        node.norm(size, "k_norm_weight", None)


@form("RotaryEmbedding", "decoder")
def rotation(node: RealBuilder, model: Architecture) -> None:
    """For a provider whose attention does not rotate. The tokens are the last that the tables have."""
    node.precision("input")
    width, _ = node.layer(*[(count * model.head_size, count) for count in (model.heads, model.kv_heads)])
    heads, size = node.extent("heads", width // model.head_size), node.extent("head size", model.head_size, 16)
    batch, tokens = node.prompt_or_token(min(ELEMENTS // width, model.context // 2))
    rows = max(node.cut("table rows", model.context, _TABLE_ROWS), batch * tokens)
    partly = model.rotary < model.head_size
    node.attributes(interleaved=0, num_heads=heads * partly, rotary_embedding_dim=min(model.rotary, size) * partly)
    node.activations("input", [batch, tokens, heads * size], KEY_SCALE)
    node.input("position_ids", np.arange(rows - batch * tokens, rows).reshape(batch, tokens), [batch, tokens])
    _give_tables(node, model, size, rows)


@form("MultiHeadAttention", "ungrouped heads")
def attention_with_a_bias(node: RealBuilder, model: Architecture) -> None:
    """For float16 on a processor. The causal mask is a bias, which is repeated for each head."""
    node.dtype("query", np.float16)
    heads, size = node.extent("heads", model.heads), node.extent("head size", model.head_size, 16)
    turn = draw_turn(node, model, model.kv_heads)
    node.attributes(num_heads=heads, scale=size**-0.5, unidirectional=0)
    for name in ("query", "key", "value"):
        node.activations(name, [Free(1), turn.tokens, heads * size], KEY_SCALE)
    shape = [Free(1), heads, turn.tokens, turn.total]
    bias = np.where(np.tri(turn.tokens, turn.total, turn.cached), 0, np.finfo(np.float16).min)
    node.input("attention_bias", np.broadcast_to(bias, shape), shape)
    give_cache(node, [Free(1), heads, turn.cached, size])
