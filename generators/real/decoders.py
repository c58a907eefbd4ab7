"""As onnxruntime-genai's model builder writes them."""

from generators.choices import Free
from generators.real import Architecture, form
from generators.real_builder import RealBuilder


@form("QuickGelu", "decoder")
def gate(node: RealBuilder, model: Architecture) -> None:
    node.attribute("alpha", 1.0)
    node.activations("X", [Free(1), Free(node.extent("tokens", 128)), node.extent("features", model.intermediate)])
