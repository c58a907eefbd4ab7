"""Models after ONNX Runtime's `quantize_dynamic`, and the fusions of a session."""

import numpy as np

from generators.choices import Free
from generators.real import ELEMENTS, MULTIPLY_ADDS, Architecture, form
from generators.real.fusions import fused_attention, padding_mask
from generators.real_builder import RealBuilder

_LSTM_STEPS = 41


def _quantized_input(node: RealBuilder, name: str, scale: str, zero_point: str, shape: list[int]) -> None:
    """The outputs of a DynamicQuantizeLinear, for values with a deviation of 1 and a range of about 20."""
    rng = node.rng(name)
    middle = rng.integers(96, 160)
    codes = np.clip(np.rint(rng.standard_normal(shape, np.float32) * 13) + middle, 0, 255)
    codes.flat[[0, -1]] = 0, 255
    node.input(name, codes, shape, dtype=np.uint8)
    node.input(scale, 1 / 13, dtype=np.float32)
    node.input(zero_point, middle, dtype=np.uint8)


def _give_weights(node: RealBuilder, k: int, n: int) -> None:
    node.dtype("bias", np.float32)
    channels = [n] if node.one_of("per channel", False, True) else []
    node.int8_weights("B", "b_scale", "b_zero_point", [k, n], channels)
    if node.one_of("has bias", False, True, True):
        node.weights("bias", [n], 0.1)


def _tokens(node: RealBuilder, k: int, n: int) -> tuple[Free, Free]:
    return node.sequences(min(MULTIPLY_ADDS // (k * n), ELEMENTS // (k + n)), 512)


@form("DynamicQuantizeMatMul", "encoder", "gpt", "speech")
def projection(node: RealBuilder, model: Architecture) -> None:
    hidden, intermediate = model.hidden, model.intermediate
    k, n = node.layer((hidden, hidden), (hidden, intermediate), (intermediate, hidden))
    tokens, k = _tokens(node, k, n), node.extent("K", k)
    node.writes_inputs(5)
    node.activations("A", [*tokens, k])
    _give_weights(node, k, node.extent("N", n))


@form("MatMulIntegerToFloat", "encoder", "speech")
def projection_of_a_shared_input(node: RealBuilder, model: Architecture) -> None:
    """Queries, keys and values share one DynamicQuantizeLinear, and so do all layers that Kokoro's style scales."""
    styled = [(model.style, width) for width in model.styled_widths] if "speech" in model.has else []
    k, n = node.layer((model.hidden, model.hidden), *styled)
    tokens, k = _tokens(node, k, n) if k == model.hidden else [1], node.extent("K", k)
    _quantized_input(node, "A", "a_scale", "a_zero_point", [*tokens, k])
    _give_weights(node, k, node.extent("N", n))


@form("QAttention", "encoder", "gpt")
def attention(node: RealBuilder, model: Architecture) -> None:
    node.dtype("bias", np.float32)
    *_, hidden = shape = fused_attention(node, model)
    node.writes_inputs(9)
    _quantized_input(node, "input", "input_scale", "input_zero_point", list(shape))
    channels = [3 * hidden] if node.one_of("per channel", False, True) else []
    scales = node.int8_weights("weight", "weight_scale", "weight_zero_point", [hidden, 3 * hidden], channels)
    node.input("weight_scale", 2 * scales, weight=True)  # so that the scores pass 1


@form("QEmbedLayerNormalization", "encoder")
def embedding(node: RealBuilder, model: Architecture) -> None:
    shape = node.sequences(ELEMENTS // model.hidden, model.context)
    words, hidden = node.vocabulary(model.vocabulary), node.extent("hidden", model.hidden)
    node.attribute("epsilon", model.epsilon)
    node.integers("input_ids", shape, 0, words - 1)
    node.integers("segment_ids", shape, 0, 1)
    node.input("mask", padding_mask(*shape), shape)
    node.output("mask_index_out", True)
    tables = {  # the axes before the last, the scale and the zero point
        "word_embedding_quant": ([words], 1e-3, 140),
        "position_embedding_quant": ([max(node.extent("positions", model.context), shape[1])], 3e-4, 120),
        "segment_embedding": ([2], 3e-4, 130),
        "gamma_quant": ([], 5e-3, 0),
        "beta_quant": ([], 2e-3, 110),
    }
    for name, (rows, scale, zero_point) in tables.items():
        node.packed(name, [*rows, hidden])
        node.input(f"{name.removesuffix('_quant')}_scale", scale, weight=True, dtype=np.float32)
        node.input(f"{name.removesuffix('_quant')}_zero_point", zero_point, weight=True, dtype=np.uint8)


@form("DynamicQuantizeLSTM", "speech")
def lstm(node: RealBuilder, model: Architecture) -> None:
    (width,) = node.layer(*([one] for one in model.lstm_inputs))
    width, hidden = node.extent("input size", width), node.extent("hidden", model.lstm_hidden)
    node.attributes(direction="bidirectional", hidden_size=hidden, input_forget=0)
    node.activations("X", [Free(node.extent("tokens", _LSTM_STEPS)), Free(1), width])
    node.int8_weights("W", "W_scale", "W_zero_point", [2, width, 4 * hidden], [2])
    node.int8_weights("R", "R_scale", "R_zero_point", [2, hidden, 4 * hidden], [2])
    node.weights("B", [2, 8 * hidden], 0.1)
    for name in ("initial_h", "initial_c"):
        node.input(name, np.zeros((2, 1, hidden)), [2, Free(1), hidden])
    for name in ("Y", "Y_h", "Y_c"):
        node.output(name, True)
