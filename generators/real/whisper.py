"""Whisper's attention, as onnxruntime-genai's model builder writes it."""

from generators.choices import Free
from generators.real import Architecture, form
from generators.real.caches import KEY_SCALE, draw_turn, give_cache
from generators.real_builder import RealBuilder

_ENCODER_FRAMES = 1051  # each attends to all


def _heads(node: RealBuilder, model: Architecture) -> tuple[int, int]:
    heads, size = node.extent("heads", model.heads), node.extent("head size", model.head_size, 8)
    node.attributes(num_heads=heads, scale=size**-0.5)
    return heads, size


@form("Attention", "audio encoder")
def encoder_attention(node: RealBuilder, model: Architecture) -> None:
    node.precision("input")
    heads, size = _heads(node, model)
    hidden = heads * size
    node.attributes(qkv_hidden_sizes=[hidden] * 3, mask_filter_value=-10000.0, unidirectional=0)
    node.attributes(do_rotary=0, rotary_embedding_dim=0, past_present_share_buffer=0)
    node.writes_inputs(7)
    node.activations("input", [Free(1), Free(node.cut("frames", model.frames, _ENCODER_FRAMES)), hidden])
    node.weights("weights", [hidden, 3 * hidden], hidden**-0.5)
    node.weights("bias", [3 * hidden], 0.1)


@form("MultiHeadAttention", "audio decoder")
def self_attention(node: RealBuilder, model: Architecture) -> None:
    node.precision("query")
    heads, size = _heads(node, model)
    turn = draw_turn(node, model, model.heads, cached=model.context)
    node.attribute("unidirectional", 1)
    for name in ("query", "key", "value"):
        node.activations(name, [Free(1), turn.tokens, heads * size], KEY_SCALE)
    give_cache(node, [Free(1), heads, turn.cached, size])


@form("MultiHeadAttention", "audio decoder")
def cross_attention(node: RealBuilder, model: Architecture) -> None:
    """The encoder has already split the keys and values into heads."""
    node.precision("query")
    heads, size = _heads(node, model)
    frames = node.extent("frames", model.frames)
    node.attribute("unidirectional", 0)
    node.writes_inputs(8)
    node.activations("query", [Free(1), Free(node.size_of("tokens", 1, 4)), heads * size], KEY_SCALE)
    node.activations("key", [Free(1), heads, frames, size], KEY_SCALE)
    node.activations("value", [Free(1), heads, frames, size])
