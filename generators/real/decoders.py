"""A decoder's projections, embeddings and norms, as onnxruntime-genai's model builder writes them."""

from math import ceil

import numpy as np

from generators.real import ELEMENTS, MULTIPLY_ADDS, Architecture, form
from generators.real_builder import VOCABULARY_ROWS, RealBuilder

# The builder's own blocks, and those of ONNX Runtime's MatMulNBitsQuantizer when it runs alone.
_GPTQ_GROUP = 128
_BUILDER_BLOCK, _QUANTIZER_BLOCK = 32, 128


def _projection(node: RealBuilder, model: Architecture) -> tuple[int, int, int]:
    """K, N and the most tokens, which must not grow when those two shrink."""
    queries = model.heads * model.head_size
    layers = [(queries, model.hidden), (model.hidden, queries + 2 * model.kv_heads * model.head_size)]
    if "quantized experts" not in model.has:
        layers += [(model.hidden, model.intermediate), (model.intermediate, model.hidden)]
    k, n = node.layer(*layers, (model.hidden, model.vocabulary))
    kept = min(n, VOCABULARY_ROWS) if n == model.vocabulary else n
    return node.extent("K", k), node.cut("N", n, kept), MULTIPLY_ADDS // (k * kept)


@form("MatMulNBits", "decoder")
def quantized_projection(node: RealBuilder, model: Architecture) -> None:
    by_builder = node.one_of("by the builder", True, True, True, False)
    block_size = _BUILDER_BLOCK if by_builder else _QUANTIZER_BLOCK
    bits = node.one_of("bits", 4, 4, 4, 8) if by_builder else node.one_of("bits", 4, 2, 8)
    accuracy_level = node.one_of("accuracy_level", None, 4) if by_builder else None
    symmetric = by_builder and node.one_of("is symmetric", True, True, False)
    node.precision("A")
    node.can_be_exact = not accuracy_level and (bits < 8 or node.dtype("A") == np.float32)

    k, n, tokens = _projection(node, model)
    blocks = ceil(k / block_size)
    node.attributes(K=k, N=n, bits=bits, block_size=block_size, accuracy_level=accuracy_level)
    node.activations("A", [*node.prompt_or_token(tokens), k])
    node.packed("B", [n, blocks, block_size * bits // 8])
    node.block_scales("scales", [n, blocks], bits, signed=symmetric)
    if not symmetric:
        node.packed("zero_points", [n, ceil(blocks * bits / 8)])
    if "biases" in model.has and node.one_of("the optimiser fused the bias", False, True):
        node.weights("bias", [n], 0.1)


@form("MatMulNBits", "gptq")
def projection_in_activation_order(node: RealBuilder, model: Architecture) -> None:
    """The builder keeps the `g_idx` of a GPTQ checkpoint that was quantized with `desc_act`."""
    node.precision("A")
    k, n, tokens = _projection(node, model)
    blocks = ceil(k / _GPTQ_GROUP)
    node.attributes(K=k, N=n, bits=4, block_size=_GPTQ_GROUP)
    node.activations("A", [*node.prompt_or_token(tokens), k])
    node.packed("B", [n, blocks, _GPTQ_GROUP // 2])
    node.block_scales("scales", [n, blocks], 4, signed=False)
    node.packed("zero_points", [n, ceil(blocks / 2)])
    node.input("g_idx", node.rng("g_idx").permutation(np.arange(k) // _GPTQ_GROUP), weight=True)


@form("GatherBlockQuantized", "decoder")
def quantized_embedding(node: RealBuilder, model: Architecture) -> None:
    rows = node.vocabulary(model.vocabulary)
    node.precision("scales")
    node.integers("indices", node.prompt_or_token(ELEMENTS // model.hidden), 0, rows - 1, dtype=np.int64)
    if node.one_of("shares the weights of the head", True, True, False):
        block_size, bits = _BUILDER_BLOCK, node.one_of("bits", 4, 4, 8)
        symmetric = node.one_of("is symmetric", True, False)
        blocks = node.extent("hidden", model.hidden, block_size) // block_size
        node.attribute("bits", bits)
        node.packed("data", [rows, blocks * block_size * bits // 8])
        if not symmetric:
            node.packed("zero_points", [rows, ceil(blocks * bits / 8)])
    else:
        block_size, bits, symmetric = _QUANTIZER_BLOCK, 4, False
        hidden = node.extent("hidden", model.hidden)
        blocks = ceil(hidden / block_size)
        for name, width in {"data": hidden, "zero_points": blocks}.items():
            node.input(name, node.rng(name).integers(0, 16, (rows, width), np.uint8), weight=True, dtype="uint4")
    node.block_scales("scales", [rows, blocks], bits, signed=symmetric)
    node.attributes(block_size=block_size, gather_axis=0, quantize_axis=1)


def _hidden_states(node: RealBuilder, width: int) -> list[int]:
    return [*node.prompt_or_token(ELEMENTS // width), node.extent("hidden", width)]


@form("SimplifiedLayerNormalization", "rms norm")
def rms_norm(node: RealBuilder, model: Architecture) -> None:
    node.precision("X")
    (width,) = node.layer([model.hidden], *[[model.head_size]] * ("normed heads" in model.has))
    shape = _hidden_states(node, width)
    node.attributes(epsilon=model.epsilon, axis=-1, stash_type=1)
    node.activations("X", shape, node.one_of("scale of X", 1.0, 0.02))  # the first one takes the embeddings
    node.dtype("scale", node.dtype("X"))
    node.norm(shape[-1], "scale", None)


@form("SkipSimplifiedLayerNormalization", "rms norm")
@form("SkipLayerNormalization", "layer norm")
def residual_norm(node: RealBuilder, model: Architecture) -> None:
    node.precision("input")
    shape = _hidden_states(node, model.hidden)
    node.attribute("epsilon", model.epsilon)
    node.activations("input", shape, 4.0)  # the residual stream, whose outliers' squares pass the range of float16
    node.activations("skip", shape)
    node.norm(shape[-1], beta="beta" if "layer norm" in model.has else None)
    node.output("input_skip_bias_sum", node.one_of("a layer follows", False, True, True, True))


@form("QuickGelu", "silu")
def gate(node: RealBuilder, model: Architecture) -> None:
    """ONNX Runtime's optimiser fuses the builder's x * Sigmoid(x) to this."""
    node.precision("X")
    node.attribute("alpha", 1.0)
    node.activations("X", _hidden_states(node, model.intermediate), 2.0)
