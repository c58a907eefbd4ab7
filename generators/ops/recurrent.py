"""Recurrent ops."""

import numpy as np

from generators.case import Case
from generators.node import Node
from generators.ops import generator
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


def lstm_attributes(node: Node, hidden: int) -> int:
    """The attributes that the LSTM ops share. Returns the number of directions."""
    directions = 2 if node.option("direction", "bidirectional", "reverse", p=0.4) == "bidirectional" else 1
    node.attribute("hidden_size", hidden)
    node.option("input_forget", 1, p=0.15)
    node.option("clip", 0.5, 2.0, p=0.15)
    defaults = _DEFAULT_ACTIVATIONS * directions
    names = list(defaults)
    if node.sometimes("other activations"):
        names = [node.usually(f"activation {n}", name, *_ACTIVATIONS, p=0.4) for n, name in enumerate(defaults)]
    node.attribute("activations", names, default=defaults)
    for position, attribute in enumerate(("activation_alpha", "activation_beta")):
        parameters = [value for name in names for value in _ACTIVATIONS[name][position : position + 1]]
        node.attribute(attribute, parameters or None)
    return directions


@generator
def DynamicQuantizeLSTM(node: Node) -> None:
    steps, batch = node.length("steps", 5), node.batch()
    inputs, hidden = node.size("input size", 33), node.size("hidden size", 17)
    directions = lstm_attributes(node, hidden)
    node.floats("X", [steps, batch, inputs], values=MODERATE)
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
    if node.has("B", p=0.6):
        node.floats("B", [directions, 8 * hidden], 0.3, weight=True, values=MODERATE)
    if node.has("sequence_lens", p=0.3):
        node.integers("sequence_lens", [batch], node.usually("shortest sequence", 1, 0), steps)
    for name in ("initial_h", "initial_c"):
        if node.has(name):
            node.floats(name, [directions, batch, hidden], 0.5, values=MODERATE)
    if node.has("P", p=0.15):
        node.floats("P", [directions, 3 * hidden], 0.3, weight=True, values=MODERATE)
    node.output("Y", not node.sometimes("without Y"))


@op_traits("DynamicQuantizeLSTM")
def _lstm_traits(case: Case) -> dict[str, str | bool]:
    lengths = case.value("sequence_lens")
    names = case.attributes.get("activations", _DEFAULT_ACTIVATIONS)
    return {
        "short sequences": lengths is not None and bool((lengths < len(case["X"])).any()),
        "empty sequences": lengths is not None and bool((lengths == 0).any()),
        "other activations": tuple(names) != _DEFAULT_ACTIVATIONS * (len(names) // 3),
        **{f"uses {name}": name in names for name in _ACTIVATIONS if name not in _DEFAULT_ACTIVATIONS},
    }
