"""Makes the real models of the benchmarks of `compare`: `python -m benchmarks.zoo FOLDER [--model NAME]...`.

A model that is already in the folder is skipped. The others come from Hugging Face, and the tools that convert them
are no dependencies of this project. So run this from a checkout, in an environment of its own that has torch,
transformers, huggingface_hub, onnx, onnx-ir, onnxruntime and onnxruntime-genai.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from importlib import import_module
from pathlib import Path

import onnx

_MINILM = "Xenova/all-MiniLM-L6-v2"
_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
# From timm's names of the weights to those of transformers.
_RESNET_NAMES = {
    r"^conv1": "resnet.embedder.embedder.convolution",
    r"^bn1": "resnet.embedder.embedder.normalization",
    r"^fc": "classifier.1",
    **{f"^layer{n + 1}": f"resnet.encoder.stages.{n}.layers" for n in range(4)},
    **{f"conv{n + 1}": f"layer.{n}.convolution" for n in range(2)},
    **{f"bn{n + 1}": f"layer.{n}.normalization" for n in range(2)},
    "downsample.0": "shortcut.convolution",
    "downsample.1": "shortcut.normalization",
}


def _downloaded(repository: str, file: str) -> str:
    return str(import_module("huggingface_hub").hf_hub_download(repository, file))


def _as_published(repository: str, file: str, path: Path) -> None:
    shutil.copyfile(_downloaded(repository, file), path)


def _minilm_float16(path: Path) -> None:
    model = onnx.load_model(_downloaded(_MINILM, "onnx/model.onnx"))
    converter = import_module("onnxruntime.transformers.onnx_model").OnnxModel(model)
    converter.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    converter.save_model_to_file(str(path))


def _minilm_optimised(in_float16: bool, path: Path) -> None:
    tool = import_module("onnxruntime.transformers.optimizer")
    model = tool.optimize_model(_downloaded(_MINILM, "onnx/model.onnx"), "bert")
    if in_float16:
        model.convert_float_to_float16(use_symbolic_shape_infer=False, keep_io_types=True)
    model.save_model_to_file(str(path))


def _minilm_4bit(path: Path) -> None:
    model = onnx.load_model(_downloaded(_MINILM, "onnx/model.onnx"))
    tool = import_module("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = tool.MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _renamed(weight: str) -> str:
    for pattern, replacement in _RESNET_NAMES.items():
        weight = re.sub(pattern, replacement, weight)
    return weight


def _resnet(path: Path) -> None:
    """timm's weights go into the same network of transformers, which needs no torchvision."""
    torch, transformers = import_module("torch"), import_module("transformers")
    sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 1000}
    network = transformers.ResNetForImageClassification(transformers.ResNetConfig(**sizes))
    weights = import_module("safetensors.torch").load_file(_downloaded("timm/resnet18.a1_in1k", "model.safetensors"))
    network.load_state_dict({_renamed(name): value for name, value in weights.items()})
    torch.onnx.export(
        network.eval(),
        (torch.zeros(1, 3, 224, 224),),
        str(path),
        input_names=["pixel_values"],
        output_names=["logits"],
        dynamic_axes={"pixel_values": {0: "batch"}, "logits": {0: "batch"}},
        opset_version=17,
        dynamo=False,
    )


def _decoder(precision: str, path: Path) -> None:
    """The builder writes the weights into a file of their own. Here they go into the model's."""
    built = path.parent / "built"
    options = ["-m", "HuggingFaceTB/SmolLM2-135M-Instruct", "-p", precision, "-e", "cpu", "-o", str(built)]
    options += ["-c", str(path.parent / "cache"), "--extra_options", "hf_token=false"]
    subprocess.run([sys.executable, "-m", "onnxruntime_genai.models.builder", *options], check=True)
    onnx.save_model(onnx.load_model(built / "model.onnx"), path)


MODELS: dict[str, Callable[[Path], None]] = {
    "minilm-float32": partial(_as_published, _MINILM, "onnx/model.onnx"),
    "minilm-float16": _minilm_float16,
    "minilm-int8": partial(_as_published, _MINILM, "onnx/model_quantized.onnx"),
    "minilm-4bit": _minilm_4bit,
    "resnet": _resnet,
    "piper": partial(_as_published, "rhasspy/piper-voices", _VOICE),
    "decoder": partial(_decoder, "int4"),
}
# These serve `benchmarks.conversions` alone.
FURTHER_FORMS: dict[str, Callable[[Path], None]] = {
    "minilm-optimised": partial(_minilm_optimised, False),
    "minilm-optimised-float16": partial(_minilm_optimised, True),
    "decoder-float32": partial(_decoder, "fp32"),
}


def main() -> None:
    makers = MODELS | FURTHER_FORMS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", action="append", choices=makers, help="make only this one")
    options = parser.parse_args()
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    options.folder.mkdir(parents=True, exist_ok=True)
    for name in options.model or makers:
        path = options.folder / f"{name}.onnx"
        if not path.exists():
            # A model gets its name only when it is whole, so that an interrupted run leaves none to be skipped.
            with tempfile.TemporaryDirectory(dir=options.folder) as scratch:
                try:
                    makers[name](Path(scratch, path.name))
                except ModuleNotFoundError as error:
                    parser.error(f"{name} needs {error.name}, which is not installed. See --help for the tools.")
                Path(scratch, path.name).rename(path)
        print(f"{path}: {path.stat().st_size / 2**20:.0f} MB", flush=True)


if __name__ == "__main__":
    main()
