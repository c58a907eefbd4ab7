"""Recurrent ops."""

import numpy as np

from generators.builder import NodeBuilder
from generators.case import Case
from generators.ops import generator, generator_except
from generators.traits import op_traits
from generators.values import MODERATE

# Each activation of the ONNX RNN family, with the parameters that it consumes.
_ACTIVATIONS: dict[str, tuple[float, ...]] = {
    "Sigmoid": (),
    "Tanh": (),
    "Relu": (),
    "Softsign": (),
    "Softplus": (),
    "LeakyRelu": (0.1,),
    "ThresholdedRelu": (0.25,),
    "Elu": (0.5,),
    "HardSigmoid": (0.3, 0.4),
    "ScaledTanh": (0.9, 0.7),
    "Affine": (0.3, 0.2),
}
_DEFAULT_ACTIVATIONS = ("Sigmoid", "Tanh", "Tanh")
_REQUIRED_ACTIVATIONS = ("Relu", "Sigmoid", "Tanh")
_UNBOUNDED = {"Relu", "Softplus", "LeakyRelu", "ThresholdedRelu", "Elu", "Affine"}


def _activations(node: NodeBuilder, directions: int) -> bool:
    """Returns whether the gates are bounded. If not, the cell state must not feed back freely, or it overflows."""
    defaults = _DEFAULT_ACTIVATIONS * directions
    names = list(defaults)
    if node.sometimes("other activations"):
        among = node.one_of("among activations", _REQUIRED_ACTIVATIONS, tuple(_ACTIVATIONS))
        names = [node.usually(f"activation {n}", name, *among, p=0.5) for n, name in enumerate(defaults)]
    bounded_gates = not _UNBOUNDED & set(names[::3])
    if not bounded_gates:
        names[2::3] = ["Tanh" if name in _UNBOUNDED else name for name in names[2::3]]
    node.attribute("activations", names, default=defaults)
    # Affine and ScaledTanh are no ONNX operators, so their parameters have no defaults.
    if not {"Affine", "ScaledTanh"} & set(names) and node.sometimes("activations at their defaults", p=0.3):
        return bounded_gates
    for position, attribute in enumerate(("activation_alpha", "activation_beta")):
        parameters = [value for name in names for value in _ACTIVATIONS[name][position : position + 1]]
        node.attribute(attribute, parameters or None)
    return bounded_gates


def _lstm(node: NodeBuilder, batch: int, inputs: int, hidden: int) -> int:
    """All that the LSTM ops share. Returns the number of directions."""
    directions = 2 if node.option("direction", "bidirectional", "reverse", p=0.4) == "bidirectional" else 1
    node.attribute("hidden_size", None if node.sometimes("hidden_size omitted", p=0.03) else hidden)
    node.option("input_forget", 1, p=0.15)
    node.option("clip", 0.5, 1.0, p=0.15)
    bounded_gates = _activations(node, directions)
    steps = node.length("steps", 4, tile=8, p=0.03)
    draw = node.to_be_quantized if node.schema.has_input("W_scale") else node.floats
    draw("X", [steps, batch, inputs], values=MODERATE)
    if node.has("B", p=0.6):
        node.floats("B", [directions, 8 * hidden], 0.3, weight=True, values=MODERATE)
    if node.has("sequence_lens", p=0.3):
        node.integers("sequence_lens", [batch], node.usually("shortest sequence", 1, 0), steps)
    for name in ("initial_h", "initial_c"):
        if node.has(name):
            node.floats(name, [directions, batch, hidden], 0.5, values=MODERATE)
    if bounded_gates and node.has("P", p=0.15):
        node.floats("P", [directions, 3 * hidden], 0.3, weight=True, values=MODERATE)
    node.output("Y", not node.sometimes("without Y", p=0.15))
    return directions


@generator
def DynamicQuantizeLSTM(node: NodeBuilder) -> None:
    batch, inputs, hidden = node.batch(), node.size("input size", 33), node.size("hidden size", 17)
    directions = _lstm(node, batch, inputs, hidden)
    per_channel = node.sometimes("per channel", p=0.3)
    for name, rows in (("W", inputs), ("R", hidden)):
        node.quantized(name, [directions, rows, 4 * hidden], weight=True)
        shape = [directions, 4 * hidden] if per_channel else [directions]
        node.scales(f"{name}_scale", shape, 0.015 / np.sqrt(rows))
        # Quantizers make per-channel and signed weights symmetric.
        if (per_channel or node.dtype(name) == np.int8) and not node.sometimes(f"{name} is asymmetric", p=0.15):
            node.input(f"{name}_zero_point", np.full(shape, 0 if node.dtype(name) == np.int8 else 128), weight=True)
        else:
            node.zero_points(f"{name}_zero_point", shape)


@generator_except({f"{name}=absent": "the attention is not defined without it" for name in ("QW", "MW", "V", "M")})
def AttnLSTM(node: NodeBuilder) -> None:
    node.dtype("X", np.float32, np.float64, p=0.05)
    batch, inputs, hidden = node.batch(), node.size("input size", 17), node.size("hidden size", 17)
    directions = _lstm(node, batch, inputs, hidden)
    memories, depth, keys = node.length("memories", 9), node.size("memory depth", 17), node.size("key size", 17)
    attention = node.size("attention size") if node.has("AW") else None
    inputs += attention or depth
    weights = {"W": (4 * hidden, inputs), "R": (4 * hidden, hidden), "QW": (hidden, keys), "MW": (depth, keys)}
    if attention:
        weights["AW"] = hidden + depth, attention
    for name, shape in weights.items():
        fan_in = shape[1] if name in ("W", "R") else shape[0]
        node.floats(name, [directions, *shape], fan_in**-0.5, weight=True, values=MODERATE)
    node.floats("V", [directions, keys], weight=True, values=MODERATE)
    node.floats("M", [batch, memories, depth], values=MODERATE)
    if node.has("memory_seq_lens", p=0.6):
        node.integers("memory_seq_lens", [batch], 1, memories)


@op_traits("DynamicQuantizeLSTM", "AttnLSTM")
def _lstm_traits(case: Case) -> dict[str, str | bool]:
    lengths = case.value("sequence_lens")
    names = case.attributes.get("activations", _DEFAULT_ACTIVATIONS)
    return {
        "short sequences": lengths is not None and bool((lengths < len(case["X"])).any()),
        "empty sequences": lengths is not None and bool((lengths == 0).any()),
        "other activations": tuple(names) != _DEFAULT_ACTIVATIONS * (len(names) // 3),
        "optional activations": not set(names) <= set(_REQUIRED_ACTIVATIONS),
        **{f"uses {name}": name in names for name in _ACTIVATIONS if name not in _DEFAULT_ACTIVATIONS},
    }
