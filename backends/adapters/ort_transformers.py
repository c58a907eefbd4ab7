"""ONNX Runtime's offline optimiser for transformers, `onnxruntime.transformers.optimizer.optimize_model`."""

import logging
import os
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnx
import onnxruntime
from onnxruntime.transformers import optimizer

from ._common import IDENTITY
from ._protobuf import find, op_names
from ._steps import Steps, turned_off

SETTINGS: dict[str, Any] = {
    "model_type": "",  # by default it is chosen for each model
    "num_heads": 0,  # 0 lets the tool find this and the next in the graph
    "hidden_size": 0,
    "fusion_options": {},  # attributes of FusionOptions
}
# The attribute of FusionOptions that turns each fusion off.
_OPTIONS = {
    "enable_layer_norm": "LayerNormalization LayerNormalizationTF SimplifiedLayerNormalization",
    "enable_gelu": "Gelu FastGelu QuickGelu",
    "enable_skip_layer_norm": "SkipLayerNormalization SkipSimplifiedLayerNormalization",
    "enable_rotary_embeddings": "RotaryEmbeddings",
    "enable_attention": "Attention AttentionUnet RotaryAttention",
    "enable_embed_layer_norm": "EmbedLayerNormalization",
    "enable_bias_gelu": "BiasGelu",
    "enable_bias_skip_layer_norm": "BiasSkipLayerNormalization",
    "enable_group_norm": "GroupNorm InsertTranspose",
    "enable_skip_group_norm": "SkipGroupNorm",
    "enable_bias_splitgelu": "BiasSplitGelu",
    "enable_nhwc_conv": "NhwcConv",
    "enable_bias_add": "BiasAdd",
}


def version() -> str:
    return str(onnxruntime.__version__)


def configure(settings: dict[str, Any]) -> None:
    SETTINGS.update(settings)
    model_type = SETTINGS["model_type"] or "bert"
    if model_type not in optimizer.MODEL_TYPES:  # the tool would only log that, and return each model as it is
        raise RuntimeError(f"model_type must be one of {', '.join(optimizer.MODEL_TYPES)}, not {model_type}")
    if bool(SETTINGS["num_heads"]) != bool(SETTINGS["hidden_size"]):
        raise RuntimeError("num_heads and hidden_size go together; set both or neither")
    for name in SETTINGS["fusion_options"]:
        if not hasattr(optimizer.FusionOptions(SETTINGS["model_type"] or "unet"), name):
            raise RuntimeError(f"fusion_options: FusionOptions has no attribute {name}")
    # The suite's graphs are written as PyTorch exports them, but do not bear its name.
    logging.getLogger(optimizer.__name__).addFilter(lambda record: "producer not matched" not in record.getMessage())
    # The tool imports this on first use. If that fails, it does without shapes and says nothing.
    __import__("shape_infer_helper")


def _model_type(model: bytes) -> str:
    """As its user would choose it. Only the type for Stable Diffusion fuses GroupNorm and BiasSplitGelu."""
    ops = set(op_names(find(model, 7)[0]))
    has_sliced_gelu = {"Slice", "Erf"} <= ops and "Softmax" not in ops
    return "unet" if "InstanceNormalization" in ops or has_sliced_gelu else "bert"


def _optimized(model: bytes, model_type: str) -> bytes:
    options = optimizer.FusionOptions(model_type)
    vars(options).update(SETTINGS["fusion_options"])
    # A higher level would first run a session's own passes, which need PyTorch here, and which `ort-default` tests.
    result = optimizer.optimize_model(
        onnx.load_model_from_string(model),
        model_type,
        num_heads=SETTINGS["num_heads"],
        hidden_size=SETTINGS["hidden_size"],
        optimization_options=options,
        opt_level=0,
    )
    with tempfile.TemporaryDirectory() as folder:
        result.save_model_to_file(str(Path(folder, "model.onnx")))  # which also sorts the nodes and adds the opset
        return Path(folder, "model.onnx").read_bytes()


def rewrite(model: bytes) -> bytes:
    try:
        return _optimized(model, SETTINGS["model_type"] or _model_type(model))
    except NotImplementedError as error:  # the tool has no clean refusals: it is to leave alone what it cannot fuse
        raise RuntimeError(f"NotImplementedError: {error}") from error


def _steps() -> list[Steps]:
    """Each subclass of Fusion, and the clean-ups between them. The tool imports its modules by their bare names."""

    def clean_up(module: str, owner: str, method: str) -> Steps:
        return Steps(getattr(sys.modules[module], owner), method, lambda _: method)

    return [
        Steps(sys.modules["fusion_base"].Fusion, "apply", lambda fusion: type(fusion).__name__),
        clean_up("fusion_utils", "FusionUtils", "remove_identity_nodes"),
        clean_up("fusion_utils", "FusionUtils", "remove_useless_cast_nodes"),
        clean_up("fusion_utils", "FusionUtils", "remove_useless_reshape_nodes"),
        clean_up("onnx_model_bert", "BertOnnxModel", "adjust_reshape_and_expand"),
        clean_up("onnx_model_bert", "BertOnnxModel", "clean_graph"),
        clean_up("onnx_model_unet", "UnetOnnxModel", "remove_useless_div"),
        clean_up("onnx_model_unet", "UnetOnnxModel", "merge_adjacent_transpose"),
        clean_up("onnx_model", "OnnxModel", "remove_unused_constant"),
    ]


def _rewrite_without(model: bytes, steps: Sequence[str]) -> bytes:
    with turned_off(_steps(), steps):
        return rewrite(model)


def _fusions() -> dict[str, Any]:
    with turned_off(_steps(), ()) as met:
        for model_type in [SETTINGS["model_type"]] if SETTINGS["model_type"] else ["bert", "unet"]:
            _optimized(IDENTITY, model_type)
    switches = {
        f"Fusion{name}": f"FusionOptions.{option}" for option, names in _OPTIONS.items() for name in names.split()
    }
    return {"passes": met, "switches": switches, "makes_contrib_ops": True}


def _survives_fork() -> bool:
    return True
