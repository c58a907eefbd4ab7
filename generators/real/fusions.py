"""BERT and GPT-2 after ONNX Runtime's transformer optimiser, or after the fusions of a session."""

import numpy as np

from generators.choices import Free
from generators.dtypes import Array
from generators.real import ELEMENTS, SCORES, Architecture, form
from generators.real_builder import RealBuilder


def padding_mask(batch: int, tokens: int) -> Array:
    """The first sequence is the longest, and the second lacks a third of it."""
    return np.arange(tokens) < np.array([tokens, tokens - tokens // 3])[:batch, None]


def fused_attention(node: RealBuilder, model: Architecture) -> tuple[Free, Free, int]:
    """What Attention and QAttention share. Returns the shape of the input."""
    heads, size = node.extent("heads", model.heads), node.extent("head size", model.head_size, 8)
    node.attributes(num_heads=heads, mask_filter_value=np.finfo(np.float32).min)
    node.weights("bias", [3 * heads * size], 0.1)
    if "gpt" in model.has:
        batch, tokens = node.prompt_or_token(model.context // 16)
        cached = Free(node.extent("cached tokens", model.context - model.context // 16))
        node.attribute("unidirectional", 1)
        node.activations("past", [2, batch, heads, cached, size])
        node.output("present", True)
        node.input("mask_index", padding_mask(batch, cached + tokens)[:, ::-1], [batch, cached + tokens])
        return batch, tokens, heads * size
    batch, tokens = node.sequences(SCORES // (model.heads * model.context) * 2, model.context)
    if node.one_of("the mask is a length", False, True):
        node.input("mask_index", padding_mask(batch, tokens).sum(1), [batch])
    else:
        node.input("mask_index", padding_mask(batch, tokens), [batch, tokens])
    return batch, tokens, heads * size


@form("Attention", "encoder", "gpt")
def attention(node: RealBuilder, model: Architecture) -> None:
    node.precision("input")
    shape = fused_attention(node, model)
    node.activations("input", shape)
    node.weights("weights", [shape[-1], 3 * shape[-1]], shape[-1] ** -0.5)


@form("EmbedLayerNormalization", "encoder", "gpt")
def embedding(node: RealBuilder, model: Architecture) -> None:
    node.precision("word_embedding")
    shape = node.sequences(ELEMENTS // model.hidden, model.context)
    words, hidden = node.vocabulary(model.vocabulary), node.extent("hidden", model.hidden)
    positions = max(node.extent("positions", model.context), shape[1])
    node.attribute("epsilon", model.epsilon)
    node.integers("input_ids", shape, 0, words - 1)
    node.weights("word_embedding", [words, hidden], 0.05)
    node.weights("position_embedding", [positions, hidden])
    node.norm(hidden)
    node.output("mask_index", True)
    if "gpt" in model.has:
        node.input("position_ids", np.broadcast_to(np.arange(positions - shape[1], positions), shape), shape)
        node.output("embedding_sum", True)
    else:
        node.input("segment_ids", np.broadcast_to(np.arange(shape[1]) > shape[1] // 4, shape), shape)
        node.weights("segment_embedding", [2, hidden])
        node.input("mask", padding_mask(*shape), shape)


def _hidden_states(node: RealBuilder, width: int) -> list[int]:
    return [*node.sequences(ELEMENTS // width, 512), node.extent("hidden", width)]


@form("SkipLayerNormalization", "encoder", "gpt", "speech")
def biased_residual_norm(node: RealBuilder, model: Architecture) -> None:
    node.precision("input")
    shape = _hidden_states(node, model.hidden)
    node.attribute("epsilon", model.epsilon)
    node.activations("input", shape)
    node.activations("skip", shape)
    node.norm(shape[-1])
    if "speech" not in model.has:  # where the quantized product before it takes the bias
        node.weights("bias", shape[-1:], 0.1)
    node.output("input_skip_bias_sum", "gpt" in model.has and node.one_of("a layer follows", False, True, True))


@form("BiasGelu", "encoder")
def biased_gelu(node: RealBuilder, model: Architecture) -> None:
    node.precision("A")
    shape = _hidden_states(node, model.intermediate)
    node.activations("A", shape, 2.0)
    node.weights("B", shape[-1:], 0.1, mean=-0.1)


@form("Gelu", "encoder")
def gelu(node: RealBuilder, model: Architecture) -> None:
    """In a quantized model, whose DynamicQuantizeMatMul has taken the bias."""
    node.dtype("X", np.float32)
    node.activations("X", _hidden_states(node, model.intermediate), 2.0)


@form("FastGelu", "tanh gelu")
def tanh_gelu(node: RealBuilder, model: Architecture) -> None:
    node.precision("X")
    shape = _hidden_states(node, model.intermediate)
    node.activations("X", shape, 2.0)
    if node.one_of("has bias", False, True, True):
        node.weights("bias", shape[-1:], 0.1, mean=-0.1)


@form("FusedMatMul", "encoder", "gpt")
def scores(node: RealBuilder, model: Architecture) -> None:
    """Where attention stays unfused, a session fuses BERT's division and GPT-2's transposition into the product."""
    node.dtype("A", np.float32)
    heads, size = node.extent("heads", model.heads), node.extent("head size", model.head_size)
    batch, queries = node.sequences(SCORES // (model.heads * model.context), model.context)
    transposes = "gpt" in model.has
    keys = Free(node.extent("keys", model.context)) if transposes else queries
    alpha = 1.0 if transposes else model.head_size**-0.5
    node.can_be_exact = np.log2(alpha).is_integer()
    node.attributes(alpha=alpha, transA=0, transB=transposes, transBatchA=0, transBatchB=0)
    node.activations("A", [batch, heads, queries, size])
    if transposes:
        node.activations("B", [batch, heads, keys, size])
    else:
        node.activations("B", [batch, heads, size, keys], axis=-2)


@form("FusedMatMul", "speech")
def alignment(node: RealBuilder, model: Architecture) -> None:
    """Kokoro repeats each token's features for its frames, by a product with zeros and ones."""
    node.dtype("A", np.float32)
    node.can_be_exact = True
    tokens, frames = Free(node.extent("tokens", 401)), Free(node.extent("frames", 1203))
    node.attributes(alpha=1.0, transA=1, transB=0, transBatchA=0, transBatchB=0)
    node.activations("A", [Free(1), tokens, node.extent("features", max(model.lstm_inputs))])
    node.input("B", np.arange(frames) * tokens // frames == np.arange(tokens)[:, None], [tokens, frames])
