"""Converts other checkpoint formats to model.safetensors, in a temporary copy of a model."""

from pathlib import Path
from typing import Any

import torch  # importing it after TensorFlow can crash the process
import transformers
from safetensors.torch import save_file

from inference_kit.tools.export.huggingface import tasks
from inference_kit.tools.export.huggingface.configs import SAFETENSORS, ModelConfigs


def convert_pickle(directory: str) -> None:
    weights = {}
    for path in sorted(Path(directory).glob("pytorch_model*.bin")):
        weights.update(torch.load(path, map_location="cpu", weights_only=True))
    _save_weights(weights, Path(directory))


def convert_tensorflow(directory: str) -> None:
    configs = ModelConfigs(Path(directory))
    class_name = tasks.AUTO_CLASSES[tasks.detect_task(configs)]
    tensorflow_model, loading_info = getattr(transformers, f"TF{class_name}").from_pretrained(
        configs.model_directory, output_loading_info=True
    )
    tasks.validate_weights(configs, loading_info["missing_keys"])
    model = getattr(transformers, class_name).from_config(tensorflow_model.config)
    transformers.load_tf2_model_in_pytorch_model(model, tensorflow_model)
    _save_weights(model.state_dict(), configs.model_directory)


def _save_weights(weights: dict[str, Any], directory: Path) -> None:
    # safetensors rejects tensors that share memory, as tied weights do.
    copies = {name: tensor.contiguous().clone() for name, tensor in weights.items()}
    save_file(copies, directory / SAFETENSORS[0], {"format": "pt"})
